"""Kernels that take no 64-bit values: a model that holds one is neither crashed on nor accused."""

import functools

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import dispatch
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.cudnn.fusion import cudnn_fusion
from jax.experimental.buffer_callback import buffer_callback
from jax.extend import core
from jax.interpreters import mlir

import gradguard as gg
from gradguard._float64.widen import is_narrow, widened
from gradguard._jax.config import enable_x64
from gradguard._jaxpr.flat import lower
from gradguard._jaxpr.sites import all_sites

STYLES = ["refuses", "gives_float32", "fails_to_lower", "calls_out", "numpy_impl", "compiles_itself", "wrapped"]


def kernel(name, fun, style):
    """An elementwise primitive, in one of the ways that libraries write those that are tied to their dtype."""
    primitive = core.Primitive(name)

    def check(x):
        assert x.dtype in (jnp.float32, jnp.bfloat16), x.dtype

    def abstract(x):
        if style == "gives_float32":
            return x.update(dtype=np.dtype(np.float32))
        if style not in ("fails_to_lower", "calls_out"):
            check(x)
        return x

    def on_host(x):
        check(x)
        return fun(np, np.asarray(x, np.float32)).astype(x.dtype)

    def lowered(x):
        if style == "calls_out":
            return jax.pure_callback(on_host, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        check(x)
        result = fun(jnp, x.astype(jnp.float32))
        return result if style == "gives_float32" else result.astype(x.dtype)

    primitive.def_abstract_eval(abstract)
    mlir.register_lowering(primitive, mlir.lower_fun(lowered, multiple_results=False))
    primitive.def_impl(functools.partial(dispatch.apply_primitive, primitive))
    if style == "numpy_impl":
        primitive.def_impl(lambda x: jnp.asarray(on_host(x)))
    if style == "compiles_itself":
        primitive.def_impl(lambda x: jax.jit(primitive.bind)(x))
    if style != "wrapped":
        return primitive.bind
    outer = core.Primitive(f"{name}_outer")
    outer.def_abstract_eval(lambda x: x)
    outer.def_impl(lambda x: primitive.bind(x))
    mlir.register_lowering(outer, mlir.lower_fun(primitive.bind, multiple_results=False))
    return outer.bind


def model(style, dtype=jnp.float32, factor=1.0, plain_forward=False):
    forward = jnp.sin if plain_forward else kernel("fast_sin", lambda xp, x: xp.sin(x), style)
    slope = kernel("fast_cos", lambda xp, x: xp.cos(x), style)
    sin = jax.custom_vjp(lambda x: forward(x))
    sin.defvjp(lambda x: (forward(x), x), lambda x, g: (factor * g * slope(x).astype(x.dtype),))

    def loss(w, x):
        return jnp.mean((sin((x @ w).astype(dtype)).astype(jnp.float32) - 0.3) ** 2)

    return loss


def arguments(seed=0):
    random = np.random.default_rng(seed)
    return [jnp.asarray(random.normal(size=shape) / 2, jnp.float32) for shape in ((6, 5), (8, 6))]


def narrow_names(fun, *args):
    return {site.name for site in all_sites(lower(lambda *xs: jax.tree.leaves(fun(*xs)), args)[0]) if is_narrow(site)}


def trace_widened(fun, *args):
    jaxpr, consts = lower(lambda *xs: jax.tree.leaves(fun(*xs)), args)
    with enable_x64(True):
        return jax.make_jaxpr(widened(jaxpr))(*consts, *args)


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_a_third_party_kernel_is_verified_in_its_own_dtype(style):
    w, x = arguments()
    result = gg.verify_grad(model(style))(w, x)
    assert result.ok
    assert "fast_sin" in result.reason and "can't be widened" in result.reason


@pytest.mark.slow
@pytest.mark.parametrize("plain_forward", [False, True])
def test_a_healthy_bfloat16_kernel_is_not_accused(plain_forward):
    report = gg.explain(model("refuses", jnp.bfloat16, plain_forward=plain_forward), verify=True)(*arguments())
    assert not report.findings, str(report)


@pytest.mark.matrix
def test_a_wrong_rule_around_a_kernel_is_still_found():
    report = gg.explain(model("refuses", factor=2.0), verify=True)(*arguments())
    assert [finding.kind for finding in report.findings] == ["wrong"]
    assert "The derivative rule of" in report.findings[0].cause


def test_a_primitive_that_takes_any_dtype_is_widened():
    primitive = core.Primitive("any_sin")
    primitive.def_abstract_eval(lambda x: x)
    primitive.def_impl(functools.partial(dispatch.apply_primitive, primitive))
    mlir.register_lowering(primitive, mlir.lower_fun(jnp.sin, multiple_results=False))
    assert not narrow_names(primitive.bind, jnp.ones(3))


def test_ordinary_operations_are_widened():
    def fun(a):
        noise = jax.random.normal(jax.random.key(0), a.shape) + jax.lax.optimization_barrier(a)
        parts = jnp.linalg.eigh(a)[0], jnp.linalg.solve(a, a), jnp.linalg.qr(a)[1], jnp.fft.fft(a), jnp.sort(a)
        return noise, parts, jax.lax.top_k(a, 1), jnp.cumsum(a), a.at[0].max(1.0), jax.lax.linalg.tridiagonal(a)

    assert narrow_names(fun, jnp.eye(3)) <= {"bitcast_convert_type", "nextafter"}


def test_a_rejection_sampler_keeps_its_dtype():
    assert "random_gamma" in narrow_names(lambda a: jax.random.gamma(jax.random.key(0), a), jnp.ones(3))


def test_cudnn_attention_keeps_its_dtype(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *args, **kwargs: None)
    q = jnp.ones((2, 64, 2, 64), jnp.bfloat16)
    grad = jax.grad(lambda q: jax.nn.dot_product_attention(q, q, q, implementation="cudnn").astype(jnp.float32).sum())
    names = narrow_names(grad, q)
    assert names == {"dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"}
    kernels = [site.eqn for site in all_sites(trace_widened(grad, q).jaxpr) if site.name in names]
    assert [eqn.invars[0].aval.dtype for eqn in kernels] == [jnp.bfloat16] * 2


@pytest.mark.parametrize(
    "name, fun",
    [
        ("cudnn_fusion", cudnn_fusion(lambda x: x @ x)),
        ("buffer_callback", buffer_callback(lambda *_: None, jax.ShapeDtypeStruct((4, 4), jnp.float32))),
        (
            "call_exported",
            lambda x: jax.export.export(jax.jit(jnp.sin))(jax.ShapeDtypeStruct(x.shape, x.dtype)).call(x),
        ),
        ("scaled_dot", lambda x: jax.lax.scaled_dot(x, x, preferred_element_type=jnp.float32)),
    ],
)
def test_the_other_kernels_of_jax_keep_their_dtype(name, fun):
    if name == "scaled_dot" and not hasattr(jax.lax, name):
        pytest.skip("this JAX has no scaled_dot")
    assert narrow_names(fun, jnp.ones((4, 4))) == {name}
    assert trace_widened(fun, jnp.ones((4, 4))).out_avals[0].dtype == jnp.float64

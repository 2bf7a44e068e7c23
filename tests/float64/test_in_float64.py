import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import gradguard as gg

X = np.float32(100)


def cubic(x):
    """x**3, by way of a number that float32 can't hold."""
    return jnp.exp(x) * x**3 / jnp.exp(x)


def in_scan(f):
    return lambda x: lax.scan(lambda total, _: (total + f(x) / 2, None), 0 * x, length=2)[0]


def in_vmap(f):
    return lambda x: jax.vmap(f)(jnp.stack([x / 2, x]))[1]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, in_scan, in_vmap, gg.checked])
def test_values_and_derivatives(wrap):
    fun = wrap(gg.in_float64(cubic))
    assert np.isnan(cubic(X)) and fun(X) == 1e6 and fun(X).dtype == np.float32
    np.testing.assert_allclose([jax.grad(fun)(X), jax.jacfwd(fun)(X)], 3e4, rtol=1e-6)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.grad])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.grad])
def test_higher_derivatives(outer, inner):
    second = outer(inner(gg.in_float64(cubic)))
    np.testing.assert_allclose([second(X), jax.jit(outer(second))(X)], [600, 6], rtol=1e-5)


def test_what_it_closes_over():
    def difference(a, b):
        return gg.in_float64(lambda: a**2 - b**2)()

    a, b = jnp.float32(4097), jnp.float32(4096)
    assert difference(a, b) == 8193
    assert jax.jit(jax.value_and_grad(difference, (0, 1)))(a, b) == (8193, (8194, -8192))


def test_a_custom_vjp_keeps_its_rule():
    @jax.custom_vjp
    def doubled_slope(x):
        return x

    doubled_slope.defvjp(lambda x: (x, jnp.exp(x)), lambda big, ct: (2 * big * ct / big,))
    assert jax.jit(jax.grad(gg.in_float64(doubled_slope)))(X) == 2


def test_a_method_with_static_arguments_and_side_effects():
    class Model:
        def __init__(self):
            self.seen = []

        @gg.in_float64
        def __call__(self, x, mode, *, repeats):
            self.seen.append(mode)
            return {"y": sum(cubic(x) for _ in range(repeats)), "count": jnp.sum(x > 0), "mode": mode}

    model = Model()
    assert model(jnp.asarray(X), "train", repeats=2) == {"y": 2e6, "count": 1, "mode": "train"}
    np.testing.assert_allclose(jax.grad(lambda x: model(x, "test", repeats=1)["y"])(X), 3e4, rtol=1e-6)
    assert model.seen == ["train", "test"]


def test_control_flow_random_numbers_and_16_bits():
    def noisy(x, key):
        x = lax.while_loop(lambda x: x < 50, lambda x: 2 * x, x)
        return cubic(x) / 1e4 + jax.random.normal(key, dtype=x.dtype)

    key = jax.random.key(0)
    found = jax.jit(gg.in_float64(noisy))(jnp.float16(25), key)
    assert found.dtype == jnp.float16
    np.testing.assert_allclose(found, 12.5 + jax.random.normal(key, dtype=jnp.float16), rtol=2e-3)


def test_collectives():
    share = gg.in_float64(lambda x: jnp.exp(x) / lax.psum(jnp.exp(x), "i"))
    x, mesh = jnp.array([100.0, 100.0]), jax.sharding.Mesh(jax.devices()[:2], ("i",))
    forms = [jax.vmap(share, axis_name="i")]
    if mesh.size == 2:
        forms.append(jax.shard_map(share, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")))
    for form in forms:
        np.testing.assert_allclose(jax.jit(jax.grad(lambda x, form=form: form(x)[0]))(x), [0.25, -0.25])


@pytest.mark.slow
def test_it_can_be_explained_and_verified():
    assert gg.explain(gg.in_float64(cubic), verify=True)(X).ok
    report = gg.explain(lambda x: jnp.sqrt(gg.in_float64(cubic)(x) - 1e6))(X)
    assert "sqrt" in str(report) and not report.ok
    assert not gg.explain(gg.in_float64(lambda x: jnp.log(-x)))(X).ok


def test_effects_that_would_be_repeated_are_refused():
    with pytest.raises(TypeError, match="io_callback"):
        gg.in_float64(lambda x: io_callback(lambda x: x, jax.typeof(x), x))(X)
    total = jax.new_ref(jnp.zeros(()))
    with pytest.raises(TypeError, match="mutable array"):
        gg.in_float64(lambda x: x + total[...])(X)


@pytest.mark.slow
def test_stabilize_repairs_what_is_inside():
    assert jax.grad(gg.stabilize(gg.in_float64(lambda x: jnp.where(x > 0, jnp.sqrt(x), x))))(-1.0) == 1


def test_it_is_replayed_off_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((1,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(jnp.array([0.0, 1.0]), jax.P("i"))
        assert gg.explain(lambda x: jnp.sqrt(gg.in_float64(jnp.sin)(x)).sum())(x).findings[0].frames


@pytest.mark.slow
def test_64_bits_work_with_jit_switched_off():
    with jax.disable_jit():
        assert gg.in_float64(lambda a, b: a**2 - b**2)(jnp.float32(4097), jnp.float32(4096)) == 8193
        assert gg.verify_grad(lambda x: jnp.sum(x * x))(jnp.ones(2)).ok
        assert jax.grad(gg.stabilize(lambda x: jnp.sqrt(x) ** 2))(0.0) == pytest.approx(1, rel=1e-3)

"""JAX caches a traced function with its source lines. Who traced it first must not change which line is blamed."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BAD, GOOD, blames

import gradguard as gg


def fresh_root():
    def root(x):
        return jnp.sqrt(x * 2)  # culprit

    return root


def jitted(wrap):
    helper = wrap(fresh_root())
    return lambda x: helper(x)  # call


def module():
    class Root(eqx.Module):
        def __call__(self, x):
            return jnp.sqrt(x * 2)  # culprit

    return jitted(lambda _: eqx.filter_jit(Root()))


def scan():
    def step(x, _):
        return jnp.sqrt(x * 2), None  # culprit

    return lambda x: lax.scan(step, x, length=2)[0]  # call


def fori():
    def step(_, x):
        return jnp.sqrt(x * 2)  # culprit

    return lambda x: lax.fori_loop(0, 2, step, x)  # call


def cond():
    root = fresh_root()
    return lambda x: lax.cond(x[0] > 0, root, jnp.negative, x)  # call


def custom():
    @jax.custom_jvp
    def root(x):
        return jnp.sqrt(x)

    root.defjvps(lambda t, out, x: t / (2 * out))
    return jitted(lambda _: jax.jit(root))


def beside_a_rule():
    @jax.custom_jvp
    def double(x):
        return 2 * x

    double.defjvps(lambda t, out, x: 2 * t)

    def root(x):
        return jnp.sqrt(double(jax.nn.relu(x - 1) + x))  # culprit

    return jitted(lambda _: jax.jit(root))


def invariant_in_a_loop():
    def step(carry, _):
        total, x = carry
        return (total + jnp.sqrt(x * 2), x), None  # culprit

    return lambda x: lax.scan(step, (x, x), length=2)[0][0]  # call


def with_decorator(fun):
    def wrapper(x):
        return fun(x)  # call

    return jax.jit(wrapper)


def entropy_cell(wrap):
    class Cell:
        def __call__(self, x):
            return jax.scipy.special.xlogy(2.0, x * 2)  # culprit

    return jitted(lambda _: wrap(Cell()))


FUNCTIONS = {
    "jit": lambda: jitted(jax.jit),
    "inline": lambda: jitted(functools.partial(jax.jit, inline=True)),
    "partial": lambda: jitted(lambda f: jax.jit(functools.partial(f))),
    "nested": lambda: jitted(lambda f: jax.jit(jitted(lambda _: jax.jit(f)))),
    "vmap": lambda: jitted(lambda f: jax.jit(jax.vmap(f))),
    "checkpoint": lambda: jitted(jax.checkpoint),
    "module": module,
    "decorated": lambda: jitted(with_decorator),
    "object": lambda: entropy_cell(jax.jit),
    "object_in_checkpoint": lambda: entropy_cell(jax.checkpoint),
    "scan": scan,
    "fori": fori,
    "cond": cond,
    "custom": custom,
    "beside_a_rule": beside_a_rule,
    "invariant_in_a_loop": invariant_in_a_loop,
}
NAMED_AT_THE_CALL = ("inline", "custom")  # on some or all versions of JAX, whoever traced them first


def in_a_jvp_rule(fun):
    @jax.custom_jvp
    def other(x):
        return x

    other.defjvp(lambda xs, ts: (xs[0], ts[0] * fun(xs[0])))
    jax.make_jaxpr(jax.grad(lambda x: jax.jit(lambda x: other(x).sum())(x)))(GOOD)


def in_a_backward_rule(fun):
    @jax.custom_vjp
    def other(x):
        return x

    other.defvjp(lambda x: (x, x), lambda x, g: (g * fun(x),))
    jax.make_jaxpr(jax.grad(lambda x: other(x).sum()))(GOOD)


def in_another_loss(fun):
    jax.make_jaxpr(jax.grad(lambda x: fun(x).sum()))(GOOD)


def in_another_diagnosis(fun):
    assert not gg.explain(lambda x: (fun(x + 1) + jnp.log(x)).sum())(BAD).ok


@pytest.mark.parametrize("first_use", [in_a_jvp_rule, in_a_backward_rule, in_another_loss, in_another_diagnosis])
@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_function_that_was_first_traced_elsewhere(kind, first_use):
    fun = FUNCTIONS[kind]()
    first_use(fun)
    finding = gg.explain(lambda x: fun(x).sum())(BAD).findings[0]
    assert finding.frames[0].source.endswith(("# culprit", "# call")), finding
    assert not {frame.function for frame in finding.frames} & {first_use.__name__}
    if first_use in (in_another_loss, in_another_diagnosis) and kind not in NAMED_AT_THE_CALL:
        assert blames(finding), finding


@pytest.mark.parametrize("wrap", [eqx.filter_jit, with_decorator])
@pytest.mark.parametrize("inner_gradient", [False, True])
def test_a_wrapper_that_both_programs_use(wrap, inner_gradient):
    helper = jitted(wrap)

    @jax.custom_jvp
    def other(x):
        return x

    other.defjvps(lambda t, out, x: t * helper(x))
    jax.make_jaxpr(jax.grad(wrap(lambda x: other(x).sum())))(GOOD)
    loss = lambda x: helper(x).sum()
    step = lambda x: jax.grad(loss)(x).sum()
    finding = gg.explain(step if inner_gradient else loss)(BAD).findings[0]
    assert finding.frames[0].source.endswith(("# culprit", "# call")), finding


@pytest.mark.parametrize("kind", [kind for kind in FUNCTIONS if kind not in NAMED_AT_THE_CALL])
def test_a_function_that_is_new_keeps_its_own_line(kind):
    fun = FUNCTIONS[kind]()
    assert blames(gg.explain(lambda x: fun(x).sum())(BAD).findings[0])


@pytest.mark.slow
@pytest.mark.proofs
@pytest.mark.parametrize(("plain", "safe"), [(jnp.log, gg.safe_log), (jnp.sqrt, gg.safe_sqrt)])
def test_a_safe_primitive_that_was_first_traced_to_prove_a_fix(plain, safe):
    x = np.linspace(-3, 1, 17, dtype=np.float32)  # a shape that nothing has traced
    assert not gg.explain(lambda x: plain(jnp.abs(x)).sum())(x).ok

    def fixed(x):
        return safe(x).sum()  # culprit

    (finding,) = gg.explain(fixed)(x).findings
    assert blames(finding), finding


@pytest.mark.parametrize("x", [BAD, -GOOD], ids=["backward", "forward"])
def test_the_users_function_inside_pmap_is_not_foreign(x):
    mapped = jax.pmap(fresh_root())
    assert blames(gg.explain(lambda x: mapped(x).sum())(x[None]).findings[0])


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, eqx.filter_jit])
def test_a_lone_custom_call_is_not_foreign(wrap):
    class Entropy(eqx.Module):
        def __call__(self, x):
            return jax.scipy.special.xlogy(x, x)  # culprit

    entropy = wrap(Entropy())
    assert blames(gg.explain(lambda x: entropy(x).sum())(BAD).findings[0])

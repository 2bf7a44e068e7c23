"""Canaries for `_jax/tracing.py` and `_jax/custom_traces.py`."""

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gradguard._calls.known_values import with_known_values
from gradguard._calls.logging_trace import run_logged
from gradguard._calls.operation_log import OperationLog
from gradguard._jax import tracing
from gradguard._jax.custom_traces import OperationTrace, is_zero_marker

X = np.arange(1, 3, dtype=np.float32)


def answer_inside(transform, question):
    """What `question()` gives while `transform` traces the identity."""
    answers = []
    transform(lambda x: answers.append(question()) or x)
    return answers[0]


# Each traces its function without compiling it.
TRANSFORMS = {
    "nothing": lambda f: f(X),
    "jit": lambda f: jax.jit(f).trace(X),
    "vmap": lambda f: jax.vmap(f)(X),
    "jvp": lambda f: jax.jvp(f, [X], [X]),
    "scan": lambda f: jax.make_jaxpr(lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2))(X),
    "while": lambda f: jax.make_jaxpr(lambda x: lax.while_loop(lambda c: False, f, x))(X),
    "cond": lambda f: jax.make_jaxpr(lambda x: lax.cond(x[0] > 0, f, f, x))(X),
    "transpose": lambda f: jax.linear_transpose(f, X),
}


@pytest.mark.parametrize(
    ("question", "true_under"),
    [
        (tracing.is_untransformed, {"nothing"}),
        (tracing.is_tracing_loop, {"scan", "while"}),
        (tracing.is_transposing, {"transpose"}),
    ],
)
def test_the_transformation_under_way_is_known(question, true_under):
    assert {name for name, transform in TRANSFORMS.items() if answer_inside(transform, question)} == true_under


def test_staging_is_known_through_other_transformations():
    assert answer_inside(lambda f: jax.jit(jax.vmap(f)).trace(X), tracing.is_staging)
    assert not answer_inside(TRANSFORMS["vmap"], tracing.is_staging)


@pytest.mark.parametrize("inner", ["jit", "vmap", "jvp"])
def test_a_tracer_is_live_under_further_transformations_until_its_own_ends(inner):
    kept = []

    def outer(x):
        kept.append(x)
        assert tracing.is_from_current_trace(x)
        question = lambda: (tracing.is_live(x), tracing.is_from_current_trace(x))
        assert answer_inside(TRANSFORMS[inner], question) == (True, False)
        return x

    jax.jvp(outer, [X], [X])
    assert not tracing.is_live(kept[0])


def test_a_value_is_computed_for_a_branch_and_not_for_a_cast():
    def computations(fun):
        computed = []
        compute = lambda jaxpr, values: computed.append(jaxpr) or [np.True_]
        jax.make_jaxpr(with_known_values(fun, [X[0]], compute))(X[0])
        return len(computed)

    assert computations(lambda x: [x if lax.is_finite(x) else -x]) == 1
    assert computations(lambda x: [lax.convert_element_type(lax.neg(x), np.float32), lax.neg(x) * 2]) == 0


def test_a_trace_has_every_method_that_jax_may_call():
    methods = {name for name in vars(jax.core.Trace) if name.startswith("process_")}
    # Before jax 0.12 there is also `custom_transpose`, which is experimental.
    assert methods - set(vars(OperationTrace)) <= {"process_custom_transpose"}


def with_custom_jvp(calls):
    fun = jax.custom_jvp(lambda x: calls.append("function") or 2 * x)
    fun.defjvp(lambda xs, ts: calls.append("rule") or (2 * xs[0], 3 * ts[0]))
    return fun


def with_custom_vjp(calls):
    fun = jax.custom_vjp(lambda x: calls.append("function") or 2 * x)
    fun.defvjp(lambda x: calls.append("forward") or (2 * x, x), lambda x, g: calls.append("backward") or (3 * g,))
    return fun


def in_shard_map(calls):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "x")
    return jax.shard_map(with_custom_jvp(calls), mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


HOLDING_FUNCTIONS = [with_custom_jvp, with_custom_vjp, in_shard_map]


@pytest.mark.parametrize("make", HOLDING_FUNCTIONS)
def test_a_logged_call_is_replayed_with_its_rules_and_without_its_python(make):
    calls, log = [], OperationLog()
    fun = make(calls)
    assert jax.grad(lambda x: run_logged(log, lambda x: [fun(x)], [x])[0])(jnp.float32(1)) == 3
    calls.clear()
    replay = lambda x: log.replay([x])[0]
    assert jax.jit(lambda x: (replay(x), jax.grad(replay)(x)))(jnp.float32(5)) == (10, 3)
    assert calls == []


@pytest.mark.parametrize("make", HOLDING_FUNCTIONS)
def test_a_call_that_is_traced_with_known_values_keeps_its_rules(make):
    fun, x = make([]), jnp.float32(5)
    recorded = with_known_values(lambda x: [y if (y := fun(x)) > 9 else -y], [x])
    assert jax.jit(jax.value_and_grad(lambda x: jax.jit(recorded)(x)[0]))(x) == (10, 3)


def test_a_tangent_that_is_known_to_be_zero_is_recognised():
    tangents = []
    add = jax.custom_jvp(lambda x, y: x + y)
    add.defjvp(lambda xs, ts: tangents.extend(ts) or (xs[0], ts[0]), symbolic_zeros=True)
    jax.jvp(lambda x: add(x, X), [X], [X])
    assert list(map(is_zero_marker, tangents)) == [False, True]
    assert is_zero_marker(jax.interpreters.ad.Zero(jax.typeof(X)))

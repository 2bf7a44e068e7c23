"""NumPy gives what XLA does, for every operation that it stands in for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import arrays
from jax import lax

import gradguard as gg
from gradguard._jax.config import enable_x64
from gradguard._jax.equations import bind
from gradguard._replay import host
from gradguard._replay.runner import MAX_COMPILED

pytestmark = pytest.mark.usefixtures("on_cpu")

TINY = float(np.finfo(np.float32).tiny)
EDGES = st.sampled_from([0.0, -0.0, 1.0, -1.0, TINY, 1.5 * TINY, 2.0**-100, 2.0**127, np.inf, -np.inf, np.nan])
ANY = arrays(np.float32, (2, 2, 3), elements=EDGES | st.floats(width=32, allow_subnormal=False), fill=st.nothing())
# Sums of these are the same in any order.
WHOLE = arrays(np.float32, (2, 2, 3), elements=st.sampled_from([0, 0, 1, -2, 3, np.inf, np.nan]), fill=st.nothing())


def exact(x, y):
    less, positive = x < y, y >= 0
    whole = lax.broadcasted_iota(jnp.int32, x.shape, 2)
    return [
        *(x + y, x - y, x * y, x / y, -x, abs(x), lax.square(x), lax.max(x, y), lax.min(x, 0.0), lax.max(whole, 1)),
        *(x == y, x != y, x > y, x <= y, lax.is_finite(x), less & positive, less | positive, ~less),
        *(lax.select(less, x, y), less.astype(jnp.float32), whole.astype(jnp.float32), lax.stop_gradient(x)),
        *(x.transpose(2, 0, 1), lax.reshape(x, (4, 3), (1, 2, 0)), lax.rev(x, (0, 2)), *lax.split(x, (1, 2), 2)),
        *(x**2, x**3, lax.reduce_or(less, (0, 2)), lax.reduce_and(less, (1,))),
        *(lax.reduce_max(lax.select(x == 0, y * 0 + 1, x), (1,)), lax.reduce_min(whole, (0, 2))),
        lax.concatenate([x, y], 1),
        lax.broadcast_in_dim(x, (2, 4, 2, 3), (0, 2, 3)),
        lax.squeeze(lax.slice(x, (1, 0, 0), (2, 2, 3), (1, 1, 2)), (0,)),
    ]


def summed(x, y):
    numbers = [(((2,), (2,)), ((0,), (1,))), (((0, 2), (1, 2)), ((), ())), (((), ()), ((2,), (2,)))]
    at_once = lambda left, right: (left[0] + right[0], lax.max(left[1], right[1]))
    both = lax.reduce((x, y), (np.float32(0), np.float32(-np.inf)), at_once, (0, 2))
    return [lax.reduce_sum(x, (0, 2)), *both, *(lax.dot_general(x, y, dimensions) for dimensions in numbers)]


JAXPRS = {fun: jax.make_jaxpr(fun)(*np.ones((2, 2, 2, 3), np.float32)).jaxpr for fun in (exact, summed)}


def both_ways(fun, *inputs):
    values = dict(zip(JAXPRS[fun].invars, inputs))
    for eqn in JAXPRS[fun].eqns:
        operands = [atom.val if hasattr(atom, "val") else values[atom] for atom in eqn.invars]
        ours, theirs = host.compute(eqn, operands), bind(eqn, operands)
        assert ours is not None, eqn
        values.update(zip(eqn.outvars, theirs))
        for a, b in zip(ours, map(np.asarray, theirs), strict=True):
            np.testing.assert_array_equal(a, b, err_msg=str(eqn), strict=True)
            yield eqn, a, b


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(ANY, ANY)
def test_exact_operations_give_the_same_bits(x, y):
    for eqn, ours, theirs in both_ways(exact, x, y):
        zero = theirs == 0
        assert (np.signbit(ours[zero]) == np.signbit(theirs[zero])).all(), eqn


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(WHOLE, WHOLE)
def test_sums_and_products_spread_nan_and_inf_alike(x, y):
    assert len(list(both_ways(summed, x, y))) == 6


@pytest.mark.parametrize("fun", [lax.exp, lax.log, lax.log1p, lax.rsqrt, lax.sqrt])
def test_functions_are_numpys_only_in_float64(fun):
    x = np.array([-np.inf, -720, -1, -0.0, 0, 1e-300, 0.3, 700, 720, np.inf, np.nan])
    assert host.compute(jax.make_jaxpr(fun)(np.float32(1)).eqns[0], [np.float32(1)]) is None
    with enable_x64(True):
        (ours,) = host.compute(jax.make_jaxpr(fun)(x).eqns[0], [x])
        np.testing.assert_allclose(ours, fun(x), rtol=1e-14)


@pytest.mark.parametrize(("value", "allowed"), [(0.0, True), (-TINY, True), (np.nan, True), (-TINY / 2, False)])
def test_a_subnormal_input_is_left_to_xla(value, allowed):
    assert host.can_stand_in([jax.random.key(0), 1, np.float32([1, value])]) == allowed


def test_a_subnormal_is_seen_at_the_far_end_of_a_large_input():
    large = np.ones((300, 1000), np.float32)
    assert host.can_stand_in([large.T])
    large[-1, -1] = TINY / 2
    assert not host.can_stand_in([large.T])


def test_an_underflow_in_a_large_program_is_found():
    steps = MAX_COMPILED + 1

    def loss(x, rate):  # as a constant, the rate might be folded into one factor
        for _ in range(steps):
            x = x * rate
        return jnp.sum(jnp.log(x))

    rate = np.float32((TINY / 2) ** (1 / steps))
    finding = gg.explain(loss)(np.float32([1e3, 1]), rate).findings[0]
    assert (finding.operation, finding.details["element"], finding.details["operands"]) == ("jnp.log", [1], [0.0])

"""JAX lowers to the operations that `_device/lowering/ordering.py` looks for.

If it stopped doing so, nothing would fail, but each checked step on a GPU would copy all of its parameters.
"""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from gradguard._jax.stablehlo import producers


def producers_of(fun):
    found = set()

    def lower(ctx, value):
        found.update(producers(ctx, value))
        return [value]

    probe = core.Primitive("probe")
    probe.def_abstract_eval(lambda x: x)
    mlir.register_lowering(probe, lower, cacheable=False)
    jax.jit(lambda x: probe.bind(fun(x))).lower(jnp.ones((2, 2)))
    return found


CASES = {
    "argument": (lambda x: x, {None}),
    "product": (lambda x: x @ x, {"stablehlo.dot_general"}),
    "nested jit": (jax.jit(lambda x: x @ x), {"stablehlo.dot_general"}),
    "moved": (
        lambda x: jnp.concatenate([(x @ x).T.reshape(4)[:2], x.sum(0)]),
        {"stablehlo.dot_general", "stablehlo.reduce"},
    ),
    "sum": (lambda x: x @ x + jnp.sin(x), {"stablehlo.dot_general", "stablehlo.sine"}),
    "widened": (lambda x: jnp.sin(x.astype(jnp.bfloat16)).astype(jnp.float32), {"stablehlo.sine"}),
    "narrowed": (lambda x: (x @ x).astype(jnp.bfloat16), {"stablehlo.convert"}),
    "scan": (lambda x: lax.scan(lambda c, _: (c * 2, None), x, length=3)[0], {"stablehlo.while"}),
    "cond": (lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x), {"stablehlo.case"}),
    "scatter": (lambda x: x.at[jnp.array([0, 0])].add(x), {"stablehlo.scatter"}),
    "barrier": (lax.optimization_barrier, {"stablehlo.optimization_barrier"}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_operations_behind_a_value_are_found(case):
    fun, expected = CASES[case]
    assert producers_of(fun) == expected

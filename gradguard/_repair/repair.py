"""Replacing the entries of a derivative that aren't finite, wherever a right value can be found."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from .._jax.arrays import is_traced
from .._jax.config import allow_promotion
from .._jaxpr.flat import present
from .._jaxpr.rewrite.paired import zeros
from .epsilons import may_have_epsilon
from .limit_search import find_limits
from .samples import Arrays, StrongDerivative
from .second_derivative import checked_tangents
from .shards import Shards


def repaired(
    mode: type[StrongDerivative],
    program: Callable[[], core.Jaxpr],
    inputs: list[Any],
    wrt: list[int],
    given: list[Any],
    found: list[Any],
    bad: Any,
) -> list[Any]:
    """JAX's tangents or cotangents, with the NaNs and infinities replaced where that is possible.

    Args:
        mode: `StrongJVP` or `StrongVJP`.
        program: Gives the function's jaxpr. An eager call that is healthy doesn't ask for it.
        given: The tangents of the inputs `wrt`, or the cotangents of the floating-point outputs with None for zero.
        found: What JAX made of them.
        bad: Whether any of that isn't finite.
    """
    if not is_traced([bad]) and not bad:
        return found
    if not all(isinstance(jax.typeof(x), jax.core.ShapedArray) for x in inputs):
        return found  # a further run would write to the mutable array again, or read what has been written since
    jaxpr = program()
    shards = Shards(jaxpr, [*present(given), *found])

    def repair() -> list[Any]:
        constant_inputs, constant_given, wanted = lax.stop_gradient((inputs, given, found))
        with allow_promotion():
            derivative = mode(jaxpr, constant_inputs, wrt, constant_given)
            operands = [*inputs, *present(given)]
            strong = derivative.at(operands)
            constants, are_bad = [*constant_inputs, *present(constant_given)], [~jnp.isfinite(x) for x in wanted]
            epsilon = may_have_epsilon(jaxpr, constant_inputs)
            values, are_strong = find_limits(derivative, constants, lax.stop_gradient(strong), are_bad, epsilon, shards)
            values = [new.astype(old.dtype) for new, old in zip(values, found)]
            return _replaced(derivative, operands, list(found), values, strong, are_strong)

    return lax.cond(shards.any([bad]), repair, lambda: found) if is_traced([bad]) else repair()


def _is_replaced(old: jax.Array, new: jax.Array) -> jax.Array:
    return ~jnp.isfinite(old) & jnp.isfinite(new)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _replaced(
    derivative: StrongDerivative, operands: list[Any], found: Arrays, values: Arrays, strong: Arrays, are_strong: Arrays
) -> Arrays:
    """Put `values` into `found`. The other arguments are there for the JVP rule.

    An entry that can't be repaired stays JAX's own, so that a diagnosis can follow its NaN back to the user's line.
    """
    return [jnp.where(_is_replaced(old, new), new, old) for old, new in zip(found, values)]


def _replaced_jvp(
    derivative: StrongDerivative, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Arrays, Arrays]:
    """An entry that strong zeros got right may be differentiated again. For a limit or a mean, the result is NaN."""
    operands, found, values, _, are_strong = primals
    moving = [i for i, tangent in enumerate(tangents[0]) if not isinstance(tangent, SymbolicZero)]
    old_tangents, own = ([zeros(t.aval) if isinstance(t, SymbolicZero) else t for t in tangents[i]] for i in (1, 3))
    with allow_promotion():
        new_tangents, are_right = checked_tangents(derivative, operands, moving, [tangents[0][i] for i in moving], own)

    def tangent(old: jax.Array, new: jax.Array, old_tangent: jax.Array, new_tangent: jax.Array, is_known: Any) -> Any:
        is_replaced = _is_replaced(old, new)
        # A factor, and not a constant NaN, keeps the tangent linear, which reverse mode needs.
        otherwise = old_tangent * jnp.where(is_replaced & ~is_known, jnp.nan, jnp.ones_like(old))
        return jnp.where(is_replaced & is_known, new_tangent.astype(old.dtype), otherwise)

    are_known = map(jnp.logical_and, are_strong, are_right)
    return _replaced(derivative, *primals), list(map(tangent, found, values, old_tangents, new_tangents, are_known))


_replaced.defjvp(_replaced_jvp, symbolic_zeros=True)

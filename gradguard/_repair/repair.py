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
from .any_lane import in_any_lane
from .epsilons import may_have_epsilon
from .limit_search import find_limits
from .on_demand import on_demand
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
        constant_inputs, constant_given, constant_found = lax.stop_gradient((inputs, given, found))
        with allow_promotion():
            derivative = mode(jaxpr, constant_inputs, wrt, constant_given)
            search = functools.partial(_search, derivative, jaxpr, shards)
            constants = constant_inputs, present(constant_given), constant_found
            values, are_strong = on_demand(search, *constants, work=derivative.work)
            return _replaced(derivative, [*inputs, *present(given)], list(found), values, are_strong)

    is_needed = in_any_lane(shards.any([bad])) if is_traced([bad]) else True
    if is_traced([is_needed]):
        return lax.cond(is_needed, repair, lambda: found)
    return repair() if is_needed else found


def _search(
    derivative: StrongDerivative, jaxpr: core.Jaxpr, shards: Shards, inputs: list[Any], given: Arrays, found: Arrays
) -> tuple[Arrays, Arrays]:
    """`found` with the right values put in, and flags for where those are the strong-zero derivative's own.

    An entry that can't be repaired stays JAX's own, so that a diagnosis can follow its NaN back to the user's line.
    """
    operands, are_bad = [*inputs, *given], [~jnp.isfinite(x) for x in found]
    strong, epsilon = derivative.at(operands), may_have_epsilon(jaxpr, inputs)
    limits, are_strong = find_limits(derivative, operands, strong, are_bad, epsilon, shards)
    limits = [new.astype(old.dtype) for old, new in zip(found, limits)]
    return [jnp.where(_is_replaced(old, new), new, old) for old, new in zip(found, limits)], are_strong


def _is_replaced(old: jax.Array, new: jax.Array) -> jax.Array:
    return ~jnp.isfinite(old) & jnp.isfinite(new)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _replaced(
    derivative: StrongDerivative, operands: list[Any], found: Arrays, values: Arrays, are_strong: Arrays
) -> Arrays:
    """`values`, which replace `found`. The other arguments are there for the JVP rule."""
    return values


def _replaced_jvp(
    derivative: StrongDerivative, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Arrays, Arrays]:
    """An entry that strong zeros got right may be differentiated again. For a limit or a mean, the result is NaN."""
    operands, found, values, are_strong = primals
    moving = [i for i, tangent in enumerate(tangents[0]) if not isinstance(tangent, SymbolicZero)]
    old_tangents = [zeros(t.aval) if isinstance(t, SymbolicZero) else t for t in tangents[1]]
    with allow_promotion():
        new_tangents, are_right = checked_tangents(derivative, operands, moving, [tangents[0][i] for i in moving])

    def tangent(old: jax.Array, new: jax.Array, old_tangent: jax.Array, new_tangent: jax.Array, is_known: Any) -> Any:
        is_replaced = _is_replaced(old, new)
        # A factor, and not a constant NaN, keeps the tangent linear, which reverse mode needs.
        otherwise = old_tangent * jnp.where(is_replaced & ~is_known, jnp.nan, jnp.ones_like(old))
        return jnp.where(is_replaced & is_known, new_tangent.astype(old.dtype), otherwise)

    are_known = map(jnp.logical_and, are_strong, are_right)
    return _replaced(derivative, *primals), list(map(tangent, found, values, old_tangents, new_tangents, are_known))


_replaced.defjvp(_replaced_jvp, symbolic_zeros=True)

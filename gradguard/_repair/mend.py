"""The entries of a derivative that aren't finite, replaced where a right value can be found."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .._program import compat
from .._program.calls import is_traced
from .._program.derivative import present
from .limits import limits
from .samples import Derivative, ForwardDerivative, ReverseDerivative
from .shards import Shards


def mended_cotangents(
    program: Callable[[], core.Jaxpr], inputs: list[Any], wrt: list[int], given: list[Any], found: list[Any], bad: Any
) -> list[Any]:
    """JAX's cotangents of the inputs `wrt`, mended.

    Args:
        program: Gives the function's jaxpr. An eager call that is healthy doesn't ask for it.
        given: The cotangents of the floating-point outputs, with None for zero.
        found: What JAX made of them.
        bad: Whether any of that isn't finite.
    """
    return _mended(ReverseDerivative, program, inputs, wrt, given, found, bad)


def mended_tangents(
    program: Callable[[], core.Jaxpr], inputs: list[Any], wrt: list[int], given: list[Any], found: list[Any], bad: Any
) -> list[Any]:
    """JAX's tangents of the floating-point outputs, mended. `given` are those of the inputs `wrt`."""
    return _mended(ForwardDerivative, program, inputs, wrt, given, found, bad)


def _mended(
    mode: type[Derivative],
    program: Callable[[], core.Jaxpr],
    inputs: list[Any],
    wrt: list[int],
    given: list[Any],
    found: list[Any],
    bad: Any,
) -> list[Any]:
    if not is_traced([bad]) and not bad:
        return found
    if not all(isinstance(jax.typeof(x), jax.core.ShapedArray) for x in inputs):
        return found  # a further run would write to the mutable array again, or read what has been written since
    jaxpr = program()
    shards = Shards(jaxpr, [*present(given), *found])

    def mend() -> list[Any]:
        constant_inputs, constant_given, wanted = lax.stop_gradient((inputs, given, found))
        with compat.lenient():
            derivative = mode(jaxpr, constant_inputs, wrt, constant_given)
            strong = derivative.at([*inputs, *present(given)])
            values, are_strong = limits(
                derivative, lax.stop_gradient(strong), [~jnp.isfinite(x) for x in wanted], shards
            )
            return [
                _replaced(old, new.astype(old.dtype), own.astype(old.dtype), is_strong)
                for old, new, own, is_strong in zip(found, values, strong, are_strong)
            ]

    return lax.cond(shards.any([bad]), mend, lambda: found) if is_traced([bad]) else mend()


def _is_replaced(old: jax.Array, new: jax.Array) -> jax.Array:
    return ~jnp.isfinite(old) & jnp.isfinite(new)


@jax.custom_jvp
def _replaced(old: jax.Array, new: jax.Array, strong: jax.Array, is_strong: jax.Array) -> jax.Array:
    """What stays non-finite is JAX's own entry, so that a diagnosis follows it to the user's line."""
    return jnp.where(_is_replaced(old, new), new, old)


@_replaced.defjvp
def _replaced_jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """An entry that strong zeros got right has their derivative. A limit or a mean has no known derivative."""
    old, new, _, is_strong = primals
    old_tangent, _, strong_tangent, _ = tangents
    is_replaced = _is_replaced(old, new)
    # A factor, and not a constant NaN, keeps the tangent linear, which reverse mode needs.
    otherwise = old_tangent * jnp.where(is_replaced & ~is_strong, jnp.nan, jnp.ones_like(old))
    return _replaced(*primals), jnp.where(is_replaced & is_strong, strong_tangent, otherwise)

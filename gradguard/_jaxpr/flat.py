"""Tracing and differentiating *flat* functions, which take arrays and return a list of arrays, as a jaxpr does."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from .._jax.arrays import is_inexact
from .._jax.equations import jaxpr_and_consts, lowered_jaxpr
from .identify.jax_calls import with_calls_kept


def substituted(values: Sequence[Any], indices: Sequence[int], entries: Sequence[Any]) -> list[Any]:
    """`values` with `entries` at `indices`."""
    merged = list(values)
    for i, entry in zip(indices, entries, strict=True):
        merged[i] = entry
    return merged


def value_and_grads(fun: Callable[..., Sequence[Any]], indices: Sequence[int]) -> Callable[..., tuple[Any, Any]]:
    """For a flat function whose first output is a loss: all its outputs, and the gradients of inputs `indices`."""

    def both(*values: Any) -> tuple[Any, Any]:
        def loss(chosen: list[Any]) -> Any:
            outs = list(fun(*substituted(values, indices, chosen)))
            return outs[0], outs

        grads, outs = jax.grad(loss, has_aux=True)([values[i] for i in indices])
        return outs, grads

    return both


def present(values: Sequence[Any]) -> list[Any]:
    """The values that aren't None."""
    return [value for value in values if value is not None]


def with_gaps(like: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """The reverse of `present`: `values`, with None wherever `like` has it."""
    return substituted(like, [i for i, x in enumerate(like) if x is not None], values)


def pull_back(
    fun: Callable[..., Sequence[Any]], values: Sequence[Any], indices: Sequence[int], cotangents: Sequence[Any]
) -> tuple[Any, Any]:
    """All outputs of a flat function, and the cotangents of inputs `indices` from those of its floating-point outputs.

    An output whose cotangent is None isn't differentiated at all.
    """

    def differentiated(chosen: list[Any]) -> Any:
        outs = list(fun(*substituted(values, indices, chosen)))
        floats = [out for out in outs if is_inexact(jax.typeof(out))]
        return [out for out, ct in zip(floats, cotangents, strict=True) if ct is not None], outs

    _, pullback, outs = jax.vjp(differentiated, [values[i] for i in indices], has_aux=True)
    return outs, pullback(present(cotangents))[0]


def lower(fun: Callable[..., Sequence[Any]], values: Sequence[Any]) -> tuple[core.Jaxpr, list[Any]]:
    """Trace a flat function to a jaxpr of ordinary primitives. Also gives the constants that precede its inputs."""
    return jaxpr_and_consts(lowered_jaxpr(lambda *values: list(fun(*values)), values, with_calls_kept))

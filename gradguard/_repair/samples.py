"""The strong-zero derivative of a program, at its inputs and at points on a line through them."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .._jax.arrays import is_inexact
from .._jaxpr.compile.footprint import work_of
from .._jaxpr.flat import lower, present, pull_back, substituted, with_gaps
from .._jaxpr.graph import Graph
from .._jaxpr.interpreter import Interpreter
from .limit_rule import finite_or_zero, inward_direction
from .packing import Packing, map_alike
from .shards import Shards
from .strong_zeros import repair_rule, strong_zeros

Arrays = list[jax.Array]


class LineSums(NamedTuple):
    """Three scalars for one point of the line, by which `differences.py` checks the derivative there.

    Entries that aren't finite are left out of them, since each entry of an elementwise function may have its domain on
    another side of the point.

    Attributes:
        value: A sum of the function's outputs, or NaN if none is finite.
        slope: That sum's slope along the line, according to the derivative rules.
        spread: The norm of the terms of `slope`, which may happen to cancel.
    """

    value: jax.Array
    slope: jax.Array
    spread: jax.Array


def promoted(x: Any) -> jax.Array:
    """An array with at least 32 bits, since float16 can't even hold the steps and tolerances."""
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


def mean_size(x: jax.Array) -> jax.Array:
    """The mean of the absolute values, with entries that aren't finite as 0."""
    return jnp.sum(finite_or_zero(jnp.abs(x), jnp)) / max(x.size, 1)


def _direction(x: Any, seed: jax.Array) -> jax.Array:
    phase = seed + 1
    for axis in range(x.ndim):
        phase = 1.618034 * phase + lax.broadcasted_iota(jnp.float32, x.shape, axis)
    # The later digits of a sine are random enough, and much cheaper to compile than `jax.random` is.
    factor = 0.5 + (437.585 * jnp.sin(phase)) % 1
    if jnp.iscomplexobj(x):
        factor = factor * jnp.exp(1j * factor)
    return factor * inward_direction(x, mean_size(x), jnp)


def directions(operands: Sequence[Any], positions: Sequence[int], line: int = 0) -> Arrays:
    """A pseudo-random direction in which to move the operands at `positions`. `line` acts as its seed."""
    seeds = [jnp.float32(i + line * len(operands)) for i in positions]
    return map_alike(_direction, [promoted(operands[i]) for i in positions], seeds)


class StrongDerivative(abc.ABC):
    """A program's JVP or VJP with strong zeros, as a function that can be evaluated at other inputs too.

    Its `operands` are the program's inputs, followed by the tangents or cotangents that aren't None. It keeps none of
    the arrays that it is made with: they may be tracers, and a derivative rule uses it after their trace has ended.

    Args:
        wrt: The positions of the inputs that are differentiated.
        given: Their tangents, or the cotangents of the floating-point outputs with None for zero.

    Attributes:
        work: That of the program, as `work_of` counts it.
    """

    def __init__(self, jaxpr: core.Jaxpr, inputs: Sequence[Any], wrt: Sequence[int], given: Sequence[Any]) -> None:
        self.wrt, self.work, self._count = wrt, work_of(jaxpr), len(inputs)
        program = Interpreter(jaxpr, repair_rule, sealed=True)

        def float_outputs(*inputs: Any) -> list[Any]:
            return [out for out, var in zip(program(*inputs), jaxpr.outvars) if is_inexact(var.aval)]

        def differentiated(*operands: Any) -> list[Any]:
            return self._differentiate(
                float_outputs, operands[: self._count], with_gaps(given, operands[self._count :])
            )

        derivative, consts = lower(differentiated, [*inputs, *present(given)])
        # Only the operations that a tangent or a cotangent flows into get strong zeros.
        graph = Graph(derivative)
        linear = graph.downstream(graph.inputs[len(consts) + self._count :])
        paths = {node.site.path for node in graph.nodes if not linear.isdisjoint(node.ins)}
        self._run = functools.partial(strong_zeros(derivative, lambda site: site.path in paths), *consts)

    @abc.abstractmethod
    def _differentiate(self, fun: Any, inputs: Sequence[Any], given: list[Any]) -> list[Any]:
        """The outputs that take part in the derivative, followed by the derivative."""

    @abc.abstractmethod
    def at(self, operands: Sequence[Any]) -> Arrays:
        """The derivative for these operands. Unlike a sample, it can be differentiated again."""

    @abc.abstractmethod
    def _terms(self, inputs: list[Any], given: list[Any], direction: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        """The derivative, and the arrays whose entries add up to `LineSums.value` and to `LineSums.slope`."""

    def sample(
        self, offset: jax.Array, direction: Arrays, operands: Sequence[Any], shards: Shards
    ) -> tuple[Arrays, LineSums]:
        """The derivative, packed, and the sums at the point `inputs + offset * direction`."""
        inputs, given = list(operands[: self._count]), list(operands[self._count :])
        moved = [(inputs[i] + offset * d).astype(inputs[i].dtype) for i, d in zip(self.wrt, direction)]
        derivative, *terms = jax.tree.map(promoted, self._terms(substituted(inputs, self.wrt, moved), given, direction))
        values, slopes = (Packing(arrays).join_small(arrays) for arrays in terms)
        value = shards.sum([jnp.sum(finite_or_zero(x, jnp)) for x in values])
        return Packing(derivative).pack(derivative), LineSums(
            value=jnp.where(shards.any([jnp.isfinite(x) for x in values]), value, jnp.nan),
            slope=shards.sum([jnp.sum(finite_or_zero(x, jnp)) for x in slopes]),
            spread=jnp.sqrt(shards.sum([jnp.sum(finite_or_zero(x, jnp) ** 2) for x in slopes])),
        )


class StrongVJP(StrongDerivative):
    def _differentiate(self, fun: Any, inputs: Sequence[Any], given: list[Any]) -> list[Any]:
        outs, cotangents = pull_back(fun, inputs, self.wrt, given)
        return [*(out for out, ct in zip(outs, given) if ct is not None), *cotangents]

    def at(self, operands: Sequence[Any]) -> Arrays:
        return self._run(*operands)[-len(self.wrt) :]

    def _terms(self, inputs: list[Any], given: list[Any], direction: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        results = self._run(*inputs, *given)
        outs, cotangents = results[: len(given)], results[len(given) :]
        values = [jnp.real(promoted(out) * ct) for out, ct in zip(outs, given)]
        # Where even 64 bits overflow, the strong zeros come from dividing by that infinity, and mean nothing.
        overflows = jnp.array([jnp.any(jnp.isinf(out) & (ct != 0)) for out, ct in zip(outs, given)]).any()
        cotangents = [jnp.where(overflows, jnp.nan, ct) for ct in cotangents]
        return cotangents, values, [jnp.real(ct * d) for ct, d in zip(cotangents, direction)]


class StrongJVP(StrongDerivative):
    def _differentiate(self, fun: Any, inputs: Sequence[Any], given: list[Any]) -> list[Any]:
        chosen = [inputs[i] for i in self.wrt]
        outs, tangents = jax.jvp(lambda *chosen: fun(*substituted(inputs, self.wrt, chosen)), chosen, given)
        return [*outs, *tangents]

    def at(self, operands: Sequence[Any]) -> Arrays:
        results = self._run(*operands)
        return results[len(results) // 2 :]

    def _terms(self, inputs: list[Any], given: list[Any], direction: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        results = self._run(*inputs, *given)
        count = len(results) // 2
        along_line = self.at([*inputs, *(d.astype(t.dtype) for d, t in zip(direction, given))])
        tangents = [jnp.where(jnp.isinf(out), jnp.nan, t) for out, t in zip(results[:count], results[count:])]
        return tangents, list(map(jnp.real, results[:count])), list(map(jnp.real, along_line))

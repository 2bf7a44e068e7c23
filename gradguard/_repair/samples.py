"""The strong-zero derivative at points on a line through the inputs, with a test that it is the function's own."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .._jaxpr.flat import substituted
from .packing import Packing, map_alike
from .shards import Shards
from .strong import StrongDerivative, strong_jvp, strong_vjp

# Between two samples, the trapezoid rule is 4% off for a slope that goes as a square root.
MAX_CURVATURE_ERROR = 0.05
SAME_MISMATCH = 0.1  # one that comes from rounding or curvature changes several times over between the intervals
FLOAT64_EPS, BEYOND_NOISE = 2.0**-52, 100
FROZEN = 1e-3  # a value that changes by less than this share of what its slope predicts has been rounded away


class Sample(NamedTuple):
    """What one point gives.

    Attributes:
        derivative: The tangents or cotangents that are wanted, packed.
        value: A sum of the function's outputs, or NaN if none is finite. Entries that aren't finite are left out of
            these sums, since each entry of an elementwise function may have its domain on another side.
        slope: That sum's slope along the line, according to the derivative rules.
        spread: The norm of the terms of `slope`, which may happen to cancel.
    """

    derivative: list[jax.Array]
    value: jax.Array
    slope: jax.Array
    spread: jax.Array


# A derivative, and the arrays whose entries add up to a sample's `value` and to its `slope`.
Terms = tuple[list[jax.Array], list[jax.Array], list[jax.Array]]


def promoted(x: Any) -> jax.Array:
    """With at least 32 bits, since float16 can't even hold the steps and tolerances."""
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


def finite_or_zero(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def typical_size(x: jax.Array) -> jax.Array:
    """The mean size of the entries, with those that aren't finite as 0."""
    return jnp.sum(finite_or_zero(jnp.abs(x))) / max(x.size, 1)


def _direction(x: Any, seed: jax.Array) -> jax.Array:
    """A direction in which no two entries move alike, and each in proportion to its size.

    Zeros go up, and all else goes toward zero. So a step forward stays inside the usual domains, however many entries
    are on their edges: those of `sqrt(x)` at 0, of `sqrt(1 - x)` at 1, and of `arccos` at both ends.
    """
    x = finite_or_zero(x)
    phase = seed + 1
    for axis in range(x.ndim):
        phase = 1.618034 * phase + lax.broadcasted_iota(jnp.float32, x.shape, axis)
    # The later digits of a sine are random enough, and much cheaper to compile than `jax.random` is.
    factor = 0.5 + (437.585 * jnp.sin(phase)) % 1
    if jnp.iscomplexobj(x):
        factor = factor * jnp.exp(1j * factor)
    size = typical_size(x)
    return factor * jnp.where(x == 0, jnp.where(size > 0, size, 1), -x)


def directions(operands: Sequence[Any], positions: Sequence[int], line: int = 0) -> list[jax.Array]:
    """A direction for the operands at some positions. Each number `line` gives another."""
    seeds = [jnp.float32(i + line * len(operands)) for i in positions]
    return map_alike(_direction, [promoted(operands[i]) for i in positions], seeds)


class Derivative(abc.ABC):
    """A program's strong-zero derivative for given tangents or cotangents, at its inputs and near them.

    Its `operands` are the inputs, and then the tangents or cotangents. It keeps none of them: a derivative rule holds
    on to it after their trace has ended.
    """

    def __init__(self, jaxpr: core.Jaxpr, inputs: Sequence[Any], wrt: Sequence[int], given: Sequence[Any]) -> None:
        self.wrt, self._count = wrt, len(inputs)
        self._run = self._trace(jaxpr, inputs, wrt, given)

    @staticmethod
    @abc.abstractmethod
    def _trace(
        jaxpr: core.Jaxpr, inputs: Sequence[Any], wrt: Sequence[int], given: Sequence[Any], /
    ) -> StrongDerivative: ...

    @abc.abstractmethod
    def at(self, operands: Sequence[Any]) -> list[jax.Array]:
        """The derivative for these operands. Unlike a sample, it can be differentiated again."""

    @abc.abstractmethod
    def _terms(self, inputs: list[Any], given: list[Any], direction: list[jax.Array]) -> Terms: ...

    def sample(self, offset: jax.Array, direction: list[jax.Array], operands: Sequence[Any], shards: Shards) -> Sample:
        """At a signed distance from the inputs, in units of `direction`."""
        inputs, given = list(operands[: self._count]), list(operands[self._count :])
        moved = [(inputs[i] + offset * d).astype(inputs[i].dtype) for i, d in zip(self.wrt, direction)]
        terms = jax.tree.map(promoted, self._terms(substituted(inputs, self.wrt, moved), given, direction))
        derivative = Packing(terms[0]).pack(terms[0])
        values, slopes = (Packing(arrays).join_small(arrays) for arrays in terms[1:])
        value = shards.sum([jnp.sum(finite_or_zero(x)) for x in values])
        return Sample(
            derivative,
            value=jnp.where(shards.any([jnp.isfinite(x) for x in values]), value, jnp.nan),
            slope=shards.sum([jnp.sum(finite_or_zero(x)) for x in slopes]),
            spread=jnp.sqrt(shards.sum([jnp.sum(finite_or_zero(x) ** 2) for x in slopes])),
        )


class ReverseDerivative(Derivative):
    _trace = staticmethod(strong_vjp)

    def at(self, operands: Sequence[Any]) -> list[jax.Array]:
        return self._run(*operands)[-len(self.wrt) :]

    def _terms(self, inputs: list[Any], given: list[Any], direction: list[jax.Array]) -> Terms:
        results = self._run(*inputs, *given)
        outs, cotangents = results[: len(given)], results[len(given) :]
        values = [jnp.real(promoted(out) * ct) for out, ct in zip(outs, given)]
        # Where even 64 bits overflow, the strong zeros come from dividing by that infinity, and mean nothing.
        overflows = jnp.array([jnp.any(jnp.isinf(out) & (ct != 0)) for out, ct in zip(outs, given)]).any()
        cotangents = [jnp.where(overflows, jnp.nan, ct) for ct in cotangents]
        return cotangents, values, [jnp.real(ct * d) for ct, d in zip(cotangents, direction)]


class ForwardDerivative(Derivative):
    _trace = staticmethod(strong_jvp)

    def at(self, operands: Sequence[Any]) -> list[jax.Array]:
        results = self._run(*operands)
        return results[len(results) // 2 :]

    def _terms(self, inputs: list[Any], given: list[Any], direction: list[jax.Array]) -> Terms:
        results = self._run(*inputs, *given)
        count = len(results) // 2
        along_line = self._run(*inputs, *(d.astype(t.dtype) for d, t in zip(direction, given)))[count:]
        tangents = [jnp.where(jnp.isinf(out), jnp.nan, t) for out, t in zip(results[:count], results[count:])]
        return tangents, list(map(jnp.real, results[:count])), list(map(jnp.real, along_line))


def _mismatch(first: Sample, second: Sample, distance: jax.Array) -> jax.Array:
    """The slope between two samples by their values, less that by their derivatives."""
    return (second.value - first.value) / distance - (first.slope + second.slope) / 2


class Differences(NamedTuple):
    """What the function's values on one side say of its derivatives there.

    Attributes:
        confirm: They agree.
        refute: They don't, as under a surrogate rule or `stop_gradient`. If rounding spoils the test, neither holds.
        are_frozen: The values don't change in spite of their slope, since the step is too short.
        skip_something: The values don't lead back to the one at the inputs: something lies before the nearest sample.
    """

    confirm: jax.Array
    refute: jax.Array
    are_frozen: jax.Array
    skip_something: jax.Array


def check_differences(
    side: Sequence[Sample], offsets: Sequence[jax.Array], centre: jax.Array, tolerance: float
) -> Differences:
    """For a side's three samples, and the value at the `centre`.

    A surrogate rule is told from rounding by a mismatch that is the same in both intervals.
    """
    near, middle, far = side
    inner, outer = _mismatch(near, middle, offsets[1] - offsets[0]), _mismatch(middle, far, offsets[2] - offsets[1])
    size = (jnp.abs(near.slope + middle.slope) + near.spread + middle.spread) / 2
    # A fixed allowance would be met by chance. This one is tiny unless the slope really changes between the samples.
    curvature = jnp.minimum(jnp.abs(middle.slope - near.slope) / 2, MAX_CURVATURE_ERROR * size)
    confirm = jnp.isfinite(size) & (jnp.abs(inner) <= curvature + tolerance * size)
    refute = ~confirm & (jnp.abs(inner - outer) < SAME_MISMATCH * jnp.abs(inner))
    stand_still = jnp.abs(far.value - near.value) < FROZEN * jnp.abs(far.slope * offsets[2])

    slope_halfway = near.slope - (middle.slope - near.slope) * offsets[0] / (offsets[1] - offsets[0]) / 2
    skipped = jnp.abs((near.value - centre) / offsets[0] - slope_halfway)
    noise = jnp.abs(inner) + jnp.abs(outer) + FLOAT64_EPS * (size + jnp.abs(near.value))
    return Differences(confirm, refute, stand_still & ~confirm & ~refute, skipped > BEYOND_NOISE * noise)

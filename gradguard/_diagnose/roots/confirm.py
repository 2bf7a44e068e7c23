"""Testing suspects against the same entries of the step in 64 bits."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..._jaxpr.observe import Observed, Observer, Visit
from ..._jaxpr.sites import Site
from ..._replay.float64_run import Float64Run
from ..._replay.meshes import FlatFunction
from ..._replay.run import Run
from ..._report.evidence.roots import Root, RootReason
from ..nonfinite.causes import FailingCall
from ..places import place_of
from .chase import Flaw, Reading, Suspect

_Numbers = dict[int, jax.Array]  # by the position of their reading


class Confirmed(NamedTuple):
    root: Root
    site: Site


def confirm(run: Run, suspects: Sequence[Suspect], needs_wide_value: bool) -> Confirmed | None:
    """The first suspect whose entry is free of its flaw in 64 bits.

    Args:
        needs_wide_value: If false, one whose operands prove it guilty will do too. `exp(-1e4)` is 0 in any dtype.
    """
    if not suspects:
        return None
    if suspects[0].reason is RootReason.FUSION or suspects[0].constant:
        return _confirmed(run, suspects[0], None)  # both were seen directly

    readings = [suspect.reading for suspect in suspects] + [each.through for each in suspects if each.through]
    exact = dict(zip(readings, _in_64_bits(run, readings)))
    for suspect in suspects:
        if all(_is_cured(reading, exact[reading]) for reading in (suspect.reading, suspect.through) if reading):
            return _confirmed(run, suspect, exact[suspect.reading])
    for suspect in suspects:
        if suspect.is_certain and not needs_wide_value:
            return _confirmed(run, suspect, None)
    return None


def _is_cured(reading: Reading, exact: float) -> bool:
    if not math.isfinite(exact):
        return False
    if reading.flaw is Flaw.ONE:
        return np.sign(abs(exact) - 1) != np.sign(abs(reading.value) - 1)
    if reading.flaw is Flaw.SIGN:
        return np.sign(exact) != np.sign(reading.value)
    return exact != reading.value


def _confirmed(run: Run, suspect: Suspect, exact: float | None) -> Confirmed:
    reading = suspect.reading
    # What the last step of a longer call got is not what the user passed.
    tells_operands = suspect.is_inner or FailingCall(run.replay, reading.site).is_one_operation
    root = Root(
        place=place_of(reading.site, iterations=reading.iterations),
        reason=suspect.reason,
        element=reading.element,
        value=reading.value,
        dtype=reading.dtype,
        exact=exact,
        operands=suspect.operands if tells_operands else (),
        is_inner=suspect.is_inner,
        constant=suspect.constant,
    )
    return Confirmed(root, reading.site)


class _Reader(Observer[_Numbers]):
    """Picks out some entries, each at its own iterations. One that is never reached stays NaN."""

    def __init__(self, readings: Sequence[Reading]) -> None:
        self._readings = readings

    def watches(self, site: Site) -> bool:
        return any(reading.site.path == site.path for reading in self._readings)

    def start(self, site: Site) -> _Numbers:
        positions = [i for i, reading in enumerate(self._readings) if reading.site.path == site.path]
        return dict.fromkeys(positions, jnp.asarray(np.nan, float))

    def note(self, record: _Numbers, visit: Visit) -> _Numbers:
        noted = {}
        for i, before in record.items():
            reading, is_now = self._readings[i], jnp.bool_(True)
            for iteration, wanted in zip(visit.iterations, reading.iterations):
                is_now &= iteration == wanted
            value = jnp.asarray(visit.results[reading.result])[reading.element]
            noted[i] = jnp.where(is_now, value.astype(before.dtype), before)
        return noted


def _in_64_bits(run: Run, readings: Sequence[Reading]) -> list[float]:
    def with_readings_as_outputs(jaxpr: core.Jaxpr) -> FlatFunction:
        def read(*values: Any) -> list[jax.Array]:
            numbers: _Numbers = {}
            for record in Observed(jaxpr, _Reader(readings), inline=True).records(*values).values():
                numbers |= record
            return [jnp.stack([numbers[i] for i in range(len(readings))])] * len(jaxpr.outvars)

        return read

    outputs = Float64Run(run, with_readings_as_outputs, {reading.site.path for reading in readings}).outputs
    return next(iter(outputs.values())).tolist() if outputs else [math.nan] * len(readings)

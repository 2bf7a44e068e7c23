"""Steps that are too large: the loss grows from step to step, and with smaller updates it doesn't."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..._report.evidence.origin import Instability
from ..history.stored import copied
from .rerun import Rerun

FACTORS = (0.5, 0.25, 0.1, 0.03, 0.01, 0.003, 0.001)
TIMID = 0.1  # below this, updates may cure anything by doing nothing, so they must be seen to lower the loss
WINDOW, SMOOTHING = 20, 5  # steps: of the losses that count as ordinary, and of the median that finds the lowest
HEADROOM = 3  # a loss is high once it is this many times the largest ordinary one
GROWTH = 10  # it has blown up once it is this many times that again
LEAD = 10  # steps before the loss shows it, the oscillation is already growing


def instability(rerun: Rerun, index: int, parameters: Sequence[int]) -> Instability | None:
    """For trouble at the step `index`. `parameters` are the leaves that the loss is computed from."""
    start = rerun.beginning(index)
    readings = [entry.reading for entry in rerun.entries[start : index + 1]]
    has_loss = all(reading.loss is not None for reading in readings)
    levels = np.array([_level(reading, parameters, has_loss) for reading in readings])
    if (found := _growth(levels)) is None:
        return None
    onset, high = found

    first = start + max(onset - LEAD, 0)
    detour = rerun.detour(first)
    last = _last_step(detour, index)
    if detour is not rerun and _is_cured(detour, first, last, 1.0, parameters, high, has_loss):
        return None  # the cure was to leave out what the caller did between the steps
    for factor in FACTORS:
        if _is_cured(detour, first, last, factor, parameters, high, has_loss):
            finite = [reading for reading in readings if np.isfinite(reading.sizes[list(parameters)]).all()] or readings
            growth = finite[-1].sizes / np.maximum(readings[onset].sizes, np.finfo(np.float32).tiny)
            names = rerun.entries[index].inputs.state_names
            return Instability(
                step=rerun.entries[start + onset].number,
                losses=(float(levels[onset]), float(levels[np.isfinite(levels)].max())) if has_loss else None,
                factor=factor,
                replayed=(rerun.entries[first].number, rerun.entries[last].number),
                leaves=[names[i] for i in sorted(parameters, key=lambda i: -growth[i]) if growth[i] > HEADROOM],
            )
    return None


def last_ordinary_step(rerun: Rerun, index: int) -> int | None:
    """If the loss had blown up before the step at `index`, the number of the last step at which it hadn't."""
    losses = [entry.reading.loss for entry in rerun.entries[: index + 1]]
    found = None if None in losses else _growth(np.array(losses))
    return None if found is None else rerun.entries[found[0]].number


def _level(reading: Any, parameters: Sequence[int], has_loss: bool) -> float:
    return reading.loss if has_loss else float(np.max(reading.sizes[list(parameters)], initial=0))


def _growth(levels: np.ndarray) -> tuple[int, float] | None:
    """The last step at which a level that has blown up was ordinary, and the level above which it is high."""
    finite = np.flatnonzero(np.isfinite(levels))
    if len(finite) < 2:
        return None
    values = levels[finite]
    smooth = [np.median(values[max(i - SMOOTHING + 1, 0) : i + 1]) for i in range(len(values))]
    lowest = int(np.argmin(smooth))
    ordinary = values[max(lowest - WINDOW, 0) : lowest + 1]
    top, scale = float(ordinary.max()), float(max(np.abs(ordinary).max(), np.ptp(ordinary)))
    high = top + (HEADROOM - 1) * scale
    onset = np.flatnonzero(values <= top)[-1]
    if values[onset:].max() <= top + GROWTH * HEADROOM * scale:
        return None
    return int(finite[onset]), high


def _last_step(rerun: Rerun, index: int) -> int:
    """The steps after the trouble are replayed too, so that putting it off doesn't pass for a cure."""
    last = index
    while last + 1 < len(rerun.entries) and not rerun.entries[last + 1].edits:
        last += 1
    return last


@jax.jit
def _part_way(old: list[jax.Array], new: list[jax.Array], factor: float) -> list[jax.Array]:
    return [(a + factor * (b - a)).astype(b.dtype) for a, b in zip(old, new)]


def _is_cured(
    rerun: Rerun, first: int, last: int, factor: float, parameters: Sequence[int], high: float, has_loss: bool
) -> bool:
    """Only the parameters' updates are scaled, and not the moments', which is what a learning rate does."""
    state, levels = rerun.state_before(first), []
    must_descend = has_loss and factor < TIMID
    at_first = rerun.effect(last, state).reading.loss if must_descend else math.inf
    for i in range(first, last + 1):
        old = copied([state[k] for k in parameters])
        state, measured = rerun.step(i, state)
        reading = rerun.reading(measured)
        if reading.bad(rerun.past.allowed):
            return False
        levels.append(_level(reading, parameters, has_loss))
        for k, leaf in zip(parameters, _part_way(old, [state[k] for k in parameters], factor)):
            state[k] = leaf
        if i < last:
            state = rerun.edited(i + 1, state)
    return max(levels[-2:]) <= high and levels[-1] < (at_first or math.inf)

"""Finds that the learning rate is too high: the loss grows from step to step, and with smaller updates it doesn't.

The *level* of a step is its loss or, if it returns none, the largest magnitude in its parameters.
"""

import math
from collections.abc import Sequence

import jax
import numpy as np

from ..._report.evidence.origin import Instability
from ..history.summaries import StepSummary
from .history_replay import HistoryReplay

FACTORS = (0.5, 0.25, 0.1, 0.03, 0.01, 0.003, 0.001)  # the updates are scaled by each in turn
TINY_FACTOR = 0.1  # smaller updates may avoid any failure by doing nothing, so they must also lower the loss
# The lowest level is found with a running median over `SMOOTHING` steps. The `WINDOW` steps before it are ordinary.
WINDOW, SMOOTHING = 20, 5
HEADROOM = 3  # a loss is high once it is this many times the largest ordinary one
GROWTH = 10  # it has blown up at `GROWTH * HEADROOM` times the largest ordinary one
LEAD = 10  # an oscillation is already growing this many steps before the loss shows it


def instability(replay: HistoryReplay, index: int, parameters: Sequence[int]) -> Instability | None:
    """The instability that led up to the step at `index`, if any. `parameters` are the leaves that the loss reads."""
    start = replay.beginning(index)
    summaries = [record.summary for record in replay.records[start : index + 1]]
    has_loss = all(summary.loss is not None for summary in summaries)
    levels = np.array([_level(summary, parameters, has_loss) for summary in summaries])
    if (found := _growth(levels)) is None:
        return None
    onset, high = found

    first = start + max(onset - LEAD, 0)
    diverged = replay.diverging_at(first)
    last = _last_step(diverged, index)
    if diverged is not replay and _is_cured(diverged, first, last, 1.0, parameters, high, has_loss):
        return None  # just leaving out the caller's edits is a cure, so a smaller factor would prove nothing
    for factor in FACTORS:
        if _is_cured(diverged, first, last, factor, parameters, high, has_loss):
            finite = [each for each in summaries if np.isfinite(each.sizes[list(parameters)]).all()] or summaries
            growth = finite[-1].sizes.astype(float) / np.maximum(summaries[onset].sizes, np.finfo(np.float32).tiny)
            names = replay.records[index].inputs.state_names
            return Instability(
                step=replay.records[start + onset].number,
                losses=(float(levels[onset]), float(levels[np.isfinite(levels)].max())) if has_loss else None,
                factor=factor,
                replayed=(replay.records[first].number, replay.records[last].number),
                leaves=[names[i] for i in sorted(parameters, key=lambda i: -growth[i]) if growth[i] > HEADROOM],
            )
    return None


def last_ordinary_step(replay: HistoryReplay, index: int) -> int | None:
    """If the loss had blown up before the step at `index`, the number of the last step at which it hadn't."""
    losses = [record.summary.loss for record in replay.records[: index + 1]]
    found = None if None in losses else _growth(np.array(losses))
    return None if found is None else replay.records[found[0]].number


def _level(summary: StepSummary, parameters: Sequence[int], has_loss: bool) -> float:
    if has_loss and summary.loss is not None:
        return summary.loss
    return float(np.max(summary.sizes[list(parameters)], initial=0))


def _growth(levels: np.ndarray) -> tuple[int, float] | None:
    """If the level has blown up: the last step at which it was ordinary, and the threshold for a high level."""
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


def _last_step(replay: HistoryReplay, index: int) -> int:
    """How far to replay. Later steps are included, so that a failure that is only put off doesn't pass for a cure."""
    last = index
    while last + 1 < len(replay.records) and not replay.records[last + 1].edits:
        last += 1
    return last


@jax.jit
def part_way(old: jax.Array, new: jax.Array, factor: float) -> jax.Array:
    return (old + factor * (new - old)).astype(new.dtype)


def _is_cured(
    replay: HistoryReplay, first: int, last: int, factor: float, parameters: Sequence[int], high: float, has_loss: bool
) -> bool:
    """Whether the steps from `first` to `last` end below `high`, with their updates scaled by `factor`.

    As with a lower learning rate, only the parameters' updates are scaled, and not those of the optimizer's moments.
    """
    must_descend = has_loss and factor < TINY_FACTOR
    at_first = replay.effect(last, replay.state_before(first)).summary.loss if must_descend else math.inf
    summaries = replay.with_changed_updates(first, last, parameters, lambda _, old, new: part_way(old, new, factor))
    if summaries is None:
        return False
    levels = [_level(summary, parameters, has_loss) for summary in summaries[-2:]]
    return max(levels) <= high and levels[-1] < (at_first or math.inf)

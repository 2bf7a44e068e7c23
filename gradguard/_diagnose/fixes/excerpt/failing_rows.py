"""Cutting an excerpt's large arrays down to the rows that fail, where those are seen to give the same results."""

import math
from collections.abc import Mapping

import numpy as np

from ...._jaxpr.finiteness import to_host
from ...._replay.run import Run
from ..output_errors import tolerance_of
from .fewer_rows import NeedsAllRows, Rows
from .programs import run_of

MAX_ENTRIES = 1 << 18  # an excerpt whose arrays are no larger is quick enough
FAILING_ROWS, OTHER_ROWS = 24, 8  # of an axis, at most


def on_failing_rows(before: Run, after: Run, guilty: Mapping[int, int]) -> tuple[Run, Run]:
    """Two runs of an excerpt with shorter axes, or else as they are.

    Args:
        guilty: By the length of an axis, the row that the report names.
    """
    for length in sorted({size for shape in _shapes(before) for size in shape}, reverse=True):
        is_large = any(length in shape and math.prod(shape) > MAX_ENTRIES for shape in _shapes(before))
        if not is_large or length <= FAILING_ROWS + OTHER_ROWS:
            continue
        rows = _choose_rows(before, length, guilty.get(length, 0))
        if (old := _on(rows, before)) and old.bad and (new := _on(rows, after)):
            before, after = old, new
    return before, after


def _shapes(run: Run) -> list[tuple[int, ...]]:
    graph = run.replay.graph
    return [graph.avals[slot].shape for slot in (*graph.inputs, *graph.outputs)]


def _choose_rows(run: Run, length: int, guilty: int) -> Rows:
    is_bad = np.zeros(length, bool)
    for i in run.bad:
        entries = run.bad_entries(i)
        for axis in (axis for axis, size in enumerate(entries.shape) if size == length):
            is_bad |= entries.any(tuple(other for other in range(entries.ndim) if other != axis))
    random = np.random.default_rng(0)
    failing, others = (random.permutation(np.flatnonzero(rows)) for rows in (is_bad, ~is_bad))
    return Rows(length, sorted({guilty, *failing[: FAILING_ROWS - 1].tolist(), *others[:OTHER_ROWS].tolist()}))


def _on(rows: Rows, whole: Run) -> Run | None:
    """The run on some rows, if it gives those rows of the whole run's outputs."""
    try:
        run = run_of(rows.subject(whole.replay.subject))
    except NeedsAllRows:
        return None
    with_rows = [i for i in whole.allowed if rows.length in np.shape(whole.stored_output(i))]
    tolerance = tolerance_of(whole)

    def agrees(i: int) -> bool:
        expected, found = to_host(rows.of(whole.stored_output(i))), run.output(i)
        noise = tolerance * np.abs(expected).mean(where=np.isfinite(expected)) if np.isfinite(expected).any() else 0
        return np.allclose(found, expected, tolerance, noise, equal_nan=True)

    return run if with_rows and all(map(agrees, with_rows)) else None

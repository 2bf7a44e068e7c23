"""Finds the entry that sets guilty examples apart from ordinary ones.

This only describes: it takes a replay to blame.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._report.evidence.origin import OddEntry, Oddity

FAR = 2.0  # an entry is far out if it is outside the ordinary range by this many times that range's width


class _UsualRange(NamedTuple):
    """The range of ordinary examples, for each column of a table. Images, sequences and the like have just one.

    `unit` is its width, or a substitute if that is 0.
    """

    least: np.ndarray
    most: np.ndarray
    unit: np.ndarray


def _real(rows: np.ndarray) -> np.ndarray:
    return np.abs(rows) if np.iscomplexobj(rows) else rows.astype(np.float64)


def _range(ordinary: np.ndarray) -> _UsualRange:
    axes, is_finite = 0 if ordinary.ndim <= 2 else None, np.isfinite(ordinary)
    least = np.min(ordinary, axes, where=is_finite, initial=np.inf)
    most = np.max(ordinary, axes, where=is_finite, initial=-np.inf)
    width = np.where(most > least, most - least, np.abs(most))
    # A column that has always been 0, such as a pixel in a corner, gets the width of the widest.
    return _UsualRange(least, most, np.where(width > 0, width, np.max(width) or 1))


def _distances(rows: np.ndarray, usual: _UsualRange) -> np.ndarray:
    """How far each entry is outside the usual range, in widths of that range."""
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.maximum(usual.least - rows, rows - usual.most) / usual.unit, nan=0, neginf=0)


def _is_novel(rows: np.ndarray, ordinary: np.ndarray) -> np.ndarray:
    """Which entries aren't finite. NaN or inf doesn't count if ordinary examples have it too, as in a mask of -inf."""
    is_novel = np.zeros(rows.shape, bool)
    for test in (np.isnan, np.isinf):
        if not test(ordinary).any():
            is_novel |= test(rows)
    return is_novel


def rows_far_out(rows: np.ndarray, ordinary: np.ndarray) -> list[int]:
    rows, ordinary = _real(rows), _real(ordinary)
    is_odd = _is_novel(rows, ordinary) | (_distances(rows, _range(ordinary)) > FAR)
    return np.flatnonzero(is_odd.reshape(len(rows), -1).any(axis=1)).tolist()


def oddest(
    name: str, batch: np.ndarray, examples: Sequence[int], ordinary: np.ndarray
) -> tuple[float, OddEntry] | None:
    """The entry of some `examples` that stands out most in one leaf of a batch, and a score of how far out it is."""
    is_integer = batch.dtype.kind in "biu"
    rows, ordinary = _real(batch[list(examples)]), _real(ordinary)
    usual = _range(ordinary)
    distances = _distances(rows, usual)

    def odd_entry(scores: np.ndarray, oddity: Oddity) -> tuple[float, OddEntry]:
        row, *within = map(int, np.unravel_index(np.argmax(scores), scores.shape))
        least, most = (np.broadcast_to(x, rows.shape[: scores.ndim][1:])[*within] for x in usual[:2])
        figures = [int(x) if is_integer else float(x) for x in (rows[row, *within], least, most)]
        return float(scores.max()), OddEntry(name, (examples[row], *within), figures[0], figures[1], figures[2], oddity)

    if (is_novel := _is_novel(rows, ordinary)).any():
        return odd_entry(is_novel, Oddity.NOT_FINITE)
    if distances.max() > FAR:
        return odd_entry(distances, Oddity.FAR)
    is_blank = ~rows.reshape(len(rows), -1).any(axis=1)
    if rows.ndim > 1 and is_blank.any() and ordinary.reshape(len(ordinary), -1).any(axis=1).all():
        return 1.0, OddEntry(name, (examples[int(np.argmax(is_blank))],), 0, 0, 0, Oddity.ZEROS)
    if (has_other_sign := (rows <= 0) & (usual.least > 0)).any() and not is_integer:
        return odd_entry(has_other_sign, Oddity.SIGN)
    if is_integer and ((rows > ordinary.max()) | (rows < ordinary.min())).any():
        return odd_entry(distances, Oddity.JUST_OUTSIDE)
    return None

"""What sets guilty examples apart from ordinary ones. This describes; only a replay can blame."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._report.evidence.origin import Feature, Oddity

FAR = 2.0  # an entry is far out if it is this many times the ordinary range beyond that range


class _Range(NamedTuple):
    """For each column of a table. Images, sequences and the like have one range for all of their entries."""

    least: np.ndarray
    most: np.ndarray
    unit: np.ndarray


def _real(rows: np.ndarray) -> np.ndarray:
    return np.abs(rows) if np.iscomplexobj(rows) else rows.astype(np.float64)


def _range(ordinary: np.ndarray) -> _Range:
    axes, is_finite = 0 if ordinary.ndim <= 2 else None, np.isfinite(ordinary)
    least = np.min(ordinary, axes, where=is_finite, initial=np.inf)
    most = np.max(ordinary, axes, where=is_finite, initial=-np.inf)
    width = np.where(most > least, most - least, np.abs(most))
    # A column that has only been 0, as a pixel in a corner has, is measured by the others.
    return _Range(least, most, np.where(width > 0, width, np.max(width) or 1))


def _distances(rows: np.ndarray, usual: _Range) -> np.ndarray:
    """How far each entry is beyond the range, in its units."""
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.maximum(usual.least - rows, rows - usual.most) / usual.unit, nan=0, neginf=0)


def _is_novel(rows: np.ndarray, ordinary: np.ndarray) -> np.ndarray:
    """The entries that aren't finite, unless ordinary examples have their like, as in a mask of -inf."""
    is_novel = np.zeros(rows.shape, bool)
    for test in (np.isnan, np.isinf):
        if not test(ordinary).any():
            is_novel |= test(rows)
    return is_novel


def rows_far_out(rows: np.ndarray, ordinary: np.ndarray) -> list[int]:
    rows, ordinary = _real(rows), _real(ordinary)
    is_odd = _is_novel(rows, ordinary) | (_distances(rows, _range(ordinary)) > FAR)
    return np.flatnonzero(is_odd.reshape(len(rows), -1).any(axis=1)).tolist()


def oddest(name: str, batch: np.ndarray, examples: Sequence[int], ordinary: np.ndarray) -> tuple[float, Feature] | None:
    """The entry of some examples that stands out most in one leaf, after how far out it is."""
    is_integer = batch.dtype.kind in "biu"
    rows, ordinary = _real(batch[list(examples)]), _real(ordinary)
    usual = _range(ordinary)
    distances = _distances(rows, usual)

    def feature(scores: np.ndarray, oddity: Oddity) -> tuple[float, Feature]:
        row, *within = map(int, np.unravel_index(np.argmax(scores), scores.shape))
        least, most = (np.broadcast_to(x, rows.shape[: scores.ndim][1:])[*within] for x in usual[:2])
        figures = [int(x) if is_integer else float(x) for x in (rows[row, *within], least, most)]
        return float(scores.max()), Feature(name, (examples[row], *within), figures[0], figures[1], figures[2], oddity)

    if (is_novel := _is_novel(rows, ordinary)).any():
        return feature(is_novel, Oddity.NOT_FINITE)
    if distances.max() > FAR:
        return feature(distances, Oddity.FAR)
    is_blank = ~rows.reshape(len(rows), -1).any(axis=1)
    if rows.ndim > 1 and is_blank.any() and ordinary.reshape(len(ordinary), -1).any(axis=1).all():
        return 1.0, Feature(name, (examples[int(np.argmax(is_blank))],), 0, 0, 0, Oddity.ZEROS)
    if (has_other_sign := (rows <= 0) & (usual.least > 0)).any() and not is_integer:
        return feature(has_other_sign, Oddity.SIGN)
    if is_integer and ((rows > ordinary.max()) | (rows < ordinary.min())).any():
        return feature(distances, Oddity.JUST_OUTSIDE)
    return None

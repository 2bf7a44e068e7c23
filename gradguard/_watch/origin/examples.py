"""The guilty examples of a guilty batch: found by running its step with the other rows taken from an ordinary one."""

from collections.abc import Callable, Collection

import numpy as np

from ..._report.evidence.origin import GuiltyBatch
from .batch import Examples, stand_ins
from .features import oddest, rows_far_out
from .rerun import Data, Rerun
from .subsets import all_guilty

MAX_SEARCHED = 16  # examples that are looked for one by one; more are found only if they stand out in the data
COMPARED_BATCHES = 16  # give the range of ordinary examples
COMPARED_ENTRIES = 1 << 24  # or fewer, if they have this many entries

DoesHarm = Callable[[Data], bool]


def guilty_examples(
    rerun: Rerun, index: int, ordinary: Data, does_harm: DoesHarm, avoided: Collection[int] = ()
) -> GuiltyBatch:
    """A batch, the rows without which it does no harm, and what stands out in them. `avoided` steps aren't ordinary."""
    examples = Examples(rerun.entries[index], ordinary)
    step = rerun.entries[index].number
    if not examples.count:
        return GuiltyBatch(step=step, examples=[], feature=None)
    compared = _ordinary_rows(rerun, index, examples, avoided)
    rows = _guilty_rows(examples, does_harm, compared)

    innocent = sorted(set(range(examples.count)).difference(rows)) if rows else []
    features = []
    for i, batch in examples.rows.items():
        others = np.concatenate([batch[innocent], *compared[i]])
        if len(others) and (found := oddest(examples.name(i), batch, rows or range(examples.count), others)):
            distance, feature = found
            rank = feature.oddity, examples.is_argument(i), distance
            features.append((rank, feature._replace(element=examples.as_passed(i, feature.element))))
    _, feature = max(features, key=lambda found: found[0], default=(0, None))
    return GuiltyBatch(step=step, examples=rows, is_whole=len(rows) == examples.count > 1, feature=feature)


def _ordinary_rows(
    rerun: Rerun, index: int, examples: Examples, avoided: Collection[int]
) -> dict[int, list[np.ndarray]]:
    """For each leaf, its value in some neighbouring batches that are finite."""
    count = min(COMPARED_BATCHES, max(COMPARED_ENTRIES // sum(rows.size for rows in examples.rows.values()), 1))
    others = [rerun.entries[i] for i in stand_ins(rerun.entries, index, avoided)[:count]]
    compared = {}
    for i, own in examples.rows.items():
        batches = [examples.rows_of(i, other.data[i].get()) for other in others]
        compared[i] = [batch for batch in batches if batch.shape[1:] == own.shape[1:] and batch.ndim == own.ndim]
        compared[i] = [batch for batch in compared[i] if not np.isnan(batch).any()] or compared[i]
    return compared


def _guilty_rows(examples: Examples, does_harm: DoesHarm, compared: dict[int, list[np.ndarray]]) -> list[int]:
    everything = list(range(examples.count))
    # Where no other batch has these shapes, an innocent row of its own fills the places of the others.
    fillings = [examples.ordinary_rows] if examples.ordinary_rows else [examples.repeated(0), examples.repeated(-1)]
    filling = next((rows for rows in fillings if not does_harm(examples.mixed([], rows))), None)
    if filling is None:
        return []

    def with_only(rows: list[int]) -> bool:
        return does_harm(examples.mixed(rows, filling))

    far_out: set[int] = set()
    for i, batches in compared.items():
        if batches:
            far_out.update(rows_far_out(examples.rows[i], np.concatenate(batches)))
    if len(far_out) > MAX_SEARCHED and not with_only([row for row in everything if row not in far_out]):
        return sorted(far_out)
    rows, is_all = all_guilty(everything, with_only, MAX_SEARCHED)
    return rows if is_all else []

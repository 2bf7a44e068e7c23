"""Finds the guilty examples of a guilty batch, by running its step with the other rows taken from an ordinary batch."""

from collections.abc import Callable, Collection

import numpy as np

from ..._report.evidence.origin import GuiltyBatch
from .batch import BatchRows, substitutes
from .history_replay import Data, HistoryReplay
from .odd_entries import oddest, rows_far_out
from .subsets import all_guilty

MAX_SEARCHED = 16  # the most examples that are found by search; more only if they stand out in the data
COMPARED_BATCHES = 16  # neighbouring batches that show the range of ordinary examples
COMPARED_ENTRIES = 1 << 24  # fewer are used if they would have more entries than this

DoesHarm = Callable[[Data], bool]


def guilty_examples(
    replay: HistoryReplay, index: int, ordinary: Data, does_harm: DoesHarm, avoided: Collection[int] = ()
) -> GuiltyBatch:
    """Describe a guilty batch: the rows without which it does no harm, and the entry that stands out in them.

    The batches of the `avoided` steps are not used as ordinary ones.
    """
    examples = BatchRows(replay.records[index], ordinary)
    step = replay.records[index].number
    if not examples.count:
        return GuiltyBatch(step=step, examples=[], odd_entry=None)
    compared = _ordinary_rows(replay, index, examples, avoided)
    rows = _guilty_rows(examples, does_harm, compared)

    innocent = sorted(set(range(examples.count)).difference(rows)) if rows else []
    odd_entries = []
    for i, batch in examples.rows.items():
        others = np.concatenate([batch[innocent], *compared[i]])
        if len(others) and (found := oddest(examples.name(i), batch, rows or range(examples.count), others)):
            distance, odd_entry = found
            rank = odd_entry.oddity, examples.is_argument(i), distance
            odd_entries.append((rank, odd_entry._replace(element=examples.as_passed(i, odd_entry.element))))
    _, odd_entry = max(odd_entries, key=lambda found: found[0], default=(0, None))
    return GuiltyBatch(step=step, examples=rows, is_whole=len(rows) == examples.count > 1, odd_entry=odd_entry)


def _ordinary_rows(
    replay: HistoryReplay, index: int, examples: BatchRows, avoided: Collection[int]
) -> dict[int, list[np.ndarray]]:
    """For each leaf of the batch, its rows in some neighbouring batches, without those that have a NaN if possible."""
    count = min(COMPARED_BATCHES, max(COMPARED_ENTRIES // sum(rows.size for rows in examples.rows.values()), 1))
    others = [replay.records[i] for i in substitutes(replay.records, index, avoided)[:count]]
    compared = {}
    for i, own in examples.rows.items():
        batches = [examples.rows_of(i, other.data[i].get()) for other in others]
        compared[i] = [batch for batch in batches if batch.shape[1:] == own.shape[1:] and batch.ndim == own.ndim]
        compared[i] = [batch for batch in compared[i] if not np.isnan(batch).any()] or compared[i]
    return compared


def _guilty_rows(examples: BatchRows, does_harm: DoesHarm, compared: dict[int, list[np.ndarray]]) -> list[int]:
    """Empty if the harm can't be narrowed down."""
    everything = list(range(examples.count))
    # If no other batch has these shapes, the rows that are taken out are filled with a harmless one of its own.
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

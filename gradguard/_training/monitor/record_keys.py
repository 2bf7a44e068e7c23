"""Turns the arrays that a monitor's tripwire has sent into the keys and values of a `Record`."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..records import Record
from . import worst_gradient


class MonitorCounters(NamedTuple):
    """The scalars at the start of the tripwire's payload.

    `version` is from before the step. `norm` and `is_nonfinite` are what `worst_gradient.of_step` gives for the step
    itself. The step passes those two only under `shard_map` or `pmap`, where they take a collective that all shards
    must reach. Otherwise they are computed again for a record.
    """

    version: Any
    step: Any
    is_recorded: Any
    norm: Any
    is_nonfinite: Any


class LeafInfo(NamedTuple):
    """What is known of a leaf while the step is traced. `layers` is 0 unless it is a stack of layers."""

    name: str
    size: int
    has_ratio: bool
    layers: int


class MonitorData(NamedTuple):
    """What the host gets. `counters`, `skipped` and `applied` have a leading axis for each enclosing `vmap`.

    `leaves` comes from `measures.of_leaves`, and `layers` and `seeds` from `measures.of_slices`.
    """

    counters: MonitorCounters
    skipped: Any
    applied: Any
    leaves: Any
    layers: Any
    seeds: Any
    is_split: Any  # for each leaf, whether each device has only a block of it


class AppliedRatios:
    """Under gradient accumulation most updates are zero, so a record gets the ratios of the last that was applied."""

    def __init__(self) -> None:
        self._step, self._ratios = 0, {}

    def fill_in(self, record: Record, is_applied: bool) -> None:
        if record["step"] < self._step:  # the optimizer has started another run
            self._ratios.clear()
        self._step = record["step"]
        for key, value in record.items():
            if "update_ratio" in key.split("/"):
                record[key] = self._ratios[key] = value if value or is_applied else self._ratios.get(key, 0.0)


def build_record(leaves: list[LeafInfo], sent: MonitorData) -> Record:
    sums, norms, counts, parameters = sent.leaves
    record = Record(step=int(np.max(sent.counters.step)), grad_norm=math.hypot(*norms.tolist()))
    for i, leaf in enumerate(leaves):
        record.update(_of_leaf("", leaf, norms[i], parameters.update_ratio[i]))
        record[f"grad_zeros/{leaf.name}"] = float(sums.zeros[i] / max(sums.size[i], 1))
        if sums.finite[i]:
            figures = {"min": sums.least[i], "max": sums.most[i], "mean": sums.mean[i], "std": sums.std[i]}
            histogram = {key: float(x) for key, x in figures.items()}
            record.histograms[leaf.name] = histogram | {"counts": counts[i].tolist()}

    # It isn't known along which of its axes a leaf is split, so a split leaf gets no keys for layers or seeds.
    is_split = np.zeros(len(leaves), bool) if sent.is_split is None else sent.is_split
    seeds = {} if is_split.any() else dict(_seeds(leaves, sent))
    if sent.counters.step.ndim:  # under `vmap`, `grad_norm` is that of all seeds together
        current = [x for key, x in seeds.items() if key.count("/") == 2 and key.endswith("/grad_norm")]
    else:
        current = [record["grad_norm"]]
    record.update(_of_period("", current, sent.counters, sent.skipped))
    layers = [(i, leaf, split) for leaf, split in zip(leaves, is_split) for i in range(leaf.layers)]
    for k, (i, leaf, split) in enumerate(layers):
        if not split:
            record.update(_of_leaf(f"layer/{i}/", leaf, *sent.layers[k]))
    record.update(seeds)
    return record


def _seeds(leaves: list[LeafInfo], sent: MonitorData) -> Iterator[tuple[str, Any]]:
    if sent.seeds is None:
        return
    vmap_shape = sent.counters.step.shape
    table = sent.seeds.reshape(len(leaves), *vmap_shape, 2)
    for vmap_index in np.ndindex(vmap_shape):
        prefix, rows = f"seed/{'_'.join(map(str, vmap_index))}/", table[:, *vmap_index]
        norm = math.hypot(*rows[:, 0].tolist())
        yield f"{prefix}grad_norm", norm
        for leaf, row in zip(leaves, rows):
            yield from _of_leaf(prefix, leaf, *row)
        skipped = None if sent.skipped is None else sent.skipped[vmap_index]
        yield from _of_period(prefix, [norm], MonitorCounters(*(x[vmap_index] for x in sent.counters)), skipped)


def _of_leaf(prefix: str, leaf: LeafInfo, norm: Any, ratio: Any) -> Iterator[tuple[str, float]]:
    yield f"{prefix}grad_norm/{leaf.name}", float(norm)
    if leaf.has_ratio:
        yield f"{prefix}update_ratio/{leaf.name}", float(ratio)


def _of_period(prefix: str, norms: list[float], counters: MonitorCounters, skipped: Any) -> Iterator[tuple[str, float]]:
    """The keys that cover all steps since the last record.

    `norms` are the global norms that the record shows, one for each seed. They are more exact than the one in
    `counters`, and `max_grad_norm` must not be below them.
    """
    largest, was_nonfinite = worst_gradient.unpacked(counters.version)
    largest = float(np.max(np.maximum(largest, counters.norm)))
    yield f"{prefix}max_grad_norm", max([largest, *filter(math.isfinite, norms)])
    yield f"{prefix}any_nonfinite", int(np.any(was_nonfinite | counters.is_nonfinite))
    if skipped is not None:
        yield f"{prefix}skipped", int(np.sum(skipped))

"""A monitor's tripwire: from the arrays of a recorded step to the `Record` that its sinks get."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._delivery.channel import Channel
from ..._delivery.faults import PlainFault, Receive
from ..._device.alarm import Alarm, Levels
from ..._jax.placement import Placement
from ..._report import check_version
from ..records import Outlet, Record
from . import measures, whole_leaves, worst
from .measures import Leaf
from .trends import Trends

VERSION = 1  # of `MonitorState`
# More lanes than this are examples or tasks rather than seeds, and would swamp a tracker with keys.
MAX_SEEDS = 128


class Counters(NamedTuple):
    """The scalars that the tripwire holds before its other arrays.

    `version` is from before the step. `norm` and `is_nonfinite` are what `worst.of_step` gives for the step itself.
    The step fills them in only under `shard_map` or `pmap`, where they take a collective that all shards must reach.
    """

    version: Any
    step: Any
    is_recorded: Any
    norm: Any
    is_nonfinite: Any


class Observation(NamedTuple):
    """What the monitor looks at in one step of the optimizer inside it.

    Attributes:
        leaves: The arrays of each floating-point gradient.
        skipped: The steps that its guards have skipped, up to and with this one. None if it has no guard.
        applied: For each of its `MultiSteps`, whether this step applies the accumulated gradient. None without any.
    """

    leaves: list[Leaf]
    skipped: Any
    applied: Any


class LeafInfo(NamedTuple):
    """What is known of a leaf while the step is traced. `layers` is 0 unless it is a stack."""

    name: str
    size: int
    has_ratio: bool
    layers: int


class _Sent(NamedTuple):
    """What the host gets. Under `vmap`, `counters`, `skipped` and `applied` have a leading axis for each."""

    counters: Counters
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


class Recorder(NamedTuple):
    """What all steps of one monitor share."""

    outlet: Outlet
    trends: Trends
    applied: AppliedRatios
    channel: Channel


Observe = Callable[[list[Any]], Observation]  # from the other arrays that the tripwire holds, in one lane


class MonitorAlarm(Alarm):
    together = comes_first = True

    def __init__(
        self,
        leaves: list[LeafInfo],
        splits: tuple[whole_leaves.Split, ...],
        observe: Observe,
        period: int,
        recorder: Recorder,
    ) -> None:
        self.splits = splits
        self.leaves, self.observe, self.period, self.recorder = leaves, observe, period, recorder

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        def look(payload: list[Any]) -> tuple[Counters, Observation]:
            count = len(Counters._fields)
            counters, observed = Counters(*payload[:count]), self.observe(payload[count:])
            if not placement.axes:
                norm, is_nonfinite = worst.of_step([leaf.grad for leaf in observed.leaves], self.splits)
                counters = counters._replace(norm=norm, is_nonfinite=is_nonfinite)
            return counters, observed

        in_all_lanes, vmaps = look, 0
        for dims in reversed(levels):
            if any(dim is not None for dim in dims):
                in_all_lanes, vmaps = jax.vmap(in_all_lanes, (list(dims),)), vmaps + 1
        counters, (leaves, skipped, applied) = in_all_lanes(list(payload))

        if axes := [axis for axis, _ in placement.axes]:
            measured, is_split = whole_leaves.of_leaves(leaves, self.splits, axes)
        else:
            measured = measures.of_leaves(leaves, jnp.any(flag) if placement.compiled else None)
            is_split = None
        stacks = [leaf for leaf, info in zip(leaves, self.leaves) if info.layers]
        has_seeds = vmaps and counters.step.size <= MAX_SEEDS
        sent = _Sent(
            counters,
            skipped,
            applied,
            leaves=measured,
            layers=measures.of_slices(stacks, range(vmaps, vmaps + 1)),
            seeds=measures.of_slices(leaves, range(vmaps)) if has_seeds else None,
            is_split=is_split,
        )
        handle = functools.partial(self._handle, threading.current_thread())
        return sent, self.recorder.outlet.receiver(handle, placement)

    def _handle(self, thread: threading.Thread, sent: _Sent) -> None:
        sent = jax.tree.map(np.asarray, sent)
        version = int(np.max(sent.counters.version & worst.FORMAT_BITS))
        if version > VERSION:
            # A record has no way to the user's thread, but `gg.wait()` raises whatever stops a fault's report.
            refuse: Any = lambda found: check_version("This state", found, VERSION)
            return self.recorder.channel.queue(PlainFault(None, lambda: version, refuse), thread)
        record = self._record(sent)
        if sent.applied is not None:
            self.recorder.applied.fill_in(record, bool(sent.applied.all()))
        if sent.counters.is_recorded.any():
            self.recorder.outlet.emit(record)
            # An empty array has no gradient, and yet hasn't died.
            self.recorder.trends.observe(record, [leaf.name for leaf in self.leaves if leaf.size])

    def _record(self, sent: _Sent) -> Record:
        sums, norms, counts, ratios = sent.leaves
        record = Record(step=int(np.max(sent.counters.step)), grad_norm=math.hypot(*norms.tolist()))
        for i, leaf in enumerate(self.leaves):
            record.update(_of_leaf("", leaf, norms[i], ratios[i]))
            record[f"grad_zeros/{leaf.name}"] = float(sums.zeros[i] / max(sums.size[i], 1))
            if sums.finite[i]:
                figures = {"min": sums.least[i], "max": sums.most[i], "mean": sums.mean[i], "std": sums.std[i]}
                histogram = {key: float(x) for key, x in figures.items()}
                record.histograms[leaf.name] = histogram | {"counts": counts[i].tolist()}

        # Nothing says along which of its axes a leaf is split, so a block's layers and lanes may not be the leaf's.
        is_split = np.zeros(len(self.leaves), bool) if sent.is_split is None else sent.is_split
        seeds = {} if is_split.any() else dict(self._seeds(sent))
        if sent.counters.step.ndim:  # under `vmap`, `grad_norm` is that of all lanes together
            current = [x for key, x in seeds.items() if key.count("/") == 2 and key.endswith("/grad_norm")]
        else:
            current = [record["grad_norm"]]
        record.update(_of_period("", current, sent.counters, sent.skipped))
        layers = [(i, leaf, split) for leaf, split in zip(self.leaves, is_split) for i in range(leaf.layers)]
        for k, (i, leaf, split) in enumerate(layers):
            if not split:
                record.update(_of_leaf(f"layer/{i}/", leaf, *sent.layers[k]))
        record.update(seeds)
        return record

    def _seeds(self, sent: _Sent) -> Iterator[tuple[str, Any]]:
        if sent.seeds is None:
            return
        lanes = sent.counters.step.shape
        table = sent.seeds.reshape(len(self.leaves), *lanes, 2)
        for lane in np.ndindex(lanes):
            prefix, rows = f"seed/{'_'.join(map(str, lane))}/", table[:, *lane]
            norm = math.hypot(*rows[:, 0].tolist())
            yield f"{prefix}grad_norm", norm
            for leaf, row in zip(self.leaves, rows):
                yield from _of_leaf(prefix, leaf, *row)
            skipped = None if sent.skipped is None else sent.skipped[lane]
            yield from _of_period(prefix, [norm], Counters(*(x[lane] for x in sent.counters)), skipped)


def _of_leaf(prefix: str, leaf: LeafInfo, norm: Any, ratio: Any) -> Iterator[tuple[str, float]]:
    yield f"{prefix}grad_norm/{leaf.name}", float(norm)
    if leaf.has_ratio:
        yield f"{prefix}update_ratio/{leaf.name}", float(ratio)


def _of_period(prefix: str, norms: list[float], counters: Counters, skipped: Any) -> Iterator[tuple[str, float]]:
    """The keys that cover more than the recorded step.

    `norms` are those that the record shows for single lanes. They are computed with more care than the one in
    `counters`, and the largest must not fall short of them.
    """
    largest, was_nonfinite = worst.unpacked(counters.version)
    largest = float(np.max(np.maximum(largest, counters.norm)))
    yield f"{prefix}max_grad_norm", max([largest, *filter(math.isfinite, norms)])
    yield f"{prefix}any_nonfinite", int(np.any(was_nonfinite | counters.is_nonfinite))
    if skipped is not None:
        yield f"{prefix}skipped", int(np.sum(skipped))

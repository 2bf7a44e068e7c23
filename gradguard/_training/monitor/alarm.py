"""A monitor's tripwire, which measures a recorded step on the device and hands its `Record` to the sinks."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._delivery.channel import Channel
from ..._delivery.faults import PlainFault, Receive
from ..._device.alarm import Alarm, Levels
from ..._jax.placement import Placement
from ..._report import check_version
from ..records import SinkGroup
from . import measures, sharded, worst_gradient
from .frozen import FrozenDetector
from .measures import LeafArrays
from .record_keys import AppliedRatios, LeafInfo, MonitorCounters, MonitorData, build_record
from .sharded import Split
from .trends import TrendDetector

VERSION = 1  # of `MonitorState`
# A `vmap` over more than this is over examples or tasks rather than seeds, and would swamp a tracker with keys.
MAX_SEEDS = 128


class MonitorObservation(NamedTuple):
    """What the monitor looks at in one step of the optimizer inside it.

    Attributes:
        leaves: The arrays of each floating-point gradient.
        skipped: How many steps the guards inside have skipped, this one included. None if there is no guard.
        applied: For each `MultiSteps` inside, whether this step applies the accumulated gradient. None without any.
    """

    leaves: list[LeafArrays]
    skipped: Any
    applied: Any


class MonitorHostState(NamedTuple):
    """What all steps of one monitor share on the host."""

    sinks: SinkGroup
    trends: TrendDetector
    frozen: FrozenDetector
    applied: AppliedRatios
    channel: Channel


# Is given the arrays that follow the counters in the tripwire's payload, without their `vmap` axes.
Observe = Callable[[list[Any]], MonitorObservation]


class MonitorAlarm(Alarm):
    together = comes_first = True

    def __init__(
        self, leaves: list[LeafInfo], splits: tuple[Split, ...], observe: Observe, host: MonitorHostState, period: int
    ) -> None:
        self.leaves, self.splits, self.observe, self.host, self.period = leaves, splits, observe, host, period

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        def look(payload: list[Any]) -> tuple[MonitorCounters, MonitorObservation]:
            count = len(MonitorCounters._fields)
            counters, observed = MonitorCounters(*payload[:count]), self.observe(payload[count:])
            if not placement.axes:
                norm, is_nonfinite = worst_gradient.of_step([leaf.grad for leaf in observed.leaves], self.splits)
                counters = counters._replace(norm=norm, is_nonfinite=is_nonfinite)
            return counters, observed

        vmapped, vmaps = look, 0
        for dims in reversed(levels):
            if any(dim is not None for dim in dims):
                vmapped, vmaps = jax.vmap(vmapped, (list(dims),)), vmaps + 1
        counters, (leaves, skipped, applied) = vmapped(list(payload))

        if axes := [axis for axis, _ in placement.axes]:
            measured, is_split = sharded.of_leaves(leaves, self.splits, axes)
        else:
            measured = measures.of_leaves(leaves, jnp.any(flag) if placement.compiled else None)
            is_split = None
        stacks = [leaf for leaf, info in zip(leaves, self.leaves) if info.layers]
        has_seeds = vmaps and counters.step.size <= MAX_SEEDS
        sent = MonitorData(
            counters,
            skipped,
            applied,
            leaves=measured,
            layers=measures.of_slices(stacks, range(vmaps, vmaps + 1)),
            seeds=measures.of_slices(leaves, range(vmaps)) if has_seeds else None,
            is_split=is_split,
        )
        param_dtypes = [None if leaf.param is None else leaf.param.dtype for leaf in leaves]
        handle = functools.partial(self._handle, threading.current_thread(), param_dtypes)
        return sent, self.host.sinks.receiver(handle, placement)

    def _handle(self, thread: threading.Thread, param_dtypes: list[np.dtype | None], sent: MonitorData) -> None:
        sent = jax.tree.map(np.asarray, sent)
        version = int(np.max(sent.counters.version & worst_gradient.FORMAT_BITS))
        if version > VERSION:
            # An error here wouldn't reach the user's thread. One that is raised while a fault is reported does, through
            # `gg.wait()`, so the check is queued as a fault.
            refuse: Any = lambda found: check_version("This state", found, VERSION)
            return self.host.channel.queue(PlainFault(None, lambda: version, refuse), thread)
        record = build_record(self.leaves, sent)
        if sent.applied is not None:
            self.host.applied.fill_in(record, bool(sent.applied.all()))
            self.host.frozen.note_accumulators(sent.applied)
        if sent.counters.is_recorded.any():
            self.host.sinks.emit(record)
            parameters = sent.leaves[-1]
            self.host.trends.observe(record, self.leaves, parameters.norm.tolist())
            self.host.frozen.observe(record, self.leaves, param_dtypes, parameters.checksum.tolist())

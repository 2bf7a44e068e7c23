"""What a loop carries for a tripwire that `hoist` has moved out of it: the first fault, or every record."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._delivery.faults import Receive
from ..._delivery.output import on_log_thread, warn
from ..._delivery.stopping import STOP_AT_IN_LOOP, can_end_while_loop
from ..._jax.config import allow_promotion
from ..._jaxpr.rewrite.paired import zeros
from ..alarm import PendingCall

# The most that a loop may hold in records. That is about 8,000 of a model with 12 leaves, or 100 of one with 1,000.
MAX_RECORD_BYTES = 16 << 20
# A monitor records more often than its period says if its state starts afresh, or its lanes are out of step.
SPARE_RECORDS = 32

Complete = Callable[[PendingCall], PendingCall]  # puts back the arrays that the loop needn't carry


class LoopCollector:
    """Collects the calls that one tripwire would have made in a loop's iterations, in a state that the loop carries.

    Args:
        like: The call that one iteration returns, with types in place of arrays. Those that come from outside the loop
            are None.
        complete: Puts those arrays back into such a call.
    """

    def __init__(self, like: PendingCall, complete: Complete) -> None:
        self.like, self.complete = like, complete

    def start(self) -> Any:
        """The state before the first iteration."""
        raise NotImplementedError

    def add(self, state: Any, call: PendingCall) -> Any:
        """The state after an iteration."""
        raise NotImplementedError

    def may_go_on(self, state: Any) -> Any:
        """False once a `while_loop` should be left early. See `_delivery/stopping.py`."""
        return True

    def finish(self, state: Any) -> list[PendingCall]:
        """The calls to make after the loop."""
        raise NotImplementedError


def _result_types(fun: Callable[..., Any], *types: Any) -> Any:
    """Like `jax.eval_shape`, but a type keeps its sharding and the mesh axes that it varies along."""
    closed, shapes = jax.make_jaxpr(fun, return_shape=True)(*types)
    return jax.tree.structure(shapes).unflatten(closed.out_avals)


class _FirstFault(LoopCollector):
    """Keeps the arrays of the first failing iteration, and counts the others."""

    def start(self) -> PendingCall:
        return jax.tree.map(zeros, _result_types(self.add, self.like, self.like))

    def add(self, state: PendingCall, call: PendingCall) -> PendingCall:
        def on_one_shard(state: PendingCall, call: PendingCall) -> PendingCall:
            # Keep each iteration's arrays unless an earlier one has failed. Keeping them only if this one fails would
            # make the copy wait for the whole gradient, and the parameters' update wait for the copy.
            kept = jax.tree.map(lambda old, new: _select(state.count > 0, old, new), state.kept, call.kept)
            return PendingCall(state.count + call.count, kept, call.spec)

        with allow_promotion():
            return call.spec.on_shards(on_one_shard)(state, call)

    def may_go_on(self, state: PendingCall) -> Any:
        spec = self.like.spec
        if not (spec.alarm.stops_loops and can_end_while_loop(spec.placement)):
            return True
        return jnp.all(state.count < STOP_AT_IN_LOOP)

    def finish(self, state: PendingCall) -> list[PendingCall]:
        return _separate(self.complete(state))


def joined(calls: Sequence[PendingCall]) -> list[PendingCall]:
    """Join the calls of each `Alarm.series` into one, so that a loop carries each of their arrays only once."""
    series: dict[Hashable, list[PendingCall]] = defaultdict(list)
    for call in calls:
        is_alone = call.spec.alarm.series is None or call.spec.shard_maps
        series[call.spec if is_alone else call.spec.alarm.series].append(call)
    return [members[0] if len(members) == 1 else _join(members) for members in series.values()]


def _join(calls: Sequence[PendingCall]) -> PendingCall:
    arrays = {id(x): x for call in calls for x in (call.count, *call.kept)}
    position = {key: i for i, key in enumerate(arrays)}
    parts = tuple((call.spec, [position[id(x)] for x in (call.count, *call.kept)]) for call in calls)
    spec = dataclasses.replace(calls[0].spec, parts=parts)
    return PendingCall(sum(call.count for call in calls), list(arrays.values()), spec)


def _separate(call: PendingCall) -> list[PendingCall]:
    """Undo `_join` after the loop.

    Failures in later iterations are counted for the first of the calls that has failed.
    """
    if not call.spec.parts:
        return [call]
    parts = [(spec, [call.kept[i] for i in positions]) for spec, positions in call.spec.parts]
    later, calls = call.count - sum(count for _, (count, *_) in parts), []
    for spec, (count, *kept) in parts:
        calls.append(PendingCall(jnp.where(count > 0, count + later, 0), kept, spec))
        later = jnp.where(count > 0, 0, later)
    return calls


def _select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return if_true if if_true.dtype == jax.dtypes.float0 else jnp.where(condition, if_true, if_false)


class _AllRecords(LoopCollector):
    """Keeps every record of a monitor or a guard, each as one row of preallocated arrays."""

    def __init__(self, like: PendingCall, complete: Complete, length: int) -> None:
        super().__init__(like, complete)
        spec = like.spec
        self.iterations = length * (spec.iterations or 1)
        period = spec.alarm.period or 1
        # Each run of an inner loop may start a monitor afresh, and so begin with a record.
        expected = length * math.ceil(spec.iterations / period) if spec.iterations else math.ceil(length / period)
        self.capacity = max(1, min(self.iterations, expected + SPARE_RECORDS))
        self._types = _result_types(lambda call: spec.on_shards(self._empty)(complete(call)), like)

    def _rows(self, call: PendingCall) -> list[Any]:
        """Trace the rows that a call adds: one, or all those of an inner loop.

        Also notes how the host is to receive them.
        """
        data, receive = call.spec.prepare(call.kept)
        if call.spec.iterations is None:
            data = jax.tree.map(lambda x: jnp.asarray(x)[None], data)
        one_record = receive.one_record if isinstance(receive, _RowByRow) else receive
        receive = _RowByRow(one_record, self.capacity if self.capacity < self.iterations else None)
        rows, tree = jax.tree.flatten(data)
        self._prepare = lambda rows: (tree.unflatten(rows), receive)
        return rows

    def _empty(self, call: PendingCall) -> tuple[Any, list[Any]]:
        rows = [jnp.broadcast_to(x[0], (self.capacity, *x.shape[1:])) for x in self._rows(call)]
        # Inside a `shard_map`, the select types the rows as varying between shards if the count does, as they will
        # later.
        return call.count, [jnp.where(call.count > 0, x, x) for x in rows]

    @property
    def bytes(self) -> int:
        return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in jax.tree.leaves(self._types))

    def start(self) -> tuple[Any, list[Any]]:
        return jax.tree.map(zeros, self._types)

    def add(self, state: tuple[Any, list[Any]], call: PendingCall) -> tuple[Any, list[Any]]:
        def on_one_shard(count: Any, rows: list[Any], call: PendingCall) -> tuple[Any, list[Any]]:
            def append() -> list[Any]:
                # An inner loop's unused rows are written too, and the next records overwrite them.
                pairs = zip(rows, self._rows(call))
                return [old.at[count + jnp.arange(len(new))].set(new, mode="drop") for old, new in pairs]

            # This conditional holds no callback, so it can be part of a CUDA graph.
            return jnp.minimum(count + call.count, self.capacity), lax.cond(call.count > 0, append, lambda: rows)

        with allow_promotion():
            return call.spec.on_shards(on_one_shard)(*state, self.complete(call).for_a_branch())

    def finish(self, state: tuple[Any, list[Any]]) -> list[PendingCall]:
        spec = dataclasses.replace(self.like.spec, prepare=self._prepare, iterations=self.iterations)
        return [PendingCall(*state, spec)]


@dataclasses.dataclass(frozen=True)
class _RowByRow:
    """Hands a loop's records to `one_record`, one at a time. If there are `limit` of them, some may not have fitted."""

    one_record: Receive
    limit: int | None

    def __call__(self, read: Callable[[], Any], count: int) -> None:
        rows = functools.cache(read)
        for i in range(count):
            self.one_record(functools.partial(_row, rows, i), 1)
        if count == self.limit:
            advice = "With gg.configure(report_in_loops=True) each is sent as it is made."
            on_log_thread(
                lambda: warn(f"A loop made more records than expected, and kept only the first {count}. {advice}")
            )


def _row(rows: Callable[[], Any], i: int) -> Any:
    return jax.tree.map(lambda x: x[i], rows())


class _CallInLoop(LoopCollector):
    """Keeps nothing: the call is made in the iteration itself, as on a CPU."""

    def start(self) -> None:
        return None

    def add(self, state: None, call: PendingCall) -> None:
        self.complete(call).call_host_if_due()

    def finish(self, state: None) -> list[PendingCall]:
        return []


def collector_for(like: PendingCall, complete: Complete, length: int | None) -> LoopCollector:
    """Choose what a loop does with one tripwire in its body. `length` is None for a `while_loop`."""
    if like.spec.alarm.is_sample:
        if length is not None:
            warn("With verify= inside a scan, each iteration waits for the host, so that no picked step is lost.")
        return _CallInLoop(like, complete)
    if like.spec.alarm.period is None:
        return _FirstFault(like, complete)
    if length is None:  # the host waits for the test of a `while_loop` anyway
        return _CallInLoop(like, complete)
    with allow_promotion():
        records = _AllRecords(like, complete, length)
    if records.bytes <= MAX_RECORD_BYTES:
        return records
    warn(
        f"A loop of {records.iterations:,} steps makes too many records to keep on the device, so it waits for the "
        "host in each iteration. Give the monitor a larger `every`, or run the loop in shorter parts."
    )
    return _CallInLoop(like, complete)

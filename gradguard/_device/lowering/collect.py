"""What a loop keeps of the calls to the host that its iterations would have made. See `hoist`."""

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
from ..._delivery.output import aside, warn
from ..._delivery.stopping import STOP_AT_IN_LOOP, can_end_while_loop
from ..._jax.config import lenient
from ..._jaxpr.rewrite.paired import zeros
from ..alarm import Pending

# The most that a loop may hold in records. That is about 8,000 of a model with 12 leaves, or 100 of one with 1,000.
MAX_RECORD_BYTES = 16 << 20
# A monitor records more often than its period says if its state starts afresh, or its lanes are out of step.
SPARE_RECORDS = 32

Complete = Callable[[Pending], Pending]  # puts back the arrays that come from outside the loop


class Collector:
    """Gathers one tripwire's calls in a state that the loop carries.

    Args:
        like: The call that one iteration gives, with types in place of arrays.
        complete: Turns such a call into one that has all of its arrays.
    """

    def __init__(self, like: Pending, complete: Complete) -> None:
        self.like, self.complete = like, complete

    def start(self) -> Any:
        """The state before the first iteration."""
        raise NotImplementedError

    def add(self, state: Any, call: Pending) -> Any:
        """The state after an iteration."""
        raise NotImplementedError

    def may_go_on(self, state: Any) -> Any:
        """False once a `while_loop` should be ended. See `stopping`."""
        return True

    def finish(self, state: Any) -> list[Pending]:
        """The calls to make after the loop."""
        raise NotImplementedError


def _result_types(fun: Callable[..., Any], *types: Any) -> Any:
    """Like `jax.eval_shape`, but a type keeps its sharding and the mesh axes that it varies along."""
    closed, shapes = jax.make_jaxpr(fun, return_shape=True)(*types)
    return jax.tree.structure(shapes).unflatten(closed.out_avals)


class _FirstFault(Collector):
    """Keeps the arrays of the first failing iteration, and counts the others."""

    def start(self) -> Pending:
        return jax.tree.map(zeros, _result_types(self.add, self.like, self.like))

    def add(self, state: Pending, call: Pending) -> Pending:
        def on_one_shard(state: Pending, call: Pending) -> Pending:
            # Until an iteration has failed, each is kept in case it does. Asking whether this one has would make the
            # copy wait for the whole gradient, and the parameters' update wait for the copy.
            kept = jax.tree.map(lambda old, new: _select(state.count > 0, old, new), state.kept, call.kept)
            return Pending(state.count + call.count, kept, call.route)

        with lenient():
            return call.route.on_shards(on_one_shard)(state, call)

    def may_go_on(self, state: Pending) -> Any:
        route = self.like.route
        if not (route.alarm.stops_loops and can_end_while_loop(route.placement)):
            return True
        return jnp.all(state.count < STOP_AT_IN_LOOP)

    def finish(self, state: Pending) -> list[Pending]:
        return _separate(self.complete(state))


def joined(calls: Sequence[Pending]) -> list[Pending]:
    """The calls of a loop's body, with those of each series made one. An array that several need is kept once."""
    series: dict[Hashable, list[Pending]] = defaultdict(list)
    for call in calls:
        is_alone = call.route.alarm.series is None or call.route.shard_maps
        series[call.route if is_alone else call.route.alarm.series].append(call)
    return [members[0] if len(members) == 1 else _join(members) for members in series.values()]


def _join(calls: Sequence[Pending]) -> Pending:
    arrays = {id(x): x for call in calls for x in (call.count, *call.kept)}
    position = {key: i for i, key in enumerate(arrays)}
    parts = tuple((call.route, [position[id(x)] for x in (call.count, *call.kept)]) for call in calls)
    route = dataclasses.replace(calls[0].route, parts=parts)
    return Pending(sum(call.count for call in calls), list(arrays.values()), route)


def _separate(call: Pending) -> list[Pending]:
    """The inverse of `_join`, after the loop. The later failures count toward the first call that had failed."""
    if not call.route.parts:
        return [call]
    parts = [(route, [call.kept[i] for i in positions]) for route, positions in call.route.parts]
    later, calls = call.count - sum(count for _, (count, *_) in parts), []
    for route, (count, *kept) in parts:
        calls.append(Pending(jnp.where(count > 0, count + later, 0), kept, route))
        later = jnp.where(count > 0, 0, later)
    return calls


def _select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return if_true if if_true.dtype == jax.dtypes.float0 else jnp.where(condition, if_true, if_false)


class _Records(Collector):
    """Keeps every record, each as one row of its arrays. Records that an inner loop has kept are rows already."""

    def __init__(self, like: Pending, complete: Complete, length: int) -> None:
        super().__init__(like, complete)
        route = like.route
        self.iterations = length * (route.iterations or 1)
        period = route.alarm.period or 1
        # Each run of an inner loop may start a monitor afresh, and so begin with a record.
        expected = length * math.ceil(route.iterations / period) if route.iterations else math.ceil(length / period)
        self.capacity = max(1, min(self.iterations, expected + SPARE_RECORDS))
        self._types = _result_types(lambda call: route.on_shards(self._empty)(complete(call)), like)

    def _rows(self, call: Pending) -> list[Any]:
        """Trace the statistics of a call, and note how they are to be received."""
        data, receive = call.route.prepare(call.kept)
        if call.route.iterations is None:
            data = jax.tree.map(lambda x: jnp.asarray(x)[None], data)
        one_record = receive.one_record if isinstance(receive, _RowByRow) else receive
        receive = _RowByRow(one_record, self.capacity if self.capacity < self.iterations else None)
        rows, tree = jax.tree.flatten(data)
        self._prepare = lambda rows: (tree.unflatten(rows), receive)
        return rows

    def _empty(self, call: Pending) -> tuple[Any, list[Any]]:
        rows = [jnp.broadcast_to(x[0], (self.capacity, *x.shape[1:])) for x in self._rows(call)]
        return call.count, [jnp.where(call.count > 0, x, x) for x in rows]  # they vary between shards if the count does

    @property
    def bytes(self) -> int:
        return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in jax.tree.leaves(self._types))

    def start(self) -> tuple[Any, list[Any]]:
        return jax.tree.map(zeros, self._types)

    def add(self, state: tuple[Any, list[Any]], call: Pending) -> tuple[Any, list[Any]]:
        def on_one_shard(count: Any, rows: list[Any], call: Pending) -> tuple[Any, list[Any]]:
            def append() -> list[Any]:
                # An inner loop's unused rows are written too, and the next records overwrite them.
                pairs = zip(rows, self._rows(call))
                return [old.at[count + jnp.arange(len(new))].set(new, mode="drop") for old, new in pairs]

            # This conditional holds no callback, so it can be part of a CUDA graph.
            return jnp.minimum(count + call.count, self.capacity), lax.cond(call.count > 0, append, lambda: rows)

        with lenient():
            return call.route.on_shards(on_one_shard)(*state, self.complete(call).for_a_branch())

    def finish(self, state: tuple[Any, list[Any]]) -> list[Pending]:
        return [
            Pending(*state, dataclasses.replace(self.like.route, prepare=self._prepare, iterations=self.iterations))
        ]


@dataclasses.dataclass(frozen=True)
class _RowByRow:
    """Receives a loop's records. If there are as many as `limit`, more may have been made than there was room for."""

    one_record: Receive
    limit: int | None

    def __call__(self, read: Callable[[], Any], count: int) -> None:
        rows = functools.cache(read)
        for i in range(count):
            self.one_record(functools.partial(_row, rows, i), 1)
        if count == self.limit:
            advice = "With gg.configure(report_in_loops=True) each is sent as it is made."
            aside(lambda: warn(f"A loop made more records than expected, and kept only the first {count}. {advice}"))


def _row(rows: Callable[[], Any], i: int) -> Any:
    return jax.tree.map(lambda x: x[i], rows())


class _AtOnce(Collector):
    """Keeps nothing: the call is made in the iteration itself, as on a CPU."""

    def start(self) -> None:
        return None

    def add(self, state: None, call: Pending) -> None:
        self.complete(call).call_host_if_due()

    def finish(self, state: None) -> list[Pending]:
        return []


def collector_for(like: Pending, complete: Complete, length: int | None) -> Collector:
    """How a loop of this length, or of a length that isn't known, deals with one tripwire in its body."""
    if like.route.alarm.is_sample:
        if length is not None:
            warn("With verify= inside a scan, each iteration waits for the host, so that no picked step is lost.")
        return _AtOnce(like, complete)
    if like.route.alarm.period is None:
        return _FirstFault(like, complete)
    if length is None:  # the host waits for the test of a `while_loop` anyway
        return _AtOnce(like, complete)
    with lenient():
        records = _Records(like, complete, length)
    if records.bytes <= MAX_RECORD_BYTES:
        return records
    warn(
        f"A loop of {records.iterations:,} steps makes too many records to keep on the device, so it waits for the "
        "host in each iteration. Give the monitor a larger `every`, or run the loop in shorter parts."
    )
    return _AtOnce(like, complete)

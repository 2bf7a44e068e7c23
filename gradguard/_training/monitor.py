"""Per-leaf statistics of a run, computed on the device only at the steps that are recorded."""

import functools
import math
import statistics
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._program.calls import is_traced
from .._program.derivative import substituted
from .._program.graph import is_inexact
from .._report import Finding, Kind, Report, Severity, check_version
from .._report.phrases import listed
from .._runtime import delivery, stats
from .._runtime.alarm import Alarm, Levels
from .._runtime.faults import PlainFault
from .._runtime.placement import Placement, expects_accelerator
from .._runtime.transport import Receive
from .._runtime.tripwire import trip
from .._settings import settings
from .guard import as_transformation, check_state
from .records import Outlet, Record, RecordSink
from .rehearsal import rehearsal_of

if TYPE_CHECKING:
    import optax

VERSION = 1
BINS = 30
PERSISTENCE, BASELINE = 3, 5  # records
GROWTH, FADE, FAST, SETTLED = 100.0, 1e-4, 0.1, 50

Path = tuple[Any, ...]  # of a leaf in a pytree


class MonitorState(NamedTuple):
    """The monitor's state: plain arrays, and the inner optimizer's state.

    ```python
    state = gg.monitor(gg.guard(optax.adam(1e-3))).init(jnp.ones(3))
    assert state.step == 0 and isinstance(state.inner, gg.GuardState)
    ```

    Attributes:
        version: The format of this state.
        step: The calls of `update` so far.
        inner: The state of the wrapped optimizer.
    """

    version: jax.Array
    step: jax.Array
    inner: Any


class _Leaf(NamedTuple):
    """A gradient with its update and its parameter. Those are both None unless both are known."""

    grad: jax.Array
    update: jax.Array | None
    param: jax.Array | None


def _floats_by_path(tree: Any) -> dict[Path, jax.Array]:
    return {path: x for path, x in jax.tree.leaves_with_path(tree) if is_inexact(x)}


def _by_path_ending(tree: Any) -> dict[Path, jax.Array]:
    """The floats of a tree by their paths, and also by each ending of those. The first leaf with an ending has it.

    Updates and parameters may be wrapped where gradients aren't. With `optax.lookahead`, the gradient `['w']` belongs
    to `.fast['w']`, which comes before `.slow['w']`.
    """
    exact, endings = _floats_by_path(tree), {}
    for path, x in exact.items():
        for start in range(1, len(path) + 1):
            endings.setdefault(path[start:], x)
    return endings | exact


def _leaves(grads: Any, updates: Any, params: Any) -> list[_Leaf]:
    """The arrays of each floating-point gradient."""
    leaves = []
    updates, params = _by_path_ending(updates), _by_path_ending(params)
    for path, grad in _floats_by_path(grads).items():
        if path in updates and path in params:
            leaves.append(_Leaf(grad, updates[path], params[path]))
        else:
            leaves.append(_Leaf(grad, None, None))
    return leaves


@jax.jit
def _measure(grad: jax.Array) -> Any:
    """A gradient's sums, its norm and its histogram."""
    sums = stats.sums(grad)
    x = (jnp.abs(grad) if jnp.iscomplexobj(grad) else grad).astype(float)
    width = jnp.where(sums.most > sums.least, sums.most / BINS - sums.least / BINS, 1)
    bins = jnp.where(jnp.isfinite(x), jnp.clip(x / width - sums.least / width, 0, BINS - 1), BINS).astype(jnp.int32)
    mesh = jax.typeof(bins).sharding.mesh
    whole = jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None
    return sums, stats.norm(grad), jnp.zeros(BINS, jnp.int32).at[bins].add(1, mode="drop", out_sharding=whole)


@jax.jit
def _apart(due: jax.Array, grad: jax.Array) -> Any:
    """`_measure` in a branch that is always taken. Otherwise XLA keeps the scratch arrays of all leaves at once."""
    return lax.cond(due, _measure, lambda grad: jax.tree.map(jnp.zeros_like, _measure(grad)), grad)


@jax.jit
def _update_ratio(update: jax.Array | None, param: jax.Array | None) -> jax.Array:
    if update is None or param is None:
        return jnp.zeros(())
    size = stats.norm(param)
    divisor = jnp.where(size > 0, size, 1)
    if expects_accelerator():
        # The careful norm reads the update twice, and so has it stored. This one covers ratios from 1e-19 to 1e19.
        return jnp.where(size > 0, jnp.sqrt(jnp.sum(jnp.square(jnp.abs(update).astype(float) / divisor))), 0)
    return jnp.where(size > 0, stats.norm(update) / divisor, 0)


class _Trends:
    """Warns once for each leaf that dies or drifts. It keeps a fixed number of records."""

    def __init__(self) -> None:
        self.first: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self.recent: dict[str, deque[tuple[float, float, float]]] = defaultdict(lambda: deque(maxlen=PERSISTENCE))
        self.warned: set[tuple[str, Kind]] = set()

    def _trouble(self, name: str, step: int) -> tuple[Kind, str] | None:
        recent, first = self.recent[name], self.first[name]
        if len(recent) < PERSISTENCE:
            return None
        norms, shares, ratios = zip(*recent)
        if not any(norms):
            return Kind.ZERO, "has had no gradient"
        if step >= SETTLED and min(ratios) > FAST:
            return Kind.EXPLODING, f"has moved by more than {FAST:.0%} of its size a step"
        if len(first) == BASELINE:
            norm, share = (statistics.median(column) for column in zip(*first))
            if min(norms) > GROWTH * norm:
                return Kind.EXPLODING, f"has had a gradient over {GROWTH:g} times that at the start"
            if max(shares) < FADE * share:
                return Kind.VANISHING, f"has had under {FADE:g} of the share of the gradient that it started with"
        return None

    def observe(self, record: Record, names: list[str]) -> None:
        found, total = defaultdict(list), record["grad_norm"]
        for name in names if math.isfinite(total) else ():
            norm = record[f"grad_norm/{name}"]
            self.recent[name].append((norm, norm / (total or 1), record.get(f"update_ratio/{name}", 0)))
            if norm and len(self.first[name]) < BASELINE:
                self.first[name].append((norm, norm / total))
            if (trouble := self._trouble(name, record["step"])) and (name, trouble[0]) not in self.warned:
                self.warned.add((name, trouble[0]))
                found[trouble].append(name)
        for (kind, words), leaves in found.items():
            cause = f"Up to step {record['step']}, for {PERSISTENCE} records, {leaves[0]} {words}."
            title = f"{listed(leaves)} {'died' if kind == Kind.ZERO else 'drifted'}"
            fix = "Call gg.explain on the loss at the current parameters."
            delivery.warn(Report([Finding(kind, cause, fix, Severity.WARNING, title, leaves=leaves)]))


class _Recorder(NamedTuple):
    """What all steps of one monitor share."""

    outlet: Outlet
    trends: _Trends
    channel: delivery.Channel


FindLeaves = Callable[[list[Any]], list[_Leaf]]  # gives one lane's leaves from the arrays that a tripwire holds


class _MonitorAlarm(Alarm):
    together = comes_first = True

    def __init__(
        self, grads: dict[Path, jax.Array], like: list[_Leaf], find_leaves: FindLeaves, period: int, recorder: _Recorder
    ) -> None:
        self.names = [jax.tree_util.keystr(path, simple=True, separator="/") or "params" for path in grads]
        self.find_leaves, self.period = find_leaves, period
        self.outlet, self.trends, self.channel = recorder
        self.has_ratio = [leaf.param is not None for leaf in like]
        # An empty array has no gradient, and yet hasn't died.
        self.watched = [name for name, grad in zip(self.names, grads.values()) if grad.size]

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        version, step, *arrays = payload
        due = jnp.any(flag) if placement.compiled and not placement.axes else None
        find_leaves = self.find_leaves
        for dims in reversed(levels):
            if any(dim is not None for dim in dims[2:]):
                find_leaves = jax.vmap(find_leaves, (list(dims[2:]),))
        measure = _measure if due is None else functools.partial(_apart, due)
        measured = [(*measure(grad), _update_ratio(update, param)) for grad, update, param in find_leaves(arrays)]
        # One array for each statistic keeps the callback's operands few.
        data = jnp.max(version), jnp.max(step), jax.tree.map(lambda *xs: jnp.stack(xs), *measured)
        return data, self.outlet.receiver(functools.partial(self._handle, threading.current_thread()), placement)

    def _handle(self, thread: threading.Thread, data: Any) -> None:
        version, step, (sums, norms, counts, ratios) = jax.tree.map(np.asarray, data)
        if version > VERSION:
            # A record has no way to the user's thread, but `gg.wait()` raises whatever stops a fault's report.
            refuse: Any = lambda found: check_version("This state", found, VERSION)
            return self.channel.queue(PlainFault(None, version.item, refuse), thread)
        record = Record(step=int(step), grad_norm=math.hypot(*norms.tolist()))
        for i, name in enumerate(self.names):
            record[f"grad_norm/{name}"] = float(norms[i])
            if self.has_ratio[i]:
                record[f"update_ratio/{name}"] = float(ratios[i])
            record[f"grad_zeros/{name}"] = float(sums.zeros[i] / max(sums.size[i], 1))
            if sums.finite[i]:
                figures = {"min": sums.least[i], "max": sums.most[i], "mean": sums.mean[i], "std": sums.std[i]}
                record.histograms[name] = {key: float(x) for key, x in figures.items()} | {"counts": counts[i].tolist()}
        self.outlet.emit(record)
        self.trends.observe(record, self.watched)


def _check_every(every: Any) -> None:
    """`optax.inject_hyperparams` passes an array, which is traced under `jit`."""
    if is_traced([every]):
        return
    value = np.asarray(every)
    if value.ndim or value.dtype.kind not in "biu" or value < 1:
        raise ValueError(f"every must be a whole number of steps, at least 1, but got {every!r}.")


def monitor(
    optimizer: "optax.GradientTransformation", *sinks: RecordSink, every: int | jax.Array = 100
) -> "optax.GradientTransformationExtraArgs":
    """Wrap an optimizer so that it records each leaf's gradient norm, update ratio, share of zeros and histogram.

    It also warns of leaves that die or drift. `gg.wait()` waits for the records of finished steps.

    ```python
    params, records = {"w": jnp.ones(3)}, []
    optimizer = gg.monitor(optax.sgd(0.1), records.append, gg.sinks.jsonl("run.jsonl"))
    optimizer.update({"w": jnp.ones(3)}, optimizer.init(params), params)
    gg.wait()
    assert np.isclose(records[0]["update_ratio/w"], 0.1)
    ```

    Args:
        optimizer: Any optax transformation. The update ratio needs `params` to be passed to `update`.
        *sinks: Functions that take a `Record`, which is a flat dict: `wandb.log`, say, or those in
            `gradguard.sinks`.
        every: Record steps 0, `every`, 2 × `every` and so on.

    Returns:
        An optax transformation with the updates of `optimizer`, whose state is a `MonitorState`.
    """
    import optax

    _check_every(every)
    inner, recorder = as_transformation(optimizer), _Recorder(Outlet(sinks), _Trends(), delivery.Channel("raise"))
    period = 1 if is_traced([every]) else int(np.asarray(every))

    def init(params: Any) -> MonitorState:
        return MonitorState(jnp.full((), VERSION, jnp.int32), jnp.zeros((), jnp.int32), inner.init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, MonitorState]:
        check_state(state, VERSION)
        grads, step = updates, state.step
        if not settings.enabled or not (floats := _floats_by_path(grads)):
            updates, stepped = inner.update(grads, state.inner, params, **extra)
            return updates, MonitorState(state.version, step + 1, stepped)

        def inner_step() -> tuple[Any, Any, list[_Leaf]]:
            updates, stepped = inner.update(grads, state.inner, params, **extra)
            return updates, stepped, _leaves(grads, updates, params)

        def record(through: list[Any], arrays: list[Any], like: list[_Leaf], find_leaves: FindLeaves) -> list[Any]:
            due = (step % every == 0) | (state.version > VERSION)
            alarm = _MonitorAlarm(floats, like, find_leaves, period, recorder)
            return trip(through, due, [state.version, step, *lax.stop_gradient(arrays)], alarm)[0]

        rehearsal = rehearsal_of(inner_step)
        if rehearsal and rehearsal.is_cheap:
            # A record is made from the step's inputs, before the step overwrites them.
            repeat, inputs = rehearsal.repeater(), rehearsal.inputs
            ids = set(map(id, floats.values()))
            gradients = [i for i, x in enumerate(inputs) if id(x) in ids]
            through = [step, *(inputs[i] for i in gradients)]
            counted, *passed = record(through, inputs, rehearsal.variables()[2], lambda arrays: repeat(arrays)[2])
            updates, stepped, _ = rehearsal.perform(substituted(inputs, gradients, passed))
        else:
            updates, stepped, leaves = rehearsal.perform(rehearsal.inputs) if rehearsal else inner_step()
            arrays, tree = jax.tree.flatten(leaves)
            (counted,) = record([step], arrays, leaves, tree.unflatten)
        return updates, MonitorState(state.version, counted + 1, stepped)

    return optax.GradientTransformationExtraArgs(init, update)

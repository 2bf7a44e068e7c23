"""Per-leaf statistics of a run, computed on the device only at the steps that are recorded."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._diagnose import stats
from .._diagnose.words import listed
from .._program.graph import is_inexact
from .._report import Finding, Report
from .._runtime import delivery
from .._runtime.tripwire import Alarm, Levels, Setting, trip
from .._settings import settings
from .guard import as_transformation, check_state
from .records import Outlet, Record, Sink

if TYPE_CHECKING:
    import optax

VERSION = 1
BINS = 30
PERSISTENCE, BASELINE = 3, 5  # records
GROWTH, FADE, FAST, SETTLED = 100.0, 1e-4, 0.1, 50


class MonitorState(NamedTuple):
    version: jax.Array
    step: jax.Array
    inner: Any


@jax.jit
def _measure(grad: jax.Array, update: jax.Array, param: jax.Array | None) -> Any:
    sums = stats.sums(grad)
    x = (jnp.abs(grad) if jnp.iscomplexobj(grad) else grad).astype(float)
    width = jnp.where(sums.most > sums.least, sums.most / BINS - sums.least / BINS, 1)
    bins = jnp.where(jnp.isfinite(x), jnp.clip(x / width - sums.least / width, 0, BINS - 1), BINS).astype(jnp.int32)
    size = None if param is None else stats.norm(param)
    ratio = None if size is None else jnp.where(size > 0, stats.norm(update) / jnp.where(size > 0, size, 1), 0)
    return sums, stats.norm(grad), ratio, jnp.zeros(BINS, jnp.int32).at[bins].add(1, mode="drop")


@jax.jit
def _apart(due: jax.Array, *leaf: Any) -> Any:
    """`_measure` in a branch that is always taken. Otherwise XLA keeps the scratch arrays of all leaves at once."""
    blank = lambda *leaf: jax.tree.map(jnp.zeros_like, _measure(*leaf))
    return lax.cond(due, _measure, blank, *leaf)


class _Trends:
    """Warns once for each leaf that dies or drifts. It keeps a fixed number of records."""

    def __init__(self) -> None:
        self.first: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self.recent: dict[str, deque[tuple[float, float, float]]] = defaultdict(lambda: deque(maxlen=PERSISTENCE))
        self.warned: set[tuple[str, str]] = set()

    def _trouble(self, name: str, step: int) -> tuple[str, str] | None:
        recent, first = self.recent[name], self.first[name]
        if len(recent) < PERSISTENCE:
            return None
        norms, shares, ratios = zip(*recent)
        if not any(norms):
            return "zero", "has had no gradient"
        if step >= SETTLED and min(ratios) > FAST:
            return "exploding", f"has moved by more than {FAST:.0%} of its size a step"
        if len(first) == BASELINE:
            norm, share = (statistics.median(column) for column in zip(*first))
            if min(norms) > GROWTH * norm:
                return "exploding", f"has had a gradient over {GROWTH:g} times that at the start"
            if max(shares) < FADE * share:
                return "vanishing", f"has had under {FADE:g} of the share of the gradient that it started with"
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
            title = f"{listed(leaves)} {'died' if kind == 'zero' else 'drifted'}"
            fix = "Call gg.explain on the loss at the current parameters."
            delivery.warn(Report([Finding(kind, cause, fix, "warning", title, leaves=leaves)]))


class _MonitorAlarm(Alarm):
    together = True

    def __init__(self, names: list[str], outlet: Outlet, trends: _Trends) -> None:
        self.names, self.outlet, self.trends = names, outlet, trends

    def prepare(
        self, flag: Any, payload: list[Any], levels: Levels, setting: Setting
    ) -> tuple[Any, Callable[..., None]]:
        step, *arrays = payload
        count = len(self.names)
        grads, updates, params = arrays[:count], arrays[count : 2 * count], arrays[2 * count :] or [None] * count
        due = jnp.any(flag) if setting.compiled and not setting.axes else None
        measured = [_measure(*leaf) if due is None else _apart(due, *leaf) for leaf in zip(grads, updates, params)]
        # One array for each statistic keeps the callback's operands few.
        data = jnp.max(step), jax.tree.map(lambda *xs: jnp.stack(xs), *measured)
        return data, self.outlet.receiver(self._handle, setting)

    def _handle(self, data: Any) -> None:
        step, (sums, norms, ratios, counts) = jax.tree.map(np.asarray, data)
        record = Record(step=int(step), grad_norm=math.hypot(*norms.tolist()))
        record.histograms = {}
        for i, name in enumerate(self.names):
            record[f"grad_norm/{name}"] = float(norms[i])
            if ratios is not None:
                record[f"update_ratio/{name}"] = float(ratios[i])
            record[f"grad_zeros/{name}"] = float(sums.zeros[i] / max(sums.size[i], 1))
            if sums.finite[i]:
                figures = {"min": sums.least[i], "max": sums.most[i], "mean": sums.mean[i], "std": sums.std[i]}
                record.histograms[name] = {key: float(x) for key, x in figures.items()} | {"counts": counts[i].tolist()}
        self.outlet.emit(record)
        self.trends.observe(record, self.names)


def monitor(
    optimizer: "optax.GradientTransformation", *sinks: Sink, every: int = 100
) -> "optax.GradientTransformationExtraArgs":
    """Wrap an optimizer so that it records each leaf's gradient norm, update ratio, share of zeros and histogram.

    It also warns of leaves that die or drift. `gg.wait()` waits for the records of finished steps.

    ```python
    optimizer = gg.monitor(gg.guard(optax.adam(1e-3)), gg.sinks.jsonl("run.jsonl"), wandb.log)
    ```

    Args:
        optimizer: Any optax transformation. The update ratio needs `params` to be passed to `update`.
        *sinks: Functions that take a flat dict, such as those in `gradguard.sinks`.
        every: Record steps 0, `every`, 2 × `every` and so on.
    """
    import optax

    if not isinstance(every, int) or every < 1:
        raise ValueError(f"every must be a whole number of steps, at least 1, but got {every!r}.")
    inner, outlet, trends = as_transformation(optimizer), Outlet(sinks), _Trends()

    def init(params: Any) -> MonitorState:
        return MonitorState(jnp.full((), VERSION, jnp.int32), jnp.zeros((), jnp.int32), inner.init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, MonitorState]:
        check_state(state, VERSION)
        grads, step = updates, state.step
        updates, stepped = inner.update(grads, state.inner, params, **extra)
        by_path = lambda tree: {path: x for path, x in jax.tree.leaves_with_path(tree) if is_inexact(x)}
        if settings.enabled and (found := by_path(grads)):
            names = [jax.tree_util.keystr(path, simple=True, separator="/") or "params" for path in found]
            trees = [found, by_path(updates), *([] if params is None else [by_path(params)])]
            payload = [step, *lax.stop_gradient([tree[path] for tree in trees for path in found])]
            (step,), _ = trip([step], step % every == 0, payload, _MonitorAlarm(names, outlet, trends))
        return updates, MonitorState(state.version, step + 1, stepped)

    return optax.GradientTransformationExtraArgs(init, update)

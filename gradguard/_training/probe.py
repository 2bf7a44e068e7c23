"""`gg.probe`: the identity, which reports statistics of a value and of its gradient."""

import sys
import weakref
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from .._calls.names import leaf_names
from .._delivery.faults import Receive
from .._device import stats
from .._device.alarm import Alarm, Levels
from .._device.tripwire import trip
from .._jax.arrays import is_array, is_inexact
from .._jax.placement import Placement
from .._jaxpr.flat import substituted
from .._jaxpr.rewrite.intercept import Hooks, intercept
from .._report import Phase, printable, show
from .._settings import settings
from .records import Record, RecordSink, SinkGroup

Tree = TypeVar("Tree")

_KEYS = ["mean", "std", "min", "max", "zeros", "nonfinite"]


def _print(record: dict[str, Any]) -> None:
    figures = "  ".join(f"{key}={show(record[key], 3)}" for key in (*_KEYS, "norm"))
    print(printable(f"{record['name']} {record['phase']}: {figures}"), file=sys.stderr)


class _ProbeAlarm(Alarm):
    can_wait = False  # it calls the host in every step, so putting that off would save nothing

    def __init__(self, names: list[str], phase: Phase, sinks: SinkGroup) -> None:
        self.names, self.phase, self.sinks = names, phase, sinks

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        def handle(data: Any) -> None:
            for name, (sums, norm) in zip(self.names, data):
                figures = [float("nan" if x is None else x) for x in stats.row(sums)]
                phase = self.phase.value  # a record goes to other libraries, so it holds only built-in types
                self.sinks.emit(Record(name=name, phase=phase, **dict(zip(_KEYS, figures)), norm=float(norm)))

        return [(stats.sums(x), stats.norm(x)) for x in payload], self.sinks.receiver(handle, placement)


class _ProbeHooks(Hooks):
    def __init__(self, names: list[str], sinks: SinkGroup) -> None:
        self.names, self.sinks = names, sinks

    def outputs(self, inputs: list[Any], outs: list[Any], moving: list[int]) -> tuple[list[Any], Any]:
        return trip(outs, jnp.bool_(True), outs, _ProbeAlarm(self.names, Phase.FORWARD, self.sinks))

    def cotangents(self, inputs: list[Any], moving: list[int], given: list[Any], found: list[Any], flag: Any) -> Any:
        return trip(found, flag, found, _ProbeAlarm([self.names[i] for i in moving], Phase.BACKWARD, self.sinks))[0]


_sink_groups: weakref.WeakValueDictionary[Any, SinkGroup] = weakref.WeakValueDictionary()
# Keeps the groups of eager probes alive between calls, so that a failing sink is warned of only once.
_recent: list[SinkGroup] = []


def probe(x: Tree, name: str, sink: RecordSink = _print) -> Tree:
    """Return `x`, and report its statistics going forward and those of its gradient coming back.

    Under `vmap` a record covers the whole batch; in a `scan` each iteration makes one. `gg.wait()` waits for them.

    ```python
    records = []
    loss = lambda w: gg.probe(jnp.tanh(w), "hidden", records.append).sum()
    jax.grad(loss)(jnp.ones(3))
    gg.wait()
    assert [record["phase"] for record in records] == ["forward", "backward"]
    ```

    Args:
        x: Any pytree. Each floating-point array in it makes a record.
        name: The start of their names.
        sink: Gets each `Record`, which is a flat dict. By default it is printed on standard error.

    Returns:
        A pytree with the values of `x`. Gradients pass through it unchanged.
    """
    if not isinstance(name, str):
        raise TypeError(f"The name must be text, but got {name!r}.")
    leaves, tree = jax.tree.flatten(x)
    positions = [i for i, leaf in enumerate(leaves) if is_array(leaf) and is_inexact(leaf)]
    if not settings.enabled or not positions:
        return x
    # A bound method such as `records.append` is a new object each time, so a sink is known by its owner and its name.
    key = id(getattr(sink, "__self__", sink)), getattr(sink, "__name__", None)
    sinks = _sink_groups.setdefault(key, SinkGroup([sink]))
    _recent[:] = [*(other for other in _recent[-15:] if other is not sinks), sinks]
    sinks.note_caller()
    names, arrays = leaf_names(x, name), [jnp.asarray(leaves[i]) for i in positions]
    hooks = _ProbeHooks([names[i] for i in positions], sinks)
    probed = intercept(lambda *xs: xs, arrays, list(map(jax.typeof, arrays)), hooks)
    return tree.unflatten(substituted(leaves, positions, probed))

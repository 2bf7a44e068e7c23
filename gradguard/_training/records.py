"""Statistics on their way from the device to the user's sinks."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from .._runtime import delivery
from .._runtime.output import WarnOnce
from .._runtime.placement import Placement
from .._runtime.transport import Receive


class Record(dict[str, Any]):
    """What a sink gets: a flat dict. Histograms are beside it, so that it can go as it is to an experiment tracker.

    A monitor's record has `step` and `grad_norm`, and for each leaf `grad_norm/LEAF`, `grad_zeros/LEAF` and, if the
    parameters are known, `update_ratio/LEAF`. `max_grad_norm` and `any_nonfinite` cover all steps since the last
    record, and `skipped` is the count of a guard inside the monitor. Keys that start with `layer/I/` are for one layer
    of a stack, and those with `seed/I/` for one lane of a `vmap`.

    A probe's has the strings `name` and `phase`, and `mean`, `std`, `min`, `max`, `norm`
    and the shares `zeros` and `nonfinite`.

    ```python
    params, records = {"w": jnp.ones(3)}, []
    optimizer = gg.monitor(optax.sgd(0.1), records.append)
    optimizer.update({"w": jnp.ones(3)}, optimizer.init(params), params)
    gg.wait()
    assert records[0]["step"] == 0 and records[0].histograms["w"]["max"] == 1
    ```

    Attributes:
        histograms: For each leaf of a monitor, the `min`, `max`, `mean` and `std` of its gradient's finite entries,
            and their `counts` in 30 equal bins. A leaf with no such entry is left out. For a probe it is empty.
    """

    histograms: dict[str, dict[str, Any]]

    def __init__(self, *args: Any, **values: Any) -> None:
        super().__init__(*args, **values)
        self.histograms = {}


RecordSink = Callable[[Record], Any]
Factory = TypeVar("Factory", bound=Callable[..., Any])

_factories: list[Callable[..., Any]] = []


def makes_sink(factory: Factory) -> Factory:
    """Marks a function that returns a sink. Passed as one by mistake, it would take each record and log nothing."""
    _factories.append(factory)
    return factory


class Outlet:
    """Hands records to sinks. Whatever goes wrong is a warning, once, and never stops a run."""

    def __init__(self, sinks: Iterable[RecordSink]) -> None:
        self.sinks, self._warn_once, self._dropped = list(sinks), WarnOnce(), 0
        for sink in self.sinks:
            if not callable(sink):
                raise TypeError(f"A sink is a function that takes a dict, but got {sink!r}.")
            if any(sink is factory for factory in _factories):
                name = f"gg.sinks.{sink.__name__}"
                raise TypeError(f"{name} makes a sink, and is not one itself. Call it, and pass {name}(...).")

    def meet_caller(self) -> None:
        """Called on the user's thread, since records reach a sink on another, and MLflow's run is local to a thread."""
        for sink in self.sinks:
            if note_run := getattr(sink, "_gradguard_note_run", None):
                note_run()

    def emit(self, record: Record) -> None:
        if self._dropped:
            self._warn_once("dropped", "Records come faster than the sinks take them, so some are dropped.")
        for i, sink in enumerate(self.sinks):
            try:
                sink(record)
            except Exception as error:
                self._warn_once(
                    i, f"The sink {sink!r} failed with {error!r}. Training goes on, and this is not said again."
                )

    def receiver(self, handle: Callable[[Any], None], placement: Placement) -> Receive:
        """What a tripwire calls, to have `handle` get its data."""
        if not placement.compiled:
            return lambda data, repeats: handle(data())
        delivery.records.start()

        def receive(data: Callable[[], Any], repeats: int) -> None:
            self._dropped += not delivery.records.offer(lambda: handle(data()))

        return receive

"""The records of `gg.monitor` and `gg.probe`, and their way from the device to the user's sinks."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from .._delivery import waiting
from .._delivery.faults import Receive
from .._delivery.output import WarnOnce
from .._jax.placement import Placement

MANY_RECORDS = 100_000


class Record(dict[str, Any]):
    """What a sink gets: a flat dict. Histograms are beside it, so that it can go as it is to an experiment tracker.

    A monitor's record has `step` and `grad_norm`, and for each leaf `grad_norm/LEAF`, `grad_zeros/LEAF` and, if the
    parameters are known, `update_ratio/LEAF`. `max_grad_norm` and `any_nonfinite` cover all steps since the last
    record, and `skipped` is the count of a guard inside the monitor. Keys that start with `layer/I/` are for one layer
    of a stack, and those with `seed/I/` for one index of a `vmap`.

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
    """Mark a function that returns a sink. Passed as a sink by mistake, it would take each record and log nothing."""
    _factories.append(factory)
    return factory


class TrackerSink:
    """A sink for an experiment tracker, whose records must go to the run that was active when the step was taken.

    A record reaches the sink later, and on another thread. So the run is looked up as soon as the step makes the
    record.

    Attributes:
        maker: The thread that made the sink. Its run is used if the step's thread has none.
    """

    def __init__(self) -> None:
        self.maker = threading.current_thread()
        self.run_of([self.maker], may_be_late=False)
        _trackers.add(self)

    def run_of(self, threads: list[threading.Thread], may_be_late: bool) -> Any:
        """The active run of the first of these threads that has one.

        `may_be_late` says that the device runs behind Python, so that the step's run may have ended just now.
        """
        raise NotImplementedError

    def run_of_record(self) -> Any:
        """The run of the record that is being handed to the sinks."""
        runs = _runs_of_record.get({})
        return runs[self] if self in runs else self.run_of([threading.current_thread(), self.maker], False)


# All of them, and not just those in a `SinkGroup`, since a user's function may wrap one.
_trackers: weakref.WeakSet[TrackerSink] = weakref.WeakSet()
# The run in which each tracker must log the record that is being handed to the sinks.
_runs_of_record: ContextVar[Mapping[TrackerSink, Any]] = ContextVar("runs_of_record")


class SinkGroup:
    """The sinks of one monitor or probe. If one fails, that is a warning, once, and never stops the training."""

    def __init__(self, sinks: Iterable[RecordSink]) -> None:
        self.sinks, self._warn_once = list(sinks), WarnOnce()
        self._caller = threading.current_thread()
        for sink in self.sinks:
            if not callable(sink):
                raise TypeError(f"A sink is a function that takes a dict, but got {sink!r}.")
            if any(sink is factory for factory in _factories):
                name = f"gg.sinks.{sink.__name__}"
                raise TypeError(f"{name} makes a sink, and is not one itself. Call it, and pass {name}(...).")

    def note_caller(self) -> None:
        """Call this on the user's thread.

        Trackers note its run now, since a step on a GPU may end after the run does.
        """
        self._caller = threading.current_thread()
        for tracker in list(_trackers):
            tracker.run_of([self._caller, tracker.maker], may_be_late=False)

    def emit(self, record: Record) -> None:
        if waiting.records.waiting > MANY_RECORDS:
            self._warn_once(
                "slow", f"Over {MANY_RECORDS:,} records are waiting in memory for the sinks. None is dropped."
            )
        for i, sink in enumerate(self.sinks):
            try:
                sink(record)
            except Exception as error:
                self._warn_once(
                    i, f"The sink {sink!r} failed with {error!r}. Training goes on, and this is not said again."
                )

    def receiver(self, handle: Callable[[Any], None], placement: Placement) -> Receive:
        """The function for a tripwire to call. It has `handle` get the data, on the records' thread if compiled."""
        if not placement.compiled:
            return lambda data, repeats: handle(data())
        waiting.records.start()

        may_be_late = placement.devices > 1 or placement.on_accelerator

        def receive(data: Callable[[], Any], repeats: int) -> None:
            # XLA may call this on a thread of its own. The step is then that of whoever has used the monitor last.
            threads = [threading.current_thread(), self._caller]
            runs = {tracker: tracker.run_of([*threads, tracker.maker], may_be_late) for tracker in list(_trackers)}

            def task() -> None:
                _runs_of_record.set(runs)
                handle(data())

            waiting.records.offer(task)

        return receive

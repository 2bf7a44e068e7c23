"""The sinks for experiment trackers. Records reach them late, and on another thread than the user's."""

import importlib
import re
import threading
import time
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._runtime import delivery
from .._runtime.delivery import MAX_WAITING_RECORDS
from .._runtime.output import WarnOnce

_MLFLOW_KEY_LENGTH = 240  # it takes 250, and a key that is already taken gets a suffix


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"This sink needs {name}, which gradguard's `{name}` extra installs.") from error


class Series:
    """Tells apart the monitor and the probes that share a sink. A probe has no step, so its records are counted."""

    def __init__(self) -> None:
        self._steps: dict[str, int] = {}

    def place(self, record: Mapping[str, Any]) -> tuple[str, int, dict[str, float]]:
        """The prefix of a record's keys, its step, and its numbers under their full keys."""
        prefix = f"{record['name']}/{record['phase']}/" if "phase" in record else ""
        step = self._steps[prefix] = int(record.get("step", self._steps.get(prefix, -1) + 1))
        return prefix, step, {prefix + key: x for key, x in record.items() if key != "step" and not isinstance(x, str)}


def _mlflow_key(key: str) -> str:
    """A key in MLflow's alphabet. It must also be a plain relative path, with no part that is empty or all dots."""
    parts = [re.sub(r"[^\w.\- ]", "_", part) for part in key[-_MLFLOW_KEY_LENGTH:].split("/")]
    return "/".join(part if part.strip(".") else "_" for part in parts)


class _Target(NamedTuple):
    """An MLflow run, and the store that it is in."""

    run_id: str
    uri: str


class _Entry(NamedTuple):
    """The numbers of a record, and when it reached the sink, in milliseconds as MLflow counts them."""

    step: int
    scalars: dict[str, float]
    time: int


class MlflowSink:
    """MLflow tells only the user's thread which run is active, and a compiled step runs no Python there.

    So the sink notes the run whenever it is on that thread. If that run has ended when a record comes, or there was
    none, the record is held until the sink is there again, which is in `gg.wait()` at the latest. The store can't be
    asked instead: a run that it lists as running may be another process's.
    """

    def __init__(self, run_id: str | None) -> None:
        self._mlflow, self._series, self._is_chosen = _imported("mlflow"), Series(), run_id is not None
        self._keys: dict[str, str] = {}  # for each key of a record, what it is logged as
        self._target = None if run_id is None else _Target(run_id, self._mlflow.get_tracking_uri())
        self._caller, self._lock = threading.current_thread(), threading.RLock()
        self._held: list[_Entry] = []
        self._warn_once = WarnOnce()
        self._gradguard_note_run()

    def __repr__(self) -> str:
        return "gg.sinks.mlflow()"

    def _gradguard_note_run(self) -> None:
        """Called on the user's thread. The active run gets the records from now on, and the held ones of its time."""
        if self._is_chosen:
            return
        self._caller, run = threading.current_thread(), self._mlflow.active_run()
        active = None if run is None else _Target(run.info.run_id, self._mlflow.get_tracking_uri())
        if active in (None, self._target) and not self._held:
            return  # an eager step comes here each time, and must not wait for a record to be written
        with self._lock:
            self._target, held, self._held = active or self._target, self._held, []
            own = [entry for entry in held if run is not None and entry.time >= run.info.start_time]
            try:
                for entry in own:
                    self._log(entry)
            except Exception as error:  # a sink never stops a run
                self._warn_once("failed", f"The sink {self!r} failed with {error!r}. This is not said again.")
        if len(own) < len(held):
            self._warn_once(
                "no run",
                f"{self!r} dropped records, since it knew of no active MLflow run for them. Take the steps inside "
                "mlflow.start_run(), and call gg.wait() before each run ends. This is not said again.",
            )

    def _name(self, keys: Iterable[str], in_files: bool) -> None:
        """Choose what new keys are logged as. A store of files can't have both `grad_norm` and `grad_norm/w`."""
        new = {key: _mlflow_key(key) for key in keys if key not in self._keys}
        if not new:
            return
        taken = set(self._keys.values())
        folders = {name[:i] for name in [*taken, *new.values()] for i, char in enumerate(name) if char == "/"}
        for key, name in new.items():
            if in_files and name in folders:
                name += "_total"
            unique, count = name, 1
            while unique in taken:
                count += 1
                unique = f"{name}_{count}"
            self._keys[key] = unique
            taken.add(unique)

    def __call__(self, record: Mapping[str, Any]) -> None:
        _, step, scalars = self._series.place(record)
        entry = _Entry(step, scalars, int(time.time() * 1000))
        with self._lock:
            if self._is_chosen or (not self._held and self._is_running()):
                self._log(entry)
            elif len(self._held) < MAX_WAITING_RECORDS:
                self._held.append(entry)
                delivery.at_next_wait(self._caller, self._gradguard_note_run)
            else:
                self._warn_once(
                    "full",
                    f"{self!r} knows of no active MLflow run, and drops records beyond the {MAX_WAITING_RECORDS} "
                    "that it holds. Call gg.wait() inside the run, after its first record. This is not said again.",
                )

    def _is_running(self) -> bool:
        if self._target is None:
            return False
        return self._mlflow.MlflowClient(self._target.uri).get_run(self._target.run_id).info.status == "RUNNING"

    def _log(self, entry: _Entry) -> None:
        assert self._target is not None
        run_id, uri = self._target
        self._name(entry.scalars, in_files=urllib.parse.urlparse(uri).scheme in ("", "file"))
        metric = self._mlflow.entities.Metric
        metrics = [metric(self._keys[key], float(x), entry.time, entry.step) for key, x in entry.scalars.items()]
        self._mlflow.MlflowClient(uri).log_batch(run_id, metrics=metrics, synchronous=True)


class WandbSink:
    """A run has one counter of steps, which only goes up, and is the user's: whatever they log behind it is dropped.

    So a record is not given a `step=`. It joins the row that is open, with its own step as one more metric.
    """

    def __init__(self, run: Any) -> None:
        self._wandb, self._chosen, self._series = _imported("wandb"), run, Series()
        self._run: Any = None
        self._defined: set[str] = set()
        self._rows: dict[str, int] = {}  # for each series, the run's step when it last wrote

    def __repr__(self) -> str:
        return "gg.sinks.wandb()"

    def __call__(self, record: Mapping[str, Any]) -> None:
        run = self._wandb.run if self._chosen is None else self._chosen
        if run is None:
            raise RuntimeError("No W&B run is active. Call wandb.init() first, and gg.wait() before the run ends.")
        if run is not self._run:
            self._run, self._defined, self._rows = run, set(), {}
        prefix, step, scalars = self._series.place(record)
        histograms = {f"grad/{name}": self._histogram(x) for name, x in getattr(record, "histograms", {}).items()}
        row, axis = scalars | histograms, f"{prefix or 'gradguard/'}step"
        for key in row.keys() - self._defined:
            run.define_metric(key.replace("*", "_"), step_metric=axis)
        self._defined |= row.keys()

        if self._rows.get(prefix) == run.step:  # the last record is still in the open row, and would be overwritten
            run.log({}, commit=True)
        self._rows[prefix] = run.step
        # W&B reads a star in a metric's name as a pattern.
        run.log({key.replace("*", "_"): x for key, x in row.items()} | {axis: step}, commit=False)

    def _histogram(self, found: Mapping[str, Any]) -> Any:
        edges = np.linspace(found["min"], found["max"], len(found["counts"]) + 1)
        return self._wandb.Histogram(np_histogram=(found["counts"], edges))

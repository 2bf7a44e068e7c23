"""The sinks for MLflow and for Weights & Biases. Records reach them late, and on another thread than the user's.

Neither library has a public way to cope with that, so three private hooks are used. Each has its reason beside it, and
a test in `tests/training/test_trackers.py` that fails if it goes away.
"""

import atexit
import functools
import importlib
import re
import threading
import time
import types
import urllib.parse
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._delivery import waiting
from .._delivery.output import WarnOnce
from .records import TrackerSink

_MLFLOW_KEY_LENGTH = 240  # it takes 250, and a key that is already taken gets a suffix
_BEFORE_THE_LAST_MESSAGES = 1  # W&B's `TeardownStage.EARLY`
_MANY_WAITING = 20  # records that may wait for a row of W&B's before the user is warned


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"This sink needs {name}, which gradguard's `{name}` extra installs.") from error


class RecordSeries:
    """Gives a step and a prefix to each record of the monitor and the probes that share a sink.

    A probe's records have no step, so they are counted.
    """

    def __init__(self) -> None:
        self._steps: dict[str, int] = {}

    def place(self, record: Mapping[str, Any]) -> tuple[str, int, dict[str, float]]:
        """The prefix of a record's keys, its step, and its numbers under their prefixed keys."""
        prefix = f"{record['name']}/{record['phase']}/" if "phase" in record else ""
        step = self._steps[prefix] = int(record.get("step", self._steps.get(prefix, -1) + 1))
        return prefix, step, {prefix + key: x for key, x in record.items() if key != "step" and not isinstance(x, str)}


def _mlflow_key(key: str) -> str:
    """A key with only the characters that MLflow allows. It must also be a relative path with no empty or `..` part."""
    parts = [re.sub(r"[^\w.\- ]", "_", part) for part in key[-_MLFLOW_KEY_LENGTH:].split("/")]
    return "/".join(part if part.strip(".") else "_" for part in parts)


class _MlflowRun(NamedTuple):
    """An MLflow run, and the store that it is in."""

    run_id: str
    uri: str


@functools.cache
def _wait_for_steps_before_each_run() -> None:
    """Have `mlflow.start_run` wait for running steps, so that their records don't land in the new run.

    Steps on a GPU run behind Python. MLflow has no hook for the start of a run, but it then asks its context providers
    for tags. The public way to add one is an entry point, which would load gradguard in every program that uses MLflow.
    So the private registry is used.
    """
    from mlflow.tracking.context import registry

    provider = types.SimpleNamespace(in_context=waiting.wait_for_steps)  # it gives None, and so is asked for no tag
    registry._run_context_provider_registry.register(lambda: provider)


class MlflowSink(TrackerSink):
    """Logs each record to the run `run_id`, or else to the active run of the thread that took the step."""

    def __init__(self, run_id: str | None) -> None:
        self._mlflow, self._series, self._warn_once = _imported("mlflow"), RecordSeries(), WarnOnce()
        self._keys: dict[str, str] = {}  # for each key of a record, what it is logged as
        self._chosen = None if run_id is None else _MlflowRun(run_id, self._mlflow.get_tracking_uri())
        self._latest: _MlflowRun | None = None
        _wait_for_steps_before_each_run()
        super().__init__()

    def __repr__(self) -> str:
        return "gg.sinks.mlflow()"

    def run_of(self, threads: list[threading.Thread], may_be_late: bool) -> _MlflowRun | None:
        if self._chosen:
            return self._chosen
        # MLflow has no public way to ask for the run of another thread.
        stacks = self._mlflow.tracking.fluent._active_run_stack.get_all_thread_values()
        runs = [run for thread in threads for run in stacks.get(thread.ident, [])[-1:]]
        if runs or not may_be_late:
            self._latest = _MlflowRun(runs[0].info.run_id, self._mlflow.get_tracking_uri()) if runs else None
        return self._latest

    def _name(self, keys: Iterable[str], in_files: bool) -> None:
        """Choose the MLflow name of each new key. A file store can't have both `grad_norm` and `grad_norm/w`."""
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
        if (target := self.run_of_record()) is None:
            return self._warn_once(
                "no run",
                f"{self!r} dropped a record, since there was no active MLflow run when its step was taken. Take the "
                "steps inside mlflow.start_run(). This is not said again.",
            )
        self._name(scalars, in_files=urllib.parse.urlparse(target.uri).scheme in ("", "file"))
        metric, now = self._mlflow.entities.Metric, int(time.time() * 1000)
        metrics = [metric(self._keys[key], float(x), now, step) for key, x in scalars.items()]
        self._mlflow.MlflowClient(target.uri).log_batch(target.run_id, metrics=metrics, synchronous=True)
        return None


class _WandbRows:
    """The records for one W&B run.

    A row of W&B's has one value for each key, and so takes one record of each monitor or probe. Further ones wait until
    the user has moved on to another row, or the run finishes.
    """

    def __init__(self, run: Any) -> None:
        self._run, self._lock = run, threading.Lock()
        self._waiting: dict[str, deque[dict[str, Any]]] = defaultdict(deque)
        self._last_rows: dict[str, int] = {}  # for each step axis, the run's step when a record was last logged
        self._defined: set[str] = set()
        # Waiting records must be logged before the run finishes, and W&B has no public hook for that. Its own
        # integrations use this private list.
        if (hooks := getattr(run, "_teardown_hooks", None)) is not None:
            hooks.append(types.SimpleNamespace(call=self._finish, stage=_BEFORE_THE_LAST_MESSAGES))
        atexit.register(self._finish)

    def add(self, axis: str, row: dict[str, Any], commit: bool) -> int:
        """Log a record or queue it. Returns how many are left waiting on its step `axis`."""
        with self._lock:
            for key in row.keys() - self._defined - {axis}:
                self._run.define_metric(key, step_metric=axis)
            self._defined |= row.keys()
            # A run in shared mode has no step of its own to keep.
            if commit or getattr(getattr(self._run, "settings", None), "mode", None) == "shared":
                self._run.log(row)
                return 0
            self._waiting[axis].append(row)
            self._fill_open_row()
            return len(self._waiting[axis])

    def _fill_open_row(self) -> None:
        for axis, rows in self._waiting.items():
            if rows and self._last_rows.get(axis) != self._run.step:
                self._run.log(rows.popleft(), commit=False)
                self._last_rows[axis] = self._run.step  # only now, since the user may have closed the row meanwhile

    def _finish(self) -> None:
        """Log all waiting records. The user logs nothing more, so advancing the run's step does no harm."""
        atexit.unregister(self._finish)
        waiting.wait_for_steps()
        waiting.records.drain()
        with self._lock:
            while any(self._waiting.values()):
                self._run.log({}, commit=True)
                self._last_rows.clear()
                self._fill_open_row()


# By the `id` of a run, since several sinks may share it. The run's hook keeps them alive for as long as it lasts.
_rows: weakref.WeakValueDictionary[int, _WandbRows] = weakref.WeakValueDictionary()


class WandbSink(TrackerSink):
    """Logs records to a W&B run, without advancing its step.

    That step only goes up, and W&B drops whatever the user logs at an earlier one. So a record is not given a `step=`,
    and commits no row. It joins the open row, with its own step as one more metric.
    """

    def __init__(self, run: Any, commit: bool) -> None:
        self._wandb, self._chosen, self._commit, self._series = _imported("wandb"), run, commit, RecordSeries()
        self._warn_once = WarnOnce()
        super().__init__()

    def __repr__(self) -> str:
        return "gg.sinks.wandb()"

    def run_of(self, threads: list[threading.Thread], may_be_late: bool) -> _WandbRows | None:
        run = self._wandb.run if self._chosen is None else self._chosen
        return None if run is None else _rows.get(id(run)) or _rows.setdefault(id(run), _WandbRows(run))

    def __call__(self, record: Mapping[str, Any]) -> None:
        if (rows := self.run_of_record()) is None:
            raise RuntimeError("No W&B run was active when the step was taken. Call wandb.init() first.")
        prefix, step, scalars = self._series.place(record)
        histograms = {f"grad/{name}": self._histogram(x) for name, x in getattr(record, "histograms", {}).items()}
        axis = f"{prefix or 'gradguard/'}step"
        # W&B reads a star in a metric's name as a pattern.
        row = {key.replace("*", "_"): x for key, x in (scalars | histograms).items()} | {axis: step}
        if rows.add(axis, row, self._commit) > _MANY_WAITING:
            self._warn_once(
                "waiting",
                f"{self!r} adds one record to each row that you log, so the rest appear only when the run finishes. "
                "If you never pass step= to W&B, use gg.sinks.wandb(commit=True).",
            )

    def _histogram(self, found: Mapping[str, Any]) -> Any:
        edges = np.linspace(found["min"], found["max"], len(found["counts"]) + 1)
        return self._wandb.Histogram(np_histogram=(found["counts"], edges))

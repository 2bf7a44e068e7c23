"""The sinks for experiment trackers. Records reach them late, and on another thread than the user's."""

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

from .._delivery import channel
from .._delivery.output import WarnOnce
from .records import Tracker

_MLFLOW_KEY_LENGTH = 240  # it takes 250, and a key that is already taken gets a suffix
_BEFORE_THE_LAST_MESSAGES = 1  # W&B's `TeardownStage.EARLY`
_MANY_WAITING = 20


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


@functools.cache
def _wait_for_steps_before_each_run() -> None:
    """Steps on a GPU run behind Python, and must not end in the next run. MLflow asks for tags as that starts."""
    from mlflow.tracking.context import registry

    provider = types.SimpleNamespace(in_context=channel.wait_for_steps)  # it gives None, and so is asked for no tag
    registry._run_context_provider_registry.register(lambda: provider)


class MlflowSink(Tracker):
    """Each thread has its own active run, and a record comes on another thread than the user's."""

    def __init__(self, run_id: str | None) -> None:
        self._mlflow, self._series, self._warn_once = _imported("mlflow"), Series(), WarnOnce()
        self._keys: dict[str, str] = {}  # for each key of a record, what it is logged as
        self._chosen = None if run_id is None else _Target(run_id, self._mlflow.get_tracking_uri())
        self._latest: _Target | None = None
        _wait_for_steps_before_each_run()
        super().__init__()

    def __repr__(self) -> str:
        return "gg.sinks.mlflow()"

    def run_of(self, threads: list[threading.Thread], may_be_late: bool) -> _Target | None:
        if self._chosen:
            return self._chosen
        # MLflow has no public way to ask for the run of another thread.
        stacks = self._mlflow.tracking.fluent._active_run_stack.get_all_thread_values()
        runs = [run for thread in threads for run in stacks.get(thread.ident, [])[-1:]]
        if runs or not may_be_late:
            self._latest = _Target(runs[0].info.run_id, self._mlflow.get_tracking_uri()) if runs else None
        return self._latest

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


class _Rows:
    """The records for one W&B run. A row holds one of each series, so the others wait for the user's next rows."""

    def __init__(self, run: Any) -> None:
        self._run, self._lock = run, threading.Lock()
        self._waiting: dict[str, deque[dict[str, Any]]] = defaultdict(deque)
        self._last_rows: dict[str, int] = {}  # for each series, the run's step when it last wrote
        self._defined: set[str] = set()
        # Nothing can be logged to a run that has finished. W&B's own integrations have it call them in the same way.
        if (hooks := getattr(run, "_teardown_hooks", None)) is not None:
            hooks.append(types.SimpleNamespace(call=self._finish, stage=_BEFORE_THE_LAST_MESSAGES))
        atexit.register(self._finish)

    def add(self, axis: str, row: dict[str, Any], commit: bool) -> int:
        """Gives the number of records that are left waiting."""
        with self._lock:
            for key in row.keys() - self._defined - {axis}:
                self._run.define_metric(key, step_metric=axis)
            self._defined |= row.keys()
            if commit or getattr(getattr(self._run, "settings", None), "mode", None) == "shared":  # it has no counter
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
        """The user logs nothing more, so the counter is free."""
        atexit.unregister(self._finish)
        channel.wait_for_steps()
        channel.records.drain()
        with self._lock:
            while any(self._waiting.values()):
                self._run.log({}, commit=True)
                self._last_rows.clear()
                self._fill_open_row()


# By the `id` of a run, since several sinks may share it. The run's hook keeps them alive for as long as it lasts.
_rows: weakref.WeakValueDictionary[int, _Rows] = weakref.WeakValueDictionary()


class WandbSink(Tracker):
    """A run has one counter of steps, which only goes up, and is the user's: whatever they log behind it is dropped.

    So a record is not given a `step=`, and closes no row. It joins the open one, with its own step as one more metric.
    """

    def __init__(self, run: Any, commit: bool) -> None:
        self._wandb, self._chosen, self._commit, self._series = _imported("wandb"), run, commit, Series()
        self._warn_once = WarnOnce()
        super().__init__()

    def __repr__(self) -> str:
        return "gg.sinks.wandb()"

    def run_of(self, threads: list[threading.Thread], may_be_late: bool) -> _Rows | None:
        run = self._wandb.run if self._chosen is None else self._chosen
        return None if run is None else _rows.get(id(run)) or _rows.setdefault(id(run), _Rows(run))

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

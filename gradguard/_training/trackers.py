"""The sinks for experiment trackers. Records reach them late, and on another thread than the user's."""

import importlib
import re
import time
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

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


class MlflowSink:
    def __init__(self, run_id: str | None) -> None:
        self._mlflow, self._series, self._is_chosen = _imported("mlflow"), Series(), run_id is not None
        self._keys: dict[str, str] = {}  # for each key of a record, what it is logged as
        # The run and its store are one attribute, so that another thread never sees one without the other.
        self._target = None if run_id is None else (run_id, self._mlflow.get_tracking_uri())
        self._gradguard_note_run()

    def __repr__(self) -> str:
        return "gg.sinks.mlflow()"

    def _gradguard_note_run(self) -> None:
        """Called on the user's thread, which is the only one that knows the active run."""
        if not self._is_chosen and (run := self._mlflow.active_run()):
            self._target = run.info.run_id, self._mlflow.get_tracking_uri()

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
        if self._target is None:
            raise RuntimeError("No MLflow run was active. Call mlflow.start_run() before the first step.")
        run_id, uri = self._target
        _, step, scalars = self._series.place(record)
        self._name(scalars, in_files=urllib.parse.urlparse(uri).scheme in ("", "file"))
        now = int(time.time() * 1000)
        metrics = [self._mlflow.entities.Metric(self._keys[key], float(x), now, step) for key, x in scalars.items()]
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

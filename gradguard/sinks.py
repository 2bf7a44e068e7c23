"""Sinks, which receive the records of `gg.monitor` and `gg.probe`, and a plot of a recorded run."""

import atexit
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import IO, TYPE_CHECKING, Any

from ._report import Table, show
from ._report.display.text import console
from ._report.storage.history import LEAF_STATISTICS, append_record, read_records
from ._training.records import makes_sink
from ._training.trackers import MlflowSink, RecordSeries, WandbSink

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["jsonl", "mlflow", "plot_history", "read_jsonl", "tensorboard", "terminal", "wandb"]

Sink = Callable[[dict[str, Any]], Any]  # the sinks here take any flat dict, not only a `Record`

_BLOCKS = " ▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = " .:-=+*#@"
_MAX_LEGEND = 12


def _leaves(record: Mapping[str, Any]) -> list[str]:
    return [key.removeprefix("grad_norm/") for key in record if key.startswith("grad_norm/")]


def _heading(record: Mapping[str, Any]) -> str:
    parts = [f"Step {record.get('step')}"]
    if "max_grad_norm" in record:
        parts.append(f"largest norm since the last record {show(record['max_grad_norm'], 3)}")
    if record.get("any_nonfinite"):
        parts.append("a gradient was not finite")
    if record.get("skipped"):
        parts.append(f"{record['skipped']} skipped in all")
    return "; ".join(parts)


def _record_table(record: Mapping[str, Any], blocks: str) -> Table:
    """A row for each leaf of a monitor's record. `blocks` are the characters of a histogram's bars, lowest first."""
    rows = []
    for name in _leaves(record):
        counts = getattr(record, "histograms", {}).get(name, {}).get("counts", [])
        bars = "".join(blocks[math.ceil(8 * count / max(counts))] for count in counts)
        rows.append([name, *(record.get(f"{key}/{name}") for key in LEAF_STATISTICS), bars])
    if not rows:  # a probe's record, for one, has no leaves
        return Table("Record", list(record), [list(record.values())])
    return Table(_heading(record), ["leaf", *LEAF_STATISTICS.values(), "gradient histogram"], rows)


@makes_sink
def terminal(file: IO[str] | None = None) -> Sink:
    """A table of the latest record: redrawn in place on a terminal, and printed anew in a log.

    ```python
    params = {"w": jnp.ones(3)}
    optimizer = gg.monitor(optax.sgd(0.1), gg.sinks.terminal())
    optimizer.update({"w": jnp.ones(3)}, optimizer.init(params), params)
    gg.wait()
    ```

    Args:
        file: A text stream to write to. By default standard output.

    Returns:
        A sink for `gg.monitor` or `gg.probe`.
    """
    from rich.live import Live

    output = console(file)
    live = Live(console=output, auto_refresh=False, vertical_overflow="ellipsis")
    blocks = _ASCII_BLOCKS if output.options.ascii_only else _BLOCKS

    def sink(record: Any) -> None:
        table = _record_table(record, blocks)
        if not output.is_terminal:
            return output.print(table)
        if not live.is_started:
            live.start()
            atexit.register(live.stop)
        return live.update(table, refresh=True)

    return sink


@makes_sink
def jsonl(path: str | os.PathLike[str]) -> Sink:
    """Append each record to a JSON Lines file, with its histograms. NaN and inf are written as text.

    ```python
    params = {"w": jnp.ones(3)}
    optimizer = gg.monitor(optax.sgd(0.1), gg.sinks.jsonl("logs/run.jsonl"))
    optimizer.update({"w": jnp.ones(3)}, optimizer.init(params), params)
    gg.wait()
    ```

    Args:
        path: The file. It and its folders are made at the first record, if they are missing.

    Returns:
        A sink for `gg.monitor` or `gg.probe`.
    """
    return lambda record: append_record(path, record)


def read_jsonl(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Read the records that `jsonl` wrote. A line that a killed run left unfinished is passed over.

    ```python
    gg.sinks.jsonl("run.jsonl")({"step": 0, "grad_norm": 2.0, "grad_norm/w": 2.0})
    assert gg.sinks.read_jsonl("run.jsonl")[0]["grad_norm"] == 2
    ```

    Args:
        path: The file.

    Returns:
        A plain dict for each line, with the record's keys, `version` and `histograms`. NaN and inf are floats
        again.

    Raises:
        ValueError: If a line is damaged in another way, is longer than 64 MiB or has a newer version.
    """
    return read_records(path)


@makes_sink
def tensorboard(logdir: str | os.PathLike[str]) -> Sink:
    """Write scalars and histograms as TensorBoard events. Needs the `tensorboard` extra.

    ```python
    params = {"w": jnp.ones(3)}
    optimizer = gg.monitor(optax.sgd(0.1), gg.sinks.tensorboard("logs"))
    optimizer.update({"w": jnp.ones(3)}, optimizer.init(params), params)
    gg.wait()
    ```

    Args:
        logdir: The folder for the event file, which `tensorboard --logdir` reads.

    Returns:
        A sink for `gg.monitor` or `gg.probe`.
    """
    try:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter
    except ImportError as error:
        raise ImportError("This sink needs TensorBoard, which gradguard's `tensorboard` extra installs.") from error
    protos: Any = summary_pb2
    events: Any = event_pb2
    writer, series = EventFileWriter(os.fspath(logdir)), RecordSeries()

    def histogram(found: dict[str, Any]) -> Any:
        least, most, counts, total = found["min"], found["max"], found["counts"], sum(found["counts"])
        limits = [least + (most - least) * (i + 1) / len(counts) for i in range(len(counts))]
        moments = {"sum": total * found["mean"], "sum_squares": total * (found["std"] ** 2 + found["mean"] ** 2)}
        return {"min": least, "max": most, "num": total, "bucket_limit": limits, "bucket": counts, **moments}

    def sink(record: Any) -> None:
        _, step, scalars = series.place(record)
        values = [{"tag": key, "simple_value": x} for key, x in scalars.items()]
        values += [
            {"tag": f"grad/{name}", "histo": histogram(found)}
            for name, found in getattr(record, "histograms", {}).items()
        ]
        writer.add_event(events.Event(wall_time=time.time(), step=step, summary=protos.Summary(value=values)))
        writer.flush()

    return sink


@makes_sink
def mlflow(run_id: str | None = None) -> Sink:
    """Log scalars to an MLflow run, each at its record's step. Needs the `mlflow` extra.

    A record goes to the run that was active when its step was taken, even if that has ended by the time it is written.

    ```python
    def train(params, grads):   # inside `with mlflow.start_run():`
        optimizer = gg.monitor(optax.sgd(0.1), gg.sinks.mlflow())
        optimizer.update(grads, optimizer.init(params), params)
        gg.wait()
    ```

    Args:
        run_id: The run to log to, instead of the active one.

    Returns:
        A sink for `gg.monitor` or `gg.probe`.
    """
    return MlflowSink(run_id)


@makes_sink
def wandb(run: Any = None, *, commit: bool = False) -> Sink:
    """Log scalars and histograms to a Weights & Biases run. Needs the `wandb` extra.

    W&B drops whatever is logged for a step that has passed, so the sink never moves the run's counter. A record joins
    the row that is open, and is plotted against a metric of its own, `gradguard/step`. If that row has a record
    already, it waits for a later one, or for the end of the run.

    ```python
    def train(params, grads):   # inside `with wandb.init():`
        optimizer = gg.monitor(optax.sgd(0.1), gg.sinks.wandb())
        optimizer.update(grads, optimizer.init(params), params)
        gg.wait()
    ```

    Args:
        run: What `wandb.init()` returned. By default `wandb.run` as each step is taken, so the sink may be made first.
        commit: Give each record a row of its own, at once. That moves the counter, so pass no `step=` to W&B then.

    Returns:
        A sink for `gg.monitor` or `gg.probe`.
    """
    return WandbSink(run, commit)


def plot_history(history: str | os.PathLike[str] | Iterable[Mapping[str, Any]]) -> "Figure":
    """Plot a monitored run. Needs the `plot` extra.

    ```python
    records = [{"step": step, "grad_norm/w": 0.9**step} for step in range(10)]
    gg.sinks.plot_history(records).savefig("run.png")
    ```

    Args:
        history: The path of a file that `jsonl` wrote, or the records themselves. Those of probes are left out.

    Returns:
        A matplotlib figure with a line for each leaf in three panels: gradient norm, update ratio and share of
        zeros.

    Raises:
        ValueError: If there is no record of a monitor.
    """
    from ._report.display import pictures

    records = read_jsonl(history) if isinstance(history, str | os.PathLike) else history
    records = [record for record in records if "step" in record]
    if not records:
        raise ValueError("There is no record of a monitor to plot.")
    names, steps = _leaves(records[0]), [record["step"] for record in records]
    figure = pictures.figure(9, 7)
    panels = figure.subplots(len(LEAF_STATISTICS), sharex=True)
    lines = []
    for axes, (key, title) in zip(panels, LEAF_STATISTICS.items()):
        series = [[record.get(f"{key}/{name}", math.nan) for record in records] for name in names]
        logarithmic = key != "grad_zeros" and any(0 < y < math.inf for ys in series for y in ys)
        if logarithmic:
            series = [[pictures.on_log_axis(y) for y in ys] for ys in series]
        lines = [axes.plot(steps, ys, linewidth=1)[0] for ys in series]
        axes.set(ylabel=title, yscale="log" if logarithmic else "linear")
    panels[-1].set_xlabel("step")
    if len(names) <= _MAX_LEGEND:
        figure.legend(lines, [" " + pictures.label(name, 30) for name in names], loc="outside right upper", fontsize=8)
    return figure

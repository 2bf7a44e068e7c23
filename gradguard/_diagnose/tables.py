"""The gradient-flow tables and charts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._program.finiteness import to_host
from .._report import Chart, Table, number
from .._runtime import stats
from .flow import Flow, function_of
from .replay import Subject


def leaf_table(subject: Subject, gradients: Sequence[np.ndarray]) -> Table:
    rows = []
    for name, i, gradient in zip(subject.leaves, subject.moving, gradients):
        x = jnp.asarray(subject.traced.values[i])
        *_, zeros, nonfinite = stats.row(stats.sums(gradient))
        rows.append([name, str(x.shape), str(x.dtype), *stats.row(stats.sums(x)), _norm(gradient), zeros, nonfinite])
    return Table(
        "Parameters", ["leaf", "shape", "dtype", *stats.COLUMNS, "grad norm", "grad zeros", "grad non-finite"], rows
    )


def _norm(x: Any) -> Any:
    return number(to_host(stats.norm(x)))


def line_table(flow: Flow) -> Table:
    rows, seen = [], Counter()
    for node in flow.line_results():
        slot = next(slot for slot in node.outs if slot in flow.detail)
        site, found, aval = node.site, flow.detail[slot], flow.graph.avals[slot]
        if not found.size:
            continue
        function, frame = function_of(site), site.frames[0]
        seen[frame, function] += 1
        module = "/".join(name for name in site.transforms if not name.endswith("(")) or frame.function
        dead = float(found.dead / found.units) if found.units else None
        saturated = float(found.saturated / found.size) if function in ("tanh", "logistic") else None
        gradient = flow.gradient(slot)
        where = [frame.place, seen[frame, function], module, site.operation, str(aval.shape), str(aval.dtype)]
        rows.append([*where, *stats.row(found), dead, saturated, None if gradient is None else number(gradient)])
    columns = [
        "line",
        "call",
        "module",
        "operation",
        "shape",
        "dtype",
        *stats.COLUMNS,
        "dead",
        "saturated",
        "grad norm",
    ]
    return Table("Values, line by line", columns, rows)


def leaf_chart(subject: Subject, gradients: Sequence[np.ndarray], order: Sequence[int]) -> Chart:
    names = subject.leaves
    x, y = [names[i] for i in order], [_norm(gradients[i]) for i in order]
    return Chart("Gradient norm by parameter, in order of use", "parameter", "gradient norm", x, y)

"""The tables and the chart of `gg.gradient_flow`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._calls.subject import Subject
from ..._device import stats
from ..._jaxpr.finiteness import to_host
from ..._report import Chart, Table, number
from ..precision.tables import RoundingErrors
from . import activations
from .measure import GradientFlow


def _norm(x: Any) -> float | int | str:
    return number(to_host(stats.norm(x)))


def _figure(value: float | None) -> float | int | str | None:
    return None if value is None else number(value)


def leaf_table(subject: Subject, gradients: Sequence[np.ndarray], errors: RoundingErrors | None) -> Table:
    """A row for each differentiated leaf, with statistics of it and of its gradient."""
    rows, of_leaves = [], errors.leaves if errors else [None] * len(gradients)
    for name, i, gradient, error in zip(subject.leaves, subject.wrt, gradients, of_leaves):
        leaf = jnp.asarray(subject.traced.values[i])
        *_, zeros, nonfinite = stats.row(stats.sums(gradient))
        of_leaf = [name, str(leaf.shape), str(leaf.dtype), *stats.row(stats.sums(leaf))]
        rows.append([*of_leaf, _norm(gradient), zeros, nonfinite, _figure(error)])
    columns = ["leaf", "shape", "dtype", *stats.COLUMNS, "grad norm", "grad zeros", "grad non-finite", "grad error"]
    return Table("Parameters", columns, rows)


def line_table(flow: GradientFlow, errors: RoundingErrors | None) -> Table:
    """A row for the result of each of the user's lines, each time that the line is traced."""
    rows, calls = [], Counter()
    for node in flow.line_results():
        site, slot = node.site, flow.floats_of(node)[0]
        found, aval, frame = flow.statistics[slot], flow.graph.avals[slot], site.frames[0]
        if not found.size:
            continue
        function, operation = activations.function_name(site), site.operation
        if activations.is_activation(flow.graph, node) and activations.is_inside_a_call(flow.graph, node):
            operation = f"{function} inside {operation}" if site.written_as else function
        calls[frame, function] += 1
        scopes = [name for name in site.transforms if not name.endswith("(")]
        module = "/".join(scopes) or frame.function

        dead = float(found.dead / found.units) if found.units else None
        can_saturate = activations.statistics_kind(site) in ("tanh", "logistic")
        saturated = float(found.saturated / found.size) if can_saturate else None
        gradient = flow.gradient(slot)
        where = [frame.place, calls[frame, function], module, operation, str(aval.shape), str(aval.dtype)]
        error = errors.lines.get((frame.file, frame.line)) if errors else None
        rows.append([*where, *stats.row(found), dead, saturated, _figure(gradient), _figure(error)])
    place_columns = ["line", "call", "module", "operation", "shape", "dtype"]
    columns = [*place_columns, *stats.COLUMNS, "dead", "saturated", "grad norm", "grad error"]
    return Table("Values, line by line", columns, rows)


def leaf_chart(subject: Subject, gradients: Sequence[np.ndarray], flow: GradientFlow) -> Chart:
    first_use: dict[int, int] = {}
    for position, node in enumerate(flow.graph.nodes):
        for slot in node.ins:
            first_use.setdefault(slot, position)
    never = len(flow.graph.nodes)
    order = sorted(range(len(gradients)), key=lambda i: first_use.get(flow.leaves[i], never))
    names = subject.leaves
    x, y = [names[i] for i in order], [_norm(gradients[i]) for i in order]
    return Chart("Gradient norm by parameter, in order of use", "parameter", "gradient norm", x, y)

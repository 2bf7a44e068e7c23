"""The pictures, drawn with matplotlib. No figure goes through pyplot, so none needs a display."""

import io
import math
from typing import Any

from ..chart import Chart
from .text import printable

try:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import FancyArrowPatch, Rectangle
    from matplotlib.ticker import MaxNLocator, NullFormatter
except ImportError as error:
    raise ImportError("Pictures need matplotlib, which gradguard's `plot` extra installs.") from error

BLUE, RED, AMBER, GREY = "#0969da", "#cf222e", "#bf8700", "#8c959f"
MAX_LABELS, MAX_MARKS = 40, 6
OUTLIER_FACTOR = 30  # a magnitude that is this many times the upper quartile would flatten a linear plot
MAX_SIZE = 1e200  # matplotlib overflows on a logarithmic axis whose margin and ticks reach the end of the floats
# The colours of a box in the graph: its fill, its edge and its text.
_ROLES = {"culprit": (RED, RED, "white"), "path": ("#fff8c5", AMBER, "black"), "healthy": ("#f6f8fa", GREY, "#59636e")}


def label(text: Any, limit: int = 60) -> str:
    """Shorten a user's text, and escape `$`, with which matplotlib would start a formula."""
    text = printable(text)
    return (text if len(text) <= limit else text[: limit - 1] + "…").replace("$", r"\$")


def _leaf_label(name: str, limit: int = 44) -> str:
    """Shorten a leaf's name from the left, since the names in one model differ at their ends."""
    name = printable(name)
    return label(name if len(name) <= limit else "…" + name[1 - limit :])


def figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def svg(drawn: Figure) -> str:
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        drawn.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return buffer.getvalue()[buffer.getvalue().index("<svg") :]


def on_log_axis(size: float) -> float:
    """Clip a value to what a logarithmic axis can show. One that isn't positive and finite becomes NaN, a gap."""
    return min(max(size, 1 / MAX_SIZE), MAX_SIZE) if 0 < size < math.inf else math.nan


def _whole_decades(sizes: list[float]) -> tuple[float, float]:
    """Axis limits at powers of ten, so that two ticks have labels. Those of the minor ticks would overlap."""
    exponents = [math.log10(size) for size in sizes if not math.isnan(size)]
    margin = 0.05 + 0.02 * (max(exponents) - min(exponents))
    return 10.0 ** math.floor(min(exponents) - margin), 10.0 ** math.ceil(max(exponents) + margin)


def can_draw(data: Chart) -> bool:
    """Whether any of a chart's values has a place on its axis."""
    return _is_signed(data) or any(not math.isnan(on_log_axis(float(y))) for y in data.y)


def _has_names(data: Chart) -> bool:
    return bool(data.x) and isinstance(data.x[0], str)


def _is_signed(data: Chart) -> bool:
    """Whether a chart is a line that goes below 0, as a log-likelihood does, and so needs another axis."""
    return bool(data.x) and not _has_names(data) and any(-math.inf < float(y) < 0 for y in data.y)


def _signed_line(axes: Any, data: Chart) -> None:
    """Plot a line that goes below 0. The axis is linear, or "symlog" if there are outliers."""
    values = [max(min(float(y), MAX_SIZE), -MAX_SIZE) if math.isfinite(float(y)) else math.nan for y in data.y]
    sizes = sorted(abs(y) for y in values if not math.isnan(y))
    usual = max(sizes[3 * len(sizes) // 4], 1 / MAX_SIZE)
    axes.plot(data.x, values, color=BLUE, marker="." if len(values) < 100 else None)
    axes.axhline(0, color=GREY, linewidth=0.5)
    if sizes[-1] > OUTLIER_FACTOR * usual:
        axes.set_yscale("symlog", linthresh=max(10.0 ** math.ceil(math.log10(usual)), sizes[-1] / 1e100))
    _cross_out(axes, [at for at, y in zip(data.x, values) if math.isnan(y)], "not finite")


def _cross_out(axes: Any, places: list[Any], text: str) -> None:
    """Put a red cross on the x axis wherever a value can't be drawn."""
    if places:
        axes.plot(places, [0.03] * len(places), "x", color=RED, transform=axes.get_xaxis_transform(), label=text)


def _finish_line(axes: Any, data: Chart) -> None:
    """Add the marks, the legend and the labels. The first mark matters most, and is red."""
    for i, (position, text) in enumerate(data.marks[:MAX_MARKS]):
        style = {"color": GREY, "linestyle": ":"} if i else {"color": RED, "linestyle": "--"}
        axes.axvline(position, linewidth=1.2, label=" " + label(text, 40), **style)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="best", fontsize=9)
    axes.set(xlabel=label(data.x_label), ylabel=label(data.y_label))
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))


def _bars(axes: Any, data: Chart) -> None:
    sizes = [on_log_axis(float(y)) for y in data.y]
    axes.barh(range(len(sizes)), sizes, color=BLUE)
    axes.set_yticks(range(len(sizes)), [_leaf_label(name) for name in data.x], fontsize=8)
    axes.set(xscale="log", xlabel=label(data.y_label), ylim=(len(sizes) - 0.5, -0.5))
    axes.set_xlim(*_whole_decades(sizes))
    axes.xaxis.set_minor_formatter(NullFormatter())
    for i, size in enumerate(sizes):
        if math.isnan(size):  # it has no bar, so its value is written out
            value = f"{float(data.y[i]):g}".replace("nan", "NaN")
            axes.text(0.01, i, value, color=RED, va="center", transform=axes.get_yaxis_transform())


def _logarithmic_line(axes: Any, data: Chart) -> None:
    sizes = [on_log_axis(float(y)) for y in data.y]
    x = list(range(len(sizes))) if _has_names(data) else data.x
    axes.plot(x, sizes, color=BLUE, marker="." if len(x) < 100 else None)
    _cross_out(axes, [at for at, y in zip(x, sizes) if math.isnan(y)], "zero or not finite")
    axes.set_yscale("log")
    axes.set_ylim(*_whole_decades(sizes))
    axes.yaxis.set_minor_formatter(NullFormatter())


def chart(data: Chart) -> Figure:
    """Draw a chart that `can_draw` accepts."""
    has_bars = _has_names(data) and len(data.y) <= MAX_LABELS
    drawn = figure(8, 1.2 + 0.22 * len(data.y) if has_bars else 3.2)
    axes = drawn.subplots()
    if has_bars:
        _bars(axes, data)
    else:
        draw_line = _signed_line if _is_signed(data) else _logarithmic_line
        draw_line(axes, data)
        _finish_line(axes, data)
    axes.set_title(label(data.title, 90), loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    return drawn


def graph(data: dict[str, Any]) -> Figure:
    """Draw a box for each source line, top to bottom as they run. An arrow that skips boxes curves around them."""
    nodes = data["nodes"]
    drawn = figure(8, 0.5 + 0.5 * len(nodes))
    axes = drawn.subplots()
    axes.set(xlim=(-0.2, 1.2), ylim=(len(nodes) - 0.5, -0.5))
    axes.set_axis_off()
    axes.set_title("The computation: the culprit in red, its path to the output in yellow", loc="left", fontsize=11)
    for i, node in enumerate(nodes):
        fill, edge, ink = _ROLES[node["role"]]
        axes.add_patch(Rectangle((0, i - 0.32), 1, 0.64, facecolor=fill, edgecolor=edge))
        axes.text(0.015, i, label(node["label"], 78), va="center", color=ink, family="monospace", fontsize=8)
    for start, end in data["edges"]:
        marked = "healthy" not in (nodes[start]["role"], nodes[end]["role"])
        if end == start + 1:
            ends, bend = ((0.5, start + 0.32), (0.5, end - 0.32)), 0.0
        else:
            side = int(end > start)
            ends, bend = ((side, start), (side, end)), -min(0.5, 3.5 / abs(end - start))
        style: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 9, "shrinkA": 0, "shrinkB": 0}
        axes.add_patch(
            FancyArrowPatch(*ends, connectionstyle=f"arc3,rad={bend}", color=AMBER if marked else GREY, **style)
        )
    return drawn

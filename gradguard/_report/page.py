"""Reports as HTML with no script and no outside resource."""

import importlib.util
from html import escape
from typing import Any

from .layout import Document, Grid, Section
from .text import printable

_STYLE = """<style>
.gradguard{font:15px/1.5 system-ui,sans-serif;color:#1f2328;background:#fff;max-width:64rem;margin:auto;padding:1rem}
.gradguard section{border-left:4px solid #cf222e;padding:0 1rem;margin:1.5rem 0}
.gradguard section.warning{border-color:#bf8700}
.gradguard h2{font-size:1.1rem;overflow-wrap:anywhere}
.gradguard pre{background:#f6f8fa;color:inherit;padding:.7rem;overflow-x:auto;margin:.3rem 0}
.gradguard mark{background:#ffebe9;color:#a40e26;text-decoration:underline}
.gradguard dl{display:grid;grid-template-columns:4rem 1fr;gap:.3rem}
.gradguard dt{font-weight:600;float:none;width:auto}.gradguard dd{margin:0;float:none;width:auto;overflow-wrap:anywhere}
.gradguard small{color:#59636e;display:block}
.gradguard details{overflow-x:auto;margin:1rem 0}.gradguard summary{font-weight:600;cursor:pointer}
.gradguard table{border-collapse:collapse;font-size:13px}
.gradguard td,.gradguard th{padding:.15rem .5rem;border-bottom:1px solid #d1d9e0;text-align:left}
.gradguard td.number{text-align:right;font-variant-numeric:tabular-nums;white-space:nowrap}
.gradguard figure{margin:1rem 0}.gradguard svg{max-width:100%;height:auto}
</style>"""


# A graph with more boxes and arrows than this is unreadable, and takes matplotlib many seconds.
MAX_GRAPH_PARTS = 2000


def _safe(value: Any) -> str:
    return escape(printable(value))


def table(data: Grid, opened: bool = True) -> str:
    def cell(value: Any) -> str:
        return f"<td{' class=number' * isinstance(value, int | float)}>{_safe(data.cell(value))}</td>"

    head = "".join(f"<th>{_safe(name)}</th>" for name in data.columns)
    rows = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in data.rows)
    summary = f"<summary>{_safe(data.title)}</summary>"
    return f"<details{' open' * opened}>{summary}<table><tr>{head}</tr>{rows}</table></details>"


def _section(section: Section) -> str:
    parts = [f"<h2>{_safe(section.title)}</h2>", f"<b>{_safe(section.where)}</b>"]
    if section.excerpt:
        before, inside, after = map(_safe, section.excerpt)
        parts.append(f"<pre>{before}<mark>{inside}</mark>{after}</pre>")
    parts += [f"<small>called from {_safe(caller)}</small>" for caller in section.callers]
    notes = "".join(f"<dt>{label}</dt><dd>{_safe(words)}</dd>" for label, words in section.notes)
    parts.append(f"<dl>{notes}</dl>")
    if section.path:
        parts.append(table(section.path, opened=False))
    opening = "<section>" if section.is_error else "<section class=warning>"
    return f"{opening}{''.join(parts)}</section>"


def _pictures(report: Document) -> list[str]:
    if not report.graph and not report.charts:
        return []
    if importlib.util.find_spec("matplotlib") is None:
        return ["<p>The pictures need matplotlib, which gradguard's <code>plot</code> extra installs.</p>"]
    from . import pictures

    parts, figures = [], []
    if report.graph and len(report.graph["nodes"]) + len(report.graph["edges"]) > MAX_GRAPH_PARTS:
        parts.append("<p>The graph of the computation is too large to draw.</p>")
    elif report.graph:
        figures.append(pictures.graph(report.graph))
    figures += [pictures.chart(chart) for chart in report.charts]
    return parts + [f"<figure>{pictures.svg(figure)}</figure>" for figure in figures]


def fragment(report: Document) -> str:
    parts = [table(report.checks)] if report.checks else []
    parts += [_section(section) for section in report.sections] or ["<p>No fault found.</p>"]
    if report.failed_steps != 1:
        parts.append(f"<p>{_safe(report.failed_steps)} steps failed this way.</p>")
    parts += _pictures(report)
    parts += [table(item, opened=len(item.rows) <= 40) for item in report.tables]
    return f"{_STYLE}<div class=gradguard>{''.join(parts)}</div>"


def page(report: Document) -> str:
    return (
        "<!doctype html><html lang=en><head><meta charset=utf-8>"
        "<meta name=viewport content='width=device-width,initial-scale=1'>"
        f"<title>gradguard report</title></head><body>{fragment(report)}</body></html>"
    )

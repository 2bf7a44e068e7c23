"""Reports as HTML with no script and no outside resource."""

import importlib.util
import re
from collections.abc import Iterable
from html import escape
from typing import Any

from ..chart import Chart
from .layout import Document, Excerpt, Grid, ListedLine, Listing, Note, Section, cell_text
from .text import printable

_STYLE = """<style>
.gradguard{font:15px/1.5 system-ui,sans-serif;color:#1f2328;background:#fff;max-width:72rem;margin:auto;padding:1rem}
.gradguard section{border-left:4px solid #cf222e;padding:0 1rem;margin:1.5rem 0}
.gradguard section.warning{border-color:#bf8700}
.gradguard h2{font-size:1.1rem;overflow-wrap:anywhere}
.gradguard pre{background:#f6f8fa;color:inherit;padding:.7rem;overflow-x:auto;margin:.3rem 0}
.gradguard mark{background:#ffebe9;color:#a40e26;text-decoration:underline}
.gradguard code{background:#eff1f3;color:inherit;padding:.1em .3em;border-radius:4px}
.gradguard .diff>*{display:inline-block;min-width:100%;text-decoration:none;font-style:normal}
.gradguard del{background:#ffebe9;color:#a40e26}.gradguard ins{background:#dafbe1;color:#116329}
.gradguard .diff i{color:#59636e}
.gradguard dl{display:grid;grid-template-columns:minmax(4rem,max-content) minmax(0,1fr);gap:.3rem .6rem}
.gradguard dt{font-weight:600;float:none;width:auto}.gradguard dd{margin:0;float:none;width:auto;overflow-wrap:anywhere}
.gradguard ol{margin:0;padding-left:1.4rem}
@media(max-width:36rem){.gradguard dl{grid-template-columns:minmax(0,1fr)}.gradguard dt{margin-top:.4rem}}
.gradguard .sources{display:grid;grid-template-columns:repeat(auto-fit,minmax(min(24rem,100%),1fr));gap:1rem}
.gradguard .sources figure{margin:0;min-width:0}.gradguard figcaption{overflow-wrap:anywhere}
.gradguard figcaption span{font-size:13px;padding:.1em .5em;border-radius:4px;white-space:nowrap}
.gradguard .sources pre{font-size:12px;padding:.5rem 0;display:grid;grid-template-columns:minmax(max-content,1fr)}
.gradguard .sources pre>span{display:flex;padding-right:.7rem}.gradguard .sources pre>:not([class]){background:inherit}
.gradguard .sources i{position:sticky;left:0;min-width:4ch;padding-right:.7rem;text-align:right;user-select:none}
.gradguard .sources i{background:inherit;font-style:normal;color:#59636e}
.gradguard .guilty{background:#ffd8d3;color:#82071e}.gradguard .suspect{background:#fff8c5;color:#633c01}
.gradguard .counterpart{background:#cfe8ff;color:#033d8b}
.gradguard small{color:#59636e;display:block}
.gradguard details{overflow-x:auto;margin:1rem 0}.gradguard summary{font-weight:600;cursor:pointer}
.gradguard table{border-collapse:collapse;font-size:13px}
.gradguard td,.gradguard th{padding:.15rem .5rem;border-bottom:1px solid #d1d9e0;text-align:left}
.gradguard td{white-space:nowrap}.gradguard td.sentences{white-space:normal}.gradguard th{vertical-align:bottom}
.gradguard .number{text-align:right;font-variant-numeric:tabular-nums}
.gradguard figure{margin:1rem 0}.gradguard svg{max-width:100%;height:auto}
</style>"""

_DIFF_TAGS = {"-": "del", "+": "ins", "@": "i"}
_ROLE_LEGENDS = {"guilty": "the cause", "suspect": "suspects", "counterpart": "does the same job"}

# A graph with more boxes and arrows than this is unreadable, and takes matplotlib many seconds.
MAX_GRAPH_PARTS = 2000


def _safe(value: Any) -> str:
    return escape(printable(value))


def _sentences(words: Any) -> str:
    """Escape some prose, and then turn its backticks into `<code>`. In that order, the code can't hold markup."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", _safe(words))


def table(data: Grid, opened: bool = True) -> str:
    classes = [" class=number" if data.is_numeric(i) else "" for i in range(len(data.columns))]

    def cell(column: int, value: Any) -> str:
        words = cell_text(value)
        if column in data.prose_columns:
            return f"<td class=sentences>{_sentences(words)}</td>"
        return f"<td{classes[column]}>{_safe(words)}</td>"

    head = "".join(f"<th{classes[i]}>{_safe(name)}</th>" for i, name in enumerate(data.columns))
    rows = "".join(f"<tr>{''.join(cell(i, value) for i, value in enumerate(row))}</tr>" for row in data.rows)
    summary = f"<summary>{_safe(data.title)}</summary>"
    return f"<details{' open' * opened}>{summary}<table><tr>{head}</tr>{rows}</table></details>"


def _excerpt(excerpt: Excerpt) -> str:
    before, inside, after = map(_safe, (excerpt.before, excerpt.inside, excerpt.after))
    opening = "<mark>" if excerpt.role == "guilty" else f"<mark class={excerpt.role}>"
    return f"<pre>{before}{opening}{inside}</mark>{after}</pre>"


def _diff(lines: Iterable[str]) -> str:
    tags = [(_DIFF_TAGS.get(line[:1], "span"), _safe(line)) for line in lines]
    return "<pre class=diff>" + "\n".join(f"<{tag}>{line}</{tag}>" for tag, line in tags) + "</pre>"


def _note(note: Note) -> str:
    parts = []
    if note.where:
        parts.append(f"<div><b>{_safe(note.where)}</b></div>")
    if note.excerpt:
        parts.append(_excerpt(note.excerpt))
    parts.append(_sentences(note.words))
    if note.diff:
        parts.append(_diff(note.diff))
    if note.suspects:
        items = (f"<b>{_safe(where)}</b>{_excerpt(excerpt) if excerpt else ''}" for where, excerpt in note.suspects)
        parts.append(f"<ol>{''.join(f'<li>{item}</li>' for item in items)}</ol>")
    return f"<dt>{note.label}</dt><dd>{''.join(parts)}</dd>"


def _listed_line(line: ListedLine) -> str:
    opening = f"<span class={line.role}>" if line.role else "<span>"
    return f"{opening}<i>{line.number}</i>{_safe(line.text)}</span>"


def _listing(listing: Listing) -> str:
    roles = {line.role for line in listing.lines}
    legend = "".join(f" <span class={role}>{words}</span>" for role, words in _ROLE_LEGENDS.items() if role in roles)
    caption = f"<figcaption><b>{listing.side}</b> {_safe(listing.file)}{legend}</figcaption>"
    return f"<figure>{caption}<pre>{''.join(map(_listed_line, listing.lines))}</pre></figure>"


def _section(section: Section) -> str:
    parts = [f"<h2>{_sentences(section.title)}</h2>", f"<b>{_safe(section.where)}</b>"]
    if section.excerpt:
        parts.append(_excerpt(section.excerpt))
    parts += [f"<small>called from {_safe(caller)}</small>" for caller in section.callers]
    parts.append(f"<dl>{''.join(map(_note, section.notes))}</dl>")
    if section.listings:
        parts.append(f"<div class=sources>{''.join(map(_listing, section.listings))}</div>")
    if section.path:
        parts.append(table(section.path, opened=False))
    opening = "<section>" if section.is_error else "<section class=warning>"
    return f"{opening}{''.join(parts)}</section>"


def _nothing_to_draw(chart: Chart) -> str:
    """The sentence that replaces a chart whose axes would be empty."""
    kinds = sorted({f"{float(y):g}".replace("nan", "NaN") for y in chart.y})
    reason = f"every {chart.y_label} is {' or '.join(kinds)}" if kinds else "it has no values"
    return f"<p><b>{_safe(chart.title)}</b>: nothing to draw, since {_safe(reason)}.</p>"


def _pictures(report: Document) -> list[str]:
    if not report.graph and not report.charts:
        return []
    if importlib.util.find_spec("matplotlib") is None:
        return ["<p>The pictures need matplotlib, which gradguard's <code>plot</code> extra installs.</p>"]
    from . import pictures

    parts = []
    if report.graph and len(report.graph["nodes"]) + len(report.graph["edges"]) > MAX_GRAPH_PARTS:
        parts.append("<p>The graph of the computation is too large to draw.</p>")
    elif report.graph:
        parts.append(f"<figure>{pictures.svg(pictures.graph(report.graph))}</figure>")
    for chart in report.charts:
        if pictures.can_draw(chart):
            parts.append(f"<figure>{pictures.svg(pictures.chart(chart))}</figure>")
        else:
            parts.append(_nothing_to_draw(chart))
    return parts


def fragment(report: Document) -> str:
    """HTML to put inside another page, such as a notebook."""
    parts = [table(report.checks)] if report.checks else []
    parts += [_section(section) for section in report.sections] or ["<p>No fault found.</p>"]
    if report.failed_steps != 1:
        parts.append(f"<p>{_safe(report.failed_steps)} steps failed this way.</p>")
    parts += _pictures(report)
    parts += [table(item, opened=len(item.rows) <= 40) for item in report.tables]
    return f"{_STYLE}<div class=gradguard>{''.join(parts)}</div>"


def page(report: Document) -> str:
    """A whole HTML document."""
    return (
        "<!doctype html><html lang=en><head><meta charset=utf-8>"
        "<meta name=viewport content='width=device-width,initial-scale=1'>"
        f"<title>gradguard report</title></head><body>{fragment(report)}</body></html>"
    )

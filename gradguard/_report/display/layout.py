"""Decides what a report shows, and in which order, for both the terminal and the web page.

A report lays itself out as a `Document`. Then `text.py` and `page.py` add only escaping, colours and spacing:

    Report  ->  Document  ->  terminal text, or HTML
"""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from ..chart import Chart
from ..enums import Severity
from ..finding import Finding, Frame
from ..scalars import show

MAX_LIBRARY_CALLS = 6  # function names in a "Reached by" sentence; more don't fit on one line


class Grid(NamedTuple):
    """A table. Renderers apply `cell_text` to its values themselves, since a terminal shows few of a long table's rows.

    Attributes:
        prose_columns: The positions of the columns that hold sentences, in which backticks mark code.
    """

    title: str
    columns: list[str]
    rows: list[list[Any]]
    prose_columns: Collection[int] = ()

    def is_numeric(self, column: int) -> bool:
        """Whether a column is aligned to the right, with its heading. NaN and the infinities are stored as text."""
        return any(isinstance(row[column], int | float) or row[column] in ("nan", "inf", "-inf") for row in self.rows)


def cell_text(value: Any) -> str:
    return "" if value is None else show(value, 3)


class Excerpt(NamedTuple):
    """A line of source, split around the expression to underline."""

    before: str
    inside: str
    after: str


class Note(NamedTuple):
    """A labelled paragraph, such as the cause.

    Attributes:
        words: Sentences, in which backticks mark code. It may be empty.
        where: A place that the paragraph is about, to show before its words, with that line's `excerpt`.
        diff: Lines to show after its words, as they are. Each starts with "-", "+", " " or, for a heading, "@".
    """

    label: str
    words: str
    where: str = ""
    excerpt: Excerpt | None = None
    diff: Collection[str] = ()


class Section(NamedTuple):
    """One finding.

    Attributes:
        where: The line, pass, iteration and so on, such as "model.py:12 in loss, backward pass". It may be empty.
        callers: The calls that led there, innermost first, such as "train.py:40 in step".
        path: The lines from the guilty one to the output, if they are to be shown.
    """

    title: str
    is_error: bool
    where: str
    excerpt: Excerpt | None
    callers: list[str]
    notes: list[Note]
    path: Grid | None


class Document(NamedTuple):
    """A whole report."""

    checks: Grid | None
    sections: list[Section]
    failed_steps: int
    tables: list[Grid]
    charts: list[Chart]
    graph: dict[str, Any] | None


def section_for(finding: Finding, with_path: bool) -> Section:
    calls = [f"{frame.place} in {frame.function}" for frame in finding.frames]
    path = finding.details.get("path")
    return Section(
        title=finding.title or finding.kind,
        is_error=finding.severity == Severity.ERROR,
        where=", ".join(calls[:1] + _position(finding)),
        excerpt=_excerpt(finding.frames[0]) if finding.frames else None,
        callers=calls[1:],
        notes=_notes(finding),
        path=_path_grid(path) if with_path and path else None,
    )


def _notes(finding: Finding) -> list[Note]:
    root, upstream = finding.details.get("root") or {}, finding.details.get("upstream") or {}
    notes = [
        _library_note(finding.details),
        Note("Input", finding.input or ""),
        Note("Layer", finding.details.get("layer") or ""),
        Note("Cause", finding.cause),
        _root_note(root),
        _library_note(root),
        Note("Origin", (finding.details.get("origin") or {}).get("text") or ""),
        Note("Fix", finding.fix, diff=_diff(finding.details)),
        Note("Send", upstream.get("text") or "", diff=_diff(upstream)),
    ]
    return [note for note in notes if note.words or note.where or note.diff]


def _diff(details: dict[str, Any]) -> list[str]:
    return [line.replace("\t", " ") for line in details.get("diff") or ()]


def _library_note(details: dict[str, Any]) -> Note:
    """The line inside an installed package, and the functions through which the user's call came to it."""
    frames = [Frame.from_dict(frame) for frame in details.get("library_frames") or ()]
    if not frames:
        return Note("Inside", "")
    innermost = frames[0]
    *packages, path = re.split(r"(?:site|dist)-packages[/\\]", innermost.file)
    place = f"{path}:{innermost.line}" if packages else innermost.place
    named = [frame.function for frame in reversed(frames) if frame.function.isidentifier()]
    calls = [name for name in dict.fromkeys(named) if not name.startswith("wrapp")]  # a decorator's `wrapper`
    if len(calls) > MAX_LIBRARY_CALLS:
        calls = [*calls[: MAX_LIBRARY_CALLS // 2], "...", *calls[-MAX_LIBRARY_CALLS // 2 :]]
    way = f"Reached by {' > '.join(calls)}." if len(calls) > 1 else ""
    return Note("Inside", way, f"{place} in {innermost.function}", _excerpt(innermost))


def _root_note(root: dict[str, Any]) -> Note:
    words = root.get("text") or ""
    if not root.get("frames"):
        return Note("Root", words)
    frame = Frame.from_dict(root["frames"][0])
    return Note("Root", words, f"{frame.place} in {frame.function}", _excerpt(frame))


def _position(finding: Finding) -> list[str]:
    """The pass, loop iteration, vmap index and shard of a finding, as far as it has them."""
    parts = []
    if finding.phase:
        parts.append(f"{finding.phase} pass")
    if finding.iterations:
        parts.append(f"iteration {_nested(finding.iterations)}")
    if finding.batch_index:
        parts.append(f"vmap lane {_nested(finding.batch_index)}")
    if shard := finding.details.get("shard"):
        parts.append("shard " + ", ".join(f"{axis}={index}" for axis, index in shard.items()))
    return parts


def _nested(indices: list[int]) -> str:
    return " > ".join(map(str, indices))


def _excerpt(frame: Frame) -> Excerpt | None:
    if not frame.source:
        return None
    source = frame.source.replace("\t", " ")
    start, end = frame.span or (len(source) - len(source.lstrip()), len(source))
    return Excerpt(source[:start].lstrip(), source[start:end], source[end:].rstrip())


def _path_grid(path: list[dict[str, Any]]) -> Grid:
    rows = []
    for line in path:
        place = Frame.from_dict(line).place
        rows.append([place, line["phase"], _nested(line["iterations"]), line["value"], line["source"].strip()])
    return Grid("From the culprit to the output", ["line", "pass", "iteration", "value", "source"], rows)

"""Decides what a report shows, and in which order, for both the terminal and the web page.

A report lays itself out as a `Document`. Then `text.py` and `page.py` add only escaping, colours and spacing:

    Report  ->  Document  ->  terminal text, or HTML
"""

import re
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from ..chart import Chart
from ..enums import Severity
from ..finding import Finding, Frame
from ..scalars import show

MAX_LIBRARY_CALLS = 6  # function names in a "Reached by" sentence; more don't fit on one line

# Why a line is highlighted: it is the cause, it may be the cause, or it does the same job in a comparison's reference.
LineRole = Literal["guilty", "suspect", "counterpart"]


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
    role: LineRole = "guilty"


class ListedSuspect(NamedTuple):
    """A line that may be the cause, such as "model.py:12 in loss", with its source if that is known."""

    where: str
    excerpt: Excerpt | None


class Note(NamedTuple):
    """A labelled paragraph, such as the cause.

    Attributes:
        words: Sentences, in which backticks mark code. It may be empty.
        where: A place that the paragraph is about, to show before its words, with that line's `excerpt`.
        diff: Lines to show after its words, as they are. Each starts with "-", "+", " " or, for a heading, "@".
        suspects: Lines to list after its words, numbered from 1.
    """

    label: str
    words: str
    where: str = ""
    excerpt: Excerpt | None = None
    diff: Collection[str] = ()
    suspects: Sequence[ListedSuspect] = ()


class ListedLine(NamedTuple):
    """A line of a `Listing`. It has a role if it is to be highlighted."""

    number: int
    text: str
    role: LineRole | None


class Listing(NamedTuple):
    """A stretch of one of two compared programs. `side` is "Reference" or "Candidate"."""

    side: str
    file: str
    lines: list[ListedLine]


class Section(NamedTuple):
    """One finding.

    Attributes:
        where: The line, pass, iteration and so on, such as "model.py:12 in loss, backward pass". It may be empty.
        callers: The calls that led there, innermost first, such as "train.py:40 in step".
        path: The lines from the guilty one to the output, if they are to be shown.
        listings: For a comparison, the sources to show side by side. Only the web page has room for them.
    """

    title: str
    is_error: bool
    where: str
    excerpt: Excerpt | None
    callers: list[str]
    notes: list[Note]
    path: Grid | None
    listings: list[Listing]


class Document(NamedTuple):
    """A whole report."""

    checks: Grid | None
    sections: list[Section]
    failed_steps: int
    tables: list[Grid]
    charts: list[Chart]
    graph: dict[str, Any] | None


def section_for(finding: Finding, with_path: bool) -> Section:
    calls = [_where(frame) for frame in finding.frames]
    where = ", ".join(calls[:1] + _position(finding))
    role: LineRole = "suspect" if finding.details.get("suspects") else "guilty"
    if calls and role == "suspect":
        where += " (a suspect, not confirmed)"
    path = finding.details.get("path")
    return Section(
        title=finding.title or finding.kind,
        is_error=finding.severity == Severity.ERROR,
        where=where,
        excerpt=_excerpt(finding.frames[0], role) if finding.frames else None,
        callers=calls[1:],
        notes=_notes(finding),
        path=_path_grid(path) if with_path and path else None,
        listings=_listings(finding),
    )


def _where(frame: Frame) -> str:
    return f"{frame.place} in {frame.function}"


def _frames(details: dict[str, Any], key: str) -> list[Frame]:
    return [Frame.from_dict(frame) for frame in details.get(key) or ()]


def _notes(finding: Finding) -> list[Note]:
    root, upstream = finding.details.get("root") or {}, finding.details.get("upstream") or {}
    notes = [
        _library_note(finding.details),
        Note("Input", finding.input or ""),
        Note("Layer", finding.details.get("layer") or ""),
        _reference_note(finding.details),
        Note("Cause", finding.cause),
        _suspects_note(finding.details),
        _root_note(root),
        _library_note(root),
        Note("Origin", (finding.details.get("origin") or {}).get("text") or ""),
        Note("Fix", finding.fix, diff=_diff(finding.details)),
        Note("Send", upstream.get("text") or "", diff=_diff(upstream)),
    ]
    return [note for note in notes if note.words or note.where or note.diff or note.suspects]


def _reference_note(details: dict[str, Any]) -> Note:
    """The line that does the same job in the reference of a comparison."""
    frames = _frames(details, "reference_frames")
    module = f"In the module {details['reference_module']}" if details.get("reference_module") else ""
    if not frames:
        return Note("Reference", module)
    return Note("Reference", module, _where(frames[0]), _excerpt(frames[0], "counterpart"))


def _suspects_note(details: dict[str, Any]) -> Note:
    suspects = [ListedSuspect(_where(frame), _excerpt(frame, "suspect")) for frame in _frames(details, "suspects")]
    return Note("Suspects", "", suspects=suspects)


def _listings(finding: Finding) -> list[Listing]:
    """The two sources of a comparison, as far as the finding has them, with the lines that it names marked."""
    sources, suspects = finding.details.get("sources") or {}, _frames(finding.details, "suspects")
    listings = []
    if source := sources.get("reference"):
        listings.append(_listing("Reference", source, _frames(finding.details, "reference_frames")[:1], "counterpart"))
    if source := sources.get("candidate"):
        role = "suspect" if suspects else "guilty"
        listings.append(_listing("Candidate", source, suspects or finding.frames[:1], role))
    return listings


def _listing(side: str, source: dict[str, Any], marked: list[Frame], role: LineRole) -> Listing:
    numbers = {frame.line for frame in marked if frame.file == source["file"]}
    lines = [
        ListedLine(number, text.rstrip().expandtabs(4), role if number in numbers else None)
        for number, text in enumerate(source["lines"], start=source["first_line"])
    ]
    return Listing(side, re.split(r"[/\\]", source["file"])[-1], lines)


def _diff(details: dict[str, Any]) -> list[str]:
    return [line.replace("\t", " ") for line in details.get("diff") or ()]


def _library_note(details: dict[str, Any]) -> Note:
    """The line inside an installed package, and the functions through which the user's call came to it."""
    frames = _frames(details, "library_frames")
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
    return Note("Root", words, _where(frame), _excerpt(frame))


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


def _excerpt(frame: Frame, role: LineRole = "guilty") -> Excerpt | None:
    if not frame.source:
        return None
    source = frame.source.replace("\t", " ")
    start, end = frame.span or (len(source) - len(source.lstrip()), len(source))
    return Excerpt(source[:start].lstrip(), source[start:end], source[end:].rstrip(), role)


def _path_grid(path: list[dict[str, Any]]) -> Grid:
    rows = []
    for line in path:
        place = Frame.from_dict(line).place
        rows.append([place, line["phase"], _nested(line["iterations"]), line["value"], line["source"].strip()])
    return Grid("From the culprit to the output", ["line", "pass", "iteration", "value", "source"], rows)

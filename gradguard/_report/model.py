"""The report and its parts, with their versioned JSON form.

A pickle names a class by its module, so `Report`, `Table`, `Chart`, `Outcome`, `Finding` and `Frame` must stay
importable from this one.
"""

import dataclasses
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import page, text
from .files import write_text
from .kinds import HasWords, Kind, OutcomeStatus, Phase, Severity, without_words
from .layout import Chart, Document, Excerpt, Grid, Section
from .schema import POSITIVE, Damaged, check_size, check_version, parse
from .stored import check_report

if TYPE_CHECKING:
    from rich.console import RenderableType

VERSION = 1


def number(value: Any) -> float | int | str:
    """A scalar as JSON can hold it: NaN, infinities and complex numbers become text."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, complex):
        return f"{value:.6g}"
    if isinstance(value, int):
        return int(value)
    return float(value) if math.isfinite(value) else str(float(value))


def show(value: Any, digits: int = 4) -> str:
    """A scalar as a person reads it."""
    value = value if isinstance(value, str) else number(value)
    if isinstance(value, float):
        text = f"{value:.{digits}g}"
        # A value just past the edge of a domain must not be shown as the edge.
        if abs(float(text)) == 1 and abs(value) != 1:
            text = f"{value:.9g}"
        return text if any(mark in text for mark in ".e") else text + ".0"
    return {"nan": "NaN"}.get(str(value), str(value))


@dataclass(frozen=True)
class Frame:
    """One call in the user's code. `source` is its line, and `span` the characters of the expression in it."""

    file: str
    line: int
    function: str
    source: str = ""
    span: tuple[int, int] | None = None

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "span": self.span and list(self.span)}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Frame":
        span = data.get("span")
        return cls(data["file"], data["line"], data["function"], data.get("source", ""), span and tuple(span))


@dataclass
class Finding(HasWords):
    """One fault or warning. The manual's page on formats describes its fields.

    Attributes:
        details: The keys that only some kinds have.
        arrays: The culprit's whole operands, if they are small. They are not stored.
    """

    _WORDS = {"kind": Kind, "severity": Severity, "phase": Phase}

    kind: Kind | str
    cause: str
    fix: str = ""
    severity: Severity | str = Severity.ERROR
    title: str = ""
    phase: Phase | str | None = None
    operation: str | None = None
    frames: list[Frame] = field(default_factory=list)
    iterations: list[int] = field(default_factory=list)
    batch_index: list[int] = field(default_factory=list)
    leaves: list[str] = field(default_factory=list)
    input: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    arrays: list[Any] = field(default_factory=list, compare=False, repr=False)

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for findings that are the same fault met again."""
        return self.kind, self.phase, self.input, tuple(self.frames[:1]), self.details.get("reason")

    def to_dict(self) -> dict[str, Any]:
        data = {**vars(self), "frames": [frame.to_dict() for frame in self.frames]}
        details, _ = data.pop("details"), data.pop("arrays")
        return without_words({**data, **details})

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Finding":
        names = {f.name for f in dataclasses.fields(cls)} - {"details", "arrays"}
        fixed = {key: value for key, value in data.items() if key in names}
        fixed["frames"] = [Frame.from_dict(frame) for frame in data.get("frames", [])]
        return cls(**fixed, details={key: value for key, value in data.items() if key not in names})


@dataclass
class Table:
    """Rows of plain values under named columns."""

    title: str
    columns: list[str]
    rows: list[list[Any]]

    def __str__(self) -> str:
        return text.plain(self.__rich__())

    def __rich__(self) -> "RenderableType":
        return text.table(_grid(self))

    def _repr_html_(self) -> str:
        return page.table(_grid(self))


@dataclass
class Outcome(HasWords):
    """What became of one check of an audit: `passed`, `failed` or `skipped`, with the figure or the reason."""

    _WORDS = {"status": OutcomeStatus}

    name: str
    status: OutcomeStatus | str
    note: str = ""


@dataclass(repr=False)
class Report:
    """What gradguard found. Print it, show it in a notebook, or store it as JSON or HTML.

    Attributes:
        findings: The most important first.
        count: The number of failing steps that this report stands for. It rises while the fault repeats.
        checks: For an audit, the outcome of each check.
        tables: Statistics, where they were asked for.
        charts: The data of the pictures.
        graph: The computation as a graph of the user's lines, with the healthy ones folded.
    """

    findings: list[Finding] = field(default_factory=list)
    count: int = 1
    checks: list[Outcome] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    graph: dict[str, Any] | None = None

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return not any(finding.severity == Severity.ERROR for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON data."""
        return json.loads(self.to_json())

    def to_json(self) -> str:
        """The report as JSON text."""
        data = {
            "version": VERSION,
            "ok": self.ok,
            "findings": [finding.to_dict() for finding in self.findings],
            "count": self.count,
            "checks": [vars(check) for check in self.checks],
            "tables": [vars(table) for table in self.tables],
            "charts": [vars(chart) for chart in self.charts],
            "graph": self.graph,
        }
        return json.dumps(data, indent=1, allow_nan=False)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Report":
        """The inverse of `to_dict`. A damaged report, or one of a newer version, is a `ValueError`."""
        if not isinstance(data, dict) or "version" not in data:
            raise ValueError("This is not a gradguard report: it has no 'version'.")
        if isinstance(data["version"], int):
            check_version("This report", data["version"], VERSION)
        if "findings" not in data:
            raise ValueError("This is not a gradguard report: it has no 'findings'.")
        try:
            POSITIVE(data["version"], "report.version")
            check_report(data)
            return cls(
                [Finding.from_dict(finding) for finding in data["findings"]],
                data.get("count", 1),
                [Outcome(**check) for check in data.get("checks", [])],
                [Table(**table) for table in data.get("tables", [])],
                [Chart(**chart) for chart in data.get("charts", [])],
                data.get("graph"),
            )
        except (Damaged, TypeError) as error:  # the TypeError is for a key that a check, table or chart doesn't have
            raise ValueError(f"This report is damaged: {error}.") from error

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """The inverse of `to_json`, for up to 64 MiB."""
        check_size("This report", len(text))
        try:
            data = parse(text)
        except Damaged as error:
            raise ValueError(f"This is not a gradguard report: {error}.") from error
        return cls.from_dict(data)

    def to_html(self) -> str:
        """One self-contained page. Its pictures need the `plot` extra."""
        return page.page(_document(self, with_paths=True))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to a `.json` or an `.html` file. If that fails, a file that was there is unharmed."""
        path = Path(path)
        writers = {".json": self.to_json, ".html": self.to_html, ".htm": self.to_html}
        if path.suffix.lower() not in writers:
            raise ValueError(f"A report is saved as .json or .html, but got {path.name!r}.")
        write_text(path, writers[path.suffix.lower()]())

    def text(self, *, path: bool = False) -> str:
        """The report as plain text. `path=True` adds each line from the culprit to the output, with its value."""
        return text.plain(text.report(_document(self, with_paths=path)))

    def show(self, *, path: bool = False) -> None:
        """Print the report, in colour on a terminal."""
        text.console().print(text.report(_document(self, with_paths=path)))

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    def __rich__(self) -> "RenderableType":
        return text.report(_document(self, with_paths=False))

    def _repr_html_(self) -> str:
        return page.fragment(_document(self, with_paths=True))


# The rest lays a report out for the renderers. `layout.py` says why.


def _document(report: Report, with_paths: bool) -> Document:
    checks = None
    if report.checks:
        rows = [[check.name, check.status, check.note] for check in report.checks]
        checks = Grid("Checks", ["check", "status", "note"], rows, _cell)
    sections = [_section(finding, with_paths) for finding in report.findings]
    tables = [_grid(table) for table in report.tables]
    return Document(checks, sections, report.count, tables, report.charts, report.graph)


def _grid(table: Table) -> Grid:
    return Grid(table.title, table.columns, table.rows, _cell)


def _cell(value: Any) -> str:
    return "" if value is None else show(value, 3)


def _section(finding: Finding, with_path: bool) -> Section:
    calls = [f"{frame.place} in {frame.function}" for frame in finding.frames]
    notes = {"Input": finding.input, "Layer": finding.details.get("layer"), "Cause": finding.cause, "Fix": finding.fix}
    hops = finding.details.get("path")
    return Section(
        title=finding.title or finding.kind,
        is_error=finding.severity == Severity.ERROR,
        where=", ".join(calls[:1] + _position(finding)),
        excerpt=_excerpt(finding.frames[0]) if finding.frames else None,
        callers=calls[1:],
        notes=[(label, words) for label, words in notes.items() if words],
        path=_path_grid(hops) if with_path and hops else None,
    )


def _position(finding: Finding) -> list[str]:
    """The pass, iteration, lane and shard of a finding, as far as it has them."""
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


def _path_grid(hops: list[dict[str, Any]]) -> Grid:
    rows = [
        [Frame.from_dict(hop).place, hop["phase"], _nested(hop["iterations"]), hop["value"], hop["source"].strip()]
        for hop in hops
    ]
    return Grid("From the culprit to the output", ["line", "pass", "iteration", "value", "source"], rows, _cell)

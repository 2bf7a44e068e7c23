"""The report and its parts, with their versioned JSON form.

A pickle names a class by its module, so `Report`, `Table`, `Chart`, `Outcome`, `Finding` and `Frame` must stay
importable from this one.
"""

import dataclasses
import json
import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from . import cells
from .display import page, text
from .display.layout import Chart, Document, Excerpt, Grid, Note, Section
from .edits import Edit, file_changes, unified_diff
from .kinds import HasWords, Kind, OutcomeStatus, Phase, Severity, without_words
from .storage.files import write_text
from .storage.schema import POSITIVE, Damaged, check_size, check_version, parse
from .storage.stored import check_report

if TYPE_CHECKING:
    from rich.console import RenderableType

VERSION = 1
MAX_LIBRARY_CALLS = 6  # of the way to a line in a package; more don't fit on one line of a report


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
    """One call in your code.

    ```python
    def loss(x):
        return jnp.sqrt(x)

    frame = gg.explain(loss)(0.0).findings[0].frames[0]
    print(frame.place, frame.function, frame.source)
    ```

    Attributes:
        file: The path of the source file.
        line: The number of the line, from 1.
        function: The name of the function that the line is in.
        source: The text of the line, or empty if it is not known.
        span: The start and the end of the expression in `source`, as for a slice, or None.
        cell: In a notebook, the execution count of the cell that the line is in. Otherwise None.
    """

    file: str
    line: int
    function: str
    source: str = ""
    span: tuple[int, int] | None = None
    cell: int | None = field(default=None, compare=False, repr=False)

    @property
    def place(self) -> str:
        """The file's name, without its folder, and the line. In a notebook it reads `Cell In[3], line 2`.

        ```python
        frame = gg.Frame("src/model.py", 12, "loss")
        assert frame.place == "model.py:12"
        ```
        """
        return cells.place(self.file, self.line, self.cell)

    def to_dict(self) -> dict[str, Any]:
        """The frame as JSON data.

        ```python
        frame = gg.Frame("src/model.py", 12, "loss")
        assert frame.to_dict()["line"] == 12
        ```

        Returns:
            A dict with a key for each attribute, but for `cell` only in a notebook.
        """
        data = {**vars(self), "span": self.span and list(self.span)}
        return {key: value for key, value in data.items() if key != "cell" or value is not None}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Frame":
        """The inverse of `to_dict`.

        ```python
        frame = gg.Frame("src/model.py", 12, "loss")
        assert gg.Frame.from_dict(frame.to_dict()) == frame
        ```

        Args:
            data: A dict with `file`, `line` and `function`, and perhaps the other attributes. Other keys are ignored.

        Returns:
            The frame.
        """
        span = data.get("span")
        place = data["file"], data["line"], data["function"]
        return cls(*place, data.get("source", ""), span and tuple(span), data.get("cell"))


@dataclass
class Finding(HasWords):
    """One fault or warning.

    Text that is given for `kind`, `severity` or `phase` becomes the member of the enumeration that equals it. Any other
    text stays as it is.

    ```python
    finding = gg.explain(jnp.sqrt)(0.0).findings[0]
    assert finding.kind == gg.Kind.NONFINITE
    print(finding.cause, finding.fix)
    ```

    Attributes:
        kind: What it is about.
        cause: What happened and why, in sentences.
        fix: What to change. It may be empty.
        severity: Whether it is an error or a warning.
        title: The heading under which it is printed. If that is empty, `kind` stands in.
        phase: The pass in which it arose, if that applies.
        operation: The guilty operation as you wrote it, if there is one.
        frames: Your call stack at that operation, innermost first.
        iterations: The index in each loop around it, outermost first.
        batch_index: The lane of each `vmap` around it, outermost first.
        leaves: The affected gradients or outputs, such as `params['w']`.
        input: The argument that brought the bad value in, if one did.
        details: The keys that only some kinds have. The manual's page on formats lists them.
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
    _evidence = cast(Any, None)  # set by `messages.describe`. It is no field, so it is neither compared nor stored

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for findings that are the same fault met again.

        ```python
        first, again = gg.Finding("nonfinite", "At step 3."), gg.Finding("nonfinite", "At step 4.")
        assert first.identity == again.identity
        ```
        """
        return self.kind, self.phase, self.input, tuple(self.frames[:1]), self.details.get("reason")

    def to_dict(self) -> dict[str, Any]:
        """The finding as a report stores it.

        ```python
        finding = gg.Finding("audit", "The labels are all 0.")
        assert finding.to_dict()["severity"] == "error"
        ```

        Returns:
            A dict of the attributes, without `arrays`, and with the keys of `details` beside the others. Members of
            gradguard's enumerations are plain strings in it.
        """
        data = {name: value for name, value in vars(self).items() if name not in ("details", "arrays", "_evidence")}
        data["frames"] = [frame.to_dict() for frame in self.frames]
        return without_words({**data, **self.details})

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Finding":
        """The inverse of `to_dict`. Unlike `Report.from_dict`, it doesn't check the data.

        ```python
        finding = gg.Finding.from_dict({"kind": "zero", "cause": "It is unused.", "mine": 1})
        assert finding.kind is gg.Kind.ZERO and finding.details == {"mine": 1}
        ```

        Args:
            data: A dict with at least `kind` and `cause`. Keys that name no attribute go into `details`.

        Returns:
            The finding.
        """
        names = {f.name for f in dataclasses.fields(cls)} - {"details", "arrays"}
        fixed = {key: value for key, value in data.items() if key in names}
        fixed["frames"] = [Frame.from_dict(frame) for frame in data.get("frames", [])]
        return cls(**fixed, details={key: value for key, value in data.items() if key not in names})


@dataclass
class Table:
    """Rows of plain values under named columns. It prints as a table, and shows as one in a notebook.

    ```python
    table = gg.tree_stats({"w": jnp.ones(3)})
    print(table)
    assert dict(zip(table.columns, table.rows[0]))["mean"] == 1
    ```

    Attributes:
        title: The heading.
        columns: The name of each column.
        rows: For each row, a number, a string or None in each column. NaN and the infinities are the strings
            `"nan"`, `"inf"` and `"-inf"`.
    """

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
    """What became of one check of an audit. `Report.checks` lists them.

    ```python
    report = gg.Report(checks=[gg.Outcome("my_check", "skipped", "needs labels")])
    not_run = [check.name for check in report.checks if check.status == gg.OutcomeStatus.SKIPPED]
    assert not_run == ["my_check"]
    ```

    Attributes:
        name: The name of the check.
        status: Whether it passed, failed or was skipped. Known text becomes a member of the enumeration.
        note: What it found, or why it was skipped.
    """

    _WORDS = {"status": OutcomeStatus}

    name: str
    status: OutcomeStatus | str
    note: str = ""


@dataclass(repr=False)
class Report:
    """What gradguard found. Print it, show it in a notebook, or store it as JSON or HTML.

    ```python
    report = gg.explain(jnp.sqrt)(0.0)
    print(report)
    assert not report.ok
    ```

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
    _rest = cast(Any, None)  # see on_request.py. It is no field, so it is neither compared nor stored

    @property
    def ok(self) -> bool:
        """Whether no finding is an error.

        ```python
        report = gg.Report([gg.Finding("audit", "The labels are all 0.")])
        assert not report.ok and gg.Report().ok
        ```
        """
        return not any(finding.severity == Severity.ERROR for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON data.

        ```python
        report = gg.Report([gg.Finding("audit", "The labels are all 0.")])
        assert report.to_dict()["findings"][0]["kind"] == "audit"
        ```

        Returns:
            A new dict of built-in types only. The manual's page on formats lists its keys.
        """
        return json.loads(self.to_json())

    def to_json(self) -> str:
        """The report as JSON text.

        ```python
        report = gg.Report([gg.Finding("audit", "The labels are all 0.")])
        print(report.to_json())
        ```

        Returns:
            The data of `to_dict`, as strict JSON: it has no bare `NaN` or `Infinity`.
        """
        data = {
            "version": VERSION,
            "ok": self.ok,
            "findings": [finding.to_dict() for finding in self.findings],
            "count": self.count,
            "checks": [vars(check) for check in self.checks],
            "tables": [vars(table) for table in self.tables],
            "charts": [_stored_chart(chart) for chart in self.charts],
            "graph": self.graph,
        }
        return json.dumps(data, indent=1, allow_nan=False)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Report":
        """The inverse of `to_dict`.

        ```python
        report = gg.Report([gg.Finding("audit", "The labels are all 0.")])
        assert gg.Report.from_dict(report.to_dict()) == report
        ```

        Args:
            data: What `to_dict` gave, in this release or an earlier one.

        Returns:
            The report.

        Raises:
            ValueError: If it is not a report, is damaged, or has a newer version.
        """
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
        """The inverse of `to_json`.

        ```python
        report = gg.Report([gg.Finding("audit", "The labels are all 0.")])
        assert gg.Report.from_json(report.to_json()) == report
        ```

        Args:
            text: The JSON itself, not the name of a file. The limit is 64 MiB.

        Returns:
            The report.

        Raises:
            ValueError: If it is too long, is not a report, is damaged, or has a newer version.
        """
        check_size("This report", len(text))
        try:
            data = parse(text)
        except Damaged as error:
            raise ValueError(f"This is not a gradguard report: {error}.") from error
        return cls.from_dict(data)

    def to_html(self) -> str:
        """The report as a web page. Its pictures need the `plot` extra.

        ```python
        report = gg.Report([gg.Finding("audit", "The labels are all 0.")])
        assert "The labels are all 0." in report.to_html()
        ```

        Returns:
            One HTML document, with no script and no outside resource.
        """
        return page.page(_document(self, with_paths=True))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to a file.

        A file that was there is replaced only once the new one is complete. The manual's page on formats lists the
        exceptions, such as a read-only folder.

        ```python
        report = gg.Report([gg.Finding("audit", "The labels are all 0.")])
        report.save("report.html")
        ```

        Args:
            path: Its suffix chooses the format: `.json`, `.html` or `.htm`.

        Raises:
            ValueError: For any other suffix.
        """
        path = Path(path)
        writers = {".json": self.to_json, ".html": self.to_html, ".htm": self.to_html}
        if path.suffix.lower() not in writers:
            raise ValueError(f"A report is saved as .json or .html, but got {path.name!r}.")
        write_text(path, writers[path.suffix.lower()]())

    def patch(self) -> str:
        """The proven fixes, as a diff that `git apply` or `patch -p1` takes in the working folder.

        If the fault is of an eager call, this is when its function is run again, to try edits of it.

        ```python
        report = gg.Report([gg.Finding("audit", "The labels are all 0.")])
        assert report.patch() == ""
        ```

        Returns:
            A unified diff with the imports that it needs, or "" if no finding has a proven edit of a file.

        Raises:
            ValueError: If one of the files has changed since, or is gone.
        """
        if self._rest:
            self._rest(self)
        return "".join(map(unified_diff, file_changes(stored_edits(self))))

    def text(self, *, path: bool = False) -> str:
        """The report as plain text.

        ```python
        report = gg.explain(jnp.sqrt)(0.0)
        print(report.text(path=True))
        ```

        Args:
            path: Also list each line from the culprit to the output, with its value.

        Returns:
            Text with no colour codes. Without `path`, it is `str(report)`.
        """
        return text.plain(text.report(_document(self, with_paths=path)))

    def show(self, *, path: bool = False) -> None:
        """Print the report, in colour on a terminal.

        ```python
        report = gg.Report([gg.Finding("audit", "The labels are all 0.")])
        report.show()
        ```

        Args:
            path: Also list each line from the culprit to the output, with its value.
        """
        text.console().print(text.report(_document(self, with_paths=path)))

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    def __rich__(self) -> "RenderableType":
        return text.report(_document(self, with_paths=False))

    def _repr_html_(self) -> str:
        return page.fragment(_document(self, with_paths=True))


def _stored_chart(chart: Chart) -> dict[str, Any]:
    return {key: value for key, value in vars(chart).items() if key != "marks" or value}


def stored_edits(report: Report) -> list[Edit]:
    return [Edit.from_dict(edit) for finding in report.findings for edit in finding.details.get("edits") or ()]


# The rest lays a report out for the renderers. `layout.py` says why.


def _document(report: Report, with_paths: bool) -> Document:
    checks = None
    if report.checks:
        rows = [[check.name, check.status, check.note] for check in report.checks]
        checks = Grid("Checks", ["check", "status", "note"], rows, _cell, sentences=[2])
    sections = [_section(finding, with_paths) for finding in report.findings]
    tables = [_grid(table) for table in report.tables]
    return Document(checks, sections, report.count, tables, report.charts, report.graph)


def _grid(table: Table) -> Grid:
    return Grid(table.title, table.columns, table.rows, _cell)


def _cell(value: Any) -> str:
    return "" if value is None else show(value, 3)


def _section(finding: Finding, with_path: bool) -> Section:
    calls = [f"{frame.place} in {frame.function}" for frame in finding.frames]
    hops = finding.details.get("path")
    return Section(
        title=finding.title or finding.kind,
        is_error=finding.severity == Severity.ERROR,
        where=", ".join(calls[:1] + _position(finding)),
        excerpt=_excerpt(finding.frames[0]) if finding.frames else None,
        callers=calls[1:],
        notes=_notes(finding),
        path=_path_grid(hops) if with_path and hops else None,
    )


def _notes(finding: Finding) -> list[Note]:
    diff = [line.replace("\t", " ") for line in finding.details.get("diff") or ()]
    root = finding.details.get("root") or {}
    notes = [
        _library_note(finding.details),
        Note("Input", finding.input or ""),
        Note("Layer", finding.details.get("layer") or ""),
        Note("Cause", finding.cause),
        _root_note(root),
        _library_note(root),
        Note("Origin", (finding.details.get("origin") or {}).get("text") or ""),
        Note("Fix", finding.fix, diff=diff),
    ]
    return [note for note in notes if note.words or note.where or note.diff]


def _library_note(details: dict[str, Any]) -> Note:
    """The line inside an installed package, and the functions through which the user's call came to it."""
    frames = [Frame.from_dict(frame) for frame in details.get("library_frames") or ()]
    if not frames:
        return Note("Inside", "")
    innermost = frames[0]
    path = re.split(r"(?:site|dist)-packages[/\\]", innermost.file)[-1]
    named = [frame.function for frame in reversed(frames) if frame.function.isidentifier()]
    calls = [name for name in dict.fromkeys(named) if not name.startswith("wrapp")]  # as decorators call theirs
    if len(calls) > MAX_LIBRARY_CALLS:
        calls = [*calls[: MAX_LIBRARY_CALLS // 2], "...", *calls[-MAX_LIBRARY_CALLS // 2 :]]
    way = f"Reached by {' > '.join(calls)}." if len(calls) > 1 else ""
    return Note("Inside", way, f"{path}:{innermost.line} in {innermost.function}", _excerpt(innermost))


def _root_note(root: dict[str, Any]) -> Note:
    words = root.get("text") or ""
    if not root.get("frames"):
        return Note("Root", words)
    frame = Frame.from_dict(root["frames"][0])
    return Note("Root", words, f"{frame.place} in {frame.function}", _excerpt(frame))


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

"""A whole report, and its conversion to and from JSON, text, HTML and a patch."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from .chart import Chart
from .display import page, text
from .display.layout import Document, Grid, section_for
from .edits import Edit, file_changes, unified_diff
from .enums import OutcomeStatus, Severity
from .finding import Finding
from .storage.files import write_text
from .storage.reading import Damaged, check_size, check_version, parse
from .storage.report_schema import check_report
from .table import Table

if TYPE_CHECKING:
    from rich.console import RenderableType

VERSION = 1


@dataclass
class Outcome:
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

    name: str
    status: OutcomeStatus | str
    note: str = ""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, OutcomeStatus._member_for(value) if name == "status" else value)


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
    _deferred = cast(Any, None)  # see `complete`. Not a dataclass field, so neither compared nor stored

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
            check_report(data)
        except Damaged as error:
            raise ValueError(f"This report is damaged: {error}.") from error
        return cls(
            [Finding.from_dict(finding) for finding in data["findings"]],
            data.get("count", 1),
            [Outcome(**check) for check in data.get("checks", [])],
            [Table(**table) for table in data.get("tables", [])],
            [Chart(**chart) for chart in data.get("charts", [])],
            data.get("graph"),
        )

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
        return page.page(self._document(with_paths=True))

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

        If the fault came from an eager call, this runs your function again, to try edits of its source.

        ```python
        report = gg.Report([gg.Finding("audit", "The labels are all 0.")])
        assert report.patch() == ""
        ```

        Returns:
            A unified diff with the imports that it needs, or "" if no finding has a proven edit of a file.

        Raises:
            ValueError: If one of the files has changed since, or is gone.
        """
        complete(self)
        return "".join(map(unified_diff, file_changes(stored_edits(self))))

    def text(self, *, path: bool = False) -> str:
        """The report as plain text.

        ```python
        report = gg.explain(jnp.sqrt)(0.0)
        print(report.text(path=True))
        ```

        Args:
            path: Also list each line from the guilty one to the output, with its value.

        Returns:
            Text with no colour codes. Without `path`, it is `str(report)`.
        """
        return text.plain(text.report(self._document(with_paths=path)))

    def show(self, *, path: bool = False) -> None:
        """Print the report, in colour on a terminal.

        ```python
        report = gg.Report([gg.Finding("audit", "The labels are all 0.")])
        report.show()
        ```

        Args:
            path: Also list each line from the guilty one to the output, with its value.
        """
        text.console().print(text.report(self._document(with_paths=path)))

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    def __rich__(self) -> "RenderableType":
        return text.report(self._document(with_paths=False))

    def _repr_html_(self) -> str:
        return page.fragment(self._document(with_paths=True))

    def _document(self, with_paths: bool) -> Document:
        rows = [[check.name, check.status, check.note] for check in self.checks]
        checks = Grid("Checks", ["check", "status", "note"], rows, prose_columns=[2]) if rows else None
        sections = [section_for(finding, with_paths) for finding in self.findings]
        tables = [table._grid() for table in self.tables]
        return Document(checks, sections, self.count, tables, self.charts, self.graph)


def _stored_chart(chart: Chart) -> dict[str, Any]:
    """Empty `marks` are left out, so that a release which doesn't know that key can read the chart."""
    return {key: value for key, value in vars(chart).items() if key != "marks" or value}


def complete(report: Report) -> None:
    """Run the part of a report's diagnosis that was put off, if there is one. `deferred.py` says why there may be."""
    if deferred := report._deferred:
        report._deferred = None
        deferred(report)


def stored_edits(report: Report) -> list[Edit]:
    """The source edits of all the proven fixes in a report."""
    return [Edit.from_dict(edit) for finding in report.findings for edit in finding.details.get("edits") or ()]

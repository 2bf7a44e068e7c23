"""What a stored report must look like, so that whatever loads can also be printed, drawn and saved again.

Each key that `display/` or `Report.patch` reads has a field here. Most of the classes accept other keys too, since a
later release may add some without a new version. msgspec adds the place to a `ValueError` from `__post_init__`.
"""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ..finding import Frame
from .reading import Damaged, Int64, JsonScalar, Number, Version, validate

MAX_DEPTH = 64  # gradguard's own reports have about 7 levels, and Python's recursion gives out near 1,000

_DiffLine = Annotated[str, Meta(pattern="^[-+ @]")]
_Coordinate = Int64 | Annotated[float, Meta(gt=-(2.0**63), lt=2.0**63)]  # the number of an iteration or a layer


class _StoredPathLine(Struct):
    file: str
    line: int
    function: str
    source: str
    phase: str | None
    iterations: list[int]
    value: JsonScalar
    span: tuple[int, int] | None = None
    cell: int | None = None


class _StoredEdit(Struct):
    file: str
    sha256: str
    start: tuple[int, int]
    end: tuple[int, int]
    text: str
    order: int


class _StoredRoot(Struct):
    frames: list[Frame] = []
    library_frames: list[Frame] | None = None
    reason: str = ""
    text: str | None = None


class _StoredOrigin(Struct):
    text: str | None = None


class _StoredUpstream(Struct):
    text: str
    diff: list[_DiffLine]


class _StoredSource(Struct):
    file: str
    first_line: Int64
    lines: list[str]


class _StoredSources(Struct):
    reference: _StoredSource | None = None
    candidate: _StoredSource | None = None


class _StoredFinding(Struct):
    kind: str
    cause: str
    fix: str = ""
    severity: str = ""
    title: str = ""
    phase: str | None = None
    operation: str | None = None
    frames: list[Frame] = []
    library_frames: list[Frame] | None = None
    iterations: list[int] = []
    batch_index: list[int] = []
    leaves: list[str] = []
    input: str | None = None
    path: list[_StoredPathLine] | None = None
    shard: dict[str, int] | None = None
    layer: str | None = None
    edits: list[_StoredEdit] | None = None
    root: _StoredRoot | None = None
    origin: _StoredOrigin | None = None
    diff: list[_DiffLine] | None = None
    upstream: _StoredUpstream | None = None
    reference_frames: list[Frame] | None = None
    reference_module: str | None = None
    suspects: list[Frame] | None = None
    sources: _StoredSources | None = None


class _StoredOutcome(Struct, forbid_unknown_fields=True):
    name: str
    status: str
    note: str = ""


class _StoredTable(Struct, forbid_unknown_fields=True):
    title: str
    columns: list[str]
    rows: list[list[JsonScalar]]

    def __post_init__(self) -> None:
        for i, row in enumerate(self.rows):
            if len(row) != len(self.columns):
                raise ValueError(f"rows[{i}] should have {len(self.columns)} items, but has {len(row)}")


class _StoredChart(Struct, forbid_unknown_fields=True):
    title: str
    x_label: str
    y_label: str
    x: list[_Coordinate | str]
    y: list[Number]
    marks: list[tuple[_Coordinate, str]] = []

    def __post_init__(self) -> None:
        if len(self.x) != len(self.y):
            raise ValueError(f"x should have {len(self.y)} items, as y has, but has {len(self.x)}")
        if len({isinstance(x, str) for x in self.x}) > 1:
            raise ValueError("x should be all names or all numbers")


class _StoredBox(Struct):
    label: str
    role: Literal["culprit", "path", "healthy"]


class _StoredGraph(Struct):
    nodes: list[_StoredBox]
    edges: list[tuple[int, int]]

    def __post_init__(self) -> None:
        nodes = range(len(self.nodes))
        for i, (start, end) in enumerate(self.edges):
            if start == end or start not in nodes or end not in nodes:
                raise ValueError(f"edges[{i}] should join two of the {len(nodes)} nodes, but is {[start, end]}")


class _StoredReport(Struct):
    version: Version
    findings: list[_StoredFinding]
    count: int = 1
    checks: list[_StoredOutcome] = []
    tables: list[_StoredTable] = []
    charts: list[_StoredChart] = []
    graph: _StoredGraph | None = None


def check_report(data: dict[str, Any]) -> None:
    """Raise `Damaged` unless `data` is a sound report."""
    validate(data, _StoredReport, "report")
    _check_storable(data, MAX_DEPTH)


def _check_storable(value: Any, levels_left: int) -> None:
    """Check that data can be written as strict JSON again. This also covers the keys that have no field above."""
    if isinstance(value, float) and not math.isfinite(value):
        raise Damaged(f"it has the number {value}, which JSON holds only as text")
    if isinstance(value, dict | list | tuple):
        if levels_left == 0:
            raise Damaged("it is nested too deeply")
        for item in value.values() if isinstance(value, dict) else value:
            _check_storable(item, levels_left - 1)

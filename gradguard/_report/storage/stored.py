"""What a stored report must look like, so that whatever loads can also be printed, drawn and saved again.

Each key that `text.py`, `page.py`, `pictures.py` or `Report.patch` reads has an entry here.
"""

from typing import Any

from .schema import (
    INTEGER,
    LIST,
    NUMBER,
    SCALAR,
    TEXT,
    Damaged,
    check_storable,
    dict_of,
    fields,
    is_number,
    list_of,
    nullable,
    satisfies,
)

MAX_DEPTH = 64  # gradguard's own reports have about 7 levels, and Python's recursion gives out near 1,000

_PLACE = {"file": TEXT, "line": INTEGER, "function": TEXT}
_SPAN = nullable(list_of(INTEGER, length=2))
_FRAME = fields(_PLACE, {"source": TEXT, "span": _SPAN, "cell": nullable(INTEGER)})
_HOP = fields(
    {**_PLACE, "source": TEXT, "phase": nullable(TEXT), "iterations": list_of(INTEGER), "value": SCALAR},
    {"span": _SPAN, "cell": nullable(INTEGER)},
)
_LIBRARY_FRAMES = nullable(list_of(_FRAME))
_ROOT = fields(
    {}, {"frames": list_of(_FRAME), "library_frames": _LIBRARY_FRAMES, "reason": TEXT, "text": nullable(TEXT)}
)
_DIFF_LINE = satisfies(lambda line: isinstance(line, str) and line.startswith(("-", "+", " ", "@")), "a line of a diff")
_TEXT_POSITION = list_of(INTEGER, length=2)
_EDIT = fields(
    {"file": TEXT, "sha256": TEXT, "start": _TEXT_POSITION, "end": _TEXT_POSITION, "text": TEXT, "order": INTEGER}
)
_FINDING = fields(
    {"kind": TEXT, "cause": TEXT},
    {
        "fix": TEXT,
        "severity": TEXT,
        "title": TEXT,
        "phase": nullable(TEXT),
        "operation": nullable(TEXT),
        "frames": list_of(_FRAME),
        "library_frames": _LIBRARY_FRAMES,
        "iterations": list_of(INTEGER),
        "batch_index": list_of(INTEGER),
        "leaves": list_of(TEXT),
        "input": nullable(TEXT),
        "path": nullable(list_of(_HOP)),
        "shard": nullable(dict_of(INTEGER)),
        "layer": nullable(TEXT),
        "edits": nullable(list_of(_EDIT)),
        "root": nullable(_ROOT),
        "origin": nullable(fields({}, {"text": nullable(TEXT)})),
        "diff": nullable(list_of(_DIFF_LINE)),
    },
)
_OUTCOME = fields({"name": TEXT, "status": TEXT}, {"note": TEXT})
_ROLE = satisfies(lambda role: role in ("culprit", "path", "healthy"), "culprit, path or healthy")
_POSITION = satisfies(lambda x: is_number(x) and abs(x) < 2**63, "the number of an iteration or a layer")


def _table(table: Any, place: str) -> None:
    fields({"title": TEXT, "columns": list_of(TEXT), "rows": LIST})(table, place)
    list_of(list_of(SCALAR, length=len(table["columns"])))(table["rows"], f"{place}.rows")


def _chart(chart: Any, place: str) -> None:
    fields({"title": TEXT, "x_label": TEXT, "y_label": TEXT, "x": LIST, "y": list_of(NUMBER)})(chart, place)
    named = bool(chart["x"]) and isinstance(chart["x"][0], str)
    list_of(TEXT if named else _POSITION, length=len(chart["y"]))(chart["x"], f"{place}.x")
    fields({}, {"marks": list_of(list_of(SCALAR, length=2))})(chart, place)
    for i, (position, text) in enumerate(chart.get("marks", ())):
        _POSITION(position, f"{place}.marks[{i}][0]")
        TEXT(text, f"{place}.marks[{i}][1]")


def _graph(graph: Any, place: str) -> None:
    node, edge = fields({"label": TEXT, "role": _ROLE}), list_of(INTEGER, length=2)
    fields({"nodes": list_of(node), "edges": list_of(edge)})(graph, place)
    nodes = range(len(graph["nodes"]))
    for i, (start, end) in enumerate(graph["edges"]):
        if start == end or start not in nodes or end not in nodes:
            raise Damaged(f"{place}.edges[{i}] should join two of the {len(nodes)} nodes, but is {[start, end]}")


_REPORT = fields(
    {"findings": list_of(_FINDING)},
    {
        "count": INTEGER,
        "checks": list_of(_OUTCOME),
        "tables": list_of(_table),
        "charts": list_of(_chart),
        "graph": nullable(_graph),
    },
)


def check_report(data: dict[str, Any]) -> None:
    """Raise `Damaged` unless `data` is a sound report of the current version."""
    _REPORT(data, "report")
    check_storable(data, MAX_DEPTH)

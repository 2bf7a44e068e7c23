"""A program as a small graph of the user's lines, for a report's picture.

A line that runs in every layer is one box, and consecutive healthy lines are folded into one:

    [12 healthy lines in embed, block] -> [model.py:40  d = jnp.sqrt(sq)] -> [model.py:41  return d.mean()]
"""

import itertools
from collections.abc import Collection
from typing import Any

from .._jaxpr.graph import Graph, Node
from .._report import Frame

MAX_MARKED = 14  # lines on the path that get a box of their own, so that the picture fits on a screen

Line = tuple[str, int]


def outline(graph: Graph, culprit: Line, path: Collection[Line] | None = None) -> dict[str, Any] | None:
    """The boxes and edges for `Report.graph`, or None if the culprit's line isn't in the forward pass.

    Args:
        culprit: The line that is to blame.
        path: The lines that the bad value went through. By default, all that depend on the culprit.
    """
    forward = [(node.site.line, node) for node in graph.nodes if node.site.line and _is_forward(node)]
    frames: dict[Line, Frame] = {}
    for line, node in forward:
        frames.setdefault(line, node.site.frames[0])
    if culprit not in frames:
        return None
    if path is None:
        fed = graph.downstream(slot for line, node in forward if line == culprit for slot in node.outs)
        path = {line for line, node in forward if not fed.isdisjoint(node.ins)}

    marked = [line for line in frames if line in path and line != culprit]
    with_own_box = {culprit, *marked[: MAX_MARKED // 2], *marked[-MAX_MARKED // 2 :]}

    def group(line: Line) -> tuple[str, Line | None]:
        if line == culprit:
            return "culprit", line
        return "path" if line in path else "healthy", line if line in with_own_box else None

    boxes, box_of = [], {}
    for (role, _), members in itertools.groupby(frames, group):
        lines = list(members)
        box_of.update(dict.fromkeys(lines, len(boxes)))
        boxes.append({"label": _label([frames[line] for line in lines], role), "role": role})
    return {"nodes": boxes, "edges": _edges(graph, box_of)}


def _is_forward(node: Node) -> bool:
    return not node.link and not node.site.transposed


def _label(frames: list[Frame], role: str) -> str:
    if len(frames) == 1:
        return f"{frames[0].place}  {frames[0].source.strip()}"
    functions = ", ".join(dict.fromkeys(frame.function for frame in frames))
    return f"{len(frames)} {'healthy' if role == 'healthy' else 'more'} lines in {functions}"


def _edges(graph: Graph, box_of: dict[Line, int]) -> list[list[int]]:
    """The pairs of boxes of which the second reads a value of the first, also through operations that have no box."""
    comes_from: dict[int, set[int]] = {}  # by slot
    edges = set()
    for node in graph.nodes:
        feeding: set[int] = set()
        for slot in node.ins:
            feeding |= comes_from.get(slot, set())
        if _is_forward(node) and node.site.line in box_of:
            box = box_of[node.site.line]
            edges.update((start, box) for start in feeding if start != box)
            feeding = {box}
        for slot in node.outs:
            comes_from.setdefault(slot, set()).update(feeding)
    return [list(edge) for edge in sorted(edges)]

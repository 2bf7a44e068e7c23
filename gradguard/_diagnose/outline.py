"""A program as a small graph of the user's lines, for the picture."""

import itertools
from collections.abc import Collection
from typing import Any

from .._program.graph import Graph

MAX_MARKED = 14

Line = tuple[str, int]


def outline(graph: Graph, culprit: Line, path: Collection[Line] | None = None) -> dict[str, Any] | None:
    """Lines in the order that they first run. Without a `path`, all that the culprit feeds counts as one.

    A line that runs in every layer is one node, and each run of healthy lines folds into one.
    """
    nodes = [node for node in graph.nodes if node.site.line and not node.link and not node.site.transposed]
    frames = {node.site.line: node.site.frames[0] for node in reversed(nodes)}
    order = list(dict.fromkeys(node.site.line for node in nodes))
    if culprit not in frames:
        return None
    if path is None:
        fed = graph.downstream(slot for node in nodes if node.site.line == culprit for slot in node.outs)
        path = {line for node in nodes if not fed.isdisjoint(node.ins) and (line := node.site.line)}
    marked = [line for line in order if line in path and line != culprit]
    hidden = set(marked[MAX_MARKED // 2 : -MAX_MARKED // 2]) if len(marked) > MAX_MARKED else set()

    def group(line: Any) -> tuple[str, Any]:
        role = "culprit" if line == culprit else "path" if line in path else "healthy"
        return role, None if role == "healthy" or line in hidden else line

    boxes, box_of = [], {}
    for (role, _), members in itertools.groupby(order, group):
        run = [frames[line] for line in members]
        box_of.update({(frame.file, frame.line): len(boxes) for frame in run})
        functions = ", ".join(dict.fromkeys(frame.function for frame in run))
        folded = f"{len(run)} {'healthy' if role == 'healthy' else 'more'} lines in {functions}"
        boxes.append({"label": f"{run[0].place}  {run[0].source.strip()}" if len(run) == 1 else folded, "role": role})
    made_in: dict[int, set[int]] = {}
    edges = set()
    for node in graph.nodes:
        feeding = set().union(*(made_in.get(slot, ()) for slot in node.ins))
        box = None if node.link or node.site.transposed else box_of.get(node.site.line)
        if box is not None:
            edges |= {(start, box) for start in feeding if start != box}
        for slot in node.outs:
            made_in.setdefault(slot, set()).update(feeding if box is None else {box})
    return {"nodes": boxes, "edges": [list(edge) for edge in sorted(edges)]}

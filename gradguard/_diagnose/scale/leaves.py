"""The differentiated leaves with the sizes of their gradients, and the paths from them to the loss."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._calls.subject import Subject
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import Path
from ..._replay.sharded import in_parts
from ..flow.measure import GradientFlow


class LeafGradients:
    """The names and sizes of a flow's leaves, and the sizes of their gradients.

    Attributes:
        sizes: The mean absolute entry of each leaf, or 1 if all are zero.
        norms: The norm of each leaf's gradient.
    """

    def __init__(self, flow: GradientFlow, subject: Subject, gradients: Sequence[Any]) -> None:
        self.flow, self.subject, self.names = flow, subject, subject.leaves
        self.norms = list(map(_norm, gradients))
        self.sizes = [_mean_size(subject.traced.values[i]) for i in subject.wrt]

    def gradient(self, slot: int) -> float | None:
        """The norm of the gradient of a leaf, or of any value that the flow has measured."""
        if slot in self.flow.leaves:
            return self.norms[self.flow.leaves.index(slot)]
        return self.flow.gradient(slot)

    def feeding(self, slots: Sequence[int]) -> list[str]:
        """The names of the leaves whose gradient passes through any of some values."""
        before = self.flow.graph.upstream(slots, self.flow.graph.smooth)
        return [name for name, slot in zip(self.names, self.flow.leaves) if slot in before]


def _norm(array: Any) -> float:
    return math.hypot(*(np.linalg.norm(np.abs(part).astype(np.float64).ravel()) for (part,) in in_parts(array)))


def _mean_size(array: Any) -> float:
    total = sum(float(np.abs(part).sum(dtype=np.float64)) for (part,) in in_parts(array))
    return total / np.size(array) if total else 1.0


class PathNode(NamedTuple):
    """An operation on a path, and the one of its results that the path goes on with."""

    node: Node
    result: int


def longest_path(
    flow: GradientFlow, starts: Sequence[int], end: int, within: Path = (), avoid_zeros: bool = False
) -> list[PathNode]:
    """The longest differentiable path from any of `starts` to `end`, inside the site at `within`.

    In a residual network that is the path through every layer, and not the shortcut. With `avoid_zeros`, it passes no
    value whose gradient is 0.
    """
    length = dict.fromkeys(starts, 0)
    reached_by: dict[int, tuple[Node, int]] = {}  # the node that makes a slot, and its operand on the path
    final = set(starts)  # a value that is written after it was read is a loop's feedback, which would close a cycle
    for node in flow.graph.nodes:
        operands = [slot for slot in node.ins if slot in length]
        if not operands or not flow.graph.smooth(node) or node.site.path[: len(within)] != within:
            continue
        operand = max(operands, key=length.__getitem__)
        final.update(operands)
        for slot in node.outs:
            if avoid_zeros and flow.gradient(slot) == 0:
                continue
            if slot not in final and length.get(slot, -1) <= length[operand]:
                length[slot], reached_by[slot] = length[operand] + 1, (node, operand)

    path = []
    while end in reached_by:
        node, operand = reached_by[end]
        path.append(PathNode(node, end))
        end = operand
    return path[::-1]

"""Reads from a step's jaxpr which leaves its loss depends on, and which lines compute it and update them."""

from collections.abc import Sequence

from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Graph
from ..._report import Frame
from .history_replay import HistoryReplay, State


class LossGraph:
    """The data flow to the loss of the step at `index`, which is traced on `state`."""

    def __init__(self, replay: HistoryReplay, index: int, state: State) -> None:
        record = replay.records[index]
        traced, positions = replay.traced(index, state)
        self._names, self._state_names = traced.names, record.inputs.state_names
        self._floats = [i for i, leaf in enumerate(state) if is_inexact(leaf)]
        self._graph = Graph(traced.jaxpr)
        self._slots = [self._graph.outputs[positions[i]] for i in record.outputs.losses if i in positions]
        self._updated = [self._graph.outputs[positions[i]] if i in positions else None for i in record.outputs.state]

    @property
    def parameters(self) -> list[int]:
        """The floating-point leaves of the state that the loss reads, unlike an optimizer's. Without a loss, all."""
        used = self._graph.upstream(self._slots)
        names = {name for name, slot in zip(self._names, self._graph.inputs) if slot in used}
        return [i for i in self._floats if self._state_names[i] in names] or self._floats

    @property
    def frames(self) -> Sequence[Frame]:
        """The user's call stack at the line that computes the loss."""
        return self._frames_before(self._slots[:1])

    def update_frames(self, leaf: int) -> Sequence[Frame]:
        """The user's call stack at the line that computes the new value of a leaf of the state."""
        slot = self._updated[leaf]
        return () if slot is None else self._frames_before([slot])

    def _frames_before(self, slots: Sequence[int]) -> Sequence[Frame]:
        nodes = self._graph.search(slots, forward=False)
        return next((node.site.frames for node in nodes if node.site.frames and not node.link), ())

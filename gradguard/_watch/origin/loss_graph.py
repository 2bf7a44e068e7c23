"""Reads from a step's jaxpr which leaves its loss depends on, and which lines compute it and update them."""

from collections.abc import Sequence
from functools import cached_property

from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Graph
from ..._report import Frame
from .history_replay import HistoryReplay, State


class LossGraph:
    """The data flow to the loss of the step at `index`, which is traced on `state`.

    Attributes:
        slots: Those of the losses in `graph`.
        inputs: The slot of each leaf of the state that is an array, by the leaf's position.
    """

    def __init__(self, replay: HistoryReplay, index: int, state: State) -> None:
        record = replay.records[index]
        traced, positions = replay.traced(index, state)
        self._floats = [i for i, leaf in enumerate(state) if is_inexact(leaf)]
        self.graph = Graph(traced.jaxpr)
        by_name = dict(zip(traced.names, self.graph.inputs))
        self.inputs = {i: by_name[name] for i, name in enumerate(record.inputs.state_names) if name in by_name}
        self.slots = [self.graph.outputs[positions[i]] for i in record.outputs.losses if i in positions]
        self._updated = [self.graph.outputs[positions[i]] if i in positions else None for i in record.outputs.state]

    @cached_property
    def parameters(self) -> list[int]:
        """The floating-point leaves of the state that the loss reads, unlike an optimizer's. Without a loss, all."""
        used = self.graph.upstream(self.slots)
        return [i for i in self._floats if self.inputs.get(i) in used] or self._floats

    @property
    def trained(self) -> list[int]:
        """The `parameters` whose new values are computed from a gradient, unlike batch statistics."""
        return [i for i in self._updated_by_gradients if i in self.parameters]

    @property
    def moments(self) -> list[int]:
        """The other leaves that are computed from a gradient, such as an optimizer's."""
        return [i for i in self._updated_by_gradients if i not in self.parameters]

    @cached_property
    def _updated_by_gradients(self) -> list[int]:
        graph = self.graph
        backward = [slot for node in graph.nodes if node.site.transposed for slot in node.outs]
        from_gradients = graph.downstream(backward, graph.smooth)
        return [i for i in self._floats if self._updated[i] in from_gradients]

    def read_by_updates(self, leaves: Sequence[int]) -> list[int]:
        """The floating-point leaves on which the new values of these `leaves` depend."""
        used = self.graph.upstream(slot for i in leaves if (slot := self._updated[i]) is not None)
        return [i for i in self._floats if self.inputs.get(i) in used]

    @property
    def frames(self) -> Sequence[Frame]:
        """The user's call stack at the line that computes the loss."""
        return self._frames_before(self.slots[:1])

    def update_frames(self, leaf: int) -> Sequence[Frame]:
        """The user's call stack at the line that computes the new value of a leaf of the state."""
        slot = self._updated[leaf]
        return () if slot is None else self._frames_before([slot])

    def _frames_before(self, slots: Sequence[int]) -> Sequence[Frame]:
        nodes = self.graph.search(slots, forward=False)
        return next((node.site.frames for node in nodes if node.site.frames and not node.link), ())

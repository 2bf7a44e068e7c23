"""What a step's program says about its loss."""

from collections.abc import Sequence

from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Graph
from ..._report import Frame
from .rerun import Rerun, State


class Loss:
    """That of the step at `index`, which is traced on `state`."""

    def __init__(self, rerun: Rerun, index: int, state: State) -> None:
        entry = rerun.entries[index]
        traced, positions = rerun.traced(index, state)
        self._names, self._state_names = traced.names, entry.inputs.state_names
        self._floats = [i for i, leaf in enumerate(state) if is_inexact(leaf)]
        self._graph = Graph(traced.jaxpr)
        self._slots = [self._graph.outputs[positions[i]] for i in entry.outputs.losses if i in positions]

    @property
    def parameters(self) -> list[int]:
        """The state's floats that it depends on, as against an optimizer's. If there is no loss, all of them."""
        used = self._graph.upstream(self._slots)
        names = {name for name, slot in zip(self._names, self._graph.inputs) if slot in used}
        return [i for i in self._floats if self._state_names[i] in names] or self._floats

    @property
    def frames(self) -> Sequence[Frame]:
        """The user's line that computes it."""
        nodes = self._graph.search(self._slots[:1], forward=False)
        return next((node.site.frames for node in nodes if node.site.frames and not node.link), ())

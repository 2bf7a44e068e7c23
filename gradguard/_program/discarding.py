"""Whether a compiled call has thrown a NaN away, judged by which of its results are finite.

    finite = jnp.isfinite(grads).all()
    params = jnp.where(finite, params - rate * grads, params)    # a loss scaler discards the step

    accept = jnp.log(uniform) < new_density - old_density        # a NaN fails any comparison,
    position = jnp.where(accept, proposal, position)             # so a sampler rejects that proposal

Such a call may still return the NaN for the record, as its loss or as the rejected proposal. The program shows which
results come from the choice, and their values show whether it has worked.
"""

import enum
from collections.abc import Collection, Iterable

from .graph import Graph, Node, is_inexact
from .local import PASS_THROUGH
from .observe import loop_depth
from .sites import LOOPS, MOVES


class Fate(enum.Enum):
    """What a call has done with a NaN."""

    KEPT = enum.auto()
    DISCARDED = enum.auto()
    DISCARDED_AFTER_A_LOOP = enum.auto()  # as after a leapfrog's, in which many failing steps in a row mean nothing


class Choices:
    """Those of one program. A value is followed within one iteration of each loop, and not into the next."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def _stays_in_the_step(self, node: Node) -> bool:
        """Slots are numbered as they are made, so only a link back to a loop's start has an earlier one for its end."""
        if not node.link or node.site.name not in LOOPS or node.ins[0] < node.outs[0]:
            return True
        return not any(other.ins[0] < node.outs[0] for other in self.graph.producers[node.outs[0]])

    def _reached(self, slots: Iterable[int]) -> set[int]:
        return self.graph.downstream(slots, self._stays_in_the_step)

    def _results_of(self, slots: Iterable[int]) -> set[int]:
        """The positions of the floating-point results that come from some values."""
        reached, graph = self._reached(slots), self.graph
        return {i for i, slot in enumerate(graph.outputs) if slot in reached and is_inexact(graph.avals[slot])}

    def _is_constant(self, slot: int) -> bool:
        while (makers := self.graph.producers.get(slot)) and makers[0].name in MOVES and makers[0].ins:
            slot = makers[0].ins[0]
        return slot in self.graph.constants

    def _outcomes_of_tests(self, spoiled: set[int]) -> set[int]:
        """The flags that come from asking whether a spoiled value is finite, or equal to itself."""
        graph = self.graph

        def is_test(node: Node) -> bool:
            return node.name == "is_finite" or (node.name in ("ne", "eq") and node.ins[0] == node.ins[1])

        def is_logic(node: Node) -> bool:
            return self._stays_in_the_step(node) and not any(is_inexact(graph.avals[slot]) for slot in node.outs)

        return graph.downstream(
            (node.outs[0] for node in graph.nodes if is_test(node) and node.ins[0] in spoiled), is_logic
        )

    def has_any(self) -> bool:
        """Whether the program has a select or a branch outside its losses."""
        choices = (node for node in self.graph.nodes if node.name == "select_n" or node.site.name == "cond")
        return any("jvp(" not in node.site.transforms for node in choices)

    def decided_by(self, slots: Iterable[int]) -> list[Node]:
        """The selects and branches that some values decide, and that have an alternative which is free of them."""
        graph, spoiled = self.graph, self._reached(slots)
        outcomes = self._outcomes_of_tests(spoiled)
        found = []
        for node in graph.nodes:
            if not node.ins or node.ins[0] not in spoiled or is_inexact(graph.avals[node.ins[0]]):
                continue
            if node.name == "select_n":
                alternatives = list(node.ins[1:])
            elif node.link and node.site.name == "cond":
                alternatives = [other.ins[0] for other in graph.producers[node.outs[0]] if other is not node]
            else:
                continue
            clean = [slot for slot in alternatives if slot not in spoiled and is_inexact(graph.avals[slot])]
            # A comparison with a constant for its alternative is a relu or a mask, and not a way back to an old state.
            is_way_back = clean and (node.ins[0] in outcomes or not all(map(self._is_constant, clean)))
            if is_way_back and "jvp(" not in node.site.transforms:
                found.append(node)
        return found

    def _is_carried(self, position: int) -> bool:
        """Whether a result is an array that a loop carries, like an optimizer's state. A scalar is mostly a log."""
        graph, slot = self.graph, self.graph.outputs[position]
        while (makers := graph.producers.get(slot)) and makers[0].name.startswith(PASS_THROUGH):
            slot = makers[0].ins[makers[0].outs.index(slot)]
        if not makers or not makers[0].link or makers[0].site.name not in LOOPS or graph.avals[slot].size <= 1:
            return False
        return graph.avals[slot].shape == graph.avals[makers[0].ins[0]].shape

    def fate(self, bad: Collection[int], values: list[int], gradients: list[int] | None = None, depth: int = 0) -> Fate:
        """What has become of a NaN in some values, and in the gradients that come from them.

        Args:
            bad: The positions of the call's results that are not finite.
            depth: The number of loops around the values.
        """
        sources = values if gradients is None else [*values, *gradients]
        results = self._results_of(sources)
        if not results or any(map(self._is_carried, results.intersection(bad))):
            return Fate.KEPT
        are_finite = results.isdisjoint(bad)
        choices = self.decided_by(sources) if are_finite else self._that_have_worked(bad, values, gradients)
        if not (are_finite or choices):
            return Fate.KEPT
        is_later = any(loop_depth(node.site) < depth for node in choices)
        return Fate.DISCARDED_AFTER_A_LOOP if is_later else Fate.DISCARDED

    def _that_have_worked(self, bad: Collection[int], values: list[int], gradients: list[int] | None) -> list[Node]:
        choices = self.decided_by(gradients or values)
        if gradients and self._results_of(gradients).isdisjoint(bad):
            # None of the gradient's NaN has come out, so a test of the loss alone will do, if it chooses the update.
            updated = self._reached(gradients)
            choices += [node for node in self.decided_by(values) if node.outs[0] in updated]
        return [node for node in choices if (made := self._results_of(node.outs)) and made.isdisjoint(bad)]

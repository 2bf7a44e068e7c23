"""Whether a compiled call has thrown a NaN away, judged by which of its results are finite.

    finite = jnp.isfinite(grads).all()
    params = jnp.where(finite, params - rate * grads, params)    # a loss scaler discards the step

    accept = jnp.log(uniform) < new_density - old_density        # a NaN fails any comparison,
    position = jnp.where(accept, proposal, position)             # so a sampler rejects that proposal

Such a call may still return the NaN for the record, as its loss or as the rejected proposal. The program shows which
results come from the *choice*, which is a `select_n` or a `cond`, and their values show whether it has kept the NaN
out.
"""

import enum
import math
from collections.abc import Collection, Iterable

from ..._calls.call import TracedCall
from ..._jax.arrays import is_inexact
from ..._jaxpr.finiteness import NAN, Finiteness, worst
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.observe import loop_depth
from ..._jaxpr.rewrite.side_effects import PASS_THROUGH
from ..._jaxpr.sites import LOOPS


class Fate(enum.Enum):
    """What a call has done with a NaN."""

    KEPT = enum.auto()
    DISCARDED = enum.auto()
    # The NaN may stay in a loop's state, while the call returns an earlier state, such as the best one so far.
    ONLY_HIDDEN = enum.auto()
    # A whole inner loop was discarded, as a sampler rejects a trajectory. Many failures in a row are normal there.
    DISCARDED_AFTER_A_LOOP = enum.auto()


class Choices:
    """Finds the choices in one program that can throw a NaN away.

    Unless a method says otherwise, it follows a value within one iteration of each loop, and not into the next. A value
    is called *spoiled* if it is computed from the NaN.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def _stays_in_the_step(self, node: Node) -> bool:
        """False for a link that carries a value from the end of a loop's body back to its start."""
        # Slots are numbered in the order of the program, so only such a link leads to a slot that was made earlier.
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
        return self.graph.copied_from(slot) in self.graph.constants

    def _outcomes_of_tests(self, spoiled: set[int]) -> set[int]:
        """The booleans and counters that come from testing whether a spoiled value is finite, or equal to itself."""
        graph = self.graph

        def is_test(node: Node) -> bool:
            return node.name == "is_finite" or (node.name in ("ne", "eq") and node.ins[0] == node.ins[1])

        def is_logic(node: Node) -> bool:
            return self._stays_in_the_step(node) and not any(is_inexact(graph.avals[slot]) for slot in node.outs)

        return graph.downstream(
            (node.outs[0] for node in graph.nodes if is_test(node) and node.ins[0] in spoiled), is_logic
        )

    def has_any(self) -> bool:
        """Whether the program has a choice outside the functions that it differentiates."""
        choices = (node for node in self.graph.nodes if node.name == "select_n" or node.site.name == "cond")
        return any(not node.site.differentiated for node in choices)

    def decided_by(self, slots: Iterable[int]) -> list[Node]:
        """The choices whose predicate comes from some values, and that have an alternative free of them."""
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
            # Choosing a constant after a comparison is a relu or a mask. It doesn't go back to an old state.
            is_way_back = clean and (node.ins[0] in outcomes or not all(map(self._is_constant, clean)))
            if is_way_back and not node.site.differentiated:
                found.append(node)
        return found

    def _passes_a_nan(self, node: Node) -> bool:
        return any(is_inexact(self.graph.avals[slot]) for slot in node.outs)

    def reached_by_a_nan(self, slots: Iterable[int]) -> set[int]:
        """The values that a NaN in some others can get into, also in later iterations. A comparison stops it."""
        return self.graph.downstream(slots, self._passes_a_nan)

    def _lasts_in_a_loop(self, ends: list[int], sources: list[int], choices: list[Node]) -> bool:
        """Whether the NaN gets around the choices into a loop's state, stays there, and reaches one of `ends`.

        That happens if a step keeps the old parameters, but not Adam's old moments.
        """
        graph, chosen = self.graph, {node.outs[0] for node in choices}
        loops = {outer.path for node in choices for outer in node.site.lineage[1:]}

        def goes_past(node: Node) -> bool:
            return self._passes_a_nan(node) and chosen.isdisjoint(node.outs) and not node.name.startswith(PASS_THROUGH)

        def in_this_step(node: Node) -> bool:
            return goes_past(node) and (self._stays_in_the_step(node) or node.site.path not in loops)

        for node in graph.search(sources, True, in_this_step):
            if goes_past(node) and not in_this_step(node):
                later = graph.downstream(
                    node.outs, lambda other: in_this_step(other) or other.name.startswith(PASS_THROUGH)
                )
                if node.ins[0] in later and not later.isdisjoint(ends):
                    return True
        return False

    def fate(self, bad: Collection[int], values: list[int], gradients: list[int] | None = None, depth: int = 0) -> Fate:
        """What has become of a NaN in some values, and in the gradients that come from them.

        Args:
            bad: The positions of the call's results that are not finite.
            values: The slots that hold the NaN, such as a loss.
            gradients: The slots of their gradients.
            depth: The number of loops around the values.
        """
        sources, outputs = [*values, *(gradients or ())], self.graph.outputs
        choices, reached = self.decided_by(sources), self.reached_by_a_nan(sources)
        if any(outputs[i] in reached for i in bad):
            choices = self._choices_that_worked(bad, values, gradients)
            if not choices or self._lasts_in_a_loop([outputs[i] for i in bad], sources, choices):
                return Fate.KEPT
        elif reached.isdisjoint(outputs) and not any(self._results_of(node.outs) for node in choices):
            return Fate.KEPT  # no result can show the NaN: an accuracy, say, is finite whatever it comes from
        if any(loop_depth(node.site) < depth for node in choices):
            return Fate.DISCARDED_AFTER_A_LOOP
        return Fate.ONLY_HIDDEN if depth and self._lasts_in_a_loop(sources, sources, choices) else Fate.DISCARDED

    def _choices_that_worked(self, bad: Collection[int], values: list[int], gradients: list[int] | None) -> list[Node]:
        """The choices that the NaN has decided, and from which only finite results come."""
        choices, avals = self.decided_by(gradients or values), self.graph.avals
        if gradients and self._results_of(gradients).isdisjoint(bad):
            # None of the gradient's NaN has come out, so a test of the loss alone will do, if it chooses the update.
            updated = self._reached(gradients)
            choices += [node for node in self.decided_by(values) if node.outs[0] in updated]
        if gradients:  # a choice that is smaller than the gradient only cleans a metric, and discards no step
            shapes = [avals[slot].shape for slot in gradients if is_inexact(avals[slot])]
            choices = [node for node in choices if avals[node.outs[0]].size >= max(map(math.prod, shapes), default=0)]
        return [node for node in choices if (made := self._results_of(node.outs)) and made.isdisjoint(bad)]


def without_passed_nans(
    traced: TracedCall, watched: dict[int, Finiteness], failing: Collection[int]
) -> dict[int, Finiteness]:
    """The `failing` results that no NaN in the call's inputs can reach. If there is none, all that are `watched`."""
    choices = Choices(graph := Graph(traced.jaxpr))
    reached = choices.reached_by_a_nan(slot for slot, x in zip(graph.inputs, traced.values) if worst(x) == NAN)
    return {i: watched[i] for i in failing if graph.outputs[i] not in reached} or watched

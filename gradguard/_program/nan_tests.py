"""Whether a program tests for the NaN that one of its values may hold, and what it then does.

    finite = jnp.isfinite(grads).all()
    params = jnp.where(finite, params - rate * grads, params)    # a loss scaler discards the step

    accept = jnp.log(uniform) < new_density - old_density        # a NaN fails any comparison,
    position = jnp.where(accept, proposal, position)             # so a sampler rejects that proposal

This reads only the program's structure, so it says what *may* happen. What did happen is for its caller to watch.
"""

import enum
from collections.abc import Iterable, Iterator

from . import source
from .functions import stack
from .graph import Graph, Node, is_inexact
from .local import PASS_THROUGH
from .observe import loop_depth
from .sites import LOOPS, MOVES, Site

TESTING_FUNCTIONS = frozenset({"isfinite", "is_finite", "isnan", "isinf", "nan_to_num"})
# JAX's other functions test for NaN only to pass it on, as `logaddexp` and `sort` do.
_DECIDING_FUNCTIONS = TESTING_FUNCTIONS | {"where", "_where", "select", "select_n", "cond", "switch", "not_equal"}


class Handling(enum.IntEnum):
    """What a program does about a NaN, from the least to the most."""

    NONE = 0
    TESTED = 1  # it looks for one, and may do anything then, such as return a flag
    DISCARDED = 2  # it chooses another value
    DISCARDED_LATER = 3  # the same, but with a loop between, so that many failures in a row mean nothing


def _is_the_programs_own(site: Site) -> bool:
    """Whether an operation is a decision of the user's or a library's, outside of any loss."""
    if "jvp(" in site.transforms:
        return False
    called = None
    for function in stack(site):
        if not source.is_jax(function.file):
            return not source.is_machinery(function.file) and called in (None, *_DECIDING_FUNCTIONS)
        if not source.only_dispatches(function.file):
            called = function.name
    return called in (None, *_DECIDING_FUNCTIONS)


class NanTests:
    """Those of one program. A value is followed within one iteration of each loop, and not into the next."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def _stays_in_the_step(self, node: Node) -> bool:
        """Slots are numbered as they are made, so only a link back to a loop's start has an earlier one for its end."""
        if not node.link or node.site.name not in LOOPS or node.ins[0] < node.outs[0]:
            return True
        return not any(other.ins[0] < node.outs[0] for other in self._graph.producers[node.outs[0]])

    def _tests(self, spoiled: set[int]) -> Iterator[Node]:
        for node in self._graph.nodes:
            is_test = node.name == "is_finite" or (node.name in ("ne", "eq") and node.ins[0] == node.ins[1])
            if is_test and node.ins[0] in spoiled and _is_the_programs_own(node.site):
                yield node

    def _choices(self, spoiled: set[int]) -> Iterator[tuple[Node, list[int]]]:
        """Each select or branch that a spoiled value decides, with the alternatives that are clean."""
        graph = self._graph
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
            if clean and _is_the_programs_own(node.site):
                yield node, clean

    def _is_constant(self, slot: int) -> bool:
        while (makers := self._graph.producers.get(slot)) and makers[0].name in MOVES and makers[0].ins:
            slot = makers[0].ins[0]
        return slot in self._graph.constants

    def has_any(self) -> bool:
        """Whether the program has a test for NaN, or a choice that any value decides."""
        everything = set(range(len(self._graph.avals)))
        decisions = (node for node in self._graph.nodes if node.name == "select_n" or node.site.name == "cond")
        return any(self._tests(everything)) or any(_is_the_programs_own(node.site) for node in decisions)

    def _reaches_the_next_step(self, slots: list[int], choices: list[Node]) -> bool:
        """Whether some array that a loop carries gets the NaN all the same, as an optimizer's state may.

        A scalar is let off, since that is mostly a sum for the log.
        """
        graph, chosen = self._graph, {node.outs[0] for node in choices}
        loops = {outer.path for node in choices for outer in node.site.lineage[1:]}

        def passes_a_nan(node: Node) -> bool:
            is_float = any(is_inexact(graph.avals[slot]) for slot in node.outs)
            return is_float and chosen.isdisjoint(node.outs) and not node.name.startswith(PASS_THROUGH)

        for node in graph.search(slots, True, lambda node: self._stays_in_the_step(node) and passes_a_nan(node)):
            goes_back = not self._stays_in_the_step(node) and node.site.path in loops
            if goes_back and passes_a_nan(node) and graph.avals[node.outs[0]].size > 1:
                return True
        return False

    def handling(self, slots: Iterable[int], depth: int | None = None) -> Handling:
        """What becomes of a NaN in some values, which are made inside `depth` loops.

        Without that, they are results of the whole program, which a loop may have collected from many steps.
        """
        graph, slots = self._graph, list(slots)
        spoiled = graph.downstream(slots, self._stays_in_the_step)
        tests = list(self._tests(spoiled))

        def is_logic(node: Node) -> bool:
            return self._stays_in_the_step(node) and not any(is_inexact(graph.avals[slot]) for slot in node.outs)

        outcomes = graph.downstream((node.outs[0] for node in tests), is_logic)
        # A comparison with a constant for its alternative is a relu or a mask, and not a way back to an old state.
        choices = [
            node
            for node, clean in self._choices(spoiled)
            if node.ins[0] in outcomes or not all(map(self._is_constant, clean))
        ]
        if not choices:
            return Handling.TESTED if tests else Handling.NONE
        outermost = min(loop_depth(node.site) for node in choices)
        if depth is None:
            return Handling.DISCARDED_LATER if outermost else Handling.DISCARDED
        if outermost < depth:
            return Handling.DISCARDED_LATER
        return Handling.NONE if self._reaches_the_next_step(slots, choices) else Handling.DISCARDED

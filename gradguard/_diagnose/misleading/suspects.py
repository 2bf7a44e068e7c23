"""The decisions at which a loss may jump again and again as the leaves move, and what each of them stands for.

One threshold makes one jump, and the gradient is right beside it. It takes a decision at every time step, or for every
sample or cell, for the jumps to add up to a slope. Only the jaxpr and its inputs are read here, and nothing is run.
"""

import functools
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Node
from ..._jaxpr.identify.functions import is_inside
from ..._jaxpr.observe import loop_depth
from ..._jaxpr.sites import LOOPS, MOVES, PRODUCTS, Site, all_sites, bodies
from ..._report.evidence.misleading import Switch
from ..._report.evidence.wrong import Decision
from ..two_points.decisions import ORDERINGS, Decisions

MANY = 32  # samples, cells, or runs of one line. A line that runs this often is in a loop over time, not over layers.
_RANDOM = frozenset({"random_bits", "threefry2x32", "rng_bit_generator"})
_LOGS = frozenset({"log", "log1p"})
_PRODUCTS = PRODUCTS | {"mul"}
_COPIES = MOVES | {"link", "select_n"}
_LINEAR = _COPIES | {"add", "neg", "reduce_sum", "sub"}
_LOOKED_AT = 4096  # entries of an input, to tell samples from a grid


class SwitchSuspect(NamedTuple):
    """What a decision stands for, and the operation to show for it."""

    switch: Switch
    site: Site


def suspects_among(decisions: Decisions) -> dict[Node, SwitchSuspect]:
    """The suspects among `decisions.nodes`, to which the tests of rejection loops are added."""
    reader, found = _DecisionReader(decisions), {}
    for node in decisions.nodes:
        if decisions.kind(node) != Decision.KINK and (suspect := reader.suspect(node)):
            found[node] = suspect
    for test in reader.rejection_tests():
        # Holding the result of a loop's test, as that of a step function is held, holds the number of its iterations.
        decisions.kinds[test.site.path] = Decision.STEP
        decisions.nodes.append(test)
        found[test] = SwitchSuspect(Switch.ACCEPTANCE, test.site)
    if _has_score_term(decisions, [node for node in found if found[node].switch is not Switch.TIME]):
        return {node: suspect for node, suspect in found.items() if suspect.switch is Switch.TIME}
    return found


class _DecisionReader:
    """Tells what decisions stand for. Each of its searches through the whole graph is made once, if it is needed."""

    def __init__(self, decisions: Decisions) -> None:
        self._decisions, self._graph = decisions, decisions.graph
        self._repeats = Counter(tuple(node.site.frames) for node in decisions.nodes)
        self._links = [node for node in self._graph.nodes if node.link and node.site.name in LOOPS]
        self._before_a_loop = self._graph.upstream(link.ins[0] for link in self._links)

    def suspect(self, node: Node) -> SwitchSuspect | None:
        is_step = self._decisions.kind(node) == Decision.STEP
        tests = [node] if is_step else [test for test in self._decisions.tests(node) if _is_threshold(test)]
        if not tests or self._is_jaxs_own(node, tests) or not (switch := self._switch(node, tests)):
            return None
        if switch is Switch.TIME:
            return SwitchSuspect(switch, node.site)
        # A decision that is taken behind a `stop_gradient`, as for a pseudo-label, is meant to have no slope.
        if not any(self._reads(test, self._unstopped) for test in tests):
            return None
        is_on_one_line = len({test.site.line for test in tests}) == 1
        return SwitchSuspect(switch, tests[0].site if is_on_one_line else node.site)

    def _switch(self, node: Node, tests: list[Node]) -> Switch | None:
        shape = max((self._graph.avals[test.outs[0]].shape for test in tests), key=np.prod)
        is_repeated = loop_depth(node.site) or self._repeats[tuple(node.site.frames)] >= MANY
        is_many = np.prod(shape) >= MANY

        def tests_read(slots: set[int]) -> bool:
            return any(self._reads(test, slots) for test in tests)

        if not (is_repeated and tests_read(self._fresh_noise)):
            if is_repeated and (not is_many or not loop_depth(node.site) or tests_read(self._carried)):
                return Switch.TIME
            # A schedule, such as `times > start`, may be computed beforehand for all steps.
            is_schedule = not is_many or (len(shape) == 1 and not tests_read(self._noise))
            if not is_repeated and node.outs[0] in self._before_a_loop and is_schedule:
                return Switch.TIME
            if not is_many:
                return None
        if node.name == "scatter-add" or any(test.name not in ORDERINGS | {"sign"} for test in tests):
            return Switch.BIN
        if not tests_read(self._noise):
            return Switch.EDGE
        # A chain's next test starts from what this one has chosen.
        kind = self._decisions.kind(node)
        later = self._graph.search(node.outs, forward=True) if is_repeated and kind == Decision.BRANCH else ()
        is_chain = any(other.name == tests[0].name and other.site.frames == tests[0].site.frames for other in later)
        return Switch.ACCEPTANCE if is_chain or kind == Decision.INDEX else Switch.THRESHOLD

    def _is_jaxs_own(self, node: Node, tests: list[Node]) -> bool:
        """Whether it is all inside a function of JAX's that has a slope, like `elu` and `interp`, which don't jump."""
        call = _jax_call(node.site)
        return call in self._calls_with_a_slope and all(_jax_call(test.site) is call for test in tests)

    def rejection_tests(self) -> list[Node]:
        """The comparisons of new random draws by which the leaves decide when a `while` loop ends."""
        decisions, used = self._decisions, self._graph.upstream(self._graph.outputs[:1])
        loops = [link for link in self._links if link.site.name == "while" and link.outs[0] in used]
        tests = dict.fromkeys(test for link in loops for test in decisions.tests(link) if test.name in ORDERINGS)
        return [test for test in tests if self._reads(test, self._fresh_noise) and not test.site.in_sampler]

    @staticmethod
    def _reads(node: Node, slots: set[int]) -> bool:
        return not slots.isdisjoint(node.ins)

    @functools.cached_property
    def _unstopped(self) -> set[int]:
        """The slots that depend on the leaves other than through a `stop_gradient`."""
        leaves = [self._graph.inputs[i] for i in self._decisions.wrt]
        return self._graph.downstream(leaves, lambda node: node.name != "stop_gradient")

    @functools.cached_property
    def _calls_with_a_slope(self) -> set[Site]:
        graph = self._graph
        leaves = [graph.inputs[i] for i in self._decisions.wrt]
        nodes = [node for node in graph.search(leaves, True, graph.smooth) if graph.smooth(node)]
        return {call for node in nodes if node.name not in _COPIES and (call := _jax_call(node.site))}

    @functools.cached_property
    def _carried(self) -> set[int]:
        """The slots that depend on a floating-point carry, which a loop's body links back to an earlier slot."""
        carries = [link.outs[0] for link in self._links if link.ins[0] > link.outs[0]]
        return self._graph.downstream(slot for slot in carries if is_inexact(self._graph.avals[slot]))

    @functools.cached_property
    def _noise(self) -> set[int]:
        """The slots that depend on random draws: the program's own, or those that it is given."""
        graph, decisions = self._graph, self._decisions
        inputs = enumerate(zip(graph.inputs, decisions.traced.values))
        given = [slot for i, (slot, value) in inputs if i not in decisions.wrt and _looks_random(value)]
        return graph.downstream([*given, *(node.outs[0] for node in graph.nodes if node.name in _RANDOM)])

    @functools.cached_property
    def _fresh_noise(self) -> set[int]:
        """The slots that depend on a draw that is new in each iteration of a loop."""
        graph, perturbed = self._graph, self._decisions.perturbed
        draws, rows = [], []
        for node in graph.nodes:
            if node.name in _RANDOM:
                draws.append(node)
            elif not node.ins or node.ins[0] not in self._noise:
                continue
            elif node.name in ("dynamic_slice", "gather", "slice") and node.ins[0] not in perturbed:
                draws.append(node)
            elif node.link and graph.avals[node.ins[0]].ndim > graph.avals[node.outs[0]].ndim:  # a row for a `scan`
                rows.append(node)
        repeats = Counter(tuple(node.site.frames) for node in draws)
        draws = [node for node in draws if loop_depth(node.site) or repeats[tuple(node.site.frames)] >= MANY]
        return graph.downstream(node.outs[0] for node in draws + rows)


def _looks_random(value: Any) -> bool:
    """Whether an entry says little about the next one, unlike in a grid or an image."""
    if not is_inexact(value) or np.size(value) < MANY:
        return False
    # Comparing whole rows too keeps the coordinates of a list of points from looking random.
    entries = np.real(np.asarray(value.reshape(-1)[:_LOOKED_AT])).astype(float)
    lags = [lag for lag in (1, value.shape[-1]) if 2 * lag <= len(entries)]
    with np.errstate(all="ignore"):
        return all(np.mean((entries[lag:] - entries[:-lag]) ** 2) > entries.var() for lag in lags)


def _is_threshold(test: Node) -> bool:
    """A cast to an integer has one at each whole number. `argmax` and `top_k` of floats have none."""
    return test.name in ORDERINGS or test.name == "convert_element_type" or is_inside(test.site, "jax", "searchsorted")


def _jax_call(site: Site) -> Site | None:
    """The outermost call of one of JAX's own functions that a site is in."""
    return next((outer for outer in reversed(site.lineage) if outer.jax_function), None)


def _has_score_term(decisions: Decisions, suspects: list[Node]) -> bool:
    """Whether the loss multiplies the outcome of a draw by a log-probability, as a policy gradient does.

    Such a loss is only a surrogate. Its gradient is meant to be that of the expected reward, and not its own slope.
    """
    if not suspects:
        return False
    graph = decisions.graph

    def takes_a_log(node: Node) -> bool:
        is_sealed = not node.link and bodies(node.site.eqn)
        inside = all_sites(bodies(node.site.eqn)[0].jaxpr) if is_sealed else ()
        return node.name in _LOGS or any(site.name in _LOGS for site in inside)

    outcomes = [test.outs[0] for node in suspects for test in [*decisions.tests(node), node]]
    decided = graph.downstream(outcomes)
    deciding = graph.upstream(outcomes)
    moved = graph.downstream(graph.inputs[i] for i in decisions.wrt if graph.inputs[i] in deciding)
    logs = [node.outs[0] for node in graph.nodes if not moved.isdisjoint(node.ins) and takes_a_log(node)]
    scores = graph.downstream(logs, lambda node: node.name in _LINEAR) & decisions.reached
    products = [node.ins for node in graph.nodes if node.name in _PRODUCTS and node.outs[0] in decisions.reached]
    return any(a in scores and b in decided for operands in products for a, b in (operands, operands[::-1]))

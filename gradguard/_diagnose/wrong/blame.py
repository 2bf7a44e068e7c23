"""Verify a loss's gradient, and find the custom rule or the solve that makes it wrong."""

from collections.abc import Callable, Sequence

from ..._program import compat
from ..._program.calls import Traced
from ..._program.graph import Graph, Node
from ..._program.interpreter import has_user_rule
from ..._program.observe import loop_depth
from ..._program.sites import CUSTOM, SEALED
from ..._report.evidence import NotConfirmed, WrongGradient, WrongRule, WrongSolve
from ..._verify import Code, Verification, deliberate_sites
from .rules import RuleTests, slopes_of
from .solvers import blame_solver, is_solver

# How many calls of a rule in a loop are tested at first, and then if those are right. Most wrong rules are wrong at
# every call; one that is wrong only in some range needs many.
FEW, MANY = 12, 4096

# With these outcomes, a kink or chaos elsewhere may be hiding a wrong rule from the test of the whole.
_MAY_HIDE_A_RULE = (Code.STOPPED, Code.NOISY, Code.EDGE, Code.KINK, Code.JUMP)

_Test = Callable[[Node], WrongRule | WrongSolve | None]


def wrong_gradients(traced: Traced, wrt: Sequence[int], result: Verification) -> list[WrongGradient | NotConfirmed]:
    """For a loss whose gradient is finite, with the `result` of testing its formula."""
    if result.ok:
        return []
    wrong = [name for name, leaf in result.leaves.items() if leaf.code == Code.WRONG]
    if not wrong:
        if int(result.code) in _MAY_HIDE_A_RULE and (found := _Suspects(traced, wrt).blame(thorough=False)):
            return list(found)
        doubtful = [name for name, leaf in result.leaves.items() if leaf.code != Code.RIGHT]
        return [NotConfirmed(doubtful, result.verdict, result.reason)]

    worst = max(wrong, key=lambda name: result.leaves[name].error)
    slopes = worst, slopes_of(result, worst)
    blamed: list[WrongGradient | NotConfirmed] = []
    for found in _Suspects(traced, wrt).blame(thorough=True):
        leaves = [name for name in wrong if name in found.leaves]
        blamed.append(WrongGradient(leaves or wrong, found.culprit, slopes))
    return blamed or [WrongGradient(wrong, None, slopes)]


class _Suspects:
    """The operations between the leaves and the loss, but for those whose derivative is meant to differ."""

    def __init__(self, traced: Traced, wrt: Sequence[int]) -> None:
        self._traced, self._wrt = traced, wrt
        self._graph = graph = Graph(traced.jaxpr, SEALED)
        self._perturbed = graph.downstream((graph.inputs[i] for i in wrt), graph.smooth)
        used = graph.upstream(graph.outputs[:1])
        deliberate = {site.path for site, _ in deliberate_sites(traced.jaxpr, wrt)}
        self._nodes = []
        for node in graph.nodes:
            is_live = not self._perturbed.isdisjoint(node.ins) and not used.isdisjoint(node.outs)
            if is_live and not node.link and node.site.path not in deliberate:
                self._nodes.append(node)

    def blame(self, thorough: bool) -> list[WrongGradient]:
        """From the first round of tests that finds anything. Unless `thorough`, there is only one round."""
        rounds = self._rounds()
        for nodes, test in rounds if thorough else rounds[:1]:
            found: dict[object, WrongGradient] = {}
            for node in nodes:
                function = compat.custom_name(node.site.eqn) if node.name in CUSTOM else node.name
                if (node.site.line, function) not in found and (culprit := test(node)):
                    found[node.site.line, function] = WrongGradient(self._leaves_before(node), culprit, None)
            if found:
                return list(found.values())
        return []

    def _rounds(self) -> list[tuple[list[Node], _Test]]:
        """The likeliest and cheapest tests come first."""
        solves = [node for node in self._nodes if is_solver(node.site)]
        calls = [node for node in self._nodes if node.name in CUSTOM and not is_solver(node.site)]
        users = [node for node in calls if has_user_rule(node.site)]
        libraries = [node for node in calls if not has_user_rule(node.site)]
        tests = RuleTests(self._traced, self._graph, self._perturbed)
        return [
            (users, lambda node: tests.blame(node, FEW)),
            ([node for node in users if loop_depth(node.site)], lambda node: tests.blame(node, MANY)),
            (solves, lambda node: blame_solver(self._traced, self._wrt, node, self._perturbed)),
            (libraries, lambda node: tests.blame(node, FEW)),
        ]

    def _leaves_before(self, node: Node) -> list[str]:
        before = self._graph.upstream(node.ins, self._graph.smooth)
        return [str(self._traced.names[i]) for i in self._wrt if self._graph.inputs[i] in before]

"""Find what makes a loss's gradient wrong: a custom rule, an index, a tie, a guard or a solve."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from ..._calls.call import Traced
from ..._jax.custom_rules import custom_name
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.interpreter import has_user_rule
from ..._jaxpr.observe import loop_depth
from ..._jaxpr.sites import CUSTOM, SEALED
from ..._replay.unsharded import ASSUMED_EQUAL, ONE_SIDED
from ..._report import Frame
from ..._report.evidence import NotConfirmed, WrongGradient, WrongRule, WrongSolve
from ..._report.evidence.wrong import Unconverged, UnequalShards, WrongValue
from ..._verify import Code, Verification, deliberate_sites
from ..two_points.decisions import Decisions
from .entries import worst_entry
from .guards import narrow_guards
from .indices import Indices
from .rules import RuleTests, slopes_of
from .shards import blame_unequal_shards
from .solvers import blame_solver, is_solver
from .ties import Ties
from .unconverged import blame_convergence

# How many calls of a rule in a loop are tested at first, and then if those are right. Most wrong rules are wrong at
# every call; one that is wrong only in some range needs many.
FEW, MANY = 12, 4096

# With these outcomes, a solver, a kink or chaos elsewhere may be hiding a wrong rule from the test of the whole.
_MAY_HIDE_A_RULE = (Code.SOLVER, Code.STOPPED, Code.NOISY, Code.EDGE, Code.KINK, Code.JUMP, Code.CHAOS)
# With these, the finest steps may have stayed inside a narrow guard.
_MAY_HIDE_A_GUARD = (Code.RIGHT, Code.NOISY, Code.KINK, Code.JUMP)
_MOST_LEAVES = 8  # of the wrong ones, for which an index or a tie is looked for; each takes a bisection

_Test = Callable[[Node], WrongRule | WrongValue | WrongSolve | Unconverged | UnequalShards | None]


def wrong_gradients(traced: Traced, wrt: Sequence[int], result: Verification) -> list[WrongGradient | NotConfirmed]:
    """For a loss whose gradient is finite, with the `result` of testing its formula."""
    positions = {str(traced.names[i]): i for i in wrt}
    codes = {name: int(leaf.code) for name, leaf in result.leaves.items()}
    decisions = Decisions(traced, wrt)
    if wrong := [name for name, code in codes.items() if code in (Code.WRONG, Code.OTHER_VALUE)]:
        wrong.sort(key=lambda name: -float(result.leaves[name].error))
        return list(_blame(decisions, {name: positions[name] for name in wrong}, result))

    suspects = _Suspects(traced, wrt)
    if found := suspects.users_rules(thorough=False) if int(result.code) in _MAY_HIDE_A_RULE else suspects.values():
        return list(found)
    guards = narrow_guards(decisions, [positions[name] for name, code in codes.items() if code in _MAY_HIDE_A_GUARD])
    if guards or result.ok:
        return list(guards)
    doubtful = [name for name, code in codes.items() if code != Code.RIGHT]
    place = None
    if int(result.code) in (Code.KINK, Code.JUMP):
        position = positions[max(codes, key=codes.__getitem__)]
        if entry := worst_entry(traced, position, result):
            place = Ties(decisions, [position]).true_kink(entry)
    return [NotConfirmed(doubtful, result.verdict, result.reason, place, did_not_run=int(result.code) == Code.NO_VALUE)]


def _blame(decisions: Decisions, wrong: Mapping[str, int], result: Verification) -> list[WrongGradient]:
    """`wrong` has the position of each wrong leaf, from the worst on."""
    suspects = _Suspects(decisions.traced, decisions.wrt)
    blamed: list[WrongGradient] = []

    def unexplained() -> dict[str, int]:
        explained = {name for found in blamed for name in found.leaves}
        return {name: position for name, position in wrong.items() if name not in explained}

    def among_the_wrong(found: WrongGradient) -> WrongGradient:
        """A rule knows only which leaves come before it."""
        names = [name for name in wrong if name in found.leaves] or list(wrong)
        in_order = [name for name in result.leaves if name in names]
        return dataclasses.replace(found, leaves=in_order, worst=(names[0], slopes_of(result, names[0])))

    blamed += map(among_the_wrong, suspects.users_rules(thorough=True))
    blamed += map(among_the_wrong, suspects.unequal_shards())
    if changed := [name for name in unexplained() if result.leaves[name].code == Code.OTHER_VALUE]:
        blamed.append(WrongGradient(changed, None, None, changes_value=True))
    blamed += _without_rules(decisions, unexplained(), result)
    if unexplained():
        blamed += map(among_the_wrong, suspects.solves_and_libraries())
    if rest := unexplained():
        blamed.append(among_the_wrong(WrongGradient(list(rest), None, None, suspects.has_users_rules)))
    return blamed


def _without_rules(decisions: Decisions, wrong: Mapping[str, int], result: Verification) -> list[WrongGradient]:
    """The indices and the ties that are to blame, each with its leaves."""
    names = list(wrong)[:_MOST_LEAVES]
    moving = [wrong[name] for name in names]
    indices, ties = Indices(decisions, moving), Ties(decisions, moving)
    found: dict[Sequence[Frame], WrongGradient] = {}
    for name in names:
        entry, slopes = worst_entry(decisions.traced, wrong[name], result), slopes_of(result, name)
        if entry is None:
            continue
        for culprit in indices.blame(entry, slopes) or ties.blame(entry, slopes):
            key = tuple(culprit.place.frames[:1])
            first = found.get(key, WrongGradient([], culprit, (name, slopes)))
            found[key] = dataclasses.replace(first, leaves=[*first.leaves, name])
    for key, each in found.items():
        if each.leaves == names:  # it explains every leaf that was tried, and so stands for the others too
            found[key] = dataclasses.replace(each, leaves=list(wrong))
    return list(found.values())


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
        self._tests = RuleTests(traced, graph, self._perturbed)
        calls = [node for node in self._nodes if node.name in CUSTOM and not is_solver(node.site)]
        self.has_users_rules = any(has_user_rule(node.site) for node in calls)
        # These two fail a test on their own even in a healthy program.
        self._assumed_equal = [node for node in calls if ASSUMED_EQUAL in node.site.transforms]
        self._one_sided = [node for node in calls if ONE_SIDED in node.site.transforms]
        self._calls = [node for node in calls if node not in self._assumed_equal + self._one_sided]

    def users_rules(self, thorough: bool) -> list[WrongGradient]:
        """If `thorough`, rules in loops that are right at a few calls are tested at many."""
        users = [node for node in self._calls if has_user_rule(node.site)]
        found = self._blame(users, lambda node: self._tests.blame(node, FEW))
        if found or not thorough:
            return found
        in_loops = [node for node in users if loop_depth(node.site)]
        return self._blame(in_loops, lambda node: self._tests.blame(node, MANY))

    def values(self) -> list[WrongGradient]:
        """In the loss as a whole, a rule's wrong value can hide behind what the other parameters do to that."""
        users = [node for node in self._calls if has_user_rule(node.site)]
        return self._blame(users, lambda node: self._tests.blame(node, FEW, slopes=False))

    def unequal_shards(self) -> list[WrongGradient]:
        return self._blame(self._assumed_equal, lambda node: blame_unequal_shards(self._traced, node.site))

    def solves_and_libraries(self) -> list[WrongGradient]:
        """These are the least likely suspects, and the dearest to test."""
        solves = [node for node in self._nodes if is_solver(node.site)]
        libraries = [node for node in self._calls if not has_user_rule(node.site)]
        found = self._blame(self._nodes, lambda node: blame_convergence(self._traced, self._wrt, node.site))
        found = found or self._blame(solves, lambda node: blame_solver(self._traced, self._wrt, node, self._perturbed))
        found = found or self._blame(self._one_sided, lambda node: self._tests.blame(node, FEW))
        return found or self._blame(libraries, lambda node: self._tests.blame(node, FEW))

    def _blame(self, nodes: Sequence[Node], test: _Test) -> list[WrongGradient]:
        found: dict[object, WrongGradient] = {}
        for node in nodes:
            function = custom_name(node.site.eqn) if node.name in CUSTOM else node.name
            if (node.site.line, function) not in found and (culprit := test(node)):
                found[node.site.line, function] = WrongGradient(self._leaves_before(node), culprit, None)
        return list(found.values())

    def _leaves_before(self, node: Node) -> list[str]:
        before = self._graph.upstream(node.ins, self._graph.smooth)
        return [str(self._traced.names[i]) for i in self._wrt if self._graph.inputs[i] in before]

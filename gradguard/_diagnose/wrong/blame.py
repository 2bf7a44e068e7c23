"""From the verifier's verdicts on a loss to evidence of what makes its gradient wrong."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from ..._calls.call import TracedCall
from ..._jax.custom_rules import custom_name
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.interpreter import has_user_rule
from ..._jaxpr.observe import loop_depth
from ..._jaxpr.sites import CUSTOM, SEALED, Site
from ..._replay.unsharded import ASSUMED_EQUAL, ONE_SIDED
from ..._report import Frame
from ..._report.evidence.verify import DeliberateChange, VerdictCode
from ..._report.evidence.wrong import CutDerivative, NotConfirmed, WrongGradient, WrongOperation, WrongRule
from ..._report.messages.verify import deliberate_changes, reason_for, verdict_for
from ..._verify.deliberate import deliberate_sites
from ..._verify.result import Verification
from ..two_points.decisions import Decisions
from .callbacks import CallbackExperiments
from .entries import worst_entry
from .guards import narrow_guards
from .indices import IndexExperiments
from .operations import OperationExperiments
from .rules import RuleTests, slopes_of
from .shards import blame_unequal_shards
from .solvers import blame_convergence, is_solver
from .ties import TieExperiments

# How many calls of a rule in a loop are tested at first, and then if those are right. Most wrong rules are wrong at
# every call; one that is wrong only in some range needs many.
FEW, MANY = 12, 4096

# With these outcomes, a solver, a kink or chaos elsewhere may be hiding a wrong rule from the test of the whole.
_MAY_HIDE_A_RULE = (
    VerdictCode.SOLVER,
    VerdictCode.STOPPED,
    VerdictCode.NOISY,
    VerdictCode.EDGE,
    VerdictCode.KINK,
    VerdictCode.JUMP,
    VerdictCode.CHAOS,
)
# With these, the finest steps may have stayed inside a narrow guard.
_MAY_HIDE_A_GUARD = (VerdictCode.RIGHT, VerdictCode.NOISY, VerdictCode.KINK, VerdictCode.JUMP)
_MOST_LEAVES = 8  # of the wrong ones, whose worst entry is followed; each takes a bisection

_Test = Callable[[Node], WrongOperation | None]
_Experiments = CallbackExperiments | IndexExperiments | TieExperiments | OperationExperiments


def wrong_gradients(traced: TracedCall, wrt: Sequence[int], result: Verification) -> list[WrongGradient | NotConfirmed]:
    """For a loss whose gradient is finite, with the `result` of testing its formula."""
    positions = {str(traced.names[i]): i for i in wrt}
    codes = {name: int(leaf.code) for name, leaf in result.leaves.items()}
    decisions = Decisions(traced, wrt)
    if wrong := [name for name, code in codes.items() if code in (VerdictCode.WRONG, VerdictCode.OTHER_VALUE)]:
        wrong.sort(key=lambda name: -float(result.leaves[name].error))
        blamed = _explain_wrong_leaves(decisions, {name: positions[name] for name in wrong}, result)
        return list(map(_unless_deliberate, blamed))

    suspects = _SuspectOperations(traced, wrt)
    # No leaf is clearly wrong. A rule or a guard may still be, if it is tested by itself.
    found = suspects.users_rules(thorough=False) if int(result.code) in _MAY_HIDE_A_RULE else suspects.rules_values()
    if found := [each for each in found if not _is_a_choice(each)]:
        return list(found)
    guards = narrow_guards(decisions, [positions[name] for name, code in codes.items() if code in _MAY_HIDE_A_GUARD])
    if guards or result.ok:
        return list(guards)
    doubtful = [name for name, code in codes.items() if code != VerdictCode.RIGHT]
    place = None
    if int(result.code) in (VerdictCode.KINK, VerdictCode.JUMP):
        position = positions[max(codes, key=codes.__getitem__)]
        if entry := worst_entry(traced, position, result):
            place = TieExperiments(decisions, [position]).true_kink(entry)
    return [
        NotConfirmed(
            doubtful, result.verdict, result.reason, place, did_not_run=int(result.code) == VerdictCode.NO_VALUE
        )
    ]


def mistaken_rules(traced: TracedCall, wrt: Sequence[int]) -> list[WrongGradient]:
    """The user's rules that are wrong when they are tested by themselves, and not on purpose."""
    return [each for each in _SuspectOperations(traced, wrt).users_rules(thorough=False) if not _is_a_choice(each)]


def _is_a_choice(found: WrongGradient) -> bool:
    return isinstance(found.culprit, WrongRule) and found.culprit.only_copies


def _unless_deliberate(found: WrongGradient) -> WrongGradient | NotConfirmed:
    """The verifier has no way to tell these from a mistake, or can't see them inside a solver."""
    is_meant = _is_a_choice(found) or (isinstance(found.culprit, CutDerivative) and found.culprit.is_meant)
    return as_deliberate(found) if is_meant else found


def as_deliberate(found: WrongGradient) -> NotConfirmed:
    """The warning for a custom rule or a `stop_gradient` that changes the gradient on purpose."""
    assert found.culprit is not None
    change = DeliberateChange.ONLY_A_RULE if _is_a_choice(found) else DeliberateChange.STOP_GRADIENT
    reason = reason_for(VerdictCode.DELIBERATE, deliberate_changes([(change, (), ())]), "")
    return NotConfirmed(found.leaves, verdict_for(VerdictCode.DELIBERATE), reason, found.culprit.place)


def _explain_wrong_leaves(decisions: Decisions, wrong: Mapping[str, int], result: Verification) -> list[WrongGradient]:
    """`wrong` maps the name of each wrong leaf to its position among the inputs. The worst leaf is first."""
    suspects = _SuspectOperations(decisions.traced, decisions.wrt)
    blamed: list[WrongGradient] = []

    def unexplained() -> dict[str, int]:
        explained = {name for found in blamed for name in found.leaves}
        return {name: position for name, position in wrong.items() if name not in explained}

    def among_the_wrong(found: WrongGradient) -> WrongGradient:
        """A faulty operation comes with all leaves that it depends on. Keep those that are wrong."""
        names = [name for name in wrong if name in found.leaves] or list(wrong)
        in_order = [name for name in result.leaves if name in names]
        slopes = slopes_of(result, names[0], decisions.traced.values[wrong[names[0]]])
        return dataclasses.replace(found, leaves=in_order, worst=(names[0], slopes))

    def by_entry(*experiments: _Experiments) -> list[WrongGradient]:
        return _by_entry(decisions.traced, experiments, unexplained(), result)

    traced, moving = decisions.traced, list(wrong.values())[:_MOST_LEAVES]
    # This comes first, since a fault in a function that a solver calls would fail the test of the solver's rule.
    blamed += by_entry(CallbackExperiments(traced, moving, suspects.test_rule))
    rules = suspects.users_rules(thorough=True) if unexplained() else []
    # A rule that changes the gradient on purpose must not end the search for a mistake in the same leaves.
    blamed += (among_the_wrong(each) for each in rules if not _is_a_choice(each))
    blamed += map(among_the_wrong, suspects.unequal_shards())
    if changed := [name for name in unexplained() if result.leaves[name].code == VerdictCode.OTHER_VALUE]:
        blamed.append(WrongGradient(changed, None, None, changes_value=True))
    moving = list(unexplained().values())[:_MOST_LEAVES]
    known_patterns = IndexExperiments(decisions, moving), TieExperiments(decisions, moving)
    choices = {_line_of(each.culprit): each.culprit for each in filter(_is_a_choice, rules)}
    for each in by_entry(*known_patterns, OperationExperiments(traced, moving, suspects.test_rule)):
        # A clip whose rule lets the gradient through looks like a kink with the wrong slope.
        blamed.append(dataclasses.replace(each, culprit=choices.get(_line_of(each.culprit), each.culprit)))
    if unexplained():
        blamed += map(among_the_wrong, suspects.solves_and_libraries())
    if unexplained() and not any(map(_is_a_choice, blamed)):
        blamed += map(among_the_wrong, filter(_is_a_choice, rules))
    if rest := unexplained():
        blamed.append(among_the_wrong(WrongGradient(list(rest), None, None, suspects.has_users_rules)))
    return blamed


def _line_of(culprit: WrongOperation | None) -> Sequence[Frame]:
    return (*culprit.place.frames[:1], *culprit.place.library_frames[:1]) if culprit else ()


def _by_entry(
    traced: TracedCall, experiments: Sequence[_Experiments], wrong: Mapping[str, int], result: Verification
) -> list[WrongGradient]:
    """What is to blame for the worst entry of each leaf, with the leaves that it explains. The first answer counts."""
    names = list(wrong)[:_MOST_LEAVES]
    found: dict[Sequence[Frame], WrongGradient] = {}
    for name in names:
        entry = worst_entry(traced, wrong[name], result)
        slopes = slopes_of(result, name, traced.values[wrong[name]])
        if entry is None:
            continue
        for culprit in next(filter(None, (each.blame(entry, slopes) for each in experiments)), ()):
            key = _line_of(culprit)
            first = found.get(key, WrongGradient([], culprit, (name, slopes)))
            found[key] = dataclasses.replace(first, leaves=[*first.leaves, name])
    for key, each in found.items():
        if each.leaves == names:  # it explains every leaf that was tried, and so stands for the others too
            found[key] = dataclasses.replace(each, leaves=list(wrong))
    return list(found.values())


class _SuspectOperations:
    """The operations between the leaves and the loss, but for those whose derivative is meant to differ."""

    def __init__(self, traced: TracedCall, wrt: Sequence[int]) -> None:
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
        # Two kinds of custom call come from taking a `shard_map` off its mesh: the results that `out_specs` calls
        # replicated, and rules with a collective in only one direction. Alone, even healthy ones fail a test.
        self._assumed_equal = [node for node in calls if ASSUMED_EQUAL in node.site.transforms]
        self._one_sided = [node for node in calls if ONE_SIDED in node.site.transforms]
        ordinary = [node for node in calls if node not in self._assumed_equal + self._one_sided]
        self._users = [node for node in ordinary if has_user_rule(node.site)]
        self._libraries = [node for node in ordinary if not has_user_rule(node.site)]

    def users_rules(self, thorough: bool) -> list[WrongGradient]:
        """If `thorough`, rules in loops that are right at a few calls are tested at many."""
        found = self._blame_rules(self._users)
        if found or not thorough:
            return found
        return self._blame_rules([node for node in self._users if loop_depth(node.site)], calls=MANY)

    def rules_values(self) -> list[WrongGradient]:
        """Test only the values that rules return. A wrong one may change the whole loss too little to be noticed."""
        return self._blame_rules(self._users, slopes=False)

    def unequal_shards(self) -> list[WrongGradient]:
        return self._blame(self._assumed_equal, lambda node: blame_unequal_shards(self._traced, node.site))

    def solves_and_libraries(self) -> list[WrongGradient]:
        """These are slow to test, and only need to be if the program couldn't be searched as a whole."""
        found = self._blame(self._nodes, lambda node: blame_convergence(self._traced, node.site))
        return found or self._blame_rules(self._one_sided) or self._blame_rules(self._libraries)

    def test_rule(self, site: Site) -> WrongOperation | None:
        return self._tests.blame(site, FEW)

    def _blame_rules(self, nodes: Sequence[Node], calls: int = FEW, slopes: bool = True) -> list[WrongGradient]:
        return self._blame(nodes, lambda node: self._tests.blame(node.site, calls, slopes))

    def _blame(self, nodes: Sequence[Node], test: _Test) -> list[WrongGradient]:
        """What the `test` finds among the nodes, but only once for each function at each line."""
        found: dict[object, WrongGradient] = {}
        for node in nodes:
            function = custom_name(node.site.eqn) if node.name in CUSTOM else node.name
            if (node.site.line, function) not in found and (culprit := test(node)):
                found[node.site.line, function] = WrongGradient(self._leaves_before(node), culprit, None)
        return list(found.values())

    def _leaves_before(self, node: Node) -> list[str]:
        before = self._graph.upstream(node.ins, self._graph.smooth)
        return [str(self._traced.names[i]) for i in self._wrt if self._graph.inputs[i] in before]

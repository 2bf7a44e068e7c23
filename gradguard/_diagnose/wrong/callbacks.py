"""Blame for a line of a function that was passed to a library's solver, such as the vector field of an ODE.

The solver has a derivative rule of its own, and that rule differentiates the function. So a guard, a `stop_gradient` or
a wrong rule in the function makes the solver's derivative wrong, though the solver is not to blame.

No cotangent can be seen in there. But with each of the function's suspect operations *held*, as in `ties.py`, finite
differences follow what JAX takes for its derivative. If they then give the gradient, a bisection finds the operation.
"""

from collections.abc import Callable, Sequence

from ..._calls.call import TracedCall
from ..._jax.debug_info import file_of
from ..._jax.tracebacks import own_frames
from ..._jaxpr.graph import Node
from ..._jaxpr.interpreter import has_user_rule
from ..._jaxpr.sites import CUSTOM, SEALED, Path, Site, all_sites, bodies
from ..._report.evidence.wrong import Cut, CutDerivative, Decision, Slopes, WrongOperation
from ..._source.files import is_framework, only_relays, package_of
from ..places import place_of
from ..two_points.decisions import Decisions, decision_at
from .entries import LeafEntry
from .ties import TieExperiments


class CallbackDecisions(Decisions):
    """The operations to hold in all functions that a library's custom call runs. Their nodes have no slots."""

    is_sealed = False

    def __init__(self, traced: TracedCall, wrt: Sequence[int]) -> None:
        self.traced, self.wrt = traced, wrt
        self.kinds: dict[Path, Decision] = {}
        self.nodes: list[Node] = []
        for site in all_sites(traced.jaxpr):
            around = site.lineage[1:]
            solver = next((outer for outer in around if outer.name in SEALED), None)
            if solver is None or any(outer.name in CUSTOM and outer.path in self.kinds for outer in around):
                continue
            if (kind := _kind(site)) and _is_passed_to(solver, site):
                self.kinds[site.path] = kind
                self.nodes.append(Node(site, (), ()))
        self.nodes.sort(key=lambda node: self.kind(node) != Decision.KINK)

    def bound_behind(self, node: Node) -> None:
        return None


def _kind(site: Site) -> Decision | None:
    if site.name == "stop_gradient":
        return Decision.STEP  # its result is held
    return Decision.KINK if has_user_rule(site) else decision_at(site)  # a kink is replaced by its tangent


def _is_passed_to(solver: Site, site: Site) -> bool:
    """Whether an operation inside a library's custom call was written by someone else."""
    library = package_of(file_of(bodies(solver.eqn)[0].jaxpr))
    inside = site.lineage[: site.lineage.index(solver)]
    files = (code.co_filename for each in inside for code, _ in own_frames(each.traceback))
    author = next((file for file in files if not only_relays(file)), None)
    return library is not None and author is not None and not is_framework(author) and package_of(author) != library


class CallbackExperiments:
    """Experiments on the entries of the leaves at `moving`. `test_rule` says what is wrong with a custom call."""

    def __init__(
        self, traced: TracedCall, moving: Sequence[int], test_rule: Callable[[Site], WrongOperation | None]
    ) -> None:
        self._ties, self._test_rule = TieExperiments(CallbackDecisions(traced, moving), moving), test_rule

    def blame(self, entry: LeafEntry, slopes: Slopes) -> list[WrongOperation]:
        found: list[WrongOperation | None] = []
        for node, tie in self._ties.blame_nodes(entry, slopes).items():
            if node.name == "stop_gradient":
                found.append(CutDerivative(place_of(node.site), Cut.STOP_GRADIENT, is_meant=True))
            else:
                found.append(self._test_rule(node.site) if has_user_rule(node.site) else tie)
        return [culprit for culprit in found if culprit]

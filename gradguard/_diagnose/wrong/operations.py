"""Blame for any operation at which the derivative and the differences part, whether or not it fits a known pattern.

`two_points/gaps.py` measures what each operation adds to the gap. A line is blamed if, with the true tangents of its
operations put in, the loss has its true slope.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax.interpreters import ad

from ..._calls.call import TracedCall
from ..._jaxpr.graph import Node
from ..._jaxpr.identify.libraries import library_frames
from ..._jaxpr.sites import CUSTOM, Site
from ..._ops.solvers import has_continuous_adjoint
from ..._report import Frame
from ..._report.evidence.wrong import (
    Cut,
    CutDerivative,
    JumpingValue,
    Slopes,
    WrongAdjoint,
    WrongOperation,
    WrongPrimitive,
    WrongSolve,
)
from ..._source import frames
from ..._source.files import is_builtin, package_of
from ..._verify.deliberate import deliberate_sites
from ..._verify.stops import is_meant
from ..places import place_of
from ..two_points.gaps import DerivativeFlow, Gaps, GapsByOperation, Probe
from ..two_points.run import Direction
from .entries import STEPS, LeafEntry
from .order import with_order
from .rule_source import source_of
from .solvers import blame_convergence, is_solver

_UNEXPLAINED = 0.1  # the share of the gap that the blamed lines may leave over
_JUMP = 50  # a hundredth of the step gives a jump 100 times the gain, and the root of 0 only 10 times
_LARGEST_SHARE = 10  # lines that add more times the gap than this only cancel each other
_MOST_LINES = 3


class _Responsible(NamedTuple):
    """The operation that is responsible for a probe. If `is_cut`, a later operation gets no derivative from it."""

    node: Node
    is_cut: bool = False
    is_certain: bool = True

    @property
    def line(self) -> Hashable:
        """The same for all copies of one operation, as in an unrolled loop."""
        return self.node.name, self.node.site.line, *library_frames(self.node.site)[:1]


class OperationExperiments:
    """Experiments on the entries of the leaves at `moving`. `test_rule` says what is wrong with a custom call."""

    def __init__(
        self, traced: TracedCall, moving: Sequence[int], test_rule: Callable[[Site], WrongOperation | None]
    ) -> None:
        self._traced, self._moving, self._test_rule = traced, moving, test_rule
        self._culprits: dict[Hashable, WrongOperation] = {}

    @functools.cached_property
    def _flow(self) -> DerivativeFlow:
        return DerivativeFlow(self._traced, self._moving)

    @functools.cached_property
    def _gaps(self) -> GapsByOperation:
        return GapsByOperation(self._traced, self._flow, self._moving)

    @functools.cached_property
    def _deliberate(self) -> set[Hashable]:
        return {site.path for site, _ in deliberate_sites(self._traced.jaxpr, self._moving)}

    def blame(self, entry: LeafEntry, slopes: Slopes) -> list[WrongOperation]:
        """The operations that make an entry's gradient differ from its slope."""
        if not self._gaps.can_run:
            return []
        direction, gains = entry.direction(self._traced), []
        for step in np.multiply(STEPS, entry.unit(self._traced)):
            gaps = self._gaps(direction, step)
            gains.append(gaps.gains)
            gap = gaps.numeric - gaps.analytic
            if not abs(gaps.numeric - complex(slopes.numeric).real) < _UNEXPLAINED * abs(gap):
                continue  # this step is inside a guard, or it is lost in the rounding of a callback
            if suspects := self._explaining(gaps):
                return [self._culprit(suspect, direction, step) for suspect in suspects]
        # Where a result jumps, its change doesn't shrink with the step.
        for i in np.flatnonzero((gains[0] > _JUMP * gains[1]) & (gains[1] > 0)):
            probe = self._flow.probes[i]
            if not probe.cut and self._suspect(probe):
                return [with_order(JumpingValue(place_of(probe.node.site)), probe.node.site)]
        return []

    def _suspect(self, probe: Probe) -> _Responsible | None:
        """None if the derivative is meant to differ there."""
        if not probe.cut:
            return None if probe.node.site.path in self._deliberate else _Responsible(probe.node)
        cuts = self._flow.cuts_before(probe.cut) or [probe.node]
        is_certain = len({_Responsible(node).line for node in cuts}) == 1
        # A comparison seldom changes over so small a step, and a stopped value always does.
        stops = [node for node in cuts if node.name == "stop_gradient"]
        unmeant = [node for node in stops or cuts if node.site.path not in self._deliberate]
        return _Responsible(unmeant[0], True, is_certain) if unmeant else None

    def _explaining(self, gaps: Gaps) -> list[_Responsible]:
        """The few lines that together account for the gap, apart from what is deliberate."""
        gap, first = gaps.numeric - gaps.analytic, {}
        parts: dict[Hashable, float] = defaultdict(float)
        is_noticeable = np.abs(gaps.central) > 1e-3 * abs(gap) / max(len(gaps.central), 1)
        for i in np.flatnonzero(is_noticeable):
            if suspect := self._suspect(self._flow.probes[i]):
                first.setdefault(suspect.line, suspect)
                parts[suspect.line] += gaps.central[i]
            else:
                gap -= gaps.central[i]

        lines = sorted(parts, key=lambda line: -abs(parts[line]))
        choices = [[line] for line in lines] + [lines[:count] for count in range(2, _MOST_LINES + 1)]
        for chosen in choices:
            shares = [parts[line] / gap for line in chosen] if gap else []
            if shares and abs(sum(shares) - 1) <= _UNEXPLAINED and max(map(abs, shares)) < _LARGEST_SHARE:
                return [first[line] for line in chosen]
        return []

    def _culprit(self, suspect: _Responsible, direction: Direction, step: float) -> WrongOperation:
        if suspect.line not in self._culprits:
            found = self._cut(suspect) or self._wrong_rule(suspect.node, direction, step)
            self._culprits[suspect.line] = with_order(found, suspect.node.site)
        return self._culprits[suspect.line]

    def _wrong_rule(self, node: Node, direction: Direction, step: float) -> WrongOperation:
        site, place = node.site, place_of(node.site)
        if unconverged := blame_convergence(self._traced, site):
            return unconverged
        if has_continuous_adjoint(site):
            return WrongAdjoint(place_of(site, library_frames=()))
        if site.name in CUSTOM and not is_solver(site) and (tested := self._test_rule(site)):
            return tested
        only_reverse = site.name not in CUSTOM and self._is_right_in_forward_mode(node, direction, step)
        if is_solver(site):
            return WrongSolve(place, only_reverse)
        if site.name in CUSTOM:
            source = source_of(site)
            return WrongPrimitive(place, source.function, source.rule, source.is_installed)
        name, rule = site.name, _rule_of(site, only_reverse)
        return WrongPrimitive(place, name, rule, rule is None or package_of(rule.file) is not None, only_reverse)

    def _is_right_in_forward_mode(self, node: Node, direction: Direction, step: float) -> bool:
        forward = GapsByOperation(self._traced, self._flow, self._moving, forward=node.site.path)
        if not forward.can_run:
            return False
        i = self._flow.probes.index(Probe(node))
        by_jvp, by_vjp = (abs(gaps(direction, step).central[i]) for gaps in (forward, self._gaps))
        return bool(by_jvp < _UNEXPLAINED * by_vjp)

    def _cut(self, suspect: _Responsible) -> CutDerivative | None:
        site, place = suspect.node.site, place_of(suspect.node.site)
        if site.name == "stop_gradient":
            meant = is_meant(self._flow.graph, suspect.node, self._flow.live)
            return CutDerivative(place, Cut.STOP_GRADIENT, suspect.is_certain, meant)
        if site.name.endswith("_fromdense"):  # there is one such primitive for each of JAX's sparse formats
            return CutDerivative(place, Cut.SPARSE, suspect.is_certain)
        return CutDerivative(place, Cut.DISCRETE, suspect.is_certain) if suspect.is_cut else None


def _rule_of(site: Site, transposed: bool) -> Frame | None:
    """Where a primitive's derivative rule is defined, unless it is JAX's own."""
    rules = ad.primitive_transposes if transposed else ad.primitive_jvps
    code = getattr(rules.get(site.eqn.primitive), "__code__", None)
    if code is None or is_builtin(code.co_filename):
        return None
    return frames.definition(code.co_filename, code.co_firstlineno, code.co_name)

"""Finds leaves whose gradient dies, fades or grows over several of a monitor's records, and warns of them."""

import math
import statistics
from collections import defaultdict, deque

from ..._delivery import output
from ..._report import Kind, Report
from ..._report.evidence.monitor import (
    MAX_GROWTH,
    MAX_UPDATE_RATIO,
    MIN_SHARE,
    RECORDS_IN_A_ROW,
    GrownParameters,
    LastingProblem,
    LeafProblem,
)
from ..._report.messages import describe
from ..records import Record
from .record_keys import LeafInfo

BASELINE_RECORDS = 5  # a leaf's first records with a gradient, which later ones are compared with
WARM_UP_STEPS = 50  # until then large updates are normal, since a bias that starts at 0 is still tiny
PARAMETER_GROWTH = 10  # a warning also names the parameters whose norm has grown by this factor


class TrendDetector:
    """Warns once for each leaf and each `Kind` of problem. Its memory doesn't grow with the length of the run."""

    def __init__(self) -> None:
        # For each leaf: its gradient's norm, that norm's share of the global one and, in `_recent`, its update ratio.
        self._first: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._recent: dict[str, deque[tuple[float, float, float]]] = defaultdict(lambda: deque(maxlen=RECORDS_IN_A_ROW))
        self._warned: set[tuple[str, Kind]] = set()
        self._first_step = 0
        self._first_param_norms: dict[str, float] = {}

    def observe(self, record: Record, leaves: list[LeafInfo], param_norms: list[float]) -> None:
        total, step = record["grad_norm"], record["step"]
        if not math.isfinite(total):
            return
        if not self._first_param_norms:
            self._first_step = step
            self._first_param_norms = {leaf.name: norm for leaf, norm in zip(leaves, param_norms)}
        names = [leaf.name for leaf in leaves if leaf.size]  # an empty array has no gradient, and that is no problem
        leaves_with: dict[LeafProblem, list[str]] = defaultdict(list)
        for name in names:
            norm = record[f"grad_norm/{name}"]
            self._recent[name].append((norm, norm / (total or 1), record.get(f"update_ratio/{name}", 0)))
            if norm and len(self._first[name]) < BASELINE_RECORDS:
                self._first[name].append((norm, norm / total))
            if (problem := self._problem(name, step)) and (name, problem.kind) not in self._warned:
                self._warned.add((name, problem.kind))
                leaves_with[problem].append(name)
        for problem, affected in leaves_with.items():
            output.warn(Report([describe(LastingProblem(problem, affected, step, self._grown(leaves, param_norms)))]))

    def _grown(self, leaves: list[LeafInfo], param_norms: list[float]) -> GrownParameters | None:
        """A leaf's gradient depends on the other leaves too, so those that have grown large are worth naming."""
        factors = {}
        for leaf, norm in zip(leaves, param_norms):
            first = self._first_param_norms.get(leaf.name, 0)
            # A leaf that starts close to 0 grows many times in a healthy run, so its entries must also be over 1 now.
            if 0 < PARAMETER_GROWTH * first < norm and math.sqrt(leaf.size) < norm < math.inf:
                factors[leaf.name] = norm / first
        if not factors:
            return None
        largest_first = sorted(factors, key=factors.__getitem__, reverse=True)
        return GrownParameters(largest_first, min(factors.values()), self._first_step)

    def _problem(self, name: str, step: int) -> LeafProblem | None:
        recent, first = self._recent[name], self._first[name]
        if len(recent) < RECORDS_IN_A_ROW:
            return None
        norms, shares, ratios = zip(*recent)
        if not any(norms):
            return LeafProblem.NO_GRADIENT
        if step >= WARM_UP_STEPS and min(ratios) > MAX_UPDATE_RATIO:
            return LeafProblem.LARGE_UPDATES
        if len(first) == BASELINE_RECORDS:
            first_norm, first_share = map(statistics.median, zip(*first))
            if min(norms) > MAX_GROWTH * first_norm:
                return LeafProblem.GROWN
            if max(shares) < MIN_SHARE * first_share:
                return LeafProblem.FADED
        return None

"""The monitor's warnings, for leaves that die or drift over several records."""

import math
import statistics
from collections import defaultdict, deque

from ..._delivery import channel
from ..._report import Finding, Kind, Report, Severity
from ..._report.phrases import listed
from ..records import Record

PERSISTENCE, BASELINE = 3, 5  # records
GROWTH, FADE, FAST, SETTLED = 100.0, 1e-4, 0.1, 50


class Trends:
    """Warns once for each leaf that dies or drifts. It keeps a fixed number of records."""

    def __init__(self) -> None:
        self.first: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self.recent: dict[str, deque[tuple[float, float, float]]] = defaultdict(lambda: deque(maxlen=PERSISTENCE))
        self.warned: set[tuple[str, Kind]] = set()

    def _trouble(self, name: str, step: int) -> tuple[Kind, str] | None:
        recent, first = self.recent[name], self.first[name]
        if len(recent) < PERSISTENCE:
            return None
        norms, shares, ratios = zip(*recent)
        if not any(norms):
            return Kind.ZERO, "has had no gradient"
        if step >= SETTLED and min(ratios) > FAST:
            return Kind.EXPLODING, f"has moved by more than {FAST:.0%} of its size a step"
        if len(first) == BASELINE:
            norm, share = (statistics.median(column) for column in zip(*first))
            if min(norms) > GROWTH * norm:
                return Kind.EXPLODING, f"has had a gradient over {GROWTH:g} times that at the start"
            if max(shares) < FADE * share:
                return Kind.VANISHING, f"has had under {FADE:g} of the share of the gradient that it started with"
        return None

    def observe(self, record: Record, names: list[str]) -> None:
        found, total = defaultdict(list), record["grad_norm"]
        for name in names if math.isfinite(total) else ():
            norm = record[f"grad_norm/{name}"]
            self.recent[name].append((norm, norm / (total or 1), record.get(f"update_ratio/{name}", 0)))
            if norm and len(self.first[name]) < BASELINE:
                self.first[name].append((norm, norm / total))
            if (trouble := self._trouble(name, record["step"])) and (name, trouble[0]) not in self.warned:
                self.warned.add((name, trouble[0]))
                found[trouble].append(name)
        for (kind, words), leaves in found.items():
            cause = f"Up to step {record['step']}, for {PERSISTENCE} records, {leaves[0]} {words}."
            title = f"{listed(leaves)} {'died' if kind == Kind.ZERO else 'drifted'}"
            fix = "Call gg.explain on the loss at the current parameters."
            channel.warn(Report([Finding(kind, cause, fix, Severity.WARNING, title, leaves=leaves)]))

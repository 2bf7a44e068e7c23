"""The lines whose rounding matters most, from a number of runs that grows with the logarithm of their number.

A run in which only some lines round measures their error together. Starting from all lines, the group with the largest
error is halved again and again. A single line that comes out on top has more than any group that is left.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._jaxpr.sites import Site
from .errors import GradientErrors

Group = list[Site]
Measure = Callable[[Sequence[Site]], float]

SINGLED_OUT = 12  # a chart's worth of lines; the search ends after the runs that so many could take


class RankedGroup(NamedTuple):
    """Some operations, and the error if only they round."""

    sites: Group
    error: float


def grouped(sites: Sequence[Site], key: Callable[[Site], Hashable]) -> list[Group]:
    groups = defaultdict(list)
    for site in sites:
        groups[key(site)].append(site)
    return list(groups.values())


def by_line(sites: Sequence[Site]) -> list[Group]:
    return grouped(sites, lambda site: site.line)


class Ranking:
    """Groups of operations, such as lines, in the order of the error that each makes, the largest first.

    Iterating makes runs only as they are needed.

    Attributes:
        found: The groups that iterating has given so far.
    """

    def __init__(self, groups: Sequence[Group], measure: Measure) -> None:
        self._groups, self.measure = groups, measure
        self._runs_left = 2 * SINGLED_OUT * math.ceil(math.log2(len(groups) + 1))
        self._heap: list[tuple[float, int, int]] = []  # minus the error, and a range of the groups
        self.found: list[RankedGroup] = []
        self._halve(0, len(groups))

    def _halve(self, start: int, end: int) -> None:
        middle = (start + end) // 2
        for lo, hi in ((start, middle), (middle, end)):
            if lo < hi:
                heapq.heappush(self._heap, (-self.measure(self._sites(lo, hi)), lo, hi))
                self._runs_left -= 1

    def _sites(self, start: int, end: int) -> Group:
        return [site for group in self._groups[start:end] for site in group]

    def __iter__(self) -> Iterator[RankedGroup]:
        yield from list(self.found)
        while self._heap:
            negated, start, end = self._heap[0]
            if end - start > 1 and self._runs_left <= 0:
                return
            heapq.heappop(self._heap)
            if end - start > 1:
                self._halve(start, end)
            else:
                self.found.append(RankedGroup(self._groups[start], -negated))
                yield self.found[-1]

    def in_order(self) -> list[RankedGroup]:
        """All that iterating gives, sorted: a line's error may exceed that of its group, where two errors cancel."""
        return sorted(self, key=lambda part: -part.error)

    @property
    def rest(self) -> float:
        """The error of all groups that haven't been given. Independent errors add up as squares."""
        return math.hypot(*(negated for negated, _, _ in self._heap))

    def share_of(self, part: RankedGroup) -> float:
        """A group's share of the squared error."""
        errors = [*(each.error for each in self.found), self.rest]
        if math.isinf(part.error):
            return 1 / errors.count(math.inf)
        return (part.error / math.hypot(*errors)) ** 2 if part.error else 0.0


class GuiltyLines(NamedTuple):
    """The fewest lines without whose rounding the gradient is healthy, and each leaf's error without them."""

    lines: list[RankedGroup]
    errors: np.ndarray


def fewest_lines(errors: GradientErrors, ranking: Ranking, most: int) -> GuiltyLines | None:
    """Take lines from the top of the ranking until the gradient is healthy without them, or give None after `most`.

    Any of those that turn out not to be needed are then dropped.
    """

    def cured_by(lines: list[RankedGroup]) -> GuiltyLines | None:
        left = errors.without([site for line in lines for site in line.sites])
        return GuiltyLines(lines, left) if errors.are_healthy(left) else None

    taken: list[RankedGroup] = []
    for line in ranking:
        if not line.sites[0].frames:
            continue  # the user has no line to change
        taken = [*taken, line]
        if cure := cured_by(taken):
            for earlier in reversed(taken[:-1]):
                cure = cured_by([other for other in cure.lines if other is not earlier]) or cure
            return cure
        if len(taken) == most:
            break
    return None

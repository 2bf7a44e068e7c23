"""Finding the cause of a difference by bisection: the fewest lines, or passes, whose change removes it."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

from jax.extend import core

from ..._diagnose.places import place_of
from ..._jaxpr.interpreter import Choose, Rule
from ..._jaxpr.sites import Site, all_sites, bodies
from ..._report.evidence.place import Place

MAX_CAUSES = 3  # a difference that takes more changes to remove has no cause that is worth naming

_Item = TypeVar("_Item")


def has_site(jaxpr: core.Jaxpr, names: Collection[str]) -> bool:
    return any(site.name in names for site in all_sites(jaxpr))


def fewest(items: Sequence[_Item], suffice: Callable[[list[_Item]], bool]) -> list[_Item]:
    """A few items that `suffice`, in their order. It is empty if all together don't, or if too many are needed.

    The result has itself been tested. Each item in it costs as many tests as it takes to bisect the list.
    """

    @functools.cache
    def test(indices: tuple[int, ...]) -> bool:
        return suffice([items[i] for i in indices])

    needed: tuple[int, ...] = ()
    end = len(items)
    if not items or not test(tuple(range(end))):
        return []
    while end and len(needed) < MAX_CAUSES:
        # The shortest start of the list that suffices, together with those found so far, ends with a needed item.
        end = bisect.bisect_left(range(end - 1), True, key=lambda last: test((*range(last + 1), *needed)))
        needed = (end, *needed)
        if test(needed):
            return [items[i] for i in needed]
    return []


def guilty_lines(
    jaxpr: core.Jaxpr, applies: Callable[[Site], bool], rule: Rule, removes: Callable[[Choose], bool]
) -> list[Place]:
    """The lines on whose equations a `rule` removes a difference.

    Args:
        applies: Whether the rule is for an equation.
        removes: Runs the program with some rules, and tells whether the difference is gone.
    """
    lines: dict[tuple[str, int], list[Site]] = {}
    for site in _inner_first(jaxpr):
        if site.line and applies(site):
            lines.setdefault(site.line, []).append(site)

    def suffice(chosen: list[list[Site]]) -> bool:
        paths = {site.path for sites in chosen for site in sites}
        return removes(lambda site: rule if site.path in paths else None)

    return [_place_of_line(sites) for sites in fewest(list(lines.values()), suffice)]


def _inner_first(jaxpr: core.Jaxpr, parent: Site | None = None, branch: int = 0) -> Iterator[Site]:
    """Every site, each after those inside it, so that a line in a loop is blamed before the line of the loop."""
    for site in Site.each(jaxpr, parent, branch):
        for i, body in enumerate(bodies(site.eqn)):
            yield from _inner_first(body.jaxpr, site, i)
        yield site


def _place_of_line(sites: Sequence[Site]) -> Place:
    """The line was tested as a whole. So no expression in it is marked, unless all its equations come from one."""
    place = place_of(sites[0])
    if len({site.frames[0].span for site in sites}) == 1:
        return place
    frames = (dataclasses.replace(place.frames[0], span=None), *place.frames[1:])
    return Place("", frames)

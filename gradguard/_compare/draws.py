"""Whether two programs draw other random numbers, and from which keys."""

from collections import Counter
from typing import NamedTuple

from .fingerprints import Trace
from .twins import Twins


class OtherDraws(NamedTuple):
    """The steps that make the key of the candidate's first wrong draw, and that draw itself."""

    steps: list[int]
    repeats: bool


def _draws(trace: Trace, steps: list[int]) -> dict[int, tuple[int, ...]]:
    drawn = {number: trace.values[trace.steps[number].outs[0]].draws for number in steps if trace.steps[number].outs}
    return {number: draws for number, draws in drawn.items() if draws}


def other_draws(twins: Twins, theirs: Twins) -> OtherDraws | None:
    """A draw that the reference doesn't make or, if it makes more, one that the candidate repeats in their place.

    Draws that are cleared don't count: the first numbers of a longer draw may be those of a shorter one.
    """
    trace = twins.trace
    own_keys, their_keys = ({key for value in each.values for key in value.draws} for each in (trace, theirs.trace))
    for number, draws in _draws(trace, twins.open_steps).items():
        if not their_keys.issuperset(draws):
            return OtherDraws(_ancestors(trace, number, set(twins.open_steps)), repeats=False)

    if all(own_keys.issuperset(draws) for draws in _draws(theirs.trace, theirs.open_steps).values()):
        return None
    seen: Counter[int] = Counter()
    for number, draws in _draws(trace, twins.used_steps).items():
        seen.update(draws)
        if any(seen[key] > 1 for key in draws):
            return OtherDraws(_ancestors(trace, number, set(twins.used_steps)), repeats=True)
    return OtherDraws([], repeats=False)


def _ancestors(trace: Trace, number: int, among: set[int]) -> list[int]:
    needed, found = set(trace.steps[number].outs), []
    for i in range(number, -1, -1):
        if i in among and not needed.isdisjoint(trace.steps[i].outs):
            found.append(i)
            needed.update(trace.steps[i].ins)
    return found[::-1]

"""Finds the few items that matter among many, by testing them in groups."""

import bisect
from collections.abc import Callable, Sequence

SubsetTest = Callable[[list[int]], bool]


def smallest_passing(items: Sequence[int], passes: SubsetTest, most: int) -> list[int] | None:
    """A subset of the items that passes a test, and from which none can be left out. None if it needs over `most`.

    All the items together must pass. Each one that is found takes a binary search.
    """
    found, rest = [], list(items)
    while rest and not passes(found):
        if len(found) == most:
            return None
        # The shortest prefix of the rest that passes ends with an item that is needed.
        length = bisect.bisect_left(range(len(rest)), True, lo=1, key=lambda n: passes(found + rest[:n]))
        found.append(rest[length - 1])
        del rest[length - 1 :]
    return sorted(found)


def all_guilty(items: Sequence[int], passes: SubsetTest, most: int) -> tuple[list[int], bool]:
    """Up to `most` items without which the rest don't pass a test, and whether those are all that have to go."""
    found, rest = [], list(items)
    while rest and passes(rest):
        group = smallest_passing(rest, passes, most - len(found))
        if not group:
            return sorted(found), False
        found += group
        rest = [item for item in rest if item not in group]
    return sorted(found), True

"""Finding the few items that matter among many, by trying them in groups."""

from collections.abc import Callable, Sequence

Test = Callable[[list[int]], bool]


def smallest_passing(items: Sequence[int], passes: Test, most: int) -> list[int] | None:
    """Some of the items that pass a test together, and of which none can be spared. None if it takes over `most`.

    All of them together must pass. Each one that is found takes as many tries as a binary search does.
    """
    found, rest = [], list(items)
    while rest and not passes(found):
        if len(found) == most:
            return None
        # The shortest start of the rest that passes ends with an item that is needed.
        failing, passing = 0, len(rest)
        while passing - failing > 1:
            middle = (failing + passing) // 2
            if passes(found + rest[:middle]):
                passing = middle
            else:
                failing = middle
        found.append(rest[passing - 1])
        rest = rest[: passing - 1]
    return sorted(found)


def all_guilty(items: Sequence[int], passes: Test, most: int) -> tuple[list[int], bool]:
    """The items without which the rest no longer pass a test, up to `most`, and whether that is all of them."""
    found, rest = [], list(items)
    while rest and passes(rest):
        group = smallest_passing(rest, passes, most - len(found))
        if not group:
            return sorted(found), False
        found += group
        rest = [item for item in rest if item not in group]
    return sorted(found), True

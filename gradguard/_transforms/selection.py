"""How users name some of a pytree's leaves."""

from collections.abc import Callable, Sequence

Selection = bool | str | Sequence[str] | Callable[[str], bool]


def selector(selection: Selection, argument: str) -> Callable[[str], bool]:
    """A test of a leaf's name. True selects all; text selects the leaves whose names contain it."""
    if callable(selection):
        return selection
    if isinstance(selection, bool):
        return lambda name: selection
    parts = [selection] if isinstance(selection, str) else selection
    if not isinstance(parts, Sequence | set | frozenset) or not all(isinstance(part, str) for part in parts):
        raise TypeError(
            f"{argument} must be a part of a name, a list of them, or a test of a name, but got {selection!r}."
        )
    return lambda name: any(part in name for part in parts)

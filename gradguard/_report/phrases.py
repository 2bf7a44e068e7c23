"""Small pieces of English that many messages share."""

from collections.abc import Sequence


def listed(names: Sequence[str], most: int = 3) -> str:
    """Names as a sentence lists them: "a, b and c" or, if there are more than `most`, "a, b and 5 more"."""
    if len(names) > most:
        return f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def counted(count: int, noun: str) -> str:
    """A number with its noun: "1 step", "5 steps"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def at(element: Sequence[int]) -> str:
    """The index of an entry, to follow its value: " at [2, 0]". A scalar has none."""
    return f" at {list(element)}" if element else ""


def named(operation: str) -> str:
    """An operation in the middle of a sentence: "jnp.sqrt", but "the `/`"."""
    return operation if _is_name(operation) else f"the `{operation}`"


def starting_with(operation: str) -> str:
    """An operation at the start of a sentence: "jnp.sqrt", but "The `/`"."""
    return operation if _is_name(operation) else f"The `{operation}`"


def _is_name(operation: str) -> bool:
    return operation[0].isalpha() or operation[0] == "_"

"""Which leaves look like the layers of a `scan`, stacked along their first axis.

An optimizer sees only arrays, so this is a guess from their shapes, for a user who hasn't said with `stacked=`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

Path = tuple[Any, ...]  # of a leaf in a pytree
Shape = tuple[int, ...]

# A longer first axis is more likely a width or a vocabulary than a depth.
MAX_LAYERS = 128


def _is_one_stack(shapes: Sequence[Shape]) -> bool:
    """Whether the leaves of a subtree are those of one layer, each with one more axis in front."""
    ranks = [len(shape) for shape in shapes]
    if min(ranks) < 2 or len({shape[0] for shape in shapes}) > 1 or not 2 <= shapes[0][0] <= MAX_LAYERS:
        return False
    if len(shapes) == 1:  # with nothing to compare it to, only square matrices count: each feeds the next
        return ranks[0] == 3 and shapes[0][1] == shapes[0][2]
    # Plain matrices often share their first length, and so do the kernels of 2D convolutions, which have 4 axes.
    return max(ranks) > 2 and min(ranks) < 4


def guessed_stacks(shapes: Mapping[Path, Shape]) -> set[Path]:
    subtrees: dict[Path, list[Path]] = defaultdict(list)
    for path in shapes:
        for length in range(len(path) + 1):
            subtrees[path[:length]].append(path)
    stacks = [paths for paths in subtrees.values() if _is_one_stack([shapes[path] for path in paths])]
    return set().union(*stacks)

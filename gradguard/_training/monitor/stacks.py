"""Which leaves look like the layers of a `scan`, stacked along their first axis.

An optimizer sees only arrays, so this is a guess, for a user who hasn't said with `stacked=`. Three axes alone say
little, since plain layers have them too:

    Flax attention         kernel (features, heads, width)     bias (heads, width)
    Flax convolution       kernel (window, in, out)            bias (out,)
    Equinox convolution    weight (out, in, window)            bias (out, 1)
    a stack                kernel (layers, in, out)            bias (layers, out)

Made-up layers mislead more than missing ones, so in doubt there is no stack.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.tree_util import GetAttrKey, keystr

Path = tuple[Any, ...]  # the key path of a leaf
Shape = tuple[int, ...]

# A longer first axis is more likely a width or a vocabulary than a depth.
MAX_LAYERS = 128
# The widest window of a common convolution, which is a Conformer's.
_MAX_WINDOW = 31
_BIAS_NAMES = ("b", "bias")


class _NamedShape(NamedTuple):
    module: Path
    name: str
    shape: Shape


def _parameter(path: Path, shape: Shape) -> _NamedShape:
    if path and path[-1] == GetAttrKey("value"):  # Flax keeps an array in a box
        path = path[:-1]
    return _NamedShape(path[:-1], keystr(path[-1:], simple=True), shape)


def _is_stacked_vector(leaf: _NamedShape, others: Sequence[_NamedShape]) -> bool:
    """Whether a leaf is a bias or a norm's scale for each layer, which is the surest sign of a stack."""
    if leaf.shape[1] == 1 or leaf.name == "kernel":
        return False
    if len(leaf.shape) > 2:  # Equinox pads a convolution's bias with ones
        return leaf.name in _BIAS_NAMES and set(leaf.shape[2:]) == {1}
    # Attention with as many heads as features has a bias that shares its kernel's first length by chance.
    return not any(other.name == "kernel" and other.shape[1:] == leaf.shape for other in others)


def _is_stacked_matrix(leaf: _NamedShape, biases: Mapping[Path, Shape]) -> bool:
    """Whether a leaf has three axes, and can't be taken for a plain convolution or a projection onto heads."""
    if len(leaf.shape) != 3 or leaf.name == "kernel":
        return False
    first, rows, columns = leaf.shape
    if first == rows * columns or (leaf.name == "weight" and columns <= _MAX_WINDOW):
        return False
    bias = biases.get(leaf.module)
    return bias is None or (len(bias) > 1 and bias[0] == first and bias[1] > 1)


def _is_one_stack(leaves: Sequence[_NamedShape], biases: Mapping[Path, Shape]) -> bool:
    """Whether the leaves of a subtree are those of one layer, each with one more axis in front."""
    shapes = [leaf.shape for leaf in leaves]
    ranks = [len(shape) for shape in shapes]
    if min(ranks) < 2 or len({shape[0] for shape in shapes}) > 1 or not 2 <= shapes[0][0] <= MAX_LAYERS:
        return False
    if max(ranks) == 2:  # plain matrices often share their first length
        return False
    if len(leaves) == 1:  # with nothing to compare it to, only square matrices count: each feeds the next
        return _is_stacked_matrix(leaves[0], biases) and shapes[0][1] == shapes[0][2]
    return any(_is_stacked_vector(leaf, leaves) or _is_stacked_matrix(leaf, biases) for leaf in leaves)


def guessed_stacks(shapes: Mapping[Path, Shape]) -> set[Path]:
    leaves = {path: _parameter(path, shape) for path, shape in shapes.items()}
    biases = {leaf.module: leaf.shape for leaf in leaves.values() if leaf.name in _BIAS_NAMES}
    subtrees: dict[Path, list[Path]] = defaultdict(list)
    for path in shapes:
        for length in range(len(path) + 1):
            subtrees[path[:length]].append(path)
    stacks = [paths for paths in subtrees.values() if _is_one_stack([leaves[path] for path in paths], biases)]
    return set().union(*stacks)

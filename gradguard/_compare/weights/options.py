"""All ways in which their values allow to pair the leaves of a JAX model with the tensors of its original.

Mostly there is one way. But fresh biases are all zero, and `nn.TransformerEncoder` starts with equal layers.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..substitution import transpositions
from .layouts import find_stretches, is_telling

_MAX_BLOCKS = 128  # that an array is split into, as for a stack of layers


class Weight(NamedTuple):
    """A leaf or a tensor. A complex one has a last axis with its real and imaginary parts.

    Attributes:
        value: Its entries, in at least 32 bits.
        dtype: The real dtype that the model holds them in.
        is_trained: Whether the model's gradient is taken for it.
    """

    name: str
    value: np.ndarray
    dtype: Any
    is_trained: bool


@dataclass(frozen=True, eq=False)
class Piece:
    """Says that `leaf.flat[at] == tensor.flat[index] + plus`.

    Attributes:
        plus: A number, as for a scale that one side keeps as its distance from 1. Or the position of a second tensor,
            of which the same entries are added: PyTorch's recurrent layers have two biases where JAX's have their sum.
    """

    leaf: int
    at: np.ndarray
    tensor: int
    index: np.ndarray
    plus: float | int = 0.0

    @property
    def tensors(self) -> list[int]:
        return [self.tensor, self.plus] if isinstance(self.plus, int) else [self.tensor]

    @property
    def is_plain_copy(self) -> bool:
        return isinstance(self.plus, float) and not self.plus

    def added_from(self, tensors: Sequence[np.ndarray]) -> np.ndarray | float:
        """What `plus` comes to, for these values of the flat tensors."""
        return tensors[self.plus][self.index] if isinstance(self.plus, int) else self.plus


class _Source(NamedTuple):
    """Values that a leaf may have, and each `(tensor, plus)` that gives them."""

    value: np.ndarray
    origins: list[tuple[int, float | int]]


def as_real(array: np.ndarray) -> np.ndarray:
    """A complex array with a last axis for its two parts, and any other as it is. It is a view, if it can be."""
    array = np.asarray(array, order="C")
    return array[..., None].view(np.finfo(array.dtype).dtype) if np.iscomplexobj(array) else array


class PairingOptions:
    """The pieces that could pair two models' weights.

    Attributes:
        copies: Pieces with values so varied that one side must have got them from the other.
        guesses: Pieces whose values are equal, but might be so by chance.
    """

    def __init__(self, leaves: Sequence[Weight], tensors: Sequence[Weight]) -> None:
        self.leaves, self.tensors = leaves, tensors
        self.copies: list[Piece] = []
        self.guesses: list[Piece] = []
        for dtype in dict.fromkeys(leaf.dtype for leaf in leaves):
            sources = self._sources(dtype)
            self._pair([i for i, leaf in enumerate(leaves) if leaf.dtype == dtype and leaf.value.size], sources)

    def _sources(self, dtype: Any) -> list[_Source]:
        """The tensors as a leaf of this dtype would hold them, and then their likely sums. Equal ones are joined."""
        tensors = self.tensors
        vectors = [i for i, tensor in enumerate(tensors) if tensor.value.ndim == 1 and tensor.is_trained]
        origins: list[tuple[int, float | int]] = [(i, 0.0) for i in range(len(tensors))]
        origins += [(a, b) for a, b in itertools.pairwise(vectors) if tensors[a].value.size == tensors[b].value.size]
        origins += [(i, plus) for i in vectors for plus in (1.0, -1.0)]
        sources: dict[tuple[Any, ...], _Source] = {}
        for number, plus in origins:
            value = tensors[number].value
            if isinstance(plus, int) or plus:
                value = value + (tensors[plus].value if isinstance(plus, int) else plus)
            value = value.astype(dtype, copy=False).astype(np.promote_types(dtype, np.float32), copy=False)
            key = value.shape, hashlib.sha1(np.ascontiguousarray(value).data).digest()
            source = sources.setdefault(key, _Source(value, []))
            # A sum that equals a tensor, as with a second bias of zero, is that tensor.
            if not source.origins or isinstance(plus, float):
                source.origins.append((number, plus))
        return [source for source in sources.values() if source.value.size]

    def _pair(self, leaves: Sequence[int], sources: Sequence[_Source]) -> None:
        telling = [source for source in sources if is_telling(source.value)]
        flat = [source.value.reshape(-1) for source in telling]
        outlines = [(source.size, source.min(), source.max()) for source in flat]
        is_used = [False] * len(telling)
        for number in leaves:
            value = self.leaves[number].value
            stretches = []
            if is_telling(value):
                outline = value.size, value.min(), value.max()
                order = sorted(range(len(telling)), key=lambda i: (outlines[i] != outline, is_used[i]))  # noqa: B023
                stretches = find_stretches(value, flat, order)
            is_left = np.ones(value.size, bool)
            for at, source, index in stretches:
                self.copies += [Piece(number, at, tensor, index, plus) for tensor, plus in telling[source].origins]
                is_used[source], is_left[at] = True, False
            if is_left.any():
                self.guesses += _equal_blocks(number, value, is_left, sources)

    def carry_over(self, leaves: Sequence[np.ndarray], tensors: list[np.ndarray]) -> None:
        """Write other values of the leaves into the flat `tensors`, so that both models run with the same weights."""
        pieces = [*(piece for piece in self.guesses if piece.is_plain_copy), *self.copies]
        for piece in sorted(pieces, key=lambda piece: not piece.is_plain_copy):
            carry_piece(piece, leaves, tensors)

    @cached_property
    def unpaired(self) -> tuple[list[int], list[int]]:
        """The leaves and the tensors with entries whose values the other side doesn't have at all."""
        own, theirs = defaultdict(list), defaultdict(list)
        for piece in [*self.copies, *(piece for piece in self.guesses if piece.is_plain_copy)]:
            own[piece.leaf].append(piece.at)
            for tensor in piece.tensors:
                theirs[tensor].append(piece.index)

        def with_gaps(weights: Sequence[Weight], positions: dict[int, list[np.ndarray]]) -> Iterator[int]:
            for number, weight in enumerate(weights):
                is_paired = np.zeros(weight.value.size, bool)
                for each in positions[number]:
                    is_paired[each] = True
                if not is_paired.all():
                    yield number

        return list(with_gaps(self.leaves, own)), list(with_gaps(self.tensors, theirs))


def carry_piece(piece: Piece, leaves: Sequence[np.ndarray], tensors: list[np.ndarray]) -> None:
    """Give a piece's entries of the flat `tensors` the values that they have in the `leaves`."""
    tensors[piece.tensor][piece.index] = leaves[piece.leaf].reshape(-1)[piece.at] - piece.added_from(tensors)


def layouts_of(tensor: Sequence[int], leaf: Sequence[int]) -> Iterator[np.ndarray]:
    """For shapes of one size: the tensor's flat positions in the leaf's order, for each transposition and a reshape."""
    lengths = [n for n in tensor if n > 1]
    positions = np.arange(np.prod(tensor, dtype=int)).reshape(lengths)
    for order in dict.fromkeys([*transpositions(lengths, [n for n in leaf if n > 1]), tuple(range(len(lengths)))]):
        yield positions.transpose(order).reshape(-1)


def _equal_blocks(number: int, leaf: np.ndarray, is_left: np.ndarray, sources: Sequence[_Source]) -> Iterator[Piece]:
    """Pieces for the entries of a leaf that are left: all of it, a layer of a stack, or as much as a tensor has."""
    flat = leaf.reshape(-1)
    for source in sources:
        theirs = source.value.reshape(-1)
        for size in dict.fromkeys([flat.size, theirs.size, flat.size // (leaf.shape or (1,))[0]]):
            counts = flat.size // size, theirs.size // size
            if flat.size % size or theirs.size % size or max(counts) > _MAX_BLOCKS:
                continue
            if size < 2 and max(counts) > 1 and theirs.size > 1:
                continue  # single entries would match anywhere
            blocks, windows = flat.reshape(-1, size), theirs.reshape(-1, size)
            for block, window in np.argwhere(blocks[:, :1] == windows[:, 0]):
                if not is_left[block * size :][:size].all():
                    continue
                shapes = _block_shape(source.value.shape, counts[1]), _block_shape(leaf.shape, counts[0])
                at = block * size + np.arange(size)
                for layout in layouts_of(*shapes):
                    if np.array_equal(blocks[block], windows[window][layout]):
                        index = window * size + layout
                        yield from (Piece(number, at, tensor, index, plus) for tensor, plus in source.origins)


def _block_shape(shape: Sequence[int], count: int) -> list[int]:
    """The shape of one of `count` equal parts of an array, in the order of its entries."""
    if shape and shape[0] % count == 0:
        return [shape[0] // count, *shape[1:]]
    return [np.prod(shape, dtype=int).item() // count]

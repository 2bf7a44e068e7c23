"""Choosing among the ways to pair two models' weights, by their gradients.

Equal values don't say which zero bias is which, and they prove no tie. Gradients do both: a weight's gradient comes up
on the other side, and a tied weight's is the sum of several there.
"""

import difflib
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .options import PairingOptions, Piece

_SAME = 1e-5  # the relative distance up to which two gradients are taken for one weight's
_NEGLIGIBLE = 1e-9  # of the largest gradient
_MAX_TIED = 64


class TiedWeights(NamedTuple):
    """One weight of one side that is several on the other."""

    leaves: list[int]
    tensors: list[int]
    is_in_jax: bool


def leaves_in_doubt(options: PairingOptions) -> set[int]:
    """The leaves whose whole gradients `pair_weights` needs: all but the only copies of trained tensors."""
    sizes: Counter[int] = Counter()
    claims: Counter[int] = Counter()
    for piece in options.copies:
        sizes[piece.leaf] += piece.at.size
        claims[piece.tensor] += piece.at.size
    doubtful = {i for i, leaf in enumerate(options.leaves) if sizes[i] != leaf.value.size}
    for piece in options.copies:
        tensor = options.tensors[piece.tensor]
        if claims[piece.tensor] > tensor.value.size or not tensor.is_trained:
            doubtful.add(piece.leaf)
    return doubtful


@dataclass(frozen=True, kw_only=True)
class Pairing:
    """One choice of pieces, in which no entry is paired twice, and what it leaves to explain.

    Attributes:
        pieces: For each leaf, its pieces. A tied leaf has none.
        left_over: The leaves and the tensors with entries that weren't paired.
        lone_leaves: Those of the leaves in which such entries have a gradient, and `lone_tensors` likewise.
        trained_in_jax: The pieces that get a gradient in JAX, and whose tensor isn't trained.
        trained_in_original: Those whose tensor gets a gradient, and whose leaf isn't differentiated.
    """

    options: PairingOptions
    pieces: list[list[Piece]]
    ties: list[TiedWeights]
    left_over: tuple[list[int], list[int]]
    lone_leaves: list[int]
    lone_tensors: list[int]
    trained_in_jax: list[Piece]
    trained_in_original: list[Piece]

    def in_layout_of(self, leaf: int, tensors: Sequence[np.ndarray]) -> np.ndarray:
        """Flat arrays that go with the tensors, such as their gradients, put together as a leaf. The rest is 0."""
        value = self.options.leaves[leaf].value
        found = np.zeros(value.size)
        for piece in self.pieces[leaf]:
            found[piece.at] = tensors[piece.tensor][piece.index]
        return found.reshape(value.shape)

    def tensors_of(self, leaf: int) -> list[int]:
        return list(dict.fromkeys(tensor for piece in self.pieces[leaf] for tensor in piece.tensors))


def pair_weights(
    options: PairingOptions, own: Mapping[int, np.ndarray], theirs: Sequence[np.ndarray], given: Sequence[Piece] = ()
) -> Pairing:
    """Choose the pairing.

    Args:
        own: The flat gradient of each of the `leaves_in_doubt`, which is zero if none is taken.
        theirs: The flat gradient of each tensor, likewise.
        given: Pieces that are to be taken, whatever their values.
    """
    chooser = _PieceChooser(options, own, theirs)
    chooser.choose(given)
    return chooser.pairing()


class _PieceChooser:
    def __init__(self, options: PairingOptions, own: Mapping[int, np.ndarray], theirs: Sequence[np.ndarray]) -> None:
        self._options, self._own, self._theirs = options, own, theirs
        self._pieces: list[Piece] = []
        self._ties: list[TiedWeights] = []
        self._free_in_leaf = [np.ones(leaf.value.size, bool) for leaf in options.leaves]
        self._free_in_tensor = [np.ones(tensor.value.size, bool) for tensor in options.tensors]
        self._negligible = _NEGLIGIBLE * max(map(_norm, [*own.values(), *theirs]), default=0.0)

    def choose(self, given: Sequence[Piece]) -> None:
        options, own, theirs = self._options, self._own, self._theirs
        for piece in [*given, *(piece for piece in options.copies if piece.leaf not in own)]:
            self._take(piece)
        doubtful = [piece for piece in [*options.copies, *options.guesses] if piece.leaf in own]
        distances = [(self._distance(piece), piece) for piece in doubtful]
        equal = [piece for distance, piece in distances if distance <= _SAME]
        equal = [piece for piece in equal if self._counts(theirs[piece.tensor][piece.index])]
        for piece in sorted(equal, key=self._unlikelihood):
            self._take(piece)
        for leaf in own:
            self._take_single_entries(leaf)

        # What is left has no equal gradient to go by, so it needs equal values.
        copies = set(options.copies)
        left = [(distance, piece) for distance, piece in distances if piece.is_plain_copy or piece in copies]
        self._find_ties([piece for distance, piece in left if distance > _SAME and self._is_free(piece)])
        for _, piece in sorted(left, key=lambda each: each[0] + self._unlikelihood(each[1])):
            self._take(piece)

    def _counts(self, gradient: np.ndarray) -> bool:
        """Whether a gradient is more than what rounding leaves of one that is zero in theory."""
        return _norm(gradient) > self._negligible or bool(np.isnan(gradient).any())

    def _distance(self, piece: Piece) -> float:
        own, theirs = self._own[piece.leaf][piece.at], self._theirs[piece.tensor][piece.index]
        size = max(_norm(own), _norm(theirs))
        return _norm(np.nan_to_num(own) - np.nan_to_num(theirs)) / size if size > self._negligible else 0.0

    def _unlikelihood(self, piece: Piece) -> float:
        """A number that is larger for pieces that people wouldn't pair. It only settles what gradients leave open."""
        leaf, tensor = self._options.leaves[piece.leaf], self._options.tensors[piece.tensor]
        is_part = (piece.at.size < leaf.value.size) + (piece.at.size < tensor.value.size)
        is_sum = not piece.is_plain_copy
        other_role = leaf.is_trained != tensor.is_trained
        return 2 * other_role + is_sum + 0.2 * is_part + 0.1 * (1 - likeness(leaf.name, tensor.name))

    def _is_free(self, piece: Piece) -> bool:
        in_tensors = (self._free_in_tensor[tensor][piece.index].all() for tensor in piece.tensors)
        return bool(self._free_in_leaf[piece.leaf][piece.at].all()) and all(in_tensors)

    def _occupy(self, piece: Piece) -> None:
        self._free_in_leaf[piece.leaf][piece.at] = False
        for tensor in piece.tensors:
            self._free_in_tensor[tensor][piece.index] = False

    def _take(self, piece: Piece) -> None:
        if self._is_free(piece):
            self._occupy(piece)
            self._pieces.append(piece)

    def _take_single_entries(self, leaf: int) -> None:
        """Pair the entries that are left of a leaf one by one, if each finds its value and its gradient somewhere.

        That finds a zero bias that was split head by head, and repeated values among shuffled ones.
        """
        at = np.flatnonzero(self._free_in_leaf[leaf])
        gradient = self._own[leaf][at]
        if not self._counts(gradient) or not np.isfinite(gradient).all():
            return
        weight, tolerance = self._options.leaves[leaf], _SAME * _norm(gradient) / at.size**0.5
        wanted = weight.value.reshape(-1)[at] + 1j * gradient  # complex numbers are sorted by one part after the other
        pieces = []
        for number, tensor in enumerate(self._options.tensors):
            index = np.flatnonzero(self._free_in_tensor[number])
            if not at.size or not index.size or not tensor.is_trained:
                continue
            offered = tensor.value.reshape(-1)[index].astype(weight.dtype) + 1j * self._theirs[number][index]
            own, theirs = _equal_entries(wanted, offered, tolerance)
            if own.size >= 0.2 * min(at.size, index.size):  # fewer may be chance
                pieces.append(Piece(leaf, at[own], number, index[theirs]))
                at, wanted = np.delete(at, own), np.delete(wanted, own)
        for piece in pieces if not at.size else ():
            self._take(piece)

    def _find_ties(self, pieces: Sequence[Piece]) -> None:
        by_tensor, by_leaf = defaultdict(list), defaultdict(list)
        for piece in pieces:
            by_tensor[piece.tensor].append(piece)
            by_leaf[piece.leaf].append(piece)
        for tensor, group in by_tensor.items():
            group = list(filter(self._is_free, group))
            terms = [(piece.index, self._own[piece.leaf][piece.at]) for piece in group[:_MAX_TIED]]
            self._add_tie([group[i] for i in self._terms_of(self._theirs[tensor], terms)], is_in_jax=False)
        for leaf, group in by_leaf.items():
            group = list(filter(self._is_free, group))
            terms = [(piece.at, self._theirs[piece.tensor][piece.index]) for piece in group[:_MAX_TIED]]
            self._add_tie([group[i] for i in self._terms_of(self._own[leaf], terms)], is_in_jax=True)

    def _terms_of(self, total: np.ndarray, terms: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[int]:
        """Which of some gradients, each with its positions, overlap and add up to another one there."""
        if len(terms) < 2 or not all(np.isfinite(each).all() for each in [total, *(term for _, term in terms)]):
            return []
        spread = np.zeros((len(terms), total.size))
        for row, (positions, gradient) in zip(spread, terms):
            row[positions] = gradient
        factors = np.linalg.lstsq(spread @ spread.T, spread @ total, rcond=1e-12)[0]
        chosen = [i for i, factor in enumerate(factors) if abs(factor - 1) < 0.01 and self._counts(terms[i][1])]
        uses = np.zeros(total.size, np.uint8)
        for i in chosen:
            uses[terms[i][0]] += 1
        rest = (total - sum(spread[i] for i in chosen))[uses > 0]
        return chosen if uses.max() > 1 and _norm(rest) <= _SAME * _norm(total) else []

    def _add_tie(self, pieces: Sequence[Piece], is_in_jax: bool) -> None:
        if pieces:
            leaves, tensors = sorted({piece.leaf for piece in pieces}), sorted({piece.tensor for piece in pieces})
            self._ties.append(TiedWeights(leaves, tensors, is_in_jax))
        for piece in pieces:
            self._occupy(piece)

    def pairing(self) -> Pairing:
        leaves, tensors, own, theirs = self._options.leaves, self._options.tensors, self._own, self._theirs
        by_leaf: list[list[Piece]] = [[] for _ in leaves]
        trained_in_jax, trained_in_original = [], []
        for piece in self._pieces:
            by_leaf[piece.leaf].append(piece)
            if not tensors[piece.tensor].is_trained and self._counts(own[piece.leaf][piece.at]):
                trained_in_jax.append(piece)
            if not leaves[piece.leaf].is_trained and self._counts(theirs[piece.tensor][piece.index]):
                trained_in_original.append(piece)
        left_leaves = [i for i, is_free in enumerate(self._free_in_leaf) if is_free.any()]
        left_tensors = [i for i, is_free in enumerate(self._free_in_tensor) if is_free.any()]
        lone_tensors = [i for i in left_tensors if self._counts(theirs[i][self._free_in_tensor[i]])]
        return Pairing(
            options=self._options,
            pieces=by_leaf,
            ties=self._ties,
            left_over=(left_leaves, left_tensors),
            lone_leaves=[i for i in left_leaves if i in own and self._counts(own[i][self._free_in_leaf[i]])],
            lone_tensors=[i for i in lone_tensors if not self._is_second_bias(i)],
            trained_in_jax=trained_in_jax,
            trained_in_original=trained_in_original,
        )

    def _is_second_bias(self, tensor: int) -> bool:
        """Whether a tensor's unpaired entries are zeros that are added to its neighbour, as their gradients show."""
        is_free, theirs = self._free_in_tensor[tensor], self._theirs
        return not self._options.tensors[tensor].value.reshape(-1)[is_free].any() and any(
            theirs[other].size == is_free.size
            and not self._free_in_tensor[other][is_free].any()
            and np.allclose(theirs[other][is_free], theirs[tensor][is_free], rtol=_SAME, atol=self._negligible)
            for other in {tensor - 1, tensor + 1} & set(range(len(theirs)))
        )


def _equal_entries(wanted: np.ndarray, offered: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Positions in both of entries with the same real part, and imaginary parts within a tolerance, each once."""
    order = np.argsort(offered)
    offered = offered[order]
    above = np.searchsorted(offered, wanted).clip(0, offered.size - 1)
    nearest = np.where(np.abs(offered[above - 1] - wanted) < np.abs(offered[above] - wanted), above - 1, above)
    own = np.flatnonzero((offered[nearest].real == wanted.real) & (np.abs(offered[nearest] - wanted) <= tolerance))
    # Gradients repeat, as for the classes that no example has. A run of equal ones is dealt out in turn.
    is_start = np.abs(np.diff(offered, prepend=np.inf)) > _NEGLIGIBLE / _SAME * tolerance
    runs = np.cumsum(is_start)
    own = own[np.argsort(runs[nearest[own]], kind="stable")]
    run = runs[nearest[own]]
    theirs = np.searchsorted(runs, run) + np.arange(run.size) - np.searchsorted(run, run)
    fits = theirs < np.searchsorted(runs, run, "right")
    return own[fits], order[theirs[fits]]


@functools.lru_cache(maxsize=1 << 16)
def likeness(leaf: str, tensor: str) -> float:
    """How alike two names are, from 0 to 1."""
    first, second = (" ".join(re.findall(r"[a-z]+|\d+", name.lower())) for name in (leaf, tensor))
    return difflib.SequenceMatcher(None, first, second).ratio()


def _norm(gradient: np.ndarray) -> float:
    """The norm of the finite entries."""
    size = float(np.linalg.norm(gradient))
    return size if np.isfinite(size) else float(np.linalg.norm(gradient[np.isfinite(gradient)]))

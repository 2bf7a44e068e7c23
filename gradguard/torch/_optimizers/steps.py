"""Running the two optimizers side by side.

In each step Optax gets PyTorch's weights and gradients, and only its state is its own. So a gap between the updates
comes from the optimizers alone, and doesn't grow by way of the model. Of a finished step, only the gaps and a sample of
the entries are kept. A weight that PyTorch has frozen has no gradient there, so Optax gets the one that JAX computes.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._compare.weights.options import Piece, as_real
from ..._float64.widen import wide_dtype
from ..._report.evidence.optimizers import ClipSetting
from .._side import PortAgreement
from .optax_side import WideOptax
from .torch_side import TorchStep, TorchTraining

SAME = 2.0**-22  # a relative gap that rounding a learning rate and an update to float32 could make
SUBTRACTION = 2.0**-50  # PyTorch's update is a difference of two weights, and has an error of this share of them
_SAMPLE = 256  # entries of a piece


class SampledStep(NamedTuple):
    """One step at some entries of a leaf.

    Attributes:
        weights: A row for each tensor that PyTorch trains for these entries: one, none, or two biases. So has
            `clipped`, the gradients that the optimizer got.
        gradient: That of the leaf, before `before_step` and in PyTorch's convention for complex numbers.
        norm: The norm of all the gradients that Optax got.
    """

    weights: np.ndarray
    clipped: np.ndarray
    leaf_weight: np.ndarray
    gradient: np.ndarray
    norm: float
    group: dict[str, Any] | None
    in_torch: np.ndarray
    in_optax: np.ndarray


@dataclass
class PieceHistory:
    """The steps of those entries of a leaf that come from one tensor, or from the sum of two.

    Attributes:
        sample: The positions in the piece that `steps` has.
        is_complex: Whether those alternate between real and imaginary parts.
        gaps: For each step, the relative distance of the two updates over all entries, less what 64 bits can't resolve.
    """

    name: str
    tensor_name: str
    piece: Piece
    sample: np.ndarray
    is_complex: bool
    steps: list[SampledStep] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)

    @property
    def differs(self) -> bool:
        return max(self.gaps) > SAME

    @property
    def first_difference(self) -> int:
        return next(step for step, gap in enumerate(self.gaps) if gap > SAME)


class PairedSteps:
    """What both optimizers did. Making one runs them.

    Attributes:
        count: How many steps were compared. They end early if PyTorch's aren't finite.
        left_out: The leaves and the tensors with trained entries that have no counterpart.
        clipping: What `before_step` did to the gradients.
    """

    def __init__(
        self, agreement: PortAgreement, training: TorchTraining, optax: WideOptax, with_clip_epsilon: bool
    ) -> None:
        self._agreement, self._optax, port = agreement, optax, agreement.port
        subject = port.candidate.program.subject
        # Optax also gets arrays that the loss never uses. They are no leaves of the port, and have zero gradients.
        self._differentiated = [port.positions.index(i) if i in port.positions else None for i in subject.wrt]
        self._leaves = [leaf for leaf in self._differentiated if leaf is not None]
        self._is_complex = {
            leaf: jnp.iscomplexobj(subject.traced.values[port.positions[leaf]]) for leaf in self._leaves
        }
        self._frozen = agreement.side.pairing.trained_in_jax
        self._trained_parts_agree = True
        self._state: list[Any] = []
        self._clippings: list[list[ClipSetting]] = []
        self.histories: list[PieceHistory] = []
        self.left_out: list[str] = []
        self.count, self.has_moved = 0, False
        self.has_met_clip_epsilon = training.run(agreement, self._add_step, with_clip_epsilon)
        self._state = []

    @property
    def differing(self) -> list[PieceHistory]:
        return [history for history in self.histories if history.differs]

    @property
    def freezes_alike(self) -> bool:
        """Whether Optax has moved weights, but none of those that JAX differentiates and PyTorch has frozen."""
        moved = [each for each in self.histories if any(step.in_optax.any() for step in each.steps)]
        frozen = {(piece.leaf, piece.tensor) for piece in self._frozen}
        is_kept = all((each.piece.leaf, each.piece.tensor) not in frozen for each in [*moved, *self.differing])
        return bool(moved) and is_kept and self._trained_parts_agree

    @property
    def is_rate_changing(self) -> bool:
        """Whether one of PyTorch's learning rates changed in the last step."""
        return any(len({(step.group or {}).get("lr") for step in each.steps[-2:]}) > 1 for each in self.histories)

    @property
    def clipping(self) -> ClipSetting:
        if not self._clippings:
            return ClipSetting("nothing")
        for options in zip(*self._clippings):
            if all(np.isclose(each.limit, options[0].limit, rtol=1e-9, atol=0) for each in options):
                return options[0]
        return ClipSetting("unknown")

    def _add_step(self, step: TorchStep) -> bool:
        if not all(np.isfinite(x).all() for x in [*step.gradients, *step.updates] if x is not None):
            return False
        if not self.count:
            self._choose_pieces(step)
        leaves = self._agreement.port.options.leaves
        weights = {leaf: leaves[leaf].value.astype(np.float64).reshape(-1) for leaf in self._leaves}
        gradients = {leaf: np.zeros_like(weight) for leaf, weight in weights.items()}
        for piece in (history.piece for history in self.histories):
            weights[piece.leaf][piece.at] = step.weights[piece.tensor][piece.index] + piece.added_from(step.weights)
            gradients[piece.leaf][piece.at] = _gradient_of(piece, step.gradients)
        if self._frozen:
            self._fill_frozen_gradients(weights, gradients)
        updates = self._optax_updates(weights, gradients)
        norm = float(np.linalg.norm([np.linalg.norm(each) for each in gradients.values()]))
        for history in self.histories:
            leaf = history.piece.leaf
            self._record(history, step, weights[leaf], gradients[leaf], norm, updates[leaf])
        if clippings := _possible_clippings(step):
            self._clippings.append(clippings)
        self.count += 1
        return True

    def _as_leaf(self, leaf: int, flat: np.ndarray) -> np.ndarray:
        array = flat.reshape(self._agreement.port.options.leaves[leaf].value.shape)
        return array.view(np.complex128)[..., 0] if self._is_complex[leaf] else array

    def _fill_frozen_gradients(self, weights: dict[int, np.ndarray], gradients: dict[int, np.ndarray]) -> None:
        """Put in JAX's gradients for what PyTorch has frozen. They may move the weight, or count in a norm."""
        port = self._agreement.port
        program = port.candidate.program
        inputs = program.wide_inputs()
        first = len(inputs) - len(program.subject.traced.values)
        for leaf, weight in weights.items():
            inputs[first + port.positions[leaf]] = self._as_leaf(leaf, weight)
        results = dict(zip(self._differentiated, program.wide_results(inputs)[-len(self._differentiated) :]))
        for leaf in {piece.leaf for piece in self._frozen}:
            result = np.asarray(results[leaf])
            in_jax = as_real(result.conj() if self._agreement.adjustments.conjugates else result).reshape(-1)
            is_trained = np.ones(in_jax.size, bool)
            for piece in self._frozen:
                if piece.leaf == leaf:
                    gradients[leaf][piece.at], is_trained[piece.at] = in_jax[piece.at], False
            if not self.count:  # comparing the models has left out the whole leaf, though PyTorch may train a part
                gap, size = (np.linalg.norm(x[is_trained]) for x in (in_jax - gradients[leaf], in_jax))
                self._trained_parts_agree &= bool(gap <= self._agreement.tolerance * size)

    def _optax_updates(self, weights: dict[int, np.ndarray], gradients: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        subject = self._agreement.port.candidate.program.subject
        params, grads = [], []
        for leaf, position in zip(self._differentiated, subject.wrt):
            if leaf is None:
                unused = np.asarray(subject.traced.values[position])
                params.append(unused.astype(wide_dtype(unused.dtype)))
                grads.append(np.zeros_like(params[-1]))
            else:
                params.append(self._as_leaf(leaf, weights[leaf]))
                grads.append(self._as_leaf(leaf, gradients[leaf]))
        if self._agreement.adjustments.conjugates:  # as `jax.grad` would give them
            grads = [each.conj() for each in grads]
        updates, self._state = self._optax.update(
            grads, self._state if self.count else self._optax.init(params), params
        )
        return {
            leaf: as_real(np.broadcast_to(update, param.shape).astype(param.dtype, copy=False)).reshape(-1)
            for leaf, update, param in zip(self._differentiated, updates, params)
            if leaf is not None
        }

    def _record(
        self,
        history: PieceHistory,
        step: TorchStep,
        weight: np.ndarray,
        gradient: np.ndarray,
        norm: float,
        update: np.ndarray,
    ) -> None:
        piece = history.piece
        in_torch, in_optax = np.sum([step.updates[i][piece.index] for i in piece.tensors], axis=0), update[piece.at]
        size = np.linalg.norm(in_torch) or np.linalg.norm(in_optax)
        unresolved = SUBTRACTION * sum(np.linalg.norm(step.weights[i][piece.index]) for i in piece.tensors)
        distance = max(np.linalg.norm(in_torch - in_optax) - unresolved, 0.0)
        history.gaps.append(float(distance and distance / size) if np.isfinite(in_optax).all() else np.inf)
        self.has_moved |= bool(size)

        at, index = piece.at[history.sample], piece.index[history.sample]
        trained = [i for i in piece.tensors if step.groups[i] is not None]
        rows = lambda arrays: np.array([arrays[i][index] for i in trained]).reshape(len(trained), index.size)
        sampled = SampledStep(
            weights=rows(step.weights),
            clipped=rows(step.clipped),
            leaf_weight=weight[at],
            gradient=gradient[at],
            norm=norm,
            group=step.groups[trained[0]] if trained else None,
            in_torch=in_torch[history.sample],
            in_optax=in_optax[history.sample],
        )
        history.steps.append(sampled)

    def _choose_pieces(self, step: TorchStep) -> None:
        pairing, options = self._agreement.side.pairing, self._agreement.port.options
        is_free = [np.ones(weight.size, bool) for weight in step.weights]
        pieces = [piece for leaf in self._leaves for piece in pairing.pieces[leaf]]
        for piece in pieces:
            for tensor in piece.tensors:
                is_free[tensor][piece.index] = False
        for piece in pieces:
            for part in _with_second_bias(piece, step, is_free):
                sample, is_complex = _sample_of(part, _gradient_of(part, step.gradients), self._is_complex[part.leaf])
                names = options.leaves[part.leaf].name, options.tensors[part.tensor].name
                self.histories.append(PieceHistory(*names, part, sample, is_complex))
        self.left_out = [options.leaves[leaf].name for leaf in pairing.left_over[0] if leaf in self._is_complex]
        self.left_out += [
            each.name for each, free, group in zip(options.tensors, is_free, step.groups) if group and free.any()
        ]


def _gradient_of(piece: Piece, gradients: Sequence[np.ndarray | None]) -> np.ndarray:
    """Two biases that are added have the same gradient as their sum."""
    present = [each for i in piece.tensors if (each := gradients[i]) is not None]
    return present[0][piece.index] if present else np.zeros(piece.index.size)


def _with_second_bias(piece: Piece, step: TorchStep, is_free: list[np.ndarray]) -> list[Piece]:
    """A piece, split so that an unpaired second bias is added where there is one. It is marked as no longer free.

    The pairing leaves out a second bias that is still zero. But training moves it, and so moves the sum.
    """
    own = step.gradients[piece.tensor]
    for other in {piece.tensor - 1, piece.tensor + 1} & set(range(len(is_free))):
        theirs = step.gradients[other]
        if own is None or theirs is None or own.size != theirs.size or not piece.is_plain_copy:
            continue
        is_added = is_free[other][piece.index]
        index = piece.index[is_added]
        if own[index].any() and not step.weights[other][index].any() and np.allclose(own[index], theirs[index], atol=0):
            is_free[other][index] = False
            summed = dataclasses.replace(piece, at=piece.at[is_added], index=index, plus=other)
            rest = dataclasses.replace(piece, at=piece.at[~is_added], index=piece.index[~is_added])
            return [summed, rest] if rest.at.size else [summed]
    return [piece]


def _sample_of(piece: Piece, gradient: np.ndarray, is_complex: bool) -> tuple[np.ndarray, bool]:
    """Positions in a piece, and whether they are whole complex numbers.

    Half of them have the largest gradients, since most of an embedding's rows have none.
    """
    order = np.argsort(piece.at) if is_complex else np.arange(piece.at.size)
    is_complex = is_complex and np.array_equal(piece.at[order[::2]] | 1, piece.at[order[1::2]])
    numbers = order.reshape(-1, 2 if is_complex else 1)
    if len(numbers) > _SAMPLE:
        largest = np.argpartition(-np.abs(gradient[numbers[:, 0]]), _SAMPLE // 2)[: _SAMPLE // 2]
        numbers = numbers[np.union1d(largest, np.random.default_rng(0).integers(len(numbers), size=_SAMPLE // 2))]
    return numbers.reshape(-1), is_complex


def _possible_clippings(step: TorchStep) -> list[ClipSetting]:
    """If `before_step` has changed the gradients, a clipping of each kind, whose limit is NaN if it doesn't do that."""
    pairs = [(old, new) for old, new in zip(step.gradients, step.clipped) if old is not None and new is not None]
    if all(old is new or np.array_equal(old, new) for old, new in pairs):
        return []
    before, after = (np.linalg.norm([np.linalg.norm(each) for each in side]) for side in zip(*pairs))
    largest = max(np.abs(new).max(initial=0) for _, new in pairs)
    by_norm = after < before and all(np.allclose(old * (after / before), new, rtol=1e-9, atol=0) for old, new in pairs)
    by_value = all(np.array_equal(old.clip(-largest, largest), new) for old, new in pairs)
    return [
        ClipSetting("norm", float(after) if by_norm else np.nan),
        ClipSetting("value", float(largest) if by_value else np.nan),
    ]

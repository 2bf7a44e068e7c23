"""Conventions that only move entries: the order of a split's parts, of rotary pairs, of repeats and the like.

No number changes there, so a twin can't show which one the JAX model has. Each is tried on the whole model.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.weak import WeakIdKeyDictionary

from .._report.evidence.compare import Counterpart
from .._report.evidence.port import Convention, Difference
from ._calls import Alternative, Choice, Family, Handler, TorchCall, tensors_in

_BORDERS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}  # to NumPy's names


class Proposal(NamedTuple):
    """The same other convention for all calls on a line, by their numbers."""

    where: Counterpart
    choices: dict[int, Choice]

    @property
    def differences(self) -> tuple[Difference, ...]:
        return next(iter(self.choices.values())).differences


class OrderSurvey:
    """Watches a run for the calls at which entries could be in another order."""

    def __init__(self, inner: Handler) -> None:
        self._inner = inner
        self._makers = WeakIdKeyDictionary()  # for each tensor: the number of its call, and its position in the result
        self._found: dict[Any, Proposal] = {}
        self._rotated: dict[Any, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))

    def handle(self, call: TorchCall) -> Any:
        result = self._inner(call)
        tensors = tensors_in(result)
        if not tensors or not call.args or not call.where.frames:
            return result
        frame = call.where.frames[0]
        if family := _BY_NAME.get(call.name):
            for alternative in family(call):
                # Keys and values are repeated alike, on two lines or by two calls on one.
                is_repeat = alternative.differences[0].convention is Convention.REPEATING
                key = (frame.file, frame.function) if is_repeat else frame, alternative.differences
                proposal = self._found.setdefault(key, Proposal(call.where, {}))
                proposal.choices[call.number] = Choice(family, alternative.differences)
        if (layout := _pairs_taken_by(call, tensors)) and call.args[0] in self._makers:
            key = frame.file, frame.function, layout
            self._found.setdefault(key, Proposal(call.where, {}))
            number, position = self._makers[call.args[0]]
            self._rotated[key][number].add(position)
        for position, tensor in enumerate(tensors):
            if tensor is not call.args[0]:
                self._makers[tensor] = call.number, position
        return result

    def proposals(self) -> list[Proposal]:
        """The rotary layouts first, since a model has few of those."""
        for key, calls in self._rotated.items():
            difference = Difference(Convention.ROTARY, key[-1], "halves" if key[-1] == "neighbours" else "neighbours")
            for number, positions in calls.items():
                family = functools.partial(_other_pairs, difference, frozenset(positions))
                self._found[key].choices[number] = Choice(family, (difference,))
        return sorted(self._found.values(), key=lambda each: each.differences[0].convention is not Convention.ROTARY)


def _other_orders(call: TorchCall) -> Iterator[Alternative]:
    parts = call.run()
    if 2 <= len(parts) <= 4 and len({part.shape for part in parts}) == 1 and parts[0].is_floating_point():
        own, *others = itertools.permutations(range(len(parts)))
        for order in others:
            difference = Difference(Convention.SPLIT_ORDER, own, order)
            yield Alternative((difference,), lambda order=order: tuple(parts[i] for i in order))


def _other_borders(call: TorchCall) -> Iterator[Alternative]:
    x, pads = call.args[0], call.kwargs.get("pad") or call.args[1]
    own = _BORDERS[call.kwargs.get("mode", call.args[2] if len(call.args) > 2 else "constant")]

    def compute(mode: Any) -> torch.Tensor:
        padded = x
        for axis, widths in enumerate(zip(pads[::2], pads[1::2]), start=1):
            index = np.pad(np.arange(x.shape[-axis]), widths, mode)
            padded = padded.index_select(-axis, torch.as_tensor(index, device=x.device))
        return F.pad(x, pads) if mode == "constant" else padded

    for mode in [*_BORDERS.values(), "symmetric"] if own != "constant" else ():
        if mode != own:
            yield Alternative((Difference(Convention.BORDER, own, mode),), functools.partial(compute, mode))


def _other_repeats(call: TorchCall) -> Iterator[Alternative]:
    x, result = call.args[0], call.run()
    axes = [axis for axis, (old, new) in enumerate(zip(x.shape, result.shape)) if 1 < old < new and not new % old]
    if x.is_floating_point() and x.ndim == result.ndim and len(axes) == 1:
        kinds = ["the whole", "each entry"][:: -1 if call.name == "repeat_interleave" else 1]
        lengths = [x.shape[axes[0]], -1][:: 1 if call.name == "repeat_interleave" else -1]
        compute = lambda: result.unflatten(axes[0], lengths).transpose(axes[0], axes[0] + 1).reshape(result.shape)
        yield Alternative((Difference(Convention.REPEATING, *kinds),), compute)


def _other_flattenings(call: TorchCall) -> Iterator[Alternative]:
    """For a call that flattens images or signals, as for a dense layer, or that repeats what was expanded."""
    x, flat = call.args[0], call.run()
    for axis in range(1, x.ndim):
        if (
            x.stride(axis) == 0
            and min(x.shape[axis - 1 : axis + 1]) > 1
            and flat.shape == x.flatten(axis - 1, axis).shape
        ):
            difference = Difference(Convention.REPEATING, "each entry", "the whole")
            yield Alternative((difference,), lambda axis=axis: x.transpose(axis - 1, axis).reshape(flat.shape))
    if x.is_floating_point() and x.ndim > 2 and flat.shape == (len(x), x[0].numel()) and x.shape[1] < flat.shape[1]:
        difference = Difference(Convention.FLATTENING, "first", "last")
        yield Alternative((difference,), lambda: x.movedim(1, -1).reshape(flat.shape))


_BY_NAME: dict[str, Family] = {
    "pad": _other_borders,
    **dict.fromkeys(["chunk", "split", "tensor_split", "unbind"], _other_orders),
    **dict.fromkeys(["flatten", "reshape", "view"], _other_flattenings),
    **dict.fromkeys(["repeat", "repeat_interleave", "tile"], _other_repeats),
}


def _pairs_taken_by(call: TorchCall, results: list[torch.Tensor]) -> str | None:
    """Whether a call takes the two "halves" of a tensor's last axis apart, or pairs of "neighbours", or neither."""
    whole, part = call.args[0], results[0]
    if not isinstance(whole, torch.Tensor) or not whole.is_floating_point() or whole.ndim < 2 or whole.shape[-1] < 4:
        return None
    if part.shape[:-2] == whole.shape[:-1] and part.shape[-2:] == (whole.shape[-1] / 2, 2):
        return "neighbours"
    is_view = part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
    if is_view and part.shape == (*whole.shape[:-1], whole.shape[-1] / 2):
        return "halves" if part.stride(-1) == whole.stride(-1) else "neighbours"
    return None


def _other_pairs(difference: Difference, positions: frozenset[int], call: TorchCall) -> Iterator[Alternative]:
    """For the call that makes queries or keys: put the entries that JAX pairs where PyTorch looks for a pair.

    Their dot products stay as they are, since both are reordered alike.
    """

    def reordered(x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(-1, (-1, 2) if difference.in_torch == "halves" else (2, -1)).transpose(-1, -2).flatten(-2)

    def compute() -> Any:
        result = call.run()
        if isinstance(result, torch.Tensor):
            return reordered(result)
        return tuple(reordered(x) if i in positions else x for i, x in enumerate(result))

    yield Alternative((difference,), compute)

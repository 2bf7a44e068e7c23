"""Conventions that only move entries: the order of a split's parts, a rotary embedding's pairs, what a border holds.

No number changes there, so a twin can't show which one the JAX model has. Each is tried on the whole model.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.weak import WeakIdKeyDictionary

from .._report.evidence.compare import Counterpart
from .._report.evidence.port import Convention, Difference
from ._calls import Alternative, Choice, Handler, TorchCall, tensors_in

_SPLITS = ("chunk", "split", "tensor_split", "unbind")
_BORDERS = ("constant", "reflect", "replicate", "circular")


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
        if not tensors or not call.where.frames:
            return result
        frame = call.where.frames[0]
        for family in (_other_orders,) * (call.name in _SPLITS) + (_other_borders,) * (call.name == "pad"):
            for alternative in family(call):
                proposal = self._found.setdefault((frame, alternative.differences), Proposal(call.where, {}))
                proposal.choices[call.number] = Choice(family, alternative.differences)
        if (layout := _pairs_taken_by(call, tensors)) and call.args[0] in self._makers:
            key = frame.file, frame.function, layout
            self._found.setdefault(key, Proposal(call.where, {}))
            number, position = self._makers[call.args[0]]
            self._rotated[key][number].add(position)
        for position, tensor in enumerate(tensors):
            if not call.args or tensor is not call.args[0]:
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
    own = call.kwargs.get("mode", call.args[2] if len(call.args) > 2 else "constant")
    pads = call.kwargs.get("pad") or call.args[1]
    for mode in _BORDERS if own != "constant" else ():
        if mode != own:
            difference = Difference(Convention.BORDER, own, mode)
            yield Alternative((difference,), functools.partial(F.pad, call.args[0], pads, mode))


def _pairs_taken_by(call: TorchCall, results: list[torch.Tensor]) -> str | None:
    """Whether a call takes the two "halves" of a tensor's last axis apart, or pairs of "neighbours", or neither."""
    whole, part = call.args[0] if call.args else None, results[0]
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

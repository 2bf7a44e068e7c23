"""Which step of the JAX program has a convention, once the PyTorch model is known to agree with it under that."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .._compare.fingerprints import COPIES, Fingerprint, Trace, fingerprint_of
from .._compare.twins import EntryPool, Lookup
from .._diagnose.places import place_of
from .._jaxpr.sites import MOVES
from .._report.evidence.compare import Counterpart
from .._report.evidence.place import Place
from .._report.evidence.port import Convention, Difference
from ._calls import TorchCall, tensors_in, with_choices
from ._operations import as_array
from ._side import PortAgreement

_WINDOWS = frozenset({"conv_general_dilated", "reduce_window", "reduce_window_max", "reduce_window_sum"})
_OF_WINDOWS = (Convention.PADDING, Convention.KERNEL_FLIP, Convention.PADDING_COUNTS, Convention.BORDER)
_KINKS = {
    Convention.ABS_AT_ZERO: {"abs", "select_n"},
    Convention.RELU_AT_ZERO: {"max", "select_n"},
    Convention.CLAMP_AT_BOUND: {"max", "min", "clamp", "select_n"},
    Convention.NORM_AT_ZERO: {"sqrt", "pow"},
    Convention.PADDING_INDEX: {"gather"},
    Convention.TIED_MAXIMUM: {"reduce_max", "reduce_min"},
}
_NEARBY = 24  # steps that are searched before one that was found


class JaxLines:
    """Answers from the fingerprints of the JAX program. Two entries within the relative `tolerance` are the same."""

    def __init__(self, trace: Trace, tolerance: float) -> None:
        self.trace, self._tolerance = trace, tolerance
        self._pool = EntryPool(trace, tolerance, trace.rate)
        self.producers = {slot: number for number, step in enumerate(trace.steps) for slot in step.outs}

    def look_up(self, array: np.ndarray, function: str) -> Lookup:
        """The twin of what a PyTorch function has returned."""
        value = fingerprint_of(array, self.trace.rate)
        if function.startswith(("max_pool", "interpolate")):  # these may only pick entries, which all have twins
            return next((Lookup(1.0, slot=slot) for slot in self._slots_with_sums_of(value)), Lookup())
        twin = self._pool.look_up(value)
        if twin.share == 1 and twin.slot is not None and function.startswith(("conv", "avg_pool")):
            # With less padding, the result is a part of that with more. And a mirrored kernel may only move entries.
            sizes = sorted([value.size, self.trace.values[twin.slot].size])
            return Lookup() if twin.is_moved or sizes[1] % sizes[0] else twin
        return twin

    def _slots_with_sums_of(self, value: Fingerprint) -> Iterator[int]:
        is_close = lambda a, b: math.isclose(a, b, rel_tol=self._tolerance)
        for slot, other in enumerate(self.trace.values):
            if other.size == value.size and is_close(other.mean, value.mean) and is_close(other.spread, value.spread):
                yield slot

    def _name(self, number: int) -> str:
        return self.trace.operations[self.trace.steps[number].operation].name

    def _before(self, number: int, passes: Callable[[str], bool] = lambda name: True) -> Iterator[int]:
        """A step, and the nearest of those that it depends on through the primitives that `passes`."""
        waiting, seen = deque([number]), {number}
        while waiting and len(seen) < _NEARBY * 4:
            yield (current := waiting.popleft())
            if current == number or passes(self._name(current)):
                earlier = [self.producers[slot] for slot in self.trace.steps[current].ins if slot in self.producers]
                waiting += [each for each in earlier if each not in seen]
                seen.update(earlier)

    def first_step_like(
        self, after: Trace, before: Trace, difference: Difference, last_slot: int | None = None
    ) -> int | None:
        """The step with a convention, from PyTorch's runs `after` it was given that and `before`.

        Args:
            last_slot: The twin of the result, if the runs are those of a single call.
        """
        result = None if last_slot is None else self.producers.get(last_slot)
        if difference.convention in _OF_WINDOWS and result is not None:
            return self._window_before(result, difference)
        steps = self._steps_only_in(after, before, result)
        first = next(steps, result)
        if first is None:
            return None
        if difference.convention in _OF_WINDOWS:
            return self._window_before(first, difference)
        if difference.convention is Convention.REPEATING:
            sizes = lambda step: [self.trace.values[slot].size for slot in (step.ins[0], step.outs[0])]
            moves = ((each, *sizes(self.trace.steps[each])) for each in self._moves_before(first))
            return next((each for each, before, after in moves if 1 < before < after), first)
        if difference.convention is Convention.FLATTENING:
            return next((each for each in self._moves_before(first) if self._name(each) == "reshape"), first)
        if difference.convention in (Convention.GATE_ORDER, Convention.SPLIT_ORDER, Convention.ROTARY):
            parts = 2 if difference.convention is Convention.ROTARY else len(difference.in_torch)
            nearby = [first, *(number for number, _ in zip(steps, range(_NEARBY)))]
            return next((split for number in nearby for split in self._splits_before(number, parts)), first)
        return first

    def _steps_only_in(self, after: Trace, before: Trace, last: int | None) -> Iterator[int]:
        """The steps whose values have a twin in one trace and none in the other."""
        pools = [EntryPool(each, self._tolerance, self.trace.rate) for each in (after, before)]
        for number, step in enumerate(self.trace.steps[: None if last is None else last + 1]):
            for value in (self.trace.values[slot] for slot in step.outs):
                if value.is_new and (twin := pools[0].look_up(value)).share == 1:
                    old = pools[1].look_up(value)
                    if old.share < 1 or old.distance > 30 * twin.distance + 1e-13:
                        yield number

    def _window_before(self, number: int, difference: Difference) -> int:
        """The convolution or pooling that a step's value comes from or, if its operand was padded apart, that step."""
        window = next((each for each in self._before(number) if self._name(each) in _WINDOWS), number)
        # `jnp.pad` concatenates a border of other entries than zeros.
        pads = {Convention.PADDING: ["pad"], Convention.BORDER: ["pad", "concatenate"]}.get(difference.convention, [])
        is_layout = lambda name: name in ("transpose", "reshape", "broadcast_in_dim")
        padding = (each for each in self._before(window, is_layout) if self._name(each) in pads)
        return next(padding, window)

    def _moves_before(self, number: int) -> list[int]:
        """The steps that move a step's operands into place, or the factors of those, the nearest first."""
        steps = self._before(number, lambda name: name in COPIES or name in ("neg", "mul"))
        return [earlier for earlier in steps if self._name(earlier) in MOVES]

    def _splits_before(self, number: int, parts: int) -> list[int]:
        """Those of them that split an array, and then those that take one of so many equal parts of one."""
        moves, steps, values = self._moves_before(number), self.trace.steps, self.trace.values
        takes_part = lambda step: values[step.ins[0]].size == parts * values[step.outs[0]].size
        slices = [each for each in moves if takes_part(steps[each])]
        return [each for each in moves if self._name(each) == "split" and parts > 2] + slices

    def kink_with(self, result: Fingerprint, difference: Difference) -> int | None:
        """The step with a kink that gives this result, or that comes just before it."""
        slots = [slot for slot in self._slots_with_sums_of(result) if slot in self.producers]
        if not slots and (twin := self._pool.look_up(result).slot) in self.producers:
            slots = [twin]
        numbers = [self.producers[slot] for slot in slots if slot is not None]
        nearby = [*numbers, *(earlier for number in numbers for earlier in self._before(number))]
        # A lookup in a small table leaves no fingerprint, so its size has to do.
        nearby += [number for slot, number in self.producers.items() if self.trace.values[slot].size == result.size]
        return next((number for number in nearby if self._name(number) in _KINKS[difference.convention]), None)


def place_of_counterpart(agreement: PortAgreement, where: Counterpart) -> Place | None:
    """The line of the port that gives the result of a PyTorch call or, failing that, of the next one after it."""
    lines = JaxLines(agreement.candidate.trace, agreement.tolerance)
    inner, steps = with_choices(agreement.adjustments.choices), []

    def handle(call: TorchCall) -> Any:
        result = inner(call)
        if (steps or call.where == where) and len(steps) < _NEARBY and not any(steps):
            for tensor in filter(torch.is_floating_point, tensors_in(result)[:1]):
                twin = lines.look_up(as_array(tensor), call.name)
                steps.append(lines.producers.get(twin.slot) if twin.share == 1 and twin.slot else None)
        return result

    agreement.outputs_agree_with(agreement.adjustments, handle)
    step = agreement.candidate.run.steps[steps[-1]] if steps and steps[-1] else None
    return step and place_of(step.site, iterations=step.iterations)

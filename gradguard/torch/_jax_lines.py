"""Which step of the JAX program has a convention, once the PyTorch model is known to agree with it under that."""

import math
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from .._compare.fingerprints import COPIES, Fingerprint, Trace, fingerprint_of
from .._compare.twins import EntryPool, Lookup
from .._report.evidence.port import Convention, Difference

_WINDOWS = frozenset({"conv_general_dilated", "reduce_window", "reduce_window_max", "reduce_window_sum"})
_OF_WINDOWS = (Convention.PADDING, Convention.KERNEL_FLIP, Convention.PADDING_COUNTS, Convention.BORDER)
_KINKS = {
    Convention.ABS_AT_ZERO: {"abs", "select_n"},
    Convention.RELU_AT_ZERO: {"max", "select_n"},
    Convention.CLAMP_AT_BOUND: {"max", "min", "clamp", "select_n"},
    Convention.NORM_AT_ZERO: {"sqrt", "pow"},
    Convention.TIED_MAXIMUM: {"reduce_max", "reduce_min"},
}
_NEARBY = 24  # steps that are searched before one that was found


class JaxLines:
    """Answers from the fingerprints of the JAX program. Two entries within the relative `tolerance` are the same."""

    def __init__(self, trace: Trace, tolerance: float) -> None:
        self.trace, self._tolerance = trace, tolerance
        self._pool = EntryPool(trace, tolerance, trace.rate)
        self._producers = {slot: number for number, step in enumerate(trace.steps) for slot in step.outs}

    def look_up(self, array: np.ndarray, by_sums: bool) -> Lookup:
        """The twin of an array: by its entries or, if those may be mere copies, by its size and its sums."""
        value = fingerprint_of(array, self.trace.rate)
        if by_sums:
            return next((Lookup(1.0, slot=slot) for slot in self._slots_with_sums_of(value)), Lookup())
        return self._pool.look_up(value)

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
                earlier = [self._producers[slot] for slot in self.trace.steps[current].ins if slot in self._producers]
                waiting += [each for each in earlier if each not in seen]
                seen.update(earlier)

    def first_step_like(
        self, after: Trace, before: Trace, difference: Difference, last_slot: int | None = None
    ) -> int | None:
        """The step with a convention, from PyTorch's runs `after` it was given that and `before`.

        Args:
            last_slot: The twin of the result, if the runs are those of a single call.
        """
        result = None if last_slot is None else self._producers.get(last_slot)
        if difference.convention in _OF_WINDOWS and result is not None:
            return self._window_before(result)
        steps = self._steps_only_in(after, before, result)
        first = next(steps, result)
        if first is None:
            return None
        if difference.convention in _OF_WINDOWS:
            return self._window_before(first)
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

    def _window_before(self, number: int) -> int:
        """The convolution or pooling that a step's value comes from or, if its operand was padded apart, that step."""
        window = next((each for each in self._before(number) if self._name(each) in _WINDOWS), number)
        is_layout = lambda name: name in ("transpose", "reshape", "broadcast_in_dim")
        padding = (each for each in self._before(window, is_layout) if self._name(each) == "pad")
        return next(padding, window)

    def _splits_before(self, number: int, parts: int) -> Iterator[int]:
        """The steps that take one of so many equal parts of an array, for an operand of a step."""
        values = self.trace.values
        for earlier in self._before(number, lambda name: name in COPIES or name == "neg"):
            step = self.trace.steps[earlier]
            if self._name(earlier) in COPIES and values[step.ins[0]].size == parts * values[step.outs[0]].size:
                yield earlier

    def kink_with(self, result: Fingerprint, difference: Difference) -> int | None:
        """The step with a kink that gives this result, or that comes just before it."""
        slots = [slot for slot in self._slots_with_sums_of(result) if slot in self._producers]
        if not slots and (twin := self._pool.look_up(result).slot) in self._producers:
            slots = [twin]
        numbers = [self._producers[slot] for slot in slots if slot is not None]
        nearby = [*numbers, *(earlier for number in numbers for earlier in self._before(number))]
        return next((number for number in nearby if self._name(number) in _KINKS[difference.convention]), None)

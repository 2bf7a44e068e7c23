"""Which values of one program the other has too. Such a value is a *twin*, and it clears all that it came from.

A twin shows that its numbers are right, but not that they are in the right places: `where(wrong_mask, x, 0)` has only
entries that `x` has. So masks, indices and moves are cleared only by a twin that lies beyond an operation which mixes
entries, such as a sum or a matrix product, and that has its entries in the same order as far as can be told.
"""

import bisect
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._jaxpr.sites import ELEMENTWISE
from .fingerprints import COPIES, WHOLE, Fingerprint, Trace, is_sampled

_BY_CHANCE = 1e-3  # a match counts if it is less likely than this by chance
_AROUND = 64  # the density of the other program's entries is taken from so many tolerances around an entry


class Lookup(NamedTuple):
    """How much of a value the other program has.

    Attributes:
        share: The share of its new entries that is there, from 0 to 1.
        factor: If the other program has the value but for a factor: this one over that.
        slot: The other program's slot with those entries. If several hold a part, it is the last.
        distance: For a twin, the mean relative distance of the entries.
        is_moved: Whether a twin of the same lengths has the entries in other places, and not just transposed.
    """

    share: float = 0.0
    factor: float | None = None
    slot: int | None = None
    distance: float = 0.0
    is_moved: bool = False


class EntryPool:
    """All sampled entries of a program, to look other values up in.

    Args:
        tolerance: The relative distance up to which two entries are the same.
        rate: The sampling rate of the values that will be looked up.
    """

    def __init__(self, trace: Trace, tolerance: float, rate: float) -> None:
        self._trace, self._tolerance, self._rate = trace, tolerance, min(rate, trace.rate)
        entries = np.concatenate([np.zeros(0), *(value.entries for value in trace.values)])
        owners = np.repeat(np.arange(len(trace.values)), [value.entries.size for value in trace.values])
        order = np.argsort(entries)
        entries, owners = entries[order], owners[order]
        # Entries that are the same but for rounding become one, which belongs to the first slot that has it.
        firsts = np.flatnonzero(np.diff(entries, prepend=-np.inf) > 1e-14 * np.abs(entries))
        self._entries = np.concatenate([[-np.inf], entries[firsts], [np.inf]])
        self._owners = np.pad(np.minimum.reduceat(owners, firsts) if firsts.size else owners, 1)
        varied = [(value.spread, slot) for slot, value in enumerate(trace.values) if value.spread > 1 + 1e-6]
        self._by_spread = sorted(varied)

    def look_up(self, value: Fingerprint) -> Lookup:
        entries = value.entries
        found = Lookup()
        # The other program may hold a short array's entries in a long one, and then has only the sampled ones.
        samples = [entries] * (value.size <= WHOLE or self._rate == 1)
        if self._rate < 1:
            samples.append(entries[is_sampled(entries, self._rate)])
        for sample in samples:
            found = max(found, self._by_entries(sample), key=lambda each: each.share)
        if found.share == 1:
            return found._replace(is_moved=self._is_moved(value, found.slot))
        for sample in samples:
            if (inverse := self._by_entries(1 / sample)).share == 1:  # `rsqrt(x)` for `sqrt(x)`
                return inverse
            if (negated := self._by_entries(-sample)).share == 1:
                return negated._replace(share=found.share, factor=-1.0)
            found = max(found, negated, key=lambda each: each.share)
        return self._by_sums(value, found)

    def _is_moved(self, value: Fingerprint, slot: int | None) -> bool:
        order = () if slot is None else self._trace.values[slot].order
        if not order or [length for length, _ in order] != [length for length, _ in value.order]:
            return False
        return not np.allclose(order, value.order, rtol=self._tolerance, atol=0)

    def _by_entries(self, entries: np.ndarray) -> Lookup:
        if not entries.size:
            return Lookup()
        pool, sizes = self._entries, np.abs(entries)
        # A small entry has the error of the terms that cancelled in it.
        scale = np.clip(np.median(sizes), sizes, 1e4 * sizes)
        reach = self._tolerance * scale
        above = np.searchsorted(pool, entries)
        nearest = above - (entries - pool[above - 1] < pool[above] - entries)
        distances = np.abs(pool[nearest] - entries)
        is_found = distances <= reach
        if not is_found.any():
            return Lookup()
        nearby = np.searchsorted(pool, entries + _AROUND * reach) - np.searchsorted(pool, entries - _AROUND * reach)
        chance = np.clip((nearby - is_found) / _AROUND, 1e-9, 1)
        if np.log(chance[is_found]).sum() > np.log(_BY_CHANCE):
            return Lookup()
        share = 1.0 if is_found.all() else max(0.0, (is_found.mean() - chance.mean()) / (1.001 - chance.mean()))
        return Lookup(share, None, int(self._owners[nearest[is_found]].max()), float(np.mean(distances / scale)))

    def _by_sums(self, value: Fingerprint, found: Lookup) -> Lookup:
        """Look for an array that is this one times a factor. If the factor is 1 and the sample is too small, a twin."""
        first = bisect.bisect_left(self._by_spread, (value.spread * (1 - self._tolerance), 0))
        last = bisect.bisect_right(self._by_spread, (value.spread * (1 + self._tolerance), 0))
        others = [(self._trace.values[slot], slot) for _, slot in self._by_spread[first : min(last, first + 64)]]
        options = [(value.mean / other.mean, slot) for other, slot in others if other.is_new == value.is_new]
        if not options or (value.new and not value.is_new):
            return found
        factor, slot = min(options, key=lambda option: abs(np.log(option[0])))
        if abs(factor - 1) > self._tolerance:
            return found._replace(factor=factor, slot=slot) if value.is_new else found
        return Lookup(1.0, None, slot, abs(factor - 1))


class Twins:
    """What the `other` program says about each step of this one.

    Args:
        equal: The slots of the results that agree, and `differing` of those that are to be explained.

    Attributes:
        producers: The number of the step that makes each slot.
        lookups: One for each slot that a differing result depends on.
        reach: For each slot, a bit for each of the differing results that depends on it.
        agreement: For each step, the largest share of twins in any value that it went into. At 1 it is cleared.
        is_nearly_right: For each step, whether it went into an array that is right but for a factor, or into a mask or
            an index that has the sums of one of the other program's.
    """

    def __init__(
        self, trace: Trace, other: Trace, tolerance: float, equal: Collection[int], differing: Sequence[int]
    ) -> None:
        self.trace, self.other = trace, other
        self.producers = {slot: number for number, step in enumerate(trace.steps) for slot in step.outs}
        self.pool = EntryPool(other, tolerance, trace.rate)
        self.reach = [0] * len(trace.values)
        for bit, slot in enumerate(differing):
            self.reach[slot] |= 1 << bit
        for step in reversed(trace.steps):
            for out in step.outs:
                for slot in step.ins:
                    self.reach[slot] |= self.reach[out]
        made = (slot for step in trace.steps for slot in step.outs if self.reach[slot])
        self.lookups = {slot: self.pool.look_up(trace.values[slot]) for slot in made}
        for slot in self.lookups.keys() & set(differing):  # whatever numbers it holds, they aren't what it should
            self.lookups[slot] = self.lookups[slot]._replace(share=min(self.lookups[slot].share, 0.5))
        self.agreement, self.is_nearly_right = self._spread_back(equal)

    def _spread_back(self, equal: Collection[int]) -> tuple[list[float], list[bool]]:
        trace = self.trace
        # How far each slot's numbers are known to be right: at all, by a twin that isn't moved, and in their places.
        numbers, unmoved, places = np.zeros((3, len(trace.values)))
        nearly = np.zeros(len(trace.values), bool)
        for slot, found in self.lookups.items():
            value = trace.values[slot]
            numbers[slot] = found.share if value.is_new else 0
            unmoved[slot] = numbers[slot] * (not found.is_moved)
            nearly[slot] = found.factor is not None or (found.share == 1 and not value.is_new)
        # Picked entries with twins were picked rightly, if most of the others have none.
        for step in trace.steps:
            for slot in filter(self.lookups.__contains__, step.outs):
                found, value = self.lookups[slot], trace.values[slot]
                if value.new and not value.is_new and (found.share == 1 or found.factor == -1):
                    places[slot] = all(self._share_of_source(operand) < 0.5 for operand in step.ins)
        places[[slot for slot in equal if trace.values[slot].is_float]] = 1

        agreement, is_nearly_right = [], []
        for step in reversed(trace.steps):
            ins, outs = list(step.ins), list(step.outs)
            of_places = places[outs].max(initial=0)
            of_numbers = max(of_places, numbers[outs].max(initial=0))
            of_unmoved = max(of_places, unmoved[outs].max(initial=0))
            if self._mixes_entries(step.operation, ins, outs):
                of_places = max(of_places, of_unmoved)
            if any(trace.values[slot].is_new for slot in outs):
                agreement.append(float(of_numbers))
            else:  # of the parts of a split, one may be right and another not
                agreement.append(float(min((places[slot] for slot in outs if self.reach[slot]), default=of_places)))
            is_nearly_right.append(bool(nearly[outs].any()))
            numbers[ins], places[ins] = np.maximum(numbers[ins], of_numbers), np.maximum(places[ins], of_places)
            unmoved[ins] = np.maximum(unmoved[ins], of_unmoved)
            if is_nearly_right[-1]:  # a mask says nothing of the numbers that it was made from
                computes = any(trace.values[slot].is_new for slot in outs)
                nearly[[slot for slot in ins if computes or not trace.values[slot].is_new]] = True
        return agreement[::-1], is_nearly_right[::-1]

    def source_of(self, slot: int) -> int:
        """The slot whose numbers a slot has a copy of."""
        while self.trace.values[slot].is_float and not self.trace.values[slot].is_new and slot in self.producers:
            if not (operands := self.trace.steps[self.producers[slot]].ins):
                break
            slot = operands[0]
        return slot

    def _share_of_source(self, slot: int) -> float:
        """The share of twins among the numbers that a slot has a copy of. An argument has them all."""
        slot = self.source_of(slot)
        if not self.trace.values[slot].is_new:
            return 0.0
        return self.lookups[slot].share if slot in self.lookups else 1.0

    def _mixes_entries(self, operation: int, ins: Sequence[int], outs: Sequence[int]) -> bool:
        """Whether a step's new numbers would be others if an operand had the same entries in other places."""
        name, values = self.trace.operations[operation].name, self.trace.values
        if name in COPIES or not any(values[slot].is_new for slot in outs):
            return False
        return name not in ELEMENTWISE or sum(values[slot].is_float and values[slot].size > 1 for slot in set(ins)) > 1

    @cached_property
    def used_steps(self) -> list[int]:
        """The numbers of the steps that a differing result depends on."""
        return [i for i, step in enumerate(self.trace.steps) if any(self.reach[slot] for slot in step.outs)]

    @cached_property
    def open_steps(self) -> list[int]:
        """Those of the `used_steps` that aren't cleared."""
        return [i for i in self.used_steps if self.agreement[i] < 1]

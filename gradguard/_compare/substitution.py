"""Putting a value of the reference in place of the candidate's. If the results then agree, the fault lies before it.

The two programs may lay a value out in other ways. So each open value of the candidate is held against the open values
of the reference in every layout that fits, and takes the one that it is most like.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._replay.unrolled import MAX_KEPT_BYTES, Changes
from .side import ComparedSide
from .suspects import HARMLESS
from .trials import ChangedRuns
from .twins import Twins

MAX_VALUES = 60  # of each side: the first that aren't cleared
_UNLIKE = 0.5  # one less the cosine of two arrays; beyond this they are only paired if one primitive has made both
_MAX_LAYOUTS = 24

Layout = Callable[[np.ndarray], np.ndarray]  # from the reference's array to the candidate's


class Substitution(NamedTuple):
    """The candidate's slot, and the reference's that mends it."""

    slot: int
    their_slot: int
    changes: Changes


def find_substitution(twins: Twins, theirs: Twins, runs: ChangedRuns, reference: ComparedSide) -> Substitution | None:
    """The first value of the candidate that makes its results right if the reference's takes its place."""
    own = _values_of(twins, runs.run.evaluate, sorted({*twins.open_steps, *_last_twins(twins)}))
    other = _values_of(theirs, reference.values, theirs.open_steps)
    for slot, array in own.items():
        for their_slot, layout in _likeliest_partners(twins, theirs, slot, array, other):
            if runs.are_spent:
                return None
            slots, their_slots = _later_runs(twins, slot), _later_runs(theirs, their_slot)
            if len(slots) != len(their_slots) or 8 * array.size * len(slots) > MAX_KEPT_BYTES:
                slots, their_slots = slots[:1], their_slots[:1]
            arrays = reference.values(their_slots) if len(slots) > 1 else [other[their_slot]]
            changes = {}
            for target, each in zip(slots, arrays):
                if runs.run.types[target][0] == array.shape and np.shape(each) == other[their_slot].shape:
                    number = twins.producers[target]
                    given = functools.partial(_given, layout(np.asarray(each, array.dtype)))
                    changes[number] = runs.run.steps[number]._replace(ins=(), compute=given)
            if runs.agree(changes):
                return Substitution(slot, their_slot, changes)
    return None


def _likeliest_partners(
    twins: Twins, theirs: Twins, slot: int, array: np.ndarray, others: dict[int, np.ndarray]
) -> list[tuple[int, Layout]]:
    """The two values of the reference that are most like a slot's `array`, each with its layout."""
    number, twin = twins.producers[slot], twins.lookups[slot]
    name = twins.trace.operations[twins.trace.steps[number].operation].name
    options = []
    for their_slot, other in others.items():
        layouts = list(_layouts(other.shape, array.shape)) if array.dtype.kind == other.dtype.kind else []
        if not layouts:
            continue
        distance, layout = min(((_distance(array, each(other)), each) for each in layouts), key=_first)
        their_step = theirs.trace.steps[theirs.producers[their_slot]]
        if twin.share == 1 and twins.agreement[number] == 1:
            # This value is right. But the reference may take a further step with it, which the candidate lacks.
            is_worth_trying = twin.slot in their_step.ins
        else:
            is_worth_trying = distance < _UNLIKE or name == theirs.trace.operations[their_step.operation].name
        if is_worth_trying:
            options.append((distance, their_slot, layout))
    return [(their_slot, layout) for _, their_slot, layout in sorted(options, key=_first)[:2]]


def steps_before(twins: Twins, found: Substitution) -> list[int]:
    """The steps that may have spoiled a value: all back to the twins that the reference has at that point."""
    trace, producers = twins.trace, twins.producers
    waiting, seen, numbers = [(found.slot, False)], set(), set()
    while waiting:
        slot, is_early = waiting.pop()
        if slot not in producers or slot in seen:
            continue
        seen.add(slot)
        lookup, number = twins.lookups[slot], producers[slot]
        if slot != found.slot and trace.values[slot].is_new and lookup.share == 1 and not lookup.is_moved:
            if lookup.slot is None or lookup.slot <= found.their_slot or trace.values[slot].size > 1:
                continue
            is_early = True  # the reference computes this scalar only later, as for the next step of a schedule
        is_suspect = is_early or twins.agreement[number] < 1 or slot == found.slot
        if is_suspect:
            numbers.add(number)
        if is_suspect or lookup.is_moved:
            waiting += [(operand, is_early) for operand in trace.steps[number].ins]
    return sorted(numbers)


def _given(value: np.ndarray, operands: list[Any]) -> list[np.ndarray]:
    return [value]


def _first(option: tuple[Any, ...]) -> Any:
    return option[0]


def _last_twins(twins: Twins) -> set[int]:
    """The cleared steps whose arrays go straight into the first open ones."""
    trace = twins.trace
    slots = [slot for number in twins.open_steps[:MAX_VALUES] for slot in trace.steps[number].ins]
    sources = {twins.source_of(slot) for slot in slots}
    return {twins.producers[slot] for slot in sources if slot in twins.lookups and trace.values[slot].size > 1}


def _values_of(
    twins: Twins, evaluate: Callable[[Sequence[int]], list[Any]], numbers: Sequence[int]
) -> dict[int, np.ndarray]:
    """The values of the first of some steps, as far as memory allows. Of one operation's runs, only the first."""
    slots, seen, entries = [], set(), 0
    for number in numbers:
        step = twins.trace.steps[number]
        if len(step.outs) != 1 or twins.trace.operations[step.operation].name in HARMLESS:
            continue
        value = twins.trace.values[step.outs[0]]
        if (step.operation, value.size) in seen or not value.mean or (value.is_float and not value.is_new):
            continue
        seen.add((step.operation, value.size))
        entries += value.size
        if len(slots) == MAX_VALUES or 8 * entries > MAX_KEPT_BYTES:
            break
        slots.append(step.outs[0])
    arrays = zip(slots, evaluate(slots))
    return {slot: np.asarray(array) for slot, array in arrays if isinstance(array.dtype, np.dtype)}


def _later_runs(twins: Twins, slot: int) -> list[int]:
    """A slot, and those of the same size that its operation makes later, as in the further layers of a model."""
    trace, producers = twins.trace, twins.producers
    operation, size = trace.steps[producers[slot]].operation, trace.values[slot].size
    alike = [step.outs[0] for step in trace.steps[producers[slot] :] if step.operation == operation]
    return [other for other in alike if trace.values[other].size == size and twins.reach[other]]


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    """From 0 for arrays that are equal but for a factor, to 1 for unrelated ones."""
    a, b = (np.nan_to_num(np.abs(x) if np.iscomplexobj(x) else x.astype(float), posinf=0, neginf=0) for x in (a, b))
    a, b = (np.arcsinh(x.ravel()) for x in (a, b))
    plain = np.linalg.norm(a - b) / max(np.linalg.norm(a) + np.linalg.norm(b), 1e-300)
    if a.size < 4:
        return float(plain)
    a, b = a - a.mean(), b - b.mean()
    cosine = abs(a @ b) / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-300)
    return float(min(1 - cosine + 0.01 * plain, 4 * plain))


def _layouts(source: Sequence[int], target: Sequence[int]) -> Iterator[Layout]:
    """Ways to turn an array of one shape into one of another: reshaped, transposed, and split or copied over shards."""
    size = math.prod(source)
    if len(target) and target[0] > 1 and size * target[0] == math.prod(target):
        for inner in _layouts(source, target[1:]):
            yield lambda x, inner=inner: np.broadcast_to(inner(x), target)
    if size != math.prod(target):
        return
    yield lambda x: x.reshape(target)
    for order in transpositions([n for n in source if n > 1], [n for n in target if n > 1]):
        yield lambda x, order=order: x.squeeze().transpose(order).reshape(target)
    for axis in range(1, len(target)):
        # The first axis of the target counts the shards, and this one has been split over them.
        whole = [n * target[0] if i == axis else n for i, n in enumerate(target)][1:]
        parts = [*target[1:axis], target[0], *target[axis:]]
        for order in transpositions([n for n in source if n > 1], [n for n in whole if n > 1]):
            yield lambda x, order=order, parts=parts, axis=axis: np.moveaxis(
                x.squeeze().transpose(order).reshape(parts), axis - 1, 0
            )


def transpositions(source: list[int], target: list[int]) -> Iterator[tuple[int, ...]]:
    """The transpositions that turn one shape into the other."""
    orders = itertools.permutations(range(len(source))) if sorted(source) == sorted(target) else ()
    return itertools.islice((order for order in orders if [source[i] for i in order] == target), _MAX_LAYOUTS)

"""One step in 64 bits on one device, with its loops written out, and a few numbers about every value in it.

Each `shard_map` and `pmap` is a `vmap` here, so a value from inside one has the entries of all devices.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._compare.program import Program
from ..._compare.summary import as_numbers
from ..._jax.arrays import is_key
from ..._jax.pmap import BETWEEN_PROCESSES
from ..._jax.tracebacks import derivative_levels
from ..._jaxpr.sites import MOVES, Site
from ..._replay.unrolled import LINK, Changes, Step, Unrolled

COPIES = MOVES | BETWEEN_PROCESSES | {LINK, "device_put", "optimization_barrier", "random_unwrap", "random_wrap"}
REDUCTIONS = frozenset({"reduce_sum", "psum"})  # under two `vmap`s, a `psum` stays one, with numbers for its axes
SAME = 1e-9  # the relative gap within which two 64-bit sums are the same


class Totals(NamedTuple):
    """Sums over the finite entries of an array, which don't depend on their order."""

    size: int = 0
    signed: float = 0.0
    absolute: float = 0.0
    squares: float = 0.0

    @staticmethod
    def of(value: Any) -> "Totals":
        x = as_numbers(value)
        if x.dtype == jax.dtypes.float0:
            return Totals(x.size)
        count, x = x.size, np.concatenate([x.real, x.imag], None) if np.iscomplexobj(x) else x.astype(float, copy=False)
        x = x.ravel(order="K")
        with np.errstate(all="ignore"):
            if not math.isfinite(squares := float(x @ x)):
                x = np.where(np.abs(x) < 1e150, x, 0)
                squares = float(x @ x)
        return Totals(count, float(x.sum()), float(np.abs(x).sum()), squares)

    def plus(self, other: "Totals") -> "Totals":
        return Totals(self.size + other.size, *(a + b for a, b in zip(self[1:], other[1:])))

    def has_same_sum(self, other: "Totals") -> bool:
        return abs(self.signed - other.signed) <= SAME * self.absolute

    def is_multiple_of(self, other: "Totals") -> bool:
        """Whether the entries could be another array's, each as often, times one number. If all are alike, times 1."""
        if not self.squares or not other.squares:
            return False
        spreads = [each.absolute**2 / (each.squares * each.size) for each in (self, other)]
        sizes = [each.squares / each.size for each in (self, other)]
        return math.isclose(*spreads, rel_tol=1e-6) and (spreads[0] < 1 - 1e-6 or math.isclose(*sizes, rel_tol=1e-6))

    def has_same_entries(self, other: "Totals") -> bool:
        """Whether the two arrays could be each other's permutation."""
        sizes = zip(self[2:], other[2:])
        return self.size == other.size and self.has_same_sum(other) and all(abs(a - b) <= SAME * a for a, b in sizes)


class RouteStep(NamedTuple):
    """A step on the route from one value to a later one, with the slots by which the route enters and leaves it."""

    step: Step
    operand: int
    result: int


def is_backward(site: Site) -> bool:
    """Whether a site is in the backward pass of an outermost derivative, and not of one that the loss takes itself."""
    return derivative_levels(site.transforms)[:1] == [True]


def expression_of(step: Step) -> Hashable:
    """The same for all runs of an operation, in a `scan` or in a Python loop."""
    return step.name, tuple(step.site.frames), step.site.transposed, step.site.traceback


class RecordedRun:
    """A finished run. A *slot* is the number of one value in it, and a *step* is one run of one operation.

    Attributes:
        inputs: The slot of each of the train step's inputs.
        outputs: Those of its outputs.
        totals: Those of the value in each slot.
        keys: The bits of each array of random keys, by slot, with one row for each key.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self.totals: list[Totals] = []
        self.keys: dict[int, np.ndarray] = {}
        jaxpr, constants = program.widen(inline=False)
        with program.in_64_bits():
            self._run = Unrolled(jaxpr, lambda: program.wide_inputs(constants), self._visit)
        self.steps, self.outputs = self._run.steps, self._run.outputs
        self.inputs = self._run.inputs[-len(program.subject.traced.values) :]

    def _visit(self, slot: int, value: Any, step: Step | None) -> None:
        is_rearranged = step is not None and step.name in ("reshape", "squeeze", "transpose")
        self.totals.append(self.totals[step.ins[0]] if step and is_rearranged else Totals.of(value))
        if is_key(value) and value.size:
            self.keys[slot] = as_numbers(value).reshape(value.size, -1)

    def shape(self, slot: int) -> tuple[int, ...]:
        return self._run.types[slot][0]

    def size(self, slot: int) -> int:
        return math.prod(self.shape(slot))

    def mean(self, slot: int) -> float:
        return self.totals[slot].signed / max(self.size(slot), 1)

    def is_float(self, slot: int) -> bool:
        return self._run.types[slot][1] in (np.float64, np.complex128)

    @cached_property
    def maker(self) -> dict[int, int]:
        """For each computed slot, the number of the step that made it."""
        return {slot: number for number, step in enumerate(self.steps) for slot in step.outs}

    def made_by(self, slot: int) -> Step | None:
        return self.steps[self.maker[slot]] if slot in self.maker else None

    @cached_property
    def readers(self) -> dict[int, list[Step]]:
        readers = defaultdict(list)
        for step in self.steps:
            for slot in set(step.ins):
                readers[slot].append(step)
        return readers

    @cached_property
    def sources(self) -> list[int]:
        """For each slot, the inputs that it depends on, as the bits of an integer."""
        sources = [0] * len(self.totals)
        for position, slot in enumerate(self.inputs):
            sources[slot] = 1 << position
        for step in self.steps:
            joined = 0
            for slot in step.ins:
                joined |= sources[slot]
            for slot in step.outs:
                sources[slot] = joined
        return sources

    def depends_on(self, slot: int, positions: Iterable[int]) -> bool:
        return any(self.sources[slot] >> position & 1 for position in positions)

    @cached_property
    def backward(self) -> set[int]:
        """The slots that a backward pass has made."""
        sites = {id(step.site): step.site for step in self.steps}
        backward = {key for key, site in sites.items() if is_backward(site)}
        return {slot for step in self.steps if id(step.site) in backward for slot in step.outs}

    @cached_property
    def from_gradient(self) -> set[int]:
        """Those, and all that is computed from them."""
        return self.downstream(self.backward)

    def downstream(self, slots: Iterable[int]) -> set[int]:
        reached = set(slots)
        for step in self.steps:
            if not reached.isdisjoint(step.ins):
                reached.update(step.outs)
        return reached

    def steps_before(self, slots: Iterable[int], passable: Callable[[int], bool] | None = None) -> Iterator[Step]:
        """The steps that some slots depend on, the latest first. The search goes on only through `passable` slots."""
        needed = set(slots)
        for number in range(max((self.maker.get(slot, -1) for slot in needed), default=-1), -1, -1):
            step = self.steps[number]
            if not needed.isdisjoint(step.outs):
                yield step
                needed.update(filter(passable, step.ins) if passable else step.ins)

    def keep(self, slots: Iterable[int]) -> None:
        with self._program.in_64_bits():
            self._run.keep(list(slots))

    def values(
        self,
        slots: Iterable[int],
        changes: Changes | None = None,
        replaced: Mapping[int, Any] | None = None,
        visit: Callable[[int, Any], None] | None = None,
    ) -> dict[int, Any]:
        """The values of some slots, computed again if need be. The other arguments are as for `Unrolled.evaluate`."""
        slots = list(dict.fromkeys(slots))
        with self._program.in_64_bits():
            return dict(zip(slots, self._run.evaluate(slots, changes, replaced, visit)))

    def copied_from(self, slot: int) -> int:
        """The earliest slot that a value is a copy of, or a part of."""
        while (step := self.made_by(slot)) and step.name in COPIES and step.ins:
            slot = step.ins[0]
        return slot

    def lines_up(self, step: Step, operand: int, devices: int) -> bool:
        """Whether each entry of a step's result goes with one entry of an operand, as in `operand * 2` or a reshape.

        A value that is equal on all `devices` may be held only once, and so be that many times smaller.
        """
        result = step.outs[0]
        if step.name in COPIES:
            return self.size(operand) * devices >= self.size(result) or step.name != "broadcast_in_dim"
        own, theirs = self.shape(operand), self.shape(result)
        fits = len(own) in (0, len(theirs)) and all(a in (1, b) for a, b in zip(own, theirs))
        return fits and self.size(operand) * devices >= self.size(result)

    def other_operands(self, route: Sequence[RouteStep]) -> list[int]:
        """The slots whose values `carried` needs."""
        return [slot for hop in route if hop.step.name in COPIES for slot in hop.step.ins if slot != hop.operand]

    def carried(self, value: Any, route: Sequence[RouteStep], others: Mapping[int, Any]) -> np.ndarray:
        """A value in the layout of a later one: the steps that move entries are applied to it, and the rest are not."""
        with self._program.in_64_bits():
            for step, operand, result in route:
                if step.name in COPIES:
                    results = step.compute([value if slot == operand else others[slot] for slot in step.ins])
                    value = results[step.outs.index(result)]
                else:
                    value = np.broadcast_to(value, self.shape(result))
        return np.asarray(value)

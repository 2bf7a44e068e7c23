"""Following one bad number back to the operations that may have made it so by rounding.

    p = jax.nn.sigmoid(30.0)   # 1.0    a suspect: a sigmoid is never exactly 1
    q = (1 - p) * weight       # 0.0    the zero passes through the product, and comes from terms that cancel
    jnp.log(q)                 # -inf   the chase starts at this operand

It goes only through entries that hand on what is wrong with the number, so an underflow elsewhere in the same array is
never met. A zero that was written or passed in, as in a mask, is a dead end. `confirm.py` tests the suspects.
"""

import dataclasses
import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from ... import _ops
from ..._delivery.deadline import check_deadline
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import CONTROL, LOOPS, MOVES, Site
from ..._ops import Trait
from ..._report.evidence import Element
from ..._report.evidence.roots import RootReason
from .constants import is_mask, vanished_constant
from .entries import Entry, operands_of
from .scopes import Carry, Operand, Scope

# A visit takes up to a millisecond, and as long again for this many entries in the arrays that it looks at.
ENTRIES_PER_VISIT = 200_000
MAX_DEPTH = 80  # operations in a row. Each takes about five of the 1000 frames that Python allows
MAX_SUSPECTS = 8  # the terms of one sum mostly have the same root, so more of them add nothing
# Terms are suspected of cancelling if they leave less than this share of the largest: a dozen roundings in bfloat16.
CANCELS_BELOW = 0.1

# The result is one of the operands, but for its sign or its dtype.
_COPIES = MOVES | set("abs clamp max min neg reduce_max reduce_min reduce_precision scatter select_n".split())
_CASTS = {"convert_element_type", "reduce_precision"}
_SUMS = set("add add_any cumsum reduce_sum reduce_window_sum scatter-add sub".split())
_PRODUCTS = {"cumprod", "mul", "reduce_prod"}
_POWERS = {"cbrt", "integer_pow", "pow", "rsqrt", "sqrt", "square"}
_ZERO_AT_ZERO = _POWERS | set("asin asinh atan atanh erf expm1 log1p sin sinh tan tanh".split())
_ZERO_AT_ONE = {"acos", "acosh", "log"}
_NEVER_ZERO = {"erfc", "exp", "exp2", "logistic"}
_PRODUCT_MAKERS = {"integer_pow", "mul", "square"}  # what a compiler fuses into a sum


class Flaw(enum.Enum):
    """What may be wrong with a number."""

    ZERO = enum.auto()
    INFINITE = enum.auto()
    ONE = enum.auto()  # it has reached 1 or -1, or just passed it
    SIGN = enum.auto()
    CAST = enum.auto()  # it has lost the digits that told it from another


@dataclass(frozen=True)
class Reading:
    """An entry that is known by its place in the program, and so holds on to no tape."""

    site: Site
    result: int
    iterations: tuple[int, ...]
    element: Element
    value: float
    dtype: str
    flaw: Flaw


@dataclass(frozen=True)
class Suspect:
    """An operation that may be the root.

    Attributes:
        operands: What it got, if those are one or two numbers.
        is_certain: Its operands alone show that the exact result is another.
        is_inner: The user's call computes more after it, so its result is not the call's.
        constant: The number in the source that became 0, if that is the underflow.
        through: The cancellation that a rounded operand led to.
    """

    reading: Reading
    reason: RootReason
    operands: Sequence[float] = ()
    is_certain: bool = False
    is_inner: bool = False
    constant: float | None = None
    through: Reading | None = None


def _reading(entry: Entry, node: Node, flaw: Flaw) -> Reading:
    result, iterations = node.outs.index(entry.slot), entry.scope.iterations
    return Reading(node.site, result, iterations, entry.element, entry.value, str(entry.dtype), flaw)


@dataclass(frozen=True)
class _Step:
    """An entry, with the operation that made it and the entries that it was made from."""

    entry: Entry
    node: Node
    operands: list[Entry]
    flaw: Flaw

    def suspect(self, reason: RootReason, is_certain: bool = False) -> Suspect:
        values = [operand.value for operand in self.operands] if len(self.operands) <= 2 else []
        return Suspect(_reading(self.entry, self.node, self.flaw), reason, values, is_certain)

    @property
    def copied(self) -> list[Entry]:
        return [operand for operand in self.operands if abs(operand.value) == abs(self.entry.value)]

    @property
    def pairs(self) -> list[tuple[Entry, Entry]]:
        """The factors of each term of a matrix product."""
        half = len(self.operands) // 2
        return list(zip(self.operands[:half], self.operands[half:]))


class _TooDeep(Exception):
    """The chase must go on from this entry with an empty stack, and then come back."""

    def __init__(self, entry: Entry, flaw: Flaw) -> None:
        self.goal = entry, flaw


class Chase:
    """One search, which gives up after a number of `visits`."""

    def __init__(self, visits: int) -> None:
        self._visits_left, self._depth = float(visits), 0
        self._known: dict[tuple[object, ...], list[Suspect]] = {}
        self._unchanged: dict[tuple[object, ...], int] = {}

    def suspects(self, entry: Entry, flaw: Flaw) -> list[Suspect]:
        """The likeliest first."""
        goals, found = [(entry, flaw)], []
        while goals:
            self._depth = 0
            try:
                found = self._of(*goals[-1])
                goals.pop()
            except _TooDeep as deeper:
                goals.append(deeper.goal)
        return found

    def _of(self, entry: Entry, flaw: Flaw) -> list[Suspect]:
        key = (entry.scope.graph, entry.scope.iterations, entry.slot, entry.element, flaw)
        if key not in self._known:
            if self._visits_left <= 0:
                return []
            if self._depth >= MAX_DEPTH:
                raise _TooDeep(entry, flaw)
            check_deadline()
            self._depth += 1
            self._known[key] = self._visit(entry, flaw)
            self._depth -= 1
        return self._known[key]

    def _of_any(self, entries: Iterable[Entry], flaw: Flaw) -> list[Suspect]:
        found: list[Suspect] = []
        for entry in entries:
            found += self._of(entry, flaw)
            if len(found) >= MAX_SUSPECTS:
                break
        return found[:MAX_SUSPECTS]

    def _visit(self, entry: Entry, flaw: Flaw) -> list[Suspect]:
        node, avals = entry.maker, entry.scope.graph.avals
        self._visits_left -= 1 + sum(avals[slot].size for slot in (node.ins if node else ())) / ENTRIES_PER_VISIT
        if node is None:
            return self._out_of_body(entry, flaw)
        if node.name in CONTROL:
            return self._into_body(entry, node, flaw)
        step = _Step(entry, node, operands_of(entry, node), flaw)
        if not step.operands:
            return []
        by_flaw = {
            Flaw.ZERO: self._zero,
            Flaw.INFINITE: self._infinite,
            Flaw.ONE: self._one,
            Flaw.SIGN: self._sign,
            Flaw.CAST: self._cast,
        }
        return [_seen_from(step, suspect) for suspect in by_flaw[flaw](step)]

    def _zero(self, step: _Step) -> list[Suspect]:
        name, operands, first = step.node.name, step.operands, step.operands[0]
        if name in _CASTS and first.value != 0:
            return [step.suspect(RootReason.UNDERFLOW, is_certain=True)]
        if name in _COPIES:
            # `maximum(variance, 0)` turns a wrong sign into a zero.
            clipped = [operand for operand in operands if operand.value < 0 and name == "max"]
            return self._of_any(step.copied, Flaw.ZERO) + self._of_any(clipped, Flaw.SIGN) or self._vanished(step)
        if name in _SUMS:
            if any(operand.value for operand in operands):
                return self._cancelled(step)
            return self._vanished(step) + self._of_any(operands, Flaw.ZERO)
        if name == "dot_general":
            return self._zero_matrix_product(step)
        if name == "div" and first.value != 0 and math.isinf(operands[1].value):
            return self._of(operands[1], Flaw.INFINITE)
        if name in _PRODUCTS or name == "div":
            if all(operand.value for operand in operands):
                return [step.suspect(RootReason.UNDERFLOW, is_certain=True)]
            return self._zero_factors(operands)
        if math.isinf(first.value):
            return self._of(first, Flaw.INFINITE)
        if first.value == 0:
            return self._of(first, Flaw.ZERO) if name in _ZERO_AT_ZERO else []
        if name in _ZERO_AT_ONE:
            return self._of(first, Flaw.ONE)
        if name in _POWERS or (name in _NEVER_ZERO and not is_mask(first)):
            return [step.suspect(RootReason.UNDERFLOW, is_certain=True)]
        return []

    def _vanished(self, step: _Step) -> list[Suspect]:
        if constant := vanished_constant(step.node, step.operands):
            return [dataclasses.replace(step.suspect(RootReason.UNDERFLOW, is_certain=True), constant=constant)]
        return []

    def _zero_factors(self, factors: Sequence[Entry]) -> list[Suspect]:
        """If one factor is meant to be zero, then so is the product, whatever became of the others."""
        found: list[Suspect] = []
        for factor in factors:
            if factor.value == 0:
                if not (suspects := self._of(factor, Flaw.ZERO)):
                    return []
                found = found or suspects
        return found

    def _zero_matrix_product(self, step: _Step) -> list[Suspect]:
        terms = [abs(left.value * right.value) for left, right in step.pairs if left.value and right.value]
        if terms and max(terms) < float(jnp.finfo(step.entry.dtype).tiny):
            return [step.suspect(RootReason.UNDERFLOW, is_certain=True)]
        if terms:
            return [step.suspect(RootReason.CANCELLATION)]
        found: list[Suspect] = []
        for pair in step.pairs:
            if len(found) < MAX_SUSPECTS and self._visits_left > 0:
                found += self._zero_factors(pair)
        return found

    def _cancelled(self, step: _Step) -> list[Suspect]:
        """Terms cancel. If that is because one of them was rounded to 1, or by a cast, the blame is there."""
        if _is_fused(step):
            return [step.suspect(RootReason.FUSION, is_certain=True)]
        cancellation, rounded = step.suspect(RootReason.CANCELLATION), []
        if len(step.operands) == 2 and step.entry.value == 0:
            flaw = Flaw.ONE if abs(step.operands[0].value) == 1 else Flaw.CAST
            left, right = (self._of(operand, flaw) for operand in step.operands)
            if flaw is Flaw.CAST:
                rounded = left + right if left and right else []
            else:  # two computed terms may both be 1 by chance
                rounded = [suspect for suspect in left + right if suspect.is_certain or not (left and right)]
        return [*(dataclasses.replace(suspect, through=cancellation.reading) for suspect in rounded), cancellation]

    def _infinite(self, step: _Step) -> list[Suspect]:
        name, values = step.node.name, [operand.value for operand in step.operands]
        if infinite := [operand for operand in step.operands if math.isinf(operand.value)]:
            return self._of_any(infinite, Flaw.INFINITE)
        overflows = _ops.of_primitive(name).overflows
        if name == "exp" or (overflows and overflows(values, step.entry.value)):
            return [step.suspect(RootReason.OVERFLOW, is_certain=True)]
        return self._of_any([operand for operand in step.operands if operand.value == 0], Flaw.ZERO)

    def _one(self, step: _Step) -> list[Suspect]:
        name, first = step.node.name, step.operands[0]
        if name in _COPIES and step.copied:
            return self._of_any(step.copied, Flaw.ONE)
        earlier = []
        if name in _PRODUCTS | _POWERS | {"div"} and abs(step.entry.value) == 1:
            earlier = self._of_any(step.copied, Flaw.ONE)
        is_squashed = _ops.has_trait(name, Trait.SQUASHES) and math.isfinite(first.value) and not is_mask(first)
        is_certain = is_squashed or name in _CASTS or (name == "exp" and first.value != 0)
        return [*earlier, step.suspect(RootReason.ROUNDING, is_certain)]

    def _sign(self, step: _Step) -> list[Suspect]:
        name, value = step.node.name, step.entry.value
        if name in _COPIES - {"abs"}:
            return self._of_any(step.copied or step.operands[:1], Flaw.SIGN)
        if name in ("mul", "div"):
            return self._of_any(step.operands, Flaw.SIGN)
        if name == "dot_general":
            largest = max(abs(left.value * right.value) for left, right in step.pairs)
            return [step.suspect(RootReason.CANCELLATION)] if abs(value) < CANCELS_BELOW * largest else []
        if name not in _SUMS:
            return []
        terms = sorted(step.operands, key=lambda term: -abs(term.value))
        earlier = self._of(terms[0], Flaw.SIGN)
        if abs(value) < CANCELS_BELOW * abs(terms[0].value):
            return self._cancelled(step) + earlier
        return earlier

    def _cast(self, step: _Step) -> list[Suspect]:
        if step.node.name in _CASTS and step.entry.dtype.itemsize <= step.operands[0].dtype.itemsize:
            return [step.suspect(RootReason.ROUNDING)]
        return self._of_any(step.copied, Flaw.CAST) if step.node.name in MOVES else []

    def _same(self, entry: Entry, scope: Scope, slot: int, element: Element, flaw: Flaw) -> list[Suspect]:
        """Go on with the same number in another scope. A body that is run alone may round otherwise."""
        other = Entry.at(scope, slot, element)
        if math.isclose(other.value, entry.value, rel_tol=CANCELS_BELOW):
            return self._of(other, flaw)
        return []

    def _into_body(self, entry: Entry, node: Node, flaw: Flaw) -> list[Suspect]:
        scope, result, element, step = entry.scope, node.outs.index(entry.slot), entry.element, 0
        if node.name in LOOPS:
            if result < scope.loop(node).carried:
                return self._carried(entry, scope, node, result, scope.length(node), flaw)
            step, element = scope.loop(node).index(element[0]), element[1:]
        body = scope.enter(node, step)
        return self._same(entry, body, body.graph.outputs[result], element, flaw)

    def _out_of_body(self, entry: Entry, flaw: Flaw) -> list[Suspect]:
        scope, source = entry.scope, entry.scope.source(entry.slot)
        if scope.parent and scope.holder and isinstance(source, Carry):
            return self._carried(entry, scope.parent, scope.holder, source.position, scope.step, flaw)
        if scope.parent and isinstance(source, Operand):
            element = entry.element if source.row is None else (source.row, *entry.element)
            return self._same(entry, scope.parent, source.slot, element, flaw)
        return []

    def _carried(self, entry: Entry, scope: Scope, node: Node, position: int, steps: int, flaw: Flaw) -> list[Suspect]:
        """Jump to the iteration at which an entry of a loop's state got the value that it has after `steps`."""
        step = _step_that_changed(entry, scope, node, position, steps)
        if step is None:
            found = self._same(entry, scope, scope.first_carry(node, position), entry.element, flaw)
            # A total stays 0 if each of its terms underflows. One iteration is enough to see that.
            key = (node.site.path, scope.iterations, position, entry.element)
            if found or not steps or self._unchanged.setdefault(key, steps) != steps:
                return found
            step = steps - 1
        body = scope.enter(node, step)
        return self._same(entry, body, body.graph.outputs[position], entry.element, flaw)


def _step_that_changed(entry: Entry, scope: Scope, node: Node, position: int, steps: int) -> int | None:
    """Look back ever further for a state with another value, and then bisect."""

    def has_value(step: int) -> bool:
        return float(scope.carry(node, position, step)[entry.element]) == entry.value

    before, after = steps, steps
    while has_value(before):
        if before == 0:
            return None
        before, after = max(0, 2 * before - steps - 1), before
    while after - before > 1:
        middle = (before + after) // 2
        before, after = (before, middle) if has_value(middle) else (middle, after)
    return before if before < steps else None


def _is_fused(step: _Step) -> bool:
    """Whether two terms that cancel exactly left a remainder, and one of them is a product."""
    if len(step.operands) != 2 or step.entry.value == 0 or step.node.name not in ("add", "sub"):
        return False
    left, right = step.operands
    makers = [operand.scope.graph.origin(operand.slot, MOVES | {"neg"}) for operand in step.operands]
    return abs(left.value) == abs(right.value) and any(maker and maker.name in _PRODUCT_MAKERS for maker in makers)


def _seen_from(step: _Step, suspect: Suspect) -> Suspect:
    """A suspect as the user sees it, if a later step belongs to the same call of theirs."""
    site, reading = step.node.site, suspect.reading
    if site.path == reading.site.path or step.node.name in _COPIES or site.frames != reading.site.frames:
        return suspect
    if step.flaw is Flaw.ONE:  # tell of the softmax that is 1, and not of the sum inside it
        return dataclasses.replace(suspect, reading=_reading(step.entry, step.node, step.flaw), operands=())
    return dataclasses.replace(suspect, is_inner=suspect.is_inner or site.name != reading.site.name)

"""Following one bad number back to the operations that may have made it so by rounding, the *suspects*.

    p = jax.nn.sigmoid(30.0)   # 1.0    a suspect: a sigmoid is never exactly 1
    q = (1 - p) * weight       # 0.0    the zero passes through the product, and comes from terms that cancel
    jnp.log(q)                 # -inf   the search starts at this operand

It goes only through entries that pass on what is wrong with the number, so an underflow elsewhere in the same array is
never met. A zero that was written or passed in, as in a mask, is a dead end. `check_in_float64.py` tests the suspects.
"""

import bisect
import dataclasses
import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from ... import _ops
from ..._delivery.deadline import check_deadline
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import CONTROL, LOOPS, MOVES
from ..._ops import Trait
from ..._report.evidence.place import Element
from ..._report.evidence.roots import RootReason
from ..values.scope import Scope
from .constants import is_mask, vanished_constant
from .entries_in_float64 import EntryPosition
from .single_entries import SingleEntry, operands_of

# Visiting one entry takes up to a millisecond, and as long again for each this many entries in its operands.
ENTRIES_PER_VISIT = 200_000
MAX_DEPTH = 80  # operations in a row. Each takes about five of the 1000 frames that Python allows
MAX_SUSPECTS = 8  # the terms of one sum mostly have the same root, so more of them add nothing
# A sum is suspected of cancellation if it is less than this share of its largest term: a dozen roundings in bfloat16.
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
    """What may be wrong with a number. It decides which operands the search follows."""

    ZERO = enum.auto()
    INFINITE = enum.auto()
    ONE = enum.auto()  # it has reached 1 or -1, or just passed it
    SIGN = enum.auto()  # it has the wrong sign, as a negative variance has
    CAST = enum.auto()  # a cast has made it equal to another number


@dataclass(frozen=True)
class RecordedEntry(EntryPosition):
    """An entry with the value that it had. Unlike a `SingleEntry`, it keeps no tape alive."""

    value: float
    dtype: str
    flaw: Flaw


@dataclass(frozen=True)
class Suspect:
    """An operation that may be the root cause, with the entry that it made.

    Attributes:
        operands: What it got, if those are one or two numbers.
        is_certain: Its operands alone show that the exact result is different.
        is_inner: The user's call computes more after it, so its result is not the call's.
        constant: The number in the source that became 0, if that is the underflow.
        through: The result of the cancellation that this rounding led to, such as `1 - p` after `p` was rounded to 1.
    """

    recorded: RecordedEntry
    reason: RootReason
    operands: Sequence[float] = ()
    is_certain: bool = False
    is_inner: bool = False
    constant: float | None = None
    through: RecordedEntry | None = None


def _recorded(entry: SingleEntry, node: Node, flaw: Flaw) -> RecordedEntry:
    result, iterations = node.outs.index(entry.slot), entry.scope.iterations
    return RecordedEntry(node.site, result, iterations, entry.element, entry.value, str(entry.dtype), flaw)


@dataclass(frozen=True)
class _Computation:
    """An entry, with the operation that made it and the entries that it was made from."""

    entry: SingleEntry
    node: Node
    operands: list[SingleEntry]
    flaw: Flaw

    def suspect(self, reason: RootReason, is_certain: bool = False) -> Suspect:
        values = [operand.value for operand in self.operands] if len(self.operands) <= 2 else []
        return Suspect(_recorded(self.entry, self.node, self.flaw), reason, values, is_certain)

    @property
    def copied(self) -> list[SingleEntry]:
        """The operands that equal the result, but for their sign."""
        return [operand for operand in self.operands if abs(operand.value) == abs(self.entry.value)]

    @property
    def pairs(self) -> list[tuple[SingleEntry, SingleEntry]]:
        """The factors of each term of a matrix product."""
        half = len(self.operands) // 2
        return list(zip(self.operands[:half], self.operands[half:]))


class _TooDeep(Exception):
    """Raised before Python's recursion limit: search from this entry with an empty stack, and then try again."""

    def __init__(self, entry: SingleEntry, flaw: Flaw) -> None:
        self.goal = entry, flaw


class SuspectSearch:
    """One search, which gives up after it has visited about `visits` entries.

    It has a method for each `Flaw`, which says for each kind of operation whether that is a suspect, and which operands
    to follow.
    """

    def __init__(self, visits: int) -> None:
        self._visits_left, self._depth = float(visits), 0
        self._known: dict[tuple[object, ...], list[Suspect]] = {}
        # For each carried entry that no iteration changed, the one number of steps at which the body is looked into.
        self._unchanged: dict[tuple[object, ...], int] = {}

    def suspects(self, entry: SingleEntry, flaw: Flaw) -> list[Suspect]:
        """The operations that may have given an entry its flaw, the likeliest first."""
        goals, found = [(entry, flaw)], []
        while goals:
            self._depth = 0
            try:
                found = self._of(*goals[-1])
                goals.pop()
            except _TooDeep as deeper:
                goals.append(deeper.goal)
        return found

    def _of(self, entry: SingleEntry, flaw: Flaw) -> list[Suspect]:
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

    def _of_any(self, entries: Iterable[SingleEntry], flaw: Flaw) -> list[Suspect]:
        found: list[Suspect] = []
        for entry in entries:
            found += self._of(entry, flaw)
            if len(found) >= MAX_SUSPECTS:
                break
        return found[:MAX_SUSPECTS]

    def _visit(self, entry: SingleEntry, flaw: Flaw) -> list[Suspect]:
        node, avals = entry.maker, entry.scope.graph.avals
        self._visits_left -= 1 + sum(avals[slot].size for slot in (node.ins if node else ())) / ENTRIES_PER_VISIT
        if node is None:
            return self._out_of_body(entry, flaw)
        if node.name in CONTROL:
            return self._into_body(entry, node, flaw)
        op = _Computation(entry, node, operands_of(entry, node), flaw)
        if not op.operands:
            return []
        by_flaw = {
            Flaw.ZERO: self._zero,
            Flaw.INFINITE: self._infinite,
            Flaw.ONE: self._one,
            Flaw.SIGN: self._sign,
            Flaw.CAST: self._cast,
        }
        return [_as_user_sees_it(op, suspect) for suspect in by_flaw[flaw](op)]

    def _zero(self, op: _Computation) -> list[Suspect]:
        name, operands, first = op.node.name, op.operands, op.operands[0]
        if name in _CASTS and first.value != 0:
            return [op.suspect(RootReason.UNDERFLOW, is_certain=True)]
        if name in _COPIES:
            # `maximum(variance, 0)` turns a wrong sign into a zero.
            clipped = [operand for operand in operands if operand.value < 0 and name == "max"]
            earlier = self._of_any(op.copied, Flaw.ZERO) + self._of_any(clipped, Flaw.SIGN)
            return earlier or self._vanished_constant(op)
        if name in _SUMS:
            if any(operand.value for operand in operands):
                return self._cancelled(op)
            return self._vanished_constant(op) + self._of_any(operands, Flaw.ZERO)
        if name == "dot_general":
            return self._zero_matrix_product(op)
        if name == "div" and first.value != 0 and math.isinf(operands[1].value):
            return self._of(operands[1], Flaw.INFINITE)
        if name in _PRODUCTS or name == "div":
            if all(operand.value for operand in operands):
                return [op.suspect(RootReason.UNDERFLOW, is_certain=True)]
            return self._zero_factors(operands)
        if math.isinf(first.value):
            return self._of(first, Flaw.INFINITE)
        if first.value == 0:
            return self._of(first, Flaw.ZERO) if name in _ZERO_AT_ZERO else []
        if name in _ZERO_AT_ONE:
            return self._of(first, Flaw.ONE)
        if name in _POWERS or (name in _NEVER_ZERO and not is_mask(first)):
            return [op.suspect(RootReason.UNDERFLOW, is_certain=True)]
        return []

    def _vanished_constant(self, op: _Computation) -> list[Suspect]:
        if constant := vanished_constant(op.node, op.operands):
            return [dataclasses.replace(op.suspect(RootReason.UNDERFLOW, is_certain=True), constant=constant)]
        return []

    def _zero_factors(self, factors: Sequence[SingleEntry]) -> list[Suspect]:
        """The suspects behind a product's zero factors. If one of those is meant to be zero, there are none."""
        found: list[Suspect] = []
        for factor in factors:
            if factor.value == 0:
                if not (suspects := self._of(factor, Flaw.ZERO)):
                    return []
                found = found or suspects
        return found

    def _zero_matrix_product(self, op: _Computation) -> list[Suspect]:
        terms = [abs(left.value * right.value) for left, right in op.pairs if left.value and right.value]
        if terms and max(terms) < float(jnp.finfo(op.entry.dtype).tiny):
            return [op.suspect(RootReason.UNDERFLOW, is_certain=True)]
        if terms:
            return [op.suspect(RootReason.CANCELLATION)]
        found: list[Suspect] = []
        for pair in op.pairs:
            if len(found) < MAX_SUSPECTS and self._visits_left > 0:
                found += self._zero_factors(pair)
        return found

    def _cancelled(self, op: _Computation) -> list[Suspect]:
        """The suspects for terms that cancel. A term that was rounded to 1, or by a cast, comes before the sum."""
        if _is_fused(op):
            return [op.suspect(RootReason.FUSION, is_certain=True)]
        cancellation, rounded = op.suspect(RootReason.CANCELLATION), []
        if len(op.operands) == 2 and op.entry.value == 0:
            flaw = Flaw.ONE if abs(op.operands[0].value) == 1 else Flaw.CAST
            left, right = (self._of(operand, flaw) for operand in op.operands)
            if flaw is Flaw.CAST:  # both terms must have been cast
                rounded = left + right if left and right else []
            else:  # two computed terms may both be 1 by chance
                rounded = [suspect for suspect in left + right if suspect.is_certain or not (left and right)]
        return [*(dataclasses.replace(suspect, through=cancellation.recorded) for suspect in rounded), cancellation]

    def _infinite(self, op: _Computation) -> list[Suspect]:
        name, values = op.node.name, [operand.value for operand in op.operands]
        if infinite := [operand for operand in op.operands if math.isinf(operand.value)]:
            return self._of_any(infinite, Flaw.INFINITE)
        overflows = _ops.of_primitive(name).overflows
        if name == "exp" or (overflows and overflows(values, op.entry.value)):
            return [op.suspect(RootReason.OVERFLOW, is_certain=True)]
        return self._of_any([operand for operand in op.operands if operand.value == 0], Flaw.ZERO)

    def _one(self, op: _Computation) -> list[Suspect]:
        name, first = op.node.name, op.operands[0]
        if name in _COPIES and op.copied:
            return self._of_any(op.copied, Flaw.ONE)
        earlier = []
        if name in _PRODUCTS | _POWERS | {"div"} and abs(op.entry.value) == 1:
            earlier = self._of_any(op.copied, Flaw.ONE)
        # A sigmoid, a tanh or an exp is never exactly 1 here, so each is certain to have rounded.
        is_squashed = _ops.has_trait(name, Trait.SQUASHES) and math.isfinite(first.value) and not is_mask(first)
        is_certain = is_squashed or name in _CASTS or (name == "exp" and first.value != 0)
        return [*earlier, op.suspect(RootReason.ROUNDING, is_certain)]

    def _sign(self, op: _Computation) -> list[Suspect]:
        name, value = op.node.name, op.entry.value
        if name in _COPIES - {"abs"}:
            return self._of_any(op.copied or op.operands[:1], Flaw.SIGN)
        if name in ("mul", "div"):
            return self._of_any(op.operands, Flaw.SIGN)
        if name == "dot_general":
            largest = max(abs(left.value * right.value) for left, right in op.pairs)
            return [op.suspect(RootReason.CANCELLATION)] if abs(value) < CANCELS_BELOW * largest else []
        if name not in _SUMS:
            return []
        terms = sorted(op.operands, key=lambda term: -abs(term.value))
        earlier = self._of(terms[0], Flaw.SIGN)
        if abs(value) < CANCELS_BELOW * abs(terms[0].value):
            return self._cancelled(op) + earlier
        return earlier

    def _cast(self, op: _Computation) -> list[Suspect]:
        if op.node.name in _CASTS and op.entry.dtype.itemsize <= op.operands[0].dtype.itemsize:
            return [op.suspect(RootReason.ROUNDING)]
        return self._of_any(op.copied, Flaw.CAST) if op.node.name in MOVES else []

    def _go_on_in(self, entry: SingleEntry, scope: Scope, slot: int, element: Element, flaw: Flaw) -> list[Suspect]:
        """Go on with the same number in another scope, unless a body that runs alone rounds it quite differently."""
        other = SingleEntry.at(scope, slot, element)
        if math.isclose(other.value, entry.value, rel_tol=CANCELS_BELOW):
            return self._of(other, flaw)
        return []

    def _into_body(self, entry: SingleEntry, node: Node, flaw: Flaw) -> list[Suspect]:
        scope, result, element, step = entry.scope, node.outs.index(entry.slot), entry.element, 0
        if node.name in LOOPS:
            if result < scope.loop(node).carried:
                return self._carried(entry, scope, node, result, scope.length(node), flaw)
            step, element = scope.loop(node).index(element[0]), element[1:]
        body = scope.enter(node, step)
        return self._go_on_in(entry, body, body.graph.outputs[result], element, flaw)

    def _out_of_body(self, entry: SingleEntry, flaw: Flaw) -> list[Suspect]:
        source = entry.scope.source(entry.slot)
        if source is None:
            return []
        if source.carry is not None:
            return self._carried(entry, source.scope, source.node, source.carry, entry.scope.step, flaw)
        element = entry.element if source.row is None else (source.row, *entry.element)
        return self._go_on_in(entry, source.scope, source.slot, element, flaw)

    def _carried(
        self, entry: SingleEntry, scope: Scope, node: Node, position: int, steps: int, flaw: Flaw
    ) -> list[Suspect]:
        """Jump to the iteration at which an entry of a loop's carry got the value that it has after `steps`."""
        step = _step_that_changed(entry, scope, node, position, steps)
        if step is None:
            found = self._go_on_in(entry, scope, scope.first_carry(node, position), entry.element, flaw)
            # A total stays 0 if each of its terms underflows. One iteration is enough to see that.
            key = (node.site.path, scope.iterations, position, entry.element)
            if found or not steps or self._unchanged.setdefault(key, steps) != steps:
                return found
            step = steps - 1
        body = scope.enter(node, step)
        return self._go_on_in(entry, body, body.graph.outputs[position], entry.element, flaw)


def _step_that_changed(entry: SingleEntry, scope: Scope, node: Node, position: int, steps: int) -> int | None:
    """The iteration that gave a carried entry its value. It looks back twice as far each time, and then bisects."""

    def has_value(step: int) -> bool:
        return float(scope.carry(node, position, step)[entry.element]) == entry.value

    before, after = steps, steps
    while has_value(before):
        if before == 0:
            return None
        before, after = max(0, 2 * before - steps - 1), before
    changed = bisect.bisect_left(range(after), True, lo=before + 1, key=has_value) - 1
    return changed if changed < steps else None


def _is_fused(op: _Computation) -> bool:
    """Whether a fused multiply-add is the cause: two terms of equal size left a remainder, and one is a product."""
    if len(op.operands) != 2 or op.entry.value == 0 or op.node.name not in ("add", "sub"):
        return False
    left, right = op.operands
    makers = [operand.scope.graph.origin(operand.slot, MOVES | {"neg"}) for operand in op.operands]
    return abs(left.value) == abs(right.value) and any(maker and maker.name in _PRODUCT_MAKERS for maker in makers)


def _as_user_sees_it(op: _Computation, suspect: Suspect) -> Suspect:
    """Adjust a suspect that lies inside a call of the user's, given a later operation `op` of the same call."""
    site, recorded = op.node.site, suspect.recorded
    if site.path == recorded.site.path or op.node.name in _COPIES or site.frames != recorded.site.frames:
        return suspect
    if op.flaw is Flaw.ONE:  # report the softmax that is 1, and not the sum inside it
        return dataclasses.replace(suspect, recorded=_recorded(op.entry, op.node, op.flaw), operands=())
    return dataclasses.replace(suspect, is_inner=suspect.is_inner or site.name != recorded.site.name)

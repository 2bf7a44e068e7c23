"""Asking the registry why an operation failed, and what to use in its place.

The registry knows primitives such as `sqrt`, and functions such as `jnp.linalg.norm`. What it says about the function
that the user called is preferred to what it says about the primitive that fails inside.
"""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ... import _ops
from ..._jax.arrays import is_inexact
from ..._jax.derivative_lines import have_same_origin
from ..._jax.tracebacks import is_custom_call
from ..._jaxpr.identify.functions import library_calls
from ..._jaxpr.identify.libraries import library_frames
from ..._jaxpr.sites import ELEMENTWISE, MOVES, Site
from ..._ops import Cause, Match, Overflow, Remedy, Trait
from ..._replay.replay import Replay
from ..._report.evidence.nonfinite import MadeByOperation, PassedArgument
from ..._report.evidence.place import Scalar
from ..._source.files import only_dispatches, package_of

log = logging.getLogger("gradguard")

# These causes can apply to any operation, so they are not in the registry.
_OVERFLOW = Overflow(
    "The result overflows", "Rescale the inputs or the weights, work with logarithms, or use a wider dtype."
)
_OVERFLOW_IN_LOOP = Overflow("The result overflows", "Rescale what the loop computes with, or use a wider dtype.")
_OVERFLOW_BACKWARD = Overflow(
    "The gradient overflows", "Rescale the loss or the values that it is computed from, or use a wider dtype."
)
_UNDEFINED = Cause(
    "That has no defined value", "Mask with a large finite number, or handle the infinite entries separately."
)
_UNKNOWN = Cause("Its operands are finite")
_UNKNOWN_SLOPE = Cause("Its derivative there is not finite")
_WRITTEN = Cause("It is a constant written here", "Mask it before it reaches the output, or use a finite one.")
_ON_PURPOSE = Cause(
    "That is a constant in the function. It may stand for a bad argument, an empty selection, or a solve that failed",
    "Check its arguments and, for a solver, its status and its limit on steps.",
)

_ZERO_TIMES_LOG = Cause(
    "That is one factor of 0 * log(0), which is usually meant to be 0",
    "Write the product with jax.scipy.special.xlogy or xlog1py, which give 0 there.",
)
_MAXIMUM_ROUNDED = Cause(
    "At that size, rounding can leave a remainder where it subtracts the maximum, and exp of that is out of range",
    "Scale its argument down, or use a wider dtype.",
)
# exp leaves float32's range at about 100, and only numbers at least this large have a rounding error near that.
_LARGE_LOGIT = 1e8

# These take the place of a primitive's own advice, or add to it. See `FailingCall.advice`.
_MASK_THE_OPERAND = "Mask the operand too: a where before this can give the masked entries a harmless value."
_MASK_THE_ARGUMENTS = "Mask the arguments too: a where before this call can give the masked entries a harmless value."
_SCALE_THE_ARGUMENTS = "Rescale the arguments of this call, or give it a wider dtype."
_UPSTREAM = "look for a newer release, or report it there."
_USE_REVERSE_MODE = "Differentiate in reverse mode, as jax.jacrev does, or keep the operation from seeing this point."
_FROM_LOOP_STATE = "The loop's state feeds it: if an earlier iteration overshot, use a smaller or bounded step."


class Explanation(NamedTuple):
    """Why an operation failed, and the function that the registry suggests in its place.

    Attributes:
        inside: If the suggestion replaces only a part of the user's call, the name of that part.
    """

    cause: Cause
    remedy: Remedy | None = None
    inside: str | None = None


class FailingCall:
    """The call on the user's line that contains a failing equation, such as the `jnp.std(x)` around a `sqrt`."""

    def __init__(self, replay: Replay, site: Site) -> None:
        self._site = site
        # The same line may call different functions at different times, so the callers must be the same too.
        sites = [node.site for node in replay.graph.nodes if not node.link and node.site.frames == site.frames]
        # A line inside a custom derivative rule has no primal equations, so all of its equations count.
        self._value_sites = list(filter(replay.is_primal, sites)) or sites
        self._sites = sites
        self._holds_a_derivative = site.derivative_order > replay.gradient

    @cached_property
    def _matches(self) -> list[Match]:
        """What the registry knows of the functions around the equation, outermost first, and last of its primitive."""
        found = _ops.matches(self._site)
        if len(found) > 1 or not self._value_sites:
            return found
        # The traceback of an equation in a derivative rule doesn't show the function that the rule belongs to. But
        # that function is on the stack of every equation that computes the call's value.
        stacks = [library_calls(site) for site in self._value_sites]
        shared = [function for function in stacks[0] if all(function in stack for stack in stacks)]
        return _ops.matches(self._site, shared)

    def _has_trait(self, trait: Trait) -> bool:
        outermost = self._matches[0]
        return outermost.is_called_directly and trait in outermost.operation.traits

    @cached_property
    def _primitives(self) -> set[str]:
        """The primitives with which the call computes its floating-point value."""
        forward = [site for site in self._value_sites if not site.transposed] or self._value_sites
        computing = [site for site in forward if site.name not in MOVES]
        return {self._written(site).name for site in computing if any(is_inexact(var.aval) for var in site.eqn.outvars)}

    def _written(self, site: Site) -> Site:
        """The operation that an equation is or, where the value holds a derivative, the one whose rule it is in."""
        if not self._holds_a_derivative or is_custom_call(site.traceback):
            return site
        return next(other for other in self._sites if have_same_origin(other.eqn, site.eqn) and other.name not in MOVES)

    @property
    def is_one_operation(self) -> bool:
        """Whether the call computes with one primitive, as `jnp.sqrt` does. `jnp.log10` has a product too."""
        return len(self._primitives) <= 1 or self._has_trait(Trait.IS_ITS_PRIMITIVE)

    @property
    def hides_the_operation(self) -> bool:
        """Whether the failing equation is inside the call or its derivative, with operands that the user never saw."""
        if not self._site.frames:
            return False
        if self.is_one_operation:
            return bool(self._primitives) and self._site.name in ELEMENTWISE - MOVES - self._primitives
        # An operator has several primitives too where its derivative is a part of the value, as in Newton's method.
        stacks = [library_calls(site) for site in self._value_sites]
        return any(not only_dispatches(function.file) for stack in stacks for function in stack)

    def revised_for(self, arguments: Sequence[PassedArgument], explanation: Explanation) -> Explanation:
        """Correct an explanation in the light of the call's arguments.

        Inside a softmax, a sum of 0 looks as if every entry were masked. Huge finite arguments show that it is
        rounding.
        """
        if len(arguments) != 1 or Trait.SUBTRACTS_ITS_MAXIMUM not in _ops.called(self._site).traits:
            return explanation
        largest = np.abs(arguments[0].largest)
        if np.isfinite(largest) and largest > _LARGE_LOGIT and self._site.name in ("div", "exp", "log"):
            return explanation._replace(cause=_MAXIMUM_ROUNDED)
        return explanation

    def revised_for_product(self, made: MadeByOperation, product: Site, explanation: Explanation) -> Explanation:
        """Correct an explanation if the fault is `0 * log(0)`, whose operand may be quite valid.

        Args:
            product: The operation at which the infinity became NaN.
        """
        is_log_of_zero = self._site.name in ("log", "log1p") and not made.in_slope and made.value == -np.inf
        if not is_log_of_zero or product.name != "mul" or product.transposed:
            return explanation
        # If one is a library's and the other isn't, each may be just as its author meant it.
        is_users = not (self.hides_the_operation or library_frames(self._site) or library_frames(product))
        is_one_formula = is_users or product.frames == self._site.frames
        return explanation._replace(cause=_ZERO_TIMES_LOG) if is_one_formula else explanation

    def is_about_function(self, cause: Cause) -> bool:
        """Whether a cause's text is about a whole function, and not about the primitive that fails in it."""
        entries = [match.operation for match in self._matches[:-1]]
        if cause in (_ON_PURPOSE, _MAXIMUM_ROUNDED):
            return True
        return any(cause in (*each.domain, *each.singular, each.infinity) for each in entries)

    def advice(self, cause: Cause, made: MadeByOperation, reads_carry: bool) -> str:
        """A cause's advice, fitted to what the user can change here. It is empty if nothing specific is known.

        Args:
            reads_carry: The operands depend on what earlier iterations of a loop have computed.
        """
        inside = made.place.library_frames
        package = package_of(inside[0].file) if inside else None
        is_hidden = package is not None or self.hides_the_operation
        # For an empty row of a softmax, its own advice says which value is harmless.
        if made.mask and not made.unset_memory and not self._has_trait(Trait.SUBTRACTS_ITS_MAXIMUM):
            if not is_hidden:
                return _MASK_THE_OPERAND
            if list(made.mask.callers) != self._site.frames:
                return _MASK_THE_ARGUMENTS
            if package:
                return f"The fault is in {package}, which masks the result and not the operand: {_UPSTREAM}"
        if made.derivative and made.derivative.is_finite_in_reverse and not package:
            return _USE_REVERSE_MODE
        if cause is _ZERO_TIMES_LOG and is_hidden:
            return f"The arguments may well be valid, and it is for {package or 'JAX'} to handle this: {_UPSTREAM}"
        if not self._asks_for_an_edit(cause, is_in_package=package is not None):
            return cause.advice
        if is_hidden and isinstance(cause, Overflow):
            return _SCALE_THE_ARGUMENTS
        if is_hidden:
            return f"If the call's arguments are valid, the fault is in {package}: {_UPSTREAM}" if package else ""
        if reads_carry and cause.advice and not isinstance(cause, Overflow):
            return f"{cause.advice} {_FROM_LOOP_STATE}"
        return cause.advice

    def _asks_for_an_edit(self, cause: Cause, is_in_package: bool) -> bool:
        """Whether a cause's advice is to change the failing operation itself, and not what is passed to the call."""
        *functions, primitive = (match.operation for match in self._matches)
        if self._site.name in ELEMENTWISE and cause in (*primitive.domain, *primitive.singular):
            return not self.is_about_function(cause)
        # A function such as `jnp.linalg.norm` is out of reach too, if it is a library that calls it.
        of_jax = [entry for entry in functions if entry.remedy and _ops.is_built_in(entry.remedy)]
        is_of_slope = any(cause in entry.singular and cause not in entry.domain for entry in of_jax)
        return is_in_package and (is_of_slope or cause in (_UNDEFINED, _UNKNOWN, _UNKNOWN_SLOPE))

    @property
    def is_known_whole(self) -> bool:
        """Whether the call is a single operation, or a function for which the registry has a replacement."""
        outermost = self._matches[0]
        return self.is_one_operation or (outermost.is_called_directly and outermost.operation.remedy is not None)

    @property
    def signals_failure(self) -> bool:
        """Whether a constant NaN or infinity here is a function's way to say that it has no answer."""
        return any(match.operation.infinity for match in self._matches)

    @property
    def copies_constant(self) -> bool:
        """Whether a constant here is one that the user wrote, and not one inside a function that they call."""
        return not self.signals_failure and (self.is_one_operation or self._has_trait(Trait.COPIES_CONSTANTS))

    def why_constant(self) -> Explanation:
        """Explain a NaN or an infinity that is a constant, and was never computed."""
        for match in self._matches:
            if match.operation.infinity:
                return Explanation(match.operation.infinity)
        return Explanation(_WRITTEN if self.copies_constant else _ON_PURPOSE)

    def why_converted(self, operands: Sequence[Scalar]) -> Explanation:
        """Explain a NaN that was made from an infinity which the user wrote or passed in."""
        return self._from_functions(operands, in_slope=False) or Explanation(_UNDEFINED)

    def why_failed(self, operands: Sequence[Scalar], in_slope: bool, in_derivative: bool) -> Explanation:
        """Explain a result, or a slope, that isn't finite although the operands are.

        Args:
            in_slope: It is the slope of this equation that fails, and not its result.
            in_derivative: Only the call's derivative depends on what fails, as for any equation of a derivative rule.
        """
        if specific := self._from_functions(operands, in_slope or in_derivative):
            return specific
        primitive = self._matches[-1]
        cause = self._cause_in(primitive, operands, in_slope) or (_UNKNOWN_SLOPE if in_slope else _UNKNOWN)
        for match in self._matches[:-1]:
            if self._has_remedy(match):
                return self._with_remedy(cause, match)
        return self._with_remedy(cause, primitive)

    def _from_functions(self, operands: Sequence[Scalar], in_slope: bool) -> Explanation | None:
        """The explanation from the outermost function that has a cause for these operands, if any has."""
        for i, match in enumerate(self._matches[:-1]):
            if cause := self._cause_in(match, operands, in_slope):
                return self._with_remedy(cause, next(filter(self._has_remedy, self._matches[i:]), match))
        return None

    def _has_remedy(self, match: Match) -> bool:
        remedy = match.operation.remedy
        return remedy is not None and self._site.eqn.primitive in remedy.replacements

    def _with_remedy(self, cause: Cause, match: Match) -> Explanation:
        if not self._has_remedy(match):
            return Explanation(cause)
        is_whole_call = match.is_called_directly
        if match is self._matches[-1]:  # the failing primitive may only be in the derivative of the one that is called
            is_whole_call = self.is_one_operation and self._site.name in self._primitives
        return Explanation(cause, match.operation.remedy, None if is_whole_call else match.name)

    def _cause_in(self, match: Match, operands: Sequence[Scalar], in_slope: bool) -> Cause | None:
        for cause in match.operation.singular if in_slope else match.operation.domain:
            if cause.primitive in (None, self._site.eqn.primitive) and _holds(cause, operands):
                return cause
        return None


def _holds(cause: Cause, operands: Sequence[Scalar]) -> bool:
    """Whether the operands meet a cause's condition."""
    if cause.when is None:
        return True
    if not operands:
        return False
    try:
        return bool(cause.when(*operands))
    except Exception as error:  # a library's faulty test must not cost the user their line
        log.warning("gradguard: the test of the cause %r raised %r", cause.text, error)
        return False


def why_overflowed(is_gradient: bool, in_loop: bool) -> Explanation:
    if is_gradient:
        return Explanation(_OVERFLOW_BACKWARD)
    return Explanation(_OVERFLOW_IN_LOOP if in_loop else _OVERFLOW)

"""An entry of the registry, `Operation`, and the types of its fields."""

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend.core import Primitive

from .._jaxpr.graph import Graph
from .._jaxpr.sites import Site
from .._report.evidence.place import Range, Scalar
from .._report.evidence.zero import ZeroReason

# Stands in for a primitive, and is called as JAX calls a primitive's rules: `replacement(*operands, **params)`.
# It may return NotImplemented, to leave the primitive as it is.
Replacement = Callable[..., Any]


@dataclass(frozen=True)
class Cause:
    """Why an operation fails, and what to do about it.

    ```python
    from gradguard.extend import Cause

    empty = Cause("The tank is empty", "Refill it first.", primitive=jax.lax.log_p, when=lambda level: level == 0)
    ```

    Attributes:
        text: One sentence, without its full stop. It follows "... got 0.0 and gave -inf."
        advice: What to do, in full sentences.
        primitive: For a function's entry: the cause holds only if this primitive is the one that fails inside it.
        when: The cause holds only if this test passes. It gets the operands of the failing primitive, which must be
            elementwise, at the failing entry.
    """

    text: str
    advice: str = ""
    primitive: Primitive | None = None
    when: Callable[..., Any] | None = None


class Overflow(Cause):
    """The true result is finite, but too large. The name of the dtype is added to the text."""


@dataclass(frozen=True)
class Remedy:
    """A function to use in place of the one that fails. It is offered only if a replay with it cures the step.

    ```python
    from gradguard.extend import Remedy

    remedy = Remedy("tanks.safe_outflow", {jax.lax.sqrt_p: lambda level, **params: gg.safe_sqrt(level)})
    ```

    Attributes:
        name: What the user is told to call.
        replacements: What that function does differently: for each primitive that it avoids, the function that it uses
            instead. Like JAX's own rules, this gets the primitive's operands, and its parameters by keyword.
    """

    name: str
    replacements: Mapping[Primitive, Replacement]


class Trait(enum.Flag):
    """Facts about an operation that some algorithm needs."""

    NONE = 0

    # For following a NaN or an infinity backwards through a primitive.
    KEEPS_FINITE = enum.auto()  # finite operands give a finite result, and infinite ones give no NaN
    PICKS = enum.auto()  # an infinity in the result is a copy of an equal one in an operand
    USES_EVERY_ENTRY = enum.auto()  # each entry of each operand reaches the result
    FIXED_WIRING = enum.auto()  # which entry feeds which doesn't depend on floating-point values
    SELECTS = enum.auto()  # it picks a value by a test, which a NaN fails: `jnp.median` then picks a NaN of its own
    LOOPS_ON_A_TEST = enum.auto()  # a NaN fails its test, so a solver ends with its work undone
    FROM_A_LIBRARY = enum.auto()  # its derivative is written with JAX's primitives, so it is suspected before those
    IN_SINGULAR_SLOPES = enum.auto()  # derivative rules use it for the factor that becomes infinite

    # For zero and negligible gradients.
    SUMS = enum.auto()  # its terms can cancel
    SCALES = enum.auto()  # a factor of zero stops the gradient of the other
    JOINS = enum.auto()  # an operand becomes one part of a larger array
    SQUASHES = enum.auto()  # its slope falls off steeply on both sides
    REFUSES_COTANGENTS = enum.auto()  # it raises if one arrives, even one that is zero
    NORMALISES = enum.auto()  # its result is constant if it runs over a single entry

    # For functions.
    IS_ITS_PRIMITIVE = enum.auto()  # the primitive's remedy replaces the whole call
    CHOOSES = enum.auto()  # users call it to keep a bad value out of the result
    COPIES_CONSTANTS = enum.auto()  # an infinity inside it is one that the caller wrote
    TESTS_FOR_AN_EVENT = enum.auto()  # a solver stops at the end of the step in which this gives True
    SOLVES_BACKWARD = enum.auto()  # an adjoint that gets the state back by solving from the end time to the start
    SUBTRACTS_ITS_MAXIMUM = enum.auto()  # the `stop_gradient` inside it changes no derivative
    MOVES_TIES = enum.auto()  # its derivative at a tie is taken a short step away, and is only that accurate


class Measured(Protocol):
    """A program that has been run, with the range of each value."""

    graph: Graph

    def extent(self, slot: int) -> Range | None: ...


class Clamp(NamedTuple):
    """The domain that a safe primitive clamps its operands to.

    Attributes:
        needs: The domain in words.
        is_far_outside: From the operands, the entries that are further outside than rounding explains.
        operand: The position of the operand to show.
    """

    needs: str
    is_far_outside: Callable[..., jax.Array]
    operand: int = 0


class Residual(NamedTuple):
    """How far a solver's result is from solving its equation.

    Attributes:
        size: The largest entry of what should be 0.
        negligible: That of a result which is as good as converged.
        count: How many of the solver's first results are the solution.
    """

    size: Any
    negligible: Any
    count: Any


MeasureResidual = Callable[[Site, Sequence[Any]], Residual | None]  # None if this solve has none that can be had


@dataclass(frozen=True, kw_only=True)
class Operation:
    """What is known about a primitive or a function. Of several causes, a report gives the first that holds.

    Attributes:
        domain: Why its result can be NaN or infinite, for finite operands.
        singular: Why its derivative can be, where its result is finite.
        infinity: Why it returns an infinity or a NaN on purpose, as a sign that it has no answer.
        overflows: Gets the operands and the result at the failing entry, and says whether the true result is finite.
        remedy: What to use instead.
        options: Keywords of a function that may cure it, with the values to try. None changes a finite result.
        repair: What `stabilize` differentiates in its place, because its slope is undefined and not just infinite.
        strong_zero: What `stabilize` runs in its place inside a derivative, so that 0 times anything is 0.
        flat: Why it can pass back no gradient at all.
        flat_from: The operand from which it is flat because it is clipped, if that is not the reason in `flat`.
        is_solved: Gets a measured run and its operand's slot. True if being flat at a loss of 0 is no fault, as for a
            hinge loss whose margin is met.
        deliberate: What to call it, if its derivative is meant to differ from its slope.
        residual: For a solve with an implicit derivative: measures how far its result is from solving its equation.
        clamp: For a safe primitive, its domain.
        activation: For an activation function, the kind of statistics to keep: "relu", "tanh" or "logistic".
        symbol: For a binary operator, how it is written, such as "/".
        inner: For a function: the primitives inside it that `flat` and `activation` speak of, besides its custom call.
    """

    domain: Sequence[Cause] = ()
    singular: Sequence[Cause] = ()
    infinity: Cause | None = None
    overflows: Callable[[Sequence[Scalar], Scalar], bool] | None = None
    remedy: Remedy | None = None
    options: Sequence[tuple[str, Any]] = ()
    repair: Replacement | None = None
    strong_zero: Replacement | None = None
    flat: ZeroReason | None = None
    flat_from: float | None = None
    is_solved: Callable[[Measured, int], bool] | None = None
    deliberate: str | None = None
    residual: MeasureResidual | None = None
    clamp: Clamp | None = None
    activation: str | None = None
    symbol: str | None = None
    inner: Collection[str] = ()
    traits: Trait = Trait.NONE


class Named(NamedTuple):
    """The key for library functions that are defined under a name, in one `package` or in any.

    It serves for a library that may not be installed, and for a family, such as every distribution's `log_prob`.
    """

    name: str
    package: str | None = None


# A primitive's name stands for it, since not all versions of JAX have or export the same ones.
Key = str | Primitive | Named | Callable[..., Any]
Entries = list[tuple[Sequence[Key], Operation]]

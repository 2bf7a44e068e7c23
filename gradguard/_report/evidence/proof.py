"""What a trial has shown: the change that was tried, and how its result compares with the truth."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..edits import Edit


class ChangeKind(enum.Enum):
    FUNCTION = enum.auto()  # another function is called, such as a safe primitive
    COPY = enum.auto()  # likewise, and that is a short version of a safe primitive which is added to the file
    FORM = enum.auto()  # the formula is written in a stable way
    GUARD = enum.auto()  # a `where` keeps the operand away from the one point at which the operation fails
    MASK = enum.auto()  # a mask that the code applies to a result is applied to the operand too
    OFFSET = enum.auto()  # an operand that is exactly 0 is made a negligible number
    OPTION = enum.auto()  # the call gets a keyword
    CAST = enum.auto()  # an operand gets a wider dtype
    WRAPPER = enum.auto()  # a transformation goes around a call or a function
    SEVERAL = enum.auto()  # changes that are shown as one


class CodeChange(NamedTuple):
    """A change in words.

    Attributes:
        name: What is put in, such as "gg.safe_sqrt" or "max_squarings=32".
        target: What a wrapper goes around, what is cast, or the condition of a mask.
    """

    kind: ChangeKind
    name: str
    target: str = ""


class FixVerdict(enum.Enum):
    """How the changed step compares with the truth."""

    RIGHT = enum.auto()
    KINK = enum.auto()  # the slope differs from side to side, and this one lies between
    STEEP = enum.auto()  # the true slope is infinite in some entries, and the others are right
    NO_VALUE = enum.auto()  # the operation is undefined, as 0 / 0 is, and stays so at all points nearby
    SURROGATE = enum.auto()  # the true slope is of no use, and this is the usual one to take instead
    MASKS = enum.auto()  # the operand is really outside the domain, and the change only hides that
    WRONG = enum.auto()  # it is finite, but not what 64 bits give
    BREAKS_OTHERS = enum.auto()  # it cures this step, and breaks something else
    NOT_THE_SLOPE = enum.auto()  # it is what a derivative rule means to give, but the function's slope is another
    OTHER_LOSS = enum.auto()  # it is right, and so moves a loss that was finite but wrong
    UNCONFIRMED = enum.auto()  # there is nothing to compare with

    @property
    def is_proven(self) -> bool:
        return self in (FixVerdict.RIGHT, FixVerdict.KINK, FixVerdict.STEEP, FixVerdict.NO_VALUE, FixVerdict.SURROGATE)

    @property
    def is_refuted(self) -> bool:
        return self in (FixVerdict.MASKS, FixVerdict.WRONG, FixVerdict.BREAKS_OTHERS)


class Regression(enum.Enum):
    """What a change breaks, although it cures the failing step. Reports store the name, in lower case."""

    DTYPE = enum.auto()  # a result gets another dtype
    QUANTISER = enum.auto()  # a rounding that the program makes on purpose is gone
    HEALTHY = enum.auto()  # an input that was right gets another value or gradient
    NEW_FAULT = enum.auto()  # an input that was right gets a NaN or an infinity
    DOMAIN = enum.auto()  # an input for which the step has no value gets a finite one
    # For the remaining members, the change turns a NaN into a wrong number. They say where:
    OTHER_ARGUMENTS = enum.auto()  # at the same singular point, with other values for the other arguments
    BESIDE = enum.auto()  # very close to the failing input
    OTHER_INPUT = enum.auto()  # anywhere else
    CURVATURE = enum.auto()  # in the second derivative, at the failing input


class TruthBasis(enum.Enum):
    """What was taken as the truth. Each is computed in 64 bits."""

    SAME_POINT = enum.auto()  # a run at the failing input
    LIMIT = enum.auto()  # from points nearby
    DIFFERENCES = enum.auto()  # finite differences of the loss


class Judgement(NamedTuple):
    """A verdict on a change, with the largest relative `error` of any output or leaf.

    Attributes:
        is_of_excerpt: The truth was computed for the operations around the edit, and not for the whole step.
    """

    result: FixVerdict
    error: float | None = None
    basis: TruthBasis | None = None
    regression: Regression | None = None
    is_of_excerpt: bool = False


class RejectedChange(NamedTuple):
    """An obvious change that is not offered, such as a safe primitive, and what it breaks."""

    change: CodeChange
    judgement: Judgement


@dataclass(frozen=True, kw_only=True)
class Proof:
    """A change that was replayed, and made its fault go away.

    Attributes:
        judgement: For the step with the changes for all its faults together. None if one of those has no change.
        is_finite: Whether everything became finite. If not, this fault is gone and another one shows.
        with_gradient: Whether the replay included the gradient.
        same_loss: None if the step has no loss.
        loss: What the loss became.
        is_differentiated: Whether that number is a loss, and not just a function's result.
        only_in_jaxpr: The program's source could not be run again, so the change was made in its jaxpr.
        edits: The edits of files, for `Report.patch`.
        diff: The changed lines to show, those of notebook cells too.
        package: The installed package whose source the change is in. It is then for that package's maintainers.
        upstream: Beside a change in the user's code, one in the package that has the fault.
        flat_slope_error: How far off the gradient is with a safe primitive, if that was tried and is wrong.
        rejected: A safe primitive that also cures the step, but isn't offered.
    """

    change: CodeChange
    judgement: Judgement | None
    is_finite: bool
    with_gradient: bool
    same_loss: bool | None
    loss: float | None
    is_differentiated: bool
    only_in_jaxpr: bool
    edits: Sequence[Edit] = ()
    diff: Sequence[str] = ()
    package: str | None = None
    upstream: "Proof | None" = None
    flat_slope_error: float | None = None
    rejected: RejectedChange | None = None

    @property
    def is_proven(self) -> bool:
        return self.judgement is not None and self.judgement.result.is_proven


def with_upstream(own: Proof | None, upstream: Proof | None) -> Proof | None:
    """Join the proofs of a change in the user's code and of one in a package. The second counts only if it holds."""
    if upstream is None or not upstream.is_proven:
        return own
    return replace(own, upstream=upstream) if own else upstream

"""Two programs that should agree, and don't."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..finding import Frame
from .place import Element, Evidence, Place, Scalar
from .precision import Culprits, Unlocated


class ResultGap(NamedTuple):
    """A result's relative `gap` in norm. For a scalar, `values` are the candidate's and the right one.

    For integers, booleans and keys it `is_count`: the share of the entries that are unequal.
    """

    name: str
    gap: float
    values: tuple[Scalar, Scalar] | None = None
    is_count: bool = False


class CommonFactor(NamedTuple):
    """The candidate has `factor` times the reference's value. `meaning` says what else it, or its inverse, is."""

    factor: float
    meaning: str | None = None


class EditKind(enum.Enum):
    """A small edit of one operation."""

    CONSTANT = enum.auto()  # the reference's constant in place of its own
    DROP = enum.auto()  # it is left out
    LINE = enum.auto()  # its whole line is left out
    OPERATOR = enum.auto()
    ORDER = enum.auto()  # its operands are exchanged
    AXIS = enum.auto()  # two axes of an operand are exchanged
    CONJUGATE = enum.auto()  # an operand is conjugated
    STOP = enum.auto()  # an operand gets no gradient
    SHIFT = enum.auto()  # a whole number is added to its result
    OVER_SHARDS = enum.auto()  # its result is summed over the shards
    VARIABLE = enum.auto()  # another value takes the place of an operand
    FACTOR = enum.auto()


class TriedEdit(NamedTuple):
    """`new` is the edit's constant, operator, shift or factor, or the line of its other value.

    `old` is the constant that it replaces. If the edit helps only when it is made for one of the line's callers, `call`
    is that one.
    """

    kind: EditKind
    new: float | str | Frame | None = None
    old: float | None = None
    call: Frame | None = None


@dataclass(frozen=True, kw_only=True)
class ValueGap:
    """The first value that is seen to differ, by its entry that is furthest off.

    Attributes:
        rows: If only a part differs: an axis, and the indices along it.
        offset: What the candidate has more in every entry, if that is the same for all.
    """

    frame: Frame | None
    element: Element
    own: Scalar
    right: Scalar
    rows: tuple[int, Sequence[int]] | None = None
    factor: CommonFactor | None = None
    offset: float | None = None


class Counterpart(NamedTuple):
    """The call stack of the line that does the same job in the reference and, for PyTorch, the path of its module."""

    frames: Sequence[Frame] = ()
    module: str | None = None


@dataclass(frozen=True, kw_only=True)
class Parting:
    """Where the candidate leaves the reference.

    Attributes:
        suspects: If the place isn't confirmed, it is the first of these.
        edit: An edit of the place's operation with which the results agree.
        cures: How many of the first suspects have such an edit.
        is_substituted: Whether the results agree once the reference's value stands in for that of `value`.
        tested_on: The results that those trials looked at, if not all that differ.
        is_random: Whether the programs draw other random numbers, from the key that the place makes or uses.
        repeats_draws: Whether the candidate draws the same numbers several times there, and the reference doesn't.
    """

    place: Place
    is_backward: bool
    suspects: Sequence[Frame] = ()
    counterpart: Counterpart = Counterpart()
    value: ValueGap | None = None
    edit: TriedEdit | None = None
    cures: int = 0
    is_substituted: bool = False
    tested_on: Sequence[str] = ()
    is_random: bool = False
    repeats_draws: bool = False


class SourceText(NamedTuple):
    file: str
    first_line: int
    lines: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class FormulasDiffer(Evidence):
    """The results differ in 64 bits too.

    Attributes:
        results: Those that differ, the first or the worst first.
        only_gradients: Whether the programs are losses with the same value.
        is_invisible: Whether the gap is too small for the programs' own dtypes to show.
        is_only_in_64_bits: Whether the results agree in those dtypes, though the gap is large enough to show.
        factor: One that all differing results have.
        parting: None if no line was found, or not yet.
        agree_with_draws_held: For programs that draw other numbers: whether they agree if all draws are made equal.
        sources: The source around the lines, for "reference" and "candidate".
    """

    results: Sequence[ResultGap]
    only_gradients: bool = False
    is_invisible: bool = False
    is_only_in_64_bits: bool = False
    factor: CommonFactor | None = None
    parting: Parting | None = None
    agree_with_draws_held: bool | None = None
    sources: Mapping[str, SourceText] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class OtherStructure(Evidence):
    """Results that only one program has, and those whose shapes or Python values differ: the reference's first."""

    only_reference: Sequence[str]
    only_candidate: Sequence[str]
    shapes: Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]
    plain: Mapping[str, tuple[object, object]]


class Obstacle(enum.Enum):
    """Why two programs can't be told apart."""

    NAN = enum.auto()  # both give NaN
    SENSITIVE = enum.auto()  # noise explains a large gap, even in 64 bits
    OUT_OF_RANGE = enum.auto()  # both give NaN or inf, but only in their own dtypes
    NO_RESULT = enum.auto()


@dataclass(frozen=True)
class NotComparable(Evidence):
    obstacle: Obstacle
    results: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class LosesDigits(Evidence):
    """The formulas agree, but rounding takes the candidate's results much further from the truth than the reference's.

    Attributes:
        results: Their errors, the worst first.
        reference_error: The reference's error in the first of them.
        is_narrower: Whether the candidate uses a dtype with fewer digits than any of the reference's.
    """

    results: Sequence[ResultGap]
    reference_error: float
    culprits: Culprits | Unlocated
    is_narrower: bool

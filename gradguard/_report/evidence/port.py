"""A JAX model that isn't the PyTorch model it was ported from."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..edits import Edit
from .compare import Counterpart, ResultGap, SourceText
from .place import Evidence, Place


@dataclass(frozen=True, kw_only=True)
class LocatedInPort(Evidence):
    """Evidence with a line in the port and one in PyTorch, as far as they are known, and the source around those."""

    place: Place | None = None
    counterpart: Counterpart = Counterpart()
    sources: Mapping[str, SourceText] = field(default_factory=dict)


class Convention(enum.Enum):
    """Something that has more than one usual definition. The comments say how a `Difference` gives each side's."""

    GELU = enum.auto()  # "exact", "tanh" or "sigmoid"
    EPSILON = enum.auto()  # the number
    EPSILON_OUTSIDE = enum.auto()  # whether it is added after the root is taken
    VARIANCE = enum.auto()  # what is taken off the count
    BATCH_STATISTICS = enum.auto()  # whether those of the batch are used, and not the running ones
    PADDING = enum.auto()  # a pair of lengths for each axis. JAX's comes after its name, such as "SAME"
    PADDING_COUNTS = enum.auto()  # whether an average counts the padding
    BORDER = enum.auto()  # the mode of `jnp.pad`
    KERNEL_FLIP = enum.auto()
    RESIZING = enum.auto()  # in words
    ANTIALIASING = enum.auto()
    CUBIC_KERNEL = enum.auto()  # its parameter
    GATE_ORDER = enum.auto()  # a letter for each gate
    FORGET_BIAS = enum.auto()  # what is added to it
    UPDATE_GATE = enum.auto()  # whether it weighs the "old" or the "new" state
    SPLIT_ORDER = enum.auto()  # for each of PyTorch's results, the part that it is
    FLATTENING = enum.auto()  # whether the channels come "first" or "last"
    REPEATING = enum.auto()  # whether "each entry" is repeated, or "the whole"
    ROTARY = enum.auto()  # whether "halves" or "neighbours" are paired
    ABS_AT_ZERO = enum.auto()  # the slope, as for the next three
    RELU_AT_ZERO = enum.auto()
    CLAMP_AT_BOUND = enum.auto()
    NORM_AT_ZERO = enum.auto()
    PADDING_INDEX = enum.auto()  # the row of an embedding that gets no gradient, or None
    TIED_MAXIMUM = enum.auto()  # whether "one" or "all" of the equal entries get the gradient


class Difference(NamedTuple):
    convention: Convention
    in_torch: Any
    in_jax: Any


class ArgumentPatch(NamedTuple):
    """Edits with which the port has PyTorch's convention.

    Attributes:
        edits: None for a notebook's cell, which has only the `diff`.
        is_at_definition: Whether they change something that was set before the call, such as a layer's option. The
            trial has then given that its new value, without running the edited line.
    """

    edits: Sequence[Edit]
    diff: Sequence[str]
    is_at_definition: bool


@dataclass(frozen=True, kw_only=True)
class ConventionDiffers(LocatedInPort):
    """A line has other conventions than PyTorch. A run of PyTorch with JAX's has confirmed it.

    Attributes:
        modules: How many of PyTorch's modules the line stands for.
        has_other_values: Whether the `differences` have other values in some of those.
        gap: The result that shows the difference.
        others: How many further findings there are of this kind.
        explains_all: Whether all results agree once PyTorch has the conventions of all of them.
    """

    differences: Sequence[Difference]
    modules: int
    has_other_values: bool
    gap: ResultGap
    others: int
    explains_all: bool
    patch: ArgumentPatch | None = None


class WeightFault(enum.Enum):
    NOT_CARRIED = enum.auto()
    DERIVED = enum.auto()  # the sides have other weights, and yet the same outputs
    TRAINED_IN_JAX = enum.auto()
    TRAINED_IN_TORCH = enum.auto()
    TIED_IN_JAX = enum.auto()
    TIED_IN_TORCH = enum.auto()


@dataclass(frozen=True, kw_only=True)
class WeightsDiffer(LocatedInPort):
    """Some `leaves` of the port and some `tensors` of PyTorch. Either may be empty, if the side has no such weight.

    Attributes:
        needs_conventions: Whether the trial that confirms it also had the conventions of other findings.
        further: For a tie, how many more there are.
    """

    fault: WeightFault
    leaves: Sequence[str]
    tensors: Sequence[str]
    is_confirmed: bool = True
    needs_conventions: bool = False
    further: int = 0


@dataclass(frozen=True, kw_only=True)
class DrawsRandomly(LocatedInPort):
    """The results of one side or of both depend on random numbers.

    Attributes:
        is_training: Whether one of PyTorch's modules is in training mode.
        counts: How many numbers the port draws, and how many PyTorch does.
        is_held: Whether the draws could be made the same on both sides.
        agree_without: Whether the results agree once the randomness is taken out.
    """

    in_jax: bool
    in_torch: bool
    is_training: bool
    counts: tuple[int, int]
    is_held: bool
    agree_without: bool = False


@dataclass(frozen=True, kw_only=True)
class OtherStatistics(LocatedInPort):
    """Running statistics that the two models update in other ways. With neither reason given, none was found.

    Attributes:
        momentum: If it differs: the share of the old value that is kept, in the port and in PyTorch.
        is_biased: Whether the port keeps the variance over n, where PyTorch keeps that over n - 1.
    """

    leaves: Sequence[str]
    momentum: tuple[float, float] | None
    is_biased: bool


@dataclass(frozen=True, kw_only=True)
class RoundedTables(LocatedInPort):
    """The errors that PyTorch's tables may have got in float32 would explain the gap that is left."""

    tensors: Sequence[str]
    gap: ResultGap


@dataclass(frozen=True)
class OtherConjugate(Evidence):
    """These complex gradients agree with the conjugates of PyTorch's."""

    results: Sequence[str]

"""An Optax optimizer that takes other steps than the PyTorch optimizer it was ported from."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .place import Evidence

LEAST_STEPS = 3  # to name a cause. In the first step, Nesterov's momentum is just a larger learning rate


class Setting(enum.Enum):
    """Something that two optimizers can differ in. It is a number, unless a comment says otherwise."""

    RATE = enum.auto()
    SCHEDULE = enum.auto()  # the rate of each step
    SCHEDULE_AHEAD = enum.auto()  # likewise
    SCHEDULE_BEHIND = enum.auto()  # likewise
    B1 = enum.auto()
    B2 = enum.auto()  # also RMSprop's `alpha` and Adadelta's `rho`
    EPS = enum.auto()
    EPS_ROOT = enum.auto()  # Adam's second epsilon, under the root
    EPS_IN_ROOT = enum.auto()  # whether the only epsilon is under the root
    INITIAL_ACCUMULATOR = enum.auto()
    CENTERED = enum.auto()  # a flag
    BIAS_CORRECTION = enum.auto()  # a flag
    AMSGRAD = enum.auto()  # False, or whether the maximum is taken "before" or "after" the bias correction
    MOMENTUM = enum.auto()
    DAMPENING = enum.auto()
    NESTEROV = enum.auto()  # a flag
    RATE_IN_MOMENTUM = enum.auto()  # whether the momentum sums steps that already have their learning rates
    WEIGHT_DECAY = enum.auto()
    DECOUPLED = enum.auto()  # whether the decay is added to the step, and not to the gradient
    MAXIMIZE = enum.auto()  # a flag
    CLIPPING = enum.auto()  # a `Clipping`
    UNCONJUGATED = enum.auto()  # whether JAX's complex gradient is used as it is
    COMPLEX_MODULUS = enum.auto()  # whether a complex gradient's parts share one second moment
    ONE_BIAS = enum.auto()  # whether the sum of a recurrent layer's two biases is trained as one weight
    OFFSET = enum.auto()  # whether the weight is held with a constant added, as a scale may be
    FROZEN = enum.auto()  # whether the weight is left as it is


class ClipSetting(NamedTuple):
    """What is done to the gradients: "nothing", clipping by "norm" or by "value", or something "unknown"."""

    by: str
    limit: float = 0.0


class SettingDiffers(NamedTuple):
    """One cause of other steps.

    Attributes:
        rule: The name of the class in `torch.optim` whose formula the `leaves` are trained by, or "" if it is unknown.
        is_general: Whether the other leaves that are trained may have it too.
        parts: If it holds for only a part of each of the `leaves`, PyTorch's names for those parts.
    """

    setting: Setting
    in_torch: Any
    in_optax: Any
    rule: str
    leaves: Sequence[str] = ()
    is_general: bool = False
    parts: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class StepsDiffer(Evidence):
    """Two optimizers make other updates from the same weights and gradients.

    Attributes:
        step: The first step that differs, counted from 1, of so many `steps`.
        worst: The leaf that differs most in that step, and `gap` the relative distance of its two updates.
        leaves: All that differ in any step.
        causes: Together, these turn PyTorch's updates into Optax's for all leaves but the `unexplained`.
        is_sampled: Whether the causes were tried on only some of a leaf's entries.
    """

    step: int
    steps: int
    worst: str
    gap: float
    leaves: Sequence[str]
    causes: Sequence[SettingDiffers] = ()
    unexplained: Sequence[str] = ()
    is_sampled: bool = False


@dataclass(frozen=True, kw_only=True)
class StepsNotCompared(Evidence):
    """No difference was found between two optimizers, but the steps don't show that they agree."""

    reason: str

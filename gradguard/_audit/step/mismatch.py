"""How a gradient differs from the slope that it should be."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .true_slopes import TrueSlopes, norm_of

# Both are computed in 64 bits. But a constant may have been rounded to 32 before, and a solver stops at a tolerance.
MIN_GAP = 1e-4


def agree(gradient: np.ndarray, slope: np.ndarray) -> bool:
    """For complex parameters, an optimizer may be given the slope or its conjugate."""
    options = (slope, slope.conj()) if np.iscomplexobj(slope) else (slope,)
    return any(norm_of(gradient - option) <= MIN_GAP * norm_of(slope) for option in options)


def factor_of(gradient: np.ndarray, slope: np.ndarray) -> float | None:
    """The number that turns `slope` into `gradient`, if there is one and it isn't 0."""
    if not norm_of(slope):
        return None
    factor = float(np.vdot(slope, gradient).real) / norm_of(slope) ** 2
    return factor if factor and agree(gradient, factor * slope) else None


class SlopeMismatch(NamedTuple):
    """The gradient in a `slot` of the recording is not the `slope` that the `truth` has.

    Attributes:
        gap: Their distance, over the norm of the slope.
        earlier: For each gradient that this one was computed from, by slot: its factor over the slope, if it has one.
    """

    slot: int
    gradient: np.ndarray
    truth: TrueSlopes
    slope: np.ndarray
    gap: float
    factor: float | None
    earlier: dict[int, float]

    @staticmethod
    def of(
        slot: int, gradient: np.ndarray, truth: TrueSlopes, slope: np.ndarray, earlier: Mapping[int, np.ndarray]
    ) -> "SlopeMismatch":
        factors = {each: factor for each, value in earlier.items() if (factor := factor_of(value, slope))}
        gap = norm_of(gradient - slope) / norm_of(slope)
        return SlopeMismatch(slot, gradient, truth, slope, gap, factor_of(gradient, slope), factors)

    @property
    def right_slot(self) -> int | None:
        """The last of the earlier gradients that was right."""
        return next((slot for slot, factor in self.earlier.items() if abs(factor - 1) <= MIN_GAP), None)

"""A step in 64 bits at points just beside its own, where a singular point is no longer met.

Every entry moves by its own random share. On one side zeros become positive and all others shrink, so that this side is
inside the domains of `sqrt` and `arccos` even if many entries lie on their edges.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..._replay.float64_run import Float64Run

# Far enough that 64 bits still hold six digits of a quantity of second order, such as `1 - cos(angle)`, and that an
# epsilon of 1e-8 beside a norm plays no part. Near enough that curvature doesn't.
STEP = 1e-5
FURTHER = 10  # the ratio of the second distance to the first, which shows what grows or shrinks as the point is neared

Arrays = list[np.ndarray]  # the watched outputs, and then the gradients


def as_reals(array: np.ndarray) -> np.ndarray:
    """Flat, with a complex entry as two. Complex numbers have no order, so nothing could lie between two."""
    array = np.ravel(array)
    if np.iscomplexobj(array):
        return np.concatenate([np.real(array), np.imag(array)])
    return array


class Nearby:
    """Points on a line through a step's inputs.

    Args:
        moved: The positions of the inputs that move.
        moves_zeros: Whether entries that are 0 move too. In data they are masks and padding, and must stay.
        seed: Chooses the line. With `both_signs` some entries grow as others shrink.
    """

    def __init__(
        self,
        wide: Float64Run,
        moved: Sequence[int],
        moves_zeros: bool = True,
        step: float = STEP,
        seed: int = 0,
        both_signs: bool = False,
    ) -> None:
        self.wide, self.step = wide, step
        self._moved, self._moves_zeros, self._seed, self._both_signs = moved, moves_zeros, seed, both_signs

    def in_another_direction(self) -> "Nearby":
        return Nearby(self.wide, self._moved, self._moves_zeros, self.step, self._seed + 1)

    def with_step(self, step: float) -> "Nearby":
        return Nearby(self.wide, self._moved, self._moves_zeros, step, self._seed)

    def direction(self, position: int) -> np.ndarray:
        return self._direction(self.wide.input(position), position)

    def _direction(self, x: np.ndarray, position: int) -> np.ndarray:
        """It is changed in place, since one array may be half of a model."""
        random, direction = np.random.default_rng([self._seed, position]), np.where(np.isfinite(x), -x, 0)
        if self._moves_zeros:
            nonzero = np.count_nonzero(direction)
            direction[x == 0] = np.abs(direction).sum() / nonzero if nonzero else 1.0
        direction *= random.normal(size=x.shape) if self._both_signs else random.uniform(0.5, 1.5, x.shape)
        return direction

    def at(self, distance: float) -> Arrays:
        """All entries are NaN if the run had to be cut short."""
        inputs = self.wide.inputs()
        for position in self._moved:
            inputs[position] = np.asarray(inputs[position] + distance * self._direction(inputs[position], position))
        outputs, run = self.wide.at(inputs), self.wide.run
        if outputs is None:
            return [as_reals(run.output(i)) * np.nan for i in run.allowed]
        return [as_reals(output) for output in outputs.values()]

    @cached_property
    def near(self) -> tuple[Arrays, Arrays]:
        return self.at(self.step), self.at(-self.step)

    @cached_property
    def far(self) -> tuple[Arrays, Arrays]:
        return self.at(FURTHER * self.step), self.at(-FURTHER * self.step)

    def is_finite(self, outputs: Sequence[int]) -> bool:
        """Whether each entry of some outputs has a value on at least one side. An allowed infinity counts as one."""
        allowed = list(self.wide.run.allowed.values())
        for i in outputs:
            has_value = (lambda x: ~np.isnan(x)) if allowed[i] else np.isfinite
            if not (has_value(self.near[0][i]) | has_value(self.near[1][i])).all():
                return False
        return True

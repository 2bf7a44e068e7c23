"""A step in 64 bits at points just beside its own inputs, where a singular point is no longer met."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..._repair.limit_rule import SPACING, finite_or_zero, inward_direction
from ..._replay.float64_run import Float64Run, on_host
from ..._replay.sharded import sharded_like
from .output_errors import FlatOutputs, flat_outputs, outputs_of

# Far enough that 64 bits still hold six digits of a quantity of second order, such as `1 - cos(angle)`, and that an
# epsilon of 1e-8 beside a norm plays no part. Near enough that curvature doesn't.
STEP = 1e-5


def nonzero_size(x: np.ndarray) -> float:
    """The mean size of the entries that are finite and not 0. It is 1 if there are none."""
    sizes = finite_or_zero(np.abs(x), np)
    return float(sizes.sum(dtype=np.float64) / np.count_nonzero(sizes)) if sizes.any() else 1.0


@dataclass(frozen=True)
class NearbyPoints:
    """The outputs of a step on a line through its inputs. Every entry of an input moves by its own random share.

    Attributes:
        moved: The positions of the inputs that move.
        moves_zeros: Whether entries that are 0 move too. In data they are masks and padding, and must stay.
        seed: Chooses the line.
        both_signs: Some entries grow as others shrink, so both sides of the line may leave the function's domain.
    """

    wide: Float64Run
    moved: Sequence[int]
    moves_zeros: bool = True
    step: float = STEP
    seed: int = 0
    both_signs: bool = False

    def direction(self, position: int) -> np.ndarray:
        return self._direction(self.wide.input(position), position)

    def _direction(self, x: np.ndarray, position: int) -> np.ndarray:
        random, direction = np.random.default_rng([self.seed, position]), inward_direction(x, nonzero_size(x), np)
        # These work in place, since one array may be half of a model.
        direction *= random.normal(size=x.shape) if self.both_signs else random.uniform(0.5, 1.5, x.shape)
        if not self.moves_zeros:
            direction[x == 0] = 0
        return direction

    def at(self, distance: float) -> FlatOutputs:
        """The outputs at a signed distance along the line. All entries are NaN if a loop didn't end there."""
        inputs = self.wide.inputs()
        for position in self.moved:
            x = on_host(inputs[position])
            inputs[position] = sharded_like(inputs[position], np.asarray(x + distance * self._direction(x, position)))
        outputs, run = self.wide.at(inputs), self.wide.run
        if outputs is None:
            return [np.broadcast_to(np.nan, output.size) for output in outputs_of(run)]
        return flat_outputs(outputs.values())

    @cached_property
    def near(self) -> tuple[FlatOutputs, FlatOutputs]:
        return self.at(self.step), self.at(-self.step)

    @cached_property
    def far(self) -> tuple[FlatOutputs, FlatOutputs]:
        return self.at(SPACING * self.step), self.at(-SPACING * self.step)

    def is_finite(self, outputs: Sequence[int]) -> bool:
        """Whether each entry of some outputs has a value on at least one side. An allowed infinity counts as one."""
        allowed = list(self.wide.run.allowed.values())
        for i in outputs:
            ahead, behind = self.near
            has_value = (lambda x: ~np.isnan(x)) if allowed[i] else np.isfinite
            if not (has_value(np.asarray(ahead[i])) | has_value(np.asarray(behind[i]))).all():
                return False
        return True

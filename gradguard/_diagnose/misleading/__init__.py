"""Gradients that are right, and yet say nothing of what a real step will do: `chaos`, and moving `switches`."""

from collections.abc import Sequence

import numpy as np

from ..._calls.call import TracedCall
from ..._report.evidence.misleading import Chaos, MovingSwitch
from .chaos import chaotic_loops
from .switches import moving_switches


def misleading_gradients(
    traced: TracedCall, wrt: Sequence[int], gradients: Sequence[np.ndarray]
) -> list[Chaos | MovingSwitch]:
    """For a loss whose `gradients`, one for each input in `wrt`, are finite."""
    by_position = {i: np.asarray(gradient) for i, gradient in zip(wrt, gradients, strict=True)}
    # In chaos every switch moves, and none of them is the cause.
    return [*(chaotic_loops(traced, by_position) or moving_switches(traced, by_position))]

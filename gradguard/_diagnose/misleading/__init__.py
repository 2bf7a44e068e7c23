"""Gradients that are right, and yet say nothing of what a real step will do."""

from collections.abc import Sequence

import numpy as np

from ..._program.calls import Traced
from ..._report.evidence import Chaos, MovingSwitch


def misleading_gradients(
    traced: Traced, wrt: Sequence[int], gradients: Sequence[np.ndarray]
) -> list[Chaos | MovingSwitch]:
    return []

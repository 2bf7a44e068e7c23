"""Gradients that are zero at these parameters, and not at nearby ones.

    jnp.exp(-jnp.sum((a - b) ** 2))    # two particles that repel, and start at the same place

That is no fault at a minimum, nor if the leaves get a gradient as soon as the others have moved. Otherwise they are
stuck, as at a saddle or a symmetric start.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._jaxpr.finiteness import to_host
from ..._replay.bounded import Runaway
from ..flow.nearby import MOVE, SIZE_OF_ZERO, Nearby

_STEPS = 3  # of gradient descent. Each frees one more layer of a model whose layers start at zero
_LEVEL = 1e-3  # the loss is level if its slope is below this share of the one with all leaves moved


def stuck(nearby: Nearby, zeros: Sequence[int]) -> list[int]:
    """Those of the leaves at the positions `zeros` that gradient descent doesn't move, though this is no minimum."""
    gradients, loss = nearby.run.gradients, nearby.run.loss
    # A function of a single number has no symmetry to break, and its maximum may well be what is looked for.
    if not zeros or loss is None or sum(gradient.size for gradient in gradients) == 1:
        return []
    try:
        if _is_minimum(nearby, zeros, loss):
            return []
        return _still_zero_after_descent(nearby, zeros, gradients)
    except Runaway:
        return []


def _is_minimum(nearby: Nearby, zeros: Sequence[int], loss: float) -> bool:
    """Whether the loss rises when just these leaves are moved. It counts as one if that can't be told."""
    moved_loss, gradients = nearby.at({i: nearby.moved[i] for i in zeros})
    change, rounding = float(np.mean(moved_loss)) - loss, nearby.rounding_of(loss)
    if change < -rounding:
        return False
    if not change <= rounding or nearby.gradients is None:
        return True

    def outward_slope(gradients: Sequence[Any]) -> np.ndarray:
        return np.array(
            [np.sum(to_host(gradients[i]) * (to_host(nearby.moved[i]) - nearby.leaf(i))).real for i in zeros]
        )

    # The loss can hide a small rise in its rounding, but the gradient doesn't.
    return not outward_slope(gradients).sum() < _LEVEL * np.abs(outward_slope(nearby.gradients)).sum()


def _still_zero_after_descent(nearby: Nearby, zeros: Sequence[int], gradients: Sequence[np.ndarray]) -> list[int]:
    leaves: dict[int, np.ndarray] = {}
    for _ in range(_STEPS):
        for i, gradient in enumerate(gradients):
            if gradient.any():
                leaf = leaves.get(i, nearby.leaf(i))
                step = MOVE[0] * (np.abs(leaf).max() or SIZE_OF_ZERO)
                leaves[i] = leaf - step * np.conj(gradient) / np.abs(gradient).max()
        gradients = [to_host(gradient) for gradient in nearby.at(leaves)[1]]
    return [i for i in zeros if i not in leaves and not gradients[i].any()]

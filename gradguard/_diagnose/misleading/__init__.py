"""Gradients that are right, and yet say nothing of what a real step will do: `chaos`, and moving `switches`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..._calls.call import TracedCall
from ..._jaxpr.finiteness import to_host
from ..._report.evidence.misleading import Chaos, MovingSwitch
from .chaos import chaotic_loops
from .switches import moving_switches


class _ByPosition(Mapping[int, np.ndarray]):
    """Gradients by the positions of their inputs. Each comes to the host only as it is read."""

    def __init__(self, wrt: Sequence[int], gradients: Sequence[Any]) -> None:
        self._gradients = dict(zip(wrt, gradients, strict=True))

    def __getitem__(self, position: int) -> np.ndarray:
        return to_host(self._gradients[position])

    def __iter__(self) -> Iterator[int]:
        return iter(self._gradients)

    def __len__(self) -> int:
        return len(self._gradients)


def misleading_gradients(
    traced: TracedCall, wrt: Sequence[int], gradients: Sequence[Any]
) -> list[Chaos | MovingSwitch]:
    """For a loss whose `gradients`, one for each input in `wrt`, are finite."""
    by_position = _ByPosition(wrt, gradients)
    # In chaos every switch moves, and none of them is the cause.
    return [*(chaotic_loops(traced, by_position) or moving_switches(traced, by_position))]

"""Which of a step's arguments come from a state, and so are no batch."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..._jaxpr.finiteness import to_host

Reference = Callable[[], Any]

MIN_ENTRIES, MAX_ENTRIES = 16, 1 << 16  # that are compared
MIN_CORRELATION = 0.7  # clipping all entries of normal noise leaves 0.8


def reference(value: Any) -> Reference:
    """A weak one, where that can be had: a watch must not keep a state on the device that its caller is done with."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class Returned:
    """The state that a watched step has returned last."""

    def __init__(self) -> None:
        self.references: list[Reference] = []
        _of_all_watches.add(self)


_of_all_watches: weakref.WeakSet[Returned] = weakref.WeakSet()


def states_among(values: Sequence[Any]) -> list[int]:
    """The positions of arrays that some watched step has just returned as its state, as a GAN's other half has."""
    positions = {id(value): i for i, value in enumerate(values) if isinstance(value, jax.Array)}
    if not positions:
        return []
    returned = {id(each()) for watch in list(_of_all_watches) for each in watch.references}
    return [i for key, i in positions.items() if key in returned]


def is_made_from(argument: Any, result: Any, least: float = MIN_CORRELATION) -> bool | None:
    """Whether an argument is an earlier result, copied, clipped or scaled. None if their values can't tell.

    Another batch has nothing in common with a prediction, once each column's mean is taken out.
    """
    if np.shape(argument) != result.shape or result.is_deleted():
        return None
    rows = [
        to_host(x).real.reshape(len(result), -1)[:MAX_ENTRIES, :MIN_ENTRIES].astype(float) for x in (argument, result)
    ]
    with np.errstate(all="ignore"):
        new, old = (x - x.mean(axis=0) for x in rows)
        correlation = np.sum(new * old) / np.sqrt(np.sum(new**2) * np.sum(old**2))
    return bool(correlation > least) if np.isfinite(correlation) else None

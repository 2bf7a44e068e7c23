"""Recognises arguments that the loop has made from a step's state. They must not be taken for a batch."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..._jaxpr.finiteness import to_host

Reference = Callable[[], Any]

MIN_ENTRIES = 16  # a smaller array says too little to be compared
MAX_ROWS, MAX_COLUMNS = 1 << 16, 16  # of a larger one, only so many are
MIN_CORRELATION = 0.7  # normal noise still has a correlation of 0.8 with its signs


def reference(value: Any) -> Reference:
    """A weak reference, so that a watch keeps no old state on the device. For a Python number it is a strong one."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class LastReturnedState:
    """Weak references to the leaves of the state that one watched step has returned last."""

    def __init__(self) -> None:
        self.references: list[Reference] = []
        _of_all_watches.add(self)


_of_all_watches: weakref.WeakSet[LastReturnedState] = weakref.WeakSet()


def states_among(values: Sequence[Any]) -> list[int]:
    """The positions of arrays that any watched step has just returned as its state.

    In a GAN, for example, the generator's step is passed the discriminator's parameters.
    """
    # A watch has a weak reference to each leaf of its state, and mostly nothing has one to a new batch.
    positions = {id(x): i for i, x in enumerate(values) if weakref.getweakrefcount(x) and isinstance(x, jax.Array)}
    if not positions:
        return []
    returned = {id(each()) for watch in list(_of_all_watches) for each in watch.references}
    return [i for key, i in positions.items() if key in returned]


def is_made_from(argument: Any, result: Any, least: float = MIN_CORRELATION) -> bool | None:
    """Whether an argument is an earlier result that was copied, clipped or scaled. None if the values can't tell.

    The two must be correlated once each column's mean is taken out. A new batch and an old prediction are not.
    """
    if np.shape(argument) != result.shape or result.is_deleted():
        return None
    sample = lambda x: to_host(x).real.reshape(len(result), -1)[:MAX_ROWS, :MAX_COLUMNS].astype(float)
    with np.errstate(all="ignore"):
        new, old = (x - x.mean(axis=0) for x in (sample(argument), sample(result)))
        correlation = np.sum(new * old) / np.sqrt(np.sum(new**2) * np.sum(old**2))
    return bool(correlation > least) if np.isfinite(correlation) else None

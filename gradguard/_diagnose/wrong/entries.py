"""One entry of one leaf, as a direction to step in."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._calls.call import Traced
from ..._verify import Verification
from ..two_points.run import Direction, entry_sizes


class Entry(NamedTuple):
    """An entry of the input at `position`. For a complex one, `part` is 1 or 1j: the way in which it moves."""

    position: int
    element: tuple[int, ...]
    part: complex = 1

    def unit(self, traced: Traced) -> float:
        return float(entry_sizes(traced.values[self.position])[self.element])

    def direction(self, traced: Traced) -> Direction:
        """A step of 1 along it changes the entry by 1."""
        step = np.zeros(jnp.shape(traced.values[self.position]), np.result_type(np.float32, self.part))
        step[self.element] = self.part
        return {self.position: step}


def worst_entry(traced: Traced, position: int, result: Verification) -> Entry | None:
    """Where a leaf's comparison was worst. None if it was compared only along random directions."""
    leaf = traced.values[position]
    element = result.element(str(traced.names[position]))
    if jnp.iscomplexobj(leaf):
        return Entry(position, tuple(element[1:]), 1j if element[0] else 1) if element else None
    if element is None:
        return Entry(position, (0,) * jnp.ndim(leaf)) if jnp.size(leaf) == 1 else None
    return Entry(position, tuple(element))

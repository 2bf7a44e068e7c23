"""One entry of one leaf, as a direction to step in."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._calls.call import TracedCall
from ..._verify.result import Verification
from ..two_points.run import Direction, entry_sizes

# Finite-difference steps, relative to the entry's size. The first is unlikely to cross another kink, and the larger
# ones reach past a guard such as `abs(x) < 1e-5`.
STEPS = (1e-6, 1e-4, 1e-2)


class LeafEntry(NamedTuple):
    """An entry of the input at `position`. For a complex one, `part` is 1 for its real part, or else 1j."""

    position: int
    element: tuple[int, ...]
    part: complex = 1

    def unit(self, traced: TracedCall) -> float:
        """The size that steps are measured in."""
        return float(entry_sizes(traced.values[self.position])[self.element])

    def direction(self, traced: TracedCall) -> Direction:
        """A step of 1 along it changes the entry by 1."""
        step = np.zeros(jnp.shape(traced.values[self.position]), np.result_type(np.float32, self.part))
        step[self.element] = self.part
        return {self.position: step}


def worst_entry(traced: TracedCall, position: int, result: Verification) -> LeafEntry | None:
    """Where a leaf's comparison was worst. None if it was compared only along random directions."""
    leaf = traced.values[position]
    element = result.element(str(traced.names[position]))
    if jnp.iscomplexobj(leaf):  # the verifier gave it a leading axis for its two parts
        return LeafEntry(position, tuple(element[1:]), 1j if element[0] else 1) if element else None
    if element is None:
        return LeafEntry(position, (0,) * jnp.ndim(leaf)) if jnp.size(leaf) == 1 else None
    return LeafEntry(position, tuple(element))

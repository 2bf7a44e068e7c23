"""The few numbers that the host gets from each watched step: the loss, and the size of each leaf.

A leaf's *size* is its largest magnitude, and so is not finite if any entry isn't. The numbers are computed by a small
separate program. So the step remains the user's own executable, with its rounding, donation and scratch memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._device.detect import FEW, MAX_ROWS, may_reshape
from ..._jax.arrays import in_device_memory, is_inexact
from ..._jax.meshes import summed
from ..._jax.placement import expects_accelerator
from ..._jaxpr.finiteness import of_entries

ADJUSTED = 0.1  # relative; a new state whose sizes are all this close to the old ones was made from the old one
ROUNDING = 1e-2  # relative; a 16-bit step that is compiled anew may differ by this much


def _largest(bits: jax.Array) -> jax.Array:
    """`jnp.max`. On a CPU it is twice as fast to fold the array into a few long rows, and take their maximum first."""
    if may_reshape(bits) and not expects_accelerator():
        bits = bits.ravel()
        while bits.size >= FEW:
            rows = max(count for count in range(1, MAX_ROWS + 1) if bits.size % count == 0)
            if rows == 1:
                break
            bits = lax.optimization_barrier(jnp.max(bits.reshape(rows, -1), axis=0))
    return jnp.max(bits, initial=0)


def _as_float32(x: jax.Array) -> jax.Array:
    """Convert to float32, clipping so that a finite float64 stays finite."""
    if x.dtype.itemsize > 4:
        limit = float(np.finfo(np.float32).max)
        x = jnp.where(jnp.isfinite(x), jnp.clip(x, -limit, limit), x)
    return x.astype(jnp.float32)


def size_of(x: Any) -> jax.Array:
    """An array's largest magnitude, which is NaN if any entry is. It is 0 for a leaf that holds no floats.

    It is found with an integer maximum: without the sign, the bits of floats are ordered as integers are, with NaN
    above infinity. A maximum of floats won't do, since on some CPUs it drops a NaN.
    """
    if not is_inexact(x):
        return jnp.zeros((), jnp.float32)
    x = summed(in_device_memory(x))
    parts = [x.real, x.imag] if jnp.iscomplexobj(x) else [x]
    bits = [_largest(lax.bitcast_convert_type(_as_float32(part), jnp.int32) & 0x7FFFFFFF) for part in parts]
    return lax.bitcast_convert_type(jnp.max(jnp.stack(bits)), jnp.float32)


@jax.jit
def measure(state: Sequence[Any], losses: Sequence[Any]) -> jax.Array:
    """One vector with the size of each leaf of the state, the size of each loss, and the mean of the first loss."""
    loss = jnp.zeros((), jnp.float32)
    if losses:
        first = _as_float32(summed(losses[0]))
        loss = jnp.sum(first / max(first.size, 1))
    return jnp.stack([*map(size_of, [*state, *losses]), loss])


def measure_apart(state: Sequence[Any], losses: Sequence[Any]) -> Any:
    """`measure`, for leaves on different devices, which can't be the arguments of one program."""
    sizes = [measure([x], ()) for x in [*state, *losses]]
    loss = measure((), losses[:1])
    return np.array([*(size[0] for size in jax.device_get(sizes)), jax.device_get(loss)[-1]])


class StepSummary(NamedTuple):
    """What `measure` gave for one step, on the host. `leaves` is the number of leaves in the state."""

    values: np.ndarray
    leaves: int

    @property
    def sizes(self) -> np.ndarray:
        return self.values[: self.leaves]

    @property
    def loss(self) -> float | None:
        return float(self.values[-1]) if len(self.values) > self.leaves + 1 else None

    def bad(self, allowed: np.ndarray) -> list[int]:
        """The positions in `values` of leaves that are further from finite than `allowed`, and of non-finite losses."""
        if np.isfinite(self.values).all():
            return []
        return np.flatnonzero(are_bad(self.values, allowed)).tolist()


def are_alike(sizes: Any, earlier: Any) -> bool:
    """Whether the leaves of a state have about the sizes that they had, and so weren't taken from a checkpoint."""
    return np.shape(sizes) == np.shape(earlier) and np.allclose(sizes, earlier, rtol=ADJUSTED, atol=0)


def agree_up_to_rounding(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two summaries of one step differ by no more than rounding explains.

    A GPU's scatters add in a varying order, so even a healthy GPU doesn't repeat the last bits of a step. That order
    also decides whether an overflow ends as an infinity or as NaN, and what is left of a sum that cancels.
    """
    is_finite = np.isfinite(first)
    if (is_finite != np.isfinite(second)).any():
        return False
    typical = np.median(np.abs(first[is_finite])) if is_finite.any() else 0
    return np.allclose(first[is_finite], second[is_finite], ROUNDING, ROUNDING**2 * typical)


def are_bad(values: Any, allowed: Any, xp: Any = np) -> Any:
    """For each size that `measure` gave, whether it is a fault. `xp` is NumPy or `jax.numpy`."""
    grades = of_entries(values[:-1], xp)
    return grades > xp.concatenate([allowed, xp.zeros(len(grades) - len(allowed), np.int8)])

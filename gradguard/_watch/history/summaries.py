"""The few numbers that the host gets from each watched step: the loss, and the size of each leaf.

A leaf's *size* is its largest magnitude, and so is not finite if any entry isn't. The numbers are computed by a small
separate program. So the step remains the user's own executable, with its rounding, donation and scratch memory.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._device.detect import MAX_ROWS, may_reshape
from ..._jax.arrays import in_device_memory, is_inexact
from ..._jax.meshes import summed
from ..._jax.placement import expects_accelerator
from ..._jaxpr.finiteness import of_entries

CHUNK = 16 * MAX_ROWS  # entries
ADJUSTED = 0.1  # relative; a new state whose sizes are all this close to the old ones was made from the old one
ROUNDING = 1e-2  # relative; a 16-bit step that is compiled anew may differ by this much


def _magnitudes(x: jax.Array) -> jax.Array:
    """Integers that are ordered as the magnitudes of these float32 entries are, with NaN above infinity.

    They are the bits without the sign. A maximum of floats won't do, since on some CPUs it drops a NaN.
    """
    return lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF


def _largest(bits: jax.Array, axis: Any = None) -> jax.Array:
    """The maximum of some `_magnitudes`, as a float."""
    return lax.bitcast_convert_type(jnp.max(bits, axis, initial=0), jnp.float32)


def _shrunk(x: jax.Array) -> jax.Array:
    """A vector of at most `MAX_ROWS` chunks that has the same largest magnitude as a float32 array."""
    x = x.ravel()
    while x.size > MAX_ROWS * CHUNK:
        rows = max(count for count in range(1, MAX_ROWS + 1) if x.size % count == 0)
        if rows == 1:
            return _largest(_magnitudes(x))[None]
        # Short rows lie close together in memory. Without the barrier, XLA would merge these reductions into one.
        width = MAX_ROWS if x.size % (rows * MAX_ROWS) == 0 else x.size // rows
        x = lax.optimization_barrier(_largest(_magnitudes(x).reshape(-1, rows, width), axis=1).ravel())
    return x


def _sizes_together(leaves: Sequence[Any]) -> jax.Array:
    """`size_of` each leaf, in few kernels. On a CPU it takes longer to start a kernel than to read a small array.

    The leaves are shrunk, padded to whole chunks and concatenated. Each then picks from the maxima of the chunks.
    """
    pieces, chunks, start = [], [], 0
    for parts in map(_real_parts, leaves):
        x = _shrunk(parts[0] if len(parts) == 1 else jnp.concatenate([_shrunk(part) for part in parts]))
        count = max(math.ceil(x.size / CHUNK), 1)
        pieces += [x, jnp.zeros(count * CHUNK - x.size, jnp.float32)]
        chunks.append(start + np.minimum(np.arange(MAX_ROWS), count - 1))
        start += count
    joined = _magnitudes(lax.optimization_barrier(jnp.concatenate(pieces)))
    maxima = lax.optimization_barrier(jnp.max(joined.reshape(start, -1, MAX_ROWS), axis=(1, 2)))
    return _largest(maxima[np.array(chunks)], axis=1)


def _as_float32(x: jax.Array) -> jax.Array:
    """Convert to float32, clipping so that a finite float64 stays finite."""
    if x.dtype.itemsize > 4:
        limit = float(np.finfo(np.float32).max)
        x = jnp.where(jnp.isfinite(x), jnp.clip(x, -limit, limit), x)
    return x.astype(jnp.float32)


def _real_parts(x: Any) -> list[jax.Array]:
    """A leaf in float32, or both parts of a complex one. A leaf that holds no floats gives a zero."""
    if not is_inexact(x):
        return [jnp.zeros((), jnp.float32)]
    x = summed(in_device_memory(x))
    return list(map(_as_float32, [x.real, x.imag] if jnp.iscomplexobj(x) else [x]))


def size_of(x: Any) -> jax.Array:
    """An array's largest magnitude, which is NaN if any entry is. It is 0 for a leaf that holds no floats."""
    return _largest(jnp.stack([jnp.max(_magnitudes(part), initial=0) for part in _real_parts(x)]))


@jax.jit
def measure(state: Sequence[Any], losses: Sequence[Any]) -> jax.Array:
    """One vector with the size of each leaf of the state, the size of each loss, and the mean of the first loss."""
    loss = jnp.zeros((), jnp.float32)
    if losses:
        first = _as_float32(summed(losses[0]))
        loss = jnp.sum(first / max(first.size, 1))
    leaves = [*state, *losses]
    if leaves and not expects_accelerator() and all(may_reshape(x) for x in leaves if is_inexact(x)):
        return jnp.append(_sizes_together(leaves), loss)
    return jnp.stack([*map(size_of, leaves), loss])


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
        if math.isfinite(sum(self.values.tolist())):  # quicker than NumPy, and Python's 64 bits don't overflow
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

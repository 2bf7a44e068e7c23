"""Short summaries of a program's results, from which the gap between two results is known without keeping either."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._float64.noise import SKETCH_SIZE, sketch
from .._float64.widen import wide_dtype
from .._jax.arrays import is_inexact, is_key
from .._jax.config import allow_promotion, enable_x64
from .._jaxpr.finiteness import to_host

_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Summary(NamedTuple):
    """Three sketches of an array. Each changes if an entry changes or moves. A short array is its own sketch.

    Attributes:
        values: The sketch of its finite entries.
        compressed: That of their `arcsinh`, in which a mask's -1e30 doesn't hide the other entries. For integers it is
            that of their hashes, from -1 to 1.
        nonfinite: That of a code for NaN, inf and -inf. It is all zero if the array is finite.
    """

    shape: tuple[int, ...]
    is_float: bool
    has_nan: bool
    values: np.ndarray
    compressed: np.ndarray
    nonfinite: np.ndarray

    @property
    def norm(self) -> float:
        return norm(self.values)

    @property
    def scalar(self) -> float | int:
        """The value of a summary of one real entry."""
        value = {0: self.values[0], 3: np.nan, 1: np.inf, -1: -np.inf}[int(self.nonfinite[0])]
        return float(value) if self.is_float else int(value)


def norm(x: np.ndarray) -> float:
    """The Euclidean norm, also of entries whose squares would overflow or underflow."""
    return float(np.hypot.reduce(np.ravel(x), initial=0))


def _parts(x: Any, xp: Any) -> list[Any]:
    x = xp.ravel(x)
    if not is_inexact(x):
        hashed = x.astype(np.int64).astype(np.uint64) * _MIXER + _MIXER
        hashed = ((hashed ^ (hashed >> np.uint64(31))) * _MIXER).astype(np.int64) / 2.0**63
        return [x.astype(float), hashed, xp.zeros(x.shape)]
    x = x.astype(wide_dtype(x.dtype))
    if xp.iscomplexobj(x):
        x = xp.concatenate([x.real, x.imag])
    finite = xp.where(xp.isfinite(x), x, 0)
    return [finite, xp.arcsinh(finite), xp.where(xp.isnan(x), 3.0, xp.where(xp.isinf(x), xp.sign(x), 0))]


@functools.partial(jax.jit, static_argnums=1)
def _sketch_of_part(x: jax.Array, part: int) -> jax.Array:
    return sketch(_parts(x, jnp)[part])


def as_numbers(value: Any) -> np.ndarray:
    """An array on the host, with random keys as their bits."""
    return to_host(jax.random.key_data(value) if is_key(value) else value)


def summarize(value: Any) -> Summary:
    """The summary of an array of any dtype. Random keys count by their bits."""
    shape = jnp.shape(value)
    array = as_numbers(value)
    if array.dtype == jax.dtypes.float0:  # the gradient of an integer
        value = array = np.zeros(shape)
    is_float = is_inexact(array)
    if array.size * (1 + np.iscomplexobj(array)) <= SKETCH_SIZE:
        sketches = _parts(array, np)
    else:
        with enable_x64(True), allow_promotion():
            on_device = value if isinstance(value, jax.Array) and len(value.devices()) == 1 else jnp.asarray(array)
            on_device = jax.random.key_data(on_device) if is_key(on_device) else on_device
            # Compiling takes longer than NumPy does to find that a sketch would be empty.
            needed = range(2 if np.isfinite(array).all() else 3)
            sketches = [np.asarray(_sketch_of_part(on_device, part)) for part in needed] + [np.zeros(SKETCH_SIZE)]
    return Summary(shape, is_float, bool(is_float and np.isnan(array).any()), *sketches[:3])


def relative_gap(a: np.ndarray, b: np.ndarray) -> float:
    """The distance of two vectors, over the norm of the longer."""
    distance = norm(a - b)
    return distance / max(norm(a), norm(b)) if distance else 0.0


def gap(found: Summary, truth: Summary, finely: bool = False) -> float:
    """The relative gap in norm. It is infinite if the two aren't NaN and infinite in the same places.

    Args:
        finely: Let small entries count beside huge ones. That is for 64-bit runs: rounding can swamp such entries.
    """
    if not np.array_equal(found.nonfinite, truth.nonfinite):
        return np.inf
    in_norm = relative_gap(found.values, truth.values)
    is_alike = found.is_float == truth.is_float
    return max(in_norm, relative_gap(found.compressed, truth.compressed)) if finely and is_alike else in_norm


def error(found: Summary, truth: Summary) -> float:
    """The `gap` of floats. For other arrays it is the share of unequal entries, which is estimated for a long one."""
    if found.is_float or truth.is_float:
        return gap(found, truth)
    changes, size = found.compressed - truth.compressed, max(math.prod(found.shape), 1)
    if size <= SKETCH_SIZE:
        return np.count_nonzero(changes) / max(changes.size, 1)
    return min(1.5 * norm(changes) ** 2 / size, 1.0)  # two hashes differ by 2/3 in the mean square


def gaps(found: Sequence[Summary], truth: Sequence[Summary]) -> np.ndarray:
    """The `gap` of each pair."""
    return np.array([gap(a, b) for a, b in zip(found, truth, strict=True)])

"""Testing arrays for NaN and infinity on the device. This runs in every healthy step, so it is tuned for speed."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax.arrays import is_traced, is_tracer
from .._jax.meshes import summed
from .._jax.placement import expects_accelerator

# Arrays with fewer entries than this are concatenated and tested in one kernel. Copying them takes less time than it
# would to compile and to launch a kernel for each.
FEW = 4096
# XLA's CPU compiler turns a reduction over more entries than this into windows, which it doesn't vectorise.
MAX_ROWS = 32
ONE_KERNEL = MAX_ROWS**3  # so many booleans can be reshaped to a cube, which XLA reduces in one vectorised kernel


def _is_bad(x: jax.Array, may_be_infinite: bool = False) -> jax.Array:
    """Which entries are NaN or, unless they may be, infinite.

    They are read in their own dtype, with no arithmetic. A compiler may drop a conversion, and the overflow with it,
    and under fast math it folds `x - x` or `x * 0` to zero.
    """
    if jnp.iscomplexobj(x):
        return _is_bad(x.real, may_be_infinite) | _is_bad(x.imag, may_be_infinite)
    return lax.ne(x, x) if may_be_infinite else lax.bitwise_not(lax.is_finite(x))


def _readable(x: Any) -> jax.Array:
    """An array that can be tested: without a derivative, and summed if it is sharded as `unreduced`."""
    return lax.stop_gradient(summed(x) if isinstance(x, jax.Array) else jnp.asarray(x))


def may_reshape(x: jax.Array) -> bool:
    """Whether a reshape is free. It could move a sharded array between devices, and can't take a symbolic size."""
    return jax.device_count() == 1 and jax.typeof(x).sharding.mesh.empty and isinstance(x.size, int)


def _flat(x: jax.Array) -> jax.Array:
    return x if x.ndim == 1 else lax.reshape(x, (x.size,))


def _folded(bad: jax.Array) -> jax.Array:
    """Shrink an array of booleans to a short vector, in which some entry is true if any of the array's is.

    On a CPU it is reshaped to a few long rows, which are or-ed together. That is about five times as fast as `jnp.any`.
    """
    if not may_reshape(bad) or expects_accelerator():
        return jnp.any(bad)[None]
    bad, is_folded = _flat(bad), False
    while bad.size > ONE_KERNEL or (bad.size >= FEW and not is_folded):
        rows = max(count for count in range(1, MAX_ROWS + 1) if bad.size % count == 0)
        if rows == 1:
            return jnp.any(bad)[None]
        # Without the barrier, XLA would merge these reductions back into one.
        bad = lax.optimization_barrier(jnp.any(bad.reshape(rows, -1), axis=0))
        is_folded = True
    return bad


def _joined(pieces: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Concatenate vectors of booleans, perhaps padded with False. Returns that, and whether any entry is true."""
    size = sum(piece.size for piece in pieces)
    if not all(map(may_reshape, pieces)) or expects_accelerator() or size <= MAX_ROWS:
        bits = lax.concatenate(pieces, 0)
        return bits, jnp.any(bits)
    bits = lax.concatenate([*pieces, jnp.zeros(-size % MAX_ROWS**2, bool)], 0)
    if size > ONE_KERNEL:
        return bits, jnp.any(_folded(bits))
    return bits, jnp.any(lax.optimization_barrier(bits.reshape(-1, MAX_ROWS, MAX_ROWS)))


@functools.partial(jax.jit, static_argnums=1, inline=True)  # so it is traced once for each shape
def _bits(x: jax.Array, may_be_infinite: bool) -> jax.Array:
    return _folded(_is_bad(x, may_be_infinite))


@functools.partial(jax.jit, inline=True)
def _joint_bits(arrays: Sequence[jax.Array]) -> jax.Array:
    bad = functools.reduce(operator.or_, [_is_bad(_readable(x)) for x in arrays])
    # On a CPU, arithmetic that is fused into a reduction isn't vectorised.
    return _folded(bad if expects_accelerator() else lax.optimization_barrier(bad))


def any_nonfinite(groups: Sequence[Sequence[Any]]) -> jax.Array:
    """Whether any array holds a NaN or an infinity. The arrays of a group have one shape, and are tested in one pass.

    That suits arrays which are computed from each other, since XLA then needn't store them at all.
    """
    return _joined([_joint_bits(list(group)) for group in groups])[1] if groups else jnp.bool_(False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NonFiniteFlags:
    """Which of some arrays hold a NaN or an infinity. Iterating over it gives one boolean for each array.

    A healthy step only needs `any`. So the flag of each array is computed from `bits` only when it is asked for, which
    is on the host after a fault.

    Attributes:
        any: Whether any array is not finite. It is None after `for_sending`.
        bits: Booleans, with a stretch of the last axis for each array. An array is flagged if any in its stretch is
            true.
        spans: The start and the end of each array's stretch.
    """

    any: Any
    bits: Any
    spans: tuple[tuple[int, int], ...] = field(metadata={"static": True})

    def __iter__(self) -> Iterator[Any]:
        return (self.bits[..., start:end].any(axis=-1) for start, end in self.spans)

    def for_sending(self) -> "NonFiniteFlags":
        """Drop `any`. The host can compute it, and each operand of a callback costs a kernel to compile."""
        return NonFiniteFlags(None, self.bits, self.spans)


# Not an empty array: as an unused operand of a `shard_map`, one crashes the compiler of jax 0.11.2.
NO_FLAGS = NonFiniteFlags(np.False_, None, ())


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _flags(arrays: Sequence[Any], may_be_infinite: tuple[bool, ...]) -> NonFiniteFlags:
    pieces: list[jax.Array] = []
    lengths: dict[int, int] = {}  # the number of bits of each array, in the order of `pieces`
    small: dict[tuple[Any, bool], dict[int, jax.Array]] = defaultdict(dict)
    for i, (x, allowed) in enumerate(zip(map(_readable, arrays), may_be_infinite)):
        if may_reshape(x) and x.size < FEW:
            small[x.dtype, allowed][i] = _flat(x)
        else:
            pieces.append(_bits(x, allowed))
            lengths[i] = pieces[-1].size
    for (_, allowed), members in small.items():
        pieces.append(_is_bad(lax.concatenate(list(members.values()), 0), allowed))
        lengths |= {i: x.size for i, x in members.items()}

    ends = dict(zip(lengths, itertools.accumulate(lengths.values())))
    bits, is_any = _joined(pieces)
    return NonFiniteFlags(is_any, bits, tuple((ends[i] - lengths[i], ends[i]) for i in range(len(arrays))))


@functools.partial(jax.jit, static_argnums=1)
def any_flagged(arrays: Sequence[jax.Array], may_be_infinite: tuple[bool, ...]) -> jax.Array:
    """The same as `nonfinite_flags(...).any`, but with a single result to fetch. The arrays must be `are_together`."""
    return _flags(arrays, may_be_infinite).any


def nonfinite_flags(arrays: Sequence[Any], may_be_infinite: tuple[bool, ...] = ()) -> NonFiniteFlags:
    """Test arrays for NaN, and for infinity too unless their entry in `may_be_infinite` is true."""
    allowed = may_be_infinite or (False,) * len(arrays)
    if not arrays:
        return NO_FLAGS
    if are_together(arrays):
        return _flags(list(arrays), allowed)
    flags = [_flag_separately(x, infinite) for x, infinite in zip(arrays, allowed)]
    bits = jnp.stack(flags) if is_traced(flags) else np.array(flags)
    return NonFiniteFlags(bits.any(), bits, tuple((i, i + 1) for i in range(len(arrays))))


def are_together(arrays: Sequence[Any]) -> bool:
    """Whether arrays can be the arguments of one `jit`.

    They can't if they are committed to different devices. Nor can a NumPy array, which might overflow in 32 bits.
    """
    concrete = [x for x in arrays if not is_tracer(x)]
    if not all(isinstance(x, jax.Array) for x in concrete):
        return False
    shardings = {x.sharding for x in concrete if x.committed}
    return len({_devices_in_order(sharding) for sharding in shardings}) <= 1


def _devices_in_order(sharding: jax.sharding.Sharding) -> tuple[Any, ...]:
    if isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh):
        return tuple(sharding.mesh.devices.flat)
    return tuple(sharding.device_set)


def _flag_separately(x: Any, may_be_infinite: bool) -> Any:
    if isinstance(x, jax.Array):
        found = _flags([x], (may_be_infinite,)).any
        return found if is_tracer(found) else jax.device_get(found)
    return np.isnan(x).any() if may_be_infinite else ~np.isfinite(x).all()

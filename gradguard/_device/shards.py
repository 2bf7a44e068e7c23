"""Sharded arrays, sent to the host piece by piece.

Gathering an array in the branch that a fault takes would reserve room for all of it on every device, in every step. So
each device sends the piece that it holds. To say where that piece belongs, it also sends its pieces of `arange(n)`,
one for each dimension, which are sharded as that dimension is. For a matrix whose 8 rows lie on two devices:

    device 0 sends x[0:4], [0, 1, 2, 3] and all the column numbers
    device 1 sends x[4:8], [4, 5, 6, 7] and all the column numbers
"""

import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jaxpr.rewrite.side_effects import NotReplayable
from .pieces import ArrayInPieces, Corner

# All devices reach a callback within moments of each other. One that hasn't after this long has failed.
ARRIVAL_SECONDS = 60.0


class ArrayPiece(NamedTuple):
    """An array, and the indices along each of its dimensions. These are doubled: see `with_positions`."""

    array: Any
    positions: list[Any]


def with_positions(x: jax.Array) -> ArrayPiece:
    """Pair an array with indices that are sharded as it is, even on automatic axes, where only XLA knows how that is.

    XLA shards what is computed from an array as it shards that array. So the indices are doubled, and get a lowest bit
    that is computed from the array. The host ignores that bit, but the compiler can't optimize it away.
    """
    is_nonzero = x != jnp.zeros((), x.dtype)
    positions = []
    for dimension, length in enumerate(x.shape):
        bit = jnp.any(is_nonzero, axis=[d for d in range(x.ndim) if d != dimension])
        positions.append(_positions(length) + bit.astype(jnp.uint32))
    return ArrayPiece(x, positions)


def _positions(length: int) -> jax.Array:
    return 2 * lax.iota(jnp.uint32, length)


def split_evenly(x: jax.Array, mesh: Any) -> tuple[ArrayPiece, ArrayPiece]:
    """Pair an array with its indices. Returns them, and their specs for a `shard_map` over the axes that aren't manual.

    Explicit axes split the array as its type says. The automatic ones split the first other dimension that they divide.
    """
    spec: list[Any] = list(jax.typeof(x).sharding.spec) if mesh.explicit_axes else [None] * x.ndim
    parts = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    divisible = [d for d, length in enumerate(x.shape) if spec[d] is None and length % parts == 0]
    positions = [_positions(length) for length in x.shape]
    if mesh.explicit_axes:
        positions = [jax.sharding.reshard(p, jax.NamedSharding(mesh, jax.P(axes))) for p, axes in zip(positions, spec)]
    if mesh.auto_axes and divisible:
        spec[divisible[0]] = tuple(mesh.auto_axes)
    return ArrayPiece(x, positions), ArrayPiece(jax.P(*spec), [jax.P(axes) for axes in spec])


class ShardAssembler:
    """Collects the pieces of one failing step's arrays, which the callbacks of this process's devices bring.

    Args:
        shapes: Those of the arrays, as the step sees them.
        manual_sizes: The sizes of the manual mesh axes. Each array gets a leading dimension for each.
        expected: The number of devices that will call.

    Attributes:
        arrived: The devices that have called.
        error: What the first device's callback raised, for the others to raise too.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], manual_sizes: Sequence[int], expected: int) -> None:
        self.arrived: set[int] = set()
        self.error: Exception | None = None
        self._shapes, self._manual_sizes, self._missing = shapes, tuple(manual_sizes), expected
        self._pieces: list[dict[Corner, np.ndarray]] = [{} for _ in shapes]
        self._shared: tuple[int, list[np.ndarray]] | None = None
        self._arrays: list[ArrayInPieces] | None = None
        self._is_whole = True
        self._changed = threading.Condition()

    def add(self, device: int, shard: int, shared: Sequence[np.ndarray], pieces: Sequence[ArrayPiece]) -> None:
        """Copy in what one device has sent.

        All devices send the `shared` arrays, and the lowest-numbered one's are kept.
        """
        place = np.unravel_index(shard, self._manual_sizes) if self._manual_sizes else ()
        with self._changed:
            if self._shared is None or device < self._shared[0]:
                self._shared = device, [np.array(x) for x in shared]
            for i, piece in enumerate(pieces):
                self._write(i, place, piece)
            self._missing -= 1
            self._changed.notify_all()

    def _write(self, i: int, place: tuple[Any, ...], piece: ArrayPiece) -> None:
        array, shape = np.asarray(piece.array), self._shapes[i]
        starts = []
        for dimension, length in enumerate(shape):
            if array.shape[dimension] == length:
                starts.append(0)
            elif len(piece.positions[dimension]) == array.shape[dimension]:
                starts.append(int(piece.positions[dimension][0]) // 2)
            else:  # XLA has sharded the indices differently from the array
                self._is_whole = False
                return
        corner = (*map(int, place), *starts)
        if corner not in self._pieces[i]:  # a replicated array comes from every device
            # XLA pads the last pieces of an array that its devices don't divide.
            sizes = [max(0, min(size, length - start)) for size, length, start in zip(array.shape, shape, starts)]
            self._pieces[i][corner] = np.array(array[(*map(slice, sizes), ...)], ndmin=len(corner))

    def result(self) -> tuple[list[np.ndarray], list[ArrayInPieces] | NotReplayable]:
        """Wait for all devices.

        Returns the shared arrays, and either the sharded ones or the reason that they are missing.
        """
        with self._changed:
            has_all = self._changed.wait_for(lambda: not self._missing, ARRIVAL_SECONDS)
            assert self._shared is not None
            if not has_all or not self._is_whole:
                reason = "not all shards of the step's arguments reached the host. Call gg.explain on them"
                return self._shared[1], NotReplayable(reason)
            if self._arrays is None:
                self._arrays = [
                    ArrayInPieces((*self._manual_sizes, *shape), next(iter(pieces.values())).dtype, pieces)
                    for shape, pieces in zip(self._shapes, self._pieces)
                ]
                self._pieces = []  # so that each is freed once its array is whole, or on devices
            return self._shared[1], self._arrays


def gathered(tree: Any, axes: Sequence[Any]) -> Any:
    """`all_gather` each array, which gives it a leading dimension for each mesh axis."""
    for axis in reversed(axes):
        tree = jax.tree.map(lambda x, axis=axis: lax.all_gather(x, axis), tree)
    return tree

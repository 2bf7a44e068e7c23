"""An array that has reached the host in pieces, one from each device that held a part of it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._jax.config import enable_x64

Corner = tuple[int, ...]  # the index of a piece's first entry


class ArrayInPieces:
    """It can go back to devices without ever being whole. NumPy's functions put it together.

    Either way the pieces give way to the result, so that it takes its memory only once.

    Attributes:
        pieces: They don't overlap.
        split_axes: Those along which it came in pieces.
    """

    def __init__(self, shape: Sequence[int], dtype: np.dtype, pieces: dict[Corner, Any]) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.pieces: dict[Corner, Any] = pieces
        self.split_axes = [axis for axis in range(len(shape)) if any(corner[axis] for corner in pieces)]

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces.values())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = self._region((slice(None),) * len(self.shape))
        self.pieces = {(0,) * len(self.shape): whole}
        return np.asarray(whole, dtype)

    def on_devices(self, sharding: jax.sharding.Sharding) -> jax.Array:
        """The array with a sharding, which need not be the one that it came in. No collective is run."""
        with enable_x64(True):
            array = jax.make_array_from_callback(self.shape, sharding, self._region)
        shards: list[Any] = list(array.addressable_shards)
        self.pieces = {tuple(part.start or 0 for part in shard.index): shard.data for shard in shards}
        return array

    def _region(self, index: Any) -> np.ndarray:
        bounds = np.array([part.indices(length)[:2] for part, length in zip(index, self.shape)], int).reshape(-1, 2)
        start, stop = bounds.T
        shape = tuple((stop - start).tolist())
        if (same := self.pieces.get(tuple(start.tolist()))) is not None and same.shape == shape:
            return np.asarray(same)
        region = np.empty(shape, self.dtype)
        for corner, piece in self.pieces.items():
            low, high = np.maximum(start, corner), np.minimum(stop, np.add(corner, piece.shape))
            if np.all(low < high):
                source = tuple(map(slice, low - corner, high - corner))
                region[tuple(map(slice, low - start, high - start))] = np.asarray(piece)[source]
        return region

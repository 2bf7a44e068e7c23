"""Packing many arrays into a few, so that elementwise code is compiled once and not for each leaf."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._jax.meshes import varying_axes

SMALL = 2**16  # entries. A larger array may be split over devices, and flattening it would gather it on each


def map_alike(fun: Callable[..., jax.Array], *arguments: Sequence[Any]) -> list[jax.Array]:
    """`map`, with one `vmap` for all the items whose first argument has the same type."""
    groups: dict[Hashable, list[int]] = {}
    for i, x in enumerate(arguments[0]):
        groups.setdefault(jax.typeof(x), []).append(i)
    results: dict[int, jax.Array] = {}
    for group in groups.values():
        stacked = [jnp.stack([argument[i] for i in group]) for argument in arguments]
        results.update(zip(group, jnp.unstack(jax.vmap(fun)(*stacked))))
    return [results[i] for i in range(len(results))]


class Packing:
    """Small arrays are flattened and joined. Others are stacked with those of the same type, which keeps shardings.

    The first axis of a packed array counts its rows: one for all the small arrays, or one for each large array.
    """

    def __init__(self, like: Sequence[Any]) -> None:
        self._avals = [jax.typeof(x) for x in like]
        self._is_small = [aval.size <= SMALL and not any(aval.sharding.spec) for aval in self._avals]
        groups: dict[Hashable, list[int]] = {}
        for i, aval in enumerate(self._avals):
            layout = None if self._is_small[i] else (aval.shape, aval.sharding.spec)
            groups.setdefault((aval.dtype, varying_axes(like[i]), layout), []).append(i)
        self._groups = list(groups.values())

    def pack(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        packed = []
        for group in self._groups:
            if self._is_small[group[0]]:
                packed.append(jnp.concatenate([jnp.ravel(arrays[i]) for i in group])[None])
            else:
                packed.append(jnp.stack([arrays[i] for i in group]))
        return packed

    def join_small(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """Join the small arrays alone. For a sum over all entries, stacking the large ones isn't worth the copy."""
        small = [x for x, is_small in zip(arrays, self._is_small) if is_small]
        large = [x for x, is_small in zip(arrays, self._is_small) if not is_small]
        return [*Packing(small).pack(small), *large]

    def pack_scalars(self, scalars: Sequence[jax.Array]) -> list[jax.Array]:
        """Pack one number for each array, so that each row broadcasts against that row of the packed arrays."""
        layouts = zip(scalars, self._avals, self._is_small)
        return self.pack([jnp.broadcast_to(x, aval.size) if is_small else x for x, aval, is_small in layouts])

    def unpack(self, packed: Sequence[jax.Array]) -> list[jax.Array]:
        arrays: dict[int, jax.Array] = {}
        for group, whole in zip(self._groups, packed):
            if self._is_small[group[0]]:
                ends = list(itertools.accumulate(self._avals[i].size for i in group))
                parts = jnp.split(whole[0], ends[:-1])
            else:
                parts = jnp.unstack(whole)
            arrays.update((i, part.reshape(self._avals[i].shape)) for i, part in zip(group, parts))
        return [arrays[i] for i in range(len(arrays))]

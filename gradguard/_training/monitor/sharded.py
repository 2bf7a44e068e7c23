"""A monitor's statistics inside `shard_map` or `pmap`, where each device sees only its own block of a leaf.

Along each mesh axis, a leaf is either split or replicated, and a replicated one must be counted once. Its type says
which, unless `check_vma` is off or the map is a `pmap`. There checksums decide: blocks that differ aren't copies.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._device import stats
from ..._device.shards import gathered
from ..._jax.meshes import varying_axes
from ..._safe.backward import global_norm
from . import measures
from .measures import LeafArrays, ParameterMeasures

Axes = Sequence[Any]
Split = frozenset[Any]  # the mesh axes along which a leaf's type says that it differs


def splits_of(leaves: Sequence[LeafArrays]) -> tuple[Split, ...]:
    """The `Split` of each leaf. Call this while the step is traced, since the types may not say once it is lowered.

    A gradient's type may say that it differs though it was averaged, so its parameter's type is preferred.
    """
    return tuple(varying_axes(leaf.grad if leaf.param is None else leaf.param) for leaf in leaves)


def distinct_shards(checksums: jax.Array, axes: Axes, split: Split) -> jax.Array:
    """For each shard, whether to count it, since it is no copy of an earlier one. `checksums` has one for each."""
    counts = jnp.ones(checksums.shape, bool)
    for dimension, axis in enumerate(axes):
        if axis not in split:
            differs = jnp.any(checksums != lax.slice_in_dim(checksums, 0, 1, axis=dimension))
            counts &= differs | (lax.broadcasted_iota(jnp.int32, checksums.shape, dimension) == 0)
    return counts


def bits(x: jax.Array) -> jax.Array:
    """Each entry's float32 bit pattern, as a uint32. Unlike a NaN, its bits compare equal to themselves."""
    return lax.bitcast_convert_type((jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(jnp.float32), jnp.uint32)


def _checksum(x: jax.Array) -> jax.Array:
    flat = bits(x).ravel()
    return jnp.sum((flat ^ (flat >> 15)) * (2 * lax.iota(jnp.uint32, flat.size) + 1), dtype=jnp.uint32)


def _norm(x: jax.Array, counts: jax.Array, axes: Axes) -> jax.Array:
    return global_norm([jnp.where(counts, gathered(stats.norm(x), axes), 0)])


def _merged(sums: stats.ArrayStatistics, counts: jax.Array) -> stats.ArrayStatistics:
    """The sums of a whole leaf, from those of the shards for which `counts` is set."""
    each = jax.tree.map(lambda x, none: jnp.where(counts, x, none).ravel(), sums, stats.empty())
    return jax.tree.map(lambda x: x[-1], lax.associative_scan(jax.vmap(stats.merge), each))


def _measure(leaf: LeafArrays, split: Split, axes: Axes) -> tuple[Any, jax.Array]:
    checksum = _checksum(leaf.grad) if leaf.param is None else _checksum(leaf.grad) + 3 * _checksum(leaf.param)
    counts = distinct_shards(gathered(checksum, axes), axes, split)
    sums = _merged(gathered(stats.sums(leaf.grad), axes), counts)
    bins = gathered(measures.histogram(leaf.grad, sums), axes)
    histogram = jnp.sum(jnp.where(counts[..., None], bins, 0), axis=range(len(axes)))
    parameter = ParameterMeasures.unknown()
    if leaf.update is not None and leaf.param is not None:
        size = _norm(leaf.param, counts, axes)
        ratio = jnp.where(size > 0, _norm(leaf.update, counts, axes) / jnp.where(size > 0, size, 1), 0)
        of_blocks = gathered(measures.checksum(leaf.param), axes)
        parameter = ParameterMeasures(ratio, size, jnp.sum(of_blocks, dtype=jnp.uint32))
    return (sums, _norm(leaf.grad, counts, axes), histogram, parameter), counts.sum() > 1


def of_leaves(leaves: Sequence[LeafArrays], splits: Sequence[Split], axes: Axes) -> tuple[Any, jax.Array]:
    """What `measures.of_leaves` gives, and for each leaf whether it is split."""
    measured = [_measure(leaf, split, axes) for leaf, split in zip(leaves, splits)]
    return jax.tree.map(lambda *xs: jnp.stack(xs), *measured)

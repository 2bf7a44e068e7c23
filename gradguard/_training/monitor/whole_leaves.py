"""A leaf's figures inside `shard_map` or `pmap`, where each device sees only its own block.

A leaf may be split along a mesh axis, or the same on all its devices, and must then be counted once. Its type says
which, unless `check_vma` is off or the map is a `pmap`. There its values do: blocks that differ aren't copies.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._device import stats
from ..._jax.meshes import varying_axes
from ..._safe import global_norm
from . import measures
from .measures import Leaf

Axes = Sequence[Any]
Split = frozenset[Any]  # the mesh axes along which a leaf's type says that it differs


def splits_of(leaves: Sequence[Leaf]) -> tuple[Split, ...]:
    """Ask this as the step is traced. When it is lowered, the types may no longer say.

    A gradient's type may say that it differs though it was averaged, so its parameter's comes first.
    """
    return tuple(varying_axes(leaf.grad if leaf.param is None else leaf.param) for leaf in leaves)


def of_all_shards(tree: Any, axes: Axes) -> Any:
    """Each array gets a leading dimension for each mesh axis."""
    for axis in reversed(axes):
        tree = jax.tree.map(lambda x, axis=axis: lax.all_gather(x, axis), tree)
    return tree


def counted(marks: jax.Array, axes: Axes, split: Split) -> jax.Array:
    """For each shard, whether it is no copy of an earlier one. `marks` has a number for each one's block."""
    counts = jnp.ones(marks.shape, bool)
    for dimension, axis in enumerate(axes):
        if axis not in split:
            differs = jnp.any(marks != lax.slice_in_dim(marks, 0, 1, axis=dimension))
            counts &= differs | (lax.broadcasted_iota(jnp.int32, marks.shape, dimension) == 0)
    return counts


def bits(x: jax.Array) -> jax.Array:
    """Those of each entry as a float32. Unlike floats, they are equal for two NaNs."""
    return lax.bitcast_convert_type((jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(jnp.float32), jnp.uint32)


def _checksum(x: jax.Array) -> jax.Array:
    flat = bits(x).ravel()
    return jnp.sum((flat ^ (flat >> 15)) * (2 * lax.iota(jnp.uint32, flat.size) + 1), dtype=jnp.uint32)


def _norm(x: jax.Array, counts: jax.Array, axes: Axes) -> jax.Array:
    return global_norm([jnp.where(counts, of_all_shards(stats.norm(x), axes), 0)])


def _merged(sums: stats.Sums, counts: jax.Array) -> stats.Sums:
    each = jax.tree.map(lambda x, none: jnp.where(counts, x, none).ravel(), sums, stats.empty())
    return jax.tree.map(lambda x: x[-1], lax.associative_scan(jax.vmap(stats.merge), each))


def _measure(leaf: Leaf, split: Split, axes: Axes) -> tuple[Any, jax.Array]:
    mark = _checksum(leaf.grad) if leaf.param is None else _checksum(leaf.grad) + 3 * _checksum(leaf.param)
    counts = counted(of_all_shards(mark, axes), axes, split)
    sums = _merged(of_all_shards(stats.sums(leaf.grad), axes), counts)
    bins = of_all_shards(measures.histogram(leaf.grad, sums), axes)
    histogram = jnp.sum(jnp.where(counts[..., None], bins, 0), axis=range(len(axes)))
    ratio = jnp.zeros(())
    if leaf.update is not None and leaf.param is not None:
        size = _norm(leaf.param, counts, axes)
        ratio = jnp.where(size > 0, _norm(leaf.update, counts, axes) / jnp.where(size > 0, size, 1), 0)
    return (sums, _norm(leaf.grad, counts, axes), histogram, ratio), counts.sum() > 1


def of_leaves(leaves: Sequence[Leaf], splits: Sequence[Split], axes: Axes) -> tuple[Any, jax.Array]:
    """What `measures.of_leaves` gives, and for each leaf whether it is split."""
    measured = [_measure(leaf, split, axes) for leaf, split in zip(leaves, splits)]
    return jax.tree.map(lambda *xs: jnp.stack(xs), *measured)

"""A leaf's figures inside `shard_map` or `pmap`, where each device sees only its own block.

A leaf may be split along a mesh axis, or the same on all its devices, and must then be counted once. Its type says
which, unless `check_vma` is off or the map is a `pmap`. There its values do: blocks that differ aren't copies.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._program import compat
from .._runtime import stats
from .._safe import global_norm
from . import measures
from .measures import Leaf

Axes = Sequence[Any]


class Split(NamedTuple):
    """The mesh axes along which the types of a gradient and of its parameter say that they differ."""

    grad: Collection[Any]
    param: Collection[Any]


def splits_of(leaves: Sequence[Leaf]) -> list[Split]:
    """Ask this as the step is traced. When it is lowered, the types may no longer say."""
    varying = lambda x: () if x is None else compat.varying_axes(x)
    return [Split(varying(leaf.grad), varying(leaf.param)) for leaf in leaves]


def of_all_shards(tree: Any, axes: Axes) -> Any:
    """Each array gets a leading dimension for each mesh axis."""
    for axis in reversed(axes):
        tree = jax.tree.map(lambda x, axis=axis: lax.all_gather(x, axis), tree)
    return tree


def counted(marks: jax.Array, axes: Axes, split: Collection[Any]) -> jax.Array:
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
    counts = counted(of_all_shards(_checksum(leaf.grad), axes), axes, split.grad)
    sums = _merged(of_all_shards(stats.sums(leaf.grad), axes), counts)
    bins = of_all_shards(measures.histogram(leaf.grad, sums), axes)
    histogram = jnp.sum(jnp.where(counts[..., None], bins, 0), axis=range(len(axes)))
    ratio, is_split = jnp.zeros(()), counts.sum() > 1
    if leaf.update is not None and leaf.param is not None:
        own = counted(of_all_shards(_checksum(leaf.param), axes), axes, split.param)
        size = _norm(leaf.param, own, axes)
        ratio = jnp.where(size > 0, _norm(leaf.update, own, axes) / jnp.where(size > 0, size, 1), 0)
        is_split |= own.sum() > 1
    return (sums, _norm(leaf.grad, counts, axes), histogram, ratio), is_split


def of_leaves(leaves: Sequence[Leaf], splits: Sequence[Split], axes: Axes) -> tuple[Any, jax.Array]:
    """What `measures.of_leaves` gives, and for each leaf whether it is split."""
    measured = [_measure(leaf, split, axes) for leaf, split in zip(leaves, splits)]
    return jax.tree.map(lambda *xs: jnp.stack(xs), *measured)

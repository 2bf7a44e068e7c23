"""What a monitor computes on the device, in a step that it records."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..._device import stats
from ..._jax.arrays import is_inexact
from ..._jax.placement import expects_accelerator
from .stacks import Path

BINS = 30


class LeafArrays(NamedTuple):
    """A gradient with its update and its parameter. Those two are None unless both are known."""

    grad: jax.Array
    update: jax.Array | None
    param: jax.Array | None


def floats_by_path(tree: Any) -> dict[Path, jax.Array]:
    return {path: x for path, x in jax.tree.leaves_with_path(tree) if is_inexact(x)}


def _by_path_ending(tree: Any) -> dict[Path, jax.Array]:
    """The floats of a tree by their paths, and also by each ending of those. The first leaf with an ending has it.

    Updates and parameters may be wrapped where gradients aren't. With `optax.lookahead`, the gradient `['w']` belongs
    to `.fast['w']`, which comes before `.slow['w']`.
    """
    exact, endings = floats_by_path(tree), {}
    for path, x in exact.items():
        for start in range(1, len(path) + 1):
            endings.setdefault(path[start:], x)
    return endings | exact


def leaves_of(grads: Any, updates: Any, params: Any) -> list[LeafArrays]:
    """Each floating-point gradient, with its update and its parameter."""
    leaves = []
    updates, params = _by_path_ending(updates), _by_path_ending(params)
    for path, grad in floats_by_path(grads).items():
        if path in updates and path in params:
            leaves.append(LeafArrays(grad, updates[path], params[path]))
        else:
            leaves.append(LeafArrays(grad, None, None))
    return leaves


def _unsharded(x: jax.Array) -> jax.NamedSharding | None:
    """Under explicit sharding, the replicated sharding, so that small results of different leaves can be stacked."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None


def histogram(grad: jax.Array, sums: stats.ArrayStatistics) -> jax.Array:
    """The counts of a gradient's finite entries, in equal bins over the range that `sums` has."""
    x = (jnp.abs(grad) if jnp.iscomplexobj(grad) else grad).astype(float)
    width = jnp.where(sums.most > sums.least, sums.most / BINS - sums.least / BINS, 1)
    bins = jnp.where(jnp.isfinite(x), jnp.clip(x / width - sums.least / width, 0, BINS - 1), BINS).astype(jnp.int32)
    return jnp.zeros(BINS, jnp.int32).at[bins].add(1, mode="drop", out_sharding=_unsharded(bins))


@jax.jit
def _measure(grad: jax.Array) -> Any:
    """A gradient's sums, its norm and its histogram."""
    sums = stats.sums(grad)
    return sums, stats.norm(grad), histogram(grad, sums)


@jax.jit
def _apart(due: jax.Array, grad: jax.Array) -> Any:
    """`_measure`, inside a `cond` that is always taken.

    Otherwise XLA keeps the scratch arrays of all leaves at once.
    """
    return lax.cond(due, _measure, lambda grad: jax.tree.map(jnp.zeros_like, _measure(grad)), grad)


@jax.jit
def _update_ratio(update: jax.Array | None, param: jax.Array | None) -> jax.Array:
    if update is None or param is None:
        return jnp.zeros(())
    size = stats.norm(param)
    divisor = jnp.where(size > 0, size, 1)
    if expects_accelerator():
        # `stats.norm` reads the update twice, which makes XLA store it. This reads it once, and is right for ratios
        # from 1e-19 to 1e19.
        return jnp.where(size > 0, jnp.sqrt(jnp.sum(jnp.square(jnp.abs(update).astype(float) / divisor))), 0)
    return jnp.where(size > 0, stats.norm(update) / divisor, 0)


def of_leaves(leaves: Sequence[LeafArrays], due: jax.Array | None) -> Any:
    """The sums, the norms, the histograms and the update ratios, each with a row for each leaf.

    One array for each statistic keeps the callback's operands few. In a compiled program, `due` is a traced True.
    """
    measure = _measure if due is None else functools.partial(_apart, due)
    measured = [(*measure(grad), _update_ratio(update, param)) for grad, update, param in leaves]
    return jax.tree.map(lambda *xs: jnp.stack(xs), *measured)


def _norm_over(axes: Sequence[int], x: jax.Array, scale: jax.Array | None = None) -> jax.Array:
    """A norm over some axes, which are kept. The entries are divided by `scale` first, so that no square overflows."""
    size = jnp.abs(x).astype(float)
    if scale is None:
        scale = jnp.max(size, axes, keepdims=True, initial=0)
    # XLA divides by multiplying with the reciprocal, which must not be a subnormal number.
    tiny = jnp.finfo(size.dtype).tiny
    scale = jnp.clip(scale, tiny, 0.25 / tiny)
    return scale * jnp.sqrt(jnp.sum(jnp.square(size / scale), axes, keepdims=True))


@functools.partial(jax.jit, static_argnums=1)
def _of_slices(leaf: LeafArrays, kept: range) -> jax.Array:
    axes = [axis for axis in range(leaf.grad.ndim) if axis not in kept]
    norm = _norm_over(axes, leaf.grad)
    ratio = jnp.zeros_like(norm)
    if leaf.update is not None and leaf.param is not None and leaf.update.shape == leaf.param.shape == leaf.grad.shape:
        size = _norm_over(axes, leaf.param)
        ratio = jnp.where(size > 0, _norm_over(axes, leaf.update, size) / jnp.where(size > 0, size, 1), 0)
    if whole := _unsharded(norm):
        norm, ratio = jax.sharding.reshard((norm, ratio), whole)
    return jnp.stack([norm.ravel(), ratio.ravel()], axis=1)


def of_slices(leaves: Sequence[LeafArrays], kept: range) -> jax.Array | None:
    """The gradient's norm and the update ratio per layer or seed: a row for each leaf and index of the `kept` axes."""
    return jnp.concatenate([_of_slices(leaf, kept) for leaf in leaves]) if leaves else None

"""What a monitor computes on the device, in a step that it records."""

import functools
from collections.abc import Callable, Sequence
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


class ParameterMeasures(NamedTuple):
    """What is measured of a parameter. The update ratio goes into the record, and the others only serve warnings."""

    update_ratio: Any
    norm: Any
    checksum: Any

    @classmethod
    def unknown(cls) -> "ParameterMeasures":
        return cls(jnp.zeros(()), jnp.zeros(()), jnp.zeros((), jnp.uint32))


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


@functools.partial(jax.jit, static_argnums=0)
def _apart(measure: Callable[[jax.Array], Any], due: jax.Array | None, x: jax.Array) -> Any:
    """`measure(x)`, inside a `cond` that is always taken, if `due` is given.

    Otherwise XLA keeps the scratch arrays of all leaves at once.
    """
    if due is None:
        return measure(x)
    return lax.cond(due, measure, lambda x: jax.tree.map(jnp.zeros_like, measure(x)), x)


@jax.jit
def checksum(x: jax.Array) -> jax.Array:
    """A uint32 that changes with any entry's last bit. It ignores the entries' order, and so suits any sharding."""
    if jnp.iscomplexobj(x):
        return checksum(x.real) + checksum(x.imag)
    x = x if x.dtype.itemsize > 4 else x.astype(jnp.float32)
    bits = lax.bitcast_convert_type(jnp.where(x == 0, 0, x), jnp.uint32)  # adding an update of 0 turns -0.0 into 0.0
    # In a plain sum, an entry that goes up would cancel one that goes down. So the bits are mixed first, as at the end
    # of MurmurHash3.
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    return jnp.sum(bits ^ (bits >> 16), dtype=jnp.uint32)


@jax.jit
def _of_parameter(update: jax.Array | None, param: jax.Array | None, due: jax.Array | None) -> ParameterMeasures:
    if update is None or param is None:
        return ParameterMeasures.unknown()
    size = stats.norm(param)
    return ParameterMeasures(_update_ratio(update, size), size, _apart(checksum, due, param))


def _update_ratio(update: jax.Array, size: jax.Array) -> jax.Array:
    divisor = jnp.where(size > 0, size, 1)
    if expects_accelerator():
        # `stats.norm` reads the update twice, which makes XLA store it. This reads it once, and is right for ratios
        # from 1e-19 to 1e19.
        return jnp.where(size > 0, jnp.sqrt(jnp.sum(jnp.square(jnp.abs(update).astype(float) / divisor))), 0)
    return jnp.where(size > 0, stats.norm(update) / divisor, 0)


def of_leaves(leaves: Sequence[LeafArrays], due: jax.Array | None) -> Any:
    """The sums, the norms, the histograms and the `ParameterMeasures`, each with a row for each leaf.

    One array for each statistic keeps the callback's operands few. In a compiled program, `due` is a traced True.
    """
    measured = [(*_apart(_measure, due, grad), _of_parameter(update, param, due)) for grad, update, param in leaves]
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

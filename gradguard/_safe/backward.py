"""Identities that change what flows backward. They are `custom_vjp` functions, so they work in reverse mode only."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from .floats import check_bound, working

Tree = TypeVar("Tree")


def _norm_parts(leaves: list[Any]) -> tuple[jax.Array, jax.Array]:
    """The global norm as a product of two factors, neither of which can overflow."""
    sizes = [jnp.abs(working(jnp.asarray(leaf))) for leaf in leaves]
    dtype = jnp.result_type(jnp.float32, *sizes)
    sizes = [size.astype(dtype) for size in sizes]
    largest = functools.reduce(jnp.maximum, [jnp.max(size, initial=0) for size in sizes], jnp.zeros((), dtype))
    # XLA divides by multiplying with the reciprocal, which must not be a subnormal number.
    scale = jax.lax.stop_gradient(jnp.clip(largest, jnp.finfo(dtype).tiny, 0.25 / jnp.finfo(dtype).tiny))
    squares = sum((jnp.sum(jnp.square(size / scale)) for size in sizes), jnp.zeros((), dtype))
    return scale, jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def global_norm(leaves: list[Any]) -> jax.Array:
    """The norm of all entries together. It overflows only if the result does."""
    scale, rest = _norm_parts(leaves)
    return scale * rest


class Clipping(NamedTuple):
    """How to scale arrays down together: if they are `over` the limit, divide by `scale` and multiply by `shrink`."""

    over: jax.Array
    scale: jax.Array
    shrink: jax.Array

    def apply(self, leaf: Any) -> jax.Array:
        leaf = jnp.asarray(leaf)
        full = working(leaf)
        # The select stops XLA from merging the two factors into one that underflows. A barrier would too, but it
        # would also have the quotient stored.
        unit = jnp.where(self.over, full / self.scale.astype(full.dtype), full)
        return jnp.where(self.over, (unit * self.shrink.astype(full.dtype)).astype(leaf.dtype), leaf)


def clipping(leaves: list[Any], limit: Any) -> Clipping:
    """What brings the global norm of the leaves down to at most `limit`."""
    scale, rest = _norm_parts(leaves)
    over = scale * rest > limit
    return Clipping(over, scale, limit / jnp.where(over, rest, 1))


def clip_by_norm(leaves: list[Any], limit: Any) -> list[Any]:
    """The leaves, scaled down together so that their global norm is at most `limit`."""
    return list(map(clipping(leaves, limit).apply, leaves))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def changed_gradient(change: Callable[[list[Any], Any], list[Any]], leaves: list[Any], amount: Any) -> list[Any]:
    return leaves


changed_gradient.defvjp(
    lambda change, leaves, amount: (leaves, amount), lambda change, amount, cts: (change(cts, amount), None)
)


def _change(tree: Tree, change: Callable[[list[Any], Any], list[Any]], amount: Any) -> Tree:
    floats, rest = eqx.partition(tree, eqx.is_inexact_array)
    leaves, structure = jax.tree.flatten(floats)
    return eqx.combine(structure.unflatten(changed_gradient(change, leaves, amount)), rest)


def _clip_entries(cts: list[Any], limit: Any) -> list[Any]:
    def clip(ct: jax.Array) -> jax.Array:
        if jnp.iscomplexobj(ct):
            return jax.lax.complex(clip(ct.real), clip(ct.imag))
        bound = jnp.minimum(jnp.asarray(limit).astype(working(ct).dtype), float(jnp.finfo(ct.dtype).max))
        return jnp.clip(working(ct), -bound, bound).astype(ct.dtype)

    return [clip(ct) for ct in cts]


def clip_gradient(tree: Tree, max_norm: Any = None, *, max_grad: Any = None) -> Tree:
    """The identity on a pytree, whose gradient is clipped on the way back. Reverse mode only. NaN stays NaN.

    ```python
    loss = lambda x: 100 * gg.clip_gradient(x, 1.0)
    assert jnp.isclose(jax.grad(loss)(2.0), 1.0)
    ```

    Args:
        tree: Any pytree. Leaves that are not floating-point arrays are left alone.
        max_norm: The largest global norm, over all leaves together.
        max_grad: The largest size of any one entry. It applies before `max_norm`.

    Returns:
        A pytree with the values of `tree`.

    Raises:
        TypeError: If neither limit is given.
    """
    if max_norm is None and max_grad is None:
        raise TypeError("clip_gradient needs max_norm or max_grad.")
    check_bound("max_norm", max_norm)
    check_bound("max_grad", max_grad)
    if max_norm is not None:
        tree = _change(tree, clip_by_norm, max_norm)
    return tree if max_grad is None else _change(tree, _clip_entries, max_grad)


def scale_gradient(tree: Tree, scale: Any) -> Tree:
    """The identity on a pytree, whose gradient is multiplied by `scale` on the way back. Reverse mode only.

    ```python
    reverse = lambda x: gg.scale_gradient(x, -1.0)
    assert jax.value_and_grad(reverse)(2.0) == (2, -1)
    ```

    Args:
        tree: Any pytree. Leaves that are not floating-point arrays are left alone.
        scale: The factor, a scalar. It may be traced, and gets no gradient itself.

    Returns:
        A pytree with the values of `tree`.
    """
    return _change(tree, lambda cts, scale: [ct * jnp.asarray(scale).astype(ct.dtype) for ct in cts], scale)


def bounded(tree: Tree, max_grad: Any) -> Tree:
    """Clip each entry of the gradient of a safe primitive's arguments, if it was given a `max_grad`."""
    return tree if max_grad is None else clip_gradient(tree, max_grad=max_grad)

"""The cheap test on the device, and the status that returns it as data."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_any
from jax import lax

from .._program import compat

LARGE = 1 << 15  # entries


def mark(x: Any, may_be_infinite: bool = False) -> jax.Array:
    """0 for a healthy array and NaN otherwise: one pass, with no sum that could overflow."""
    x = lax.stop_gradient(jnp.asarray(x))
    if jnp.iscomplexobj(x):
        return mark(x.real, may_be_infinite) + mark(x.imag, may_be_infinite)
    x = x.astype(jnp.float32) if x.dtype.itemsize < 4 else x
    x = jnp.where(jnp.isnan(x), x, 0) if may_be_infinite else x
    # Not `x * 0`: XLA would fill an array with the zero. A fused multiply-add may leave a remainder, or an infinity.
    return (jnp.sum(x - x) * 0).astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def marks(arrays: Sequence[Any], may_be_infinite: tuple[bool, ...] = ()) -> list[jax.Array]:
    """A mark for each array. With several CPU devices, large ones get theirs only if their plain sum isn't finite.

    That sum can overflow, but XLA takes it straight from a gradient that is transposed after its all-reduce, and would
    copy that for a mark. On one device it is the other way round: the second branch keeps transposes from being folded.
    """
    allowed = may_be_infinite or (False,) * len(arrays)
    several = jax.default_backend() == "cpu" and jax.device_count() > 1
    large = {
        i: lax.stop_gradient(x)
        for i, x in enumerate(arrays)
        if several and x.size >= LARGE and x.dtype in (np.float32, np.float64) and not allowed[i]
    }
    found = {i: mark(x, allowed[i]) for i, x in enumerate(arrays) if i not in large}
    if large:
        quick = {i: (jnp.sum(x) * 0).astype(jnp.float32) for i, x in large.items()}
        suspect = unvmap_any(any_marked(list(quick.values())))
        found |= lax.cond(suspect, lambda: {i: mark(x) for i, x in large.items()}, lambda: quick)
    return [found[i] for i in range(len(arrays))]


def mark_together(*arrays: jax.Array) -> jax.Array:
    """One mark, in one pass, for arrays of the same shape. Entries near the largest float may add up to a false one."""
    with compat.lenient():
        wide = [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in arrays]
        return mark(sum(wide[1:], wide[0]))


def any_marked(marks: Sequence[Any]) -> jax.Array:
    return jnp.isnan(sum(marks, jnp.zeros((), jnp.float32)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Status:
    """What `on_fault="status"` returns beside the result: a pytree of booleans. `gg.explain` says more.

    Attributes:
        ok: Whether the step was healthy.
        passed: The same by name, for each output and gradient, and for each further test that was asked for.
    """

    ok: jax.Array
    passed: dict[str, jax.Array]

    def failed(self) -> list[str]:
        """The names that did not pass. Call it outside `jit`."""
        return [name for name, passed in self.passed.items() if not np.all(passed)]

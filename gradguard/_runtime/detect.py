"""The cheap test on the device, and the status that returns it as data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._program import compat


def mark(x: Any, may_be_infinite: bool = False) -> jax.Array:
    """0 for a healthy array and NaN otherwise: one pass, with no sum that could overflow."""
    x = lax.stop_gradient(jnp.asarray(x))
    if jnp.iscomplexobj(x):
        return mark(x.real, may_be_infinite) + mark(x.imag, may_be_infinite)
    x = x.astype(jnp.float32) if x.dtype.itemsize < 4 else x
    return jnp.sum((jnp.clip(x, -1, 1) if may_be_infinite else x) * 0).astype(jnp.float32)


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

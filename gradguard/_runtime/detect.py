"""The cheap test on the device, and the status that returns it as data."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._program import compat


def mark(x: Any, may_be_infinite: bool = False) -> jax.Array:
    """Whether an array holds a NaN or, unless it may, an infinity.

    The array is read in its own dtype, with no arithmetic. A compiler may drop a conversion, and the overflow with it,
    and under fast math it folds `x - x` or `x * 0` to zero.
    """
    x = lax.stop_gradient(jnp.asarray(compat.summed(x)))
    if jnp.iscomplexobj(x):
        return mark(x.real, may_be_infinite) | mark(x.imag, may_be_infinite)
    return jnp.any(lax.ne(x, x)) if may_be_infinite else ~jnp.all(lax.is_finite(x))


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _marks(arrays: Sequence[Any], may_be_infinite: tuple[bool, ...]) -> list[jax.Array]:
    return [mark(x, allowed) for x, allowed in zip(arrays, may_be_infinite)]


def marks(arrays: Sequence[Any], may_be_infinite: tuple[bool, ...] = ()) -> list[Any]:
    """A mark for each array, from one compiled program if they can all go into one."""
    allowed = may_be_infinite or (False,) * len(arrays)
    if are_together(arrays):
        return _marks(list(arrays), allowed)
    return [_mark_apart(x, infinite) for x, infinite in zip(arrays, allowed)]


def are_together(arrays: Sequence[Any]) -> bool:
    """Whether arrays can be the arguments of one `jit`: none is on other devices, or would be narrowed on the way."""
    concrete = [x for x in arrays if not isinstance(x, jax.core.Tracer)]
    if not all(isinstance(x, jax.Array) for x in concrete):
        return False
    shardings = {x.sharding for x in concrete if x.committed}
    return len({_devices_in_order(sharding) for sharding in shardings}) <= 1


def _devices_in_order(sharding: jax.sharding.Sharding) -> tuple[Any, ...]:
    if isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh):
        return tuple(sharding.mesh.devices.flat)
    return tuple(sharding.device_set)


def _mark_apart(x: Any, may_be_infinite: bool) -> Any:
    if isinstance(x, jax.Array):
        (found,) = _marks([x], (may_be_infinite,))
        return found if isinstance(found, jax.core.Tracer) else jax.device_get(found)
    return np.isnan(x).any() if may_be_infinite else ~np.isfinite(x).all()


def mark_together(*arrays: jax.Array) -> jax.Array:
    """One mark, in one pass, for arrays of the same shape."""
    return ~jnp.all(functools.reduce(operator.and_, map(jnp.isfinite, arrays)))


def any_marked(marks: Sequence[Any]) -> jax.Array:
    return functools.reduce(operator.or_, marks, jnp.zeros((), bool))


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

"""What the guard and the monitor share as wrappers of an optax optimizer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax.arrays import is_inexact, is_traced
from .._jax.meshes import manual_axes, varying_axes
from .._report import check_version

if TYPE_CHECKING:
    import optax

State = TypeVar("State")


class MonitorFields(NamedTuple):
    """The fields of `MonitorState`. They are here so that a guard can recognise a monitor inside it."""

    version: jax.Array
    step: jax.Array
    inner: Any


def as_transformation(optimizer: Any) -> "optax.GradientTransformationExtraArgs":
    import optax

    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"Expected an optax optimizer, such as optax.adam(1e-3), but got {optimizer!r}.")
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)  # pyright: ignore[reportArgumentType]
    return optax.with_extra_args_support(optimizer)


def check_is_own(state: Any, fields: Sequence[str], wrapper: str) -> None:
    """Refuse a state that lacks the wrapper's fields, such as one from a checkpoint of the plain optimizer."""
    if not all(hasattr(state, field) for field in fields):
        raise TypeError(
            f"The update of gg.{wrapper} needs the {wrapper}'s own state, but got a {type(state).__name__}. If that is "
            f"the state of the optimizer inside the {wrapper}, pass {wrapper}ed.init(params)._replace(inner=state), "
            f"where `{wrapper}ed` is what gg.{wrapper} returned. Restore a checkpoint with init(params) as its target."
        )


def check_state(version: Any, supported: int, mask: int = -1) -> None:
    """Refuse a state from a newer release. A traced version can't be read here, so the step's tripwire checks it.

    `mask` picks the bits that hold the version.
    """
    if not is_traced([version]):
        with jax.ensure_compile_time_eval():  # a jitted function may close over its state
            check_version("This state", int(np.max(version & mask)), supported)


def states_of(kind: type[State], tree: Any) -> list[State]:
    """All named tuples of one class in an optimizer's state, at any depth, including those within each other."""
    found = []
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind)):
        if isinstance(node, kind) and isinstance(node, tuple):
            found += [node, *states_of(kind, tuple(node))]
    return found


def is_float(leaf: Any) -> bool:
    """Whether a leaf is real or complex floating-point. Outside `jit`, it may be a Python number."""
    return is_inexact(leaf) or isinstance(leaf, float | complex)


def floats(tree: Any) -> list[jax.Array]:
    return [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree) if is_float(leaf)]


def with_dtype(value: Any, dtype: Any) -> jax.Array:
    """`value` as an array of this dtype. Unlike `astype`, it keeps a weak type if the dtype is already right."""
    value = jnp.asarray(value)
    return value if value.dtype == dtype else value.astype(dtype)


def max_over_shards(x: jax.Array) -> jax.Array:
    """Inside `shard_map` or `pmap`, the largest value on any shard, so that all of them keep the same state."""
    x, axes = jnp.asarray(x), tuple(manual_axes())
    if not axes:
        return x
    # `pmax` raises if `x` varies along only some of the axes that it is given. So pass those along which `x` varies or,
    # if its type names none, all of them.
    varying = tuple(axis for axis in axes if axis in varying_axes(x))
    return lax.pmax(lax.stop_gradient(x).astype(jnp.float32), varying or axes).astype(x.dtype)

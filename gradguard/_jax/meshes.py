"""Meshes, and what the type of an array says about how it is sharded."""

import contextlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend import core

from . import pmap


def current_mesh() -> jax.sharding.Mesh:
    """The mesh that `jax.set_mesh` has set, or an empty one. It can't be asked for under a transformation."""
    if hasattr(jax.sharding, "get_mesh"):
        return jax.sharding.get_mesh()
    # Older JAX tells it only to whoever replaces it.
    empty = jax.sharding.Mesh(np.empty((), object), ())
    replacement: Any = jax.set_mesh(empty)
    with replacement:
        return replacement.prev_mesh if isinstance(replacement.prev_mesh, jax.sharding.Mesh) else empty


def under_mesh(mesh: Any) -> contextlib.AbstractContextManager[Any]:
    """A context to trace under an abstract mesh. It does nothing if the mesh is empty or is the current one."""
    if mesh.empty or mesh == jax.sharding.get_abstract_mesh():
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh)


def manual_axes() -> dict[Any, int]:
    """The mesh axes of the enclosing `shard_map` or `pmap`, with their sizes."""
    mesh = jax.sharding.get_abstract_mesh()
    return dict(pmap.traced_axes()) | {name: mesh.shape[name] for name in mesh.manual_axes}


def shard_map_axes(eqn: core.JaxprEqn) -> tuple[Any, ...]:
    """The mesh axes that a `shard_map` makes manual, in the mesh's order."""
    manual = eqn.params["newly_manual_axes" if "newly_manual_axes" in eqn.params else "manual_axes"]
    return tuple(axis for axis in eqn.params["mesh"].axis_names if axis in manual)


def remaining_axes(mesh: Any) -> set[Any]:
    """The `axis_names` of a `shard_map` that makes all of a mesh manual, though it may be inside another.

    Older JAX forgets the outer one's axes while it lowers the inner one, unless they are named again.
    """
    if jax.__version_info__ < (0, 10, 2):
        return set(mesh.axis_names)
    return set(mesh.axis_names).difference(mesh.manual_axes)


def varying_axes(value: Any) -> frozenset[Any]:
    """The manual mesh axes along which a value's type says that it differs."""
    return varying_axes_of_type(jax.typeof(value))


def varying_axes_of_type(aval: Any) -> frozenset[Any]:
    return frozenset(aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma)


def as_varying(value: Any, axes: tuple[Any, ...]) -> Any:
    """The same value, with a type which says that it differs along some manual mesh axes (`lax.pcast`)."""
    lax: Any = jax.lax
    return lax.pcast(value, axes, to="varying") if hasattr(lax, "pcast") else lax.pvary(value, axes)


def barrier(tree: Any) -> Any:
    """`lax.optimization_barrier`, except that each array keeps its type.

    JAX's own gives all its results the mesh axes that any of its operands varies along.
    """
    leaves, structure = jax.tree.flatten(tree)
    alike: dict[Any, list[int]] = {}
    for i, leaf in enumerate(leaves):
        if jax.typeof(leaf).dtype != jax.dtypes.float0:
            alike.setdefault(_manual_type(jax.typeof(leaf)), []).append(i)
    for group in alike.values():
        for i, passed in zip(group, jax.lax.optimization_barrier([leaves[i] for i in group])):
            leaves[i] = passed
    return structure.unflatten(leaves)


def _manual_type(aval: Any) -> Hashable:
    """All that a type says about the manual mesh axes. Older JAX keeps a part of it in the sharding."""
    if hasattr(aval, "manual_axis_type"):
        return aval.manual_axis_type
    return aval.vma, aval.sharding.spec.unreduced, aval.sharding.spec.reduced


def summed(value: Any) -> Any:
    """An array with its terms added up if it is *unreduced*, and any other value as it is.

    Each device holds one term of an unreduced array, so only linear operations work on it, and `isfinite` doesn't.
    """
    if not isinstance(value, jax.Array) or not isinstance(aval := jax.typeof(value), jax.core.ShapedArray):
        return value
    if axes := _unreduced_manual_axes(aval):
        value = jax.lax.psum(value, tuple(sorted(axes, key=str)))
    if aval.sharding.spec.unreduced or aval.sharding.spec.reduced:
        spec = jax.P(*getattr(aval.sharding.spec, "partitions", aval.sharding.spec))
        value = jax.sharding.reshard(value, jax.NamedSharding(aval.sharding.mesh, spec))
    return value


def is_unreduced(aval: Any) -> bool:
    return bool(aval.sharding.spec.unreduced or _unreduced_manual_axes(aval))


def _unreduced_manual_axes(aval: Any) -> frozenset[Any]:
    if hasattr(aval, "manual_axis_type"):
        return aval.manual_axis_type.unreduced
    return frozenset(aval.sharding.spec.unreduced).intersection(aval.sharding.mesh.manual_axes)

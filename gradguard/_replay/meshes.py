"""A step that ran on a mesh, made fit to be traced and run outside it."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from .._calls.subject import Subject
from .._jax.meshes import under_mesh, varying_axes_of_type
from .._jaxpr.flat import lower
from .._jaxpr.sites import binders
from .unsharded import Unsharded, outer_mesh

FlatFunction = Callable[..., list[jax.Array]]


class Traceable(NamedTuple):
    """A function, with the shapes of its arguments and the mesh to trace it under."""

    fun: FlatFunction
    shapes: list[jax.ShapeDtypeStruct]
    mesh: AbstractMesh | None


def on_automatic_mesh(value: Any) -> Any:
    """The same shards, on a mesh whose axes XLA is free to place. A replay has its explicit shardings taken out."""
    sharding = getattr(value, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, jax.sharding.Mesh):
        return value
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    shards = [shard.data for shard in value.addressable_shards]
    return jax.make_array_from_single_device_arrays(value.shape, NamedSharding(mesh, sharding.spec), shards)


def traceable(fun: FlatFunction, avals: Sequence[jax.core.ShapedArray], mesh: AbstractMesh | None) -> Traceable:
    """How to trace a function that was first traced under `mesh`, with arguments of these types."""
    if mesh is not None and mesh.manual_axes:
        return _over_all_shards(fun, avals, mesh)
    shapes = []
    for aval in avals:
        sharding = None if aval.sharding.mesh.empty else aval.sharding
        shapes.append(jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type))
    return Traceable(fun, shapes, mesh)


class OffTheMesh(NamedTuple):
    """A loss that needs no mesh, and its gradients. To differentiate it, use `with_axis_names(axes, ...)`."""

    subject: Subject
    gradients: list[Any]
    axes: dict[Any, int]


def unsharded(subject: Subject, gradients: Sequence[Any] = ()) -> OffTheMesh:
    """The same loss, as `Unsharded` makes it. Its `gradients` get the shapes of its new leaves."""
    traced, mesh = subject.traced, subject.mesh

    def trace(fun: FlatFunction) -> None:
        fun, shapes, outside = traceable(fun, [var.aval for var in binders(traced.jaxpr)], mesh)
        with contextlib.nullcontext() if outside is None else under_mesh(outside):
            lower(fun, shapes)

    def without_copies(value: Any, own_axes: Sequence[Any]) -> Any:
        value = on_automatic_mesh(value)
        return value[tuple(slice(None) if axis in own_axes else 0 for axis in sizes)] if sizes else value

    sizes = {axis: mesh.shape[axis] for axis in subject.manual_axes} if mesh else {}
    program = Unsharded(traced.jaxpr, subject.wrt, False, sizes, trace)
    gradients = [without_copies(gradient, program.input_axes[i]) for gradient, i in zip(gradients, subject.wrt)]
    new, wrt = program.on(traced.on(list(map(without_copies, traced.values, program.input_axes))))
    subject = dataclasses.replace(subject, traced=new, wrt=wrt, mesh=None, shardings=None)
    return OffTheMesh(subject, gradients, program.axes_in_rules)


def _over_all_shards(fun: FlatFunction, avals: Sequence[jax.core.ShapedArray], mesh: AbstractMesh) -> Traceable:
    """Turn a function from inside a `shard_map` into one of all shards' values.

    Its arguments and results have a leading axis for each mesh axis.
    """
    axes = tuple(mesh.manual_axes)
    outside = outer_mesh(mesh)

    # If the user's `shard_map` tracked which values vary, those that don't must again be typed as replicated.
    varying = [varying_axes_of_type(aval) for aval in avals]
    is_tracked = any(varying)
    in_specs = []
    for own_axes in varying:
        in_specs.append(jax.P(*(axis if axis in own_axes or not is_tracked else None for axis in axes)))

    def on_one_shard(*blocks: jax.Array) -> list[jax.Array]:
        outs = fun(*(block[(0,) * len(axes)] for block in blocks))
        return [jnp.expand_dims(out, range(len(axes))) for out in outs]

    mapped = jax.shard_map(
        on_one_shard,
        mesh=outside,
        in_specs=tuple(in_specs),
        out_specs=jax.P(*axes),
        axis_names=set(axes),
        check_vma=is_tracked,
    )
    sizes = tuple(mesh.shape[axis] for axis in axes)
    return Traceable(mapped, [jax.ShapeDtypeStruct((*sizes, *aval.shape), aval.dtype) for aval in avals], outside)

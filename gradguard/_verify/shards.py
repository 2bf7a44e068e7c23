"""Verifying on a mesh: around a `shard_map`, on explicit axes, or inside a `shard_map` or `pmap`.

The verifier's loops take more or fewer iterations depending on the values. If each shard ran its own, they would call
the function's collectives different numbers of times, and hang. So the inputs are gathered, the function is verified as
it would run on one device, and every device comes to the same verdict.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.core
from jax import lax

from .._calls.call import TracedCall
from .._jax import pmap
from .._jax.arrays import is_tracer, shape_and_dtype
from .._jax.equations import jaxpr_and_consts
from .._jax.meshes import manual_axes, summed, under_mesh
from .._jax.named_axes import free_axis_names
from .._jaxpr.rewrite.one_device import is_sharded_by_hand
from .._replay.unsharded import Axes, Unsharded, outer_mesh, with_axis_names

_Result = TypeVar("_Result")


def without_mesh(
    verify: Callable[[TracedCall, Sequence[int], Sequence[Any]], _Result],
    traced: TracedCall,
    indices: Sequence[int],
    gradients: Sequence[Any] = (),
    forward: bool = False,
) -> tuple[_Result, list[Axes]]:
    """`verify(traced, indices, gradients)`, for the same function on one device.

    Also gives, for each of the `indices`, the mesh axes along which that input has been gathered.
    """
    # A `vmap` whose axis the function names in a collective is treated like an axis of the mesh.
    axes = manual_axes() | {name: lax.axis_size(name) for name in free_axis_names(traced.jaxpr)}
    none_gathered = [()] * len(indices)
    by_hand = is_sharded_by_hand(traced.jaxpr)
    if not axes and not by_hand:
        return verify(traced, indices, gradients), none_gathered
    trace = lambda fun: jax.make_jaxpr(lambda *values: fun(*values))(*traced.values)
    program = Unsharded(traced.jaxpr, indices, forward, axes, trace)
    if not by_hand and program.shards_are_independent:
        return verify(traced, indices, gradients), none_gathered

    def on_one_device(values: list[Any], gradients: list[Any]) -> _Result:
        return with_axis_names(program.axes_in_rules, lambda: verify(*program.on(traced.on(values)), gradients))

    def gathered(values: list[Any], gradients: list[Any]) -> _Result:
        gather = lambda x, axes: _gathered(x, axes, program.is_tracked)
        arguments = list(map(gather, values, program.input_axes)), list(map(gather, gradients, leaf_axes))
        return _without_check_vma(on_one_device, arguments) if program.is_tracked else on_one_device(*arguments)

    leaf_axes = [program.input_axes[i] for i in indices]
    # An eager `shard_map` would compile each of the verifier's operations by itself.
    run: Any = jax.jit(gathered) if axes else gathered
    arguments = jax.tree.map(summed, (traced.values, list(gradients)))
    if (mesh := _explicit_mesh(traced.values)) is not None:
        run = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=jax.NamedSharding(mesh, jax.P()))
    return run(*arguments), leaf_axes


def _explicit_mesh(values: Sequence[Any]) -> Any:
    """The mesh that is set, or else that of one of the arrays, if it has explicit axes."""
    shardings = [jax.typeof(x).sharding if is_tracer(x) else getattr(x, "sharding", None) for x in values]
    meshes = [jax.sharding.get_abstract_mesh(), *(s.mesh for s in shardings if isinstance(s, jax.NamedSharding))]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _gathered(x: Any, axes: Axes, is_tracked: bool) -> Any:
    """The values of all shards, with a leading axis for each of the mesh's `axes`."""
    for axis in reversed(axes):
        x = pmap.all_gather_invariant(x, axis) if is_tracked else lax.all_gather(x, axis)
    return x


def _without_check_vma(fun: Callable[..., _Result], arguments: Any) -> _Result:
    """Call a function inside a `shard_map`, on values that all shards share, as if `check_vma` were off.

    That check rejects the collectives of a `vmap`. Only another `shard_map` can turn it off, and none may be nested
    over the same axes. So the function is traced inside one that stands alone, and just its program is run here.
    """
    mesh, (leaves, tree) = jax.sharding.get_abstract_mesh(), jax.tree.flatten(arguments)
    programs = []

    def trace(*leaves: Any) -> None:
        programs.append(jax.make_jaxpr(lambda *xs: fun(*tree.unflatten(xs)), return_shape=True)(*leaves))

    outside = outer_mesh(mesh)
    specs: dict[str, Any] = {"in_specs": jax.P(), "out_specs": None, "axis_names": set(mesh.manual_axes)}
    shapes = [shape_and_dtype(jax.typeof(leaf)) for leaf in leaves]
    with under_mesh(outside):
        jax.eval_shape(jax.shard_map(trace, mesh=outside, check_vma=False, **specs), *shapes)
    ((closed, result),) = programs
    jaxpr, consts = jaxpr_and_consts(closed)
    return jax.tree.structure(result).unflatten(jax.core.eval_jaxpr(jaxpr, consts, *leaves))


def this_shards_part(x: jax.Array, axes: Axes, rank: int) -> jax.Array:
    """Undo the gathering along `axes` in a Jacobian, whose last axes are those of an input that had this `rank`."""
    first = x.ndim - rank - len(axes)
    for axis in axes:
        x = lax.dynamic_index_in_dim(x, lax.axis_index(axis), first, keepdims=False)
    return x

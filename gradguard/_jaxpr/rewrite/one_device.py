"""Running a sharded program on one device.

Shardings are dropped, and each `shard_map` or `pmap` becomes a `vmap` with the same axis names. Most collectives then
work as they are. Those that `vmap` can't do are written out here.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from ..._jax.equations import bind
from ..._jax.meshes import shard_map_axes
from ..._jax.pmap import PRIMITIVE
from ..interpreter import Choose, Interpreter, Rule
from ..sites import Site, all_sites, binders, bodies

SHARD_SCOPE = "gradguard_shard:"
COLLECTIVES = frozenset(
    """all_gather all_gather_invariant all_to_all axis_index pmax pmin ppermute psum psum_invariant pvary
    reduce_scatter""".split()
)
EXCHANGES = COLLECTIVES - {"axis_index", "pvary"}  # those that move numbers between shards
_PLACEMENT = frozenset({"device_put", "mesh_cast", "pvary", "reshard", "sharding_constraint"})
_MAPS = ("shard_map", PRIMITIVE)
_SHARDING_PARAMS = ("sharding", "out_sharding")


def _over_shards(fun: Callable[..., Any], axes: Sequence[Any]) -> Callable[..., Any]:
    """Run a per-shard function on arrays with one leading axis for each mesh axis. Collectives work as on a mesh."""
    for axis in reversed(axes):
        fun = jax.named_scope(f"{SHARD_SCOPE}{axis}")(jax.vmap(fun, axis_name=axis))
    return fun


def _groups(spec: Any, rank: int) -> list[tuple[Any, ...]]:
    """The mesh axes that each dimension of an array is split over, from its `PartitionSpec`."""
    entries = [*spec, *[None] * (rank - len(spec))]
    return [() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in entries]


def split(x: Any, spec: Any, sizes: Mapping[Any, int]) -> Any:
    """An array as its shards, with a leading axis for each of the mesh axes in `sizes`."""
    # Each dimension is reshaped into its mesh axes and what is left of it. Then the mesh axes move to the front.
    shape, labels = [], []
    for dimension, (length, group) in enumerate(zip(jnp.shape(x), _groups(spec, jnp.ndim(x)))):
        shape += [*(sizes[axis] for axis in group), length // math.prod(sizes[axis] for axis in group)]
        labels += [*(("mesh", axis) for axis in group), dimension]
    missing: list[Any] = [("mesh", axis) for axis in sizes if ("mesh", axis) not in labels]
    labels = missing + labels
    order = [labels.index(("mesh", axis)) for axis in sizes] + [labels.index(d) for d in range(jnp.ndim(x))]
    x = jnp.reshape(x, [1] * len(missing) + shape).transpose(order)
    return jnp.broadcast_to(x, (*sizes.values(), *x.shape[len(sizes) :]))


def join(x: Any, spec: Any, sizes: Mapping[Any, int]) -> Any:
    """The reverse of `split`. Along a mesh axis that `spec` leaves out, the first shard stands for all."""
    groups = _groups(spec, x.ndim - len(sizes))
    kept = [axis for axis in sizes if any(axis in group for group in groups)]
    x = x[tuple(slice(None) if axis in kept else 0 for axis in sizes)]
    order = [[*map(kept.index, group), len(kept) + d] for d, group in enumerate(groups)]
    shape = [math.prod(x.shape[i] for i in part) for part in order]
    return x.transpose([i for part in order for i in part]).reshape(shape)


def _shard_map(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    params = site.eqn.params
    sizes = {axis: params["mesh"].shape[axis] for axis in shard_map_axes(site.eqn)}
    blocks = [split(x, spec, sizes) for x, spec in zip(args, params["in_specs"])]
    shard = _over_shards(lambda _, *xs: interpreter.body(site, 0, xs), list(sizes))
    # The zeros give the vmaps their sizes, even if the body has no operand.
    outs = jax.jit(shard)(jnp.zeros(tuple(sizes.values())), *blocks)
    return [join(x, spec, sizes) for x, spec in zip(outs, params["out_specs"])]


def classic_pmap(site: Site, args: list[Any], body: Interpreter) -> list[Any]:
    """A classic `pmap` as a `vmap`. `bodies` doesn't enter this primitive, so its body has its own interpreter."""
    params = site.eqn.params
    axis = params["axis_name"]
    options = {"axis_name": axis, "axis_size": params["axis_size"]}
    mapped = jax.vmap(lambda *xs: body(*xs), tuple(params["in_axes"]), list(params["out_axes"]), **options)
    return jax.jit(jax.named_scope(f"{SHARD_SCOPE}{axis}")(mapped))(*args)


def _off_the_mesh(value: Any) -> Any:
    """A literal without the mesh that it was traced under, which its type can carry."""
    if isinstance(value, np.ndarray) and not (aval := jax.typeof(value)).sharding.mesh.empty:
        return np.array(value, aval.dtype)
    return value


def _from_all_shards(x: Any, axes: Any) -> Any:
    """`x` from every shard, along a new leading axis. Under `vmap`, `lax.all_gather` takes only one name at a time."""
    x = x[None]
    for axis in reversed(jax.tree.leaves(axes)):
        x = lax.all_gather(x, axis, tiled=True)
    return x


def _exchanged(site: Site, x: Any) -> Any:
    """A `reduce_scatter`, `all_to_all` or `all_gather` over several mesh axes at once, which `vmap` can't do."""
    params = site.eqn.params
    every, own = _from_all_shards(x, params["axis_name"]), lax.axis_index(params["axis_name"])

    def own_block(x: Any, dimension: int) -> Any:
        length = x.shape[dimension] // len(every)
        return lax.dynamic_slice_in_dim(x, own * length, length, dimension)

    if site.name == "reduce_scatter":
        block = own_block(every.sum(axis=0, dtype=x.dtype), params["scatter_dimension"])
        return block if params["tiled"] else block.squeeze(params["scatter_dimension"])
    if site.name == "all_to_all":
        return jnp.concatenate(list(own_block(every, params["split_axis"] + 1)), params["concat_axis"])
    return (jnp.concatenate if params["tiled"] else jnp.stack)(list(every), params["all_gather_dimension"])


def _permuted(x: Any, axis: Any, pairs: Sequence[tuple[int, int]]) -> Any:
    """`lax.ppermute`. Under `vmap`, that refuses to leave a shard out, as a pipeline or a halo exchange does."""
    size = lax.axis_size(axis)
    sources = np.full(size, size, np.int32)  # a shard that nothing is sent to gets the zeros after the last
    for source, target in pairs:
        sources[target] = source
    every = jnp.concatenate([_from_all_shards(x, axis), jnp.zeros_like(x)[None]])
    return every[jnp.asarray(sources)[lax.axis_index(axis)]]


def unplaced(interpreter: Interpreter, site: Site, args: list[Any]) -> Sequence[Any]:
    """The rule for an equation that is to run with no mesh. The mesh's axes are those of `vmap`s by then."""
    params, args = site.eqn.params, list(map(_off_the_mesh, args))
    if bodies(site.eqn):
        return interpreter.enter(site, args)
    if site.name in _PLACEMENT:
        return args
    if site.name == "psum_invariant":
        return lax.psum(args, params["axes"])
    spans_axes = site.name in EXCHANGES and len(jax.tree.leaves(params.get("axis_name"))) > 1
    if site.name == "ppermute" and (spans_axes or len(params["perm"]) < lax.axis_size(params["axis_name"])):
        return [_permuted(x, params["axis_name"], params["perm"]) for x in args]
    if spans_axes and not params.get("axis_index_groups"):
        return [_exchanged(site, x) for x in args]
    if site.name == "all_gather_invariant":
        return lax.all_gather(args, params["axis_name"], axis=params["all_gather_dimension"], tiled=params["tiled"])
    return bind(site.eqn, args, **{name: None for name in _SHARDING_PARAMS if name in params})


def _is_placed_jit(site: Site) -> bool:
    shardings = [*site.eqn.params["in_shardings"], *site.eqn.params["out_shardings"]] if site.name == "jit" else []
    return any(hasattr(sharding, "mesh") for sharding in shardings)


def uses_mesh(jaxpr: core.Jaxpr) -> bool:
    """Whether anything in a program refers to a mesh or places an array, so that it needs `on_one_device`."""

    def placed(site: Site) -> bool:
        shardings = (getattr(var.aval, "sharding", None) for var in site.eqn.outvars)
        if _is_placed_jit(site) or site.name in _MAPS:
            return True
        is_plain_copy = site.name == "device_put" and all(target is None for target in site.eqn.params["devices"])
        return (site.name in _PLACEMENT and not is_plain_copy) or any(s and not s.mesh.empty for s in shardings)

    return any(map(placed, all_sites(jaxpr)))


def is_sharded_by_hand(jaxpr: core.Jaxpr) -> bool:
    """Whether a program holds a `shard_map` or a `pmap`, or has arrays on explicit mesh axes."""
    sites = list(all_sites(jaxpr))
    variables = [*binders(jaxpr), *(var for site in sites for var in site.eqn.outvars)]
    shardings = (getattr(var.aval, "sharding", None) for var in variables)
    return any(site.name in _MAPS for site in sites) or any(s and s.mesh.explicit_axes for s in shardings)


def on_one_device(jaxpr: core.Jaxpr, quiet: Choose) -> Interpreter:
    """A differentiated program with its shardings taken out, and each `shard_map` turned into a `vmap`."""

    def pmap(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        return classic_pmap(site, args, on_one_device(site.eqn.params["call_jaxpr"], quiet))

    maps: dict[str, Rule] = {"shard_map": _shard_map, PRIMITIVE: pmap}
    return Interpreter(jaxpr, lambda site: quiet(site) or maps.get(site.name, unplaced))

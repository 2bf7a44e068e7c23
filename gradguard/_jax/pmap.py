"""Reading `pmap` in its classic form, which is the default before jax 0.8.

Since then a `pmap` is a `shard_map`, and its axis is a manual axis of the current mesh. The classic one has no mesh. It
is a primitive of its own, and XLA runs one *replica* of its body on each device. Its axis is treated as a manual one
all the same, so that the replicas agree on a fault and on a skipped step.
"""

import math
import sys
from collections.abc import Hashable, Iterable
from traceback import walk_stack
from typing import Any

import jax
import jax.core
from jax.sharding import AbstractMesh, AxisType

from .source_files import private_path

Axes = tuple[tuple[Hashable, int], ...]  # names and sizes, outermost first

PRIMITIVE = "xla_pmap"
# With several processes, a newer `pmap` passes its arguments and results through these.
BETWEEN_PROCESSES = frozenset({"host_local_array_to_global_array", "global_array_to_host_local_array"})
_EXISTS = "jax_pmap_shmap_merge" in jax.config.values  # the flag that chooses between the two forms
_INTERPRETERS = private_path("interpreters")


def traced_axes() -> Axes:
    """The axes of the classic `pmap`s whose bodies are being traced.

    JAX lists them together with the named axes of `vmap`s. To tell the two apart, this looks on Python's stack for
    JAX's functions that trace a `pmap`.
    """
    core: Any = jax.core
    if not _EXISTS or not (names := core.unsafe_get_axis_names_DO_NOT_USE()):
        return ()
    mapped = set()
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code.co_filename.startswith(_INTERPRETERS):
            if frame.f_code.co_name == "stage_parallel_callable":  # one that is about to be compiled
                mapped.add(frame.f_locals["pci"].axis_name)
            elif frame.f_code.co_name == "process_map":  # one under another transformation
                mapped.add(frame.f_locals["params"]["axis_name"])
    return tuple((name, jax.lax.axis_size(name)) for name in names if name in mapped)


def lowered_axes(ctx: Any) -> Axes:
    """The axes of the classic `pmap`s around an equation that is being lowered."""
    context = ctx.module_context.axis_context
    return tuple(zip(context.axis_env.names, context.axis_env.sizes)) if _has_replicas(context) else ()


def is_repeated(ctx: Any) -> bool:
    """Whether several replicas run an equation with no axis to tell them apart, as in a `jit` around a `pmap`."""
    context = ctx.module_context.axis_context
    return _has_replicas(context) and context.axis_env.nreps > math.prod(context.axis_env.sizes)


def _has_replicas(context: Any) -> bool:
    return type(context).__name__ == "ReplicaAxisContext"


def refuse(feature: str, primitives: Iterable[str]) -> None:
    """Raise if a program has a classic `pmap` among its primitives, for a feature that must change its body."""
    if _EXISTS and PRIMITIVE in primitives:
        raise NotImplementedError(
            f"{feature} needs the pmap of jax 0.8 or later to take a function that calls pmap, and this is the classic "
            f"one of jax {jax.__version__}. Apply it inside the pmap, or use jax.shard_map."
        )


def as_mesh(axes: Axes) -> AbstractMesh:
    """The mesh that a `shard_map` over the same axes would have."""
    names, sizes = zip(*axes)
    return AbstractMesh(sizes, names, axis_types=(AxisType.Manual,) * len(axes))


def all_gather_invariant(x: Any, axis: Hashable) -> Any:
    """`lax.all_gather`, with a type which says that all shards get the same. Older JAX has a function for it."""
    lax: Any = jax.lax
    if hasattr(lax, "all_gather_invariant"):
        return lax.all_gather_invariant(x, axis)
    return lax.all_gather(x, axis, to="invarying")

"""Reading the private parameters of a `pallas_call`, and running one again with a number in its unset memory.

Pallas leaves unset its outputs, its scratch buffers, and the part of a block that lies past the end of an input. On a
device they hold whatever was there before, and with `interpret=True` they hold NaN. Pallas has no option to fill them,
so the equation's parameters are changed.
"""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax.extend import core

from .._report.evidence.nonfinite import KernelMemory
from .arrays import is_inexact
from .equations import jaxpr_and_consts, literal_value

PALLAS_CALL = "pallas_call"


def grid_of(eqn: core.JaxprEqn) -> tuple[int, ...] | None:
    """The grid's size along each axis, or None if one is known only at run time."""
    mapping = eqn.params["grid_mapping"]
    return None if mapping.num_dynamic_grid_bounds else tuple(mapping.grid)


def output_block(eqn: core.JaxprEqn, result: int) -> tuple[int, ...]:
    return _block_shape(list(eqn.params["grid_mapping"].block_mappings_output)[result])


def _block_shape(block_mapping: Any) -> tuple[int, ...]:
    return tuple(getattr(axis, "block_size", 1) for axis in block_mapping.block_shape)  # a squeezed axis has no size


class BlockAxis(NamedTuple):
    """One axis of a `BlockSpec`.

    Attributes:
        size: The block's length, which is 1 if the axis is squeezed.
        stride: What the index map's result is multiplied by to give the block's start.
        padding: The entries that `pl.Element` adds before and after the array.
    """

    size: int
    stride: int
    padding: tuple[int, int]


class BlockWindow(NamedTuple):
    """A `BlockSpec`. Its index map is a closed jaxpr of the position in the grid and the prefetched scalars' refs."""

    axes: list[BlockAxis]
    index_map: Any


class KernelCall(NamedTuple):
    """What a `pallas_call` does. The kernel's refs are the prefetched scalars, inputs, outputs and scratch buffers.

    Attributes:
        kernel: A closed jaxpr, which takes the refs.
        grid: The size of each axis, with those that `vmap` has added.
        own_axes: The axes of `grid` that the user wrote, and that `program_id` counts.
        named_axes: The axis of `grid` for each name that `lax.axis_index` can ask for.
        scalars: How many refs are prefetched scalars.
        windows: By the number of its ref, the `BlockSpec` of each input and output.
        aliases: By the number of an output's ref, that of the input whose memory it uses.
        written: The numbers of the refs that the kernel may write to.
    """

    kernel: Any
    grid: tuple[int, ...]
    own_axes: list[int]
    named_axes: dict[Any, int]
    scalars: int
    windows: dict[int, BlockWindow]
    aliases: dict[int, int]
    written: set[int]


def kernel_call(eqn: core.JaxprEqn) -> KernelCall | None:
    """The parameters of a `pallas_call`. None unless it takes blocks of fixed sizes, in order, over a fixed grid."""
    mapping, grid = eqn.params["grid_mapping"], grid_of(eqn)
    if grid is None or eqn.params.get("mesh") is not None or mapping.get_grid_indices or mapping.local_grid_env:
        return None
    windows = {}
    for i, block_mapping in enumerate(mapping.block_mappings, start=mapping.num_index_operands):
        axes = [_block_axis(axis) for axis in block_mapping.block_shape]
        if None in axes or getattr(block_mapping, "transforms", ()):  # Mosaic GPU can tile or transpose a block
            return None
        windows[i] = BlockWindow([axis for axis in axes if axis], block_mapping.index_map_jaxpr)
    return KernelCall(
        kernel=eqn.params["jaxpr"],
        grid=grid,
        own_axes=[axis for axis in range(len(grid)) if axis not in mapping.vmapped_dims],
        named_axes={name: axis for axis, name in enumerate(mapping.grid_names or ())},
        scalars=mapping.num_index_operands,
        windows=windows,
        aliases={len(eqn.invars) + output: operand for operand, output in eqn.params["input_output_aliases"]},
        written=_written_refs(jaxpr_and_consts(eqn.params["jaxpr"])[0]),
    )


def _block_axis(axis: Any) -> BlockAxis | None:
    match type(axis).__name__:
        case "Squeezed":
            return BlockAxis(1, 1, (0, 0))
        case "Blocked":
            return BlockAxis(axis.block_size, axis.block_size, (0, 0))
        case "Element":
            return BlockAxis(axis.block_size, 1, axis.padding)
    return None


def _written_refs(kernel: core.Jaxpr) -> set[int]:
    """JAX doesn't export the classes of these effects. Newer versions name the ref by its variable, older by number."""
    writes: list[Any] = [effect for effect in kernel.effects if type(effect).__name__ in ("WriteEffect", "AccumEffect")]
    refs = [effect.input if hasattr(effect, "input") else effect.input_index for effect in writes]
    return {ref if isinstance(ref, int) else kernel.invars.index(ref) for ref in refs}


def is_ref(aval: Any) -> bool:
    return hasattr(aval, "inner_aval")


def after_writes(fun: Callable[[list[Any]], Any], arrays: Sequence[Any]) -> list[Any]:
    """What `arrays` hold after `fun` has run on refs to them. It is traced to operations on arrays, with no refs.

    JAX calls this discharging the state, and doesn't export it. But it is how the primitive of `pl.run_state` is
    evaluated, and that evaluation can be traced.
    """
    from jax.experimental import pallas as pl

    def without_results(refs: list[Any]) -> None:
        fun(refs)

    jaxpr, consts = jaxpr_and_consts(jax.make_jaxpr(pl.run_state(without_results))(list(arrays)))
    (eqn,) = jaxpr.eqns
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arrays], strict=True))
    operands = [literal_value(atom) if isinstance(atom, core.Literal) else values[atom] for atom in eqn.invars]
    results = eqn.primitive.impl(*operands, **eqn.params)
    return list(results[len(results) - len(arrays) :])  # what `fun` has closed over comes first


def run_with_memory_set(
    eqn: core.JaxprEqn, operands: Sequence[Any], memory: Collection[KernelMemory], fill: float
) -> list[jax.Array]:
    """The results of a `pallas_call` in which the floats of some kinds of `memory` start as `fill`."""
    from jax.experimental import pallas as pl  # slow to import, and the user's program has done so by now

    mapping, aliases = eqn.params["grid_mapping"], dict(eqn.params["input_output_aliases"])
    sizes, operands = operands[: mapping.num_dynamic_grid_bounds], list(operands[mapping.num_dynamic_grid_bounds :])
    inputs, outputs = mapping.block_mappings[: mapping.num_inputs], mapping.block_mappings[mapping.num_inputs :]

    if KernelMemory.PADDING in memory:
        for i, block_mapping in enumerate(inputs, start=mapping.num_index_operands):
            widths = [(0, -size % block) for size, block in zip(operands[i].shape, _block_shape(block_mapping))]
            if is_inexact(operands[i]) and widths and i not in aliases:
                operands[i] = jnp.pad(operands[i], widths, constant_values=fill)

    # An output starts as the input that is aliased to it. So each gets a further input, which the kernel ignores.
    count, avals = len(operands), [var.aval for var in eqn.outvars]
    added = [i for i, aval in enumerate(avals) if is_inexact(aval) and i not in aliases.values()]
    if KernelMemory.OUTPUT not in memory:
        added = []
    for i in added:
        aliases[len(operands)] = i
        operands.append(jnp.full_like(avals[i], fill))  # pyright: ignore[reportArgumentType]

    def kernel(*refs: Any) -> list[Any]:
        refs = refs[:count] + refs[len(operands) :]
        if KernelMemory.SCRATCH in memory:
            axes = range(len(mapping.grid) - len(mapping.vmapped_dims))
            is_first_step = sum(pl.program_id(axis) for axis in axes) == 0
            for ref in filter(is_inexact, refs[count + len(outputs) :]):
                ref[...] = jnp.where(is_first_step, fill, ref[...])
        return jax.core.eval_jaxpr(eqn.params["jaxpr"], [], *refs)

    refs = [var.aval for var in eqn.params["jaxpr"].invars]
    refs[count:count] = [refs[count + i] for i in added]
    with mapping.trace_env():
        traced = jax.make_jaxpr(kernel)(*map(copy.copy, refs))  # JAX refuses to get one object twice
    block_mappings = (*inputs, *(outputs[i] for i in added), *outputs)
    changes = {
        "jaxpr": jaxpr_and_consts(traced)[0],
        "grid_mapping": mapping.replace(block_mappings=block_mappings, num_inputs=len(inputs) + len(added)),
        "input_output_aliases": tuple(aliases.items()),
    }
    return eqn.primitive.bind(*sizes, *operands, **eqn.params | changes)

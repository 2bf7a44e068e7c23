"""Running a `pallas_call` again, with a number in the memory that Pallas leaves unset.

That is its outputs, its scratch buffers, and the part of a block that lies past the end of an input. On a device they
hold whatever was there before, and with `interpret=True` they hold NaN. Pallas has no option to fill them, so the
equation's private parameters are changed.
"""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.extend import core

from .._report.evidence.nonfinite import KernelMemory
from .arrays import is_inexact
from .equations import jaxpr_and_consts

PALLAS_CALL = "pallas_call"


def grid_of(eqn: core.JaxprEqn) -> tuple[int, ...] | None:
    """The grid's size along each axis, or None if one is known only at run time."""
    mapping = eqn.params["grid_mapping"]
    return None if mapping.num_dynamic_grid_bounds else tuple(mapping.grid)


def output_block(eqn: core.JaxprEqn, result: int) -> tuple[int, ...]:
    return _block_shape(list(eqn.params["grid_mapping"].block_mappings_output)[result])


def _block_shape(block_mapping: Any) -> tuple[int, ...]:
    return tuple(getattr(axis, "block_size", 1) for axis in block_mapping.block_shape)  # a squeezed axis has no size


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

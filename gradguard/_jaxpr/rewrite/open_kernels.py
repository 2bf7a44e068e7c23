"""Writing out each `pallas_call` as plain JAX operations, so that a kernel can be widened and its lines blamed.

A call becomes a `scan` with one iteration for each point of the grid, the last axis changing fastest. An iteration
slices the blocks out of the arrays, runs the kernel on them, and writes back those that the kernel may have changed.
The results are those of `interpret=True`, also in that memory which is never set holds NaN.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from ..._jax.arrays import shape_and_dtype
from ..._jax.equations import jaxpr_and_consts
from ..._jax.pallas import PALLAS_CALL, BlockWindow, KernelCall, after_writes, is_ref, kernel_call
from ..flat import lower
from ..identify.kernels import lowers_to_plain_operations, try_tracing
from ..interpreter import Interpreter, Rule
from ..sites import Site, all_sites, bodies
from .side_effects import quiet_rule

_HINTS = frozenset({"max_contiguous", "multiple_of"})  # promises to the compiler, which return their operand


def has_kernels(jaxpr: core.Jaxpr) -> bool:
    """Whether a program holds a `pallas_call`, at any depth."""
    return any(site.name == PALLAS_CALL for site in all_sites(jaxpr))


def with_kernels_opened(jaxpr: core.Jaxpr) -> Callable[..., list[Any]]:
    """A differentiated program as a flat function, with plain operations in place of each `pallas_call`.

    The operations of a kernel and of an index map keep their lines. Those that move blocks get the line of the call.
    A kernel's prints are left out. A kernel stays as it is if it needs its device, as one with DMAs or semaphores does,
    or if the size of its grid or of a block is known only at run time.
    """
    return Interpreter(jaxpr, lambda site: _open_if_possible if site.name == PALLAS_CALL else None)


def _open_if_possible(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    opened = _opened(site)
    if opened is None:
        return interpreter.default(site, args)
    jaxpr, consts = opened
    return Interpreter(jaxpr)(*consts, *args)


def _opened(site: Site) -> tuple[core.Jaxpr, list[Any]] | None:
    """A `pallas_call` as a jaxpr of plain operations with its constants, or None if it can't be one."""
    call = kernel_call(site.eqn)
    # A `shard_map` may check which values vary between shards, and the jaxpr is traced without that knowledge.
    # A replay has no `shard_map` left.
    if call is None or any(outer.name == "shard_map" and outer.eqn.params["check_vma"] for outer in site.lineage):
        return None
    try:
        shapes = [shape_and_dtype(var.aval) for var in site.eqn.invars]
        jaxpr, consts = lower(partial(_run_grid, call, [var.aval for var in site.eqn.outvars]), shapes)
    except Exception:  # outside a kernel, a device's own primitives and types fail with all kinds of exceptions
        return None
    # Others can be traced anywhere, but only a kernel's compiler knows them.
    traced = try_tracing(partial(Interpreter(jaxpr), *consts), shapes)
    return None if traced is None or lowers_to_plain_operations(traced) is None else (jaxpr, consts)


def _run_grid(call: KernelCall, results: Sequence[Any], *operands: Any) -> list[Any]:
    """The outputs of a `pallas_call`, whose types are `results`."""
    refs: list[Any] = [var.aval for var in jaxpr_and_consts(call.kernel)[0].invars]
    outputs = range(len(operands), len(operands) + len(results))
    # Each ref is a view of one buffer, which has the ref's number. An aliased output shares its input's.
    buffer_of = [call.aliases.get(i, i) for i in range(len(refs))]
    buffers = dict(enumerate(operands))
    for i, aval in enumerate([*results, *refs[outputs.stop :]], start=outputs.start):
        if i not in call.aliases:
            buffers[i] = _unset(aval.shape, aval.dtype)
    for i, window in call.windows.items():
        if buffer_of[i] != i and any(any(axis.padding) for axis in window.axes + call.windows[buffer_of[i]].axes):
            raise NotImplementedError("Pallas doesn't define what `pl.Element`'s padding does to an aliased array.")
        buffers[buffer_of[i]] = _padded(buffers[buffer_of[i]], window)

    def step(changing: dict[int, Any], count: Any) -> tuple[dict[int, Any], None]:
        position, memory = _position(count, call.grid), buffers | changing
        scalars = [memory[i] for i in range(call.scalars)]
        starts = {i: _block_start(call, window, position, scalars) for i, window in call.windows.items()}
        blocks = [memory[i] for i in buffer_of]
        for i, window in call.windows.items():
            blocks[i] = lax.reshape(_read_block(blocks[i], window, starts[i]), refs[i].shape)

        blocks = after_writes(partial(_evaluate, call, position, call.kernel), blocks)

        for i in sorted(call.written):
            if i in call.windows:
                blocks[i] = _write_block(memory[buffer_of[i]], blocks[i], call.windows[i], starts[i])
            memory[buffer_of[i]] = blocks[i]
        return {i: memory[i] for i in changing}, None

    # Only what the kernel writes is carried. The inputs are then constants of the loop, as in a user's own `scan`.
    written = {buffer_of[i]: buffers[buffer_of[i]] for i in call.written}
    final = buffers | lax.scan(step, written, lax.iota(np.int32, math.prod(call.grid)))[0]
    return [_unpadded(final[buffer_of[i]], call.windows[i], aval.shape) for i, aval in zip(outputs, results)]


def _position(count: Any, grid: Sequence[int]) -> list[Any]:
    """The index along each axis of the grid, after `count` steps."""
    position = []
    for size in reversed(grid[1:]):
        position.insert(0, lax.rem(count, np.int32(size)))
        count = lax.div(count, np.int32(size))
    return [count, *position] if grid else []


def _unset(shape: Sequence[int], dtype: Any) -> Any:
    """Memory that nothing has written to, as `interpret=True` fills it."""
    if jnp.issubdtype(dtype, jax.dtypes.extended):
        raise NotImplementedError("A semaphore or a barrier has no value outside a kernel.")
    if jnp.issubdtype(dtype, jnp.integer):
        return lax.full(shape, jnp.iinfo(dtype).min, dtype)
    return lax.full(shape, np.nan if jnp.issubdtype(dtype, jnp.inexact) else False, dtype)


def _padded(array: Any, window: BlockWindow) -> Any:
    """An array with `pl.Element`'s padding, and then with as much more as makes it a whole number of blocks."""
    widths = []
    for length, axis in zip(array.shape, window.axes):
        before, after = axis.padding
        widths.append((before, after + -(before + length + after) % axis.size, 0))
    return lax.pad(array, _unset((), array.dtype), widths) if any(map(any, widths)) else array


def _unpadded(array: Any, window: BlockWindow, shape: Sequence[int]) -> Any:
    start = [axis.padding[0] for axis in window.axes]
    return array if array.shape == shape else lax.slice(array, start, [i + n for i, n in zip(start, shape)])


def _block_start(call: KernelCall, window: BlockWindow, position: list[Any], scalars: list[Any]) -> list[Any]:
    """The index of a block's first entry in its padded array."""
    if not scalars:
        indices = _evaluate(call, position, window.index_map, position)
    else:
        # The index map reads the scalars through refs, and so its results have to leave through refs as well.
        def index_map(refs: list[Any]) -> None:
            results = _evaluate(call, position, window.index_map, [*position, *refs[: len(scalars)]])
            for ref, index in zip(refs[len(scalars) :], results, strict=True):
                ref[...] = lax.convert_element_type(index, np.int32)

        indices = after_writes(index_map, [*scalars, *(np.int32(0) for _ in window.axes)])[len(scalars) :]
    pairs = zip(indices, window.axes, strict=True)
    return [lax.mul(lax.convert_element_type(index, np.int32), np.int32(axis.stride)) for index, axis in pairs]


def _read_block(array: Any, window: BlockWindow, start: list[Any]) -> Any:
    shape = tuple(axis.size for axis in window.axes)
    return array if array.shape == shape else lax.dynamic_slice(array, start, shape)


def _write_block(array: Any, block: Any, window: BlockWindow, start: list[Any]) -> Any:
    block = lax.reshape(block, tuple(axis.size for axis in window.axes))  # puts the squeezed axes back
    return block if array.shape == block.shape else lax.dynamic_update_slice(array, block, start)


def _evaluate(call: KernelCall, position: list[Any], closed: Any, args: Sequence[Any]) -> list[Any]:
    """Run a kernel or an index map at one position in the grid, on ordinary refs."""

    def grid_index(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        params = site.eqn.params
        axis = call.own_axes[params["axis"]] if site.name == "program_id" else call.named_axes[params["axis_name"]]
        return [position[axis]]

    def run_scoped(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        body = site.eqn.params["jaxpr"]
        temporary: list[Any] = [var.aval for var in body.invars]
        return Interpreter(body, choose)(*args, *(jax.new_ref(_unset(ref.shape, ref.dtype)) for ref in temporary))

    # `num_programs` needs no rule: over a fixed grid it is a Python number by the time the kernel is traced.
    def choose(site: Site) -> Rule | None:
        if site.name in ("program_id", "axis_index"):
            return grid_index
        if site.name == "run_scoped":
            return run_scoped
        if site.name in _HINTS:
            return lambda interpreter, site, args: args
        if bodies(site.eqn) and any(is_ref(var.aval) for var in site.eqn.invars):
            # The types in its body name the device's memory spaces, so it is traced again with the ordinary refs.
            return Interpreter.enter
        return quiet_rule(site)

    jaxpr, consts = jaxpr_and_consts(closed)
    return Interpreter(jaxpr, choose)(*consts, *args)

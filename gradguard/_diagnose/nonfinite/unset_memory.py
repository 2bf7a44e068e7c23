"""A NaN that a Pallas kernel didn't compute, but found in memory that nothing had set.

    pl.pallas_call(kernel, like, grid=(20 // 8,), out_specs=pl.BlockSpec((8,), lambda i: i))    # skips the last 4

The kernel is run again with a number in that memory. If the NaN is then gone, that is where it came from.
"""

import logging
from collections.abc import Collection

import numpy as np

from ..._jax.pallas import PALLAS_CALL, grid_of, output_block, run_with_memory_set
from ..._jaxpr.finiteness import to_host
from ..._ops import Cause
from ..._report.evidence.nonfinite import KernelMemory, UnsetMemory
from .walk import ScopedHop

log = logging.getLogger("gradguard")

_FILL = 0.8125  # exact in every dtype, inside most domains, and not likely to be a result

_SKIPPED = "No step of the grid writes these entries, so they keep what the memory held"
_ROUND_UP = "The last block is partial, so round the grid's size up, with pl.cdiv."
_COVER = "Make the grid and the output's index_map reach every block, and check any pl.when or mask on the store."
_READS = {
    KernelMemory.OUTPUT: Cause(
        "The kernel reads its output before it has written it, and Pallas doesn't initialise an output",
        "Set the block to zeros at the first step that visits it, under pl.when.",
    ),
    KernelMemory.SCRATCH: Cause(
        "The kernel reads a scratch buffer before it has written it, and Pallas doesn't initialise those",
        "Set the buffer to its starting value at the first step of each reduction, under pl.when.",
    ),
    KernelMemory.PADDING: Cause(
        "A block reaches past the end of an input, and the kernel uses that padding, which is not initialised",
        "Replace the padding with jnp.where as it is loaded, or pad the input to a whole number of blocks. "
        "Multiplying by a mask leaves a NaN in place.",
    ),
}


def unset_memory(failing: ScopedHop) -> tuple[UnsetMemory, Cause] | None:
    """The memory from which a kernel got its NaN, with the cause. None if setting it all doesn't help."""
    node, scope, element = failing.node, failing.scope, failing.hop.element
    if node.name != PALLAS_CALL:
        return None
    eqn, which = node.site.eqn, node.outs.index(failing.slot)
    operands = [scope.tape.value(slot) for slot in node.ins]

    def result_with(memory: Collection[KernelMemory]) -> np.ndarray:
        return to_host(run_with_memory_set(eqn, operands, memory, _FILL)[which])

    try:
        filled = result_with(KernelMemory)
        if not np.isfinite(filled[element]):
            return None
        cured = np.isfinite(filled) & ~np.isfinite(scope.array(failing.slot))
        if not (filled[cured] == _FILL).all() or result_with([KernelMemory.OUTPUT])[element] != _FILL:
            needed = (one for one in KernelMemory if not np.isfinite(result_with({*KernelMemory} - {one})[element]))
            memory = next(needed, None)
            return (UnsetMemory(memory), _READS[memory]) if memory else None
    except Exception as error:  # a backend may refuse the changed kernel, and that must not cost the user their line
        log.debug("The kernel could not be run with its memory set", exc_info=error)
        return None

    ranges = [(int(indices.min()), int(indices.max()) + 1) for indices in np.nonzero(np.atleast_1d(cured))]
    block = output_block(eqn, which)
    is_tail = any(0 < size % step == size - start for (start, _), size, step in zip(ranges, cured.shape, block))
    found = UnsetMemory(KernelMemory.OUTPUT, int(cured.sum()), ranges, cured.shape, grid_of(eqn), block)
    return found, Cause(_SKIPPED, _ROUND_UP if is_tail else _COVER)

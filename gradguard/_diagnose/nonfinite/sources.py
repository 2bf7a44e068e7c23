"""One step back: which non-finite entries of an operation's operands reach given entries of its result.

    x = [[1, nan], [inf, 1]]
    y = x.sum(axis=1)              # [nan, inf]

If only `y[1]` goes on to the loss, its source is `x[1, 0]`, and the NaN is harmless.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..._jax.arrays import is_inexact
from ..._jax.equations import bind
from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.finiteness import FINITE, to_host
from ..._jaxpr.flat import lower
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import ELEMENTWISE
from ..._ops import Trait, has_trait
from ..._replay import host
from ..._replay.runner import Runner
from ..._replay.tape import Tape, run_node
from .masks import Mask, fewest, unbroadcast

Sources = dict[int, Mask]  # by the position of the operand

MAX_WIRINGS = 256  # a walk through a loop meets the same equations at every iteration


def sources(node: Node, tape: Tape, slot: int, mask: Mask) -> Sources:
    """The non-finite operand entries behind the entries `mask` of `slot`. If there are none, the node made them."""
    bad: Sources = {}
    for position, operand in enumerate(node.ins):
        if tape.finiteness[operand] != FINITE:
            bad[position] = ~np.isfinite(tape.array(operand))
    if not bad:
        return {}

    result, which = tape.array(slot), node.outs.index(slot)
    if node.name in ELEMENTWISE:
        found = _elementwise(node, tape, bad, mask)
    elif has_trait(node.name, Trait.USES_EVERY_ENTRY) and np.array_equal(mask, ~np.isfinite(result)):
        found = bad
    elif has_trait(node.name, Trait.FIXED_WIRING):
        found = _by_wiring(node, tape, bad, which, mask)
    else:
        found = _by_experiment(node, tape, bad, which, mask)

    if has_trait(node.name, Trait.PICKS) and not np.isnan(result[mask]).any():
        for position in found:
            found[position] = found[position] & np.isin(tape.array(node.ins[position]), result[mask])
    return {position: np.asarray(entries) for position, entries in found.items() if entries.any()}


def _elementwise(node: Node, tape: Tape, bad: Sources, mask: Mask) -> Sources:
    found = {}
    for position, entries in bad.items():
        reaching = mask
        if has_trait(node.name, Trait.SELECTS):  # its first operand says which of the others is taken
            reaching = mask & (tape.array(node.ins[0]) == position - 1)
        found[position] = entries & unbroadcast(reaching, entries.shape)
    return found


def _by_wiring(node: Node, tape: Tape, bad: Sources, which: int, mask: Mask) -> Sources:
    reached = wired_to(node, tape, which, mask)
    return {position: entries & reached[position] for position, entries in bad.items()}


def wired_to(node: Node, tape: Tape, which: int, mask: Mask) -> Sources:
    """For an operation with fixed wiring: the floating-point entries that feed the marked ones of one result."""
    indices = [to_host(tape.value(slot)) for slot in node.ins if not is_inexact(tape.graph.avals[slot])]
    floats = [position for position, slot in enumerate(node.ins) if is_inexact(tape.graph.avals[slot])]
    reached = wiring(node.site.eqn, which, host.can_stand_in(()))(mask, *indices)
    return {position: np.asarray(entries) for position, entries in zip(floats, reached)}


@functools.lru_cache(maxsize=MAX_WIRINGS)
def wiring(eqn: core.JaxprEqn, which: int, on_host: bool) -> Callable[..., list[Any]]:
    """From a mask of one result, and the integer operands: the entries of each floating-point operand that feed it.

    The derivative at all ones shows which those are.
    """
    avals: list[Any] = [var.aval for var in eqn.invars]

    def reached(mask: jax.Array, *indices: jax.Array) -> list[jax.Array]:
        def operation(floats: list[jax.Array]) -> jax.Array:
            next_float, next_index = iter(floats), iter(indices)
            return bind(eqn, [next(next_float if is_inexact(aval) else next_index) for aval in avals])[which]

        result, pullback = jax.vjp(operation, [jnp.ones(aval.shape, aval.dtype) for aval in avals if is_inexact(aval)])
        (cotangents,) = pullback(mask.astype(result.dtype))
        return [cotangent != 0 for cotangent in cotangents]

    if not on_host:
        return shared_jit(reached)
    result_aval: Any = eqn.outvars[which].aval
    shapes = [jax.ShapeDtypeStruct(result_aval.shape, bool)]
    shapes += [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals if not is_inexact(aval)]
    jaxpr, consts = lower(reached, shapes)
    runner = Runner(jaxpr, range(len(jaxpr.outvars)), compiled=False)
    return lambda *values: runner([*consts, *values])


def _by_experiment(node: Node, tape: Tape, bad: Sources, which: int, mask: Mask) -> Sources:
    """Put 1 in place of all non-finite entries but some, and find one that is enough to spoil the result."""
    arrays = {position: tape.array(node.ins[position]) for position in bad}

    def spoils(kept: Sources) -> bool:
        operands = [tape.value(slot) for slot in node.ins]
        for position, array in arrays.items():
            replaced = bad[position] & ~kept.get(position, np.False_)
            operands[position] = jnp.asarray(np.where(replaced, 1, array), tape.graph.avals[node.ins[position]].dtype)
        result = to_host(run_node(node, operands)[which])
        return not np.isfinite(result[mask]).all()

    if spoils({}):  # the experiment shows nothing, as for the Cholesky factor of a matrix with ones put in
        return _in_same_matrices(bad, mask)
    found = {}
    for position, entries in bad.items():
        if spoils({position: entries}):
            found[position] = fewest(entries, lambda some, position=position: spoils({position: some}))
    return found or bad


def _in_same_matrices(bad: Sources, mask: Mask) -> Sources:
    """Of a batch of matrices, only the bad entries of those whose result is marked."""
    if mask.ndim <= 2:
        return bad
    marked = mask.any(axis=(-2, -1), keepdims=True)
    found = {}
    for position, entries in bad.items():
        is_same_batch = entries.ndim == mask.ndim and entries.shape[:-2] == mask.shape[:-2]
        found[position] = entries & marked if is_same_batch else entries
    return found

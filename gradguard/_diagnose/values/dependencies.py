"""Which entries of its operands an entry of a result was computed from, whether they are finite or not.

    lengths = jnp.sqrt(jnp.sum(x * x, axis=1))    # lengths[2] depends on x[2, :]

Where that isn't known, as for a matrix decomposition or a loop, all entries of the operands count.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..._delivery.deadline import check_deadline
from ..._jax.arrays import is_inexact
from ..._jax.equations import bind
from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.flat import lower, substituted
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import ELEMENTWISE, MOVES
from ..._ops import Trait, has_trait
from ..._replay import host
from ..._replay.runner import Runner
from .masks import MarkedEntries, Mask, unbroadcast
from .scope import Scope

# How many leading operands hold data. The rest are indices.
_COPIED_OPERANDS = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}
_REDUCTIONS = frozenset("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum".split())


def all_entries(scope: Scope, slots: Sequence[int]) -> list[MarkedEntries]:
    return [MarkedEntries(scope, slot, np.ones(scope.graph.avals[slot].shape, bool)) for slot in slots]


def follow_back(scope: Scope, start: Iterable[MarkedEntries], passable: Callable[[Node], bool]) -> list[MarkedEntries]:
    """Follow entries back through the `passable` operations of a scope. Returns where that ends, but for constants."""
    masks: dict[int, Mask] = {}

    def mark(found: Iterable[MarkedEntries]) -> None:
        for _, slot, mask in found:
            masks[slot] = np.asarray(masks.get(slot, False) | mask)

    mark(start)
    for node in reversed(scope.graph.nodes):  # so all users of a value have marked it before its own turn
        for slot in node.outs:
            if slot in masks and passable(node):
                check_deadline()
                mark(operand_entries(node, MarkedEntries(scope, slot, masks.pop(slot))))
    return [MarkedEntries(scope, slot, masks[slot]) for slot in sorted(masks) if slot not in scope.graph.constants]


def operand_entries(node: Node, result: MarkedEntries) -> list[MarkedEntries]:
    """The entries of an operation's operands that some entries of its result were computed from."""
    masks = _operand_masks(node, result)
    return [MarkedEntries(result.scope, node.ins[position], mask) for position, mask in masks.items() if mask.any()]


def _operand_masks(node: Node, result: MarkedEntries) -> dict[int, Mask]:
    avals, mask = result.scope.graph.avals, result.mask
    shapes = [avals[slot].shape for slot in node.ins]
    if node.name in ELEMENTWISE:
        return {position: np.asarray(unbroadcast(mask, shape)) for position, shape in enumerate(shapes)}
    if node.name in _REDUCTIONS:
        return {0: np.broadcast_to(np.expand_dims(mask, node.site.eqn.params["axes"]), shapes[0])}
    everything = {position: np.ones(shape, bool) for position, shape in enumerate(shapes)}
    if has_trait(node.name, Trait.USES_EVERY_ENTRY) and mask.all():
        return everything
    if is_inexact(avals[result.slot]) and has_trait(node.name, Trait.FIXED_WIRING):
        return masks_by_derivative(node, result)
    if node.name in MOVES and not jnp.issubdtype(avals[node.ins[0]].dtype, jax.dtypes.extended):
        return masks_by_derivative(node, result)
    return everything


def masks_by_derivative(node: Node, result: MarkedEntries) -> dict[int, Mask]:
    """The operand entries that a result's marked entries depend on, by the position of the operand.

    It pulls the mask back as a cotangent, with operands that are all ones, and sees where that arrives. So it is for
    operations such as a gather or a matrix product, in which only shapes and indices decide what is read.
    """
    scope, which = result.scope, node.outs.index(result.slot)
    if is_inexact(scope.graph.avals[result.slot]):
        data = tuple(position for position, slot in enumerate(node.ins) if is_inexact(scope.graph.avals[slot]))
    else:
        data = tuple(range(_COPIED_OPERANDS.get(node.name, len(node.ins))))
    indices = [scope.array(slot) for position, slot in enumerate(node.ins) if position not in data]
    masks = _mask_pullback(node.site.eqn, which, data, host.can_stand_in(()))(result.mask, *indices)
    return dict(zip(data, map(np.asarray, masks)))


@functools.lru_cache(maxsize=256)  # a search through a loop meets the same equations at every iteration
def _mask_pullback(eqn: core.JaxprEqn, which: int, data: tuple[int, ...], on_host: bool) -> Callable[..., list[Any]]:
    """A function from a mask of result `which`, and the index operands, to masks of the operands at `data`."""
    avals: list[Any] = [var.aval for var in eqn.invars]
    index_positions = [position for position in range(len(avals)) if position not in data]

    def pull_back(mask: jax.Array, *indices: jax.Array) -> list[jax.Array]:
        def operation(arrays: list[jax.Array]) -> jax.Array:
            return bind(eqn, substituted(avals, [*data, *index_positions], [*arrays, *indices]))[which]

        # Integers and booleans have no derivative, so floats are moved in their place.
        ones = [jnp.ones(avals[i].shape, avals[i].dtype if is_inexact(avals[i]) else np.float32) for i in data]
        result, vjp = jax.vjp(operation, ones)
        (cotangents,) = vjp(mask.astype(result.dtype))
        return [cotangent != 0 for cotangent in cotangents]

    if not on_host:
        return shared_jit(pull_back)
    # On a CPU, NumPy can do most of these operations, which saves compiling them.
    result_aval: Any = eqn.outvars[which].aval
    shapes = [jax.ShapeDtypeStruct(result_aval.shape, bool)]
    shapes += [jax.ShapeDtypeStruct(avals[i].shape, avals[i].dtype) for i in index_positions]
    jaxpr, consts = lower(pull_back, shapes)
    runner = Runner(jaxpr, range(len(jaxpr.outvars)), compiled=False)
    return lambda *values: runner([*consts, *values])

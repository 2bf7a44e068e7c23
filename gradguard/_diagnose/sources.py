"""One step back: which non-finite entries of an operation's operands reach given entries of its result."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._program import compat
from .._program.finiteness import FINITE, to_host
from .._program.graph import Node, is_inexact
from .._program.sites import CONTROL, ELEMENTWISE, MOVES, PRODUCTS
from .._program.tape import Tape

Sources = dict[int, np.ndarray]  # by operand position

_PICKS = frozenset({"max", "min", "clamp", "reduce_max", "reduce_min"})  # an infinity comes only from an equal one
_USES_ALL = frozenset(
    """broadcast_in_dim concatenate dot_general reduce_sum reshape rev squeeze stack transpose""".split()
)
_WIRED = (
    MOVES
    | PRODUCTS
    | set(
        [
            "cumsum",
            "reduce_max",
            "reduce_min",
            "reduce_prod",
            "reduce_sum",
            "reduce_window_sum",
            "scatter",
            "scatter-add",
        ]
    )
)


def _unbroadcast(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if not shape:
        return np.asarray(mask.any())
    return mask.any(axis=tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def _elementwise(node: Node, tape: Tape, bad: Sources, mask: np.ndarray) -> Sources:
    def chosen(position: int) -> Any:
        return tape.array(node.ins[0]) == position - 1 if node.name == "select_n" else True

    return {i: entries & _unbroadcast(mask & chosen(i), entries.shape) for i, entries in bad.items()}


@functools.lru_cache(maxsize=256)
def _wiring(eqn: Any, result: int) -> Any:
    """Where wiring doesn't depend on values, the derivative at all ones shows which entry feeds which."""

    def reach(others: dict[int, Any], mask: Any) -> dict[int, Any]:
        def fun(ones: dict[int, Any]) -> Any:
            operands = {**others, **ones}
            return compat.bind(eqn, [operands[i] for i in range(len(operands))])[result]

        ones = {i: jnp.ones(var.aval.shape, var.aval.dtype) for i, var in enumerate(eqn.invars) if i not in others}
        out, pullback = jax.vjp(fun, ones)
        return {i: ct != 0 for i, ct in pullback(mask.astype(out.dtype))[0].items()}

    return jax.jit(reach)


def _wired(node: Node, tape: Tape, bad: Sources, result: int, mask: np.ndarray) -> Sources:
    others = {i: to_host(tape.value(slot)) for i, slot in enumerate(node.ins) if not is_inexact(tape.graph.avals[slot])}
    reached = _wiring(node.site.eqn, result)(others, mask)
    return {i: entries & np.asarray(reached[i]) for i, entries in bad.items()}


def _by_experiment(node: Node, tape: Tape, bad: Sources, result: int, mask: np.ndarray) -> Sources:
    """Heal all non-finite entries but some, and bisect to one that is enough to spoil the result."""
    operands = {i: tape.array(node.ins[i]) for i in bad}

    def spoiled(kept: Sources) -> bool:
        args = [tape.value(slot) for slot in node.ins]
        for i, array in operands.items():
            healed = np.where(bad[i] & ~kept.get(i, np.False_), 1, array)
            args[i] = jnp.asarray(healed, tape.graph.avals[node.ins[i]].dtype)
        return bool((~np.isfinite(to_host(compat.bind(node.site.eqn, args)[result])))[mask].any())

    if spoiled({}):
        # Healing proves nothing, as for a Cholesky factor. Keep what lies in the same matrices of a batch.
        lanes = mask.any(axis=(-2, -1), keepdims=True) if mask.ndim > 2 else np.True_
        return {i: e & lanes if e.ndim == mask.ndim and e.shape[:-2] == mask.shape[:-2] else e for i, e in bad.items()}
    found = {}
    for i, entries in bad.items():
        if spoiled({i: entries}):
            found[i] = _fewest(entries, lambda some, i=i: spoiled({i: some}))
    return found or bad


def _fewest(entries: np.ndarray, enough: Callable[[np.ndarray], bool]) -> np.ndarray:
    places = np.flatnonzero(entries)
    only = lambda part: np.isin(np.arange(entries.size), part).reshape(entries.shape)
    while len(places) > 1:
        halves = [half for half in np.array_split(places, 2) if enough(only(half))]
        if not halves:
            break
        places = halves[0]
    return only(places)


def trigger(node: Node, position: int, tape: Tape, mask: np.ndarray) -> tuple[int, np.ndarray] | None:
    """The slot and entries of a NaN that made a select choose its operand at `position`, if that is a constant.

    `jnp.median` answers a NaN with a NaN of its own, and a density finds that a NaN is outside its support.
    """
    graph = tape.graph

    def is_constant(slot: int) -> bool:
        while (made := graph.producers.get(slot)) and made[0].name in MOVES and len(made[0].ins) == 1:
            slot = made[0].ins[0]
        return slot in graph.constants

    if node.name != "select_n" or not is_constant(node.ins[position]):
        return None
    logical = lambda n: n.name not in CONTROL and all(graph.avals[slot].dtype == bool for slot in n.outs)
    tests = sorted(filter(logical, graph.search(node.ins[:1], False, logical)), key=lambda n: n.outs[0])
    mask = _unbroadcast(mask, graph.avals[node.ins[0]].shape)

    # For each comparison that met a NaN: that operand, and the entries whose outcome therefore means nothing.
    spoiled: dict[int, tuple[int, np.ndarray]] = {}
    for test in (test for test in tests if test.name in ELEMENTWISE):
        for slot in (s for s in test.ins if tape.grade[s] != FINITE and not is_constant(s)):
            bad = ~np.isfinite(tape.array(slot)) if test.name == "is_finite" else np.isnan(tape.array(slot))
            spoiled |= {test.outs[0]: (slot, bad)} if bad.any() else {}

    def still_chosen(flipped: dict[int, np.ndarray]) -> bool:
        env: dict[int, Any] = {}
        for test in tests:
            outs = compat.bind(test.site.eqn, [env[s] if s in env else tape.value(s) for s in test.ins])
            env.update((s, to_host(out) ^ flipped.get(s, False)) for s, out in zip(test.outs, outs))
        return bool(((env[node.ins[0]] == position - 1) & mask).any())

    every = {out: bad for out, (_, bad) in spoiled.items()}
    for out, (slot, bad) in spoiled.items():
        for others in (every, {}):
            enough = lambda kept, out=out, bad=bad, others=others: still_chosen(others | {out: bad & ~kept})
            if enough(bad) and not enough(np.False_):
                return slot, _fewest(bad, enough)
    return None


def sources(node: Node, tape: Tape, slot: int, mask: np.ndarray) -> Sources:
    """The non-finite operand entries behind the entries `mask` of `slot`. If there are none, the node made them."""
    bad = {i: ~np.isfinite(tape.array(s)) for i, s in enumerate(node.ins) if tape.grade[s] != FINITE}
    if not bad:
        return {}
    out, result = tape.array(slot), node.outs.index(slot)
    if node.name in ELEMENTWISE:
        found = _elementwise(node, tape, bad, mask)
    elif node.name in _USES_ALL and np.array_equal(mask, ~np.isfinite(out)):
        found = bad
    elif node.name in _WIRED:
        found = _wired(node, tape, bad, result, mask)
    else:
        found = _by_experiment(node, tape, bad, result, mask)
    if node.name in _PICKS and not np.isnan(out[mask]).any():
        found = {i: entries & np.isin(tape.array(node.ins[i]), out[mask]) for i, entries in found.items()}
    return {i: np.asarray(entries) for i, entries in found.items() if entries.any()}

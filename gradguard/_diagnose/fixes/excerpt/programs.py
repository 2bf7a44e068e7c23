"""Making small steps out of some parts of a large one.

Both versions of an excerpt take the same inputs: the values that the patched step computes there, which no NaN of the
original has reached. Their outputs are the values that the rest of the step reads, and those get random cotangents.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...._calls.call import TracedCall
from ...._calls.layout import ResultLayout
from ...._calls.subject import Subject
from ...._jax.arrays import is_inexact, is_key, shape_and_dtype
from ...._jax.tracebacks import traced_like
from ...._jaxpr.finiteness import FINITE
from ...._jaxpr.flat import lower
from ...._jaxpr.graph import Node
from ...._jaxpr.sites import Site
from ...._replay.replay import Replay
from ...._replay.run import Run
from ...._replay.runner import Runner
from ...._replay.sharded import Layout, gathered_if_small
from ...._replay.tape import Values, run_node
from ...._source.frames import frames_of
from .alignment import AFTER, BEFORE, SIDES, Alignment, Part, Version


class ExcerptParts:
    """Some parts, with the values that go into them and come out.

    Attributes:
        inputs: The slots of the patched step whose values it takes.
        outputs: For each result, its slot on each side.
    """

    def __init__(self, alignment: Alignment, parts: Collection[Part]) -> None:
        self._alignment = alignment
        in_order = lambda node: node.outs  # slots are numbered as they are made
        self.nodes = [sorted((node for part in parts for node in part.nodes[side]), key=in_order) for side in SIDES]
        own = {id(node) for nodes in self.nodes for node in nodes}
        made = [{slot for node in nodes for slot in node.outs} for nodes in self.nodes]

        changes = [part for part in parts if part.is_change]
        affected = []
        for side, version in enumerate(alignment.versions):
            changed = [slot for change in changes for node in change.nodes[side] for slot in node.outs]
            affected.append(version.graph.downstream(changed, lambda node: id(node) in own))
        read_outside = list(zip(*(version.outputs for version in alignment.versions)))
        for reader in dict.fromkeys(other for part in parts for other in alignment.consumers(part)):
            if reader.is_change and reader not in parts:
                read = (slot for node in reader.nodes[BEFORE] for slot in node.ins)
                read_outside += [(slot, alignment.counterpart[slot]) for slot in read if slot in alignment.counterpart]
            elif reader not in parts:
                read_outside += zip(reader.nodes[BEFORE][0].ins, reader.nodes[AFTER][0].ins)
        outputs = {(old, new) for old, new in read_outside if old in affected[BEFORE] or new in affected[AFTER]}
        self.outputs = sorted(
            pair for pair in outputs if not is_key(alignment.versions[AFTER].graph.avals[pair[AFTER]])
        )

        read = [{slot for node in self.nodes[side] for slot in node.ins} for side in SIDES]
        read = [read[side].union(pair[side] for pair in self.outputs) - made[side] for side in SIDES]
        # An unchanged operation may read another change's result, which has no counterpart.
        unchanged = [part.nodes for part in parts if not part.is_change]
        paired = ChainMap(
            alignment.counterpart, dict(pair for (old,), (new,) in unchanged for pair in zip(old.ins, new.ins))
        )
        self._input_for = {slot: paired[slot] for slot in read[BEFORE] if slot in paired}
        constants = alignment.versions[AFTER].graph.constants
        self.inputs = sorted(slot for slot in read[AFTER].union(self._input_for.values()) if slot not in constants)

    def evaluate(self, side: int, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of one version. Integers and masks become floats, so that they can be compared too."""
        known = dict(zip(self.inputs, inputs))
        if side == BEFORE:
            known = {old: known[new] for old, new in self._input_for.items() if new in known}
        outs = evaluate(self._alignment.versions[side], self.nodes[side], known, [pair[side] for pair in self.outputs])
        return [out if is_inexact(out) else jnp.asarray(out, float) for out in outs]


def evaluate(
    version: Version, nodes: Sequence[Node], given: Values, wanted: Sequence[int], added: Values | None = None
) -> list[Any]:
    """Trace some operations of a step. `added` has arrays to add to some of their results."""
    known = ChainMap({}, given, version.values, version.graph.constants)
    for node in nodes:
        with traced_like(node.site.eqn, _users_traceback(node.site)):
            known.update(zip(node.outs, run_node(node, [known[slot] for slot in node.ins])))
        known.update((slot, known[slot] + added[slot]) for slot in node.outs if added and slot in added)
    return [jnp.asarray(known[slot]) for slot in wanted]


def _users_traceback(site: Site) -> Any:
    """An operation from inside a library's jitted function has the user's line only at the call, which is inlined."""
    own = (outer.traceback for outer in site.lineage if site.frames and site.frames[0] in frames_of(outer.traceback))
    return next(own, site.traceback)


def values_in(version: Version, slots: Sequence[int]) -> Values:
    """Run a step as far as some slots."""
    needed = version.graph.upstream(slots)
    nodes = [node for node in version.nodes if not needed.isdisjoint(node.outs)]
    inputs = [slot for slot in version.values if slot in needed]
    leading_up = lambda *values: evaluate(version, nodes, dict(zip(inputs, values)), slots)
    replay = Replay(traced_subject(leading_up, [version.values[slot] for slot in inputs], []), gradient=False)
    values = Runner(replay.jaxpr, range(len(slots)), compiled=False)(replay.values)
    values = gathered_if_small(values)
    # NumPy has computed some of them, and has no weak types.
    avals = [version.graph.avals[slot] for slot in slots]
    values = [jnp.asarray(np.asarray(x).item()) if a.weak_type and not a.shape else x for x, a in zip(values, avals)]
    return dict(zip(slots, values))


def run_of(excerpt: Subject) -> Run:
    """A run with the gradient, if there is one. Only its outputs are kept."""
    run = Run(Replay(excerpt, bool(excerpt.wrt)), compiled=False)
    run.drop_tape()
    return run


def subject_of(alignment: Alignment, side: int, excerpts: Sequence[ExcerptParts], values: dict[int, Any]) -> Subject:
    """One version of some excerpts, side by side. Each has inputs of its own, also where two read the same value."""
    after = alignment.versions[AFTER]
    slots = [slot for excerpt in excerpts for slot in excerpt.inputs]

    def side_by_side(*inputs: Any) -> list[Any]:
        remaining = iter(inputs)
        return [out for each in excerpts for out in each.evaluate(side, [next(remaining) for _ in each.inputs])]

    wrt = [i for i, slot in enumerate(slots) if slot in after.differentiated and is_inexact(after.graph.avals[slot])]
    types = [shape_and_dtype(after.graph.avals[slot]) for slot in slots]
    return traced_subject(side_by_side, [values[slot] for slot in slots], wrt, types)


def traced_subject(
    fun: Callable[..., list[Any]],
    values: list[Any],
    wrt: list[int],
    types: Any = None,
    differentiated: int | None = None,
) -> Subject:
    """A flat function as a step whose outputs are all checked. If there is a `wrt`, they get random cotangents.

    Args:
        differentiated: How many of the outputs get one, if not all.
    """
    layout = ResultLayout()
    jaxpr, constants = lower(lambda *inputs: layout.fill(fun(*inputs)), types or values)
    names = [*(None for _ in constants), *(f"value{i}" for i in range(len(values)))]
    traced = TracedCall(jaxpr, [*constants, *values], names, len(constants), layout)
    avals: list[Any] = [var.aval for var in jaxpr.outvars]
    random, placement = np.random.default_rng(0), Layout(values)
    cotangents = [
        placement.sent(np.asarray(random.random(aval.shape, np.float32) + 0.5, aval.dtype))
        if differentiated is None or i < differentiated
        else None
        for i, aval in enumerate(avals if wrt else ())
        if is_inexact(aval)
    ]
    return Subject(
        traced, dict.fromkeys(range(len(avals)), FINITE), [len(constants) + i for i in wrt], cotangents or None
    )

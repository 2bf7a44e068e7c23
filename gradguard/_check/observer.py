"""The user's own checks, seen from an enclosing `checked`, which knows their iteration and whether they count.

A `gg.check` is a tripwire with a message. Left to itself it calls the host when it fails. But under `vmap`, a `cond`
runs both branches for every lane:

    jax.vmap(lambda x: lax.cond(x > 0, lambda: gg.check(x, x > 0, "positive"), lambda: x))

Here the check fails in lanes whose result is then thrown away. A `CheckObserver` takes the checks out of a program, and
is told only of failures in lanes that count.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from .._device import tripwire
from .._jax.meshes import as_varying, varying_axes
from .._jax.tracebacks import provenance
from .._jaxpr.entries import take
from .._jaxpr.graph import Graph, Node
from .._jaxpr.identify.functions import is_inside
from .._jaxpr.interpreter import Interpreter, Rule, evaluate
from .._jaxpr.observe import Observed, Observer, Record, Visit
from .._jaxpr.rewrite.local import TRIPWIRE, quiet_rule
from .._jaxpr.rewrite.paired import zeros
from .._jaxpr.sites import MOVES, SEALED, Site, all_sites


def is_check(site: Site) -> bool:
    return site.name == TRIPWIRE and site.eqn.params["alarm"].message is not None


def has_checks(jaxpr: core.Jaxpr) -> bool:
    """Whether there is one outside all custom functions. Those can't be opened without losing their rule."""
    checks = filter(is_check, all_sites(jaxpr))
    return any(not any(outer.name in SEALED for outer in site.lineage) for site in checks)


def quiet_but_for_checks(site: Site) -> Rule | None:
    return None if is_check(site) else quiet_rule(site)


# A tripwire's operands are `count` values that pass through it, then its flag, then the values to show.


def passed_through(site: Site, operands: list[jax.Array]) -> list[jax.Array]:
    return operands[: site.eqn.params["count"] + 1]


def condition_failed(visit: Visit) -> jax.Array:
    return jnp.asarray(visit.operands[visit.site.eqn.params["count"]])


def at_element(values: Sequence[Any], shape: Sequence[int], element: jax.Array) -> list[jax.Array]:
    """Each value at a condition's failing entry. One of another shape gives its least and largest entries."""

    def pick(value: jax.Array) -> jax.Array:
        offset = len(shape) - value.ndim  # as in broadcasting, its axes are the condition's last ones
        broadcasts = offset >= 0 and all(size in (1, full) for size, full in zip(value.shape, shape[offset:]))
        if broadcasts and all(shape):
            for axis in reversed(range(value.ndim)):
                value = take(value, element[axis + offset] if value.shape[axis] > 1 else 0, axis)
            return value
        if value.size == 0:
            return jnp.zeros(0)
        return jnp.stack([jnp.min(value.real), jnp.max(value.real)])

    return [pick(jnp.asarray(value)) for value in values]


class _Guard(NamedTuple):
    """A check counts in the lanes where the value in `slot` picks this `branch`."""

    slot: int
    branch: int


def _guards_on_the_way_in(graph: Graph, check: Node) -> list[_Guard]:
    """A vmapped branch gets each operand as `select(is_taken, x, stop_gradient(x))`. A bare check has only those."""

    def is_of_a_cond(node: Node) -> bool:
        return node.name == "select_n" and not node.site.transposed and is_inside(node.site, "jax", *_BRANCHING)

    def enters_a_branch(node: Node) -> bool:
        stopped = graph.origin(node.ins[1], ()) if is_of_a_cond(node) and len(node.ins) == 3 else None
        return stopped is not None and stopped.name == "stop_gradient" and stopped.ins[0] == node.ins[2]

    flag = check.ins[check.site.eqn.params["count"]]
    guards = []
    for node in graph.search([flag], False, lambda node: enters_a_branch(node) or not is_of_a_cond(node)):
        if enters_a_branch(node) and (made := graph.origin(node.ins[0], MOVES)):
            guards.append(_Guard(made.outs[0], 1))
    return guards


def _guards_of(graph: Graph, check: Node) -> list[_Guard]:
    """For a check in vmapped branches: the choice of each that is around it, innermost first."""
    earlier = {id(node) for node in graph.nodes[: next(i for i, node in enumerate(graph.nodes) if node is check)]}

    def choice_slot(node: Node) -> int | None:
        """If this `select_n` merges a vmapped cond whose choice was made before the check: the slot of that choice."""
        if node.name != "select_n" or node.site.transposed or not is_inside(node.site, "jax", *_BRANCHING):
            return None
        slot = node.ins[0]
        while len(makers := graph.producers.get(slot, ())) == 1:
            if id(makers[0]) in earlier or makers[0].name not in MOVES:
                break
            slot = makers[0].ins[0]
        return slot if not makers or id(makers[0]) in earlier else None

    def is_within_branch(node: Node) -> bool:
        return not node.site.transposed and choice_slot(node) is None

    slots, guards = list(check.outs[:-1]), _guards_on_the_way_in(graph, check)
    while True:
        reached = graph.downstream(slots, is_within_branch)
        found, merged = set(), []
        for node in graph.search(slots, True, is_within_branch):
            if (choice := choice_slot(node)) is not None:
                found.update(_Guard(choice, branch) for branch, slot in enumerate(node.ins[1:]) if slot in reached)
                merged += node.outs
        # The check is in a branch only if everything that it leads to goes through that one branch's merges.
        if len(found) != 1 or not reached.isdisjoint(graph.outputs):
            return guards
        guards += found
        slots = merged


_BRANCHING = ("cond", "switch", "_cond", "_switch_internal", "_cond_batching_rule")


class CheckObserver(Observer[Record | None]):
    """Watches the checks of one program, and the values that say which lanes count. Only checks have records."""

    keeps_effects = True

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self._graph = graph = Graph(jaxpr, SEALED)
        self._guards = {}
        for node in graph.nodes:
            if not node.link and is_check(node.site):
                self._guards[node.site.path] = _guards_of(graph, node) if node.site.eqn.params["levels"] else []
        self._choice_slots = {guard.slot for guards in self._guards.values() for guard in guards}
        makers = [node for slot in self._choice_slots for node in graph.producers.get(slot, ()) if not node.link]
        self._choice_makers = {node.site.path: node for node in makers}
        self._choices: dict[int, Any] = {}
        self._program = Observed(jaxpr, self, differentiable=True)

    def start_check(self, site: Site) -> Record:
        raise NotImplementedError

    def note_check(self, record: Record, visit: Visit, failed: jax.Array) -> Record:
        """`failed` is true where the condition is false, in lanes that count."""
        raise NotImplementedError

    def observe(self, values: Sequence[Any]) -> tuple[list[jax.Array], list[tuple[Site, Record]]]:
        """Run the program. It gives its outputs, and each check with its record."""
        given = {**self._graph.constants, **dict(zip(self._graph.inputs, values))}
        self._choices = {slot: given[slot] for slot in self._choice_slots if slot in given}
        outs, records = self._program(*values)
        self._choices = {}
        checks: list[Any] = [(site, records[site.path]) for site in self._program.sites if site.path in self._guards]
        return outs, checks

    def watches(self, site: Site) -> bool:
        return site.path in self._guards or site.path in self._choice_makers

    def start(self, site: Site) -> Record | None:
        return self.start_check(site) if site.path in self._guards else None

    def run(self, interpreter: Interpreter, site: Site, operands: list[jax.Array]) -> list[jax.Array]:
        return passed_through(site, operands) if site.path in self._guards else interpreter.default(site, operands)

    def note(self, record: Record | None, visit: Visit) -> Record | None:
        path = visit.site.path
        if record is None:
            self._choices.update(zip(self._choice_makers[path].outs, visit.results))
            return None
        failed = condition_failed(visit)
        taken = [self._choices[slot] == branch for slot, branch in self._guards[path] if slot in self._choices]
        for counting in [*taken, *visit.running]:
            failed = _only_in_lanes(failed, counting)
        return self.note_check(record, visit, failed)


def _only_in_lanes(failed: jax.Array, counting: jax.Array) -> jax.Array:
    """`counting` has the lanes as its leading axes, perhaps followed by axes of size 1. So must `failed`."""
    lanes = jnp.shape(counting)
    while lanes[-1:] == (1,) and failed.shape[: len(lanes)] != lanes:
        lanes = lanes[:-1]
    if failed.shape[: len(lanes)] != lanes:
        return failed
    return failed & jnp.reshape(counting, lanes + (1,) * (failed.ndim - len(lanes)))


class _AnyFailure(CheckObserver[jax.Array]):
    def __init__(self, jaxpr: core.Jaxpr, values: Sequence[Any]) -> None:
        super().__init__(jaxpr)
        self._varying = frozenset().union(*map(varying_axes, values))

    def start_check(self, site: Site) -> jax.Array:
        # Inside a `shard_map`, a loop's carry must be typed from the start as differing between shards.
        passed = jnp.zeros((), bool)
        return as_varying(passed, tuple(self._varying)) if self._varying else passed

    def note_check(self, record: jax.Array, visit: Visit, failed: jax.Array) -> jax.Array:
        return record | jnp.any(failed)


class _FirstOperands(CheckObserver[list[jax.Array]]):
    """Keeps each check's flag and the values that it shows, from the first time that it fails."""

    def start_check(self, site: Site) -> list[jax.Array]:
        avals: list[Any] = [var.aval for var in site.eqn.invars[site.eqn.params["count"] :]]
        return [zeros(aval) for aval in avals]

    def note_check(self, record: list[jax.Array], visit: Visit, failed: jax.Array) -> list[jax.Array]:
        now = [failed, *visit.operands[visit.site.eqn.params["count"] + 1 :]]
        return [jnp.where(jnp.any(record[0]), earlier, later) for earlier, later in zip(record, now)]


def repeat_checks(jaxpr: core.Jaxpr, values: Sequence[Any], run: Callable[..., Sequence[Any]]) -> None:
    """Make the checks of a program that runs where they are left out. `run(fun, *values)` runs a function there."""
    sites: list[Site] = []

    def operands(*values: Any) -> list[jax.Array]:
        _, checks = _FirstOperands(jaxpr).observe(values)
        sites[:] = [site for site, _ in checks]
        return [x for _, record in checks for x in record]

    for site in filter(is_check, all_sites(jaxpr)):
        site.eqn.params["alarm"].is_repeated = not any(outer.name in SEALED for outer in site.lineage)
    found = iter(run(operands, *jax.lax.stop_gradient(list(values))))
    for site in sites:
        own = [next(found) for _ in site.eqn.invars[site.eqn.params["count"] :]]
        with provenance(site.eqn, site.traceback):
            tripwire.bind([], own, *(site.eqn.params[name] for name in ("alarm", "keys", "levels")))


def run_with_checks_as_data(jaxpr: core.Jaxpr, values: Sequence[Any]) -> list[jax.Array]:
    """A program's outputs, and after them whether any of its checks failed."""
    if not has_checks(jaxpr):
        return [*evaluate(jaxpr, values), jnp.zeros((), bool)]
    outs, checks = _AnyFailure(jaxpr, values).observe(values)
    any_failed = checks[0][1]
    for _, failed in checks[1:]:
        any_failed |= failed
    return [*outs, any_failed]

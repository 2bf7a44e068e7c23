"""Running a program with its `gg.check`s taken out, and their outcomes returned as data. `gg.checked` does that.

A `gg.check` is a tripwire with a message, and by itself calls the host whenever its condition is false. But under
`vmap`, a `cond` runs both branches for every lane:

    jax.vmap(lambda x: lax.cond(x > 0, lambda: gg.check(x, x > 0, "positive"), lambda: x))

Here the check fails in lanes whose result is then thrown away. A `CheckObserver` sees the whole program, so it can
ignore those lanes, and it also knows the iteration of a loop in which a check fails.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from .._device import tripwire
from .._jax.meshes import as_varying, varying_axes
from .._jax.tracebacks import traced_like
from .._jaxpr.entries import take
from .._jaxpr.graph import Graph
from .._jaxpr.interpreter import Interpreter, Rule
from .._jaxpr.observe import Observed, Observer, Record, Visit
from .._jaxpr.rewrite.paired import zeros
from .._jaxpr.rewrite.side_effects import TRIPWIRE, quiet_rule
from .._jaxpr.sites import SEALED, Site, all_sites
from .vmapped_branches import branch_conditions


def is_check(site: Site) -> bool:
    return site.name == TRIPWIRE and site.eqn.params["alarm"].message is not None


def _is_in_custom_function(site: Site) -> bool:
    return any(outer.name in SEALED for outer in site.lineage)


def has_checks(jaxpr: core.Jaxpr) -> bool:
    """Whether a program has a check that can be taken out.

    One in a custom function can't, or its rule would be lost.
    """
    return any(is_check(site) and not _is_in_custom_function(site) for site in all_sites(jaxpr))


def quiet_but_for_checks(site: Site) -> Rule | None:
    """Interpreter rules that remove a program's side effects and tripwires, but keep its `gg.check`s."""
    return None if is_check(site) else quiet_rule(site)


# A tripwire's operands are `count` values that pass through it, then its flag, then the values to show.


def passed_through(site: Site, operands: list[jax.Array]) -> list[jax.Array]:
    """A tripwire's results, for an interpreter that doesn't run it."""
    return operands[: site.eqn.params["count"] + 1]


def condition_failed(visit: Visit) -> jax.Array:
    """A check's flag, which is true where its condition is false."""
    return jnp.asarray(visit.operands[visit.site.eqn.params["count"]])


def at_element(values: Sequence[Any], shape: Sequence[int], element: jax.Array) -> list[jax.Array]:
    """Pick the entry of each value that belongs to `element` of a condition with this `shape`.

    For a value that doesn't broadcast to that shape, it returns the least and the largest entry instead.
    """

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


class CheckObserver(Observer[Record | None]):
    """Runs a program without its checks, and keeps a record for each check. A subclass says what that holds."""

    keeps_effects = True

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self._graph = graph = Graph(jaxpr, SEALED)
        self._conditions = {}  # for each check's path
        for node in graph.nodes:
            if not node.link and is_check(node.site):
                self._conditions[node.site.path] = (
                    branch_conditions(graph, node) if node.site.eqn.params["levels"] else []
                )
        # The values that choose the branches are read as the program runs: from its inputs, or from their equations.
        self._index_slots = {condition.slot for conditions in self._conditions.values() for condition in conditions}
        makers = [node for slot in self._index_slots for node in graph.producers.get(slot, ()) if not node.link]
        self._index_makers = {node.site.path: node for node in makers}
        self._indices: dict[int, Any] = {}
        self._program = Observed(jaxpr, self, differentiable=True)

    def start_check(self, site: Site) -> Record:
        """A check's record before it has run."""
        raise NotImplementedError

    def note_check(self, record: Record, visit: Visit, failed: jax.Array) -> Record:
        """A check's record after one more run. `failed` is true where the condition is false, in lanes that count."""
        raise NotImplementedError

    def observe(self, values: Sequence[Any]) -> tuple[list[jax.Array], list[tuple[Site, Record]]]:
        """Run the program. Returns its outputs, and each check with its record."""
        given = {**self._graph.constants, **dict(zip(self._graph.inputs, values))}
        self._indices = {slot: given[slot] for slot in self._index_slots if slot in given}
        outs, records = self._program(*values)
        self._indices = {}
        checks: list[Any] = [
            (site, records[site.path]) for site in self._program.sites if site.path in self._conditions
        ]
        return outs, checks

    def watches(self, site: Site) -> bool:
        return site.path in self._conditions or site.path in self._index_makers

    def start(self, site: Site) -> Record | None:
        return self.start_check(site) if site.path in self._conditions else None

    def run(self, interpreter: Interpreter, site: Site, operands: list[jax.Array]) -> list[jax.Array]:
        return passed_through(site, operands) if site.path in self._conditions else interpreter.default(site, operands)

    def note(self, record: Record | None, visit: Visit) -> Record | None:
        path = visit.site.path
        if record is None:
            self._indices.update(zip(self._index_makers[path].outs, visit.results))
            return None
        failed = condition_failed(visit)
        taken = [self._indices[slot] == branch for slot, branch in self._conditions[path] if slot in self._indices]
        for counting in [*taken, *visit.running]:
            failed = _only_in_lanes(failed, counting)
        return self.note_check(record, visit, failed)


def _only_in_lanes(failed: jax.Array, counting: jax.Array) -> jax.Array:
    """Clear `failed` in the lanes where `counting` is false.

    `counting` has one axis for each `vmap`, perhaps followed by axes of size 1. If those aren't the leading axes of
    `failed`, the lanes can't be matched, and all failures count.
    """
    lanes = jnp.shape(counting)
    while lanes[-1:] == (1,) and failed.shape[: len(lanes)] != lanes:
        lanes = lanes[:-1]
    if failed.shape[: len(lanes)] != lanes:
        return failed
    return failed & jnp.reshape(counting, lanes + (1,) * (failed.ndim - len(lanes)))


class _AnyCheckFailed(CheckObserver[jax.Array]):
    def __init__(self, jaxpr: core.Jaxpr, values: Sequence[Any]) -> None:
        super().__init__(jaxpr)
        self._varying = frozenset().union(*map(varying_axes, values))

    def start_check(self, site: Site) -> jax.Array:
        # Inside a `shard_map`, a loop's carry must be typed from the start as differing between shards.
        passed = jnp.zeros((), bool)
        return as_varying(passed, tuple(self._varying)) if self._varying else passed

    def note_check(self, record: jax.Array, visit: Visit, failed: jax.Array) -> jax.Array:
        return record | jnp.any(failed)


class _FirstFailureOperands(CheckObserver[list[jax.Array]]):
    """Records each check's flag and the values that it shows, as they were when it first failed."""

    def start_check(self, site: Site) -> list[jax.Array]:
        avals: list[Any] = [var.aval for var in site.eqn.invars[site.eqn.params["count"] :]]
        return [zeros(aval) for aval in avals]

    def note_check(self, record: list[jax.Array], visit: Visit, failed: jax.Array) -> list[jax.Array]:
        now = [failed, *visit.operands[visit.site.eqn.params["count"] + 1 :]]
        return [jnp.where(jnp.any(record[0]), earlier, later) for earlier, later in zip(record, now)]


def repeat_checks(jaxpr: core.Jaxpr, values: Sequence[Any], run: Callable[..., Sequence[Any]]) -> None:
    """Repeat the checks of a function inside `gg.in_float64` in the trace around it, where they can call the host.

    `run(fun, *values)` runs a function in 64 bits, to compute the checks' operands.
    """
    sites: list[Site] = []

    def operands(*values: Any) -> list[jax.Array]:
        _, checks = _FirstFailureOperands(jaxpr).observe(values)
        sites[:] = [site for site, _ in checks]
        return [x for _, record in checks for x in record]

    for site in filter(is_check, all_sites(jaxpr)):
        site.eqn.params["alarm"].is_checked_outside = not _is_in_custom_function(site)
    found = iter(run(operands, *jax.lax.stop_gradient(list(values))))
    for site in sites:
        own = [next(found) for _ in site.eqn.invars[site.eqn.params["count"] :]]
        with traced_like(site.eqn, site.traceback):
            tripwire.bind([], own, *(site.eqn.params[name] for name in ("alarm", "keys", "levels")))


def run_with_checks_as_data(jaxpr: core.Jaxpr, values: Sequence[Any]) -> list[jax.Array]:
    """Run a program that `has_checks`. Returns its outputs, followed by whether any check failed."""
    outs, checks = _AnyCheckFailed(jaxpr, values).observe(values)
    return [*outs, functools.reduce(operator.or_, [failed for _, failed in checks])]

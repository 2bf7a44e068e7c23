"""The user's own checks, seen from an enclosing `checked`, which knows their iteration and whether they count."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from .._program import compat
from .._program.entries import first_failure, take
from .._program.graph import Graph, Node
from .._program.interpreter import Interpreter, evaluate
from .._program.local import TRIPWIRE, quiet_rule
from .._program.sites import LOOPS, MOVES, SEALED, Path, Site, all_sites
from .._report import Finding, Frame, number, show
from .context import vmap_levels
from .replay import Replay, Subject
from .words import at


def is_check(site: Site) -> bool:
    return site.name == TRIPWIRE and site.eqn.params["alarm"].message is not None


def has_checks(jaxpr: core.Jaxpr) -> bool:
    return any(is_check(site) and not any(s.name in SEALED for s in site.lineage) for site in all_sites(jaxpr))


def at_element(payload: Sequence[Any], shape: Sequence[int], element: Any) -> list[Any]:
    """Each value at a condition's failing entry. One of another shape gives its least and largest entries."""

    def pick(x: Any) -> Any:
        rank = jnp.ndim(x)
        fits = rank <= len(shape) and all(n in (1, m) for n, m in zip(jnp.shape(x)[::-1], shape[::-1]))
        if fits and all(shape):
            x = jnp.asarray(x)
            for axis in reversed(range(x.ndim)):  # its axes are the condition's last ones
                x = take(x, element[axis + len(shape) - rank] if x.shape[axis] > 1 else 0, axis)
            return x
        return jnp.stack([jnp.min(x.real), jnp.max(x.real)]) if jnp.size(x) else jnp.zeros(0)

    return [pick(x) for x in payload]


def check_finding(alarm: Any, frames: Sequence[Frame], index: Any, lanes: int, values: Sequence[Any]) -> Finding:
    """`alarm` has the check's `message`, and the `labels` of its values."""
    index, arrays = [int(i) for i in np.asarray(index)], [np.asarray(value) for value in values]
    shown = [
        f"{label} = {show(x)}" if not x.ndim else f"{label} from {' to '.join(map(show, x))}"
        for label, x in zip(alarm.labels, arrays)
    ]
    stored = {label: [number(v) for v in x] if x.ndim else number(x) for label, x in zip(alarm.labels, arrays)}
    cause = f"The condition is false{at(index[lanes:])}" + (f", where {', '.join(shown)}." if shown else ".")
    details = {"message": alarm.message, "element": index[lanes:], "values": stored}
    fields = {"phase": "forward", "operation": alarm.operation, "frames": list(frames), "batch_index": index[:lanes]}
    return Finding("check", cause, title=f"Check failed: {alarm.message}", details=details, **fields)


def _is_branch_merge(node: Node) -> bool:
    """Whether this is the `select_n` with which a vmapped `cond` or `switch` picks each lane's branch."""
    if node.name != "select_n":
        return False
    return node.site.operation.rsplit(".", 1)[-1] in ("cond", "switch") or any(
        code.co_filename.endswith("conditionals.py")
        for code, _ in compat.raw_frames(node.site.eqn.source_info.traceback)
    )


def _branch_guards(graph: Graph, start: Node) -> list[tuple[int, int]]:
    """For a check in a vmapped branch: the slots that hold each lane's choice, each with the choice that keeps it."""
    slots, guards = start.outs[:-1], []
    before = {id(node) for node in graph.nodes[: next(i for i, node in enumerate(graph.nodes) if node is start)]}
    while True:
        # The merge of a later cond is passed through: the lanes' choice is made after the check.
        def chooser(node: Node) -> int | None:
            if not _is_branch_merge(node):
                return None
            slot = node.ins[0]
            while (
                len(made := graph.producers.get(slot, ())) == 1 and made[0].name in MOVES and id(made[0]) not in before
            ):
                slot = made[0].ins[0]
            return slot if all(id(maker) in before for maker in graph.producers.get(slot, ())[:1]) else None

        passable = lambda node: not node.site.transposed and chooser(node) is None
        reached = graph.downstream(slots, passable)
        merges = [
            node
            for node in graph.search(slots, True, passable)
            if chooser(node) is not None and not node.site.transposed
        ]
        choices = {(chooser(node), i) for node in merges for i, slot in enumerate(node.ins[1:]) if slot in reached}
        if len(choices) != 1 or not reached.isdisjoint(graph.outputs):
            return guards
        guards += [(slot, choice) for slot, choice in choices if slot is not None]
        slots = tuple(slot for node in merges for slot in node.outs)


class Invariants:
    """A program with its checks taken out of the control flow, so that they come back as data."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self.jaxpr, self.graph = jaxpr, Graph(jaxpr, SEALED)
        self.nodes = [node for node in self.graph.nodes if not node.link and is_check(node.site)]
        self.guards = {
            node.site.path: _branch_guards(self.graph, node) if node.site.eqn.params["levels"] else []
            for node in self.nodes
        }

    def _run(self, values: Sequence[Any], record: Any, state: dict[Path, Any]) -> tuple[list[Any], Any]:
        graph = self.graph
        needed = {slot for guards in self.guards.values() for slot, _ in guards}
        known = {
            slot: value for slot, value in [*zip(graph.inputs, values), *graph.constants.items()] if slot in needed
        }
        makers = {node.site.path: node for slot in needed for node in graph.producers.get(slot, ()) if not node.link}

        def keep(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
            outs = interpreter.default(site, args)
            known.update(zip(makers[site.path].outs, outs))
            return outs

        def hoist(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
            count = site.eqn.params["count"]
            flag = jnp.asarray(args[count])
            taken = [known[slot] == choice for slot, choice in self.guards[site.path] if slot in known]
            for mask in [*taken, *interpreter.running]:
                lanes = jnp.shape(mask)
                while lanes[-1:] == (1,) and flag.shape[: len(lanes)] != lanes:
                    lanes = lanes[:-1]
                if flag.shape[: len(lanes)] == lanes:
                    flag &= jnp.reshape(mask, lanes + (1,) * (flag.ndim - len(lanes)))
            record(interpreter, site, flag, args[count + 1 :])
            return args[: count + 1]

        def choose(site: Site) -> Any:
            return hoist if site.path in self.guards else keep if site.path in makers else None

        interpreter = Interpreter(self.jaxpr, choose, sealed=True)
        interpreter.state = state
        return interpreter(*values), interpreter.state

    def __call__(self, *values: Any) -> list[Any]:
        """The program's outputs, and after them whether any check failed."""
        if not self.nodes:
            return [*evaluate(self.jaxpr, values), jnp.zeros((), bool)]

        def record(interpreter: Interpreter, site: Site, flag: Any, payload: Any) -> None:
            interpreter.state[()] = interpreter.state[()] | jnp.any(flag)

        outs, state = self._run(values, record, {(): _false_like(values)})
        return [*outs, state[()]]

    def findings(self, values: Sequence[Any]) -> list[Finding]:
        """The first failure of each check, the earliest first."""

        def failure(site: Site, flag: Any, payload: Any, iterations: Any, clock: Any) -> Any:
            levels = site.eqn.params["levels"]
            index, payload = first_failure(flag, payload, levels)
            shown = at_element(payload, flag.shape[len(levels) :], index[len(levels) :])
            return jnp.any(flag), jnp.asarray([clock, *iterations], jnp.int32), index, shown

        def record(interpreter: Interpreter, site: Site, flag: Any, payload: Any) -> None:
            state = interpreter.state
            old, new = state[site.path], failure(site, flag, payload, interpreter.iterations, state[()])
            state[site.path] = jax.tree.map(lambda a, b: jnp.where(old[0], a, b), old, new)
            state[()] = state[()] + jnp.any(flag).astype(jnp.int32)

        def run(*values: Any) -> Any:
            state: dict[Path, Any] = {(): jnp.int32(0)}
            for site in (node.site for node in self.nodes):
                avals: list[Any] = [var.aval for var in site.eqn.invars[site.eqn.params["count"] :]]
                flag, *payload = (jnp.zeros(aval.shape, aval.dtype) for aval in avals)
                state[site.path] = failure(site, flag, payload, [0] * sum(s.name in LOOPS for s in site.lineage), 0)
            return self._run(values, record, state)[1]

        state, found = jax.device_get(jax.jit(run)(*values)), []
        for site in (node.site for node in self.nodes):
            failed, (clock, *iterations), index, shown = state[site.path]
            if failed:
                params = site.eqn.params
                finding = check_finding(params["alarm"], site.frames, index, len(params["levels"]), shown)
                finding.iterations = [int(i) for i in iterations]
                axes = vmap_levels(site)
                if any(axes) and len(axes) == len(finding.batch_index):
                    finding.details["shard"] = {axis: i for axis, i in zip(axes, finding.batch_index) if axis}
                    finding.batch_index = [i for axis, i in zip(axes, finding.batch_index) if not axis]
                found.append((int(clock), finding))
        return [finding for _, finding in sorted(found, key=lambda pair: pair[0])]


def failed_checks(subject: Subject) -> list[Finding]:
    replay = Replay(subject, False, quiet=lambda site: None if is_check(site) else quiet_rule(site))
    return Invariants(replay.jaxpr).findings(replay.values)


def _false_like(values: Sequence[Any]) -> Any:
    """False, typed as varying over the mesh axes that any of the values vary over."""
    axes = frozenset().union(*map(compat.varying_axes, values))
    return lax.pcast(jnp.zeros((), bool), tuple(axes), to="varying") if axes else jnp.zeros((), bool)

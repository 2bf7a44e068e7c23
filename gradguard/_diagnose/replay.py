"""The step under diagnosis, and the programs that replay it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import AxisType, NamedSharding

from .._program import compat, local
from .._program.bounded import Bounded, Runaway, count_iterations
from .._program.callbacks import with_gated_callbacks
from .._program.calls import Traced, lower
from .._program.derivative import present, pull_back, value_and_grads, with_gaps
from .._program.devices import uncommitted
from .._program.finiteness import FINITE, INF, to_host, worst
from .._program.graph import Graph, is_inexact
from .._program.interpreter import Choose, Interpreter, Rule, may_run_user_code
from .._program.sites import CONTROL, CUSTOM, Site, all_sites, binders
from .._program.tape import Plan, Tape
from .._report import Frame

HEAVY_BYTES = 256 << 20
MAX_COMPILED = 700  # operations
UNNAMED = "a closed-over"


@dataclass(frozen=True)
class Subject:
    """A call that may have a fault.

    Attributes:
        watched: For each output that is checked, the worst grade that it may have.
        moving: The inputs that are differentiated.
        cotangents: Those of the floating-point outputs, with None for one that isn't differentiated. Without them, the
            first output is a loss.
        callers: The user's frames around the call.
        mesh: The abstract mesh that the call was traced under. For each manual axis, the values have a leading axis.
        shardings: How each input was sharded, if the values no longer say.
    """

    traced: Traced
    watched: dict[int, int] = field(default_factory=lambda: {0: FINITE})
    moving: Sequence[int] = ()
    cotangents: Sequence[Any] | None = None
    callers: Sequence[Frame] = ()
    mesh: Any = None
    shardings: Sequence[Any] | None = None

    @property
    def leaves(self) -> list[str]:
        return [self.input_name(i) for i in self.moving]

    @property
    def is_loss(self) -> bool:
        """Whether the only output that is watched is a real scalar."""
        if len(self.watched) != 1:
            return False
        aval: Any = self.traced.jaxpr.outvars[next(iter(self.watched))].aval
        return not aval.shape and jnp.issubdtype(aval.dtype, jnp.floating)

    def input_name(self, i: int) -> str:
        aval: Any = binders(self.traced.jaxpr)[i].aval
        return self.traced.names[i] or f"{UNNAMED} {aval.dtype} array of shape {aval.shape}"

    def output_name(self, i: int) -> str:
        return "the loss" if self.is_loss and self.moving else f"output{self.traced.layout.paths[i]}"

    def on(self, values: Sequence[Any]) -> "Subject":
        return dataclasses.replace(self, traced=self.traced.on(values))


def _own_lines(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    """The `jit` keeps the line of the call, while the rule's equations get their own."""

    def rule_call(*args: Any) -> list[Any]:
        return compat.bind(site.eqn, args, **compat.rules_with_own_lines(site.eqn))

    return jax.jit(rule_call)(*args)


def _line_keeper(site: Site) -> Rule | None:
    """The rule that a site needs, if any, for its derivative to be credited to the right line."""
    if may_run_user_code(site.eqn):
        return _own_lines
    # Differentiation hides foreign lines among true ones, and makes those of a lone custom call look foreign. Any rule
    # makes the interpreter trace the enclosing body again, with just the lines that can be trusted.
    doubtful = site.has_a_rules_line or (site.name in CUSTOM and site.holder and len(site.holder.eqns) == 1)
    return Interpreter.default if doubtful and not site.in_array_function else None


def _shape_of(aval: Any) -> jax.ShapeDtypeStruct:
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def on_automatic_mesh(value: Any) -> Any:
    sharding = getattr(value, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, jax.sharding.Mesh):
        return value
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    shards = [shard.data for shard in value.addressable_shards]
    return jax.make_array_from_single_device_arrays(value.shape, NamedSharding(mesh, sharding.spec), shards)


def _whole_mesh(fun: Callable[..., list[Any]], avals: Sequence[Any], mesh: Any) -> tuple[Any, list[Any], Any]:
    """A function that was traced inside a `shard_map`, as one of every shard's values; their shapes; its mesh."""
    axes = tuple(mesh.manual_axes)
    outer = mesh.update(axis_types=tuple(AxisType.Auto if t == AxisType.Manual else t for t in mesh.axis_types))
    varying = [aval.manual_axis_type.varying for aval in avals]
    typed = any(varying)
    specs = [jax.P(*(axis if axis in mine or not typed else None for axis in axes)) for mine in varying]

    def shard(*blocks: Any) -> list[Any]:
        return [jnp.expand_dims(x, range(len(axes))) for x in fun(*(block[(0,) * len(axes)] for block in blocks))]

    mapped = jax.shard_map(
        shard, mesh=outer, in_specs=tuple(specs), out_specs=jax.P(*axes), axis_names=set(axes), check_vma=typed
    )
    sizes = tuple(mesh.shape[axis] for axis in axes)
    return mapped, [jax.ShapeDtypeStruct((*sizes, *aval.shape), aval.dtype) for aval in avals], outer


class Replay:
    """A program of plain primitives that gives a subject's outputs and then, with `gradient`, its gradients.

    Args:
        patch: Rules for equations of the user's function, applied before it is differentiated.
        afterwards: Turns the finished program into another with the same inputs and outputs.
        quiet: Rules that take out side effects.
    """

    def __init__(
        self,
        subject: Subject,
        gradient: bool,
        patch: Choose = lambda site: None,
        afterwards: Callable[[core.Jaxpr], Callable[..., list[Any]]] | None = None,
        quiet: Choose = local.quiet_rule,
    ) -> None:
        self.subject, self.gradient = subject, gradient
        self._iterations: int | None = None
        traced = subject.traced
        self.count = len(traced.jaxpr.outvars)
        cotangents = list(subject.cotangents or ()) if gradient else []
        self.values = [on_automatic_mesh(value) for value in [*traced.values, *present(cotangents)]]
        self.given = len(self.values)
        avals: list[Any] = [var.aval for var in binders(traced.jaxpr)]
        if any(isinstance(aval, jax.core.ShapedArray) and aval.sharding.spec.unreduced for aval in avals):
            raise local.NotReplayable("an argument is unreduced, and only its sum was kept. Put the check further in")
        floats = [var.aval for var in traced.jaxpr.outvars if is_inexact(var.aval)]
        avals += [aval for aval, ct in zip(floats, cotangents) if ct is not None]

        def choose(site: Site) -> Any:
            return quiet(site) or patch(site) or (_line_keeper(site) if gradient else None)

        fun, mesh = self._function(Interpreter(traced.jaxpr, choose, sealed=True)), subject.mesh
        if mesh is not None and mesh.manual_axes:
            fun, shapes, mesh = _whole_mesh(fun, avals, mesh)
        else:
            shapes = list(map(_shape_of, avals))
        with contextlib.nullcontext() if mesh is None or mesh.empty else jax.sharding.use_abstract_mesh(mesh):
            self.jaxpr, consts = lower(fun, shapes)
        # A derivative rule may have closed over an array on another device than the replay's.
        self.values = [*(on_automatic_mesh(uncommitted(const)) for const in consts), *self.values]
        if local.uses_mesh(self.jaxpr):
            self._rewrite(local.on_one_device(self.jaxpr, quiet))
        elif any(map(quiet, all_sites(self.jaxpr))):
            self._rewrite(Interpreter(self.jaxpr, quiet))
        if afterwards:
            self._rewrite(afterwards(self.jaxpr))
        self.jaxpr = with_gated_callbacks(self.jaxpr)

    def _function(self, forward: Interpreter) -> Callable[..., list[Any]]:
        subject = self.subject

        def with_loss(*values: Any) -> list[Any]:
            outs, grads = value_and_grads(forward, subject.moving)(*values)
            return [*outs, *grads]

        def with_cotangents(*args: Any) -> list[Any]:
            values, cts = args[: len(subject.traced.values)], args[len(subject.traced.values) :]
            outs, grads = pull_back(forward, values, subject.moving, with_gaps(subject.cotangents or (), cts))
            return [*outs, *grads]

        return forward if not self.gradient else with_loss if subject.cotangents is None else with_cotangents

    @property
    def input_shapes(self) -> list[jax.ShapeDtypeStruct]:
        avals: list[Any] = [var.aval for var in binders(self.jaxpr)]
        return [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals]

    def _rewrite(self, fun: Callable[..., list[Any]]) -> None:
        self.jaxpr, consts = lower(fun, self.input_shapes)
        self.values = [*consts, *self.values]

    def input_name(self, position: int) -> str | None:
        """The user's name for an input of the program, or None for a constant that it holds itself."""
        i = position - (len(self.values) - self.given)
        if i >= len(self.subject.traced.values):
            return "the gradient that comes back from the caller"
        return self.subject.input_name(i) if i >= 0 else None

    @cached_property
    def graph(self) -> Graph:
        """The whole program, seen through its control flow."""
        return Graph(self.jaxpr)

    def iterations(self) -> int:
        """How many its `while` loops take, all together. Ask only a replay of the user's own values."""
        if self._iterations is None:
            self._iterations = int(count_iterations(self.jaxpr, self.values))
        return self._iterations

    @property
    def heavy(self) -> bool:
        """Whether its loops stack up so much state that it should be run only if there is no other way."""
        stacked: list[Any] = [v.aval for site in all_sites(self.jaxpr) if site.name == "scan" for v in site.eqn.outvars]
        return sum(aval.size * aval.dtype.itemsize for aval in stacked) > HEAVY_BYTES

    @cached_property
    def primal(self) -> set[tuple[int, ...]]:
        """The paths of the equations that the function's value depends on, as against only its derivative."""
        graph = self.graph
        roots = graph.outputs[: self.count]
        if not self.gradient:  # a whole train step may compute its loss and drop it
            ends = (
                s for node in graph.nodes if not node.site.transposed for s in node.outs if s not in graph.consumers
            )
            roots = [*roots, *(slot for slot in ends if not graph.avals[slot].shape)]
        forward = [
            node.site
            for node in graph.search(roots, False, lambda n: not n.site.transposed)
            if not node.site.transposed
        ]
        # A checkpointed value that is computed again is still the value.
        made = {(site.name, site.line) for site in forward}
        again = (n.site for n in graph.nodes if "rematted_computation" in n.site.transforms)
        return {site.path for site in [*forward, *(site for site in again if (site.name, site.line) in made)]}


class Experiment:
    """A changed replay, with its loops bounded by those of the `original`. A call raises Runaway if it is cut short.

    It gives the outputs at the positions `wanted`.
    """

    def __init__(self, jaxpr: core.Jaxpr, original: Replay, wanted: Sequence[int], compiled: bool) -> None:
        self._program, self._original = Bounded(jaxpr), original
        self.may_run_away = self._program.may_run_away

        def run(allowance: Any, *values: Any) -> tuple[list[Any], Any]:
            outs, finished = self._program(allowance, *values)
            return [outs[i] for i in wanted], finished

        self._run = jax.jit(run) if compiled else run

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        # Counting the original's iterations compiles one more program, and most runs end on their spare ones alone.
        outs, finished = self._run(self._program.allowance(0), *values)
        if not finished:
            outs, finished = self._run(self._program.allowance(self._original.iterations()), *values)
        if not finished:
            raise Runaway
        return outs


class Run:
    """A replay, run. Small programs are compiled whole, and so round as under `jit`; large ones go op by op.

    Args:
        original: For a replay that changes values, the unchanged one. If this one runs away, Runaway is raised.

    Attributes:
        allowed: The worst grade that each of the checked outputs may have.
    """

    def __init__(self, replay: Replay, compiled: bool = False, original: Replay | None = None) -> None:
        self.replay, self.original = replay, original or replay
        gradients = range(replay.count, len(replay.jaxpr.outvars))
        self.allowed = dict(replay.subject.watched) | dict.fromkeys(gradients, FINITE)
        self.compiled = compiled or len(replay.graph.nodes) <= MAX_COMPILED
        self._tape: Tape | None = None
        experiment = original and Experiment(replay.jaxpr, original, list(self.allowed), self.compiled)
        if experiment and experiment.may_run_away:
            outs = experiment(replay.values)
        elif self.compiled:
            pick = lambda outs: [outs[i] for i in self.allowed]
            outs = jax.jit(lambda *values: pick(Interpreter(replay.jaxpr, lambda site: None)(*values)))(*replay.values)
        else:
            self._tape = tape = self._record(list(self.allowed), False)
            outs = [tape.value(tape.graph.outputs[i]) for i in self.allowed]
        self._outputs = dict(zip(self.allowed, outs))
        self.bad = [i for i, allowed in self.allowed.items() if worst(self._outputs[i]) > allowed]

    def _record(self, outputs: Sequence[int], fused: bool) -> Tape:
        graph = Graph(self.replay.jaxpr, CONTROL)
        return Tape(Plan(graph, [graph.outputs[i] for i in outputs], fused), self.replay.values)

    def tapes(self, outputs: Sequence[int]) -> Iterator[Tape]:
        """Records of how some outputs came about. Rounding may differ between them, so a fault may show in only one."""
        yield self._tape or self._record(outputs, self.compiled)
        yield self._record(outputs, not self.compiled)

    def output(self, i: int) -> np.ndarray:
        return to_host(self._outputs[i])

    def bad_entries(self, i: int) -> np.ndarray:
        return np.isnan(self.output(i)) if self.allowed[i] == INF else ~np.isfinite(self.output(i))

    @property
    def loss(self) -> float | None:
        subject = self.replay.subject
        return float(np.mean(self.output(next(iter(subject.watched))))) if subject.is_loss else None

    @property
    def gradients(self) -> list[np.ndarray]:
        return [self.output(i) for i in self.allowed if i >= self.replay.count]

"""The program that replays a step: plain primitives, with no mesh and no side effects, each at the user's line.

For `loss(w, x)`, differentiated with respect to `w`:

    Replay(subject, gradient=False)   # (constants..., w, x) -> (loss,)
    Replay(subject, gradient=True)    # (constants..., w, x) -> (loss, gradient of w)

Within one replay, an equation is known by its site's `path`. Across replays, which may be differentiated or patched, it
is known by its `EquationId`.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.core
from jax.extend import core

from .._calls.subject import Subject
from .._jax.arrays import is_inexact, shape_and_dtype
from .._jax.custom_rules import rules_with_own_lines
from .._jax.equations import bind
from .._jax.meshes import under_mesh
from .._jax.tracebacks import RECOMPUTED
from .._jaxpr.compile.footprint import total_bytes, work_of
from .._jaxpr.devices import uncommitted
from .._jaxpr.flat import lower, present, pull_back, value_and_grads, with_gaps
from .._jaxpr.graph import Graph, Node
from .._jaxpr.interpreter import Choose, Interpreter, Rule, may_run_user_code, no_rule
from .._jaxpr.rewrite import one_device
from .._jaxpr.rewrite.callbacks import with_exit_barrier
from .._jaxpr.rewrite.side_effects import NotReplayable, quiet_rule
from .._jaxpr.sites import CONTROL, CUSTOM, Path, Site, all_sites, binders
from .._report import Frame
from .bounded import count_iterations
from .meshes import FlatFunction, on_automatic_mesh, traceable
from .solver_nan import WithSolverNan

# A gradient keeps the values of every iteration of a scan. Above this, the value alone is replayed where that will do.
HEAVY_BYTES = 256 << 20
MAX_LAYERS = 128  # a scan up to this length is treated like layers that are written out
# Above this much work, a run takes a tenth of a second on a CPU. A diagnosis would make dozens.
LARGE_WORK = 30_000_000


class EquationId(NamedTuple):
    """What stays the same for an equation when its program is traced again: its primitive, and the user's stack."""

    primitive: str
    frames: tuple[Frame, ...]

    @staticmethod
    def of(site: Site) -> "EquationId":
        return EquationId(site.name, tuple(site.frames))


def expression_of(site: Site) -> Frame | None:
    """The expression in the user's source that an equation comes from. Its derivative's equations have the same."""
    return site.frames[0] if site.frames else None


def replay_arguments(subject: Subject, gradient: bool) -> list[Any]:
    """The inputs of a replay that follow its constants."""
    cotangents = present(subject.cotangents or ()) if gradient else []
    return [on_automatic_mesh(value) for value in [*subject.traced.values, *cotangents]]


class Replay:
    """A program that gives a subject's outputs and then, with `gradient`, its gradients.

    Args:
        before: Interpreter rules for equations of the user's function, applied before it is differentiated.
        after: Turns the finished program into another with the same inputs and outputs.
        quiet: Interpreter rules that take out side effects.

    Attributes:
        constants: The program's first inputs, which tracing has added.
        output_count: The number of the user's outputs, which come before the gradients.
    """

    def __init__(
        self,
        subject: Subject,
        gradient: bool,
        before: Choose = no_rule,
        after: Callable[[core.Jaxpr], FlatFunction] | None = None,
        quiet: Choose = quiet_rule,
    ) -> None:
        self.subject, self.gradient = subject, gradient
        self.output_count = len(subject.traced.jaxpr.outvars)
        self._arguments = replay_arguments(subject, gradient)

        def choose(site: Site) -> Rule | None:
            return quiet(site) or before(site) or (_rule_to_keep_lines(site) if gradient else None)

        forward = Interpreter(subject.traced.jaxpr, choose, sealed=True)
        fun, shapes, mesh = traceable(self._differentiated(forward), self._argument_types(), subject.mesh)
        with contextlib.nullcontext() if mesh is None else under_mesh(mesh):
            self.jaxpr, consts = lower(fun, shapes)
        # A derivative rule may have closed over an array on another device than the replay's.
        self.constants = [on_automatic_mesh(uncommitted(const)) for const in consts]

        # Shardings and side effects inside derivative rules show only now.
        if one_device.uses_mesh(self.jaxpr):
            self._rewrite(one_device.on_one_device(self.jaxpr, quiet))
        elif any(map(quiet, all_sites(self.jaxpr))):
            self._rewrite(Interpreter(self.jaxpr, quiet))
        if subject.failed_call is not None:
            self._rewrite(WithSolverNan(self.jaxpr, subject.failed_call, self.output_count if gradient else 0).outputs)
        if after:
            self._rewrite(after(self.jaxpr))
        self.jaxpr = with_exit_barrier(self.jaxpr)

    def _argument_types(self) -> list[Any]:
        jaxpr, cotangents = self.subject.traced.jaxpr, self.subject.cotangents
        avals = [var.aval for var in binders(jaxpr)]
        if any(isinstance(aval, jax.core.ShapedArray) and aval.sharding.spec.unreduced for aval in avals):
            raise NotReplayable("an argument is unreduced, and only its sum was kept. Put the check further in")
        if self.gradient and cotangents:
            floats = [var.aval for var in jaxpr.outvars if is_inexact(var.aval)]
            avals += [aval for aval, cotangent in zip(floats, cotangents) if cotangent is not None]
        return avals

    def _differentiated(self, forward: Interpreter) -> FlatFunction:
        subject = self.subject

        def from_loss(*values: Any) -> list[Any]:
            outs, grads = value_and_grads(forward, subject.wrt)(*values)
            return [*outs, *grads]

        def from_cotangents(*args: Any) -> list[Any]:
            count = len(subject.traced.values)
            cotangents = with_gaps(subject.cotangents or (), args[count:])
            outs, grads = pull_back(forward, args[:count], subject.wrt, cotangents)
            return [*outs, *grads]

        if not self.gradient:
            return forward
        return from_loss if subject.cotangents is None else from_cotangents

    def _rewrite(self, fun: FlatFunction) -> None:
        self.jaxpr, consts = lower(fun, self.input_shapes)
        self.constants = [*consts, *self.constants]

    @property
    def values(self) -> list[Any]:
        """All inputs of the program, as they were in the failing step."""
        return [*self.constants, *self._arguments]

    def on(self, values: Sequence[Any]) -> "Replay":
        """The same program, with other `values`."""
        other = copy.copy(self)
        other._arguments = list(values[len(self.constants) :])
        other.subject = self.subject.on(other._arguments[: len(self.subject.traced.values)])
        return other

    @property
    def input_shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [shape_and_dtype(var.aval) for var in binders(self.jaxpr)]

    def input_name(self, position: int) -> str | None:
        """The user's name for an input of the program, or None for a constant that it holds itself."""
        i = position - len(self.constants)
        if i < 0:
            return None
        if i >= len(self.subject.traced.values):
            return "the gradient that comes back from the caller"
        return self.subject.input_name(i)

    def is_passed_in(self, position: int) -> bool:
        """Whether an input is an argument, or an array that the function closes over under a known name."""
        i, names = position - len(self.constants), self.subject.traced.names
        return i >= len(names) or (i >= 0 and bool(names[i]))

    @cached_property
    def graph(self) -> Graph:
        """The whole program, seen through its control flow."""
        return Graph(self.jaxpr)

    @cached_property
    def top_level_graph(self) -> Graph:
        """The same, with each loop and branch as a single operation."""
        has_control_flow = any(node.site.name in CONTROL for node in self.graph.nodes)
        return Graph(self.jaxpr, CONTROL) if has_control_flow else self.graph

    @cached_property
    def iterations(self) -> int:
        """How many iterations its `while` loops take together. Don't ask a changed replay, which may never end."""
        return int(count_iterations(self.jaxpr, self.values))

    @property
    def is_heavy(self) -> bool:
        """Whether its long scans stack up so many bytes that it should be run only if there is no other way."""
        scans = [
            site for site in all_sites(self.jaxpr) if site.name == "scan" and site.eqn.params["length"] > MAX_LAYERS
        ]
        return total_bytes(var for site in scans for var in site.eqn.outvars) > HEAVY_BYTES

    @cached_property
    def is_large(self) -> bool:
        """Whether it takes so long to run that an experiment had better run only the part that it is about."""
        return work_of(self.jaxpr) > LARGE_WORK

    def is_primal(self, site: Site) -> bool:
        """Whether the function's value depends on an equation, as against only its derivative."""
        return site.path in self._primal_paths

    def primal_nodes_of(self, expression: Frame | None) -> Iterator[Node]:
        """The operations with which an expression computes its value."""
        for node in self.graph.nodes:
            if self.is_primal(node.site) and expression_of(node.site) == expression:
                yield node

    @cached_property
    def _primal_paths(self) -> set[Path]:
        graph = self.graph

        def is_forward(node: Node) -> bool:
            return not node.site.transposed

        results = graph.outputs[: self.output_count]
        if not self.gradient:  # a whole train step may compute its loss and drop it
            for node in filter(is_forward, graph.nodes):
                results += [slot for slot in node.outs if slot not in graph.consumers and not graph.avals[slot].shape]
        sites = [node.site for node in graph.search(results, False, is_forward) if is_forward(node)]

        # A checkpointed value that is computed again in the backward pass is still the value.
        computed = {(site.name, site.line) for site in sites}
        for node in graph.nodes:
            if RECOMPUTED in node.site.transforms and (node.site.name, node.site.line) in computed:
                sites.append(node.site)
        return {site.path for site in sites}


def _rule_to_keep_lines(site: Site) -> Rule | None:
    """The rule that a site needs, if any, for its derivative to be credited to the right line."""
    if may_run_user_code(site.eqn):
        return _with_own_lines
    # JAX caches traces, so an equation may carry the line of another caller (see `_source/cached_lines.py`). That can
    # be told before differentiation, but not after it. Giving the site any rule makes the interpreter trace the
    # enclosing body again, with just the lines that can be trusted.
    is_lone_custom_call = site.name in CUSTOM and site.holder is not None and len(site.holder.eqns) == 1
    if (site.has_a_rules_line or is_lone_custom_call) and not site.in_array_function:
        return Interpreter.default
    return None


def _with_own_lines(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    """Evaluate a custom call inside a `jit`, which keeps the call's line while the rule's equations get their own."""

    def rule_call(*args: Any) -> list[Any]:
        return bind(site.eqn, args, **rules_with_own_lines(site.eqn))

    return jax.jit(rule_call)(*args)

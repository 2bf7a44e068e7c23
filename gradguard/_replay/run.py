"""A replay, run: either compiled as a whole, or one operation at a time.

Compiled, it rounds as the user's `jit` does, but takes as long to compile. One operation at a time, a deep model costs
no more to compile than one of its layers, and a patched replay compiles and computes only what the patch changes.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend import core

from .._jaxpr.compile.executables import shared_jit
from .._jaxpr.finiteness import FINITE, INF, Finiteness, to_host, worst
from .._jaxpr.graph import Graph
from .._jaxpr.sites import CONTROL
from .bounded import Bounded, Runaway
from .replay import Replay
from .reuse import reusable_values
from .tape import Plan, Tape

# Up to this many operations, compiling takes about a second on a CPU. That is worth it to see what `jit` sees.
MAX_COMPILED = 700


def is_quick_to_compile(replay: Replay) -> bool:
    return len(replay.graph.nodes) <= MAX_COMPILED


class Experiment:
    """A changed program, whose loops are bounded by those of the `original`.

    A call gives the outputs at the positions `wanted`, or raises Runaway if it had to be cut short.
    """

    def __init__(self, jaxpr: core.Jaxpr, original: Replay, wanted: Sequence[int], compiled: bool) -> None:
        self._program, self._original = Bounded(jaxpr), original
        self._plan = None
        if not compiled and not self._program.may_run_away:
            self._plan = _plan(Graph(jaxpr, CONTROL), wanted, fused=False)

        def run(allowance: jax.Array, *values: Any) -> tuple[list[jax.Array], jax.Array]:
            outs, finished = self._program(allowance, *values)
            return [outs[i] for i in wanted], finished

        self._run = shared_jit(run) if compiled else run

    def __call__(self, values: Sequence[Any], tape: Tape | None = None) -> list[Any]:
        """What a `tape` of the original has kept isn't computed again, unless the program is compiled as a whole."""
        if self._plan:
            return self._plan.results(values, reusable_values(tape, self._plan.graph, values) if tape else None)
        # Counting the original's iterations compiles one more program, and most runs end on their spare ones alone.
        outs, finished = self._run(self._program.allowance(0), *values)
        if not finished:
            outs, finished = self._run(self._program.allowance(self._original.iterations), *values)
        if not finished:
            raise Runaway
        return outs


def _plan(graph: Graph, outputs: Sequence[int], fused: bool) -> Plan:
    return Plan(graph, [graph.outputs[i] for i in outputs], fused)


def _compiled_whole(jaxpr: core.Jaxpr, wanted: Sequence[int]) -> Callable[[Sequence[Any]], list[Any]]:
    def whole(values: Sequence[Any]) -> list[jax.Array]:
        outs = jax.core.eval_jaxpr(jaxpr, values[:closed_over], *values[closed_over:])
        return [outs[i] for i in wanted]

    closed_over = len(jaxpr.constvars)
    return shared_jit(whole)


class Run:
    """The results of a replay. Outputs are known by their position, and the gradients follow the user's own.

    Args:
        compiled: By default, only a small program is.
        original: For a replay that changes values, the unchanged run. If this one runs away, Runaway is raised.

    Attributes:
        allowed: The worst that each of the checked outputs may be.
        bad: The outputs that are worse than that.
    """

    def __init__(self, replay: Replay, compiled: bool | None = None, original: "Run | None" = None) -> None:
        self.replay, self.original = replay, original
        self.compiled = is_quick_to_compile(replay) if compiled is None else compiled
        gradients = range(replay.output_count, len(replay.jaxpr.outvars))
        self.allowed: dict[int, Finiteness] = replay.subject.watched | dict.fromkeys(gradients, FINITE)
        self._tape: Tape | None = None
        self._keep(self._compute(list(self.allowed)))

    def _keep(self, outputs: Sequence[Any]) -> None:
        self._outputs = dict(zip(self.allowed, outputs))
        self.bad = [i for i, allowed in self.allowed.items() if worst(self._outputs[i]) > allowed]

    def on(self, values: Sequence[Any]) -> "Run":
        """The same program on other inputs, without tracing it again. Raises Runaway if a loop then doesn't end."""
        outputs = self._for_other_inputs(values)
        other = copy.copy(self)
        other.replay, other._tape = self.replay.on(values), None
        other._keep(outputs)
        return other

    @cached_property
    def _for_other_inputs(self) -> Callable[[Sequence[Any]], list[Any]]:
        may_run_away = Bounded(self.replay.jaxpr).may_run_away
        if self.compiled and not self.original and not may_run_away:
            return _compiled_whole(self.replay.jaxpr, list(self.allowed))
        # A bounded loop that isn't compiled as a whole would be compiled again at every call.
        own = (self.original or self).replay
        return Experiment(self.replay.jaxpr, own, list(self.allowed), self.compiled or may_run_away)

    def _compute(self, wanted: list[int]) -> list[Any]:
        replay = self.replay
        if original := self.original:  # it is mostly finite, and then nobody asks for its tape
            return Experiment(replay.jaxpr, original.replay, wanted, self.compiled)(replay.values, original._tape)
        if self.compiled:
            return _compiled_whole(replay.jaxpr, wanted)(replay.values)
        tape = self._tape = self._record(wanted, fused=False)
        return [tape.value(tape.graph.outputs[i]) for i in wanted]

    def _record(self, outputs: Sequence[int], fused: bool) -> Tape:
        return Tape(_plan(self.replay.top_level_graph, outputs, fused), self.replay.values)

    def drop_tape(self) -> None:
        """Free the values of a run that has no NaN to be traced."""
        self._tape = None

    def tapes(self, outputs: Sequence[int]) -> Iterator[Tape]:
        """Records of how some outputs came about. Rounding may differ between them, so a fault may show in only one."""
        yield self._tape or self._record(outputs, fused=self.compiled)
        yield self._record(outputs, fused=not self.compiled)

    def output(self, i: int) -> np.ndarray:
        return to_host(self._outputs[i])

    def bad_entries(self, i: int) -> np.ndarray:
        if self.allowed[i] == INF:
            return np.isnan(self.output(i))
        return ~np.isfinite(self.output(i))

    @property
    def bad_values(self) -> list[int]:
        """Those of the bad outputs that are the user's own, and not gradients."""
        return [i for i in self.bad if i < self.replay.output_count]

    @property
    def bad_leaves(self) -> list[str]:
        """The names of the leaves whose gradient is bad."""
        names, first = self.replay.subject.leaves, self.replay.output_count
        return [names[i - first] for i in self.bad if i >= first]

    @property
    def loss(self) -> float | None:
        subject = self.replay.subject
        if not subject.is_loss:
            return None
        (position,) = subject.watched
        return float(np.mean(self.output(position)))  # inside a `shard_map`, there is one for each shard

    @property
    def stored_gradients(self) -> list[Any]:
        """In their own dtypes, wherever they are."""
        return [self._outputs[i] for i in self.allowed if i >= self.replay.output_count]

    @property
    def gradients(self) -> list[np.ndarray]:
        return [self.output(i) for i in self.allowed if i >= self.replay.output_count]


def changed_run(run: Run, changed: Replay) -> Run | None:
    """A run of a changed replay, or None if it had to be cut short."""
    try:
        return Run(changed, run.compiled, run.original or run)
    except Runaway:
        return None

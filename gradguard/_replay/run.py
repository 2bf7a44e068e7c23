"""A replay that has been run: its outputs, which of them are not finite, and tapes of how they came about."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .._jaxpr.finiteness import FINITE, INF, Finiteness, to_host, worst
from .bounded import BoundedProgram, Runaway
from .replay import Replay
from .runner import Runner, is_quick_to_compile
from .sharded import HostArrays, in_parts, joined
from .tape import Plan, Tape


class Run:
    """The outputs of a replay, known by their positions. The function's own come first, and then the gradients.

    Args:
        compiled: Whether to compile it as a whole. By default, only a small program is.
        original: If this replay is a changed one, the run of the unchanged step. Its loops bound this one's, and
            Runaway is raised if they don't end in time.

    Attributes:
        allowed: For each output that is checked, whether it must be finite or may be infinite.
        bad: The positions of the outputs that are less finite than is allowed.
    """

    def __init__(self, replay: Replay, compiled: bool | None = None, original: "Run | None" = None) -> None:
        self.replay, self.original = replay, original
        self.compiled = is_quick_to_compile(len(replay.graph.nodes)) if compiled is None else compiled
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
    def _for_other_inputs(self) -> Runner:
        # A bounded loop that isn't compiled as a whole would be compiled again at every call.
        compiled = self.compiled or BoundedProgram(self.replay.jaxpr).may_run_away
        return Runner(self.replay.jaxpr, list(self.allowed), compiled, (self.original or self).replay)

    def _compute(self, wanted: list[int]) -> list[Any]:
        replay = self.replay
        if original := self.original:  # a changed step is mostly finite, and then nobody asks for its tape
            return Runner(replay.jaxpr, wanted, self.compiled, original.replay)(replay.values, original._tape)
        if self.compiled:
            return Runner(replay.jaxpr, wanted, compiled=True)(replay.values)
        tape = self._tape = self._record(wanted, fused=False)
        return [tape.value(tape.graph.outputs[i]) for i in wanted]

    def _record(self, outputs: Sequence[int], fused: bool) -> Tape:
        graph = self.replay.top_level_graph
        return Tape(Plan(graph, [graph.outputs[i] for i in outputs], fused), self.replay.values)

    def drop_tape(self) -> None:
        """Free the intermediate values, once it is clear that no NaN has to be followed back through them."""
        self._tape = None

    def drop_large_tape(self) -> None:
        """Free the intermediate values if they take much memory. A changed replay then computes them again."""
        if self._tape and self._tape.plan.is_large:
            self._tape = None

    def tapes(self, outputs: Sequence[int]) -> Iterator[Tape]:
        """Two tapes for some outputs, one compiled and one operation at a time, the one like this run first.

        They round differently, so a fault may show in only one.
        """
        yield self._tape or self._record(outputs, fused=self.compiled)
        yield self._record(outputs, fused=not self.compiled)

    def stored_output(self, i: int) -> Any:
        """An output in its own dtype. It may be on a device, or on several."""
        return self._outputs[i]

    def output(self, i: int) -> np.ndarray:
        return to_host(self._outputs[i])

    def bad_entries(self, i: int) -> np.ndarray:
        return joined(self.bad_entries_in_parts(i), np.shape(self._outputs[i]))

    def bad_entries_in_parts(self, i: int) -> Iterator[np.ndarray]:
        for (part,) in in_parts(self._outputs[i]):
            yield np.isnan(part) if self.allowed[i] == INF else ~np.isfinite(part)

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
        """The gradients in their own dtypes. They may be on a device."""
        return [self._outputs[i] for i in self.allowed if i >= self.replay.output_count]

    @property
    def gradients(self) -> Sequence[np.ndarray]:
        """The gradients as NumPy arrays."""
        return HostArrays(self.stored_gradients)


def changed_run(run: Run, changed: Replay) -> Run | None:
    """A run of a changed replay, or None if it had to be cut short."""
    try:
        return Run(changed, run.compiled, run.original or run)
    except Runaway:
        return None

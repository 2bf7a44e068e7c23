"""A program in which the NaN that made a solver give up reaches the outputs.

An adaptive solver rejects each step that has a NaN, until it runs out of steps. Its result is then an error, or an
infinity that it wrote itself, and no NaN leads from there back to the cause. So for each value that is handed to the
solver, such as the result of a vector field, the program keeps the first NaN that it held, and ends with

    outputs = where(the solver gave up, the NaN that was kept, outputs)

Following the NaN back from the outputs then leads to the operation and the step that made it.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from .._jax.arrays import is_inexact
from .._jax.tracebacks import call_with_own_lines
from .._jaxpr.graph import Node
from .._jaxpr.identify.kernels import is_foreign
from .._jaxpr.identify.library_errors import FIRST_ERROR, PastErrors, is_error_test
from .._jaxpr.interpreter import Interpreter, Rule
from .._jaxpr.sites import MOVES, Path, Site
from .._report import Frame

# A solver may meet a NaN in a step that is too long, and recover. That NaN is forgotten after this many finite values,
# or a quarter of all, which is about ten steps of a Runge-Kutta method.
FORGOTTEN_AFTER = 64


class _KeptNan(NamedTuple):
    """What is kept of one value that the solver gets again and again.

    Attributes:
        value: The first NaN or infinity since the value was last finite for a long time, or 0.
        since: How often the value has been finite after the latest bad one.
        visits: How often the solver has got it. This and `since` count only a value that differs from the one before:
            a solver that has shrunk its step to nothing in front of a NaN gets the same finite value for ever.
        total: The sum of the latest value, to tell whether the next one differs.
    """

    value: Any
    since: Any
    visits: Any
    total: Any

    @staticmethod
    def blank() -> "_KeptNan":
        return _KeptNan(jnp.float32(0), jnp.int32(0), jnp.int32(0), jnp.float32(0))

    def after(self, entry: Any, total: Any, is_over: Any) -> "_KeptNan":
        is_new = (total != self.total).astype(jnp.int32)
        since = jnp.where(jnp.isfinite(entry), self.since + is_new, 0)
        value = jnp.where(since > FORGOTTEN_AFTER, 0, jnp.where(jnp.isfinite(self.value), entry, self.value))
        updated = value, since, self.visits + is_new, total
        return _KeptNan(*(jnp.where(is_over, old, new) for old, new in zip(self, updated)))

    @property
    def at_the_end(self) -> Any:
        return jnp.where(4 * self.since <= self.visits, self.value, 0)


def _bad_entry(array: Any, counts_infinity: bool) -> Any:
    """The first entry that is bad, as a float32, or 0."""
    flat = jnp.ravel(jnp.abs(array) if jnp.iscomplexobj(array) else array)
    is_bad = ~jnp.isfinite(flat) if counts_infinity else jnp.isnan(flat)
    return jnp.where(is_bad.any(), flat[jnp.argmax(is_bad)], 0).astype(jnp.float32)


def _first_bad(numbers: Sequence[Any]) -> Any:
    return functools.reduce(lambda first, other: jnp.where(jnp.isfinite(first), other, first), numbers, jnp.float32(0))


class WithSolverNan(PastErrors):
    """A program with the same inputs and outputs, which goes on past a library's errors and returns the NaN instead.

    Args:
        call: The user's frames at the call that gives up.
        first_spoiled: The position of the first output that gets the NaN. If the error is raised in a derivative, the
            function's own outputs come before it and stay as they are.
    """

    def __init__(self, jaxpr: core.Jaxpr, call: Sequence[Frame], first_spoiled: int) -> None:
        self._frames, self._first_spoiled = list(call), first_spoiled
        self._handed: dict[Path, list[int]] | None = None
        self._inputs: list[int] = []
        super().__init__(jaxpr)

    def choose(self, site: Site) -> Rule | None:
        if self._handed is None:
            self._handed = self._find_handed()
        return super().choose(site) or (self._note if site.path in self._handed else None)

    def _is_own(self, node: Node) -> bool:
        return node.site.frames == self._frames

    def _only_passes_on(self, node: Node) -> bool:
        if node.link or not self._is_own(node):
            return node.link
        types = lambda slots: [self.graph.avals[slot] for slot in slots]
        is_marker = is_foreign(node.site) and types(node.ins) == types(node.outs)  # such as Equinox's `nonbatchable`
        return node.name in MOVES or node.name == "select_n" or is_marker

    def _used_by_the_call(self) -> Iterator[int]:
        """The slots that the solver's call computes with, and those that the user's own `error_if` has compared."""
        graph = self.graph
        is_logic = lambda node: not node.link and not any(is_inexact(graph.avals[slot]) for slot in node.outs)
        for node in filter(self._is_own, graph.nodes):
            if not self._only_passes_on(node):
                yield from node.ins
            elif node.link and is_error_test(node.site) and not is_inexact(graph.avals[node.ins[0]]):
                yield from graph.upstream(node.ins, is_logic)

    def _find_handed(self) -> dict[Path, list[int]]:
        """For each operation outside the solver that makes a value for it, which of its results those are."""
        graph = self.graph
        is_float = lambda slot: is_inexact(graph.avals[slot]) and graph.avals[slot].size
        slots = set(filter(is_float, self._used_by_the_call()))
        queue, handed = list(slots), {}
        while queue:
            slot = queue.pop()
            for node in graph.producers.get(slot, ()):
                if self._only_passes_on(node):
                    queue += (fresh := [each for each in filter(is_float, node.ins) if each not in slots])
                    slots.update(fresh)
                elif not self._is_own(node):
                    handed.setdefault(node.site.path, []).append(node.outs.index(slot))
        self._inputs = [i for i, slot in enumerate(graph.inputs) if slot in slots]
        return handed

    def _note(self, interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
        assert self._handed
        results = self.default(site, operands)
        # An infinity that is passed in is a bound or an end time. One that the solver's own callback makes is a fault.
        is_called_back = site.frames[len(site.frames) - len(self._frames) :] == self._frames
        handed = [results[i] for i in self._handed[site.path]]

        def noted(kept: _KeptNan) -> _KeptNan:
            entry = _first_bad([_bad_entry(array, is_called_back) for array in handed])
            total = sum(jnp.sum(jnp.abs(array), dtype=jnp.float32) for array in handed)
            return kept.after(entry, total, is_over=self.state[FIRST_ERROR].test >= 0)

        self.state[site.path] = call_with_own_lines(noted, self.state[site.path])  # it is no part of the user's line
        return results

    def outputs(self, *values: Any) -> list[Any]:
        self.state = {path: _KeptNan.blank() for path in self._handed or ()}
        outs, first = self.run(values)
        came_in = [_bad_entry(values[i], counts_infinity=False) for i in self._inputs]
        kept = _first_bad([*came_in, *(each.at_the_end for each in self.state.values())])
        self.state = {}  # no tracer may outlive its trace

        def spoiled(out: Any) -> Any:
            if not is_inexact(out):
                return out
            out = jnp.where(first.test >= 0, jnp.nan, out)
            return jnp.where(jnp.isfinite(out) | jnp.isfinite(kept), out, kept.astype(out.dtype))

        return [*outs[: self._first_spoiled], *map(spoiled, outs[self._first_spoiled :])]

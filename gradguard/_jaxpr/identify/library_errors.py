"""Running a program past the errors that a library raises from inside it.

Diffrax, Optimistix and Lineax give up through Equinox's `error_if`. That ends the program before it has any output in
which a NaN could be seen. Here a *test* is the `cond` of an `error_if`, which decides whether to raise.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from ..._jax.arrays import is_inexact
from ..._jax.equinox_errors import (
    error_message,
    message_number,
)
from ..graph import Graph
from ..interpreter import Interpreter, Rule
from ..sites import SEALED, Path, Site, all_sites, bodies
from .kernels import as_results_of, foreign_body, only_raises

FIRST_ERROR: Path = ()  # the key in `Interpreter.state` that every site can reach


def is_error_test(site: Site) -> bool:
    return site.name == "cond" and only_raises(site)


class FirstError(NamedTuple):
    """Which error a run has met first.

    Attributes:
        test: Its position among `PastErrors.tests`, or -1 if there was none.
        message: Which of that test's messages it would raise.
    """

    test: Any
    message: Any


class PastErrors(Interpreter):
    """An interpreter that goes on where a library would raise, and notes where that first happened.

    Args:
        outer: For the body of a library's own primitive, the interpreter around it and that primitive's site.

    Attributes:
        tests: Each test, with the site of the whole program that stands for it. The two differ if the test is hidden in
            a library's own primitive, as Lineax's are.
    """

    def __init__(self, jaxpr: core.Jaxpr, outer: "tuple[PastErrors, Site] | None" = None) -> None:
        self.tests: list[tuple[Site, Site]] = outer[0].tests if outer else []
        self._holder = outer[1] if outer else None
        self.graph = Graph(jaxpr)
        used = self.graph.upstream(self.graph.outputs)
        # JAX drops a test whose result isn't used, and libraries count on that.
        self._live = {node.site.path for node in self.graph.nodes if not used.isdisjoint(node.outs)}
        super().__init__(jaxpr, self.choose)

    def choose(self, site: Site) -> Rule | None:
        if site.path not in self._live:
            return None
        if is_error_test(site):
            self.tests.append((site, self._holder or site))
            return functools.partial(_note_and_go_on, len(self.tests) - 1)
        if not bodies(site.eqn) and (hidden := foreign_body(site)):
            inner = PastErrors(hidden[0], (self, self._holder or site))
            return functools.partial(_run_hidden, inner, hidden[1]) if inner.sites else None
        return None

    def run(self, values: Sequence[Any]) -> tuple[list[Any], FirstError]:
        self.state[FIRST_ERROR] = FirstError(jnp.int32(-1), jnp.int32(0))
        outs = self(*values)
        return outs, self.state.pop(FIRST_ERROR)

    def raised(self, first: FirstError) -> tuple[Site, str]:
        """The equation and the message of an error that a run has met."""
        test, site = self.tests[int(first.test)]
        return site, error_message(test.eqn, int(first.message))


def _note_and_go_on(position: int, interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
    """The rule for a test: note whether it is the first to fail, and take the branch that doesn't raise."""
    first = interpreter.state[FIRST_ERROR]
    is_first = (operands[0] > 0) & (first.test < 0)
    found = FirstError(position, message_number(site.eqn, operands))
    interpreter.state[FIRST_ERROR] = FirstError(*(jnp.where(is_first, jnp.int32(a), b) for a, b in zip(found, first)))
    return interpreter.body(site, 0, operands[1:])


def _run_hidden(inner: PastErrors, consts: list[Any], outer: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
    """The rule for a library's primitive that has tests inside: run its body with `inner`."""

    @jax.jit  # a call keeps the user's line for the operations inside
    def hidden(first: FirstError, operands: list[Any]) -> tuple[list[Any], FirstError]:
        inner.state = {FIRST_ERROR: first}
        return inner(*consts, *operands), inner.state.pop(FIRST_ERROR)

    outs, outer.state[FIRST_ERROR] = hidden(outer.state[FIRST_ERROR], operands)
    return as_results_of(site, outs)


def error_calls(jaxpr: core.Jaxpr) -> dict[Path, int]:
    """The calls of `error_if` that a NaN could set off, each with the position of its predicate among its operands.

    Those inside a `while` loop or a function with a derivative rule are a library's own business, and are left out.
    """

    def is_reachable(site: Site) -> bool:
        is_enclosed = any(outer.name in SEALED or outer.name == "while" for outer in site.lineage[1:])
        return not is_enclosed and only_raises(site)

    paths = {site.path for site in all_sites(jaxpr) if site.name == "custom_jvp_call" and is_reachable(site)}
    if not paths:
        return {}
    graph = Graph(jaxpr, SEALED)
    from_floats = graph.downstream(slot for slot in graph.inputs if is_inexact(graph.avals[slot]))
    found = {}
    for node in graph.nodes:
        if node.site.path in paths:
            flags = [i for i, slot in enumerate(node.ins) if graph.avals[slot].dtype == bool]
            if flags and node.ins[flags[-1]] in from_floats:  # the values that it guards come first
                found[node.site.path] = flags[-1]
    return found

"""The errors that a library raises from inside a compiled program.

Diffrax, Optimistix and Lineax give up through Equinox's `error_if`, which is traced as

    lax.cond(has_failed, callback_that_raises, lambda: x)

That ends the program before it has any output in which a NaN could be seen.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..._jax.arrays import is_inexact
from ..._jax.equations import literal_value
from ..graph import Graph
from ..interpreter import Interpreter, Rule
from ..sites import SEALED, Path, Site, all_sites, bodies
from .kernels import as_results_of, foreign_body, only_raises

FIRST_ERROR: Path = ()  # the key in `Interpreter.state` that every site can reach


def is_library_error(error: BaseException | None) -> bool:
    """Under `eqx.filter_jit` it has a class of Equinox's. Under `jax.jit` it is JAX's own error, which quotes that."""
    return isinstance(error, RuntimeError | ValueError) and "EquinoxRuntimeError" in f"{type(error).__name__} {error}"


@contextlib.contextmanager
def unless_a_library_raises() -> Iterator[None]:
    """Leave a block quietly at such an error, without the page of traceback that JAX logs for a callback's."""
    logger = logging.getLogger(jax.pure_callback.__module__)
    is_other = lambda record: not (record.exc_info and is_library_error(record.exc_info[1]))
    logger.addFilter(is_other)
    try:
        yield
    except Exception as error:
        if not is_library_error(error):
            raise
    finally:
        logger.removeFilter(is_other)


def is_error_test(site: Site) -> bool:
    return site.name == "cond" and only_raises(site)


def _raising_callback(test: Site) -> core.JaxprEqn | None:
    """There is none under `EQX_ON_ERROR=nan`."""
    return next((eqn for eqn in bodies(test.eqn)[1].jaxpr.eqns if eqn.primitive.name == "pure_callback"), None)


def _message_number(test: Site, operands: Sequence[Any]) -> Any:
    """One test can have several messages, and its callback is told which."""
    callback, inputs = _raising_callback(test), bodies(test.eqn)[1].jaxpr.invars
    atom = callback.invars[0] if callback and callback.invars else None
    if isinstance(atom, core.Literal):
        return literal_value(atom)
    return operands[1 + inputs.index(atom)] if atom in inputs else 0


def _message(test: Site, number: int) -> str:
    if callback := _raising_callback(test):
        try:
            callback.params["callback"](np.int32(number))
        except RuntimeError as error:
            return " ".join(str(error).partition("\n\n\n")[0].split())  # the rest is advice on Equinox's tracebacks
    return ""


class FirstError(NamedTuple):
    """The position of the test that failed first among `PastErrors.tests`, or -1, and the number of its message."""

    test: Any
    message: Any


class PastErrors(Interpreter):
    """Goes on where a library would raise, and notes where that first happened.

    Attributes:
        tests: Each test, with the equation of this program that stands for it. The two differ if the test is hidden in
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
            return functools.partial(_pass, len(self.tests) - 1)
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
        return site, _message(test, int(first.message))


def _pass(position: int, interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
    first = interpreter.state[FIRST_ERROR]
    is_first = (operands[0] > 0) & (first.test < 0)
    found = FirstError(position, _message_number(site, operands))
    interpreter.state[FIRST_ERROR] = FirstError(*(jnp.where(is_first, jnp.int32(a), b) for a, b in zip(found, first)))
    return interpreter.body(site, 0, operands[1:])


def _run_hidden(inner: PastErrors, consts: list[Any], outer: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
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

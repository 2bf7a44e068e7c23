"""The one way to look inside a running program, also inside its loops and branches.

An `Observer` picks equations, and keeps a record for each: a pytree of arrays, which it updates whenever the equation
runs. `Observed` carries the records through the control flow, and returns them with the outputs. This counts the
negative operands of every square root:

    class Negatives(Observer[jax.Array]):
        def watches(self, site):
            return site.name == "sqrt"

        def start(self, site):
            return jnp.int32(0)

        def note(self, record, visit):
            return record + jnp.sum(visit.operands[0] < 0, dtype=jnp.int32)

    outputs, counts = Observed(jaxpr, Negatives())(*values)

The result is an ordinary JAX function, which can be compiled, vmapped or, with `differentiable=True`, differentiated.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from .interpreter import Interpreter, Rule
from .rewrite.side_effects import quiet_rule
from .sites import LOOPS, Path, Site

Record = TypeVar("Record")

_CLOCK: Path = ()  # the key in `Interpreter.state` that every site can reach


class Visit(NamedTuple):
    """One run of an equation, as an observer sees it.

    Attributes:
        iterations: The index in each enclosing loop, outermost first.
        running: Each enclosing `while_loop`'s condition. Under `vmap`, it says which elements are still being updated.
        time: How many visits came before this one, if the observer `needs_time`.
    """

    site: Site
    operands: list[jax.Array]
    results: list[jax.Array]
    iterations: Sequence[jax.Array]
    running: Sequence[jax.Array]
    time: jax.Array | None


class Observer(Generic[Record]):
    """What to look at, and what to remember of it.

    Attributes:
        needs_time: Whether visits are counted across all sites, to tell which came first.
        keeps_effects: Whether prints and callbacks still happen. In a replay they must not.
    """

    needs_time = False
    keeps_effects = False

    def watches(self, site: Site) -> bool:
        raise NotImplementedError

    def start(self, site: Site) -> Record:
        """The record before the first visit. `note` must keep its shapes and dtypes."""
        raise NotImplementedError

    def note(self, record: Record, visit: Visit) -> Record:
        raise NotImplementedError

    def run(self, interpreter: Interpreter, site: Site, operands: list[jax.Array]) -> list[jax.Array]:
        """The results of a watched equation. By default it runs as it is."""
        return interpreter.default(site, operands)


class Observed(Generic[Record]):
    """A program that also returns an observer's records, by the path of their site.

    Args:
        differentiable: Don't look inside functions that have a custom derivative, since entering one loses its rule.
        inline: As for `Interpreter`.

    Attributes:
        sites: The sites that are watched, in the program's order.
    """

    def __init__(
        self, jaxpr: core.Jaxpr, observer: Observer[Record], *, differentiable: bool = False, inline: bool = False
    ) -> None:
        self._observer = observer
        self.sites: list[Site] = []
        self._interpreter = Interpreter(jaxpr, self._choose, sealed=differentiable, inline=inline)

    def __call__(self, *values: Any) -> tuple[list[jax.Array], dict[Path, Record]]:
        interpreter = self._interpreter
        interpreter.state = {site.path: self._observer.start(site) for site in self.sites}
        if self._observer.needs_time:
            interpreter.state[_CLOCK] = jnp.int32(0)
        outputs = interpreter(*values)
        records, interpreter.state = interpreter.state, {}  # no tracer may outlive its trace
        records.pop(_CLOCK, None)
        return outputs, records

    def records(self, *values: Any) -> dict[Path, Record]:
        """The records alone, so that XLA can leave out whatever they don't depend on."""
        return self(*values)[1]

    def _choose(self, site: Site) -> Rule | None:
        if self._observer.watches(site):
            self.sites.append(site)
            return self._visit
        return None if self._observer.keeps_effects else quiet_rule(site)

    def _visit(self, interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
        results = self._observer.run(interpreter, site, operands)
        state = interpreter.state
        time = state.get(_CLOCK)
        visit = Visit(site, operands, results, interpreter.iterations, interpreter.running, time)
        state[site.path] = self._observer.note(state[site.path], visit)
        if time is not None:
            state[_CLOCK] = time + 1
        return results


def loop_depth(site: Site) -> int:
    """How many loops are around a site: the length of a visit's `iterations`."""
    return sum(enclosing.name in LOOPS for enclosing in site.lineage[1:])

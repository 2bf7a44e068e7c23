"""An optimizer's step as a program that can be run a second time, instead of keeping its results in memory.

Plain Adam updates each parameter and its moments in place. But the guard must see all of a step's results before it
lets any be written, and the monitor wants the updates of a rare step. Holding them for that would take several copies
of the model. An optimizer's arithmetic costs less than that memory and its traffic, so it is repeated.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.core
from jax import lax
from jax.extend import core

from .._calls.call import Call, Traced
from .._jax.arrays import is_tracer
from .._jax.meshes import barrier
from .._jax.tracing import is_staging
from .._jaxpr.flat import substituted
from .._jaxpr.interpreter import Interpreter, evaluate
from .._jaxpr.rewrite.local import quiet_rule
from .._jaxpr.sites import LOOPS, PRODUCTS, Site, all_sites
from .._source import frames

# An optimizer with any of these does real work, as Muon, Shampoo and a line search do, and is not run twice.
_COSTLY = PRODUCTS | {"cholesky", "eig", "eigh", "ffi_call", "lu", "pallas_call", "pure_callback", "qr", "sort", "svd"}
# On this many entries those are no work. The guard itself sorts its recent norms.
_FEW = 64

Change = Callable[[jax.Array], jax.Array]

# A traceback ends where the tracing around it began. These go on from there, for the rehearsals that are being traced.
_outer_tracebacks: ContextVar[tuple[Any, ...]] = ContextVar("outer_tracebacks", default=())


def current_tracebacks() -> tuple[Any, ...]:
    """Those that lead back to the user's call of `update`, even from a guard inside a monitor. Innermost first."""
    return frames.current_traceback(), *_outer_tracebacks.get()


class Rehearsal:
    """A function without arguments, traced once under `jit` or its like.

    Attributes:
        inputs: The traced values that it closes over.
        is_pure: Whether all of those are plain arrays, and none is mutable.
        is_cheap: Whether it has no side effect, and does only a few operations for each entry of its arrays.
    """

    def __init__(self, fun: Callable[[], Any]) -> None:
        token = _outer_tracebacks.set(current_tracebacks())
        try:
            traced = Call(fun, (), {}).in_place().trace()
        finally:
            _outer_tracebacks.reset(token)
        self._jaxpr, self._layout = traced.jaxpr, traced.layout
        self._positions = [i for i, value in enumerate(traced.values) if is_tracer(value)]
        self._constants = substituted(traced.values, self._positions, [None] * len(self._positions))
        self.inputs = [traced.values[i] for i in self._positions]
        self._blank = traced.on(self._constants)
        self.is_pure = all(isinstance(jax.typeof(x), jax.core.ShapedArray) for x in self.inputs)
        self.is_cheap = self.is_pure and not traced.jaxpr.effects and not any(map(_is_costly, all_sites(traced.jaxpr)))

    def repeater(self) -> Callable[[Sequence[Any]], Any]:
        """A function from `inputs` to the result, with no check or record on the way. It holds no tracer."""
        layout, constants, positions = self._layout, self._constants, self._positions
        quiet = Interpreter(self._jaxpr, quiet_rule, sealed=True)
        return lambda inputs: layout.result(quiet(*substituted(constants, positions, inputs)))

    def replayer(self) -> Callable[[Sequence[Any]], Traced]:
        """A function from `inputs` to the traced call, for a diagnosis. It holds no tracer."""
        blank, positions = self._blank, self._positions
        return lambda inputs: blank.on(substituted(blank.values, positions, inputs))

    def rehearse(self) -> Any:
        """The result, from a run that XLA won't merge with the real one. It has no derivative."""
        return self.repeater()(barrier(lax.stop_gradient(self.inputs)))

    def variables(self) -> Any:
        """The result's pytree, with the program's variables for its arrays."""
        return self._layout.result(self._jaxpr.outvars)

    def perform(self, inputs: Sequence[Any], changes: Mapping[core.Var, Change] | None = None) -> Any:
        """The real run. Each of `changes` is applied to its variable as soon as that is computed. Call this once."""
        values = substituted(self._constants, self._positions, inputs)
        if not changes:
            return self._layout.result(evaluate(self._jaxpr, values), ((), {}))

        def changed(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
            outs = zip(site.eqn.outvars, interpreter.default(site, args))
            return [changes[var](out) if var in changes else out for var, out in outs]

        is_changed = lambda site: site.parent is None and any(var in changes for var in site.eqn.outvars)
        interpreter = Interpreter(self._jaxpr, lambda site: changed if is_changed(site) else None)
        return self._layout.result(interpreter(*values), ((), {}))

    def computed(self) -> set[core.Var]:
        """The variables that can be changed: not those that are only passed through."""
        return {var for eqn in self._jaxpr.eqns for var in eqn.outvars}


def _is_costly(site: Site) -> bool:
    avals: list[Any] = [var.aval for var in site.eqn.invars]
    return site.name in LOOPS or (site.name in _COSTLY and any(aval.size > _FEW for aval in avals))


def rehearsal_of(fun: Callable[[], Any]) -> Rehearsal | None:
    """None in eager code, which keeps all results in memory anyway."""
    return Rehearsal(fun) if is_staging() else None

"""An optimizer's step as a jaxpr that can be run twice, so that its results needn't be kept in memory.

Plain Adam updates each parameter and its moments in place. But the guard must check all of a step's results before it
lets any be written, and the monitor wants the updates of the few steps that it records. Keeping them for that would
take several copies of the model. Repeating the optimizer's arithmetic costs less than that memory and its traffic.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import jax
import jax.core
from jax import lax

from .._calls.call import Call, TracedCall
from .._jax.arrays import is_tracer
from .._jax.meshes import barrier
from .._jax.tracebacks import current_traceback
from .._jax.tracing import is_staging
from .._jaxpr.flat import substituted
from .._jaxpr.interpreter import Choose, Interpreter, evaluate, no_rule
from .._jaxpr.rewrite.side_effects import quiet_rule
from .._jaxpr.sites import LOOPS, PRODUCTS, Site, all_sites

# An optimizer with any of these does real work, as Muon, Shampoo and a line search do, and is not run twice.
_COSTLY = PRODUCTS | {"cholesky", "eig", "eigh", "ffi_call", "lu", "pallas_call", "pure_callback", "qr", "sort", "svd"}
# On arrays this small those cost nothing. A guard, for one, sorts its recent norms.
_FEW = 64

# JAX cuts a traceback off where the innermost trace began. This holds the outer frames that are lost that way: one
# traceback for each `TracedStep` that is being traced.
_outer_tracebacks: ContextVar[tuple[Any, ...]] = ContextVar("outer_tracebacks", default=())


def current_tracebacks() -> tuple[Any, ...]:
    """The tracebacks that lead back to the user's call of `update`, even from a guard in a monitor. Innermost first."""
    return current_traceback(), *_outer_tracebacks.get()


class TracedStep:
    """A function without arguments, traced to a jaxpr from inside `jit` or its like.

    Attributes:
        inputs: The tracers that it closes over.
        is_pure: Whether all of those are plain arrays, and none is a mutable one.
    """

    def __init__(self, fun: Callable[[], Any]) -> None:
        token = _outer_tracebacks.set(current_tracebacks())
        try:
            traced = Call(fun, (), {}).in_place().trace()
        finally:
            _outer_tracebacks.reset(token)
        self.jaxpr, self._layout = traced.jaxpr, traced.layout
        self._positions = [i for i, value in enumerate(traced.values) if is_tracer(value)]
        self._constants = substituted(traced.values, self._positions, [None] * len(self._positions))
        self.inputs = [traced.values[i] for i in self._positions]
        self._blank = traced.on(self._constants)
        self.is_pure = all(isinstance(jax.typeof(x), jax.core.ShapedArray) for x in self.inputs)

    @cached_property
    def is_cheap(self) -> bool:
        """Whether it can be run twice: it has no side effect, and does only a few operations for each entry."""
        return self.is_pure and not self.jaxpr.effects and not any(map(_is_costly, all_sites(self.jaxpr)))

    def repeater(self) -> Callable[[Sequence[Any]], Any]:
        """A function from `inputs` to the result, without the step's checks and monitors. It holds no tracer."""
        layout, constants, positions = self._layout, self._constants, self._positions
        quiet = Interpreter(self.jaxpr, quiet_rule, sealed=True)
        return lambda inputs: layout.result(quiet(*substituted(constants, positions, inputs)))

    def replayer(self) -> Callable[[Sequence[Any]], TracedCall]:
        """A function from `inputs` to the traced call, for a diagnosis. It holds no tracer."""
        blank, positions = self._blank, self._positions
        return lambda inputs: blank.on(substituted(blank.values, positions, inputs))

    def preview(self) -> Any:
        """The result, from an extra run that XLA won't merge with the real one. It has no derivative."""
        return self.repeater()(barrier(lax.stop_gradient(self.inputs)))

    def variables(self) -> Any:
        """The result's pytree, with the jaxpr's output variables in the place of its arrays."""
        return self._layout.result(self.jaxpr.outvars)

    def run(self, inputs: Sequence[Any], choose: Choose = no_rule) -> Any:
        """The real run, with side effects, so call it once. `choose` may pick rules for the `Interpreter`."""
        values = substituted(self._constants, self._positions, inputs)
        return self._layout.result(evaluate(self.jaxpr, values, choose), ((), {}))


def _is_costly(site: Site) -> bool:
    avals: list[Any] = [var.aval for var in site.eqn.invars]
    return site.name in LOOPS or (site.name in _COSTLY and any(aval.size > _FEW for aval in avals))


def trace_if_staging(fun: Callable[[], Any]) -> TracedStep | None:
    """None in eager code, which keeps all results in memory anyway."""
    return TracedStep(fun) if is_staging() else None

"""An optimizer's step as a program that can be run a second time, instead of keeping its results in memory.

Plain Adam updates each parameter and its moments in place, in one kernel. But the guard must see all of a step's
results before it lets any be written, and the monitor wants the updates of a rare step. Holding them for that would
take a copy of the model for each. An optimizer's arithmetic costs less than that memory traffic, so it is repeated.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.core

from .._program import compat
from .._program.calls import Call, is_tracer
from .._program.derivative import substituted
from .._program.interpreter import Interpreter, evaluate
from .._program.local import quiet_rule
from .._program.sites import LOOPS, PRODUCTS, all_sites

# An optimizer with any of these does real work, as Muon, Shampoo and a line search do, and is not run twice.
_COSTLY = LOOPS | PRODUCTS | {"cholesky", "eig", "eigh", "ffi_call", "lu", "pure_callback", "qr", "sort", "svd"}
# Sorting this many entries is no work. The guard itself sorts its recent norms.
_FEW = 64


class Rehearsal:
    """A function of arrays and other things, traced once.

    Attributes:
        inputs: The traced values that it depends on, whether it was given them or closes over them.
        is_cheap: Whether it has no side effect, and does only a few operations for each entry of its arrays.
    """

    def __init__(self, fun: Callable[..., Any], *args: Any) -> None:
        self._args, traced = args, Call(fun, args, {}).in_place().trace()
        self._jaxpr, self._layout = traced.jaxpr, traced.layout
        self._positions = [i for i, value in enumerate(traced.values) if is_tracer(value)]
        self._constants = substituted(traced.values, self._positions, [None] * len(self._positions))
        self.inputs = [traced.values[i] for i in self._positions]
        are_arrays = all(isinstance(jax.typeof(x), jax.core.ShapedArray) for x in self.inputs)
        self.is_cheap = are_arrays and not traced.jaxpr.effects and not any(map(_is_costly, all_sites(traced.jaxpr)))

    def perform(self, inputs: Sequence[Any]) -> Any:
        """The function's result, for the caller to go on with. Call this once."""
        outs = evaluate(self._jaxpr, substituted(self._constants, self._positions, inputs))
        return self._layout.result(outs, (self._args, {}))

    def repeater(self) -> Callable[[Sequence[Any]], Any]:
        """A function from `inputs` to the result, with no check or record on the way. It holds no tracer."""
        jaxpr, layout, constants, positions = self._jaxpr, self._layout, self._constants, self._positions
        quiet = Interpreter(jaxpr, quiet_rule, sealed=True)
        return lambda inputs: layout.result(quiet(*substituted(constants, positions, inputs)))


def _is_costly(site: Any) -> bool:
    return site.name in _COSTLY and (site.name in LOOPS or any(var.aval.size > _FEW for var in site.eqn.invars))


def is_worth_trying() -> bool:
    return compat.is_staging()

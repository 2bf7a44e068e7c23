"""Keys that are equal for two jaxprs, equations or arrays if they compute or hold the same.

    keys = ContentKeys()
    keys.of_jaxpr(trace(lambda x: x + 1)) == keys.of_jaxpr(trace(lambda y: y + 1))

A key leaves out source lines and derivative rules. So programs with equal keys give the same results, but may have
different derivatives.
"""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core, linear_util

from ..._jax.arrays import is_key, is_tracer
from ..._jax.equations import is_jaxpr, jaxpr_and_consts, settings_key
from ..sites import binders
from .constants import as_written

# A key holds a copy of an array up to this size, such as a mask or a table of coefficients.
MAX_CONSTANT_BYTES = 64 << 10
# Parameters that only say how to differentiate, or that repeat a jaxpr beside them. They are made anew by each trace.
_LEFT_OUT = frozenset({"out_trees", "policy", "in_any_dtype"})


class ContentKeys:
    """Makes such keys. Some objects go into a key by their `id`, so it is valid only while its jaxpr is alive.

    Args:
        in_64_bits: Also tell apart constants that were written differently and rounded alike, as a 64-bit run does.

    Attributes:
        met_large_constant: Whether one of those objects is an array that is too large to copy.
    """

    def __init__(self, in_64_bits: bool = True) -> None:
        self._in_64_bits = in_64_bits
        self.met_large_constant = False
        self._nested: dict[int, Hashable] = {}  # a deep model calls the same jaxprs again and again
        self._settings: dict[int, str] = {}

    def of_jaxpr(self, jaxpr: core.Jaxpr) -> Hashable:
        numbers = {var: i for i, var in enumerate(binders(jaxpr))}

        def operand(atom: Any) -> Hashable:
            if isinstance(atom, core.Literal):
                return atom.aval, self.of_array(atom.val), as_written(atom.val) if self._in_64_bits else None
            return numbers[atom]

        equations = []
        for eqn in jaxpr.eqns:
            equations.append((self.of_operation(eqn), tuple(map(operand, eqn.invars))))
            for var in eqn.outvars:
                numbers[var] = len(numbers)
        inputs = tuple(var.aval for var in binders(jaxpr))
        return inputs, tuple(equations), tuple(map(operand, jaxpr.outvars))

    def of_operation(self, eqn: core.JaxprEqn) -> Hashable:
        """The key of an equation's primitive and parameters, without its operands."""
        params = [(name, self._of_param(value)) for name, value in eqn.params.items() if name not in _LEFT_OUT]
        return eqn.primitive, tuple(params), settings_key(eqn, self._settings)

    def _of_param(self, value: Any) -> Hashable:
        if value is None or isinstance(value, int | str):  # most are, and the tests below are slower
            return type(value), value
        if is_jaxpr(value):
            if id(value) not in self._nested:
                jaxpr, consts = jaxpr_and_consts(value)
                self._nested[id(value)] = self.of_jaxpr(jaxpr), tuple(map(self.of_array, consts))
            return self._nested[id(value)]
        if isinstance(value, linear_util.WrappedFun):  # a derivative rule
            return None
        if isinstance(value, tuple | list):
            return tuple(map(self._of_param, value))
        if isinstance(value, float | complex | np.ndarray | np.generic | jax.Array):
            return self.of_array(value)
        try:
            hash(value)
        except TypeError:
            return id(value)
        return type(value), value

    def of_array(self, value: Any) -> Hashable:
        """The key of an array. It holds the bytes, which tell 0.0 from -0.0 and make a NaN equal to itself."""
        if is_tracer(value):  # left behind in a part that only a derivative would run, such as a solve's `matvec`
            return jax.typeof(value)
        if is_key(value):
            return id(value)
        if getattr(value, "nbytes", 0) > MAX_CONSTANT_BYTES or not getattr(value, "is_fully_addressable", True):
            self.met_large_constant = True
            return id(value)
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()

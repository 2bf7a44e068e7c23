"""Estimating the memory that a program needs from its types, before it is run.

A device that runs out of memory raises an error, which ends only the diagnosis. When the host runs out, the operating
system kills the whole process. So what is run there to look for a cause or a fix must be known to fit.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax.core
from jax.extend import core

from ..sites import binders, bodies

# For any one experiment. It allows the 64-bit runs of a model with about 100 million parameters and a small batch.
MAX_BYTES = 8 << 30

Stored = Callable[[Any], Any]  # from the dtype of a value to the one that it is held in


def total_bytes(variables: Iterable[Any], stored: Stored = lambda dtype: dtype) -> int:
    avals = [var.aval for var in variables if isinstance(var.aval, jax.core.ShapedArray)]
    return sum(aval.size * stored(aval.dtype).itemsize for aval in avals)


def peak_bytes(jaxpr: core.Jaxpr, stored: Stored = lambda dtype: dtype) -> int:
    """The most memory in use at once, inputs included, if the operations run in order and none is fused."""
    return total_bytes(binders(jaxpr), stored) + _peak_of_own_values(jaxpr, stored)


def _peak_of_own_values(jaxpr: core.Jaxpr, stored: Stored) -> int:
    """The same without the inputs.

    This goes through the equations backwards, so a value is added at its last use, and removed at the equation that
    makes it.
    """
    inputs = set(binders(jaxpr))

    def own(atoms: Iterable[Any]) -> set[core.Var]:
        return {atom for atom in atoms if isinstance(atom, core.Var)} - inputs

    alive = own(jaxpr.outvars)
    peak = size = total_bytes(alive, stored)
    for eqn in reversed(jaxpr.eqns):
        results, operands = alive.intersection(eqn.outvars), own(eqn.invars) - alive
        if not results:
            continue
        size += total_bytes(operands, stored)
        inside = max((_peak_of_own_values(body.jaxpr, stored) for body in bodies(eqn)), default=0)
        peak = max(peak, size + inside)
        size -= total_bytes(results, stored)
        alive |= operands
        alive -= results
    return peak

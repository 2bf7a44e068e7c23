"""Estimating the memory and the time that a program needs from its types, before it is run."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.core
from jax.extend import core

from ..._process.memory import usable_bytes
from ..sites import all_sites, binders, bodies

ROOM_OF_EACH_PROCESS = 8 << 30
_PER_OPERATION = 5000  # starting an operation by itself takes about as long as computing this many entries

Stored = Callable[[Any], Any]  # from the dtype of a value to the one that it is held in


def room_on_host() -> int:
    """The bytes that one experiment may take. Processes that diagnose together must decide alike, whatever is free."""
    return usable_bytes() if jax.process_count() == 1 else ROOM_OF_EACH_PROCESS


def total_bytes(variables: Iterable[Any], stored: Stored = lambda dtype: dtype) -> int:
    avals = [var.aval for var in variables if isinstance(var.aval, jax.core.ShapedArray)]
    return sum(aval.size * stored(aval.dtype).itemsize for aval in avals)


def work_of(jaxpr: core.Jaxpr) -> int:
    """A rough measure of a run's time: how many entries its operations make. A `while` loop counts as one iteration."""
    return sum(map(work_of_equation, jaxpr.eqns))


def work_of_equation(eqn: core.JaxprEqn) -> int:
    if inner := bodies(eqn):
        body = max(work_of(each.jaxpr) for each in inner)
        if eqn.primitive.name != "scan":
            return body
        # A loop is compiled, so only its entries count again in each iteration.
        starts = _PER_OPERATION * sum(not bodies(site.eqn) for site in all_sites(inner[0].jaxpr))
        return body + max(body - starts, 0) * (eqn.params["length"] - 1)
    return _PER_OPERATION + sum(getattr(var.aval, "size", 0) for var in eqn.outvars)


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

"""Bounds on the `while` loops of a replay that changes values.

A loop that runs to a tolerance is known to end only on the user's own values. Add noise to an ODE solver's sums, and
its steps shrink for ever. XLA can't be interrupted, so the bound has to be part of the program: all of its loops draw
on one allowance of iterations, and all stop when that is used up. A run that was stopped is no evidence of anything.

Bound a program after it is differentiated. The loops of custom rules and their backward passes are then in its jaxpr.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from .._float64.widen import widened
from .._jaxpr.compile.executables import shared_jit
from .._jaxpr.devices import current_platform
from .._jaxpr.flat import lower
from .._jaxpr.identify.kernels import as_results_of, foreign_body, only_raises
from .._jaxpr.interpreter import Interpreter, Rule
from .._jaxpr.sites import Site, all_sites, bodies

# A small change costs a solver that still converges a few times its iterations at most.
GROWTH = 10
# The user's own loop may have ended at once, on a NaN or from a warm start. So a run also gets as many iterations as
# fit into this many array entries read and written, which is about a second's work, but never fewer than MIN_SPARE.
SPARE_WORK = 2**30
MIN_SPARE = 1000
OPERATION_WORK = 32  # starting an operation costs about as much as this many entries
ACCELERATOR_WORK = 2**15  # and so does an accelerator's iteration, since the host waits for the loop's test each time
UNLIMITED = 2**30  # iterations; twice this would overflow the 32-bit count

_LEFT = ()  # the key of the remaining iterations in `Interpreter.state`; the empty path is visible from every site


class Runaway(Exception):
    """A replay with changed values was cut short, so it shows nothing."""


def is_error_callback(site: Site) -> bool:
    """Whether this is the callback of Equinox's `error_if`, by which Diffrax, Optimistix and Lineax give up."""
    return site.name == "pure_callback" and only_raises(site)


class _CountingInterpreter(Interpreter):
    """An interpreter that counts `while` iterations down from an allowance. If `enforced`, loops stop at zero."""

    def __init__(self, jaxpr: core.Jaxpr, enforced: bool) -> None:
        self.enforced = enforced
        super().__init__(jaxpr, self._choose, inline=True)

    def _choose(self, site: Site) -> Rule | None:
        if any(outer.name == "shard_map" for outer in site.lineage):
            return None  # shards would run out at different times, and then wait for each other in a collective
        if site.name == "while":
            return Interpreter.enter
        if is_error_callback(site):
            return _give_up if self.enforced else None
        if not bodies(site.eqn) and (hidden := foreign_body(site)):
            inner = _CountingInterpreter(hidden[0], self.enforced)
            return functools.partial(_run_hidden, inner, hidden[1]) if inner.sites else None
        return None

    def body(self, site: Site, branch: int, args: Sequence[Any]) -> list[Any]:
        outs = super().body(site, branch, args)
        if site.name == "while" and branch == 0:
            self.state[_LEFT] = self.state[_LEFT] - 1
        elif site.name == "while" and self.enforced:
            return [outs[0] & (self.state[_LEFT] > 0)]
        return outs

    def run(self, allowance: Any, values: Sequence[Any]) -> tuple[list[Any], jax.Array]:
        """The outputs, and what is left of the allowance."""
        self.state = {_LEFT: jnp.asarray(allowance, jnp.int32)}
        outs = self(*values)
        return outs, self.state.pop(_LEFT)


def _give_up(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    """In place of a solver's "too many steps" error: use up the allowance, so that the run counts as unfinished."""
    interpreter.state[_LEFT] = jnp.zeros((), jnp.int32)
    avals: list[Any] = [var.aval for var in site.eqn.outvars]
    return [jnp.zeros(aval.shape, aval.dtype) for aval in avals]


def _run_hidden(
    inner: _CountingInterpreter, consts: list[Any], interpreter: Interpreter, site: Site, args: list[Any]
) -> list[Any]:
    """Run the body of another library's primitive, which may hold loops of its own, on the same allowance."""
    outs, interpreter.state[_LEFT] = inner.run(interpreter.state[_LEFT], [*consts, *args])
    return as_results_of(site, outs)


def _work(site: Site) -> int:
    """A rough cost of an operation, or of one iteration if it is a `while` loop."""
    if not bodies(site.eqn):
        return OPERATION_WORK + sum(getattr(var.aval, "size", 0) for var in [*site.eqn.invars, *site.eqn.outvars])
    once = sum(_work(inner) for body in bodies(site.eqn) for inner in Site.each(body.jaxpr))
    return once * site.eqn.params["length"] if site.name == "scan" else once


def count_iterations(jaxpr: core.Jaxpr, values: Sequence[Any]) -> Any:
    """How many iterations all of a program's `while` loops take together, on values for which they are known to end."""
    program = _CountingInterpreter(jaxpr, enforced=False)
    if not program.sites:
        return np.int32(0)
    return shared_jit(lambda values: UNLIMITED - program.run(UNLIMITED, lax.stop_gradient(values))[1])(list(values))


class BoundedProgram:
    """A jaxpr whose `while` loops all end. Don't differentiate it, or `vmap` it: a solver may forbid a batched test.

    Args:
        runs: How many calls will be made. They share the spare iterations, so that all together take about a second.

    Attributes:
        may_run_away: Whether there is anything to bound. If not, this is the program as it was.
    """

    def __init__(self, jaxpr: core.Jaxpr, runs: int = 1) -> None:
        self._program = _CountingInterpreter(jaxpr, enforced=True)
        self.may_run_away = bool(self._program.sites)
        iteration = max((_work(site) for site in all_sites(jaxpr) if site.name == "while"), default=SPARE_WORK)
        least = OPERATION_WORK if current_platform() == "cpu" else ACCELERATOR_WORK
        self._spare = max(MIN_SPARE, SPARE_WORK // (runs * max(iteration, least)))

    def __call__(self, own_iterations: Any, *values: Any) -> tuple[list[Any], jax.Array]:
        """The outputs, and whether the run finished. `own_iterations` are those that the unchanged program takes."""
        allowance = GROWTH * jnp.minimum(jnp.int32(own_iterations), UNLIMITED // GROWTH) + self._spare
        outs, left = self._program.run(allowance, values)
        return outs, left > 0


class BoundedFunction:
    """A function of pytrees whose `while` loops end, on any arguments. It can be called under `jit`.

        solve = BoundedFunction(solver, [x])     # it is known to end on x
        result, finished = solve(x + noise)      # if not finished, the result means nothing

    Args:
        own: Arguments on which the function is known to end. Its iterations there set the allowance of other calls.
        runs: As for `BoundedProgram`.
        float64: Run every floating-point operation in 64 bits. Calls must then have 64-bit types switched on.
        count_now: If false, `iterations` is counted when it is first used. That must not be inside a later trace.

    Attributes:
        jaxpr, consts: The function as it was traced, without the bounds.
    """

    def __init__(
        self, fun: Callable[..., Any], own: Sequence[Any], runs: int = 1, float64: bool = False, count_now: bool = True
    ) -> None:
        self._own, tree = jax.tree.flatten(tuple(own))
        self._result: Any = None  # the structure of the result, which tracing shows

        def flat(*leaves: Any) -> list[Any]:
            outs, self._result = jax.tree.flatten(fun(*tree.unflatten(leaves)))
            return outs

        self.jaxpr, self.consts = lower(flat, self._own)
        self._program = BoundedProgram(self.jaxpr, runs)
        self.may_run_away = self._program.may_run_away
        self._run = self._widened() if float64 else self._bounded
        if count_now:
            _ = self.iterations

    @functools.cached_property
    def iterations(self) -> Any:
        """How many the `while` loops take on the function's own arguments."""
        return count_iterations(self.jaxpr, [*self.consts, *self._own])

    def _bounded(self, iterations: Any, *values: Any) -> list[Any]:
        outs, finished = self._program(iterations, *values)
        return [*outs, finished]

    def _widened(self) -> Callable[..., list[Any]]:
        if not self.may_run_away:
            return lambda iterations, *values: [*widened(self.jaxpr)(*values), jnp.bool_(True)]
        jaxpr, consts = lower(self._bounded, [np.int32(0), *self.consts, *self._own])
        return lambda *args: widened(jaxpr)(*consts, *args)

    def __call__(self, *args: Any, iterations: Any = None, consts: Sequence[Any] | None = None) -> tuple[Any, Any]:
        """The result, and whether the run finished.

        Code that can't close over tracers, such as the body of a 64-bit call, passes `iterations` and `consts` itself.
        """
        iterations = self.iterations if iterations is None else iterations
        with jax.disable_jit(False):  # the user's own loops are always compiled
            *outs, finished = self._run(
                iterations, *(self.consts if consts is None else consts), *jax.tree.leaves(args)
            )
        return self._result.unflatten(outs), finished

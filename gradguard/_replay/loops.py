"""A loop that can be run up to any iteration, keeping only a logarithmic number of its states.

As it runs, it notes for each carried entry the step at which it last changed between finite, infinite and NaN. So one
pass tells where to look:

    loop = Loop(site, operands)
    step = loop.end().since[0].max() - 1           # the iteration that spoiled the first carry
    loop.body_inputs(operands, loop.at(step))      # what that iteration started from
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax import lax

from .._delivery.deadline import check_deadline
from .._jax.arrays import is_inexact
from .._jaxpr import finiteness
from .._jaxpr.compile.executables import shared_jit
from .._jaxpr.interpreter import masked_update
from .._jaxpr.sites import Body, Site, all_sites, bodies, loop_counts
from .bounded import BoundedFunction

_FOREVER = 2**31 - 1  # the most that a 32-bit step can count
# On the way to a step, a state is saved whenever this share of the way is left. A search mostly goes back one step at a
# time, so a small share saves few states and repeats little.
_SHARE_LEFT = 1 / 8


class LoopState(NamedTuple):
    """A loop after `step` iterations.

    Attributes:
        since: For each floating-point carry, the step at which each entry got its present finiteness.
    """

    step: jax.Array
    carry: list[jax.Array]
    since: list[Any]


def _evaluate(body: Body, args: Sequence[Any]) -> list[jax.Array]:
    return jax.core.eval_jaxpr(body.jaxpr, body.consts, *args)


class Loop:
    """A `scan` or a `while_loop`, with the operands that it got.

    Attributes:
        fixed: How many of the body's inputs are constants. `carried` says how many then are carried.
    """

    def __init__(self, site: Site, operands: list[Any]) -> None:
        self.site, self.operands, self.bodies = site, operands, bodies(site.eqn)
        self.fixed, self.carried = loop_counts(site.eqn)
        self.length: int = site.eqn.params.get("length", _FOREVER)
        self._compiled = shared_jit(self._advance_to)
        first_carry = self.bodies[0].operands[self.fixed : self.fixed + self.carried]
        self._saved = [self._start([operands[i] for i in first_carry])]

    def _start(self, carry: Sequence[Any]) -> LoopState:
        state = LoopState(jnp.int32(0), [], [])
        for value, var in zip(carry, self.site.eqn.outvars):
            aval: Any = var.aval
            state.carry.append(jnp.asarray(value, aval.dtype) if is_inexact(aval) else value)
            state.since.append(jnp.zeros(aval.shape, jnp.int32) if is_inexact(aval) else None)
        return state

    def index(self, step: Any) -> Any:
        """The position in a scan's inputs and outputs that a step works on, and the other way round."""
        return self.length - 1 - step if self.site.eqn.params.get("reverse") else step

    def body_inputs(self, operands: Sequence[Any], state: LoopState) -> list[Any]:
        own = [operands[i] for i in self.bodies[0].operands]
        constants, scanned = own[: self.fixed], own[self.fixed + self.carried :]
        slices = [lax.dynamic_index_in_dim(x, self.index(state.step), keepdims=False) for x in scanned]
        return [*constants, *state.carry, *slices]

    def _advance_to(self, operands: list[Any], state: LoopState, stop: jax.Array) -> LoopState:
        def running(state: LoopState) -> jax.Array:
            """Whether the loop goes on. Under `vmap`, a `while_loop` has one answer for each batch element."""
            if self.site.name == "scan":
                return jnp.bool_(True)
            test_constants = operands[: self.site.eqn.params["cond_nconsts"]]
            return _evaluate(self.bodies[1], [*test_constants, *state.carry])[0]

        def step(state: LoopState) -> LoopState:
            results = _evaluate(self.bodies[0], self.body_inputs(operands, state))
            carry = masked_update(running(state), results[: self.carried], state.carry)
            since = []
            for new, old, when in zip(carry, state.carry, state.since):
                if when is not None:
                    is_same = finiteness.of_entries(jnp.asarray(new), jnp) == finiteness.of_entries(old, jnp)
                    when = jnp.where(is_same, when, state.step + 1)
                since.append(when)
            return LoopState(state.step + 1, carry, since)

        return lax.while_loop(lambda state: (state.step < stop) & jnp.any(running(state)), step, state)

    def _advance(self, state: LoopState, stop: int) -> LoopState:
        check_deadline()
        if stop <= int(state.step):
            return state
        return self._compiled(self.operands, state, jnp.int32(stop))

    def restarted(self, carry: Sequence[Any], stop: int) -> LoopState | None:
        """The state before iteration `stop` from another first carry, or None if an inner loop then runs away."""
        start = self._start(carry)
        if not any(site.name == "while" for site in all_sites(self.bodies[0].jaxpr)):
            return self._advance(start, stop)
        advance = BoundedFunction(self._advance_to, (self.operands, self.at(0), jnp.int32(stop)))
        state, finished = advance(self.operands, start, jnp.int32(stop))
        return state if finished else None

    def end(self) -> LoopState:
        return self._advance(self._saved[0], self.length)

    def at(self, step: int) -> LoopState:
        """The state before iteration `step`.

        The next call mostly asks for a slightly earlier step, so states are saved ever closer to this one.
        """
        self._saved = [state for state in self._saved if int(state.step) <= step]
        while (gap := step - int(self._saved[-1].step)) > 0:
            state = self._advance(self._saved[-1], step - int(gap * _SHARE_LEFT))
            if int(state.step) == int(self._saved[-1].step):
                break  # rounding made the loop end sooner this time
            self._saved.append(state)
        return self._saved[-1]

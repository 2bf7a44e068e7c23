"""A loop that can be wound to any iteration, keeping only a logarithmic number of its states."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax import lax

from .._program.bounded import Rerun
from .._program.deadline import check_deadline
from .._program.finiteness import of_entries as grades
from .._program.graph import is_inexact
from .._program.interpreter import masked_update
from .._program.sites import Body, Site, all_sites, bodies, loop_counts

_FOREVER = 2**31 - 1


class State(NamedTuple):
    """A loop after `step` iterations. `since` has the step at which each carried entry became what it is now:
    finite, infinite or NaN."""

    step: Any
    carry: list[Any]
    since: list[Any]


def _run(body: Body, args: Sequence[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(body.jaxpr, body.consts, *args)


class Loop:
    def __init__(self, site: Site, operands: list[Any]) -> None:
        self.site, self.operands, self.bodies = site, operands, bodies(site.eqn)
        self.fixed, self.carried = loop_counts(site.eqn)
        self.length = site.eqn.params.get("length", _FOREVER)
        self._advance = jax.jit(self._advance_to)
        self._saved = [self.start([operands[i] for i in self.bodies[0].operands[self.fixed :][: self.carried]])]

    def start(self, carry: Sequence[Any]) -> State:
        avals: list[Any] = [var.aval for var in self.site.eqn.outvars]
        carry = [jnp.asarray(x, aval.dtype) if is_inexact(aval) else x for x, aval in zip(carry, avals)]
        return State(
            jnp.int32(0), carry, [jnp.zeros(jnp.shape(x), jnp.int32) if is_inexact(x) else None for x in carry]
        )

    def index(self, step: Any) -> Any:
        """The position in a scan's inputs and outputs that a step works on, and the other way round."""
        return self.length - 1 - step if self.site.eqn.params.get("reverse") else step

    def body_inputs(self, operands: Sequence[Any], state: State) -> list[Any]:
        mine = [operands[i] for i in self.bodies[0].operands]
        xs = [
            lax.dynamic_index_in_dim(x, self.index(state.step), keepdims=False)
            for x in mine[self.fixed + self.carried :]
        ]
        return [*mine[: self.fixed], *state.carry, *xs]

    def _advance_to(self, operands: list[Any], state: State, stop: Any) -> State:
        def going(state: State) -> Any:
            if self.site.name == "scan":
                return jnp.bool_(True)
            return _run(self.bodies[1], [*operands[: self.site.eqn.params["cond_nconsts"]], *state.carry])[0]

        def step(state: State) -> State:
            outs = _run(self.bodies[0], self.body_inputs(operands, state))[: self.carried]
            carry = masked_update(going(state), outs, state.carry)
            since = [
                None
                if when is None
                else jnp.where(grades(jnp.asarray(new), jnp) == grades(old, jnp), when, state.step + 1)
                for new, old, when in zip(carry, state.carry, state.since)
            ]
            return State(state.step + 1, carry, since)

        return lax.while_loop(lambda state: (state.step < stop) & jnp.any(going(state)), step, state)

    def advance(self, state: State, stop: int) -> State:
        check_deadline()
        return self._advance(self.operands, state, jnp.int32(stop)) if stop > int(state.step) else state

    def restarted(self, carry: Sequence[Any], stop: int) -> State | None:
        """The state before iteration `stop` from another first carry, or None if an inner loop then runs away."""
        start = self.start(carry)
        if not any(site.name == "while" for site in all_sites(self.bodies[0].jaxpr)):
            return self.advance(start, stop)
        rerun = Rerun(self._advance_to, (self.operands, self.at(0), jnp.int32(stop)))
        state, finished = rerun(self.operands, start, jnp.int32(stop))
        return state if finished else None

    def end(self) -> State:
        return self.advance(self._saved[0], self.length)

    def at(self, step: int) -> State:
        """The state before iteration `step`. Calls come with falling steps, so states are saved ever closer to it."""
        self._saved = [state for state in self._saved if int(state.step) <= step]
        while (gap := step - int(self._saved[-1].step)) > 0:
            state = self.advance(self._saved[-1], step - gap // 8)
            if int(state.step) == int(self._saved[-1].step):
                break  # rounding made the loop end sooner this time
            self._saved.append(state)
        return self._saved[-1]

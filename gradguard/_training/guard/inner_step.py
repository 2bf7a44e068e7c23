"""The step of the optimizer inside a guard: first looked at, and then taken or left."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from ..._calls.call import Call, Traced
from ..._calls.logging_trace import run_logged
from ..._calls.operation_log import OperationLog
from ..._jax.arrays import is_array
from ..._jax.meshes import varying_axes
from ..._jax.tracing import is_untransformed
from ..rehearsal import Rehearsal, rehearsal_of
from ..wrapping import MonitorFields, states_of
from .step_results import Group


class Outcome(NamedTuple):
    """What a step would give: its updates, its new state, and the `results` that must be finite."""

    updates: Any
    new_state: Any
    results: list[Group]


class Repeatable(NamedTuple):
    """A step that can be run again after a fault. Both functions take its inputs, and neither holds a tracer.

    Attributes:
        traced: Gives it for a replay on the host.
        results: Runs it on the device. None if that would be costly.
    """

    traced: Callable[[Sequence[Any]], Traced]
    results: Callable[[Sequence[Any]], list[Group]] | None = None


def _holds_data(leaf: Any) -> bool:
    """False for the `float0` gradient of an integer, and for a leaf such as a string, which JAX can't select."""
    if is_array(leaf):
        return leaf.dtype != jax.dtypes.float0
    return isinstance(leaf, int | float | complex)


def _zero_if(skip: jax.Array, update: Any) -> Any:
    return jnp.where(skip, jnp.zeros_like(update), update) if _holds_data(update) else update


def _old_if(skipped: jax.Array, old: Any, new: Any) -> jax.Array:
    """One of two leaves, with the shape and the dtype that the optimizer gave the new one."""
    old, new = jnp.asarray(old), jnp.asarray(new)
    return jnp.where(skipped, old if old.dtype == new.dtype else old.astype(new.dtype), new)


class InnerStep:
    """The inner optimizer's step, which is looked at before it is taken.

    Args:
        may_be_reported: Asked in eager code, which then has to be logged as it runs if it is to be replayed.

    Attributes:
        outcome: What it would give.
    """

    def __init__(self, run: Callable[[], Outcome], old_state: Any, may_be_reported: Callable[[], bool]) -> None:
        self._old_state, self._logged = old_state, None
        # A monitor inside the guard has seen a skipped step too, so its counters move on.
        counters = {id(x) for state in states_of(MonitorFields, old_state) for x in state[:2]}
        self._counters = {i for i, leaf in enumerate(jax.tree.leaves(old_state)) if id(leaf) in counters}
        self._rehearsal = rehearsal = rehearsal_of(run)
        if rehearsal is None and is_untransformed() and may_be_reported():
            call, log = Call(run, (), {}), OperationLog()
            flat, layout = call.flat()
            self.outcome: Outcome = layout.result(run_logged(log, flat, []), ((), {}))
            self._logged = call, log, layout
        elif rehearsal is None:
            self.outcome = run()
        else:
            self.outcome = rehearsal.rehearse() if rehearsal.is_cheap else rehearsal.perform(rehearsal.inputs)

    def repeatable(self) -> tuple[Repeatable | None, list[Any]]:
        """The step, if it can be run again, and the inputs that it then needs."""
        if (rehearsal := self._rehearsal) and rehearsal.is_pure:
            repeat = rehearsal.repeater()
            results = (lambda inputs: repeat(inputs).results) if rehearsal.is_cheap else None
            return Repeatable(rehearsal.replayer(), results), rehearsal.inputs
        if self._logged is None:
            return None, []
        call, log, layout = self._logged
        return Repeatable(lambda _: call.trace_log(log, layout)), []

    def take_unless(self, skip: jax.Array) -> tuple[Any, Any]:
        """The updates and the new state, or else zeros and the old state.

        Selects, unlike a `cond`, leave XLA to round a healthy update as it would without the guard.
        """
        updates, new_state, settled = self.outcome.updates, self.outcome.new_state, set()
        if self._rehearsal and self._rehearsal.is_cheap:
            (updates, new_state, _), settled = self._in_place(self._rehearsal, skip)
        new_leaves, tree = jax.tree.flatten(new_state)
        kept = [
            new
            if i in settled or i in self._counters or new is old or not _holds_data(new)
            else _old_if(skip, old, new)
            for i, (new, old) in enumerate(zip(new_leaves, tree.flatten_up_to(self._old_state)))
        ]
        return jax.tree.map(functools.partial(_zero_if, skip), updates), tree.unflatten(kept)

    def _in_place(self, rehearsal: Rehearsal, skip: jax.Array) -> tuple[Any, set[int]]:
        """Run the step, and put each old leaf of the state back as soon as the new one is computed.

        The update is then computed from what is stored, so a moment can be overwritten in place. Also gives the
        positions of the leaves that this has dealt with.
        """
        variables, tree = jax.tree.flatten(rehearsal.variables().new_state)
        # The new value comes first in the select. The order in which a CPU's kernel reads its operands decides which
        # product of a sum is rounded, and that must be as without the guard.
        is_taken = ~skip
        computed, changes, settled = rehearsal.computed(), {}, set()
        for i, (var, old) in enumerate(zip(variables, tree.flatten_up_to(self._old_state))):
            if i in self._counters:
                continue
            if isinstance(var, core.Var) and var in computed and var not in changes and _has_type(old, var.aval, skip):
                changes[var] = lambda new, old=old: jnp.where(is_taken, new, old)
                settled.add(i)
        return rehearsal.perform(rehearsal.inputs, changes), settled


def _has_type(old: Any, aval: Any, skip: jax.Array) -> bool:
    """Whether a select between an old leaf and a new one of this type has that very type."""
    is_same = is_array(old) and _holds_data(old) and jax.typeof(old) == aval
    return is_same and varying_axes(skip) <= varying_axes(old)

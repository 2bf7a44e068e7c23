"""The step of the optimizer inside a guard, whose results are checked first, and then kept or discarded."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from ..._calls.call import Call, TracedCall
from ..._calls.logging_trace import run_logged
from ..._calls.operation_log import OperationLog
from ..._jax.arrays import is_array
from ..._jax.meshes import varying_axes
from ..._jax.tracing import is_untransformed
from ..._jaxpr.interpreter import Interpreter, Rule
from ..._jaxpr.sites import Site
from ..traced_step import TracedStep, trace_if_staging
from ..wrapping import MonitorFields, states_of, with_dtype
from .step_results import Group


class InnerOutcome(NamedTuple):
    """What the inner optimizer's step gives: its updates, its new state, and the `results` that must be finite."""

    updates: Any
    new_state: Any
    results: list[Group]


class RepeatableStep(NamedTuple):
    """The inner step, to be run again after a fault. Both functions take its inputs, and neither holds a tracer.

    Attributes:
        traced: Returns the traced call, for a replay on the host.
        results: Computes `InnerOutcome.results` on the device. None if that would be costly.
    """

    traced: Callable[[Sequence[Any]], TracedCall]
    results: Callable[[Sequence[Any]], list[Group]] | None = None


def _holds_data(leaf: Any) -> bool:
    """False for the `float0` gradient of an integer, and for a leaf such as a string, which JAX can't select."""
    if is_array(leaf):
        return leaf.dtype != jax.dtypes.float0
    return isinstance(leaf, int | float | complex)


def _zero_if(skip: jax.Array, update: Any) -> Any:
    return jnp.where(skip, jnp.zeros_like(update), update) if _holds_data(update) else update


class InnerStep:
    """One step of the inner optimizer. Check its `outcome`, and then call `take_unless`.

    Args:
        may_be_reported: Whether skipping this step would be a fault. If so, eager code is logged as it runs, for a
            replay.
    """

    def __init__(self, run: Callable[[], InnerOutcome], old_state: Any, may_be_reported: Callable[[], bool]) -> None:
        self._old_state, self._logged = old_state, None
        # A monitor inside the guard sees a skipped step too, so its `version` and `step` are not put back.
        counters = {id(x) for state in states_of(MonitorFields, old_state) for x in state[:2]}
        self._counters = {i for i, leaf in enumerate(jax.tree.leaves(old_state)) if id(leaf) in counters}
        self._traced = traced = trace_if_staging(run)
        if traced is None and is_untransformed() and may_be_reported():
            call, log = Call(run, (), {}), OperationLog()
            flat, layout = call.flat()
            self.outcome: InnerOutcome = layout.result(run_logged(log, flat, []), ((), {}))
            self._logged = call, log, layout
        elif traced is None:
            self.outcome = run()
        elif traced.is_cheap:
            self.outcome = traced.preview()
        else:
            self.outcome = traced.run(traced.inputs)

    def repeatable(self) -> tuple[RepeatableStep | None, list[Any]]:
        """The step, if it can be run again, and the inputs that it then needs."""
        if (traced := self._traced) and traced.is_pure:
            repeat = traced.repeater()
            results = (lambda inputs: repeat(inputs).results) if traced.is_cheap else None
            return RepeatableStep(traced.replayer(), results), traced.inputs
        if self._logged is None:
            return None, []
        call, log, layout = self._logged
        return RepeatableStep(lambda _: call.trace_log(log, layout)), []

    def take_unless(self, skip: jax.Array) -> tuple[Any, Any]:
        """The updates and the new state or, if `skip` is set, zeros and the old state.

        It uses selects and no `cond`, so that XLA rounds a healthy update as it would without the guard.
        """
        updates, new_state, selected = self.outcome.updates, self.outcome.new_state, set()
        if self._traced and self._traced.is_cheap:
            (updates, new_state, _), selected = self._in_place(self._traced, skip)
        leaves, tree = jax.tree.flatten(new_state)
        for i, (new, old) in enumerate(zip(leaves, tree.flatten_up_to(self._old_state))):
            if i not in selected and i not in self._counters and new is not old and _holds_data(new):
                new = jnp.asarray(new)
                leaves[i] = jnp.where(skip, with_dtype(old, new.dtype), new)
        return jax.tree.map(functools.partial(_zero_if, skip), updates), tree.unflatten(leaves)

    def _in_place(self, traced: TracedStep, skip: jax.Array) -> tuple[Any, set[int]]:
        """Run the step, and select between each old and new leaf of the state as soon as the new one is computed.

        The update is then computed from the selected value, so XLA can overwrite a moment in place. Also returns the
        positions of the leaves that this has dealt with.
        """
        variables, tree = jax.tree.flatten(traced.variables().new_state)
        computed = {var for eqn in traced.jaxpr.eqns for var in eqn.outvars}
        old_values: dict[core.Var, jax.Array] = {}
        selected = set()
        for i, (var, old) in enumerate(zip(variables, tree.flatten_up_to(self._old_state))):
            is_new_variable = isinstance(var, core.Var) and var in computed and var not in old_values
            if is_new_variable and i not in self._counters and _has_type(old, var.aval, skip):
                old_values[var] = old
                selected.add(i)
        # The new value comes first in the select. The order in which a CPU's kernel reads its operands decides which
        # product of a sum is rounded, and that must be as without the guard.
        is_taken = ~skip

        def with_selects(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
            outs = zip(site.eqn.outvars, interpreter.default(site, args))
            return [jnp.where(is_taken, new, old_values[var]) if var in old_values else new for var, new in outs]

        def choose(site: Site) -> Rule | None:
            return with_selects if site.parent is None and any(var in old_values for var in site.eqn.outvars) else None

        return traced.run(traced.inputs, choose), selected


def _has_type(old: Any, aval: Any, skip: jax.Array) -> bool:
    """Whether a select on `skip` between an old leaf and a new one of type `aval` has that type too."""
    is_same = is_array(old) and _holds_data(old) and jax.typeof(old) == aval
    return is_same and varying_axes(skip) <= varying_axes(old)

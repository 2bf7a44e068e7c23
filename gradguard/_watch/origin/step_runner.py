"""Runs one recorded step again, without repeating its side effects, such as prints, checks and monitors."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.extend import core

from ..._calls.call import Call, TracedCall
from ..._calls.lru_cache import LruCache
from ..._calls.operation_log import LoggedOperation
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.rewrite.side_effects import USES_A_REF, NotReplayable, quiet_rule
from ..._jaxpr.sites import Site, all_sites, binders
from ..history.flat import TreeStructure, UserStep, call
from ..history.step_history import StepRecord
from ..history.through_jit import PythonNumbers, pack, unpack

MAX_KNOWN_OPERATIONS = 4096


class StepRunner:
    """Runs recorded steps. It lasts as long as the watch does, so that nothing is compiled twice.

    Attributes:
        steps: How many it has run.
        has_compiled_anew: Whether any ran with another executable than the user's, which may round differently.
    """

    def __init__(self, step: UserStep) -> None:
        self.step, self.steps, self.has_compiled_anew = step, 0, False
        self._numbers = PythonNumbers()
        self._quiet_step = jax.jit(
            lambda structure, leaves: pack(_call_quietly(_flat_step(step, structure), unpack(leaves))), static_argnums=0
        )
        self._is_silent: dict[TreeStructure, bool] = {}
        self._quiet_operations = LruCache[Callable[..., Sequence[Any]] | None](MAX_KNOWN_OPERATIONS)

    def traced(self, record: StepRecord, leaves: Sequence[Any]) -> TracedCall:
        """The step's jaxpr, from flat arguments to flat results, with the user's names for the arguments."""
        if record.program is None:
            named = Call(_flat_step(self.step, record.inputs.structure), (list(leaves),), {})
            named.leaf_names = record.names
            return named.trace_to_diagnose()
        # A NaN or an infinity that Python supplied is made an array. The report can then name it as an input, where it
        # would otherwise be taken for a literal in the source.
        leaves = [jnp.asarray(x) if isinstance(x, float) and not math.isfinite(x) else x for x in leaves]
        named = Call(record.program.run, (leaves,), {})
        named.leaf_names = record.names
        return dataclasses.replace(named.trace(), log=record.program.log)

    def __call__(self, record: StepRecord, leaves: Sequence[Any]) -> list[Any]:
        """The flat results.

        The user's own executables are used if they have no side effect: they round as the run did.
        """
        self.steps += 1
        if record.program:
            return record.program.run(leaves, self._apply_quietly)
        structure = record.inputs.structure
        if structure not in self._is_silent:
            self._is_silent[structure] = not _with_side_effects(self.traced(record, leaves).jaxpr)
        if self._is_silent[structure]:
            return _flat_step(self.step, structure)(leaves)
        self.has_compiled_anew = True
        return unpack(self._numbers.run(functools.partial(self._quiet_step, structure), structure, leaves))

    def _apply_quietly(self, operation: LoggedOperation, operands: list[Any]) -> Sequence[Any]:
        key = operation.kind, *map(jax.typeof, operands)
        quiet = self._quiet_operations.get(key, lambda: self._quiet_form(operation, operands))
        return (quiet or operation.apply)(*operands)

    def _quiet_form(self, operation: LoggedOperation, operands: list[Any]) -> Callable[..., Sequence[Any]] | None:
        """A logged operation without its side effects. None if it has none."""
        traced = Call(operation.apply, operands, {}).trace()
        if not (sites := _with_side_effects(traced.jaxpr)):
            return None
        quiet = functools.partial(_call_quietly, operation.apply)
        if all(len(site.lineage) == 1 for site in sites):  # a bare print, with no `jit` around it
            return quiet
        self.has_compiled_anew = True
        return jax.jit(quiet)


def _with_side_effects(jaxpr: core.Jaxpr) -> list[Site]:
    if not all(isinstance(var.aval, jax.core.ShapedArray) for var in binders(jaxpr)):
        raise NotReplayable(USES_A_REF)
    return [site for site in all_sites(jaxpr) if quiet_rule(site)]


def _flat_step(step: UserStep, structure: TreeStructure) -> Callable[[Sequence[Any]], list[Any]]:
    """The step as a function from its arguments' leaves to its results' leaves. It works on copies of NNX objects."""
    return lambda leaves: call(step, structure.build(leaves)).leaves


def _call_quietly(fun: Callable[..., Any], *args: Any) -> Any:
    """`fun(*args)`, with its prints, checks and monitors taken out."""
    traced = Call(fun, args, {}).trace()
    return traced.layout.result(Interpreter(traced.jaxpr, quiet_rule, sealed=True)(*traced.values))

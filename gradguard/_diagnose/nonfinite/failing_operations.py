"""A quick way to tell whether two failing steps have the same fault.

A diagnosis takes seconds, and a run may fail thousands of times. So each failing step is only run once more, compiled,
with a flag for each operation whose result is worse than its operands. For `sqrt(a) + log(b)` that flags the `sqrt` if
`a` is negative, and the `log` if `b` is. Steps with the same flags need only one diagnosis.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..._calls.subject import Subject
from ..._check.observer import condition_failed, is_check, passed_through, quiet_but_for_checks
from ..._jax.arrays import is_inexact
from ..._jaxpr import finiteness
from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.devices import uncommitted
from ..._jaxpr.finiteness import FINITE, to_host, worst
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.observe import Observed, Observer, Visit
from ..._jaxpr.sites import Site, bodies
from ..._ops import Trait, has_trait
from ..._replay.replay import EquationId, Replay, replay_arguments


class MakesNonFinite(Observer[jax.Array]):
    """Records whether each operation has ever made a NaN or an infinity, and whether each `gg.check` has ever failed.

    Args:
        counts_conversions: Whether turning an infinity into NaN counts too.
    """

    def __init__(self, counts_conversions: bool = True) -> None:
        self._counts_conversions = counts_conversions

    def watches(self, site: Site) -> bool:
        if is_check(site):
            return True
        makes_floats = any(is_inexact(var.aval) for var in site.eqn.outvars)
        return makes_floats and not has_trait(site.name, Trait.KEEPS_FINITE) and not bodies(site.eqn)

    def start(self, site: Site) -> jax.Array:
        return jnp.zeros((), bool)

    def run(self, interpreter: Interpreter, site: Site, operands: list[jax.Array]) -> list[jax.Array]:
        return passed_through(site, operands) if is_check(site) else interpreter.default(site, operands)

    def note(self, record: jax.Array, visit: Visit) -> jax.Array:
        if is_check(visit.site):
            return record | jnp.any(condition_failed(visit))
        before, after = _worst_of(visit.operands), _worst_of(visit.results)
        if self._counts_conversions:
            return record | (after > before)
        return record | ((after > before) & (before == FINITE.value))


def _worst_of(values: Sequence[Any]) -> jax.Array:
    found = jnp.int8(FINITE.value)
    for value in filter(is_inexact, values):
        found = jnp.maximum(found, jnp.max(finiteness.of_entries(value, jnp), initial=FINITE.value))
    return found


class FailingOperations:
    """Finds the operations that fail in a step. It is made from one step, and can be called on any of the same program.

    Attributes:
        program: The `program_of` the steps that it can be called on.
    """

    def __init__(self, subject: Subject) -> None:
        self.program = self.program_of(subject)
        replay = Replay(subject, gradient=bool(subject.wrt), quiet=quiet_but_for_checks)
        observed = Observed(replay.jaxpr, MakesNonFinite())
        # The replay itself is not kept, since it holds the first step's arrays.
        self._constants, self._equations = replay.constants, [EquationId.of(site) for site in observed.sites]

        def flags(*values: Any) -> jax.Array:
            records = observed.records(*values)
            return jnp.array([records[site.path] for site in observed.sites], bool)

        self._flags = shared_jit(flags)

    @staticmethod
    def program_of(subject: Subject) -> Hashable:
        gaps = None if subject.cotangents is None else tuple(cotangent is None for cotangent in subject.cotangents)
        return str(subject.traced.jaxpr), tuple(subject.wrt), gaps, subject.mesh

    def __call__(self, subject: Subject) -> Hashable:
        """A key that is equal for the same fault: the failing operations, and which inputs have NaN or inf."""
        arguments = replay_arguments(subject, gradient=bool(subject.wrt))
        constants = map(uncommitted, self._constants)  # this step may be replayed elsewhere than the first
        flags = to_host(self._flags(*constants, *arguments))
        failing = frozenset(equation for equation, flag in zip(self._equations, flags) if flag)
        return failing, tuple(map(worst, arguments))

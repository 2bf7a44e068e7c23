"""Replays with a change in the traced program, for where the source can't be edited and run again.

A remedy is best put in before the program is differentiated, so that the derivative is the safe function's own. That
can't be done for a line that is already differentiated, as in a whole train step, or that a custom rule hides. There
the finished program is changed instead: the steps of the derivative get slope 0 where they were singular, which is the
safe primitives' convention. A library's remedy need not follow it, so its own slope is tried first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from ... import _ops
from ..._calls.subject import Subject
from ..._jax.arrays import is_inexact
from ..._jaxpr.interpreter import Choose, Interpreter, Rule
from ..._jaxpr.sites import SEALED, Site, all_sites
from ..._ops import Remedy, Trait
from ..._repair.strong_zeros import repair_rule, strong_zeros
from ..._replay.replay import Replay, expression_of
from ..._replay.run import Run
from ..._report.evidence import Made
from ..nonfinite.culprit import Culprit


@dataclass(frozen=True)
class StandIns:
    """The changes made so far: those that apply `before` the subject is differentiated, and those `after`."""

    subject: Subject
    before: Sequence[Choose] = ()
    after: Sequence[Choose] = ()
    has_strong_zeros: bool = False

    def with_remedy(self, culprit: Culprit, remedy: Remedy) -> "StandIns":
        """These, and a remedy at every call of a culprit's expression."""
        expression, origin = culprit.expression, culprit.evidence.origin
        in_slope = isinstance(origin, Made) and origin.in_slope
        may_flatten = _ops.is_built_in(remedy) or _has_finite_slope(remedy, culprit)
        here = [site for site in all_sites(self.subject.traced.jaxpr) if expression_of(site) == expression]
        targets = [site for site in here if site.eqn.primitive in remedy.replacements]
        is_hidden = any(outer.name in SEALED for site in targets for outer in site.lineage)
        is_differentiated = any("jvp(" in site.transforms for site in here)

        def replace(site: Site) -> Rule | None:
            replacement = remedy.replacements.get(site.eqn.primitive)
            return _ops.as_rule(replacement) if replacement and expression_of(site) == expression else None

        def replace_or_flatten(site: Site) -> Rule | None:
            may_be_singular = _ops.has_trait(site.name, Trait.IN_SINGULAR_SLOPES) and is_inexact(
                site.eqn.outvars[0].aval
            )
            if not may_be_singular or expression_of(site) != expression:
                return replace(site)
            if in_slope:
                return _flattened
            return replace(site) or (_flattened if is_differentiated else None)

        if targets and not is_hidden and not is_differentiated:
            return StandIns(self.subject, [*self.before, replace], self.after)
        return StandIns(self.subject, self.before, [*self.after, replace_or_flatten if may_flatten else replace])

    def stabilized(self) -> "StandIns":
        """These, and the strong zeros and repair rules of `stabilize`."""
        return StandIns(self.subject, [*self.before, repair_rule], self.after, has_strong_zeros=True)

    def replay_like(self, run: Run) -> Replay:
        """With the gradient, if there is one. It is left out if `run` did without it, and it takes much memory."""
        changed = self._replay(gradient=bool(self.subject.wrt))
        if changed.gradient and not run.replay.gradient and changed.is_heavy:
            return self._replay(gradient=False)
        return changed

    def _replay(self, gradient: bool) -> Replay:
        def rewrite(jaxpr: core.Jaxpr) -> Interpreter:
            if self.has_strong_zeros:
                return strong_zeros(jaxpr)
            return Interpreter(jaxpr, _first_of(self.after))

        is_rewritten = self.after or self.has_strong_zeros
        return Replay(self.subject, gradient, _first_of(self.before), rewrite if is_rewritten else None)


def _first_of(choices: Sequence[Choose]) -> Choose:
    def choose(site: Site) -> Rule | None:
        for choice in choices:
            if rule := choice(site):
                return rule
        return None

    return choose


def _flattened(interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
    """A step of a derivative, which gives 0 wherever it would have made finite operands non-finite."""
    (result,) = interpreter.default(site, operands)
    is_singular = ~jnp.isfinite(result)
    for operand in filter(is_inexact, operands):
        is_singular &= jnp.isfinite(operand)
    return [jnp.where(is_singular, 0, result)]


def _has_finite_slope(remedy: Remedy, culprit: Culprit) -> bool:
    """Whether a remedy's slope is seen to be finite at the failing entry. Only an elementwise operation has one."""
    origin, site = culprit.evidence.origin, culprit.site
    if site is None or not isinstance(origin, Made) or origin.operands is None:
        return False
    eqn = site.eqn
    avals: list[Any] = [var.aval for var in eqn.invars]
    operands = [jnp.asarray(value, aval.dtype) for value, aval in zip(origin.operands.values, avals)]

    def replaced(*operands: jax.Array) -> jax.Array:
        result = remedy.replacements[eqn.primitive](*operands, **eqn.params)
        return eqn.primitive.bind(*operands, **eqn.params) if result is NotImplemented else result

    result, pull_back = jax.vjp(replaced, *operands)
    slopes = pull_back(jnp.ones_like(result))
    return all(jnp.isfinite(slope).all() for slope, operand in zip(slopes, operands) if is_inexact(operand))

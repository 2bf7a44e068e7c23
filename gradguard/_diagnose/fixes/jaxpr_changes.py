"""Trying a change in the jaxpr, where the user's source can't be edited and run again. Reports call this a stand-in.

A remedy, such as `gg.safe_sqrt`, is best put in before the program is differentiated, so that the derivative is the
remedy's own. That can't be done for a line that is already differentiated, as in a whole train step, or that is inside
a custom rule. There the operations of the derivative are changed to give 0 where they were singular, as a safe
primitive's would. A library's remedy need not have that slope, so for it this is done only if its own slope is finite.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ... import _ops
from ..._calls.subject import Subject
from ..._jax.arrays import is_inexact
from ..._jaxpr.interpreter import Choose, Interpreter, Rule
from ..._jaxpr.sites import SEALED, Site, all_sites
from ..._ops import Remedy, Trait
from ..._repair.strong_zeros import repair_rule, strong_zeros
from ..._replay.replay import Replay, expression_of
from ..._replay.run import Run
from ..._report.evidence.nonfinite import MadeByOperation
from ..nonfinite.culprit import Culprit
from .rewrites import Candidate


def replay_with(changes: Sequence[tuple[Culprit, Candidate]], subject: Subject, like: Run) -> Replay:
    """A replay with each candidate's remedy at its culprit. A candidate without a remedy means `gg.stabilize`.

    It has the gradient, unless that takes much memory and the run `like` did without it.
    """
    before: list[Choose] = []  # the rules that apply before the subject is differentiated
    after: list[Choose] = []
    rewrite = None
    for culprit, candidate in changes:
        if candidate.remedy is None:
            before.append(repair_rule)
            rewrite = strong_zeros
        elif _can_replace_before_differentiating(subject, culprit, candidate.remedy):
            before.append(functools.partial(_replacement, culprit, candidate.remedy))
        else:
            after.append(_in_differentiated_program(subject, culprit, candidate.remedy))
    if after and rewrite is None:
        rewrite = functools.partial(Interpreter, choose=_first_of(after))
    replay = Replay(subject, bool(subject.wrt), _first_of(before), rewrite)
    if replay.gradient and not like.replay.gradient and replay.is_heavy:
        return Replay(subject, False, _first_of(before), rewrite)
    return replay


def _first_of(choices: Sequence[Choose]) -> Choose:
    return lambda site: next(filter(None, (choose(site) for choose in choices)), None)


def _sites_of(subject: Subject, culprit: Culprit) -> list[Site]:
    return [site for site in all_sites(subject.traced.jaxpr) if expression_of(site) == culprit.expression]


def _is_differentiated(sites: Sequence[Site]) -> bool:
    return any(site.differentiated for site in sites)


def _can_replace_before_differentiating(subject: Subject, culprit: Culprit, remedy: Remedy) -> bool:
    sites = _sites_of(subject, culprit)
    targets = [site for site in sites if site.eqn.primitive in remedy.replacements]
    is_in_custom_rule = any(outer.name in SEALED for site in targets for outer in site.lineage)
    return bool(targets) and not is_in_custom_rule and not _is_differentiated(sites)


def _replacement(culprit: Culprit, remedy: Remedy, site: Site) -> Rule | None:
    replacement = remedy.replacements.get(site.eqn.primitive)
    return _ops.as_rule(replacement) if replacement and expression_of(site) == culprit.expression else None


def _in_differentiated_program(subject: Subject, culprit: Culprit, remedy: Remedy) -> Choose:
    origin = culprit.evidence.origin
    in_slope = isinstance(origin, MadeByOperation) and origin.in_slope
    may_flatten = _ops.is_built_in(remedy) or _has_finite_slope(remedy, culprit)
    is_differentiated = _is_differentiated(_sites_of(subject, culprit))

    def choose(site: Site) -> Rule | None:
        replacement = _replacement(culprit, remedy, site)
        may_be_singular = _ops.has_trait(site.name, Trait.IN_SINGULAR_SLOPES) and is_inexact(site.eqn.outvars[0].aval)
        if not may_flatten or not may_be_singular or expression_of(site) != culprit.expression:
            return replacement
        return _flattened if in_slope or (is_differentiated and replacement is None) else replacement

    return choose


def _flattened(interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
    """Run an operation of a derivative, but give 0 wherever it makes a NaN or an infinity from finite operands."""
    (result,) = interpreter.default(site, operands)
    is_singular = ~jnp.isfinite(result)
    for operand in filter(is_inexact, operands):
        is_singular &= jnp.isfinite(operand)
    return [jnp.where(is_singular, 0, result)]


def _has_finite_slope(remedy: Remedy, culprit: Culprit) -> bool:
    """Whether a remedy's slope is seen to be finite at the failing entry. Only an elementwise operation has one."""
    origin, site = culprit.evidence.origin, culprit.site
    if site is None or not isinstance(origin, MadeByOperation) or origin.operands is None:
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

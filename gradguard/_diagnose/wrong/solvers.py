"""Blame for a wrong derivative that comes from an implicit solve, or from a primitive that the user defined.

A solve's operands depend on each other, as a matrix and its factors do, so it can't be tested on its own. It is tested
in place instead: it is to blame if the derivative of what goes in is right, and that of what comes out is wrong.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from ... import _ops
from ..._calls.call import Call, TracedCall
from ..._delivery.deadline import check_deadline
from ..._jax.arrays import is_inexact
from ..._jax.custom_rules import is_implicit_solve
from ..._jaxpr.graph import Node
from ..._jaxpr.observe import Observed, Observer, Visit, loop_depth
from ..._jaxpr.sites import Site
from ..._replay.unsharded import IMPLICIT_SOLVE
from ..._report.evidence.verify import VerdictCode
from ..._report.evidence.wrong import Unconverged, WrongSolve
from ..._source import frames
from ..._source.files import FRAMEWORK, authorship
from ..._verify.verdicts import verify_formula
from ..places import place_of
from .samples import sampled_calls

MOST_CALLS = 64  # the residual of a solve in a loop is measured at this many of its calls

_Pick = Callable[[Visit], list[jax.Array]]


def _users_rule(site: Site) -> types.CodeType | None:
    """The code of a primitive's JVP rule, if the user wrote it."""
    code = getattr(ad.primitive_jvps.get(site.eqn.primitive), "__code__", None)
    return code if code and authorship(code.co_filename) != FRAMEWORK else None


def is_solver(site: Site) -> bool:
    return is_implicit_solve(site.eqn) or IMPLICIT_SOLVE in site.transforms or _users_rule(site) is not None


def blame_solver(traced: TracedCall, wrt: Sequence[int], node: Node, perturbed: set[int]) -> WrongSolve | None:
    def perturbed_operands(visit: Visit) -> list[jax.Array]:
        return [operand for operand, slot in zip(visit.operands, node.ins) if slot in perturbed]

    site = node.site
    is_wrong_after = _has_wrong_slope(traced, wrt, site, lambda visit: visit.results)
    if not is_wrong_after or _has_wrong_slope(traced, wrt, site, perturbed_operands):
        return None
    code = _users_rule(site)
    rule = frames.definition(code.co_filename, code.co_firstlineno, code.co_name) if code else None
    return WrongSolve(place_of(site), rule)


def blame_convergence(traced: TracedCall, wrt: Sequence[int], site: Site) -> Unconverged | None:
    """If a site is a solve that stopped before its solution, which an implicit derivative assumes: its worst call."""
    measure = _ops.residual_of(site)
    if measure is None:
        return None
    compiled = jax.jit(lambda operands: measure(site, operands))
    unconverged: list[tuple[_ops.Residual, list[int]]] = []
    for operands, iterations in sampled_calls(traced, site, MOST_CALLS):
        check_deadline()
        residual: Any = jax.device_get(compiled(operands))
        if residual is None:
            return None
        if residual.size > residual.negligible:
            unconverged.append((residual, iterations))
    if not unconverged:
        return None
    residual, iterations = max(unconverged, key=lambda each: each[0].size)
    # In a loop, this call's operands already have a wrong slope from earlier calls, so the residual has to suffice.
    if not loop_depth(site) and not _has_wrong_slope(traced, wrt, site, lambda visit: visit.results[: residual.count]):
        return None
    return Unconverged(place_of(site, iterations=iterations, library_frames=()), float(residual.size))


class _WeightedSum(NamedTuple):
    was_called: jax.Array
    value: jax.Array


class _KeepWeightedSum(Observer[_WeightedSum]):
    """Keeps a sum, with fixed random weights, of the values that `pick` takes from a site's first call."""

    def __init__(self, site: Site, pick: _Pick) -> None:
        self._site, self._pick, self._dtype = site, pick, jnp.result_type(float)

    def watches(self, site: Site) -> bool:
        return site.path == self._site.path

    def start(self, site: Site) -> _WeightedSum:
        return _WeightedSum(jnp.bool_(False), jnp.zeros((), self._dtype))

    def note(self, record: _WeightedSum, visit: Visit) -> _WeightedSum:
        random, total = np.random.default_rng(0), jnp.zeros((), self._dtype)
        for value in filter(is_inexact, self._pick(visit)):
            total += jnp.sum(random.uniform(0.5, 1.5, value.shape) * value).real.astype(self._dtype)
        return _WeightedSum(jnp.bool_(True), jnp.where(record.was_called, record.value, total))


def _has_wrong_slope(traced: TracedCall, wrt: Sequence[int], site: Site, pick: _Pick) -> bool:
    """Whether the values that `pick` takes from a site have a wrong derivative with respect to the leaves."""
    check_deadline()
    program = Observed(traced.jaxpr, _KeepWeightedSum(site, pick), differentiable=True)
    part = Call(lambda *values: program.records(*values)[site.path].value, traced.values, {}).trace()
    return int(verify_formula(part, [part.closed + i for i in wrt]).code) == VerdictCode.WRONG

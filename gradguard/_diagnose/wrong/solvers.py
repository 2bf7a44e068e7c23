"""Blame for a wrong derivative that comes from an implicit solve, or from a primitive that the user defined.

A solve's operands depend on each other, as a matrix and its factors do, so it can't be tested on its own. It is tested
in place instead: it is guilty if the derivative of what goes in is right, and that of what comes out is wrong.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from ..._calls.call import Call, Traced
from ..._delivery.deadline import check_deadline
from ..._jax.arrays import is_inexact
from ..._jax.custom_rules import is_implicit_solve
from ..._jaxpr.graph import Node
from ..._jaxpr.observe import Observed, Observer, Visit
from ..._jaxpr.sites import Site
from ..._replay.unsharded import IMPLICIT_SOLVE
from ..._report.evidence import WrongSolve
from ..._source import frames
from ..._verify import Code, verify_formula
from ..places import place_of

_Pick = Callable[[Visit], list[jax.Array]]


def _users_rule(site: Site) -> types.CodeType | None:
    """The code of a primitive's JVP rule, if the user wrote it."""
    code = getattr(ad.primitive_jvps.get(site.eqn.primitive), "__code__", None)
    return code if code and frames.authorship(code.co_filename) != frames.FRAMEWORK else None


def is_solver(site: Site) -> bool:
    return is_implicit_solve(site.eqn) or IMPLICIT_SOLVE in site.transforms or _users_rule(site) is not None


def blame_solver(traced: Traced, wrt: Sequence[int], node: Node, perturbed: set[int]) -> WrongSolve | None:
    def perturbed_operands(visit: Visit) -> list[jax.Array]:
        return [operand for operand, slot in zip(visit.operands, node.ins) if slot in perturbed]

    site = node.site
    if not has_wrong_slope(traced, wrt, site, lambda visit: visit.results) or has_wrong_slope(
        traced, wrt, site, perturbed_operands
    ):
        return None
    code = _users_rule(site)
    rule = frames.definition(code.co_filename, code.co_firstlineno, code.co_name) if code else None
    return WrongSolve(place_of(site), rule)


class _Mixture(NamedTuple):
    was_called: jax.Array
    value: jax.Array


class _Mixer(Observer[_Mixture]):
    """Keeps a fixed random mixture of some values of a site's first call."""

    def __init__(self, site: Site, pick: _Pick) -> None:
        self._site, self._pick, self._dtype = site, pick, jnp.result_type(float)

    def watches(self, site: Site) -> bool:
        return site.path == self._site.path

    def start(self, site: Site) -> _Mixture:
        return _Mixture(jnp.bool_(False), jnp.zeros((), self._dtype))

    def note(self, record: _Mixture, visit: Visit) -> _Mixture:
        random, mixed = np.random.default_rng(0), jnp.zeros((), self._dtype)
        for value in filter(is_inexact, self._pick(visit)):
            mixed += jnp.sum(random.uniform(0.5, 1.5, value.shape) * value).real.astype(self._dtype)
        return _Mixture(jnp.bool_(True), jnp.where(record.was_called, record.value, mixed))


def has_wrong_slope(traced: Traced, wrt: Sequence[int], site: Site, pick: _Pick) -> bool:
    """Whether the derivative is wrong from the leaves up to some values of a site."""
    check_deadline()
    program = Observed(traced.jaxpr, _Mixer(site, pick), differentiable=True)

    def mixture(*values: Any) -> jax.Array:
        return program.records(*values)[site.path].value

    part = Call(mixture, traced.values, {}).trace()
    result = verify_formula(part, [part.closed + i for i in wrt])
    return int(result.code) == Code.WRONG

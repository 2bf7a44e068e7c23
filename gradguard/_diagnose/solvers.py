"""Blame for a wrong derivative that comes from an implicit solve, or from a primitive that the user defined.

A solve's operands depend on each other, as a matrix and its factors do, so it can't be tested on its own. It is tested
in place instead: it is guilty if the derivative of what goes in is right, and that of what comes out is wrong.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from .._program import compat, source
from .._program.calls import Call, Traced
from .._program.deadline import check_deadline
from .._program.graph import Node, is_inexact
from .._program.interpreter import Interpreter
from .._program.local import quiet_rule
from .._program.sites import Site
from .._report import Finding
from .._verify import Code, verify_traced
from .words import finding_at, subject_of

_FIX = "Check that the solve converges, and that its tangent or transposed solve inverts the right matrix."


def _own_rule(site: Site) -> Any:
    """The code of a primitive's JVP rule, if the user wrote it."""
    code = getattr(ad.primitive_jvps.get(site.eqn.primitive), "__code__", None)
    return code if code and source.authorship(code.co_filename) != source.FRAMEWORK else None


def is_solver(site: Site) -> bool:
    return compat.is_implicit_solve(site.eqn) or _own_rule(site) is not None


def _code(traced: Traced, indices: Sequence[int], site: Site, operands: Collection[int] | None) -> int:
    """The verdict on a random mixture of some operands of a site's first call or, given none, of its results."""
    real = jnp.result_type(float)

    def tap(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        outs, random = interpreter.default(site, args), np.random.default_rng(0)
        arrays = filter(is_inexact, outs if operands is None else [args[i] for i in operands])
        mixed = sum(jnp.sum(random.uniform(0.5, 1.5, x.shape) * x).real.astype(real) for x in arrays)
        called, total = interpreter.state[site.path]
        interpreter.state[site.path] = jnp.bool_(True), jnp.where(called, total, mixed)
        return outs

    def mixture(*values: Any) -> Any:
        choose = lambda other: tap if other.path == site.path else quiet_rule(other)
        interpreter = Interpreter(traced.jaxpr, choose, sealed=True)
        interpreter.state[site.path] = jnp.bool_(False), jnp.zeros((), real)
        interpreter(*values)
        return interpreter.state[site.path][1]

    check_deadline()
    part = Call(mixture, traced.values, {}).trace()
    return int(verify_traced(part, [part.closed + i for i in indices], exhaustive=False, finite=True).code)


def blame_solver(traced: Traced, indices: Sequence[int], node: Node, moving: set[int]) -> Finding | None:
    site, operands = node.site, [i for i, slot in enumerate(node.ins) if slot in moving]
    if _code(traced, indices, site, None) != Code.WRONG or _code(traced, indices, site, operands) == Code.WRONG:
        return None
    cause = f"{subject_of(site)} has a wrong derivative: that of its operands is right, and that of its result is not."
    fix, details = _FIX, {"arguments": [], "pattern": None}
    if code := _own_rule(site):
        rule = source.definition(code.co_filename, code.co_firstlineno, code.co_name)
        fix, details = f"Correct the rule at {rule.place}.", details | {"rule": rule.to_dict()}
    return finding_at(site, "wrong", cause, fix, phase="backward", details=details)

"""Entries for solvers: the equation behind an implicit derivative, and the events that end a simulation.

An implicit derivative is that of the exact solution, wherever the solver has stopped. So each kind of solve says here
how to evaluate its equation, which tells a solve that was cut short from one whose derivative is wrong.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._jax.arrays import is_inexact
from .._jax.custom_rules import custom_closed_over
from .._jax.equations import bind
from .._jax.solves import equation_of_solve
from .._jaxpr.flat import lower, substituted
from .._jaxpr.identify.functions import is_inside
from .._jaxpr.identify.kernels import foreign_body
from .._jaxpr.observe import Observed, Observer, Visit
from .._jaxpr.sites import Site, all_sites, bodies
from .operation import Entries, Named, Operation, Residual, Trait

# A solution that is off by this share of its size counts as unconverged. That is 1,000 roundings in float32, and about
# the least that puts a gradient off by enough to be called wrong.
_UNCONVERGED = 1e-4
_SMALLEST_SIZE = 1e-2  # a solution near 0 has no size of its own


def _largest(tree: Any) -> jax.Array:
    return jnp.max(jnp.stack([jnp.max(jnp.abs(leaf), initial=0) for leaf in jax.tree.leaves(tree)]))


def _residual(equation: Callable[[Any], Any], solution: Any) -> Residual:
    """The residual at a solution, beside the residual that moving the solution by `_UNCONVERGED` of its size causes."""
    random, step = np.random.default_rng(0), _UNCONVERGED * jnp.maximum(_largest(solution), _SMALLEST_SIZE)
    moved = jax.tree.map(lambda x: x + (step * random.choice([-1.0, 1.0], x.shape)).astype(x.dtype), solution)
    here = equation(solution)
    change = jax.tree.map(jnp.subtract, equation(moved), here)
    return Residual(_largest(here), _largest(change), len(jax.tree.leaves(solution)))


def _of_jax(site: Site, operands: Sequence[Any]) -> Residual | None:
    posed = equation_of_solve(site.eqn, operands)
    if posed is None:
        return None
    equation, count = posed
    return _residual(equation, bind(site.eqn, operands)[:count])


def _is_lineax_solve(primitive: core.Primitive, params: dict[str, Any]) -> bool:
    if primitive.name == "vprim":  # Equinox's form of a primitive under `vmap`
        return _is_lineax_solve(params["prim"], dict(params["params"]))
    return primitive.name == "linear_solve"


def _on_lineax_arguments(
    measure: Callable[..., Residual | None], params: dict[str, Any], operands: Sequence[Any]
) -> Residual | None:
    """Call `measure` with the arguments of a Lineax solve: the operator, the state, the vector and so on.

    The primitive's operands are only their arrays, and Equinox puts them together again.
    """
    from equinox.internal import filter_primitive_def  # slow to import, and Lineax has done so by now

    if "prim" not in params:
        return filter_primitive_def(measure)(*operands, **params | {"flatten": lambda result: result})
    one_example = lambda *example: _on_lineax_arguments(measure, dict(params["params"]), example)
    batch = jax.vmap(one_example, params["__batch_axes"], axis_size=params["__axis_size"])(*operands)
    return batch and jax.tree.map(lambda x: x[jnp.argmax(batch.size - batch.negligible)], batch)


def _of_lineax(site: Site, operands: Sequence[Any]) -> Residual | None:
    def measure(operator: Any, state: Any, vector: Any, options: Any, solver: Any, throw: bool) -> Residual | None:
        if operator.in_size() != operator.out_size():
            return None  # the residual of least squares isn't meant to be 0
        solution, _, _ = solver.compute(state, vector, options)
        return _residual(lambda x: jax.tree.map(jnp.subtract, operator.mv(x), vector), solution)

    body = foreign_body(site) if _is_lineax_solve(site.eqn.primitive, site.eqn.params) else None
    if body is None or not any(inner.name == "while" for inner in all_sites(body[0])):
        return None
    return _on_lineax_arguments(measure, site.eqn.params, operands)


class _LastOperands(Observer[list[jax.Array]]):
    def __init__(self, site: Site) -> None:
        self._site = site

    def watches(self, site: Site) -> bool:
        return site.path == self._site.path

    def start(self, site: Site) -> list[jax.Array]:
        avals: list[Any] = [var.aval for var in site.eqn.invars]
        return [jnp.zeros(aval.shape, aval.dtype) for aval in avals]

    def note(self, record: list[jax.Array], visit: Visit) -> list[jax.Array]:
        return visit.operands


def _of_optimistix(site: Site, operands: Sequence[Any]) -> Residual | None:
    """The residual of an Optimistix solve.

    The equation appears only in the derivative rule, which hands it to Lineax as a function and a point. So the solve
    is differentiated, and the operands of that linear solve are read.
    """
    floats = [i for i, operand in enumerate(operands) if is_inexact(operand) and i >= custom_closed_over(site.eqn)]

    def derivative(*operands: Any) -> list[Any]:
        moving = [operands[i] for i in floats]
        solve = lambda *moving: list(filter(is_inexact, bind(site.eqn, substituted(operands, floats, moving))))
        return jax.jvp(solve, moving, moving)[1]

    def measure(operator: Any, *others: Any) -> Residual | None:
        return _residual(lambda x: operator.fn(x, operator.args), operator.x) if hasattr(operator, "x") else None

    jaxpr, consts = lower(derivative, operands)
    solves = [inner for inner in all_sites(jaxpr) if _is_lineax_solve(inner.eqn.primitive, inner.eqn.params)]
    if not solves:
        return None
    last = solves[-1]  # earlier ones are steps of the solver itself
    arrays = Observed(jaxpr, _LastOperands(last)).records(*consts, *operands)[last.path]
    return _on_lineax_arguments(measure, last.eqn.params, arrays)


def has_continuous_adjoint(site: Site) -> bool:
    """Whether a call is an ODE solve that gets its gradient by solving back from the end time."""
    if site.name != "custom_vjp_call":
        return False
    # Equinox wraps the custom function of Diffrax, so only the lines of its body tell.
    body = Site.each(bodies(site.eqn)[0].jaxpr, site)
    return any(is_inside(inner, "diffrax", "_loop_backsolve") or is_inside(inner, "jax", "_odeint") for inner in body)


ENTRIES: Entries = [
    (["custom_linear_solve", Named("custom_root", "jax")], Operation(residual=_of_jax)),
    (["linear_solve", "vprim"], Operation(residual=_of_lineax)),
    ([Named("implicit_jvp", "optimistix")], Operation(residual=_of_optimistix)),
    ([Named("_outer_cond_fn", "diffrax")], Operation(traits=Trait.TESTS_FOR_AN_EVENT)),
    ([Named("_loop_backsolve_bwd", "diffrax"), Named("_odeint_rev", "jax")], Operation(traits=Trait.SOLVES_BACKWARD)),
]

"""Reading the system of equations that a `custom_linear_solve` or a `custom_root` solves out of its parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

Equation = Callable[[list[Any]], list[Any]]  # from the leaves of a solution to those of its residual


def equation_of_solve(eqn: core.JaxprEqn, operands: Sequence[Any]) -> tuple[Equation, int] | None:
    """The residual function that a solve is meant to make 0, and how many of its first results are the solution.

    It is None for a `custom_root` on older JAX, which keeps the function inside its derivative rule.
    """
    if eqn.primitive.name == "custom_linear_solve":
        lengths = eqn.params["const_lengths"]
        product, sides = core.jaxpr_as_fun(eqn.params["jaxprs"].matvec), list(operands[sum(lengths) :])
        return lambda x: list(map(jnp.subtract, product(*operands[: lengths.matvec], *x), sides)), len(sides)
    root: Any = eqn.params.get("_prim")
    if type(root).__name__ != "CustomRoot":
        return None
    _, guess, consts, _ = root.in_tree.unflatten(operands)
    structure = jax.tree.structure(guess)
    return lambda x: jax.tree.leaves(root.f(consts, structure.unflatten(x))), structure.num_leaves

"""Functions that stand in for primitives, in the replay of a fix and under `stabilize`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from .._jax.equations import settings_of
from .._jaxpr.interpreter import Interpreter, Rule
from .._jaxpr.sites import Site
from .._safe.elementwise import safe_power
from .._safe.floats import saturate
from .._safe.linalg import safe_eigh, safe_svd
from .operation import Replacement

Array = jax.Array

# In `strong_product`, the weight of a factor that isn't finite. No count of finite terms comes near half of it.
_NOT_FINITE = 2.0**40


def as_rule(replacement: Replacement) -> Rule:
    """A replacement as a rule for the interpreter. Its results get the shapes and dtypes of the primitive's."""

    def rule(interpreter: Interpreter, site: Site, operands: list[Any]) -> Sequence[Any]:
        with settings_of(site.eqn):
            results = replacement(*operands, **site.eqn.params)
        if results is NotImplemented:
            return interpreter.default(site, operands)
        if not site.eqn.primitive.multiple_results:
            results = [results]
        return [_fitted(result, var.aval) for result, var in zip(results, site.eqn.outvars, strict=True)]

    return rule


def _fitted(result: Any, aval: Any) -> Array:
    if jnp.shape(result) != aval.shape:
        result = jnp.broadcast_to(result, aval.shape)
    if jnp.result_type(result) != aval.dtype:
        result = lax.convert_element_type(result, aval.dtype)
    return result


def _are_real(*operands: Array) -> bool:
    return jnp.issubdtype(jnp.result_type(*operands), jnp.floating)


def on_reals(safe_function: Callable[..., Array]) -> Replacement:
    """A safe primitive in place of JAX's. Those take only real numbers, so others are left as they are."""

    def replacement(*operands: Array, **params: Any) -> Any:
        return safe_function(*operands) if _are_real(*operands) else NotImplemented

    return replacement


def safe_integer_pow(x: Array, *, y: int) -> Any:
    return safe_power(x, y) if _are_real(x) else NotImplemented


def saturating(primitive: Primitive) -> Replacement:
    """A primitive whose result stops at the largest finite number."""

    def replacement(*operands: Array, **params: Any) -> Any:
        if not _are_real(*operands):
            return NotImplemented
        result = primitive.bind(*operands, **params)
        return saturate(result, result.dtype)

    return replacement


def eigh(matrix: Array, *, lower: bool, subset_by_index: Any = None, **params: Any) -> Any:
    if subset_by_index not in (None, (0, matrix.shape[-1])):
        return NotImplemented
    values, vectors = safe_eigh(matrix, "L" if lower else "U", symmetrize_input=False)
    return vectors, values


def svd(matrix: Array, *, compute_uv: bool, full_matrices: bool, subset_by_index: Any = None, **params: Any) -> Any:
    if not compute_uv or subset_by_index:
        return NotImplemented
    u, s, vh = safe_svd(matrix, full_matrices)
    return s, u, vh


# The strong zero: 0 times inf or NaN is 0. Each of these changes only entries that would have been NaN.


def strong_mul(x: Array, y: Array, **params: Any) -> Array:
    product = lax.mul_p.bind(x, y, **params)
    return jnp.where(jnp.isnan(product) & ((x == 0) | (y == 0)), 0, product)


def strong_div(x: Array, y: Array, **params: Any) -> Array:
    quotient = lax.div_p.bind(x, y, **params)
    return jnp.where(jnp.isnan(quotient) & (x == 0), 0, quotient)


def strong_product(primitive: Primitive) -> Replacement:
    """For a sum of products. An entry is finite if no non-finite factor in it meets one that isn't zero."""

    def replacement(x: Array, y: Array, **params: Any) -> Array:
        def mended() -> Array:
            # The same product of weights finds them: a zero weighs 0, any other finite factor 1, and the rest a huge
            # number. So an entry is huge just if a non-finite factor in it meets one that isn't zero.
            weights = [jnp.where(jnp.isfinite(a), a != 0, _NOT_FINITE).astype(jnp.float32) for a in (x, y)]
            counting = {**params, "preferred_element_type": jnp.dtype("float32"), "precision": None}
            meetings = primitive.bind(*weights, **counting)
            of_finite_factors = primitive.bind(*(jnp.where(jnp.isfinite(a), a, 0) for a in (x, y)), **params)
            return jnp.where(meetings >= _NOT_FINITE / 2, jnp.nan, of_finite_factors)

        # Test the operands and not the result, which would need a copy: XLA reserves that memory in healthy steps too.
        any_not_finite = jnp.isnan(jnp.sum(x * 0)) | jnp.isnan(jnp.sum(y * 0))
        return lax.cond(any_not_finite, mended, lambda: primitive.bind(x, y, **params))

    return replacement


def strong_solve(matrix: Array, right_side: Array, **params: Any) -> Array:
    """A right-hand side of zeros has the solution zero, whatever the matrix."""
    solution = lax.linalg.triangular_solve_p.bind(matrix, right_side, **params)
    is_zero = jnp.all(right_side == 0, axis=-2 if params["left_side"] else -1, keepdims=True)
    return jnp.where(jnp.isnan(solution) & is_zero, 0, solution)

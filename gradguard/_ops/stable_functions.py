"""Functions that a patch adds to the user's file, where a stable form is too long for one expression.

Their text is copied, without the annotations. So each stands alone, and uses no name but `jax` and `jnp`: the user's
file may have another `sum` or `abs`.

A `where` passes a NaN in its unused branch on to the gradient, which is why each branch gets an operand of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp


def sin_over_x(x: Any) -> Any:
    """sin(x) / x, from its series near 0."""
    is_small = jnp.abs(x) < 0.05
    u, v = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    return jnp.where(is_small, 1 - u**2 / 6 + u**4 / 120 - u**6 / 5040, jnp.sin(v) / v)


def sinh_over_x(x: Any) -> Any:
    """sinh(x) / x, from its series near 0."""
    is_small = jnp.abs(x) < 0.05
    u, v = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    return jnp.where(is_small, 1 + u**2 / 6 + u**4 / 120 + u**6 / 5040, jnp.sinh(v) / v)


def tanh_over_x(x: Any) -> Any:
    """tanh(x) / x, from its series near 0."""
    is_small = jnp.abs(x) < 0.05
    u, v = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    return jnp.where(is_small, 1 - u**2 / 3 + 2 * u**4 / 15 - 17 * u**6 / 315, jnp.tanh(v) / v)


def arctan_over_x(x: Any) -> Any:
    """arctan(x) / x, from its series near 0."""
    is_small = jnp.abs(x) < 0.05
    u, v = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    return jnp.where(is_small, 1 - u**2 / 3 + u**4 / 5 - u**6 / 7, jnp.arctan(v) / v)


def arctanh_over_x(x: Any) -> Any:
    """arctanh(x) / x, from its series near 0."""
    is_small = jnp.abs(x) < 0.05
    u, v = jnp.where(is_small, x, 0), jnp.where(is_small, 0.5, x)
    return jnp.where(is_small, 1 + u**2 / 3 + u**4 / 5 + u**6 / 7, jnp.arctanh(v) / v)


def sin_remainder(x: Any) -> Any:
    """(x - sin(x)) / x**3, from its series near 0."""
    is_small = jnp.abs(x) < 1
    u, v = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    series = 1 / 6 - u**2 / 120 * (1 - u**2 / 42 * (1 - u**2 / 72 * (1 - u**2 / 110 * (1 - u**2 / 156))))
    return jnp.where(is_small, series, (v - jnp.sin(v)) / v**3)


def arccos_squared(x: Any) -> Any:
    """arccos(x) ** 2, from its series just below 1."""
    is_near = (jnp.abs(1 - x) < 0.02) & (jnp.real(x) <= 1)
    u, v = jnp.where(is_near, 1 - x, 0), jnp.where(is_near, 0, x)
    return jnp.where(is_near, 2 * u + u**2 / 3 + 4 * u**3 / 45 + u**4 / 35 + 16 * u**5 / 1575, jnp.arccos(v) ** 2)


def expm1_over_x(x: Any) -> Any:
    """(exp(x) - 1) / x, from its series near 0."""
    is_small = jnp.abs(x) < 0.05
    u, v = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    return jnp.where(is_small, 1 + u / 2 + u**2 / 6 + u**3 / 24 + u**4 / 120 + u**5 / 720, jnp.expm1(v) / v)


def x_over_expm1(x: Any, scale: Any = 1) -> Any:
    """x / (exp(x / scale) - 1), from its series near 0, and with no overflow for a large x."""
    ratio = x / scale
    is_small = jnp.abs(ratio) < 0.05
    u, v = jnp.where(is_small, ratio, 0), jnp.where(is_small, 1, ratio)
    top = jnp.where(v.real < 0, -x, x) * jnp.exp(-jnp.where(v.real < 0, 0, v))
    elsewhere = top / -jnp.expm1(jnp.where(v.real < 0, v, -v))
    return jnp.where(is_small, scale * (1 - u / 2 + u**2 / 12 - u**4 / 720), elsewhere)


def log1p_over_x(x: Any) -> Any:
    """log(1 + x) / x, from its series near 0."""
    is_small = jnp.abs(x) < 0.05
    u, v = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    series = 1 - u / 2 + u**2 / 3 - u**3 / 4 + u**4 / 5 - u**5 / 6 + u**6 / 7 - u**7 / 8
    return jnp.where(is_small, series, jnp.log1p(v) / v)


def log_cosh(x: Any) -> Any:
    """log(cosh(x)), with all its digits near 0, and with no overflow for a large x."""
    is_small = jnp.abs(x) < 1
    u, v = jnp.where(is_small, x, 0), jnp.where(jnp.real(x) < 0, -x, x)
    elsewhere = v.real + jnp.log((jnp.exp(v - v.real) + jnp.exp(-v - v.real)) / 2)
    return jnp.where(is_small, jnp.log1p(2 * jnp.sinh(u / 2) ** 2), elsewhere)


def log_mean_exp(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """log(mean(exp(x))), with no overflow or underflow."""
    total = jax.nn.logsumexp(x, axis, keepdims=keepdims)
    return total - jnp.log(jnp.size(x) / jnp.size(total))


def log_weighted_exp(weights: Any, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """log(sum(weights * exp(x))), with no overflow or underflow. Unlike in logsumexp, a weight of 0 has a slope."""
    dtype = jnp.result_type(weights, x, float)
    x = jnp.asarray(x, jnp.promote_types(dtype, jnp.float32))
    top = jax.lax.stop_gradient(jnp.max(jnp.where(weights == 0, -jnp.inf, x), axis, keepdims=True))
    top = jnp.where(jnp.isfinite(top), top, 0)
    # Where that slope overflows, a root stands in for the term: it is 0 too, and infinitely steep.
    is_steep = (weights == 0) & jnp.isinf(jnp.exp(x - top))
    terms = weights * jnp.exp(jnp.where(is_steep, 0, x - top))
    total = jnp.sum(jnp.where(is_steep, jnp.sqrt(jnp.where(is_steep, weights, 1)), terms), axis, keepdims=keepdims)
    return (jnp.log(total) + top.reshape(total.shape)).astype(dtype)


def log_product(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """log(prod(x)), with no overflow or underflow. It is still NaN for a negative product."""
    sign = jnp.prod(jnp.sign(x), axis, keepdims=keepdims)
    return jnp.sum(jnp.log(jnp.abs(x)), axis, keepdims=keepdims) + jnp.log(sign)


def log_determinant(matrix: Any) -> Any:
    """log(det(matrix)), with no overflow or underflow. It is still NaN for a negative determinant."""
    sign, log_of_size = jnp.linalg.slogdet(matrix)
    return log_of_size + jnp.log(sign)


def squared_norm(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The square of the Euclidean norm, with no root in between."""
    return jnp.sum(jnp.real(1.0 * x * jnp.conj(x)), axis, keepdims=keepdims)


def sqrt_flat_at_zero(x: Any) -> Any:
    """sqrt(x), with slope 0 at 0. It is still NaN for a negative x."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def log_flat_at_zero(x: Any) -> Any:
    """log(x), with slope 0 at 0, where it is still -inf."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def arccos_flat_at_one(x: Any) -> Any:
    """arccos(x), with slope 0 at 1 and -1. It is still NaN beyond them."""
    return jnp.where(x**2 == 1, jnp.arccos(jnp.sign(x)), jnp.arccos(jnp.where(x**2 == 1, 0, x)))


def arcsin_flat_at_one(x: Any) -> Any:
    """arcsin(x), with slope 0 at 1 and -1. It is still NaN beyond them."""
    return jnp.where(x**2 == 1, jnp.arcsin(jnp.sign(x)), jnp.arcsin(jnp.where(x**2 == 1, 0, x)))


def arccosh_flat_at_one(x: Any) -> Any:
    """arccosh(x), with slope 0 at 1. It is still NaN below that."""
    return jnp.where(x == 1, 0, jnp.arccosh(jnp.where(x == 1, 2, x)))


def divide_or_zero(x: Any, y: Any) -> Any:
    """x / y, but 0 with slope 0 where both are 0."""
    return x / jnp.where((x == 0) & (y == 0), jnp.inf, y)


def power_flat_at_zero(x: Any, y: Any) -> Any:
    """x ** y, with slope 0 at x = 0 where the true one is infinite."""
    is_steep = (x == 0) & (y != 0) & (y < 1)
    return jnp.where(is_steep, jnp.where(y > 0, 0, jnp.inf), jnp.where(is_steep, 1, x) ** y)


def divide_flat_at_zero(x: Any, y: Any) -> Any:
    """x / y, with slope 0 where y is 0. The quotient is infinite there, so something has to bound it later."""
    return jnp.where(y == 0, jax.lax.stop_gradient(x / y), x / jnp.where(y == 0, 1, y))


def times_log(x: Any, y: Any) -> Any:
    """x * log(y), but 0 where both are 0."""
    return x * jnp.log(jnp.where((x == 0) & (y == 0), 1, y))


def flat_where_steep(function: Any, x: Any) -> Any:
    """An elementwise function of x, with slope 0 wherever the true one isn't finite."""
    value, slope = jax.jvp(function, [jax.lax.stop_gradient(1.0 * x)], [jnp.ones_like(1.0 * x)])
    return jnp.where(jnp.isfinite(slope), function(jnp.where(jnp.isfinite(slope), x, 0.5)), value)


def off_zero(x: Any, offset: float) -> Any:
    """x, but `offset` where it is 0. Its slope is 1 there too."""
    return x + jnp.where(x == 0, offset, 0.0)


def norm_off_zero(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The Euclidean norm, but 1e-7 where it is 0, so that a smooth function of it has its true derivatives there."""
    squares = jnp.sum(jnp.real(1.0 * x * jnp.conj(x)), axis, keepdims=keepdims)
    return jnp.sqrt(squares + jnp.where(squares == 0, 1e-14, 0.0))


def upcast(x: Any) -> Any:
    """x in float32 if it has 16 bits, and otherwise as it is."""
    return x.astype(jnp.float32) if jnp.result_type(x) in (jnp.float16, jnp.bfloat16) else x


def cast_back(result: Any, *operands: Any) -> Any:
    """A result in 16 bits again, if that is the dtype that its operands would have given it."""
    dtype = jnp.result_type(*operands)
    return result.astype(dtype) if dtype in (jnp.float16, jnp.bfloat16) else result


def straight_through(rounded: Any, x: Any) -> Any:
    """The value of `rounded`, with the slope of `x`."""
    zero = jnp.where(jnp.isfinite(x), x - jax.lax.stop_gradient(x), 0)
    return jax.lax.stop_gradient(rounded) + zero.astype(rounded.dtype)

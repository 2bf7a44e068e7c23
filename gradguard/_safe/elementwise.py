"""Safe primitives that work entry by entry.

Each is a formula for its value, one for its slopes and, if its domain has an edge, a way to move inputs off that
edge. `_primitive` makes a `custom_jvp` of them that saturates instead of overflowing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from .._jax.versions import MAX_KEEPS_NAN
from .backward import bounded
from .floats import binary_scale, check_bound, floating, saturate, working

Array = jax.Array
Slopes = Sequence[Callable[..., Array]]


def _primitive(
    name: str, value: Callable[..., Array], slopes: Slopes, *, overflows: bool = True
) -> Callable[..., Array]:
    """`value(*args)` and each `slope(result, *args)` get arguments of at least 32 bits, and may return infinities.

    If neither can, `overflows=False` saves the work of saturating them.
    """
    fit = saturate if overflows else lambda x, dtype: x.astype(dtype) if x.dtype != dtype else x

    def primal(*args: Array) -> Array:
        return fit(value(*map(working, args)), args[0].dtype)

    def rule(args: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Any]:
        out, wide = safe(*args), [working(x) for x in args]
        flat = overflows and jnp.abs(out) == jnp.finfo(out.dtype).max
        result = value(*wide) if out.dtype.itemsize < 4 else out
        terms = [
            jnp.where(flat, 0, fit(slope(result, *wide), out.dtype)) * tangent
            for slope, tangent in zip(slopes, tangents)
            if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
        ]
        return out, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(out)

    primal.__name__ = primal.__qualname__ = name
    safe = jax.custom_jvp(primal)
    safe.defjvp(rule, symbolic_zeros=True)
    return jax.jit(safe, inline=True)


def _unless(edge: Array, x: Array, slope: Callable[[Array], Array], inside: float = 1.0) -> Array:
    """`slope(x)`, but zero at `edge`, where it is not even evaluated: higher derivatives stay finite too."""
    return jnp.where(edge, 0, slope(jnp.where(edge, inside, x)))


def _floor(x: Array, floor: Array) -> Array:
    """`x`, but at least `floor`. A maximum fuses with what follows it, and a select costs another pass over memory."""
    return jnp.maximum(x, floor) if MAX_KEEPS_NAN else jnp.where(x <= floor, floor, x)


def _below(x: Array, floor: Array) -> Array:
    """`x < floor`. If it shared the constant with `_floor`, XLA would fill a whole array with that."""
    return -x > -floor


def _with_floor(name: str, fun: Any, eps: Any, default: Callable[[Any], float], max_grad: Any, *args: Any) -> Array:
    check_bound("eps", eps)
    arrays = bounded(floating(name, *args), max_grad)
    least = default(jnp.finfo(arrays[0].dtype))
    floor = lax.full_like(arrays[0], least, shape=()) if eps is None else jnp.maximum(_like(eps, arrays[0]), least)
    return fun(*arrays, lax.stop_gradient(floor))


def _like(value: Any, x: Array) -> Array:
    return lax.full_like(x, value, shape=()) if np.ndim(value) == 0 else jnp.asarray(value, x.dtype)


def _tiny(info: Any) -> float:
    return float(info.tiny)


def _half_ulp(info: Any) -> float:
    return float(info.epsneg)


def _zero(info: Any) -> float:
    return 0.0


_log = _primitive(
    "safe_log",
    lambda x, eps: jnp.log(_floor(x, eps)),
    [lambda _, x, eps: _unless(_below(x, eps), x, jnp.reciprocal)],
    overflows=False,
)
_log1p = _primitive(
    "safe_log1p",
    lambda x, eps: jnp.log1p(_floor(x, eps - 1)),
    [lambda _, x, eps: _unless(_below(x, eps - 1), 1 + x, jnp.reciprocal)],
    overflows=False,
)
_sqrt = _primitive(
    "safe_sqrt",
    lambda x, eps: jnp.where(x <= eps, jnp.sqrt(eps), jnp.sqrt(jnp.where(x <= eps, 1, x))),
    [lambda root, x, eps: _unless(x <= eps, root, lambda root: 0.5 / root)],
    overflows=False,
)
_rsqrt = _primitive(
    "safe_rsqrt",
    lambda x, eps: lax.rsqrt(_floor(x, eps)),
    [lambda root, x, eps: _unless(_below(x, eps), x, lambda x: -0.5 * root / x)],
)
_exp = _primitive("safe_exp", jnp.exp, [lambda value, x: value])


def safe_log(x: ArrayLike, eps: Any = None, *, max_grad: Any = None) -> Array:
    """`jnp.log` of `max(x, eps)`, with slope 0 below `eps`.

    ```python
    assert jnp.isfinite(gg.safe_log(0.0))   # jnp.log gives -inf
    assert jax.grad(gg.safe_log)(0.0) == 0
    ```

    Args:
        x: A real array.
        eps: The floor for `x`. By default the dtype's smallest normal number. A smaller value is raised to that.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The logarithm of each entry.
    """
    return _with_floor("safe_log", _log, eps, _tiny, max_grad, x)


def safe_log1p(x: ArrayLike, eps: Any = None, *, max_grad: Any = None) -> Array:
    """`jnp.log1p`, with `1 + x` kept at `eps` or above, and slope 0 below that.

    ```python
    assert jnp.isfinite(gg.safe_log1p(-1.0))   # jnp.log1p gives -inf
    ```

    Args:
        x: A real array.
        eps: The floor for `1 + x`. By default the gap between 1 and the number below it. A smaller value is raised
            to that.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The logarithm of 1 plus each entry.
    """
    return _with_floor("safe_log1p", _log1p, eps, _half_ulp, max_grad, x)


def safe_sqrt(x: ArrayLike, eps: Any = None, *, max_grad: Any = None) -> Array:
    """`jnp.sqrt` of `max(x, eps)`, with slope 0 at `eps` and below.

    ```python
    assert jax.grad(gg.safe_sqrt)(0.0) == 0   # jnp.sqrt gives inf
    ```

    Args:
        x: A real array.
        eps: The floor for `x`. By default 0.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The square root of each entry.
    """
    return _with_floor("safe_sqrt", _sqrt, eps, _zero, max_grad, x)


def safe_rsqrt(x: ArrayLike, eps: Any = None, *, max_grad: Any = None) -> Array:
    """`lax.rsqrt` of `max(x, eps)`, with slope 0 below `eps`.

    ```python
    assert jnp.isclose(gg.safe_rsqrt(0.0, eps=1e-4), 100)   # lax.rsqrt gives inf
    ```

    Args:
        x: A real array.
        eps: The floor for `x`. By default the dtype's smallest normal number. A smaller value is raised to that.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The reciprocal of the square root of each entry.
    """
    return _with_floor("safe_rsqrt", _rsqrt, eps, _tiny, max_grad, x)


def safe_exp(x: ArrayLike, *, max_grad: Any = None) -> Array:
    """`jnp.exp`, which stops at the dtype's largest number, with slope 0 there.

    ```python
    assert jnp.isfinite(gg.safe_exp(1000.0))   # jnp.exp gives inf
    ```

    Args:
        x: A real array.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The exponential of each entry.
    """
    return _exp(*bounded(floating("safe_exp", x), max_grad))


def _divisor(y: Array, eps: Array) -> Array:
    return jnp.where(jnp.abs(y) < eps, jnp.where(y < 0, -eps, eps), y)


def _quotient(x: Array, y: Array, eps: Array) -> Array:
    y = _divisor(y, eps)
    return x / jnp.where((x == 0) & (y == 0), 1, y)


_divide = _primitive(
    "safe_divide",
    _quotient,
    [
        lambda _, x, y, eps: _unless(_divisor(y, eps) == 0, _divisor(y, eps), jnp.reciprocal),
        lambda ratio, x, y, eps: _unless((jnp.abs(y) < eps) | (y == 0), y, lambda y: -ratio / y),
    ],
)


def safe_divide(x: ArrayLike, y: ArrayLike, eps: Any = None, *, max_grad: Any = None) -> Array:
    """`x / y`, where `0 / 0` is 0 and `1 / 0` is the dtype's largest number, both with slope 0.

    ```python
    assert gg.safe_divide(0.0, 0.0) == 0   # `/` gives NaN for arrays
    assert gg.safe_divide(1.0, 0.0, eps=0.5) == 2
    ```

    Args:
        x: The numerator, a real array.
        y: The denominator, a real array that broadcasts with `x`.
        eps: A `y` that is closer to 0 than this is moved out to it, and keeps its sign. By default 0.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The quotient, entry by entry.
    """
    return _with_floor("safe_divide", _divide, eps, _zero, max_grad, x, y)


def _base(x: Array, y: Array, eps: Array) -> tuple[Array, Array]:
    """The base that is used, and where it was moved. A negative base has a real power only for whole exponents."""
    moved = jnp.where(y == jnp.floor(y), jnp.abs(x) < eps, x < eps)
    return jnp.where(moved, jnp.where((x < 0) & (y == jnp.floor(y)), -eps, eps), x), moved


def _pow(x: Array, y: Array) -> Array:
    """`x ** y` for a base from `_base`, written so that JAX's own derivatives of it are finite too."""
    flat = (x == 0) & (y < 1)
    size = jnp.where(flat, 1, jnp.abs(x)) ** jnp.where(x > 0, y, lax.stop_gradient(y))
    odd = (x < 0) & (y / 2 != jnp.floor(y / 2))
    return jnp.where(flat & (y != 0), jnp.where(y > 0, 0, jnp.inf), jnp.where(odd, -size, size))


def _power_by_base(result: Array, x: Array, y: Array, eps: Array) -> Array:
    x, moved = _base(x, y, eps)
    # At `y == 0` the slope is 0, but it still changes with `y`. It is cut off only where 0 would meet an overflow.
    overflows = (y == 0) & (jnp.abs(x) < jnp.finfo(x.dtype).tiny ** 0.5)
    return _unless(moved | overflows | ((x == 0) & (y < 1)), x, lambda x: y * _pow(x, y - 1))


def _power_by_exponent(result: Array, x: Array, y: Array, eps: Array) -> Array:
    x, _ = _base(x, y, eps)
    return _unless(x <= 0, x, lambda x: result * jnp.log(x))


_power = _primitive("safe_power", lambda x, y, eps: _pow(_base(x, y, eps)[0], y), [_power_by_base, _power_by_exponent])


def safe_power(x: ArrayLike, y: ArrayLike, eps: Any = None, *, max_grad: Any = None) -> Array:
    """`x ** y`. Under a fractional exponent a negative base counts as 0, where an infinite slope becomes 0.

    ```python
    assert gg.safe_power(-1.0, 0.5) == 0   # jnp.power gives NaN
    assert jax.grad(gg.safe_power)(0.0, 0.5) == 0
    ```

    Args:
        x: The base, a real array.
        y: The exponent, a real array that broadcasts with `x`.
        eps: Keeps the base at least this far from 0. By default 0.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The power, entry by entry.
    """
    return _with_floor("safe_power", _power, eps, _zero, max_grad, x, y)


def _scaled(x: Array, y: Array) -> tuple[Array, Array, Array, Array]:
    """`x` and `y` times a scale at which their squares are safe, that scale, and the sum of those squares."""
    scale = binary_scale(jnp.maximum(jnp.abs(x), jnp.abs(y)))
    x, y = saturate(x, x.dtype) * scale, saturate(y, y.dtype) * scale
    return x, y, scale, x * x + y * y


def _length(x: Array, y: Array) -> Array:
    _, _, scale, square = _scaled(x, y)
    return _unless(square == 0, square, jnp.sqrt) / scale


def _over(x: Array, length: Array) -> Array:
    return _unless(length == 0, length, lambda length: x / length)


def _turn(x: Array, y: Array) -> Array:
    x, _, scale, square = _scaled(x, y)
    return _unless(square == 0, square, lambda square: x / square) * scale


_hypot = _primitive(
    "safe_hypot", _length, [lambda length, x, y: _over(x, length), lambda length, x, y: _over(y, length)]
)
_arctan2 = _primitive("safe_arctan2", jnp.arctan2, [lambda _, y, x: _turn(x, y), lambda _, y, x: -_turn(y, x)])


def safe_hypot(x1: ArrayLike, x2: ArrayLike, *, max_grad: Any = None) -> Array:
    """`jnp.hypot`, with slope 0 at the origin.

    ```python
    assert jax.grad(gg.safe_hypot)(0.0, 0.0) == 0
    ```

    Args:
        x1: One leg, a real array.
        x2: The other leg, a real array that broadcasts with `x1`.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        `sqrt(x1**2 + x2**2)`, entry by entry.
    """
    return _hypot(*bounded(floating("safe_hypot", x1, x2), max_grad))


def safe_arctan2(x1: ArrayLike, x2: ArrayLike, *, max_grad: Any = None) -> Array:
    """`jnp.arctan2`, with slope 0 at the origin.

    ```python
    assert jax.grad(gg.safe_arctan2)(0.0, 0.0) == 0   # jnp.arctan2 gives NaN
    ```

    Args:
        x1: The y coordinate, a real array.
        x2: The x coordinate, a real array that broadcasts with `x1`.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The angle of each point in radians, from -π to π.
    """
    return _arctan2(*bounded(floating("safe_arctan2", x1, x2), max_grad))


def _within(x: Array, limit: Any) -> Array:
    return jnp.where(x >= limit, limit, jnp.where(x <= -limit, -limit, x))


def _one_minus_square(x: Array) -> Array:
    """`1 - x**2`. The form `(1 - x) * (1 + x)` is exact near ±1, but its derivative cancels near 0."""
    return jnp.where(jnp.abs(x) < 0.5, 1 - x * x, (1 - x) * (1 + x))


def _arcsin_slope(x: Array, eps: Array) -> Array:
    return _unless(jnp.abs(x) >= 1 - eps, x, lambda x: lax.rsqrt(_one_minus_square(x)), inside=0.0)


_arcsin = _primitive(
    "safe_arcsin", lambda x, eps: jnp.arcsin(_within(x, 1 - eps)), [lambda _, *a: _arcsin_slope(*a)], overflows=False
)
_arccos = _primitive(
    "safe_arccos", lambda x, eps: jnp.arccos(_within(x, 1 - eps)), [lambda _, *a: -_arcsin_slope(*a)], overflows=False
)
_arctanh = _primitive(
    "safe_arctanh",
    lambda x, eps: jnp.arctanh(_within(x, 1 - eps)),
    [lambda _, x, eps: _unless(jnp.abs(x) > 1 - eps, x, lambda x: 1 / _one_minus_square(x), inside=0.0)],
    overflows=False,
)


def _arccosh_slope(_: Array, x: Array, eps: Array) -> Array:
    def slope(x: Array) -> Array:
        large = x > 2.0**30
        near = jnp.where(large, 2, x)
        return jnp.where(large, 1 / x, lax.rsqrt((near - 1) * (near + 1)))

    return _unless(x <= 1 + eps, x, slope, inside=2.0)


_arccosh = _primitive("safe_arccosh", lambda x, eps: jnp.arccosh(_floor(x, 1 + eps)), [_arccosh_slope], overflows=False)


def safe_arcsin(x: ArrayLike, eps: Any = None, *, max_grad: Any = None) -> Array:
    """`jnp.arcsin` of `x` clipped to `[-1 + eps, 1 - eps]`, with slope 0 at the ends.

    ```python
    assert jax.grad(gg.safe_arcsin)(1.0) == 0   # jnp.arcsin gives inf
    ```

    Args:
        x: A real array.
        eps: How far inside ±1 the input is kept. By default 0.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The angle for each entry in radians, from -π/2 to π/2.
    """
    return _with_floor("safe_arcsin", _arcsin, eps, _zero, max_grad, x)


def safe_arccos(x: ArrayLike, eps: Any = None, *, max_grad: Any = None) -> Array:
    """`jnp.arccos` of `x` clipped to `[-1 + eps, 1 - eps]`, with slope 0 at the ends.

    ```python
    assert gg.safe_arccos(1.000001) == 0   # a cosine that was rounded up; jnp.arccos gives NaN
    ```

    Args:
        x: A real array.
        eps: How far inside ±1 the input is kept. By default 0.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The angle for each entry in radians, from 0 to π.
    """
    return _with_floor("safe_arccos", _arccos, eps, _zero, max_grad, x)


def safe_arctanh(x: ArrayLike, eps: Any = None, *, max_grad: Any = None) -> Array:
    """`jnp.arctanh` of `x` clipped to `[-1 + eps, 1 - eps]`, with slope 0 outside that range.

    ```python
    assert jnp.isfinite(gg.safe_arctanh(1.0))   # jnp.arctanh gives inf
    ```

    Args:
        x: A real array.
        eps: How far inside ±1 the input is kept. By default the gap between 1 and the number below it. A smaller
            value is raised to that.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The inverse hyperbolic tangent of each entry.
    """
    return _with_floor("safe_arctanh", _arctanh, eps, _half_ulp, max_grad, x)


def safe_arccosh(x: ArrayLike, eps: Any = None, *, max_grad: Any = None) -> Array:
    """`jnp.arccosh` of `max(x, 1 + eps)`, with slope 0 at that edge and below.

    ```python
    assert jax.grad(gg.safe_arccosh)(1.0) == 0   # jnp.arccosh gives inf
    ```

    Args:
        x: A real array.
        eps: How far above 1 the input is kept. By default 0.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The inverse hyperbolic cosine of each entry.
    """
    return _with_floor("safe_arccosh", _arccosh, eps, _zero, max_grad, x)


_xlogy = _primitive(
    "safe_xlogy",
    lambda x, y, eps: x * jnp.log(_floor(saturate(y, y.dtype), eps)),
    [
        lambda _, x, y, eps: jnp.log(_floor(y, eps)),
        lambda _, x, y, eps: _unless(y < eps, y, lambda y: x / y),
    ],
)


def safe_xlogy(x: ArrayLike, y: ArrayLike, eps: Any = None, *, max_grad: Any = None) -> Array:
    """`x * safe_log(y, eps)`, which is 0 where `x` is 0, as in `jax.scipy.special.xlogy`.

    ```python
    entropy = lambda p: -gg.safe_xlogy(p, p).sum()
    assert jnp.isfinite(jax.grad(entropy)(jnp.array([0.0, 1.0]))).all()
    ```

    Args:
        x: The factor, a real array.
        y: The argument of the logarithm, a real array that broadcasts with `x`.
        eps: The floor for `y`. By default the dtype's smallest normal number. A smaller value is raised to that.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The product, entry by entry.
    """
    return _with_floor("safe_xlogy", _xlogy, eps, _tiny, max_grad, x, y)

"""Short versions of the safe primitives in plain JAX, which a patch copies into a file that doesn't import gradguard.

Each has the name of the one that it stands for, and a finite slope at the same singular point. They lack its options,
and its care for overflow. As in `stable_functions.py`, each stands alone, and uses no name but `jax` and `jnp`.
"""

from typing import Any

import jax
import jax.numpy as jnp


def safe_sqrt(x: Any) -> Any:
    """sqrt(x), but 0 with slope 0 where x <= 0."""
    is_outside = jnp.isrealobj(x) & (x <= 0)
    return jnp.where(is_outside, 0, jnp.sqrt(jnp.where(is_outside, 1, x)))


def safe_arccos(x: Any) -> Any:
    """arccos(x), but constant where |x| >= 1."""
    is_outside = jnp.isrealobj(x) & (jnp.abs(x) >= 1)
    return jnp.where(is_outside, jnp.arccos(jnp.sign(x)), jnp.arccos(jnp.where(is_outside, 0, x)))


def safe_arcsin(x: Any) -> Any:
    """arcsin(x), but constant where |x| >= 1."""
    is_outside = jnp.isrealobj(x) & (jnp.abs(x) >= 1)
    return jnp.where(is_outside, jnp.arcsin(jnp.sign(x)), jnp.arcsin(jnp.where(is_outside, 0, x)))


def safe_arccosh(x: Any) -> Any:
    """arccosh(x), but 0 with slope 0 where x <= 1."""
    is_outside = jnp.isrealobj(x) & (x <= 1)
    return jnp.where(is_outside, 0, jnp.arccosh(jnp.where(is_outside, 2, x)))


def safe_arctan2(y: Any, x: Any) -> Any:
    """arctan2(y, x), but 0 with slope 0 at the origin."""
    is_origin = (x == 0) & (y == 0)
    return jnp.where(is_origin, 0, jnp.arctan2(y, jnp.where(is_origin, 1, x)))


def safe_xlogy(x: Any, y: Any) -> Any:
    """x * log(y), but 0 with slope 0 where both are 0."""
    return jax.scipy.special.xlogy(x, jnp.where((x == 0) & (y == 0), 1, y))


def safe_norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """The norm of x, with slope 0 where it is 0."""
    is_zero = jnp.linalg.norm(x, ord, axis, keepdims=True) == 0
    norm = jnp.linalg.norm(jnp.where(is_zero, 1, x), ord, axis, keepdims)
    return jnp.where(is_zero.reshape(norm.shape), 0, norm)


def safe_std(x: Any, axis: Any = None, **options: Any) -> Any:
    """The standard deviation of x, with slope 0 where it is 0."""
    variance = jnp.var(x, axis, **options)
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def safe_softmax(x: Any, axis: Any = -1) -> Any:
    """softmax(x), but zeros for a row that is all -inf."""
    is_empty = jnp.all(x == -jnp.inf, axis, keepdims=True)
    return jnp.where(is_empty, 0, jax.nn.softmax(jnp.where(is_empty, 0, x), axis))


def safe_logsumexp(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """logsumexp(x), with slope 0 for a row that is all -inf."""
    is_empty = jnp.all(x == -jnp.inf, axis, keepdims=True)
    total = jax.nn.logsumexp(jnp.where(is_empty, 0, x), axis, keepdims=keepdims)
    return jnp.where(is_empty.reshape(total.shape), -jnp.inf, total)

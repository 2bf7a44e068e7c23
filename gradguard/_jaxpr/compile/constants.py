"""The values of a program's constants before JAX rounded them.

In float32, `x * 1e-50` is traced as `x * 0.0`, and in float16 `x + 1e-8` as `x + 0.0`. The jaxpr keeps no trace of the
number, which a run in 64 bits needs. So when JAX rounds a scalar, the number is noted beside the resulting
literal. JAX passes that same object on when it differentiates or vmaps the program.
"""

import weakref
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._jax.arrays import inner_array
from ..._jax.patches.rounded_scalars import observe_rounded_scalars

_as_written: dict[int, float | complex] = {}  # by the `id` of the rounded value, as long as that is alive


def as_written(value: Any) -> float | complex | None:
    """The number that a literal's value was rounded from, or None if it is exact or that isn't known."""
    return _as_written.get(id(inner_array(value)))


def is_lost(value: Any) -> bool:
    """Whether a rounded constant has overflowed or underflowed, or has become ±1 as `1 - 1e-9` does in float32."""
    size = abs(np.asarray(value).item())
    return size < float(jnp.finfo(value.dtype).tiny) or size == 1 or not np.isfinite(size)


def _note(given: Any, rounded: Any) -> None:
    """Remember a number that JAX has rounded, if that changed it. It may be the result of an earlier rounding."""
    number, rounded = as_written(given) or given, inner_array(rounded)
    if not isinstance(number, float | complex) or not isinstance(rounded, np.ndarray):
        return
    if not jnp.issubdtype(rounded.dtype, jnp.inexact):
        return
    number = complex(number) if isinstance(number, complex) else float(number)
    if isinstance(number, complex) and not jnp.issubdtype(rounded.dtype, jnp.complexfloating):
        number = number.real
    if number == number and number != np.asarray(rounded).item():  # it is no NaN, and it has changed
        _as_written[id(rounded)] = number
        weakref.finalize(rounded, _as_written.pop, id(rounded), None)


observe_rounded_scalars(_note)

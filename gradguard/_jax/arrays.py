"""What kind of array a value is, and the wrappers that JAX puts around some of them."""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.api_util
import jax.core
import jax.experimental
import jax.numpy as jnp
import numpy as np


def is_array(value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        return isinstance(jax.typeof(value), jax.core.ShapedArray)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUMm"
    return isinstance(value, jax.Array)


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_traced(values: Sequence[Any]) -> bool:
    return any(map(is_tracer, values))


def is_inexact(value: Any) -> bool:
    """Whether an array or an abstract value holds floating-point or complex numbers."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)


_WRAPS_KEYS_BY_DTYPE = "dtype" in inspect.signature(jax.random.wrap_key_data).parameters


def wrap_key_data(bits: Any, dtype: Any) -> jax.Array:
    """Random keys of a dtype, from their bits. Older JAX asks for the generator, and not for the dtype."""
    if _WRAPS_KEYS_BY_DTYPE:
        return jax.random.wrap_key_data(bits, dtype=dtype)
    return jax.random.wrap_key_data(bits, impl=dtype._impl)


def _is_wrapped_array(value: Any) -> bool:
    """Before jax 0.9, a NumPy array in a jaxpr is inside an object that is no array, and has few of their methods."""
    return type(value).__name__ in ("LiteralArray", "TypedNdArray") and not isinstance(value, np.ndarray)


def inner_array(value: Any) -> Any:
    """The NumPy array inside such an object, and any other value as it is."""
    return value.val if _is_wrapped_array(value) else value


def without_wrapper(value: Any) -> Any:
    """The same, unless JAX would give that array another type."""
    if _is_wrapped_array(value) and not value.weak_type and value.dtype == jax.dtypes.canonicalize_dtype(value.dtype):
        return value.val
    return value


def as_result(value: Any) -> Any:
    """An output of a jaxpr, which may be one of its constants, in a form that a user's code can work with."""
    return jax.numpy.asarray(value) if _is_wrapped_array(value) else value


def is_ref(value: Any) -> bool:
    """Whether a value is a mutable array. Its own class has had several names."""
    return type(getattr(value, "aval", None)).__name__ == "AbstractRef"


def in_device_memory(value: Any) -> Any:
    """A traced array that can be computed with, though it may have been offloaded to the host."""
    is_offloaded = jax.typeof(value).memory_space == jax.memory.Space.Host
    return jax.device_put(value, jax.memory.Space.Device) if is_offloaded else value


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


class Keys:
    """Which of some values are random keys.

    JAX's key reuse checker assumes that an unknown primitive uses up each key it gets, so those travel as their bits.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self._dtypes = [value.dtype if is_key(value) else None for value in values]

    def unwrap(self, values: Sequence[Any]) -> list[Any]:
        return [x if dtype is None else jax.random.key_data(x) for x, dtype in zip(values, self._dtypes, strict=True)]

    def wrap(self, values: Sequence[Any]) -> list[Any]:
        pairs = zip(values, self._dtypes, strict=True)
        return [x if dtype is None else wrap_key_data(x, dtype) for x, dtype in pairs]

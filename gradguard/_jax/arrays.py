"""What kind of array a value is, and the wrappers that JAX puts around some of them."""

import inspect
from collections.abc import Sequence
from typing import Any, TypeGuard

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

_WRAPS_KEYS_BY_DTYPE = "dtype" in inspect.signature(jax.random.wrap_key_data).parameters


def is_array(value: Any) -> bool:
    """Whether a value is a numeric JAX or NumPy array, or the tracer of one. A Python number is not."""
    if isinstance(value, jax.core.Tracer):
        return isinstance(jax.typeof(value), jax.core.ShapedArray)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUMm"
    return isinstance(value, jax.Array)


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_traced(values: Sequence[Any]) -> bool:
    return any(map(is_tracer, values))


def is_concrete(value: Any) -> TypeGuard[jax.Array]:
    """Whether a value is a JAX array and not a tracer, which `isinstance` also takes for one."""
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def is_inexact(value: Any) -> bool:
    """Whether an array or an abstract value holds floating-point or complex numbers."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)


def is_floating(value: Any) -> bool:
    """Whether an array or an abstract value holds floating-point numbers that aren't complex."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)


def is_ref(value: Any) -> bool:
    """Whether a value is a mutable array (`jax.Ref`). Its own class has had several names, so its type is asked."""
    return type(getattr(value, "aval", None)).__name__ == "AbstractRef"


def is_key(value: Any) -> bool:
    """Whether an array or an abstract value holds typed random keys, as from `jax.random.key`."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def wrap_key_data(bits: Any, dtype: Any) -> jax.Array:
    """Random keys of a dtype, from their bits. Older JAX asks for the generator, and not for the dtype."""
    if _WRAPS_KEYS_BY_DTYPE:
        return jax.random.wrap_key_data(bits, dtype=dtype)
    return jax.random.wrap_key_data(bits, impl=dtype._impl)


class KeysAsBits:
    """Turns the random keys among some values into their bits, and back.

    JAX's key reuse checker assumes that an unknown primitive uses up each key that it gets. So gradguard's primitives
    get the bits instead.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self._dtypes = [value.dtype if is_key(value) else None for value in values]

    def unwrap(self, values: Sequence[Any]) -> list[Any]:
        return [x if dtype is None else jax.random.key_data(x) for x, dtype in zip(values, self._dtypes, strict=True)]

    def wrap(self, values: Sequence[Any]) -> list[Any]:
        pairs = zip(values, self._dtypes, strict=True)
        return [x if dtype is None else wrap_key_data(x, dtype) for x, dtype in pairs]


def shape_and_dtype(aval: Any) -> jax.ShapeDtypeStruct:
    """An argument to trace a function with: the type of an array, without its sharding."""
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def in_device_memory(value: Any) -> Any:
    """A traced array that can be computed with: moved back to the device, if it has been offloaded to the host."""
    is_offloaded = jax.typeof(value).memory_space == jax.memory.Space.Host
    return jax.device_put(value, jax.memory.Space.Device) if is_offloaded else value


def _is_wrapped_array(value: Any) -> bool:
    """Whether this is the wrapper in which JAX before 0.9 keeps a NumPy constant. It has few of an array's methods."""
    return type(value).__name__ in ("LiteralArray", "TypedNdArray") and not isinstance(value, np.ndarray)


def inner_array(value: Any) -> Any:
    """The NumPy array inside older JAX's wrapper, and any other value as it is."""
    return value.val if _is_wrapped_array(value) else value


def without_wrapper(value: Any) -> Any:
    """Like `inner_array`, but the wrapper stays if the bare array would lose its weak type or its 64 bits."""
    if _is_wrapped_array(value) and not value.weak_type and value.dtype == jax.dtypes.canonicalize_dtype(value.dtype):
        return value.val
    return value


def as_result(value: Any) -> Any:
    """An output of a jaxpr in a form that a user's code can work with. A constant output may be in a wrapper."""
    return jnp.asarray(value) if _is_wrapped_array(value) else value


def numpy_array_in(constant: Any) -> Any:
    """The very NumPy array that a jaxpr's constant was made from, if JAX has kept it. Otherwise the constant."""
    return getattr(constant, "val", constant)


def is_copy_of(given: Any, constant: Any) -> bool:
    """Whether a constant is a copy of a NumPy array or a Python float, perhaps narrowed from 64 bits."""
    if not all(isinstance(value, np.ndarray | np.generic | float) for value in (given, constant)):
        return False
    given, constant = np.asarray(given), np.asarray(constant)
    if (given.shape, given.dtype.kind) != (constant.shape, constant.dtype.kind):
        return False
    with np.errstate(all="ignore"):
        return given.astype(constant.dtype).tobytes() == constant.tobytes()

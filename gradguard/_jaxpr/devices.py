"""The device that this thread computes on, and the devices that hold a value."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import is_concrete, is_key, wrap_key_data

Device = Any  # `jax.Device` is a compiled class, which type checkers don't accept in an annotation

TF32_EPS = 2.0**-10  # TensorFloat-32 keeps 10 bits of a float32's mantissa
# Unless asked for more precision, an accelerator rounds the float32 operands of a matrix product to this epsilon.
DEFAULT_PRODUCT_EPS = {"gpu": TF32_EPS, "cuda": TF32_EPS, "rocm": TF32_EPS, "tpu": 2.0**-7}


def current_device() -> Device:
    """Where this thread runs an operation whose operands aren't committed to a device."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):  # a platform's name stands for its first device
        return jax.local_devices(backend=chosen)[0]
    return chosen


def current_platform() -> str:
    """The current device's platform, as `lax.platform_dependent` names it."""
    device = current_device()
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in str(device).lower() else "cuda"


def host_device() -> Device | None:
    """This process's CPU, or None if JAX_PLATFORMS leaves it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def devices_of(value: Any) -> set[Device]:
    """The devices that hold a value. There are none for a NumPy array, a scalar or a tracer."""
    return value.sharding.device_set if is_concrete(value) else set()


def is_split(value: Any) -> bool:
    """Whether a value is an array of numbers on a mesh, of which no one device holds all."""
    if not is_concrete(value) or is_key(value):
        return False
    return isinstance(value.sharding, jax.NamedSharding) and not value.is_fully_replicated


def is_committed_elsewhere(value: Any, device: Device) -> bool:
    """Whether a value is committed to one other device, so that JAX would run every operation on it there."""
    holders = devices_of(value)
    return len(holders) == 1 and device not in holders and value.committed


def uncommitted(value: Any) -> Any:
    """A constant that lets operations run on the current device: a copy, if it is committed to another."""
    if not is_committed_elsewhere(value, current_device()):
        return value
    if is_key(value):
        bits = np.asarray(jax.random.key_data(value))
        return wrap_key_data(jnp.asarray(bits), value.dtype)
    return np.asarray(value)


@functools.cache
def product_rounding(precision: Any, device: Device) -> float:
    """The relative rounding of a float32 matrix product, measured: 2**-10 where a GPU uses TensorFloat-32.

    That depends on the device and on XLA's choices, and no API tells it. Tensor cores take matrices of this size.
    """
    # Multiply the numbers 1 + 2**-k by the identity, and see which of them come back unchanged.
    steps = 2.0 ** -np.arange(1, 24)
    column = np.resize(1 + steps, 128).astype(np.float32)
    multiply = jax.jit(lambda a, b: jnp.matmul(a, b, precision=precision or jax.lax.Precision.DEFAULT))
    product = multiply(*jax.device_put((np.diag(column), np.eye(128, dtype=np.float32)), device))
    return float(np.min(steps, initial=1, where=np.diag(product)[: steps.size] == 1 + steps))

"""The device that this thread computes on, and the errors that say that a program can't run there."""

import functools
import re
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import is_key, wrap_key_data

Device = Any  # `jax.Device` is a compiled class, which type checkers don't accept in an annotation

# JAX has no exception classes for these, and raises several built-in ones. So they are told by their words.
_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|Out of memory (allocating|while trying)")
_NO_CPU_KERNEL = (
    re.compile(r"rule for primitive '(?P<name>[^']+)' not found for platform cpu"),
    re.compile(r"No FFI handler registered for (?P<name>\S+) on a platform Host"),
    re.compile(r"No registered implementation for .*custom call to (?P<name>\S+) for Host"),
)
_NO_CPU_PALLAS = "Only interpret mode is supported on CPU backend"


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
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return value.sharding.device_set
    return set()


def is_committed_elsewhere(value: Any, device: Device) -> bool:
    """Whether a value is on one other device, and would draw every operation on it there."""
    holders = devices_of(value)
    return len(holders) == 1 and device not in holders and value.committed


def uncommitted(value: Any) -> Any:
    """A constant in a form that follows the other operands, if it would draw them away from the current device."""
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
    steps = 2.0 ** -np.arange(1, 24)
    column = np.resize(1 + steps, 128).astype(np.float32)
    multiply = jax.jit(lambda a, b: jnp.matmul(a, b, precision=precision or jax.lax.Precision.DEFAULT))
    product = multiply(*jax.device_put((np.diag(column), np.eye(128, dtype=np.float32)), device))
    return float(np.min(steps, initial=1, where=np.diag(product)[: steps.size] == 1 + steps))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, RuntimeError | ValueError) and bool(_OUT_OF_MEMORY.search(str(error)))


def kernel_missing_on_cpu(error: BaseException) -> str | None:
    """What to call the kernel, if an error says that one has no version for the CPU."""
    message = str(error)
    for pattern in _NO_CPU_KERNEL:
        if match := pattern.search(message):
            return f"the kernel {match['name']}"
    return "a Pallas kernel" if _NO_CPU_PALLAS in message else None

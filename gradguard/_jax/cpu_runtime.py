"""A CPU device of gradguard's own, on which a callback can run JAX programs.

A callback that runs a program on JAX's usual CPU device can wait for ever: it holds one of the threads that the program
needs, and the steps queued behind it hold all of the device's slots. A second runtime has its own threads and slots.
"""

import functools
from typing import Any

from jaxlib import xla_client

from .._process.fork import after_fork


@functools.cache
def separate_cpu_device() -> Any:
    """The device to give to `jax.default_device`. A program runs on it at once, in the calling thread."""
    return xla_client.make_cpu_client(asynchronous=False, num_devices=1).local_devices()[0]


after_fork(separate_cpu_device.cache_clear)

"""The most memory that the host and any one device hold while something runs, also where the devices are virtual.

Those share the process's memory and keep no account of it. So the host's share is that of NumPy's arrays, and a
device's is the sum of its live arrays, which a thread samples. XLA's scratch memory inside a program is in neither.
"""

import collections
import contextlib
import ctypes
import gc
import threading
import tracemalloc
import weakref
from dataclasses import dataclass
from unittest import mock

import jax
from jax._src.array import ArrayImpl

SMALL_BYTES = 16 << 10  # smaller arrays are left out, since there are thousands
DOMAIN = 1  # any number but that of Python's own allocations, or of NumPy's


@dataclass
class Held:
    """In bytes."""

    host: int = 0
    device: int = 0


def on_the_fullest_device():
    buffers = collections.defaultdict(dict)  # by their address, since several arrays may share one
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # it has been donated meanwhile
            if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended) and array.nbytes >= SMALL_BYTES:
                for shard in array.addressable_shards if array.is_ready() else ():
                    buffers[shard.device][shard.data.unsafe_buffer_pointer()] = shard.data.nbytes
    return max((sum(sizes.values()) for sizes in buffers.values()), default=0)


def trace_only_numpy():
    """Start `tracemalloc`, and put Python's own three allocators back. NumPy tells it of each array by itself."""
    allocators = [(ctypes.c_void_p * 5)() for _ in range(3)]
    for domain, allocator in enumerate(allocators):
        ctypes.pythonapi.PyMem_GetAllocator(domain, allocator)
    tracemalloc.start()
    for domain, allocator in enumerate(allocators):
        ctypes.pythonapi.PyMem_SetAllocator(domain, allocator)


def traced_when_gathered(fetch):
    """JAX may gather an array into memory that isn't NumPy's, so `tracemalloc` is told of that too."""
    known = set()

    def forget(address):
        known.discard(address)
        ctypes.pythonapi.PyTraceMalloc_Untrack(DOMAIN, ctypes.c_size_t(address))

    def traced(array):
        gathered = fetch(array)
        address = gathered.ctypes.data
        if not (array.is_fully_replicated or gathered.flags.owndata or address in known):
            known.add(address)
            ctypes.pythonapi.PyTraceMalloc_Track(DOMAIN, ctypes.c_size_t(address), ctypes.c_size_t(gathered.nbytes))
            weakref.finalize(gathered, forget, address)
        return gathered

    return property(traced)


@contextlib.contextmanager
def most_held(seconds_between_samples=0.1):
    gc.collect()  # the arrays of earlier work
    held, has_ended = Held(), threading.Event()

    def sample():
        while not has_ended.wait(seconds_between_samples):
            held.device = max(held.device, on_the_fullest_device())

    sampler = threading.Thread(target=sample)
    trace_only_numpy()
    sampler.start()
    try:
        with mock.patch.object(ArrayImpl, "_value", traced_when_gathered(ArrayImpl._value.fget)):
            yield held
    finally:
        has_ended.set()
        sampler.join()
        held.host = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()

"""Giving freed memory back to the system.

glibc keeps freed blocks of up to 32 MB, separately for each thread, and can't make a larger array from them. After one
64-bit run of a model, that is several copies of its weights, on top of which its largest arrays are then allocated.
"""

import ctypes
import sys

LARGE = 1 << 22  # entries; in 64 bits, no freed block can hold more


def release_freed_memory() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

"""Giving freed memory back to the system.

glibc keeps freed blocks of up to 32 MB, separately for each thread, and can't reuse them for a larger array. After one
64-bit run of a model they add up to several copies of its weights, and its largest arrays then come on top of that.
"""

import ctypes
import sys

LARGE = 1 << 22  # the entries of a 64-bit array of 32 MB; a larger one can't reuse a freed block


def release_freed_memory() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

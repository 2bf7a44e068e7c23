"""The host's memory: how much is free, and giving freed memory back.

A device that runs out of memory raises an error, which ends only the diagnosis. When the host runs out, the operating
system kills the whole process. So what is run there to look for a cause or a fix must be known to fit.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path

LARGE = 1 << 22  # the entries of a 64-bit array of 32 MB; a larger one can't reuse a freed block
USABLE_SHARE = 0.7  # of what is free. Estimates are rough, and training goes on meanwhile

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of Linux's control groups, by the name of its controller: the file with a group's limit, and the
# line in its statistics for the memory that the system can't take back.
_ACCOUNTS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def usable_bytes() -> int:
    """How much more of the host's memory one experiment may take now."""
    import psutil  # a healthy step doesn't need it

    return int(USABLE_SHARE * max(0, min([psutil.virtual_memory().available, *_room_in_control_groups()])))


def _room_in_control_groups() -> Iterator[int]:
    """What is left of each limit that a container or a job scheduler has set. psutil sees only the whole machine."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _ACCOUNTS:
            continue
        limit_file, statistic = _ACCOUNTS[controller]
        own = Path(group.lstrip("/"))
        for folder in (GROUPS / controller / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # the group is hidden, or its limit is "max"
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit_file).read_text()) - int(statistics[statistic])


def release_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, separately for each thread, and can't reuse them for a larger array.

    After one 64-bit run of a model they add up to several copies of its weights, and its largest arrays then come on
    top of that.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

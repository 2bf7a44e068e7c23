"""What the benchmarks share."""

import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import jax

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT / "tests"), str(ROOT / "examples")]

# glibc maps large buffers afresh at each call, and the page faults differ from one process to the next. These make it
# keep its memory, as an accelerator's allocator does.
POOLED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_ARENA_MAX": "1"}


def table(title, columns, rows):
    """Print a Markdown table, under a line that says where it was measured."""
    device = jax.devices()[0]
    print(f"\n{title}\njax {jax.__version__}, Python {platform.python_version()}", end=", ")
    print(f"{device.device_kind}, {os.cpu_count()} cores\n")
    for row in [columns, ["---"] * len(columns), *rows]:
        print("| " + " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in row) + " |", flush=True)


def seconds(fun, *args):
    start = time.perf_counter()
    jax.block_until_ready(fun(*args))
    return time.perf_counter() - start


def apart(file, *arguments, **environment):
    """The words of the last line that a benchmark prints, in a process of its own."""
    command = [sys.executable, file, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)
    if run.returncode:
        raise RuntimeError(run.stderr[-2000:])
    return run.stdout.splitlines()[-1].split()


def peak_megabytes():
    """The most that this process has held, on the accelerator if it has one."""
    import resource

    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)

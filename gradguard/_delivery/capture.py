"""Saving a failing step's arguments and report, and loading them again. `capture_format.py` has the file's format."""

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._calls.call import Call
from .._jax.arrays import is_array
from .._report import Report
from .._settings import settings
from .capture_format import read_capture, write_capture
from .output import warn

SUFFIX = ".gradguard"

_counter = itertools.count()
_warned_folders: set[Path] = set()


def save_fault(make_call: Callable[[], Call], report: Report) -> None:
    """Write a capture to `settings.capture_dir`. If that fails, warn once for the folder, and let training go on."""
    folder = settings.capture_dir
    assert folder is not None
    try:
        call = make_call()
        size = sum(x.size * x.dtype.itemsize for x in call.arrays if is_array(x))
        folder.mkdir(parents=True, exist_ok=True)
        if len(list(folder.glob("*" + SUFFIX))) >= settings.max_captures:
            raise OSError(f"it already holds max_captures={settings.max_captures} captures")
        if size > settings.max_capture_bytes:
            raise OSError(f"the arguments take {size} bytes, above max_capture_bytes={settings.max_capture_bytes}")
        path = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{next(_counter)}{SUFFIX}"
        write_capture(path, *call.arguments(call.arrays), report)
        report.findings[0].details["capture"] = str(path)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        if folder not in _warned_folders:
            _warned_folders.add(folder)
            warn(f"No capture was written to {folder}: {error}. Training goes on, and this is not said again.")


@dataclass(frozen=True)
class Capture:
    """What `load_capture` returns: the arguments of a step that failed, and its report.

    ```python
    from pathlib import Path

    before = gg.configure(capture_dir="captures")
    gg.checked_grad(jnp.sqrt, on_fault=print)(0.0)
    gg.configure(**before)

    capture = gg.load_capture(next(Path("captures").iterdir()))
    assert not gg.explain(jnp.sqrt)(*capture.args, **capture.kwargs).ok   # the fault, replayed
    ```

    Attributes:
        report: What was found when the step failed.
        args: The positional arguments of the checked function. Arrays that it closed over are not saved.
        kwargs: Its keyword arguments.
    """

    report: Report
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def load_capture(path: str | os.PathLike[str], like: tuple[Any, ...] | None = None) -> Capture:
    """Read a capture. No code is stored in one, and none runs.

    ```python
    from pathlib import Path

    before = gg.configure(capture_dir="captures")
    gg.checked_grad(jnp.sqrt, on_fault=print)(0.0)
    gg.configure(**before)

    capture = gg.load_capture(next(Path("captures").iterdir()))
    print(capture.report, capture.args)
    ```

    Args:
        path: A file written under `gg.configure(capture_dir=...)`.
        like: Positional arguments of the same structure, needed to rebuild classes such as Equinox modules. Their
            arrays are ignored, and None will do for a plain argument. Without it, such objects load as dicts.

    Returns:
        A `Capture`, with the report and the arguments.

    Raises:
        ValueError: If the file is damaged, is not a capture, has a newer version, or doesn't fit `like`.
    """
    return Capture(*read_capture(path, like))

"""Showing progress: a bar for a known number of steps, and a line for a diagnosis."""

import importlib
import math
import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, Self

from ..cells import running_shell

DELAY_SECONDS = 1.0  # a shorter wait needs no explanation, and the line would only flicker


def track(items: Any, description: str, shown: bool) -> Iterable[Any]:
    """Iterate over `items`, with a progress bar if `shown`."""
    if not shown:
        return items
    from rich import progress
    from rich.console import Console

    return progress.track(items, description, console=Console(stderr=True), transient=True)


def _terminal_width() -> int | None:
    """The columns of standard error, or None if it is no terminal."""
    try:
        if not sys.stderr.isatty():
            return None
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80  # a new pseudo-terminal has no size
    except (AttributeError, OSError, ValueError):  # it is missing, closed, or not a real file
        return None


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


class StatusLine:
    """One line with the current stage of a diagnosis, how far that has come, and the time.

    In a terminal or a notebook it is rewritten in place, and erased when the `with` block ends.
    """

    def __init__(self, wanted: bool) -> None:
        self._width = _terminal_width() if wanted else None
        self._is_in_notebook = wanted and hasattr(running_shell(), "kernel")
        self._start, self._text = time.monotonic(), ""
        self._display: Any = None

    def show(self, stage: str, counts: Sequence[str], seconds_left: float) -> None:
        elapsed = time.monotonic() - self._start
        if not stage or elapsed < DELAY_SECONDS:
            return
        limit = f", at most {_duration(seconds_left)} more" if 0 < seconds_left < math.inf else ""
        text = f"gradguard: {', '.join([stage, *counts])} ({elapsed:.0f} s{limit})"
        if self._is_in_notebook or self._width:
            self._write(text[: self._width - 1] if self._width else text)  # a line that wrapped could not be erased

    def _write(self, text: str) -> None:
        if text == self._text:
            return
        erased, self._text = " " * len(self._text), text
        if not self._is_in_notebook:
            print(f"\r{erased}\r{text}", end="", file=sys.stderr, flush=True)
            return
        # A notebook would keep an empty red box for standard error.
        content = {"text/plain": text}
        if self._display is None:
            self._display = importlib.import_module("IPython.display").display(content, raw=True, display_id=True)
        else:
            self._display.update(content, raw=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._write("")

"""Progress on standard error: a bar for a known number of steps, and a line for a diagnosis."""

import os
import sys
import time
from collections.abc import Iterable
from typing import Any, Self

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


class StatusLine:
    """One line on the terminal with the current stage of a diagnosis and the time so far.

    It is rewritten in place, and erased when the `with` block ends.
    """

    def __init__(self, wanted: bool) -> None:
        self._width = _terminal_width() if wanted else None
        self._start, self._text = time.monotonic(), ""

    def show(self, stage: str) -> None:
        elapsed = time.monotonic() - self._start
        if self._width and stage and elapsed >= DELAY_SECONDS:
            # A line that wrapped could not be erased.
            self._write(f"gradguard: {stage} ({elapsed:.0f} s)"[: self._width - 1])

    def _write(self, text: str) -> None:
        if text != self._text:
            erased, self._text = " " * len(self._text), text
            print(f"\r{erased}\r{text}", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._write("")

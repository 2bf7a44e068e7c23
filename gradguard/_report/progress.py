"""A progress bar on standard error."""

from collections.abc import Iterable
from typing import Any


def track(items: Any, description: str, shown: bool) -> Iterable[Any]:
    if not shown:
        return items
    from rich import progress
    from rich.console import Console

    return progress.track(items, description, console=Console(stderr=True), transient=True)

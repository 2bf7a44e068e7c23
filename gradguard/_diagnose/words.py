"""Phrases that findings share."""

from collections.abc import Sequence
from typing import Any

from .._program.sites import Site
from .._report import Finding


def listed(names: Sequence[str], most: int = 3) -> str:
    if len(names) > most:
        return f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def at(element: Sequence[int]) -> str:
    return f" at {list(element)}" if element else ""


def named(site: Site) -> str:
    operation = site.operation
    return operation if operation[0].isalpha() or operation[0] == "_" else f"the `{operation}`"


def subject_of(site: Site) -> str:
    """An operation, as a sentence can start with it."""
    return named(site).replace("the `", "The `", 1)


def finding_at(site: Site | None, kind: str, cause: str, fix: str, **fields: Any) -> Finding:
    if site is not None:
        fields = {"operation": site.operation, "frames": list(site.frames), **fields}
    return Finding(kind, cause, fix, **fields)

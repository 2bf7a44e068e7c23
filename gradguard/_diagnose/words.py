"""Phrases that findings share."""

from typing import Any

from .._program.sites import Site
from .._report import Finding
from .._report.phrases import at as at
from .._report.phrases import listed as listed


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

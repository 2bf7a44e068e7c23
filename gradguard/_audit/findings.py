"""The findings of the audit's own detectors, which word them themselves, as a user's detectors do."""

from .._diagnose.places import place_of
from .._jaxpr.sites import Site
from .._report import Finding
from .._report.kinds import Kind
from .._report.messages.place import at_place


def objection(site: Site | None, cause: str, fix: str, title: str) -> Finding:
    return at_place(place_of(site) if site else None, Finding(Kind.AUDIT, cause, fix, title=title))

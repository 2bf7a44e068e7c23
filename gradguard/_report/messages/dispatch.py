"""Finds the function that writes the message for a class of evidence."""

import functools

from ..evidence.place import Evidence
from ..finding import Finding


@functools.singledispatch
def to_finding(found: Evidence) -> Finding:
    """Decorate a function with `@to_finding.register`, and it words the class that its parameter is annotated with."""
    raise TypeError(f"No module of gradguard/_report/messages words a {type(found).__name__}.")

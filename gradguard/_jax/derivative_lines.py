"""Telling which operation an equation of a derivative belongs to.

A jaxpr doesn't record that. But JAX traces the derivative of an equation under that equation's `source_info`, so both
have the very same traceback object. Two operations of one library call have the same line of the user's, and yet
different tracebacks.
"""

from jax.extend import core


def have_same_origin(one: core.JaxprEqn, other: core.JaxprEqn) -> bool:
    """Whether two equations of a differentiated jaxpr come from the same equation of the original."""
    return one.source_info.traceback == other.source_info.traceback

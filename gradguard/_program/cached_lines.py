"""Finds source lines that belong to another program.

JAX traces a function once for each type of argument, and keeps the lines of that trace. While a derivative rule is
traced, though, every equation is credited to the call of the rule's function:

    helper = jax.jit(lambda x: jnp.sqrt(x))
    jax.grad(first_loss)(x)  # a custom rule in it calls `helper`, whose `sqrt` gets a line of `first_loss`
    gg.explain(second_loss)(x)  # calls `helper` too, and gets the same jaxpr

Bodies of loops, branches and checkpoints are cached alike (jax-ml/jax#15663). Their true lines are gone for good, so
the best that is left is the line of the call.
"""

from typing import Any

from jax.extend import core

from . import compat, source


def has_foreign_lines(jaxpr: core.Jaxpr) -> bool:
    """Whether this is a function of JAX's or a safe primitive, with no line that passes through that function.

    gradguard itself traces these under a borrowed line, when it tries a fix.
    """
    info: Any = jaxpr.debug_info
    if not source.is_array_function(info.func_filename or ""):
        return False
    return not any(_passes_through(eqn.source_info.traceback, info) for eqn in jaxpr.eqns)


def has_foreign_line(eqn: core.JaxprEqn, jaxpr: core.Jaxpr) -> bool:
    """Whether an equation is credited to a custom call that wasn't made by the function that holds it."""
    info: Any = jaxpr.debug_info
    if source.is_interpreter(info.func_filename or ""):  # it copies lines from a program, but none that is foreign
        return False
    traceback = eqn.source_info.traceback
    return compat.is_custom_call(traceback) and not _passes_through(traceback, info)


def _passes_through(traceback: Any, function: Any) -> bool:
    start = function.func_filename, function.func_lineno
    return any((code.co_filename, code.co_firstlineno) == start for code, _ in compat.raw_frames(traceback))

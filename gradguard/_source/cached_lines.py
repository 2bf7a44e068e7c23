"""Finds source lines that belong to another program.

JAX traces a function once for each type of argument, and keeps the lines of that trace. While a derivative rule is
traced, though, every equation is credited to the call of the rule's function:

    helper = jax.jit(lambda x: jnp.sqrt(x))
    jax.grad(first_loss)(x)  # a custom rule in it calls `helper`, whose `sqrt` gets a line of `first_loss`
    gg.explain(second_loss)(x)  # calls `helper` too, and gets the same jaxpr

Bodies of loops, branches and checkpoints are cached alike (jax-ml/jax#15663). Their true lines are gone for good, so
the best that is left is the line of the call.
"""

import types
from collections.abc import Iterator
from typing import Any

from jax.extend import core

from .._jax.custom_rules import is_hijax_custom_call
from .._jax.equations import called_jaxpr, is_recomputation, opened
from .._jax.tracebacks import is_custom_call, raw_frames
from .frames import innermost_code, is_array_function, is_machinery


def is_foreign_builtin(jaxpr: core.Jaxpr) -> bool:
    """Whether this is a function of JAX's or a safe primitive, with no line that passes through that function.

    gradguard itself traces these under a borrowed line, when it tries a fix.
    """
    info: Any = jaxpr.debug_info
    if not is_array_function(info.func_filename or ""):
        return False
    frames = (frame for traceback in _tracebacks(jaxpr) for frame in raw_frames(traceback))
    return not any(_is_code_of(info, code) for code, _ in frames)


def was_traced_in_a_rule(jaxpr: core.Jaxpr) -> bool:
    """Whether all of a body is credited to one custom call, which its own function didn't make.

    The derivative of a body that holds nothing but a custom call looks the same, hence the second condition.
    """
    info: Any = jaxpr.debug_info
    if not jaxpr.eqns or is_machinery(info.func_filename or ""):  # it copies lines, but none that is foreign
        return False
    if is_recomputation(jaxpr):
        return False
    first = jaxpr.eqns[0].source_info.traceback
    if any(traceback != first for traceback in _tracebacks(jaxpr)) or not is_custom_call(first):
        return False
    caller = innermost_code(first)
    return not (caller and _is_code_of(info, caller))


def _tracebacks(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """Those of a body and of the custom calls and `shard_map`s in it, which JAX traced along with it."""
    for eqn in jaxpr.eqns:
        yield eqn.source_info.traceback
        if is_hijax_custom_call(eqn):
            # Its body has a cache of its own, and so may have other lines even in a foreign function. Where the call
            # stands alone, though, nothing else tells a true line from a foreign one.
            inner = called_jaxpr(eqn)[0] if len(jaxpr.eqns) == 1 else None
        else:
            inner = eqn.params["jaxpr"] if eqn.primitive.name == "shard_map" else eqn.params.get("call_jaxpr")
        if inner is not None:
            yield from _tracebacks(opened(inner)[0])


def _is_code_of(function: Any, code: types.CodeType) -> bool:
    return (code.co_filename, code.co_firstlineno) == (function.func_filename, function.func_lineno)

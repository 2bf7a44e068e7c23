"""Recognising source lines that JAX's cache has brought in from another program.

JAX traces a function once for each type of argument, and keeps the lines of that trace. While a derivative rule is
traced, though, every equation gets the line that calls the rule's custom function:

    helper = jax.jit(lambda x: jnp.sqrt(x))
    jax.grad(first_loss)(x)  # a custom rule in it calls `helper`, whose `sqrt` gets a line of `first_loss`
    gg.explain(second_loss)(x)  # calls `helper` too, and gets the same jaxpr

Bodies of loops, branches and checkpoints are cached alike (jax-ml/jax#15663). Their true lines are gone for good, so
the best that is left is the line of the call.
"""

from collections.abc import Iterator
from typing import Any

from jax.extend import core

from .._jax.custom_rules import is_hijax_custom_call
from .._jax.debug_info import file_of, is_recomputation, is_traced_from
from .._jax.equations import called_jaxpr, jaxpr_and_consts
from .._jax.tracebacks import is_custom_call, raw_frames
from .files import is_array_function, is_machinery
from .frames import innermost_code


def is_foreign_builtin(jaxpr: core.Jaxpr) -> bool:
    """Whether this is the jaxpr of a function of JAX's or of a safe primitive, with another program's lines.

    Then none of its tracebacks passes through the function itself. That happens if it was first traced while gradguard
    tried a fix, under the line of the operation that it replaced.
    """
    if not is_array_function(file_of(jaxpr)):
        return False
    frames = (frame for traceback in _tracebacks(jaxpr) for frame in raw_frames(traceback))
    return not any(is_traced_from(jaxpr, code) for code, _ in frames)


def was_traced_in_a_rule(jaxpr: core.Jaxpr) -> bool:
    """Whether a body was first traced inside a derivative rule, so that its lines are wrong.

    All its equations then have one traceback, which ends in a custom call. The derivative of a body that holds nothing
    but a custom call looks the same, but there the body's own function made that call.
    """
    # gradguard's interpreter and JAX's checkpoints copy the lines of another jaxpr, which may well all be the same.
    if not jaxpr.eqns or is_machinery(file_of(jaxpr)) or is_recomputation(jaxpr):
        return False
    first = jaxpr.eqns[0].source_info.traceback
    if any(traceback != first for traceback in _tracebacks(jaxpr)) or not is_custom_call(first):
        return False
    caller = innermost_code(first)
    return not (caller and is_traced_from(jaxpr, caller))


def _tracebacks(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """The tracebacks of a body, and of the custom calls and `shard_map`s in it, which JAX traced along with it."""
    for eqn in jaxpr.eqns:
        yield eqn.source_info.traceback
        if is_hijax_custom_call(eqn):
            # Its body is cached on its own, and so may have true lines though the function around it has wrong ones.
            # It counts only where the call stands alone, since nothing else then tells the two apart.
            inner = called_jaxpr(eqn)[0] if len(jaxpr.eqns) == 1 else None
        else:
            inner = eqn.params["jaxpr"] if eqn.primitive.name == "shard_map" else eqn.params.get("call_jaxpr")
        if inner is not None:
            yield from _tracebacks(jaxpr_and_consts(inner)[0])

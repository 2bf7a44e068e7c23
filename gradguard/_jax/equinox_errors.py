"""What Equinox's `error_if` looks like in a jaxpr, and the error that it raises.

Diffrax, Optimistix and Lineax give up through `error_if`. Equinox has no API for finding such a call in a program, so
this relies on the names of its private functions, and on its being traced as

    lax.cond(has_failed, callback_that_raises, lambda: x)
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from .equations import jaxpr_and_consts, literal_value

# One of these functions of Equinox's is on the stack while `error_if` is traced.
ERROR_IF_FUNCTIONS = ("branched_error_if_impl", "branched_error_if", "error_if")


def is_library_error(error: BaseException | None) -> bool:
    """Whether `error_if` raised an error. Under `jax.jit` it is JAX's own error, which quotes Equinox's."""
    return isinstance(error, RuntimeError | ValueError) and "EquinoxRuntimeError" in f"{type(error).__name__} {error}"


@contextlib.contextmanager
def unless_a_library_raises() -> Iterator[None]:
    """Suppress such an error, and the page of traceback that JAX logs when a callback raises."""
    logger = logging.getLogger(jax.pure_callback.__module__)
    is_other = lambda record: not (record.exc_info and is_library_error(record.exc_info[1]))
    logger.addFilter(is_other)
    try:
        yield
    except Exception as error:
        if not is_library_error(error):
            raise
    finally:
        logger.removeFilter(is_other)


def message_number(cond: core.JaxprEqn, operands: Sequence[Any]) -> Any:
    """Which of its messages the `cond` of an `error_if` would raise on these operands."""
    callback, inputs = _raising_callback(cond), _raising_branch(cond).invars
    atom = callback.invars[0] if callback and callback.invars else None
    if isinstance(atom, core.Literal):
        return literal_value(atom)
    return operands[1 + inputs.index(atom)] if atom in inputs else 0


def error_message(cond: core.JaxprEqn, number: int) -> str:
    """The text of that message. Only the callback knows it, so it is called and made to raise."""
    if callback := _raising_callback(cond):
        try:
            callback.params["callback"](np.int32(number))
        except RuntimeError as error:
            return " ".join(str(error).partition("\n\n\n")[0].split())  # the rest is advice on Equinox's tracebacks
    return ""


def _raising_branch(cond: core.JaxprEqn) -> core.Jaxpr:
    return jaxpr_and_consts(cond.params["branches"][1])[0]


def _raising_callback(cond: core.JaxprEqn) -> core.JaxprEqn | None:
    """There is none under `EQX_ON_ERROR=nan`."""
    return next((eqn for eqn in _raising_branch(cond).eqns if eqn.primitive.name == "pure_callback"), None)

"""The object that takes the place of a loss under `gradguard run`, and checks its value and its gradient."""

import threading
from collections.abc import Sequence
from typing import Any

from ..._calls.layout import ResultLayout
from ..._calls.wrapping import identity, wraps
from ..._checked.checked import make_checked
from ..._jax.arrays import is_inexact
from ..._jaxpr.compile import constants  # noqa: F401 (importing it starts noting the constants that JAX rounds)
from ..._jaxpr.finiteness import FINITE, Finiteness
from .callers import Caller, CallerRole
from .session import Session
from .wrappers import Function, pickled_as


class _LossNesting(threading.local):
    inside_a_loss = False


_nesting = _LossNesting()


def _loss_alone(layout: ResultLayout, outs: Sequence[Any]) -> dict[int, Finiteness]:
    """Select the loss, and not `aux`, as the output to check. If the loss is a Python number, there is none."""
    if layout.count and layout.paths[0] in ("", "[0]") and is_inexact(outs[0]):
        return {0: FINITE}
    return {}


class CheckedLoss:
    """A loss whose value and gradient are checked. `caller` is the code that has asked for that gradient, if known.

    A gradient that is taken inside another loss is left to the outer check, which sees whether it matters.
    """

    # Slots keep these out of `__dict__`, which `functools.wraps` copies to other functions.
    __slots__ = ("_plain", "_checked", "_session", "__dict__", "__weakref__")

    def __init__(self, loss: Function, session: Session, caller: Caller | None = None) -> None:
        @wraps(loss)
        def outermost(*args: Any, **kwargs: Any) -> Any:
            before, _nesting.inside_a_loss = _nesting.inside_a_loss, True
            try:
                result = loss(*args, **kwargs)
            finally:
                _nesting.inside_a_loss = before
            # JAX unpacks any pair as `(loss, aux)`. As a plain tuple, it has its loss at a known path.
            return tuple(result) if isinstance(result, tuple | list) else result

        self._plain, self._session = loss, session
        is_of_a_package = caller is not None and caller.role is not CallerRole.USER
        fault_filter = session.gradient_filter((identity(loss), caller), is_of_a_package)
        self._checked = make_checked(outermost, session.on_inner_report, _loss_alone, fault_filter=fault_filter)
        wraps(loss)(self)
        vars(self).update(getattr(loss, "__dict__", {}), __wrapped__=loss)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _nesting.inside_a_loss:
            return self._plain(*args, **kwargs)
        if call := self._session.outer_call:
            call.has_traced_a_gradient = True
        else:
            self._session.calls += 1
        return self._checked(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_as(self._plain)

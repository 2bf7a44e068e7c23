"""Objects that take the place of a loss or a jitted function under `gradguard run`, and check its calls.

The script doesn't know of them, so all else that it does with one must work as it does with the plain object.
"""

import copy
import functools
import operator
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

from .._program import compat
from .._program.calls import Layout
from .._program.finiteness import FINITE, Finiteness
from .._program.graph import is_inexact
from .._report import Report
from .._report.evidence import NonFinite
from .._report.messages import evidence_of
from .._transforms.checked import watched_outputs, watching
from .._transforms.recording import wraps
from .._transforms.selection import Selector

Function = Callable[..., Any]
Handler = Callable[[Report], Any]


def pickled_as(plain: Any) -> tuple[Any, ...]:
    """A `__reduce__` value that loads as `plain`, so that a saved file needs no gradguard."""
    return operator.getitem, ((plain,), 0)


def described_as(plain: Function, stand_in: Function) -> Function:
    """`functools.wraps`, except that `__wrapped__` is the same as that of `plain`: the user's own function."""
    functools.update_wrapper(stand_in, plain)
    vars(stand_in).update(vars(plain))
    return stand_in


class _Nesting(threading.local):
    inside_a_loss = False


_nesting = _Nesting()


def _loss_alone(layout: Layout, outs: Sequence[Any]) -> dict[int, Finiteness]:
    """The first array of a result is the loss, unless that is a Python number and the array belongs to `aux`."""
    if layout.count and layout.paths[0] in ("", "[0]") and is_inexact(outs[0]):
        return {0: FINITE}
    return {}


class CheckedLoss:
    """A loss whose value and gradient are checked.

    A gradient that is taken inside another loss is left to the outer check, which sees whether it matters.
    """

    # Slots keep these out of `__dict__`, which `functools.wraps` copies to other functions.
    __slots__ = ("_plain", "_checked", "__dict__", "__weakref__")

    def __init__(self, loss: Function, handler: Handler) -> None:
        @wraps(loss)
        def outermost(*args: Any, **kwargs: Any) -> Any:
            before, _nesting.inside_a_loss = _nesting.inside_a_loss, True
            try:
                result = loss(*args, **kwargs)
            finally:
                _nesting.inside_a_loss = before
            # JAX unpacks any pair as `(loss, aux)`. As a plain tuple, it has its loss at a known path.
            return tuple(result) if isinstance(result, tuple | list) else result

        self._plain, self._checked = loss, watching(outermost, handler, _loss_alone, unasked=True)
        wraps(loss)(self)
        vars(self).update(getattr(loss, "__dict__", {}), __wrapped__=loss)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _nesting.inside_a_loss:
            return self._plain(*args, **kwargs)
        return self._checked(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_as(self._plain)


def check_outermost_calls(jitted: Function, handler: Handler) -> Function:
    """`jitted`, checked for the NaNs that it makes whenever it is called outside all other transforms."""

    def on_fault(report: Report) -> None:
        # Missing data that passes through, and a NaN that is returned on purpose, are not faults.
        evidence = evidence_of(report.findings[0])
        if not (isinstance(evidence, NonFinite) and evidence.was_given):
            handler(report)

    @functools.cache  # made on first use, since many jitted functions are only ever called inside others
    def checked_jitted() -> Function:
        nans_alone = functools.partial(watched_outputs, allow_inf=Selector(True, "allow_inf"))
        return watching(jitted, on_fault, nans_alone, quiet=True, unasked=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        if compat.is_untransformed():
            return checked_jitted()(*args, **kwargs)
        return jitted(*args, **kwargs)

    return call


class CheckedJit:
    """What `jax.jit`, `jax.pmap` or `nnx.jit` returned, with its outermost calls checked."""

    __slots__ = ("_plain", "_handler", "_checked", "__dict__", "__weakref__")

    def __init__(self, jitted: Any, handler: Handler) -> None:
        self._plain, self._handler, self._checked = jitted, handler, check_outermost_calls(jitted, handler)
        self.__dict__ = jitted.__dict__  # shared, with the name, the docstring and `__wrapped__` in it

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._checked(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        """`isinstance` asks this too, as `jax.export.export` does for `jax.stages.Wrapped`."""
        return type(self._plain)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if isinstance(self._plain.__get__(instance, owner), functools.partial):  # how NNX binds a method
            return functools.partial(self, instance)
        return types.MethodType(self, instance)

    def __repr__(self) -> str:
        return repr(self._plain)

    def __dir__(self) -> list[str]:
        return dir(self._plain)

    def __copy__(self) -> "CheckedJit":
        return self._around(copy.copy(self._plain))

    def __deepcopy__(self, memo: dict[int, Any]) -> "CheckedJit":
        return self._around(copy.deepcopy(self._plain, memo))

    def _around(self, duplicate: Any) -> "CheckedJit":
        return self if duplicate is self._plain else CheckedJit(duplicate, self._handler)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_as(self._plain)


def checked_jit(jitted: Any, handler: Handler) -> Function:
    if not isinstance(jitted, types.FunctionType):
        return CheckedJit(jitted, handler)
    # `jax.pmap` returns an ordinary function. Only another one is pickled as that is, by its name.
    stand_in = CheckedJit(jitted, handler)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        return stand_in(*args, **kwargs)

    return described_as(jitted, mapped)


def unchecked(fun: Function) -> Function:
    return fun._plain if isinstance(fun, CheckedJit) else fun

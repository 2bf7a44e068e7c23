"""Checks for code that never imports gradguard: JAX's, Equinox's and Flax's transforms are replaced while it runs.

Only calls from the user's own code are changed, since libraries make NaNs on purpose and handle them. This file is
loaded before the script, so it imports JAX, and all that needs JAX, only inside its functions.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .._api.import_hook import after_import
from .._report import Report

Function = Callable[..., Any]
Handler = Callable[[Report], Any]
Applier = Callable[[Function, Function, Handler], Any]  # applies a transform to a function, with a check


def _grad(transform: Function, fun: Function, handler: Handler) -> Any:
    from .stand_ins import CheckedLoss, described_as

    return described_as(transform(fun), transform(CheckedLoss(fun, handler)))


def _jit(transform: Function, fun: Function, handler: Handler) -> Any:
    from .stand_ins import checked_jit

    return checked_jit(transform(fun), handler)


def _filter_grad(transform: Function, fun: Function, handler: Handler) -> Any:
    from .equinox_modules import checked_filter_grad

    return checked_filter_grad(transform(fun), handler)


def _filter_jit(transform: Function, fun: Function, handler: Handler) -> Any:
    from .equinox_modules import checked_filter_jit

    return checked_filter_jit(transform(fun), handler)


_TRANSFORMS: dict[str, dict[str, Applier]] = {
    "jax": {"grad": _grad, "value_and_grad": _grad, "jit": _jit, "pmap": _jit},
    "equinox": {"filter_grad": _filter_grad, "filter_value_and_grad": _filter_grad, "filter_jit": _filter_jit},
    "flax.nnx": {"grad": _grad, "value_and_grad": _grad, "jit": _jit},
}


def _called_by_user() -> bool:
    """Whether the function that asks this was called from the user's code."""
    from .._program import source

    return source.authorship(sys._getframe(2).f_code.co_filename) == source.USER


def _replacement(original: Function, apply: Applier, handler: Handler) -> Function:
    def with_check(transform: Function, fun: Any) -> Any:
        # What isn't a function gets the library's own error.
        return apply(transform, fun, handler) if callable(fun) else transform(fun)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        if not _called_by_user():
            return original(*args, **kwargs)
        if args:
            return with_check(lambda fun: original(fun, *args[1:], **kwargs), args[0])
        for name in ("fun", "f"):
            if name in kwargs:
                return with_check(lambda fun, name=name: original(**kwargs | {name: fun}), kwargs[name])
        return functools.partial(with_check, original(**kwargs))  # a decorator with options

    return replacement


def _eval_shape(original: Function) -> Function:
    """`jax.eval_shape` respects a jitted function's static arguments only if it gets that very object."""

    def eval_shape(fun: Function, *args: Any, **kwargs: Any) -> Any:
        stand_ins = sys.modules.get(f"{__package__}.stand_ins")  # until it is imported, there are none
        return original(stand_ins.unchecked(fun) if stand_ins else fun, *args, **kwargs)

    return eval_shape


@contextlib.contextmanager
def patched(handler: Handler) -> Iterator[None]:
    """Replace the transforms of the libraries that are imported already, and of the others once they are."""
    undo = contextlib.ExitStack()

    def replace(module: Any, name: str, replacement: Function) -> None:
        original = getattr(module, name)
        functools.update_wrapper(replacement, original)
        # Pickle saves a function as its module and its name, and checks that it is found there.
        replacement.__module__, replacement.__qualname__ = module.__name__, name
        setattr(module, name, replacement)
        undo.callback(setattr, module, name, original)

    def patch(library: str) -> None:
        from .._settings import settings

        if not settings.enabled:
            return
        module = sys.modules[library]
        for name, apply in _TRANSFORMS[library].items():
            replace(module, name, _replacement(getattr(module, name), apply, handler))
        if library == "jax":
            replace(module, "eval_shape", _eval_shape(module.eval_shape))

    with undo:
        # A script may set its environment before it imports a library, so the import is left to it.
        for library in _TRANSFORMS:
            cancel = after_import(library, functools.partial(patch, library))
            undo.callback(cancel)
        yield


def wait() -> None:
    """`gg.wait`, if any check has been made."""
    if delivery := sys.modules.get("gradguard._runtime.delivery"):
        delivery.wait()

"""Checks for code that never imports gradguard: JAX's, Equinox's and Flax's transforms are replaced while it runs.

What a call of one gets depends on who makes it. The user's own code has its gradients and its jitted calls checked. A
library has only its gradients checked, since it may well return a NaN on purpose. This file is loaded before the
script, so it imports JAX, and all that needs JAX, only inside its functions.
"""

import contextlib
import functools
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._process.import_hook import after_import
from .callers import Caller, Role, current_caller
from .session import Handler, Session

Function = Callable[..., Any]


Applier = Callable[[Function, Function, Session, Caller], Any]  # applies a transform to a function, with a check


def _grad(transform: Function, fun: Function, session: Session, caller: Caller) -> Any:
    from .losses import CheckedLoss
    from .stand_ins import described_as

    return described_as(transform(fun), transform(CheckedLoss(fun, session, caller)))


def _jit(transform: Function, fun: Function, session: Session, caller: Caller) -> Any:
    from .outer_calls import check_outermost_calls, judge_gradients_in
    from .stand_ins import checked_jit

    if caller.role is Role.USER:
        return checked_jit(transform(fun), functools.partial(check_outermost_calls, session=session))
    if "keras" in caller.code.co_filename.split(os.sep):
        return checked_jit(transform(fun), functools.partial(judge_gradients_in, session=session))
    return transform(fun)


def _filter_grad(transform: Function, fun: Function, session: Session, caller: Caller) -> Any:
    from .equinox_modules import checked_filter_grad

    return checked_filter_grad(transform(fun), session) if caller.role is Role.USER else transform(fun)


def _filter_jit(transform: Function, fun: Function, session: Session, caller: Caller) -> Any:
    from .equinox_modules import checked_filter_jit

    return checked_filter_jit(transform(fun), session) if caller.role is Role.USER else transform(fun)


_TRANSFORMS: dict[str, dict[str, Applier]] = {
    "jax": {"grad": _grad, "value_and_grad": _grad, "jit": _jit, "pmap": _jit},
    "equinox": {"filter_grad": _filter_grad, "filter_value_and_grad": _filter_grad, "filter_jit": _filter_jit},
    "flax.nnx": {"grad": _grad, "value_and_grad": _grad, "jit": _jit},
}
# These differentiate the user's function in ways of their own, and say by an error or a status that they have failed.
_SOLVERS = {
    "optimistix": ("fixed_point", "least_squares", "minimise", "root_find"),
    "diffrax": ("diffeqsolve",),
    "lineax": ("linear_solve",),
}


def _replacement(original: Function, apply: Applier, session: Session) -> Function:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        caller = current_caller()

        def with_check(transform: Function, fun: Any) -> Any:
            # What isn't a function gets the library's own error.
            return apply(transform, fun, session, caller) if callable(fun) else transform(fun)

        if caller.role is Role.HELPER:
            return original(*args, **kwargs)
        if args:
            return with_check(lambda fun: original(fun, *args[1:], **kwargs), args[0])
        for name in ("fun", "f"):
            if name in kwargs:
                return with_check(lambda fun, name=name: original(**kwargs | {name: fun}), kwargs[name])
        return functools.partial(with_check, original(**kwargs))  # a decorator with options

    return replacement


def _solver(original: Function, session: Session) -> Function:
    def solver(*args: Any, **kwargs: Any) -> Any:
        if current_caller().role is not Role.USER:
            return original(*args, **kwargs)
        from .outer_calls import checked_solve

        return checked_solve(original, args, kwargs, session)

    return solver


def _whole_run(original: Function, session: Session) -> Function:
    """For a method that compiles a whole run into one loop. The script mustn't go on to use a bad one."""

    def run(*args: Any, **kwargs: Any) -> Any:
        from .outer_calls import judged_run

        return judged_run(lambda: original(*args, **kwargs), session)

    return run


def _loop(original: Function, session: Session) -> Function:
    """Outside `jit`, each of JAX's loops is a compiled call of its own."""

    def loop(*args: Any, **kwargs: Any) -> Any:
        if (caller := current_caller()).role is not Role.USER:
            return original(*args, **kwargs)
        from .outer_calls import judged_loop

        return judged_loop(original, args, kwargs, session, caller)

    return loop


def _eval_shape(original: Function) -> Function:
    """`jax.eval_shape` respects a jitted function's static arguments only if it gets that very object."""

    def eval_shape(fun: Function, *args: Any, **kwargs: Any) -> Any:
        stand_ins = sys.modules.get(f"{__package__}.stand_ins")  # until it is imported, there are none
        return original(stand_ins.unchecked(fun) if stand_ins else fun, *args, **kwargs)

    return eval_shape


def _early_importers() -> Iterator[dict[str, Any]]:
    """The namespaces of the trainers that are imported already, and so have done `from jax import grad`."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("keras", "numpyro") and isinstance(module, types.ModuleType):
            yield vars(module)


@contextlib.contextmanager
def patched(handler: Handler, rules: Iterable[str] = (), namespace: dict[str, Any] | None = None) -> Iterator[Session]:
    """Replace the transforms of the libraries that are imported already, and of the others once they are.

    Args:
        handler: Gets each report.
        rules: Those of `--allow`.
        namespace: The user's globals, if they may hold some of the transforms by now.
    """
    undo, session = contextlib.ExitStack(), Session(handler, rules)

    def replace(owner: Any, name: str, replacement: Function) -> None:
        original = getattr(owner, name)
        functools.update_wrapper(replacement, original)
        if isinstance(owner, types.ModuleType):
            # Pickle saves a function as its module and its name, and checks that it is found there.
            replacement.__module__, replacement.__qualname__ = owner.__name__, name
        setattr(owner, name, replacement)
        undo.callback(setattr, owner, name, original)
        rebind(original, replacement)
        undo.callback(rebind, replacement, original)

    def rebind(old: Function, new: Function) -> None:
        for names in [namespace or {}, *_early_importers()]:
            names.update({name: new for name, value in list(names.items()) if value is old})

    def patch(library: str) -> None:
        from ..._settings import settings

        if not settings.enabled:
            return
        module = sys.modules[library]
        for name, apply in _TRANSFORMS.get(library, {}).items():
            replace(module, name, _replacement(getattr(module, name), apply, session))
        for name in _SOLVERS.get(library, ()):
            replace(module, name, _solver(getattr(module, name), session))
        if library == "jax":
            replace(module, "eval_shape", _eval_shape(module.eval_shape))
            for name in ("fori_loop", "map", "scan", "while_loop"):
                replace(module.lax, name, _loop(getattr(module.lax, name), session))
        if library == "numpyro.infer.svi":
            replace(module.SVI, "run", _whole_run(module.SVI.run, session))

    with undo:
        # A script may set its environment before it imports a library, so the import is left to it.
        for library in [*_TRANSFORMS, *_SOLVERS, "numpyro.infer.svi"]:
            cancel = after_import(library, functools.partial(patch, library))
            undo.callback(cancel)
        yield session

"""The functions that take the place of `jax.grad`, `jax.jit` and the like under `gradguard run`.

Each looks at who has called it. The user's own code has its gradients and its jitted calls checked. A library has only
its gradients checked, since it may well return a NaN on purpose.

This file is loaded before the user's script, which may set environment variables before it imports JAX. So whatever
needs JAX is imported only inside the functions here.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from .callers import Caller, CallerRole, current_caller
from .session import Session
from .wrappers import Function, checked_jit, unchecked, with_metadata_of

Replacer = Callable[[Function, Session], Function]  # from a library's function to its replacement


def _transform(apply: Callable[[Function, Function, Session, Caller], Any]) -> Replacer:
    """Make a replacer for a transform. `apply(transform, fun, ...)` returns `transform(fun)` with a check added.

    The `transform` that it gets has the user's options bound already, in whichever way they were passed.
    """

    def replacer(original: Function, session: Session) -> Function:
        def replacement(*args: Any, **kwargs: Any) -> Any:
            caller = current_caller()

            def with_check(transform: Function, fun: Any) -> Any:
                # What isn't a function gets the library's own error.
                return apply(transform, fun, session, caller) if callable(fun) else transform(fun)

            if caller.role is CallerRole.UNCHECKED:
                return original(*args, **kwargs)
            if args:
                return with_check(lambda fun: original(fun, *args[1:], **kwargs), args[0])
            for name in ("fun", "f"):
                if name in kwargs:
                    return with_check(lambda fun, name=name: original(**kwargs | {name: fun}), kwargs[name])
            return functools.partial(with_check, original(**kwargs))  # as in `@jax.jit(static_argnums=0)`

        return replacement

    return replacer


@_transform
def _grad(transform: Function, fun: Function, session: Session, caller: Caller) -> Any:
    from .losses import CheckedLoss

    return with_metadata_of(transform(fun), transform(CheckedLoss(fun, session, caller)))


@_transform
def _jit(transform: Function, fun: Function, session: Session, caller: Caller) -> Any:
    from .jitted_calls import check_gradients_only, check_outermost_calls

    if caller.role is CallerRole.USER:
        return checked_jit(transform(fun), functools.partial(check_outermost_calls, session=session))
    if "keras" in caller.code.co_filename.split(os.sep):  # Keras jits the training step itself
        return checked_jit(transform(fun), functools.partial(check_gradients_only, session=session))
    return transform(fun)


@_transform
def _filter_grad(transform: Function, fun: Function, session: Session, caller: Caller) -> Any:
    from .equinox_modules import checked_filter_grad

    return checked_filter_grad(transform(fun), session) if caller.role is CallerRole.USER else transform(fun)


@_transform
def _filter_jit(transform: Function, fun: Function, session: Session, caller: Caller) -> Any:
    from .equinox_modules import checked_filter_jit

    return checked_filter_jit(transform(fun), session) if caller.role is CallerRole.USER else transform(fun)


def _loop(original: Function, session: Session) -> Function:
    """Outside `jit`, each of JAX's loops is a compiled call of its own."""

    def loop(*args: Any, **kwargs: Any) -> Any:
        if (caller := current_caller()).role is not CallerRole.USER:
            return original(*args, **kwargs)
        from .jitted_calls import checked_loop

        return checked_loop(original, args, kwargs, session, caller)

    return loop


def _solver(original: Function, session: Session) -> Function:
    """A solver differentiates the user's function in a way of its own, and tells of failure by an error or a status."""

    def solver(*args: Any, **kwargs: Any) -> Any:
        if current_caller().role is not CallerRole.USER:
            return original(*args, **kwargs)
        from .library_calls import checked_solve

        return checked_solve(original, args, kwargs, session)

    return solver


def _svi_run(original: Function, session: Session) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        from .library_calls import checked_svi_run

        return checked_svi_run(lambda: original(*args, **kwargs), session)

    return run


def unwrapping_eval_shape(original: Function, _: object) -> Function:
    """`jax.eval_shape` respects a jitted function's static arguments only if it gets that very object, unwrapped."""

    def eval_shape(fun: Function, *args: Any, **kwargs: Any) -> Any:
        return original(unchecked(fun), *args, **kwargs)

    return eval_shape


# For each module, the attributes to replace once it has been imported.
REPLACERS: dict[str, dict[str, Replacer]] = {
    "jax": {
        **dict.fromkeys(["grad", "value_and_grad"], _grad),
        **dict.fromkeys(["jit", "pmap"], _jit),
        **dict.fromkeys(["lax.fori_loop", "lax.map", "lax.scan", "lax.while_loop"], _loop),
        "eval_shape": unwrapping_eval_shape,
    },
    "equinox": {"filter_grad": _filter_grad, "filter_value_and_grad": _filter_grad, "filter_jit": _filter_jit},
    "flax.nnx": {"grad": _grad, "value_and_grad": _grad, "jit": _jit},
    "optimistix": dict.fromkeys(["fixed_point", "least_squares", "minimise", "root_find"], _solver),
    "diffrax": {"diffeqsolve": _solver},
    "lineax": {"linear_solve": _solver},
    "numpyro.infer.svi": {"SVI.run": _svi_run},
}

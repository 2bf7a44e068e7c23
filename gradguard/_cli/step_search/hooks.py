"""The functions that take the place of `jax.jit`, `jax.grad` and the like under `gradguard audit`.

They change no result, and only tell the search of each call. This file is loaded before the user's script, which may
set environment variables before it imports JAX. So the search, which needs JAX, is made when it is first asked for.
"""

import functools
import sys
import types
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

from ..patching.callers import CallerRole, current_caller
from ..patching.replacements import unwrapping_eval_shape
from ..patching.wrappers import Function, checked_jit, with_metadata_of

if TYPE_CHECKING:
    from .search import StepSearch

GetSearch = Callable[[], "StepSearch"]


def _grad(original: Function, search: GetSearch) -> Function:
    def grad(*args: Any, **kwargs: Any) -> Function:
        plain = original(*args, **kwargs)

        def gradient(*args: Any, **kwargs: Any) -> Any:
            search().note_gradient()
            return plain(*args, **kwargs)

        return with_metadata_of(plain, gradient)

    return grad


def _vjp(original: Function, search: GetSearch) -> Function:
    def vjp(*args: Any, **kwargs: Any) -> Any:
        search().note_gradient()
        return original(*args, **kwargs)

    return vjp


def _transform(make_follow: Callable[..., Function]) -> Callable[[Function, GetSearch], Function]:
    """Make a replacer for a transform. `make_follow` gives a function that stands for what the transform returns."""

    def replacer(original: Function, search: GetSearch) -> Function:
        def transform(*args: Any, **options: Any) -> Any:
            caller, made = current_caller(), original(*args, **options)

            def followed(transformed: Any) -> Any:
                return _wrapped(transformed, make_follow(transformed, search(), caller, options))

            if caller.role is CallerRole.UNCHECKED:
                return made
            if args or options.keys() & {"fun", "f"}:
                return followed(made)
            return lambda fun: followed(made(fun))  # as in `@jax.jit(static_argnums=0)`

        return transform

    return replacer


def _wrapped(transformed: Any, follow: Function) -> Any:
    """Something that looks like `transformed`, and calls `follow(transformed)`."""
    if "equinox" in sys.modules and isinstance(transformed, sys.modules["equinox"].Module):
        from ..patching.equinox_modules import checked_module

        return checked_module(transformed, lambda plain, _: follow(plain), None)
    wrapper = checked_jit(transformed, follow)
    if isinstance(transformed, types.FunctionType):  # what `pmap` returns has its methods as attributes
        vars(wrapper).update(vars(follow(transformed)))
    return wrapper


@_transform
def _jit(jitted: Any, search: "StepSearch", caller: Hashable, options: Mapping[str, Any]) -> Function:
    key = search.note_jitted(jitted, caller)

    def follow(plain: Any) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            return search.call_compiled(key, plain, (args, kwargs), functools.partial(plain, *args, **kwargs))

        def stage(method: str, /, *args: Any, **kwargs: Any) -> _AheadOfTime:
            def on_call(compiled: Function, /, *given: Any, **named: Any) -> Any:
                arguments = _with_static(plain, options, args, kwargs, given, named)
                return search.call_compiled(key, plain, arguments, functools.partial(compiled, *given, **named))

            return _AheadOfTime(getattr(plain, method)(*args, **kwargs), on_call)

        vars(call).update({name: functools.partial(stage, name) for name in ("trace", "lower") if hasattr(plain, name)})
        return call

    return follow


@_transform
def _map(_: Any, search: "StepSearch", caller: Hashable, options: Mapping[str, Any]) -> Function:
    def follow(plain: Any) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            return search.call_mapped(caller, plain, (args, kwargs), functools.partial(plain, *args, **kwargs))

        return call

    return follow


class _AheadOfTime:
    """What `.trace`, `.lower` or `.compile` has returned. The last is called through `on_call`."""

    def __init__(self, stage: Any, on_call: Function) -> None:
        self._stage, self._on_call = stage, on_call

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._stage, name)
        if name not in ("lower", "compile"):
            return value
        return lambda *args, **kwargs: _AheadOfTime(value(*args, **kwargs), self._on_call)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_call(self._stage, *args, **kwargs)


def _with_static(
    jitted: Function,
    options: Mapping[str, Any],
    lowered_args: tuple[Any, ...],
    lowered_kwargs: dict[str, Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a compiled function, with the static ones put back. Only `.lower` was given those."""
    from ..._calls.names import argument_names

    def option(name: str) -> list[Any]:
        value = options.get(name)
        return [value] if isinstance(value, int | str) else list(value or ())

    whole, count = list(args), len(lowered_args)
    positions = {*option("static_argnums"), *option("static_broadcasted_argnums")}
    for i, name in enumerate(argument_names(jitted, count)):
        if {i, i - count} & positions or name in option("static_argnames"):
            whole.insert(i, lowered_args[i])
    return tuple(whole), lowered_kwargs | kwargs


def _loop(original: Function, search: GetSearch) -> Function:
    def loop(*args: Any, **kwargs: Any) -> Any:
        if (caller := current_caller()).role is CallerRole.UNCHECKED:
            return original(*args, **kwargs)
        run = functools.partial(original, *args, **kwargs)
        return search().call_compiled(caller, original, (args, kwargs), run, may_be_a_step=False)

    return loop


# For each module, the attributes to replace once it has been imported. Equinox's and NNX's gradients call JAX's.
HOOKS: dict[str, dict[str, Callable[[Function, GetSearch], Function]]] = {
    "jax": {
        **dict.fromkeys(["grad", "value_and_grad", "jacrev", "jacobian"], _grad),
        **dict.fromkeys(["shard_map", "vmap"], _map),
        **dict.fromkeys(["jit", "pmap"], _jit),
        **dict.fromkeys(["lax.fori_loop", "lax.scan", "lax.while_loop"], _loop),
        "vjp": _vjp,
        "eval_shape": unwrapping_eval_shape,
    },
    "equinox": dict.fromkeys(["filter_jit", "filter_pmap"], _jit),
    "flax.nnx": {**dict.fromkeys(["jit", "pmap"], _jit), **dict.fromkeys(["shard_map", "vmap"], _map)},
}

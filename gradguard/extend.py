"""Teach gradguard about a library's functions: why they fail, which infinities they mean, and what to use instead."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Primitive

from . import _ops
from ._ops import Cause, Remedy

__all__ = ["Cause", "Remedy", "register"]


def register(
    operation: Callable[..., Any] | Primitive,
    /,
    *,
    domain: Cause | Sequence[Cause] = (),
    singular: Cause | Sequence[Cause] = (),
    infinity: Cause | None = None,
    remedy: Remedy | None = None,
    repair: Callable[..., Any] | None = None,
) -> None:
    """Describe how a function or a primitive can fail. This changes reports, and never the function or its numbers.

    A fault inside a registered function is reported at the line that calls it, under whatever name. Registering it
    again replaces the fields that are given.

    ```python
    from gradguard import extend

    def outflow(level):
        return 0.6 * jnp.sqrt(2 * 9.81 * level)

    extend.register(outflow, domain=extend.Cause("The tank holds less than nothing", "Take smaller steps."))
    print(gg.explain(lambda level: outflow(level - 2.0))(1.0))
    ```

    Args:
        operation: A function, a method or a JAX primitive. `jax.jit`, `jax.custom_jvp` and decorators that use
            `functools.wraps` are seen through.
        domain: Why its result can be NaN or infinite. Of several causes, the first that holds is reported.
        singular: Why its derivative can be, where its result is finite.
        infinity: Why it returns an infinity or a NaN on purpose. Without this, such a constant is taken for a mask,
            and the blame goes to the later operation that turns it into NaN.
        remedy: What to use instead.
        repair: For a primitive, what `gg.stabilize` differentiates in its place when a gradient isn't finite. It gets
            the operands, and the parameters by keyword.

    Raises:
        TypeError: If an argument is not of these kinds.
    """
    if not isinstance(operation, Primitive) and not callable(operation):
        raise TypeError(f"Expected a function or a JAX primitive, but got {operation!r}.")
    if repair is not None and not (isinstance(operation, Primitive) and callable(repair)):
        raise TypeError("repair must be a function, and only a primitive can have one. A function can have a remedy.")
    if infinity is not None and isinstance(operation, Primitive):
        raise TypeError("Only a function can have an infinity. A primitive can have a domain.")
    if infinity is not None and not isinstance(infinity, Cause):
        raise TypeError(f"infinity must be a single Cause, but got {infinity!r}.")
    if remedy is not None:
        _check_remedy(remedy)
    is_new_primitive = isinstance(operation, Primitive) and not _ops.of_primitive(operation.name).singular
    entry = _ops.Operation(
        domain=_causes("domain", domain),
        singular=_causes("singular", singular),
        infinity=_cause("infinity", infinity) if infinity else None,
        remedy=remedy,
        repair=repair,
        traits=_ops.Trait.FROM_A_LIBRARY if is_new_primitive else _ops.Trait.NONE,
    )
    _ops.register(operation, entry)


def _causes(argument: str, given: Any) -> tuple[Cause, ...]:
    causes = given if isinstance(given, list | tuple) else [given]
    return tuple(_cause(argument, cause) for cause in causes)


def _cause(argument: str, cause: Any) -> Cause:
    """Validate a cause, and end its advice with a full stop, so that another sentence can follow."""
    if not isinstance(cause, Cause):
        raise TypeError(f"{argument} must be a Cause or a list of them, but got {cause!r}.")
    if not (isinstance(cause.text, str) and cause.text and isinstance(cause.advice, str)):
        raise TypeError(f"A cause needs a sentence as its text, and its advice must be text, but got {cause!r}.")
    if cause.primitive is not None and not isinstance(cause.primitive, Primitive):
        raise TypeError(f"A cause's primitive must be one such as jax.lax.sqrt_p, but got {cause.primitive!r}.")
    if cause.when is not None and not callable(cause.when):
        raise TypeError(f"A cause's when must be a function of the operands, but got {cause.when!r}.")
    if cause.advice and not cause.advice.endswith((".", "!", "?")):
        return dataclasses.replace(cause, advice=f"{cause.advice}.")
    return cause


def _check_remedy(remedy: Any) -> None:
    if not isinstance(remedy, Remedy):
        raise TypeError(f"remedy must be a Remedy, but got {remedy!r}.")
    pairs = remedy.replacements.items() if isinstance(remedy.replacements, dict) else ()
    if not pairs or not all(isinstance(key, Primitive) and callable(value) for key, value in pairs):
        raise TypeError(
            "A remedy's replacements must be a dict from primitives, such as jax.lax.sqrt_p, to functions, "
            f"but got {remedy.replacements!r}."
        )
    for primitive, replacement in pairs:
        kinds = {parameter.kind for parameter in inspect.signature(replacement).parameters.values()}
        if inspect.Parameter.VAR_KEYWORD not in kinds:  # which parameters there are differs between JAX versions
            raise TypeError(
                f"The replacement for {primitive.name} must take the primitive's parameters too, "
                "as in lambda x, **params: ..."
            )

"""Wrapping the lowering rules of JAX's own primitives, and the lowering of a whole program.

On an accelerator, a conditional callback inside a loop makes the device wait in every iteration. So gradguard moves it
out of the loops, branches and calls around it. That can only be done while these are lowered, since only then is the
platform known, and JAX has no hook there.

Nor has JAX a hook for when the last equation has been lowered, and it is known what the program returns.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

from jax.interpreters import mlir

from ..lowering import memory


def wrap_rules(names: Collection[str], wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace the lowering rule of each of JAX's primitives with one of these names by `wrap(rule)`.

    JAX lowers a cacheable rule into a function of its own, and copies that. A wrapped rule has to see the very block
    that it adds to, so it is registered as not cacheable.
    """
    entries = mlir._lowerings  # pyright: ignore[reportPrivateImportUsage]
    for primitive, entry in list(entries.items()):
        if primitive.name in names:
            rule = wrap(entry.rule)
            mlir.register_lowering(primitive, rule, cacheable=False)
            entries[primitive] = dataclasses.replace(entry, rule=rule)  # with all else that JAX had registered


def when_lowered(ctx: Any, finish: Callable[[Any], None]) -> None:
    """From a lowering rule: call `finish` once, with the program's main function, when that is complete.

    `wrap_main_function` must have been called before the program's lowering began.
    """
    memory(ctx).setdefault(__name__, {})[finish] = None


@functools.cache
def wrap_main_function() -> None:
    """Make JAX call the functions that were given to `when_lowered`."""
    lower = mlir.lower_jaxpr_to_fun

    @functools.wraps(lower)
    def lower_and_finish(module_context: Any, *args: Any, **options: Any) -> Any:
        function = lower(module_context, *args, **options)
        if options.get("main_function"):
            for finish in module_context.cached_primitive_lowerings.get(__name__, ()):
                finish(function)
        return function

    lower.__globals__[lower.__name__] = lower_and_finish

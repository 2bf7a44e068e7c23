"""Wrapping the lowering rules of JAX's own primitives.

On an accelerator, a conditional callback inside a loop makes the device wait in every iteration. So gradguard moves it
out of the loops, branches and calls around it. That can only be done while these are lowered, since only then is the
platform known, and JAX has no hook there.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from jax.interpreters import mlir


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

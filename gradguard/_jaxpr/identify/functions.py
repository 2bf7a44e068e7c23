"""Which functions an equation was traced inside, however the user's code spells them.

    from jax.numpy.linalg import norm as length
    loss = lambda x: length(x)

Here the source says `length`, and the jaxpr says `sqrt`. But JAX's traceback for that `sqrt` holds the code object of
`jax.numpy.linalg.norm`, and a jitted or custom function is named in the `debug_info` of its jaxpr. Only functions that
JAX inlines as it traces them, such as `jnp.sqrt`, leave no mark. Those are little more than their primitive.
"""

import functools
import os
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._jax.custom_rules import is_hijax_custom_call
from ..._jax.debug_info import definition_of
from ..._jax.tracebacks import own_frames
from ..._process.code_switch import code_of
from ..._source import frames
from ..sites import CUSTOM, Site, bodies


class FunctionId(NamedTuple):
    """A function, known by where it is defined."""

    file: str
    line: int
    name: str

    def is_from(self, package: str) -> bool:
        return f"{os.sep}{package}{os.sep}" in self.file


def aliases(fun: types.FunctionType) -> set[FunctionId]:
    """How a function can show up. A traceback has the name in its `def`, and a jaxpr has its `__name__`."""
    code = code_of(fun)
    by_name = FunctionId(code.co_filename, code.co_firstlineno, fun.__name__)
    if fun.__closure__ and fun.__name__ != code.co_name:
        return {by_name}  # it comes from a factory, whose other products have the same code
    return {by_name, by_name._replace(name=code.co_name)}


def library_calls(site: Site) -> list[FunctionId]:
    """The functions between the user's line and an equation, from the one that the user called inwards."""
    functions = list(stack(site))
    return functions[: frames.library_depth(functions)][::-1]


def is_inside(site: Site, package: str, *names: str) -> bool:
    """Whether an equation comes from one of some functions of a package, which need not have been imported."""
    return any(function.name in names and function.is_from(package) for function in stack(site))


def stack(site: Site) -> Iterator[FunctionId]:
    """All functions around an equation, innermost first. For a call, the first is the function that it calls."""
    for enclosing in site.lineage:
        if enclosing.name == "jit" or enclosing.name in CUSTOM or is_hijax_custom_call(enclosing.eqn):
            called = FunctionId(*definition_of(bodies(enclosing.eqn)[0].jaxpr))
            if called.file:
                yield called
        yield from _in_traceback(enclosing.traceback)


@functools.lru_cache(maxsize=frames.CACHED_TRACEBACKS)
def _in_traceback(traceback: Any) -> tuple[FunctionId, ...]:
    return tuple(FunctionId(code.co_filename, code.co_firstlineno, code.co_name) for code, _ in own_frames(traceback))

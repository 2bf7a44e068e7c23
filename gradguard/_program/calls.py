"""A function with its arguments, and the same traced to a jaxpr with named inputs."""

import copy
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from . import compat
from .concrete import with_known_values

NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def is_array(value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        return isinstance(jax.typeof(value), jax.core.ShapedArray)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUMm"
    return isinstance(value, jax.Array)


def is_traced(values: Sequence[Any]) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def leaf_names(tree: Any, root: str) -> list[str]:
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def argument_names(fun: Callable[..., Any], count: int) -> list[str]:
    """The names of a function's first `count` positional arguments."""
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    return named[:count] + [f"{rest}[{i}]" for i in range(count - len(named))]


class Call:
    """A function and its arguments, taken apart into arrays and the rest.

    Args:
        numbers: The positions of arguments whose Python floats count as arrays, as they do for `jax.grad`. A NaN
            counts anywhere, so that a report can name it.
    """

    def __init__(
        self, fun: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], numbers: Sequence[int] = ()
    ) -> None:
        self.fun = fun
        self.given: tuple[Sequence[Any], dict[str, Any]] | None = (args, kwargs)
        self.leaves, self.tree = jax.tree.flatten((tuple(args), kwargs))
        sizes = [child.num_leaves for child in self.tree.children()[0].children()]
        self.owners = [position for position, size in enumerate(sizes) for _ in range(size)]
        self.owners += [-1] * (len(self.leaves) - len(self.owners))
        self.positions = [
            i
            for i, leaf in enumerate(self.leaves)
            if is_array(leaf) or (isinstance(leaf, float | complex) and (self.owners[i] in numbers or leaf != leaf))
        ]

    @property
    def arrays(self) -> list[Any]:
        return [self.leaves[i] for i in self.positions]

    @cached_property
    def leaf_names(self) -> list[str]:
        args, kwargs = self.tree.unflatten(self.leaves)
        named = [*zip(argument_names(self.fun, len(args)), args), *sorted(kwargs.items())]
        return [name for root, value in named for name in leaf_names(value, root)]

    @property
    def names(self) -> list[str]:
        return [self.leaf_names[i] for i in self.positions]

    def arguments(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with other arrays in them. One whose arrays are the same is the caller's own object."""
        leaves = self.replaced(arrays).leaves
        args, kwargs = self.tree.unflatten(leaves)
        if self.given is None:
            return args, kwargs
        changed = {owner for owner, new, old in zip(self.owners, leaves, self.leaves) if new is not old}
        args = tuple(new if i in changed else old for i, (new, old) in enumerate(zip(args, self.given[0])))
        return args, kwargs if -1 in changed else self.given[1]

    def replaced(self, arrays: Sequence[Any]) -> "Call":
        """The same call on other arrays."""
        other = copy.copy(self)
        other.leaves, other.given = list(self.leaves), None
        for i, array in zip(self.positions, arrays, strict=True):
            other.leaves[i] = array
        return other

    def flat(self) -> tuple[Callable[..., list[Any]], "Layout"]:
        """The call as a function from arrays to arrays. Running it fills in the layout of its result."""
        layout = Layout()

        def flat(*arrays: Any) -> list[Any]:
            args, kwargs = self.arguments(arrays)
            variables = _variables((args, kwargs))
            before = [jax.tree.leaves(variable) for variable in variables]
            result = self.fun(*args, **kwargs)
            changed = lambda i: any(a is not b for a, b in zip(jax.tree.leaves(variables[i]), before[i]))
            leaves, layout.tree = jax.tree.flatten(
                (result, {i: variables[i] for i in range(len(before)) if changed(i)})
            )
            layout.leaves = [_ARRAY if is_array(leaf) else leaf for leaf in leaves]
            return [leaf for leaf in leaves if is_array(leaf)]

        return flat, layout

    def trace(self, known: Sequence[Any] | None = None) -> "Traced":
        """Trace the call. Given the `known` values of its arrays, Python code may also read them and branch on them."""
        flat, layout = self.flat()
        recorded = functools.partial(compat.boundary, flat if known is None else with_known_values(flat, known))
        jaxpr, consts = compat.opened(jax.make_jaxpr(lambda *arrays: recorded(*arrays))(*self.arrays))
        arrays = [jnp.asarray(array) if isinstance(array, float | complex) else array for array in self.arrays]
        return Traced(jaxpr, [*consts, *arrays], [*_closure_names(self.fun, consts), *self.names], len(consts), layout)

    def trace_anyhow(self) -> "Traced":
        """Trace the call even if its Python code branches on array values, provided that those are known."""
        try:
            return self.trace()
        except NEEDS_VALUES:
            known = [x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x for x in self.arrays]
            if any(value is None for value in known):
                raise
        return self.trace(known)


_ARRAY = object()


class Layout:
    """How a function's flat outputs make up its result. Outputs after the result's are Flax variables that changed."""

    tree: Any
    leaves: list[Any]

    @cached_property
    def paths(self) -> list[str]:
        """The key path of each array in the result."""
        result, _ = self.tree.unflatten(self.leaves)
        return [path for path, leaf in zip(leaf_names(result, ""), self.leaves) if leaf is _ARRAY]

    @property
    def size(self) -> int:
        """The number of flat outputs."""
        return sum(leaf is _ARRAY for leaf in self.leaves)

    @property
    def count(self) -> int:
        """The number of arrays in the result."""
        return sum(leaf is _ARRAY for leaf in self.leaves[: self.tree.children()[0].num_leaves])

    def result(self, outs: Sequence[Any], arguments: Any = None) -> Any:
        """The result, given the flat outputs. Changed Flax variables are written back to `arguments`."""
        arrays = iter(outs)
        result, updates = self.tree.unflatten([next(arrays) if leaf is _ARRAY else leaf for leaf in self.leaves])
        for i, variable in enumerate(_variables(arguments) if updates else ()):
            if i in updates:
                variable.update_from_state(updates[i])
        return result


@dataclass(frozen=True)
class Traced:
    """A traced call. Its inputs are the `closed` arrays that the function closed over, then the argument arrays."""

    jaxpr: core.Jaxpr
    values: list[Any]
    names: list[str | None]
    closed: int
    layout: Layout

    def on(self, values: Sequence[Any]) -> "Traced":
        return dataclasses.replace(self, values=list(values))


def _variables(tree: Any) -> list[Any]:
    """The mutable variables of Flax NNX in a pytree."""
    kind = getattr(sys.modules.get("flax.nnx"), "Variable", None)
    if kind is None:
        return []
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind)) if isinstance(leaf, kind)]


def _closure_names(fun: Callable[..., Any], consts: Sequence[Any]) -> list[str | None]:
    """The variable that each closed-over array came from, where the function names it itself."""
    fun = inspect.unwrap(fun)
    if not consts or not inspect.isfunction(fun):
        return [None] * len(consts)
    scope = {name: fun.__globals__[name] for name in fun.__code__.co_names if name in fun.__globals__}
    for name, cell in zip(fun.__code__.co_freevars, fun.__closure__ or ()):
        try:
            scope[name] = cell.cell_contents
        except ValueError:  # the variable is not assigned yet
            continue
    found: dict[int, str] = {}
    for root, value in scope.items():
        try:
            found.update(zip(map(id, jax.tree.leaves(value)), leaf_names(value, root)))
        except (TypeError, ValueError):  # not a valid pytree, such as a dict whose keys can't be sorted
            continue
    return [found.get(id(const)) or found.get(id(getattr(const, "val", None))) for const in consts]


def lower(fun: Callable[..., Sequence[Any]], values: Sequence[Any]) -> tuple[core.Jaxpr, list[Any]]:
    """Trace a flat function to a jaxpr of ordinary primitives. Also gives the constants that precede its inputs."""
    return compat.opened(compat.lowered_jaxpr(lambda *values: list(fun(*values)), values))

"""Names for arrays as the user would write them, such as `params['w']`, for a report."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from .._jax.arrays import is_copy_of, numpy_array_in
from .._process.code_switch import code_of


def leaf_names(tree: Any, root: str) -> list[str]:
    """The name of each leaf of a pytree that is itself called `root`."""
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


def constant_names(fun: Callable[..., Any], constants: Sequence[Any], known: Sequence[tuple[str, Any]]) -> list[Any]:
    """The name of each constant of a traced function, or None.

    A constant is looked for among the `known` named values, and then in the variables that the function refers to.
    """
    if not constants:
        return []
    candidates = [*known, *_named_by(inspect.unwrap(fun))]
    by_identity = {id(value): name for name, value in reversed(candidates)}

    def name_of(constant: Any) -> str | None:
        array = numpy_array_in(constant)
        if name := by_identity.get(id(constant)) or by_identity.get(id(array)):
            return name
        return next(
            (name for name, value in candidates if isinstance(value, np.ndarray) and is_copy_of(value, array)), None
        )

    return [name_of(constant) for constant in constants]


def _named_by(fun: Any) -> Iterator[tuple[str, Any]]:
    """The arrays in the globals and closure variables that a function refers to, with their names."""
    if not inspect.isfunction(fun):
        return
    scope = {name: fun.__globals__[name] for name in code_of(fun).co_names if name in fun.__globals__}
    for name, cell in zip(code_of(fun).co_freevars, fun.__closure__ or ()):
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            scope[name] = cell.cell_contents
    for root, value in scope.items():
        try:
            leaves = jax.tree.leaves_with_path(value, lambda node: isinstance(node, Iterator))  # or JAX would warn
        except (TypeError, ValueError):  # not a valid pytree, such as a dict whose keys can't be sorted
            continue
        yield from ((root + jax.tree_util.keystr(path), leaf) for path, leaf in leaves if hasattr(leaf, "dtype"))

"""Compiled programs, shared among all replays that compute the same thing.

JAX finds a compiled program by the identity of a Python function, and a diagnosis builds its functions anew each time.
So here the key is the content of the jaxpr:

    shared_jit(lambda x: jnp.sqrt(x) + 1)(a)   # traces and compiles
    shared_jit(lambda y: jnp.sqrt(y) + 1)(b)   # only traces

A second explanation of one fault then compiles nothing, and the replay of a fix compiles only the loops that it
changes. The key leaves out source lines and derivative rules, so such a program is run, and never transformed.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.core
from jax.extend import core

from ..._jax.arrays import is_traced
from ..._jax.equations import with_constants_as_inputs
from ..._jax.tracing import is_staging
from ..flat import lower
from .contents import ContentKeys

# One explanation needs about ten programs, and one more for each distinct loop. An executable can take tens of MB.
MAX_PROGRAMS = 64


def shared_jit(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jax.jit`, but functions that trace to the same jaxpr share one executable. All leaves must be arrays."""
    by_types: dict[Hashable, Callable[..., Any]] = {}
    ordinary = jax.jit(fun)

    def call(*args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        if is_staging() or is_traced(leaves):
            return ordinary(*args)
        types = tree, tuple(map(jax.typeof, leaves))
        if types not in by_types:
            by_types[types] = _prepare(fun, tree, leaves)
        return by_types[types](*leaves)

    return call


class _JaxprByContent:
    """A jaxpr that is equal to another if both compute the same from the same inputs and constants."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        keys = ContentKeys()
        self.jaxpr, self._key = jaxpr, keys.of_jaxpr(jaxpr)
        self.holds_large_constant = keys.met_large_constant
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _JaxprByContent) and self._key == other._key


def _prepare(fun: Callable[..., Any], tree: Any, leaves: list[Any]) -> Callable[..., Any]:
    """Trace `fun`, and give a function of its arguments' leaves that runs the shared executable."""
    result_trees = []

    def flat(*leaves: Any) -> list[Any]:
        results, result_tree = jax.tree.flatten(fun(*tree.unflatten(leaves)))
        result_trees.append(result_tree)
        return results

    jaxpr, consts = lower(flat, leaves)
    content = _JaxprByContent(with_constants_as_inputs(jaxpr))
    # A constant of a nested jaxpr is part of the executable, and the cache must not keep a user's large array alive.
    executable = _jitted(content) if content.holds_large_constant else _remembered(content)
    return lambda *leaves: result_trees[0].unflatten(executable(*consts, *leaves))


def _jitted(content: _JaxprByContent) -> Callable[..., list[jax.Array]]:
    def replay(*values: Any) -> list[Any]:
        return jax.core.eval_jaxpr(content.jaxpr, (), *values)

    return jax.jit(replay)


_remembered = functools.lru_cache(maxsize=MAX_PROGRAMS)(_jitted)

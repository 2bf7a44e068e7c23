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
import numpy as np
from jax.extend import core, linear_util

from . import compat
from .calls import is_traced, is_tracer, lower
from .passive import is_key
from .sites import binders

# One explanation needs about ten programs, and one more for each distinct loop. An executable can take tens of MB.
MAX_PROGRAMS = 64
# A constant inside a nested jaxpr is part of the executable. The cache must not keep a user's large array alive.
MAX_CONSTANT_BYTES = 64 << 10
# Parameters that only say how to differentiate. They are made anew by each trace.
_FOR_DERIVATIVES = frozenset({"out_trees", "policy"})


def shared_jit(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jax.jit`, for a function of pytrees of arrays."""
    by_signature: dict[Hashable, Callable[..., Any]] = {}
    ordinary = jax.jit(fun)

    def call(*args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        if compat.is_staging() or is_traced(leaves):
            return ordinary(*args)
        signature = tree, tuple(map(jax.typeof, leaves))
        if signature not in by_signature:
            by_signature[signature] = _prepare(fun, tree, leaves)
        return by_signature[signature](*leaves)

    return call


def _prepare(fun: Callable[..., Any], tree: Any, leaves: list[Any]) -> Callable[..., Any]:
    result_trees = []

    def flat(*leaves: Any) -> list[Any]:
        results, result_tree = jax.tree.flatten(fun(*tree.unflatten(leaves)))
        result_trees.append(result_tree)
        return results

    jaxpr, consts = lower(flat, leaves)
    # Newer JAX keeps the constants in the jaxpr. As plain inputs, they don't stay alive in the cache.
    info = jaxpr.debug_info.with_unknown_names()
    content = Content(core.Jaxpr([], binders(jaxpr), jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info))
    executable = _jitted(content) if content.holds_large_constant else _remembered(content)
    return lambda *leaves: result_trees[0].unflatten(executable(*consts, *leaves))


def _jitted(content: "Content") -> Callable[..., list[jax.Array]]:
    def replay(*values: Any) -> list[Any]:
        return jax.core.eval_jaxpr(content.jaxpr, (), *values)

    return jax.jit(replay)


_remembered = functools.lru_cache(maxsize=MAX_PROGRAMS)(_jitted)


class Content:
    """A jaxpr that is equal to another if both compute the same from the same inputs and constants."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self.jaxpr, self.holds_large_constant = jaxpr, False
        self._nested: dict[int, Hashable] = {}  # a deep model calls the same jaxprs again and again
        self._key = self._of_jaxpr(jaxpr)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Content) and self._key == other._key

    def _of_jaxpr(self, jaxpr: core.Jaxpr) -> Hashable:
        numbers = {var: i for i, var in enumerate(binders(jaxpr))}

        def operand(atom: Any) -> Hashable:
            if isinstance(atom, core.Literal):
                return atom.aval, self._of_array(atom.val)
            return numbers[atom]

        equations = []
        for eqn in jaxpr.eqns:
            params = [
                (name, self._of_param(value)) for name, value in eqn.params.items() if name not in _FOR_DERIVATIVES
            ]
            equations.append((eqn.primitive, tuple(params), tuple(map(operand, eqn.invars)), repr(eqn.ctx)))
            for var in eqn.outvars:
                numbers[var] = len(numbers)
        inputs = tuple(var.aval for var in binders(jaxpr))
        return inputs, tuple(equations), tuple(map(operand, jaxpr.outvars))

    def _of_param(self, value: Any) -> Hashable:
        if compat.is_jaxpr(value):
            if id(value) not in self._nested:
                jaxpr, consts = compat.opened(value)
                self._nested[id(value)] = self._of_jaxpr(jaxpr), tuple(map(self._of_array, consts))
            return self._nested[id(value)]
        if isinstance(value, linear_util.WrappedFun):  # a derivative rule
            return None
        if isinstance(value, tuple | list):
            return tuple(map(self._of_param, value))
        if isinstance(value, float | complex | np.ndarray | np.generic | jax.Array):
            return self._of_array(value)
        try:
            hash(value)
        except TypeError:
            return id(value)  # it stays alive, inside `self.jaxpr`
        return type(value), value

    def _of_array(self, value: Any) -> Hashable:
        """Bytes tell 0.0 from -0.0, and make a NaN equal to itself."""
        if is_tracer(value):  # left behind in a part that only a derivative would run, such as a solve's `matvec`
            return jax.typeof(value)
        if is_key(value):
            return id(value)
        if getattr(value, "nbytes", 0) > MAX_CONSTANT_BYTES or not getattr(value, "is_fully_addressable", True):
            self.holds_large_constant = True
            return id(value)
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()

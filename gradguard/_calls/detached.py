"""Keeping a function so that it can be called again after the trace in which it was defined has ended.

    @jax.jit
    def step(params, batch):
        loss = lambda params: model.apply(params, batch)    # closes over `model`, and over tracers

To prove a fix, `loss` is traced once more, long after `batch` has gone. It can't simply be kept: JAX takes a tracer
that stays alive for a leak, and the compiled step would keep `model` alive, and so perhaps itself, for ever. What is
kept is a `Recipe`: a function that builds `loss` again, from new values for the tracers and from weak references to the
user's other objects.
"""

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from .._process.code_switch import code_of
from .closure import Closure
from .places import MAX_PLACES

SMALL_BYTES = 1 << 20  # an array up to this size is kept, since it may be a local constant that nothing else holds

Adopt = Callable[[types.FunctionType], None]  # is shown each function that is made anew


class FunctionGone(Exception):
    """The function can't be built again, for example because an object that it needs has been garbage collected."""


class _Rebuilding(NamedTuple):
    """What the recipes share while a function is built again.

    Attributes:
        values: What takes the place of the tracers.
        made: The new functions so far, by the `id` of their originals.
    """

    values: Sequence[Any]
    adopt: Adopt
    made: dict[int, Any]


Recipe = Callable[[_Rebuilding], Any]


def detached(fun: Callable[..., Any], values: Sequence[Any]) -> Callable[[Sequence[Any], Adopt], Callable[..., Any]]:
    """A function that builds `fun` again, given other values for the tracers among `values`.

    That function may raise `FunctionGone`.
    """
    try:
        recipe = _Recipes(values).of(fun)
    except (FunctionGone, RecursionError):
        recipe = _gone
    return lambda values, adopt: recipe(_Rebuilding(values, adopt, {}))


def _gone(state: _Rebuilding) -> Any:
    raise FunctionGone


def _kept(value: Any) -> Recipe:
    return lambda state: value


class _Recipes:
    """Writes the recipe for a value. No recipe may refer to this object, or it would keep `values` alive."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._positions = {id(value): i for i, value in enumerate(values)}
        self._functions: set[int] = set()
        self._places_left = MAX_PLACES

    def of(self, value: Any) -> Recipe:
        if isinstance(value, jax.core.Tracer):
            return self._of_tracer(value)
        if isinstance(value, types.FunctionType):
            return self._of_function(value)
        if isinstance(value, types.MethodType):
            function, owner = self.of(value.__func__), self.of(value.__self__)
            return lambda state: types.MethodType(function(state), owner(state))
        if type(value) is functools.partial:
            function, args, keywords = self.of(value.func), self.of(value.args), self.of(value.keywords)
            return lambda state: functools.partial(function(state), *args(state), **keywords(state))
        if isinstance(value, jax.Array | np.ndarray):
            is_kept = id(value) in self._positions or value.nbytes <= SMALL_BYTES
            return _kept(value) if is_kept else _weak(value)
        if isinstance(value, type | types.ModuleType | str | bytes | int | float | None):
            return _kept(value)
        return self._of_object(value)

    def _of_tracer(self, tracer: jax.core.Tracer) -> Recipe:
        position, aval = self._positions.get(id(tracer)), jax.typeof(tracer)
        if position is not None:
            return lambda state: state.values[position]
        if not isinstance(aval, jax.core.ShapedArray):
            raise FunctionGone
        return lambda state: jnp.zeros(aval.shape, aval.dtype)  # the function computes nothing from it

    def _of_object(self, value: Any) -> Recipe:
        """A pytree is built again from its children. Any other object is referred to weakly."""
        self._places_left -= 1
        if self._places_left < 0 or (isinstance(value, list | tuple | dict) and len(value) > MAX_PLACES):
            raise FunctionGone  # it can reach a whole data set, and tracing must stay cheap
        if type(value) is dict:  # as a pytree it would lose its order
            entries = {key: self.of(entry) for key, entry in value.items()}
            return lambda state: {key: entry(state) for key, entry in entries.items()}
        try:
            children, structure = jax.tree.flatten(value, is_leaf=lambda node: node is not value)
        except Exception as error:  # the user's own code for flattening may raise anything
            raise FunctionGone from error
        if len(children) == 1 and children[0] is value:
            return _weak(value)
        parts = [self.of(child) for child in children]
        return lambda state: structure.unflatten([part(state) for part in parts])

    def _of_function(self, fun: types.FunctionType) -> Recipe:
        """A nested function is built again, with new closure cells. One at a module's top level is just kept."""
        key = id(fun)
        if "<locals>" not in code_of(fun).co_qualname:
            return _kept(fun)
        if key in self._functions:  # it was met before, perhaps in its own closure
            return lambda state: state.made[key]
        self._functions.add(key)
        code, namespace, name = code_of(fun), fun.__globals__, fun.__name__
        defaults, keyword_defaults = self.of(fun.__defaults__), self.of(fun.__kwdefaults__)
        contents = [self._of_cell(cell) for cell in fun.__closure__ or ()]

        def make(state: _Rebuilding) -> types.FunctionType:
            cells = tuple(types.CellType() for _ in contents)
            new = state.made[key] = types.FunctionType(code, namespace, name, closure=cells)
            new.__defaults__, new.__kwdefaults__ = defaults(state), keyword_defaults(state)
            for cell, content in zip(cells, contents):
                if content:
                    cell.cell_contents = content(state)
            state.adopt(new)
            return new

        return make

    def _of_cell(self, cell: types.CellType) -> Recipe | None:
        try:
            content = cell.cell_contents
        except ValueError:  # the variable is not assigned yet
            return None
        return self.of(content)


def _weak(value: Any) -> Recipe:
    """A recipe that doesn't keep a value alive. One that allows no weak reference is kept, unless it holds a tracer."""
    try:
        reference = weakref.ref(value)
    except TypeError:
        if Closure.find({"": value}, lambda tracer: True)[1]:
            raise FunctionGone from None
        return _kept(value)

    def alive(state: _Rebuilding) -> Any:
        if (found := reference()) is None:
            raise FunctionGone
        return found

    return alive

"""Which arguments of a call are differentiated, checked as `jax.grad` checks them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import is_array, is_inexact, is_tracer
from .._jax.tracing import is_staging
from . import flax_nnx
from .call import Call, TracedCall

Argnums = int | Sequence[int]


def check_function(fun: Any, argnums: Argnums = 0) -> None:
    if not callable(fun):
        raise TypeError(f"Expected a function, but got {fun!r}.")
    numbers = argnums if isinstance(argnums, Sequence) else [argnums]
    if not len(numbers) or not all(isinstance(n, int | np.integer) and not isinstance(n, bool) for n in numbers):
        raise TypeError(f"argnums must be an integer or a sequence of integers, but got {argnums!r}.")


class DifferentiatedCall:
    """A call, and the arrays in it that a gradient is taken for.

    As for Equinox's `filter_grad`, leaves that are not arrays get None. So do a module's integers and state.
    `holomorphic` and `allow_int` are as for `jax.grad`.

    Attributes:
        chosen: The indices of the differentiated arrays among the call's `arrays`.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        argnums: Argnums,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        holomorphic: bool = False,
        allow_int: bool = False,
    ) -> None:
        self.single = not isinstance(argnums, Sequence)
        numbers = [operator.index(n) for n in (argnums if isinstance(argnums, Sequence) else [argnums])]
        if any(not -len(args) <= n < len(args) for n in numbers):
            raise TypeError(f"argnums={argnums} is out of range: the call has {len(args)} positional arguments.")
        self.numbers = [n % len(args) for n in numbers]
        if len(set(self.numbers)) < len(self.numbers):
            raise ValueError(f"argnums={argnums} names an argument twice.")

        call = Call(fun, args, kwargs, self.numbers)
        in_module, state = _leaves_in_modules(call, args), call.structure.state
        # A Python float in a module, such as a dropout rate, is a setting and not a parameter.
        call.positions = [i for i in call.positions if is_array(call.leaves[i]) or i not in in_module]
        mine = [i for i, owner in enumerate(call.owners) if owner in self.numbers]
        self._integers = [i for i in mine if _is_integer(call.leaves[i])]
        self._floats = set(mine).intersection(call.positions).difference(state, self._integers)
        self._allow_int = allow_int
        self.call = call.keeping(is_tracer) if is_staging() else call
        self.chosen = [k for k, i in enumerate(self.call.positions) if i in self._floats]
        if not allow_int:
            self._refuse_integers(in_module | state)
        if holomorphic:
            self._refuse_reals()

    def _refuse_integers(self, exempt: set[int]) -> None:
        """Raise for an integer leaf, unless it is `exempt` and its argument has floats too."""
        call = self.call
        with_floats = {call.owners[i] for i in self._floats}
        for i in self._integers:
            if i not in exempt or call.owners[i] not in with_floats:
                leaf = call.leaves[i]
                raise TypeError(
                    f"A gradient needs real- or complex-valued inputs, but {call.leaf_names[i]} is "
                    f"{getattr(leaf, 'dtype', type(leaf).__name__)}. Cast it to a floating dtype, or leave it out of "
                    "argnums."
                )

    def _refuse_reals(self) -> None:
        for i in sorted(self._floats):
            if not jnp.iscomplexobj(leaf := self.call.leaves[i]):
                raise TypeError(
                    f"holomorphic=True needs complex inputs, but {self.call.leaf_names[i]} is {jnp.result_type(leaf)}."
                )

    @property
    def names(self) -> list[str]:
        names = self.call.names
        return [names[k] for k in self.chosen]

    def indices(self, traced: TracedCall) -> list[int]:
        """Where the chosen arrays are among the inputs of the traced call."""
        return [traced.closed + k for k in self.chosen]

    def tree(self, entries: Sequence[Any]) -> Any:
        """The pytree that `jax.grad` would return, with one of `entries` for each chosen array."""
        leaves: list[Any] = [None] * len(self.call.leaves)
        for i in self._integers if self._allow_int else ():
            leaves[i] = np.zeros(jnp.shape(self.call.leaves[i]), jax.dtypes.float0)
        for k, entry in zip(self.chosen, entries, strict=True):
            leaves[self.call.positions[k]] = entry
        structure = self.call.structure
        objects = [] if structure.with_objects.isdisjoint(self.numbers) else structure.objects(leaves)
        flax_nnx.drop_empty_state(objects)
        found = tuple(structure.tree(n, leaves, objects) for n in self.numbers)
        return found[0] if self.single else found


def _is_integer(leaf: Any) -> bool:
    """Whether a leaf is a number that has no derivative. Booleans and keys count."""
    return isinstance(leaf, int) or (is_array(leaf) and not is_inexact(leaf))


@functools.cache
def _is_module_class(kind: type) -> bool:
    ancestry = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    return not ancestry.isdisjoint([("equinox", "Module"), ("flax", "Module")])


def _leaves_in_modules(call: Call, args: Sequence[Any]) -> set[int]:
    """The leaves of the differentiated arguments that lie within an Equinox or Flax module."""
    is_module = lambda node: _is_module_class(type(node))
    modules = {
        (number, path)
        for number in call.numbers
        for path, node in jax.tree.leaves_with_path(args[number], is_module)
        if is_module(node)
    }
    if not modules:
        return set()
    places = enumerate(zip(call.owners, call.structure.paths))
    return {i for i, (owner, path) in places if any((owner, path[:depth]) in modules for depth in range(len(path) + 1))}


def check_loss(result: Any, has_aux: bool, holomorphic: bool = False) -> Any:
    """The loss in a function's result, which must be a real scalar or, if `holomorphic`, a complex one."""
    if has_aux:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("With has_aux=True the function must return a pair (loss, aux).")
        result = result[0]
    if not is_array(result) and not isinstance(result, int | float | complex):
        hint = " If it returns (loss, aux), pass has_aux=True." if isinstance(result, tuple) and not has_aux else ""
        raise TypeError(
            f"Gradient only defined for scalar-output functions. Output was a {type(result).__name__}.{hint}"
        )
    if jnp.shape(result) != ():
        raise TypeError(f"Gradient only defined for scalar-output functions. Output had shape: {jnp.shape(result)}.")
    dtype = jnp.result_type(result)
    if holomorphic and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"holomorphic=True needs a complex loss, but got {dtype}.")
    if not holomorphic and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"A gradient needs a real floating-point loss, but got {dtype}.")
    return result


def as_loss(fun: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    """`fun`, checked to return a loss, and with that loss as an array."""

    def loss(*args: Any, **kwargs: Any) -> Any:
        result = fun(*args, **kwargs)
        value = jnp.asarray(check_loss(result, has_aux))
        return (value, result[1]) if has_aux else value

    loss.__wrapped__ = fun  # pyright: ignore[reportFunctionMemberAccess]
    return loss


def as_real_loss(fun: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    """For a holomorphic `fun`: a real loss with the same gradient, and `fun`'s own result as its auxiliary output."""

    def loss(*args: Any, **kwargs: Any) -> Any:
        result = fun(*args, **kwargs)
        value = jnp.asarray(check_loss(result, has_aux, holomorphic=True))
        # The second term is zero, unless the imaginary part isn't finite. Then the check must see that.
        real = value.real + 0 * jax.lax.stop_gradient(value.imag)
        return real, ((value, result[1]) if has_aux else value)

    loss.__wrapped__ = fun  # pyright: ignore[reportFunctionMemberAccess]
    return loss

"""Which arguments of a call are differentiated, checked as `jax.grad` checks them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .calls import Call, Traced, is_array
from .graph import is_inexact

Argnums = int | Sequence[int]


def check_function(fun: Any, argnums: Argnums = 0) -> None:
    if not callable(fun):
        raise TypeError(f"Expected a function, but got {fun!r}.")
    numbers = argnums if isinstance(argnums, Sequence) else [argnums]
    if not len(numbers) or not all(isinstance(n, int | np.integer) and not isinstance(n, bool) for n in numbers):
        raise TypeError(f"argnums must be an integer or a sequence of integers, but got {argnums!r}.")


class Differentiated:
    """A call, and the arrays in it that a gradient is taken for.

    As for Equinox's `filter_grad`, leaves that are not arrays get None. So do a module's integers and state.

    Attributes:
        chosen: Their indices among the call's arrays.
    """

    def __init__(self, fun: Callable[..., Any], argnums: Argnums, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.single = not isinstance(argnums, Sequence)
        numbers = [operator.index(n) for n in (argnums if isinstance(argnums, Sequence) else [argnums])]
        if any(not -len(args) <= n < len(args) for n in numbers):
            raise TypeError(f"argnums={argnums} is out of range: the call has {len(args)} positional arguments.")
        self.numbers = [n % len(args) for n in numbers]
        if len(set(self.numbers)) < len(self.numbers):
            raise ValueError(f"argnums={argnums} names an argument twice.")
        self.call = call = Call(fun, args, kwargs, self.numbers)
        in_module = _leaves_within(args, _is_module)
        state = _leaves_within(args, _is_state)
        # A Python float in a module, such as a dropout rate, is a setting and not a parameter.
        call.positions = [i for i in call.positions if is_array(call.leaves[i]) or not in_module[i]]
        self.chosen = [
            k
            for k, i in enumerate(call.positions)
            if call.owners[i] in self.numbers
            and not state[i]
            and (not is_array(call.leaves[i]) or is_inexact(call.leaves[i]))
        ]
        for number in self.numbers:
            self._refuse_integers(number, [a or b for a, b in zip(in_module, state)])

    def _refuse_integers(self, number: int, exempt: list[bool]) -> None:
        call = self.call
        mine = [i for i, owner in enumerate(call.owners) if owner == number]
        floats = {call.positions[k] for k in self.chosen}
        for i in mine:
            leaf = call.leaves[i]
            if (is_array(leaf) and not is_inexact(leaf) or isinstance(leaf, int)) and (
                not exempt[i] or floats.isdisjoint(mine)
            ):
                raise TypeError(
                    f"A gradient needs real- or complex-valued inputs, but {call.leaf_names[i]} is "
                    f"{getattr(leaf, 'dtype', type(leaf).__name__)}. Cast it to a floating dtype, or leave it out of "
                    "argnums."
                )

    @property
    def names(self) -> list[str]:
        names = self.call.names
        return [names[k] for k in self.chosen]

    def indices(self, traced: Traced) -> list[int]:
        """Where the chosen arrays are among the inputs of the traced call."""
        return [traced.closed + k for k in self.chosen]

    def tree(self, entries: Sequence[Any]) -> Any:
        """One entry for each chosen array, in the shape that `jax.grad` returns."""
        leaves: list[Any] = [None] * len(self.call.leaves)
        for k, entry in zip(self.chosen, entries, strict=True):
            leaves[self.call.positions[k]] = entry
        args, _ = self.call.tree.unflatten(leaves)
        return args[self.numbers[0]] if self.single else tuple(args[n] for n in self.numbers)


@functools.cache
def _ancestry(kind: type) -> set[tuple[str, str]]:
    return {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}


def _is_module(value: Any) -> bool:
    return not _ancestry(type(value)).isdisjoint([("equinox", "Module"), ("flax", "Module")])


def _is_state(value: Any) -> bool:
    """Whether a value is a Flax variable that isn't trained, such as a running mean or a stream of keys."""
    return ("flax", "Variable") in _ancestry(type(value)) and ("flax", "Param") not in _ancestry(type(value))


def _leaves_within(args: Sequence[Any], test: Callable[[Any], bool]) -> list[bool]:
    """For each leaf of the arguments, whether it lies within a node that passes `test`."""
    return [test(part) for part in jax.tree.leaves(tuple(args), is_leaf=test) for _ in jax.tree.leaves(part)]


def check_loss(result: Any, has_aux: bool) -> Any:
    """The loss in a function's result, which must be a real scalar."""
    if has_aux:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("With has_aux=True the function must return a pair (loss, aux).")
        result = result[0]
    if not is_array(result) and not isinstance(result, int | float):
        hint = " If it returns (loss, aux), pass has_aux=True." if isinstance(result, tuple) and not has_aux else ""
        raise TypeError(
            f"Gradient only defined for scalar-output functions. Output was a {type(result).__name__}.{hint}"
        )
    if jnp.shape(result) != ():
        raise TypeError(f"Gradient only defined for scalar-output functions. Output had shape: {jnp.shape(result)}.")
    if not jnp.issubdtype(jnp.result_type(result), jnp.floating):
        raise TypeError(f"A gradient needs a real floating-point loss, but got {jnp.result_type(result)}.")
    return result


def as_loss(fun: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    """`fun`, checked to return a loss, and with that loss as an array."""

    def loss(*args: Any, **kwargs: Any) -> Any:
        result = fun(*args, **kwargs)
        value = jnp.asarray(check_loss(result, has_aux))
        return (value, result[1]) if has_aux else value

    loss.__wrapped__ = fun  # pyright: ignore[reportFunctionMemberAccess]
    return loss


def substituted(values: Sequence[Any], indices: Sequence[int], entries: Sequence[Any]) -> list[Any]:
    """`values` with `entries` at `indices`."""
    merged = list(values)
    for i, entry in zip(indices, entries, strict=True):
        merged[i] = entry
    return merged


def value_and_grads(fun: Callable[..., Sequence[Any]], indices: Sequence[int]) -> Callable[..., tuple[Any, Any]]:
    """For a flat function whose first output is a loss: all its outputs, and the gradients of inputs `indices`."""

    def both(*values: Any) -> tuple[Any, Any]:
        def loss(chosen: list[Any]) -> Any:
            outs = list(fun(*substituted(values, indices, chosen)))
            return outs[0], outs

        grads, outs = jax.grad(loss, has_aux=True)([values[i] for i in indices])
        return outs, grads

    return both

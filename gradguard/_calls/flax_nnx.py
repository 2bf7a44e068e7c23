"""Flax NNX objects as flat arrays, and back.

An NNX model is a graph: two attributes may be one layer, and a call may change or add variables. Rebuilt as a pytree it
would get a separate copy for each attribute. So it crosses into a trace as NNX's own transforms take it across:

    split the caller's objects -> merge copies inside -> call -> split the copies -> merge into the caller's objects

That takes `split_context`, `merge_context` and `update_context`, which NNX exports mainly for those transforms.
`tests/jax_details/test_libraries.py` holds what is assumed of them.

Flax is not a dependency. Nothing here imports it, since its objects exist only if the user has imported it.
"""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import GetAttrKey, KeyPath, SequenceKey

from .._jax.versions import release


def _nnx() -> Any:
    return sys.modules["flax.nnx"]


def closure_errors() -> tuple[type[Exception], ...]:
    """What NNX raises if a traced function changes an object that it wasn't passed."""
    return (sys.modules["flax.errors"].TraceContextError,) if "flax.nnx" in sys.modules else ()


def object_types() -> tuple[type, ...]:
    """The classes of NNX's modules and variables, or none if NNX has not been imported."""
    nnx = sys.modules.get("flax.nnx")
    return () if nnx is None else (nnx.Pytree, nnx.Variable)


def unbound(fun: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A module, or a method of one, as a plain function and its first argument: only an argument can be changed."""
    if isinstance(fun, object_types()):
        return type(fun).__call__, (fun,)
    if isinstance(fun, types.MethodType) and isinstance(fun.__self__, object_types()):
        return fun.__func__, (fun.__self__,)
    return fun, ()


class NnxLeaf(NamedTuple):
    """One array of some objects.

    Attributes:
        owner: The first of the objects that holds it.
        path: The way to it from there.
        is_state: Whether it is in a variable that isn't trained, such as a running mean or a stream of keys.
    """

    value: Any
    owner: int
    path: KeyPath
    is_state: bool


class NnxDefinition(NamedTuple):
    """The structure of some NNX objects: all but their arrays."""

    graphdef: Any
    state: Any  # the pytree structure of their `nnx.State`


def split(objects: Sequence[Any], tag: object = None) -> tuple[list[NnxLeaf], NnxDefinition]:
    """Take objects apart together, so that a variable which they share appears once. `tag` is that of `tracking`."""
    nnx = _nnx()
    with nnx.split_context(tag) as context:
        graphdef, state = context.split(list(objects))
    leaves = []
    for (owner, *attributes), held in jax.tree.leaves_with_path(state, lambda x: isinstance(x, nnx.Variable)):
        is_state = isinstance(held, nnx.Variable) and not isinstance(held, nnx.Param)
        for within, value in jax.tree.leaves_with_path(held):
            leaves.append(NnxLeaf(value, owner.key, (*map(_as_written, attributes), *within), is_state))
    return leaves, NnxDefinition(graphdef, jax.tree.structure(state))


def flatten(objects: Sequence[Any]) -> tuple[list[Any], NnxDefinition]:
    """Like `split`, with only the values, which takes much less time."""
    with _nnx().split_context() as context:
        graphdef, state = context.split(list(objects))
    values, structure = jax.tree.flatten(state)
    return values, NnxDefinition(graphdef, structure)


def update(objects: Sequence[Any], definition: NnxDefinition, values: Sequence[Any]) -> None:
    """Put other arrays into objects, in place."""
    _nnx().update(list(objects), definition.state.unflatten(values))


def drop_empty_state(gradients: Sequence[Any]) -> None:
    """Take the variables that have no gradient out of some modules.

    Before Flax 0.12.1, `nnx.Optimizer.update` fails on a gradient that has other variables than those which it trains.
    """
    if not gradients or release(sys.modules["flax"].__version__) >= (0, 12, 1):
        return
    nnx = _nnx()
    for node in [node for _, node in nnx.iter_graph(list(gradients)) if isinstance(node, nnx.Pytree)]:
        for name, held in list(vars(node).items()):
            if isinstance(held, nnx.Variable) and not isinstance(held, nnx.Param) and not jax.tree.leaves(held):
                vars(node)[name] = None  # straight into `__dict__`, so that nothing else about the module changes


def _as_written(key: Any) -> Any:
    """A key of an `nnx.State`, which is nested dicts, as its user writes it in `model.layers[0]`."""
    return SequenceKey(key.key) if isinstance(key.key, int) else GetAttrKey(str(key.key))


def merge(definition: NnxDefinition, values: Sequence[Any], tag: object = None, inner: bool | None = None) -> list[Any]:
    """The objects again, with other arrays in them."""
    with _nnx().merge_context(tag, inner) as context:
        return context.merge(definition.graphdef, definition.state.unflatten(values))


@contextlib.contextmanager
def tracking(originals: Sequence[Any] = ()) -> Iterator[object]:
    """Gives a tag under which NNX remembers which copy stands for which object.

    A merge with `inner=True` makes the copies. One with `inner=False` updates `originals` in place.
    """
    tag = object()
    with _nnx().update_context(tag):
        split(originals, tag)
        yield tag

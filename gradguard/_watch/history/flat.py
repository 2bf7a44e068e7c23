"""A step's arguments and results as lists of leaves, quickly enough to be done at every step.

`_program/trees.py` does the same with names and key order, which takes longer than a small step does. Here the names
are worked out only for a structure that is new.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from ..._calls import flax_nnx


@dataclass(frozen=True)
class Shape:
    """All there is to a pytree with NNX objects in it, but for its leaves.

    The leaves that the objects hold come after all the others.

    Attributes:
        treedef: With each object as a leaf. `slots` has their positions.
    """

    treedef: Any
    slots: tuple[int, ...] = ()
    definition: flax_nnx.Definition | None = None

    @property
    def plain(self) -> int:
        """The number of leaves that no object holds."""
        return self.treedef.num_leaves - len(self.slots)

    def build(self, leaves: Sequence[Any], objects: Sequence[Any] = ()) -> "Flat":
        """The tree with these leaves. Given `objects` are changed in place, and otherwise new ones are made."""
        parts = list(leaves[: self.plain])
        if self.definition is not None:
            if objects:
                flax_nnx.update(objects, self.definition, leaves[self.plain :])
            else:
                objects = flax_nnx.merge(self.definition, leaves[self.plain :])
        for slot, part in zip(self.slots, objects):
            parts.insert(slot, part)
        return Flat(self.treedef.unflatten(parts), list(leaves), self, objects)


class Flat(NamedTuple):
    """A tree, taken apart."""

    tree: Any
    leaves: list[Any]
    shape: Shape
    objects: Sequence[Any]

    def paths(self) -> list[KeyPath]:
        """The way to each leaf."""
        object_types = flax_nnx.object_types()
        parts = [path for path, _ in jax.tree.leaves_with_path(self.tree, lambda x: isinstance(x, object_types))]
        paths = [path for i, path in enumerate(parts) if i not in self.shape.slots]
        if self.objects:
            held, _ = flax_nnx.split(self.objects)
            paths += [(*parts[self.shape.slots[leaf.owner]], *leaf.path) for leaf in held]
        return paths


def flatten(tree: Any) -> Flat:
    object_types = flax_nnx.object_types()
    if not object_types:
        leaves, treedef = jax.tree.flatten(tree)
        return Flat(tree, leaves, Shape(treedef), ())

    parts, treedef = jax.tree.flatten(tree, lambda x: isinstance(x, object_types))
    slots = tuple(i for i, part in enumerate(parts) if isinstance(part, object_types))
    if not slots:
        return Flat(tree, parts, Shape(treedef), ())
    objects = [parts[i] for i in slots]
    held, definition = flax_nnx.flatten(objects)
    plain = [part for part in parts if not isinstance(part, object_types)]
    return Flat(tree, plain + held, Shape(treedef, slots, definition), objects)


class Step(NamedTuple):
    """The user's step, and what picks the loss from its result, if they have said."""

    fun: Callable[..., Any]
    loss: Callable[[Any], Any] | None
    is_jitted: bool

    @property
    def is_compiled(self) -> bool:
        """Whether its Python code is only ever traced. If not, it must run just once for each step."""
        return self.is_jitted and not jax.config.values["jax_disable_jit"]


class Results(NamedTuple):
    """What a step leaves.

    Attributes:
        returned: The tree that it returns.
        in_place: The NNX objects that it was given, as they now are.
        chosen: The loss, if the user picks that.
    """

    returned: Flat
    in_place: Flat
    chosen: list[Any]

    @property
    def leaves(self) -> list[Any]:
        return self.returned.leaves + self.in_place.leaves + self.chosen


def is_real(leaf: Any) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating))


_NO_OBJECTS = Flat((), [], Shape(jax.tree.structure(())), ())


def call(step: Step, arguments: Flat) -> Results:
    """Call a step. The tree of `arguments` is `(args, kwargs)`."""
    args, kwargs = arguments.tree
    result = step.fun(*args, **kwargs)
    in_place = flatten(list(arguments.objects)) if arguments.objects else _NO_OBJECTS
    return Results(flatten(result), in_place, [_chosen_loss(step.loss, result)] if step.loss else [])


def _chosen_loss(choose: Callable[[Any], Any], result: Any) -> Any:
    wanted = "loss= must take the step's whole result, and give one floating-point array"
    try:
        loss = choose(result)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise TypeError(f"{wanted}, but it raised {type(error).__name__}: {first_line}") from error
    if not is_real(loss):
        raise TypeError(f"{wanted}, but it gave {getattr(loss, 'dtype', type(loss).__name__)}.")
    return loss

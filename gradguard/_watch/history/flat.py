"""Calls the user's step, with its arguments and results flattened to lists of leaves, NNX objects included.

`_calls/trees.py` also flattens arguments, but works out names and key order, which takes longer than a small step does.
This is quick enough for every step, and paths are computed only for a structure that is new.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import KeyPath

from ..._calls import flax_nnx
from ..._jax.arrays import is_floating
from ..._jax.config import is_jit_disabled


class TreeStructure(NamedTuple):
    """A treedef for a pytree that may have NNX objects in it. The objects' leaves come after all the others.

    Attributes:
        treedef: The tree's, with each object counted as one leaf.
        object_positions: Which leaves of `treedef` are objects.
        definition: What NNX needs to rebuild the objects.
    """

    treedef: Any
    object_positions: tuple[int, ...] = ()
    definition: flax_nnx.NnxDefinition | None = None

    @property
    def plain(self) -> int:
        """The number of leaves that are outside NNX objects."""
        return self.treedef.num_leaves - len(self.object_positions)

    def build(self, leaves: Sequence[Any], objects: Sequence[Any] = ()) -> "FlatTree":
        """The tree with these leaves. If NNX `objects` are given they are updated in place, and else made anew."""
        parts = list(leaves[: self.plain])
        if self.definition is not None:
            if objects:
                flax_nnx.update(objects, self.definition, leaves[self.plain :])
            else:
                objects = flax_nnx.merge(self.definition, leaves[self.plain :])
        for position, part in zip(self.object_positions, objects):
            parts.insert(position, part)
        return FlatTree(self.treedef.unflatten(parts), list(leaves), self, objects)


class FlatTree(NamedTuple):
    """A pytree with its leaves, its structure, and the NNX objects in it."""

    tree: Any
    leaves: list[Any]
    structure: TreeStructure
    objects: Sequence[Any]

    def paths(self) -> list[KeyPath]:
        """The key path of each leaf."""
        object_types = flax_nnx.object_types()
        parts = [path for path, _ in jax.tree.leaves_with_path(self.tree, lambda x: isinstance(x, object_types))]
        paths = [path for i, path in enumerate(parts) if i not in self.structure.object_positions]
        if self.objects:
            held, _ = flax_nnx.split(self.objects)
            paths += [(*parts[self.structure.object_positions[leaf.owner]], *leaf.path) for leaf in held]
        return paths


def flatten(tree: Any) -> FlatTree:
    object_types = flax_nnx.object_types()
    if not object_types:
        leaves, treedef = jax.tree.flatten(tree)
        return FlatTree(tree, leaves, TreeStructure(treedef), ())

    parts, treedef = jax.tree.flatten(tree, lambda x: isinstance(x, object_types))
    object_positions = tuple(i for i, part in enumerate(parts) if isinstance(part, object_types))
    if not object_positions:
        return FlatTree(tree, parts, TreeStructure(treedef), ())
    objects = [parts[i] for i in object_positions]
    held, definition = flax_nnx.flatten(objects)
    plain = [part for part in parts if not isinstance(part, object_types)]
    return FlatTree(tree, plain + held, TreeStructure(treedef, object_positions, definition), objects)


class UserStep(NamedTuple):
    """The user's step function, and the `loss=` function that they gave to `gg.watch`, if any."""

    fun: Callable[..., Any]
    loss: Callable[[Any], Any] | None
    is_jitted: bool

    @property
    def is_compiled(self) -> bool:
        """Whether its Python code is only ever traced. If not, that code must run exactly once for each step."""
        return self.is_jitted and not is_jit_disabled()


class StepResults(NamedTuple):
    """All that a step has computed.

    Attributes:
        returned: The tree that it returns.
        in_place: The NNX objects that it was given, as they are after the step.
        chosen: What `loss=` picked from the result, as a list of one. Empty without `loss=`.
    """

    returned: FlatTree
    in_place: FlatTree
    chosen: list[Any]

    @property
    def leaves(self) -> list[Any]:
        return self.returned.leaves + self.in_place.leaves + self.chosen


def is_real_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or is_floating(leaf)


_NO_OBJECTS = FlatTree((), [], TreeStructure(jax.tree.structure(())), ())


def call(step: UserStep, arguments: FlatTree) -> StepResults:
    """Call a step. The tree of `arguments` is `(args, kwargs)`."""
    args, kwargs = arguments.tree
    result = step.fun(*args, **kwargs)
    in_place = flatten(list(arguments.objects)) if arguments.objects else _NO_OBJECTS
    return StepResults(flatten(result), in_place, [_chosen_loss(step.loss, result)] if step.loss else [])


def _chosen_loss(choose: Callable[[Any], Any], result: Any) -> Any:
    wanted = "loss= must take the step's whole result, and give one floating-point array"
    try:
        loss = choose(result)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise TypeError(f"{wanted}, but it raised {type(error).__name__}: {first_line}") from error
    if not is_real_float(loss):
        raise TypeError(f"{wanted}, but it gave {getattr(loss, 'dtype', type(loss).__name__)}.")
    return loss

"""Arguments and results as flat leaves, and back, without the changes that a plain pytree round trip makes.

`jax.grad` leaves alone what it doesn't differentiate, and so must a check. But `jax.tree` sorts a dict's keys, refuses
keys that can't be sorted, and forgets that two attributes of a Flax NNX model are one object.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax.tree_util import DictKey, KeyPath

from . import flax_nnx


def _sorted_keys(mapping: dict[Any, Any]) -> list[Any] | None:
    try:
        return sorted(mapping)
    except TypeError:
        return None


def _is_reordered(node: Any) -> bool:
    return type(node) is dict and _sorted_keys(node) != list(node)


class _OrderedDictDef(NamedTuple):
    """A dict that JAX would reorder: its keys as they were, and its values in the order of their leaves."""

    keys: list[Any]
    values: dict[Any, "_OrderedTreeDef"]

    def unflatten(self, parts: Iterator[Any]) -> dict[Any, Any]:
        values = {key: tree.unflatten(parts) for key, tree in self.values.items()}
        return {key: values[key] for key in self.keys}


class _OrderedTreeDef(NamedTuple):
    """A pytree's structure that remembers the order of its dicts. `dicts` has an entry for each leaf of `treedef`."""

    treedef: Any
    dicts: list[_OrderedDictDef | None]

    def unflatten(self, parts: Iterator[Any]) -> Any:
        return self.treedef.unflatten(
            [next(parts) if inner is None else inner.unflatten(parts) for inner in self.dicts]
        )


def _take_apart(tree: Any, keep_order: bool) -> tuple[list[tuple[KeyPath, Any]], _OrderedTreeDef]:
    """The parts of a tree with their paths, and its structure. A *part* is a leaf, or a whole NNX object."""
    objects = flax_nnx.object_types()

    def stops(node: Any) -> bool:
        return isinstance(node, objects) or (keep_order and _is_reordered(node))

    nodes, treedef = jax.tree.flatten_with_path(tree, stops)
    parts, dicts = [], []
    for path, node in nodes:
        if type(node) is not dict:
            parts.append((path, node))
            dicts.append(None)
            continue
        values = {}
        for key in _sorted_keys(node) or node:
            inner, values[key] = _take_apart(node[key], keep_order)
            parts += [((*path, DictKey(key), *rest), part) for rest, part in inner]
        dicts.append(_OrderedDictDef(list(node), values))
    return parts, _OrderedTreeDef(treedef, dicts)


@dataclass
class StructureOfTrees:
    """The structure of several pytrees that were flattened together. It holds no array.

    Attributes:
        owners: For each leaf, the index of its tree.
        paths: For each leaf, its key path within that tree.
        state: The leaves that are NNX variables and aren't trained.
        trees: Each tree's structure.
        parts: For each tree, where its parts are: `(False, i)` is leaf `i`, and `(True, i)` is NNX object `i`.
        in_objects: The leaves that NNX objects hold.
        definition: The structure of the NNX objects, if there are any.
    """

    owners: list[int]
    paths: list[KeyPath]
    state: set[int]
    trees: list[_OrderedTreeDef]
    parts: list[list[tuple[bool, int]]]
    in_objects: list[int]
    definition: flax_nnx.NnxDefinition | None

    @cached_property
    def with_objects(self) -> set[int]:
        """The trees that hold an NNX object."""
        return {i for i, parts in enumerate(self.parts) if any(is_object for is_object, _ in parts)}

    def objects(self, leaves: Sequence[Any], tag: object = None, inner: bool | None = None) -> list[Any]:
        """The NNX objects, made anew. `tag` and `inner` are as for `flax_nnx.merge`."""
        if self.definition is None:
            return []
        return flax_nnx.merge(self.definition, [leaves[i] for i in self.in_objects], tag, inner)

    def tree(self, index: int, leaves: Sequence[Any], objects: Sequence[Any]) -> Any:
        """One of the trees, made anew."""
        parts = (objects[i] if is_object else leaves[i] for is_object, i in self.parts[index])
        return self.trees[index].unflatten(parts)


class FlatTrees(NamedTuple):
    leaves: list[Any]
    structure: StructureOfTrees
    objects: list[Any]  # the NNX objects themselves


def flatten(trees: Sequence[Any], differentiated: Collection[int] = (), tag: object = None) -> FlatTrees:
    """Take trees apart together. Those that are `differentiated` get their keys sorted, as `jax.grad` sorts them."""
    taken = [_take_apart(tree, keep_order=i not in differentiated) for i, tree in enumerate(trees)]
    object_types = flax_nnx.object_types()
    objects = [part for parts, _ in taken for _, part in parts if isinstance(part, object_types)]
    held, definition = flax_nnx.split(objects, tag) if objects else ([], None)
    held_by: list[list[flax_nnx.NnxLeaf]] = [[] for _ in objects]
    for leaf in held:
        held_by[leaf.owner].append(leaf)

    leaves, object_count = [], 0
    structure = StructureOfTrees([], [], set(), [tree for _, tree in taken], [[] for _ in taken], [], definition)

    def add(value: Any, owner: int, path: KeyPath) -> int:
        leaves.append(value)
        structure.owners.append(owner)
        structure.paths.append(path)
        return len(leaves) - 1

    for owner, (parts, _) in enumerate(taken):
        for path, part in parts:
            if not isinstance(part, object_types):
                structure.parts[owner].append((False, add(part, owner, path)))
                continue
            structure.parts[owner].append((True, object_count))
            for leaf in held_by[object_count]:
                position = add(leaf.value, owner, (*path, *leaf.path))
                structure.in_objects.append(position)
                if leaf.is_state:
                    structure.state.add(position)
            object_count += 1
    return FlatTrees(leaves, structure, objects)

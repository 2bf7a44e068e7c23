"""`jnp.where`, indexing and stacking for every array of a pytree."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

_Tree = TypeVar("_Tree")


def tree_where(condition: Any, if_true: _Tree, if_false: _Tree) -> _Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def tree_index(tree: _Tree, index: Any) -> _Tree:
    return jax.tree.map(lambda x: x[index], tree)


def tree_stack(trees: Sequence[_Tree]) -> _Tree:
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)

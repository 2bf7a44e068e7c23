"""Statistics of arrays, in a form that can be merged over the iterations of a loop, and `gg.tree_stats`."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._calls.names import leaf_names
from .._jax.arrays import is_key
from .._jaxpr.finiteness import to_host
from .._report import Table, number
from .._safe.backward import global_norm

SATURATED = 0.97  # a tanh counts as saturated above this magnitude, and a sigmoid likewise once it is scaled to [-1, 1]
COLUMNS = ["mean", "std", "min", "max", "zeros", "non-finite"]


class ArrayStatistics(NamedTuple):
    """The statistics of one array. All are floats, also the counts.

    Attributes:
        finite: The number of finite entries. `mean`, `std`, `least` and `most` are over these.
        zeros: The number of entries that are 0.
        units: For the result of a ReLU, the length of its last axis. `dead` counts the units that are 0 for every
            example.
        saturated: For the result of a tanh or a sigmoid, the number of entries near the ends of its range.
    """

    size: Any
    finite: Any
    mean: Any
    std: Any
    least: Any
    most: Any
    zeros: Any
    units: Any
    dead: Any
    saturated: Any


def empty() -> ArrayStatistics:
    """The statistics of no entries, which `merge` can start from."""
    return ArrayStatistics(*np.array([0, 0, 0, 0, np.inf, -np.inf, 0, 0, 0, 0], jnp.result_type(float)))


@functools.partial(jax.jit, static_argnums=1)
def sums(x: jax.Array, function: str = "") -> ArrayStatistics:
    """Compute an array's statistics. `function` names the activation function whose result it is, if any."""
    x = (jnp.abs(x) if jnp.iscomplexobj(x) else jnp.asarray(x)).astype(float)
    finite = jnp.isfinite(x)
    count = jnp.sum(finite, dtype=float)
    mean = jnp.sum(jnp.where(finite, x, 0) / jnp.maximum(count, 1))
    std = global_norm([jnp.where(finite, x - mean, 0) * jax.lax.rsqrt(jnp.maximum(count, 1))])
    least, most = jnp.min(x, where=finite, initial=jnp.inf), jnp.max(x, where=finite, initial=-jnp.inf)
    units = dead = saturated = 0
    if function in ("relu", "relu6") and x.size:
        silent = jnp.all(jnp.atleast_2d(x) == 0, axis=range(max(x.ndim, 2) - 1))
        units, dead = silent.size, jnp.sum(silent)
    elif function in ("tanh", "logistic"):
        saturated = jnp.sum(jnp.abs(x if function == "tanh" else 2 * x - 1) > SATURATED)
    values = x.size, count, mean, std, least, most, jnp.sum(x == 0, dtype=float), units, dead, saturated
    return ArrayStatistics(*(jnp.asarray(value, float) for value in values))


@jax.jit
def merge(a: ArrayStatistics, b: ArrayStatistics) -> ArrayStatistics:
    """The statistics of two arrays taken together."""
    share = b.finite / jnp.maximum(a.finite + b.finite, 1)
    gap = b.mean - a.mean
    std = global_norm([a.std * jnp.sqrt(1 - share), b.std * jnp.sqrt(share), gap * jnp.sqrt(share * (1 - share))])
    added = ArrayStatistics(*(x + y for x, y in zip(a, b)))
    return added._replace(
        mean=a.mean + share * gap, std=std, least=jnp.minimum(a.least, b.least), most=jnp.maximum(a.most, b.most)
    )


def row(found: ArrayStatistics) -> list[Any]:
    """The values for `COLUMNS`, as Python numbers."""
    found = jax.tree.map(to_host, found)
    size = max(float(found.size), 1)
    figures = [number(x) if found.finite else None for x in (found.mean, found.std, found.least, found.most)]
    return [*figures, float(found.zeros) / size, float(found.size - found.finite) / size]


def tree_stats(tree: Any, name: str = "") -> Table:
    """A table of statistics for every array in a pytree. Call it outside `jit`.

    ```python
    grads = {"w": jnp.array([0.0, 1.0, jnp.nan]), "b": jnp.zeros(2)}
    print(gg.tree_stats(grads, "grads"))
    ```

    Args:
        tree: Any pytree. Leaves that are neither arrays nor numbers are left out, as are typed random keys.
        name: The title of the table, and the start of each leaf's name.

    Returns:
        A `Table` with a row for each leaf: its shape and dtype; the mean, deviation and range of its finite
        entries; the shares of zeros and of non-finite entries; and its norm.
    """
    rows = []
    for label, leaf in zip(leaf_names(tree, name), jax.tree.leaves(tree)):
        if eqx.is_array_like(leaf) and not is_key(leaf):
            x = jnp.asarray(leaf)
            rows.append([label or "value", str(x.shape), str(x.dtype), *row(sums(x)), number(to_host(norm(x)))])
    return Table(name or "Statistics", ["leaf", "shape", "dtype", *COLUMNS, "norm"], rows)


@jax.jit
def norm(x: jax.Array) -> jax.Array:
    return global_norm([x if jnp.iscomplexobj(x) else x.astype(float)])

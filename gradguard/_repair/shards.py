"""Decisions that the shards of an enclosing `shard_map` have to take together.

A repair runs the function again, collectives included. If one shard did that alone, it would wait for ever in a `psum`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .._jax.meshes import manual_axes, varying_axes
from .._jaxpr.rewrite.one_device import COLLECTIVES
from .._jaxpr.sites import all_sites


class Shards:
    """Reduces a list of values to one scalar, which is the same on all shards.

    If the program doesn't communicate between shards, each decides for itself, and no collective is added.

    Args:
        arrays: The tangents and cotangents at both ends of the program. If they vary over different mesh axes, the
            derivative communicates even though the program doesn't.
    """

    def __init__(self, jaxpr: core.Jaxpr, arrays: Sequence[Any]) -> None:
        self._axes = tuple(manual_axes())
        if self._axes:
            are_alike = len({varying_axes(x) for x in arrays}) <= 1
            if are_alike and not any(site.name in COLLECTIVES for site in all_sites(jaxpr)):
                self._axes = ()

    def sum(self, terms: Sequence[Any]) -> jax.Array:
        return sum((self._reduced(lax.psum, term) for term in terms), jnp.float32(0))

    def any(self, flags: Sequence[Any]) -> jax.Array:
        return self.sum([jnp.any(flag).astype(jnp.float32) for flag in flags]) > 0

    def max(self, sizes: Sequence[Any]) -> jax.Array:
        return jnp.max(jnp.stack([self._reduced(lax.pmax, size) for size in sizes]))

    def _reduced(self, collective: Callable[..., Any], value: Any) -> Any:
        axes = self._axes
        # With `check_vma`, types tell which values all shards hold alike. Those count once.
        if axes and varying_axes(lax.axis_index(axes[0])):
            axes = tuple(axis for axis in axes if axis in varying_axes(value))
        return collective(value, axes) if axes else value

"""Compact storage for the search, because XLA reserves its scratch in healthy steps too.

In the search every floating-point array has 64 bits, but an integer array keeps its width. So an array that needs only
32 bits waits between the iterations of a loop as the integers with the same bits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


@jax.tree_util.register_pytree_node_class
class Narrow:
    """An array that stays float32 in a 64-bit program. One of any other dtype is held as it is."""

    def __init__(self, data: Any, is_bits: bool) -> None:
        self.data, self.is_bits = data, is_bits

    @classmethod
    def of(cls, x: Any) -> "Narrow":
        if jax.typeof(x).dtype == jnp.float32:
            return cls(lax.bitcast_convert_type(x, jnp.uint32), True)
        return cls(x, False)

    def read(self) -> jax.Array:
        return lax.bitcast_convert_type(self.data, jnp.float32) if self.is_bits else self.data

    def read_in_loop(self, index: jax.Array) -> jax.Array:
        """XLA would move a plain `read` out of the loop and keep the wide copy. A zero that it can't see stops that."""
        if not self.is_bits:
            return self.data
        return Narrow(self.data + (index < 0).astype(jnp.uint32), True).read()

    def tree_flatten(self) -> tuple[tuple[Any], bool]:
        return (self.data,), self.is_bits

    @classmethod
    def tree_unflatten(cls, is_bits: bool, children: tuple[Any]) -> "Narrow":
        return cls(children[0], is_bits)


class Line(NamedTuple):
    """The seven samples of one packed array: three ahead, three behind, each nearest first, and then the centre.

    Attributes:
        anchors: Along axis 1, the nearest sample of each side and the centre, in full precision.
        gaps: Along axis 1, the other four, as distances from their side's anchor. For those 32 bits are enough.
    """

    anchors: jax.Array
    gaps: Narrow

    @classmethod
    def empty(cls, like: jax.Array) -> "Line":
        zeros = jnp.zeros_like(like)[:, None]
        return cls(jnp.repeat(zeros, 3, axis=1), Narrow.of(jnp.repeat(zeros, 4, axis=1)))

    def with_sample(self, index: jax.Array, sample: jax.Array) -> "Line":
        """Samples have to come in order."""
        side, rank = index // 3, index % 3

        def with_anchor(line: Line) -> Line:
            return Line(lax.dynamic_update_index_in_dim(line.anchors, sample, side, 1), line.gaps)

        def with_gap(line: Line) -> Line:
            anchor = lax.dynamic_index_in_dim(line.anchors, side, 1, keepdims=False)
            gap = Narrow.of((sample - anchor) / _unit(anchor))
            data = lax.dynamic_update_index_in_dim(line.gaps.data, gap.data, 2 * side + rank - 1, 1)
            return Line(line.anchors, Narrow(data, gap.is_bits))

        return lax.cond(rank == 0, with_anchor, with_gap, self)

    def samples(self) -> tuple[jax.Array, list[jax.Array], list[jax.Array]]:
        """The centre, the samples ahead and those behind, of a line whose first axis has been mapped away."""
        ahead, behind, centre = jnp.unstack(self.anchors)
        gaps = jnp.unstack(self.gaps.read())

        def side(anchor: jax.Array, gaps: tuple[jax.Array, ...]) -> list[jax.Array]:
            return [anchor, *(anchor + gap * _unit(anchor) for gap in gaps)]

        return centre, side(ahead, gaps[:2]), side(behind, gaps[2:])


def _unit(anchor: jax.Array) -> jax.Array:
    """Gaps are relative to a large anchor, since a sample beside a pole may be beyond the range of float32."""
    return jnp.maximum(jnp.abs(anchor), 1)

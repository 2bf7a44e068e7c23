"""Compact storage for the search for a limit. XLA reserves the search's memory in healthy steps too.

The search runs in 64 bits, which widens every floating-point array but no integer array. So an array for which 32 bits
are enough is bitcast to uint32 while it waits between the iterations of a loop.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Kept32:
    """A float32 array that keeps its 32 bits in a 64-bit program. One of any other dtype is held as it is."""

    data: Any
    is_bits: bool = field(metadata={"static": True})

    @classmethod
    def of(cls, x: Any) -> "Kept32":
        if jax.typeof(x).dtype == jnp.float32:
            return cls(lax.bitcast_convert_type(x, jnp.uint32), True)
        return cls(x, False)

    def read(self) -> jax.Array:
        return lax.bitcast_convert_type(self.data, jnp.float32) if self.is_bits else self.data

    def read_in_loop(self, index: jax.Array) -> jax.Array:
        """`read`, for a loop with this counter.

        XLA would move a plain `read` out of the loop, and keep the 64-bit copy all the while. Adding a zero that
        depends on the counter stops that.
        """
        if not self.is_bits:
            return self.data
        return Kept32(self.data + (index < 0).astype(jnp.uint32), True).read()


class LineSamples(NamedTuple):
    """The seven samples of one packed array: three ahead, three behind, each nearest first, and then the centre.

    Attributes:
        anchors: Along axis 1, the nearest sample of each side and the centre, in full precision.
        gaps: Along axis 1, the other four, as distances from their side's anchor. For those 32 bits are enough.
    """

    anchors: jax.Array
    gaps: Kept32

    @classmethod
    def empty(cls, like: jax.Array) -> "LineSamples":
        zeros = jnp.zeros_like(like)[:, None]
        return cls(jnp.repeat(zeros, 3, axis=1), Kept32.of(jnp.repeat(zeros, 4, axis=1)))

    def with_sample(self, index: jax.Array, sample: jax.Array) -> "LineSamples":
        """Store the sample with this index. A side's anchor has to be stored before its other samples."""
        side, rank = index // 3, index % 3

        def with_anchor(line: LineSamples) -> LineSamples:
            return LineSamples(lax.dynamic_update_index_in_dim(line.anchors, sample, side, 1), line.gaps)

        def with_gap(line: LineSamples) -> LineSamples:
            anchor = lax.dynamic_index_in_dim(line.anchors, side, 1, keepdims=False)
            gap = Kept32.of((sample - anchor) / _unit(anchor))
            data = lax.dynamic_update_index_in_dim(line.gaps.data, gap.data, 2 * side + rank - 1, 1)
            return LineSamples(line.anchors, Kept32(data, gap.is_bits))

        return lax.cond(rank == 0, with_anchor, with_gap, self)

    def samples(self) -> tuple[jax.Array, list[jax.Array], list[jax.Array]]:
        """The centre, the samples ahead and those behind. Call it on one row, without the first axis."""
        ahead, behind, centre = jnp.unstack(self.anchors)
        gaps = jnp.unstack(self.gaps.read())

        def side(anchor: jax.Array, gaps: tuple[jax.Array, ...]) -> list[jax.Array]:
            return [anchor, *(anchor + gap * _unit(anchor) for gap in gaps)]

        return centre, side(ahead, gaps[:2]), side(behind, gaps[2:])


def _unit(anchor: jax.Array) -> jax.Array:
    """Gaps are relative to a large anchor, since a sample beside a pole may be beyond the range of float32."""
    return jnp.maximum(jnp.abs(anchor), 1)

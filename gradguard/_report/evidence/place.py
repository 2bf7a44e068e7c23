"""What all evidence is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..model import Frame

Scalar = float | complex | np.generic
Element = tuple[int, ...]  # the index of one entry of an array
Range = tuple[float, float]  # the least and the largest entry


@dataclass(frozen=True)
class Place:
    """Where something happened.

    Attributes:
        operation: As the user wrote it, such as "jnp.sqrt" or "/". It is only ever shown, and decides nothing.
        frames: The user's call stack, innermost first.
        iterations: The index in each enclosing loop, outermost first. `lanes` has the same for vmaps.
        shard: The position along each mesh axis.
        after_parameter: In a model with many parameters, the one that was used last.
    """

    operation: str
    frames: Sequence[Frame]
    iterations: Sequence[int] = ()
    lanes: Sequence[int] = ()
    shard: Mapping[str, int] = field(default_factory=dict)
    after_parameter: str | None = None

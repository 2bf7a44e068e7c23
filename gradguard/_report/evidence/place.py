"""What all evidence is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..model import Frame

Scalar = float | complex | np.number | np.bool_
Element = tuple[int, ...]  # the index of one entry of an array
Range = tuple[float, float]  # the least and the largest entry


class Layer(NamedTuple):
    """A part of a model: the parameter that was used last or, if a layer has used none yet, that layer itself.

    In a scanned stack, the path has the layer's index: `model.layers[2].attn.weight`.
    """

    path: str
    is_parameter: bool


@dataclass(frozen=True)
class Place:
    """Where something happened.

    Attributes:
        operation: As the user wrote it, such as "jnp.sqrt" or "/". It is only ever shown, and decides nothing.
        frames: The user's call stack, innermost first.
        iterations: The index in each enclosing loop, outermost first. `lanes` has the same for vmaps.
        shard: The position along each mesh axis.
        layer: In a model with many parameters or with a scanned stack, which part of it this is.
        library_frames: The calls inside installed packages, from the operation out to the user's line.
    """

    operation: str
    frames: Sequence[Frame]
    iterations: Sequence[int] = ()
    lanes: Sequence[int] = ()
    shard: Mapping[str, int] = field(default_factory=dict)
    layer: Layer | None = None
    library_frames: Sequence[Frame] = ()


class Evidence:
    """The base of each class that `messages.describe` can turn into a finding."""

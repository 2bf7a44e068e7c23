"""What all kinds of evidence share: their base class, and the place where something happened."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..finding import Frame

Scalar = float | complex | np.number | np.bool_
Element = tuple[int, ...]  # the index of one entry of an array
Range = tuple[float, float]  # the least and the largest entry


class Layer(NamedTuple):
    """Says how far into a model an operation is, by the path of the last parameter that was used before it.

    If a scan runs a stack of layers, the path has the layer's index: `model.layers[2].attn.weight`. If that layer has
    used no parameter yet, the path is that of the layer, and `is_parameter` is false.
    """

    path: str
    is_parameter: bool


@dataclass(frozen=True)
class Place:
    """Where something happened.

    Attributes:
        operation: As the user wrote it, such as "jnp.sqrt" or "/". It is only ever shown, and decides nothing.
        frames: The user's call stack, innermost first.
        iterations: The index in each enclosing loop, outermost first.
        lanes: The index along each enclosing `vmap`, outermost first.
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

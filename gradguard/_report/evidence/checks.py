"""The user's own checks, and those of libraries and of the safe primitives."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .place import Element, Evidence, Place, Scalar


@dataclass(frozen=True)
class FailedCheck(Evidence):
    """A `gg.check` failed.

    Attributes:
        values: What the user asked to see: each value's entry at `element`, or else its least and largest.
        lacks_iteration: It was in a loop with no checked function around it, which would have counted.
    """

    place: Place
    message: str
    element: Element
    values: Mapping[str, np.ndarray]
    lacks_iteration: bool = False


@dataclass(frozen=True)
class GaveUp(Evidence):
    """A library's call has no answer.

    Attributes:
        message: That of its error, or empty if it returns a NaN or an infinity.
        in_backward_solve: It is an adjoint's solve from the end time to the start that failed.
    """

    place: Place
    message: str
    in_derivative: bool = False
    in_backward_solve: bool = False


@dataclass(frozen=True, kw_only=True)
class Clamped(Evidence):
    """A safe primitive got `count` entries from well outside its domain, the first of which is `value`."""

    place: Place
    function: str
    needs: str
    element: Element
    value: Scalar
    count: int

"""Gradients that are right, and yet say nothing of what a real step will do."""

from collections.abc import Sequence
from dataclasses import dataclass

from .place import Place


@dataclass(frozen=True, kw_only=True)
class Chaos:
    place: Place
    leaves: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class MovingSwitch:
    place: Place
    leaves: Sequence[str]

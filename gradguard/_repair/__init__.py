"""Derivatives at singular points: with strong zeros, and as limits from the points around them."""

from .mend import mended_cotangents, mended_tangents
from .strong import repair_rule, strong_zeros

__all__ = ["mended_cotangents", "mended_tangents", "repair_rule", "strong_zeros"]

"""Scalars as JSON holds them, and as a message shows them."""

import math
from typing import Any


def number(value: Any) -> float | int | str:
    """Convert a scalar to a value that JSON can hold. NaN, infinities and complex numbers become text."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, complex):
        return f"{value:.6g}"
    if isinstance(value, int):
        return int(value)
    return float(value) if math.isfinite(value) else str(float(value))


def show(value: Any, digits: int = 4) -> str:
    """Format a scalar for a message, with `digits` significant digits: "0.3333", "2.0", "NaN"."""
    value = value if isinstance(value, str) else number(value)
    if isinstance(value, float):
        text = f"{value:.{digits}g}"
        # arccos(1.0000001) is NaN, and a message that said "arccos got 1.0" would not explain that.
        if abs(float(text)) == 1 and abs(value) != 1:
            text = f"{value:.9g}"
        return text if any(mark in text for mark in ".e") else text + ".0"
    return "NaN" if value == "nan" else str(value)

"""Messages for a watched run whose state was unsound when it came in."""

import math
from typing import Any

from ..enums import Kind, Severity
from ..evidence.origin import InfiniteMoments, UnsoundState
from ..finding import Finding
from ..phrases import at, listed
from ..scalars import number, show
from .dispatch import to_finding


@to_finding.register
def infinite_moments(found: InfiniteMoments) -> Finding:
    names = [leaf.name for leaf in found.leaves]
    cause = (
        f"The step takes a root or a logarithm of {listed(names)}, and stays finite. But an optimizer that divides by "
        "an infinite second moment never moves that parameter again."
    )
    details = {"step": found.step, "origin": stored(found) | {"examples": [], "text": text(found)}}
    title = f"Step {found.step}: Inf in {listed(names)}"
    return Finding(Kind.NONFINITE, cause, advice(found), Severity.WARNING, title, leaves=names, details=details)


def stored(origin: UnsoundState | InfiniteMoments) -> dict[str, Any]:
    """The keys that it has in `details["origin"]`."""
    first, names = origin.leaves[0], [leaf.name for leaf in origin.leaves]
    entry = {"element": list(first.element), "value": number(first.value)}
    return {"kind": "state", "step": origin.step, "leaves": names, **entry}


def text(origin: UnsoundState | InfiniteMoments) -> str:
    first, *others = origin.leaves
    value = first.value if isinstance(first.value, int) else show(first.value, 3)
    entry = f"{first.name} is {value}{at(first.element)}"
    sentences = [f"The state came in unsound at step {origin.step}: {entry}."]
    if math.isfinite(first.value):
        sentences.append("It shouldn't be negative, since it goes into a root, a logarithm or a power.")
    if first.unsound > 1:
        sentences.append(f"{first.unsound:,} of its {first.size:,} entries are unsound.")
    if others:
        sentences.append(f"{listed([leaf.name for leaf in others])} came in unsound too.")
    return " ".join(sentences)


def advice(origin: UnsoundState | InfiniteMoments) -> str:
    return (
        f"Look at how {origin.leaves[0].name} was made or restored. A checkpoint may have been saved after a fault, or "
        "its leaves may have been loaded in another order."
    )

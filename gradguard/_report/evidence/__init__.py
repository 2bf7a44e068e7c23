"""What a diagnosis has established, as typed data. `messages/` turns each of these into a `Finding`.

A diagnosis composes no sentence. For `jnp.sqrt(x)` at 0 it hands over, roughly:

    NonFinite(Symptom("Inf", leaves=["x"]), Made(Place("jnp.sqrt", frames), Phase.BACKWARD, "sqrt", ...))

Sentences that belong to one operation, such as why a logarithm fails, come from the registry in `_ops`, and pass
through here as text. Nothing here refers to a jaxpr, so evidence can be copied and pickled with its report.
"""

from .checks import Clamped, FailedCheck, GaveUp
from .misleading import Chaos, MovingSwitch
from .nonfinite import (
    CameIn,
    Conversion,
    Made,
    NonFinite,
    Operands,
    PathStep,
    ReturnedConstant,
    Spread,
    Standing,
    Symptom,
)
from .origin import RunFault
from .place import Element, Evidence, Place, Range, Scalar
from .precision import Inaccurate
from .scale import Cancelled, Float16Overflow, Float16Underflow, LargeGradient, Saturated, Trend
from .unlocated import Flagged, NanInput, NotLocated, SeenNonFinite, Unfinished
from .wrong import Mistake, NotConfirmed, Pattern, Slopes, WrongGradient, WrongRule, WrongSolve
from .zero import ZeroGradient, ZeroReason

__all__ = [
    "CameIn",
    "Cancelled",
    "Chaos",
    "Clamped",
    "Conversion",
    "Element",
    "Evidence",
    "FailedCheck",
    "Flagged",
    "Float16Overflow",
    "Float16Underflow",
    "GaveUp",
    "Inaccurate",
    "LargeGradient",
    "Made",
    "Mistake",
    "MovingSwitch",
    "NanInput",
    "NonFinite",
    "NotConfirmed",
    "NotLocated",
    "Operands",
    "PathStep",
    "Pattern",
    "Place",
    "Range",
    "ReturnedConstant",
    "RunFault",
    "Saturated",
    "Scalar",
    "SeenNonFinite",
    "Slopes",
    "Spread",
    "Standing",
    "Symptom",
    "Trend",
    "Unfinished",
    "WrongGradient",
    "WrongRule",
    "WrongSolve",
    "ZeroGradient",
    "ZeroReason",
]

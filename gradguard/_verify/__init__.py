"""Derivatives compared with 64-bit finite differences, and with their own values in 64 bits."""

from .accuracy import Accuracy
from .api import verify_grad, verify_jacobian
from .problem import deliberate_sites
from .result import Code, LeafCheck, Verification
from .verdicts import accuracy_without_jit, verify_formula, verify_gradients, verify_traced, verify_values

__all__ = [
    "Accuracy",
    "Code",
    "LeafCheck",
    "Verification",
    "accuracy_without_jit",
    "deliberate_sites",
    "verify_formula",
    "verify_grad",
    "verify_gradients",
    "verify_jacobian",
    "verify_traced",
    "verify_values",
]

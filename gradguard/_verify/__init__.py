"""Derivatives compared with 64-bit finite differences."""

from .api import verify_grad, verify_jacobian, verify_traced
from .problem import deliberate_sites
from .result import Code, LeafCheck, Verification

__all__ = ["Code", "LeafCheck", "Verification", "deliberate_sites", "verify_grad", "verify_jacobian", "verify_traced"]

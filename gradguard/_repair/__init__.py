"""Derivatives in which zero times anything is zero."""

from .strong import OWN_RULES, repaired_jvp, repaired_vjp, strong_zeros

__all__ = ["OWN_RULES", "repaired_jvp", "repaired_vjp", "strong_zeros"]

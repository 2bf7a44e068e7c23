"""Derivatives in which zero times anything is zero."""

from .strong import repair_rule, repaired_jvp, repaired_vjp, strong_zeros

__all__ = ["repair_rule", "repaired_jvp", "repaired_vjp", "strong_zeros"]

"""The public names that start a diagnosis. A program that only checks its steps doesn't load them."""

from .._audit import Setup, Sweep, audit, sweep
from .._transforms.explain import explain, gradient_flow

__all__ = ["Setup", "Sweep", "audit", "explain", "gradient_flow", "sweep"]

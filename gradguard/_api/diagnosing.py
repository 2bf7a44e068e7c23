"""The public names that start a diagnosis. A program that only checks its steps doesn't load them."""

from .._audit import Setup, Sweep, SweepClass, audit, sweep
from .._transforms.explain import explain, gradient_flow
from .._transforms.simulate import simulate_precision

__all__ = ["Setup", "Sweep", "SweepClass", "audit", "explain", "gradient_flow", "simulate_precision", "sweep"]

"""Before a run: the audit of a model, and sweeps over a function's inputs."""

from .audit import audit
from .setup import Setup
from .sweep import Sweep, SweepClass, sweep

__all__ = ["Setup", "Sweep", "SweepClass", "audit", "sweep"]

"""For long runs: the optax guard, the monitor and probes."""

from .guard import GuardState, guard
from .monitor import monitor
from .probe import probe

__all__ = ["GuardState", "guard", "monitor", "probe"]

"""For long runs: the optax guard, the monitor and probes."""

from .guard import GuardState, guard
from .monitor import MonitorState, monitor
from .probe import probe
from .records import Record

__all__ = ["GuardState", "MonitorState", "Record", "guard", "monitor", "probe"]

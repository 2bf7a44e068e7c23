"""For long runs: the flight recorder, the optax guard, the monitor and probes."""

from .guard import GuardState, guard
from .monitor import MonitorState, monitor
from .probe import probe
from .records import Record
from .watch import WatchedStep, watch

__all__ = ["GuardState", "MonitorState", "Record", "WatchedStep", "guard", "monitor", "probe", "watch"]

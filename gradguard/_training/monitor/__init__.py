"""`gg.monitor`. A pickled optimizer state finds `MonitorState` by this package's name, so both have to stay."""

from .transform import MonitorState, monitor

__all__ = ["MonitorState", "monitor"]

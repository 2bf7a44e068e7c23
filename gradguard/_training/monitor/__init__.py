"""`gg.monitor`.

Pickles from earlier releases look for `MonitorState` in this package, so it must stay exported here.
"""

from .transform import MonitorState, monitor

__all__ = ["MonitorState", "monitor"]

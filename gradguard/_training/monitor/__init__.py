"""`gg.monitor`, in `transform.py`.

In a recorded step, `alarm.py` sends the statistics of `measures.py` (or, on a mesh, `sharded.py`) to the host. There
`record_keys.py` names them, `trends.py` warns of gradients that die or grow, and `frozen.py` of leaves that never move.

Pickled checkpoints look for `MonitorState` in this package, so it must stay exported here.
"""

from .transform import MonitorState, monitor

__all__ = ["MonitorState", "monitor"]

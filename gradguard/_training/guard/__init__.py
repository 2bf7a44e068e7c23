"""`gg.guard`, in `transform.py`.

`inner_step.py` runs the wrapped optimizer, and `step_results.py` lists its results that must be finite. `skip_log.py`
logs skipped steps, and `skip_alarm.py` reports too many in a row.

Pickled checkpoints look for `GuardState` in this package, so it must stay exported here.
"""

from .transform import GuardState, guard

__all__ = ["GuardState", "guard"]

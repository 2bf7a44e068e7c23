"""`gg.guard`. Pickles from earlier releases look for `GuardState` in this package, so it must stay exported here."""

from .transform import GuardState, guard

__all__ = ["GuardState", "guard"]

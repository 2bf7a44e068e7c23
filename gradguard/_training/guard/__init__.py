"""`gg.guard`. A pickled optimizer state finds `GuardState` by this package's name, so both have to stay."""

from .transform import GuardState, guard

__all__ = ["GuardState", "guard"]

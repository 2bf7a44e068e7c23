"""What gradguard knows about each operation, in one registry.

The algorithms elsewhere ask it, and hold no list of primitives or functions themselves. The entries are in
`primitives.py`, `jax_functions.py` and `libraries.py`; `gradguard.extend` adds others.
"""

from . import jax_functions, libraries, primitives
from .operation import Cause, Operation, Overflow, Remedy, Trait
from .registry import Match, called, for_gradient, has_trait, matches, of_callee, of_primitive, register, suspicion
from .replacements import as_rule

__all__ = [
    "Cause",
    "Match",
    "Operation",
    "Overflow",
    "Remedy",
    "Trait",
    "as_rule",
    "called",
    "for_gradient",
    "has_trait",
    "matches",
    "of_callee",
    "of_primitive",
    "register",
    "suspicion",
]

for _table in (primitives, jax_functions, libraries):
    for _keys, _operation in _table.ENTRIES:
        for _key in _keys:
            register(_key, _operation)

"""The registry: what gradguard knows about each primitive and library function, such as why it can give a NaN.

`operation.py` has the fields of an entry. The entries are in `primitives.py`, `jax_functions.py`, `libraries.py` and
`solvers.py`, and `gradguard.extend` adds others.

`registry.py` finds the entries for an equation. Fixes draw on `forms.py` and `stable_functions.py` to edit the source,
and on `replacements.py` and `qr.py` to replace a primitive.
"""

from . import jax_functions, libraries, primitives, solvers
from .operation import Cause, Operation, Overflow, Remedy, Residual, Trait
from .registry import (
    Match,
    called,
    for_gradient,
    has_trait,
    is_inside,
    matches,
    of_callee,
    of_primitive,
    register,
    residual_of,
    suspicion,
)
from .replacements import as_rule

__all__ = [
    "Cause",
    "Match",
    "Operation",
    "Overflow",
    "Remedy",
    "Residual",
    "Trait",
    "as_rule",
    "called",
    "for_gradient",
    "has_trait",
    "is_built_in",
    "is_inside",
    "matches",
    "of_callee",
    "of_primitive",
    "register",
    "residual_of",
    "suspicion",
]

_BUILT_IN = [*primitives.ENTRIES, *jax_functions.ENTRIES, *libraries.ENTRIES, *solvers.ENTRIES]

for _keys, _operation in _BUILT_IN:
    for _key in _keys:
        register(_key, _operation)


def is_built_in(remedy: Remedy) -> bool:
    return any(operation.remedy is remedy for _, operation in _BUILT_IN)

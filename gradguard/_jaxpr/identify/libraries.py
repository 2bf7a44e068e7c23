"""The lines inside installed packages that lie between the user's line and an equation.

For the root in `optax.global_norm(tree)`, the user's frames are those of the call, and these are the library's:

    optax/tree_utils/_tree_math.py:191 in tree_norm
    optax/_src/linear_algebra.py:44 in global_norm

JAX's own core is left out. Its functions are the operations that a report speaks of.
"""

import functools
import itertools
import os
import types
from typing import Any, NamedTuple

from ..._jax.tracebacks import boundary, raw_frames
from ..._report import Frame
from ..._source import frames
from ..sites import Site

# These pass a call on or spell out an operator. The line that uses one says more than any line in it.
_PLUMBING = tuple(
    os.sep + os.path.join(*path.split("/"))
    for path in """jaxtyping/ beartype/ typeguard/ equinox/internal/ equinox/_jit.py equinox/_ad.py equinox/_errors.py
    equinox/_module/ equinox/_make_jaxpr.py equinox/_vmap_pmap.py flax/linen/module.py flax/core/ flax/nnx/transforms/
    haiku/_src/module.py keras/src/backend/ keras/src/ops/ keras/src/utils/traceback_utils.py""".split()
)
_VMAP = "vmap_f"  # the function that `jax.vmap` returns


class _Call(NamedTuple):
    traceback: Any
    code: types.CodeType
    instruction: int


def _calls_inside(site: Site) -> list[_Call]:
    """The stack of an equation, from the innermost call up to the user's line, without that."""
    calls = []
    for enclosing in site.lineage:
        for code, instruction in raw_frames(enclosing.traceback):
            if code is boundary.__code__:
                break
            calls.append(_Call(enclosing.traceback, code, instruction))
    if not site.frames:
        return calls
    stack = [(call.code.co_filename, call.code.co_firstlineno, call.code.co_name) for call in calls]
    return calls[: frames.library_depth(stack)]


@functools.lru_cache(maxsize=4096)
def _is_library(file: str) -> bool:
    is_plumbing = any(part in file for part in _PLUMBING)
    return frames.package_of(file) is not None and not frames.is_builtin(file) and not is_plumbing


def library_frames(site: Site) -> list[Frame]:
    """Innermost first. There are none for an operation that the user's line asks of JAX itself."""
    calls = [call for call in _calls_inside(site) if _is_library(call.code.co_filename)]
    return [frames.frame_at(*call) for call in calls]


def own_vmaps(site: Site) -> int:
    """How many of the vmaps around an equation a library has applied for its own ends, as MJX does to its contacts.

    Those of a framework don't count, since it may be applying them for the user.
    """
    codes = [call.code for call in _calls_inside(site)]
    codes = [code for code in codes if code.co_name == _VMAP or _is_library(code.co_filename)]
    callers = [caller for code, caller in itertools.pairwise(codes) if code.co_name == _VMAP]
    return sum(frames.authorship(caller.co_filename) == frames.INSTALLED for caller in callers)

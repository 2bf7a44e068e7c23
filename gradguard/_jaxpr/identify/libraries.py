"""The lines inside installed packages that lie between the user's line and an equation.

For the root in `optax.global_norm(tree)`, the user's frames are those of the call, and these are the library's:

    optax/tree_utils/_tree_math.py:191 in tree_norm
    optax/_src/linear_algebra.py:44 in global_norm

JAX's own core is left out. Its functions are the operations that a report speaks of.
"""

import functools
import itertools
import types
from typing import Any, NamedTuple

from ..._jax.library_files import is_plumbing
from ..._jax.source_files import is_vmapped_function
from ..._jax.tracebacks import own_frames
from ..._report import Frame
from ..._source import frames
from ..._source.files import INSTALLED, authorship, is_builtin, package_of
from ..sites import Site


class _StackFrame(NamedTuple):
    traceback: Any
    code: types.CodeType
    instruction: int


def _calls_inside(site: Site) -> list[_StackFrame]:
    """The stack of an equation, from the innermost call up to the user's line, which is left out."""
    tracebacks = [enclosing.traceback for enclosing in site.lineage]
    calls = [_StackFrame(traceback, *frame) for traceback in tracebacks for frame in own_frames(traceback)]
    if not site.frames:
        return calls
    stack = [(call.code.co_filename, call.code.co_firstlineno, call.code.co_name) for call in calls]
    return calls[: frames.library_depth(stack)]


@functools.lru_cache(maxsize=4096)
def _is_library(file: str) -> bool:
    return package_of(file) is not None and not is_builtin(file) and not is_plumbing(file)


def library_frames(site: Site) -> list[Frame]:
    """The library's frames, innermost first. There are none if the user's line calls JAX itself."""
    calls = [call for call in _calls_inside(site) if _is_library(call.code.co_filename)]
    return [frames.frame_at(*call) for call in calls]


def own_vmaps(site: Site) -> int:
    """How many of the vmaps around an equation a library has applied for its own ends, as MJX does to its contacts.

    A framework's vmaps don't count, since it may be applying them for the user.
    """
    codes = [call.code for call in _calls_inside(site)]
    codes = [code for code in codes if is_vmapped_function(code) or _is_library(code.co_filename)]
    callers = [caller for code, caller in itertools.pairwise(codes) if is_vmapped_function(code)]
    return sum(authorship(caller.co_filename) == INSTALLED for caller in callers)

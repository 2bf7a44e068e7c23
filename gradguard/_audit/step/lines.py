"""Which of the user's lines to show for an operation. It is not always the innermost one."""

import types
from collections.abc import Callable, Collection, Sequence

from ..._jax.hijax import CUSTOM_CALLS
from ..._jax.source_files import is_jax
from ..._jax.tracebacks import own_frames
from ..._jaxpr.identify.functions import stack
from ..._jaxpr.sites import Site
from ..._report import Frame
from ..._source.frames import frame_at

_CUSTOM_VJP = ("custom_vjp.__call__", *(name for name in CUSTOM_CALLS if "vjp" in name))
_CUSTOM = ("custom_jvp.__call__", *_CUSTOM_VJP, *CUSTOM_CALLS)
_NOT_OPTIMIZERS = ("apply_updates", "incremental_update", "periodic_update")


def derivative_call(site: Site) -> Sequence[Frame]:
    """The user's stack at the `jax.grad` that a site is under."""
    return _calling(site, lambda code: code.co_name in ("vjp", "_vjp")) or site.frames[-1:]


def custom_call(site: Site, only_vjp: bool = False) -> Sequence[Frame]:
    """The user's stack at the call of the function with a custom derivative that a site is part of, if there is one."""
    return _calling(site, lambda code: code.co_qualname in (_CUSTOM_VJP if only_vjp else _CUSTOM))


def _calling(site: Site, is_wanted: Callable[[types.CodeType], bool]) -> Sequence[Frame]:
    """The part of a site's frames that lies outside the outermost call of some function of JAX's."""
    calls = [(outer.traceback, *call) for outer in site.lineage for call in own_frames(outer.traceback)]
    wanted = [i for i, (_, code, _) in enumerate(calls) if is_jax(code.co_filename) and is_wanted(code)]
    for call in calls[wanted[-1] :] if wanted else ():
        if (frame := frame_at(*call)) in site.frames:
            return site.frames[site.frames.index(frame) :]
    return ()


def inside(site: Site, outer: Site) -> Sequence[Frame]:
    """The user's stack at the line in the body of a loop or a `shard_map` that leads to a site."""
    return site.frames[-len(outer.frames) - 1 :]


def is_in_optimizer(site: Site) -> bool:
    """Whether a site is in the `update` of one of Optax's optimizers, or of those in JAX's example libraries."""
    for function in stack(site):
        is_library = function.is_from("optax") or function.is_from("example_libraries")
        if is_library and "update" in function.name and function.name not in _NOT_OPTIMIZERS:
            return True
    return False


def is_collective(site: Site, names: Collection[str] = ("psum", "pmean", "psum_scatter", "all_gather")) -> bool:
    return any(is_jax(function.file) and function.name in names for function in stack(site))

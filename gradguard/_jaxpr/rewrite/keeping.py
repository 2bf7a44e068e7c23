"""Keeping a user's check in a program that uses none of the values which pass through it.

JAX drops an operation whose results are unused, unless it has an effect. But an effect takes `jit` off its fast path,
and makes `jax.checkpoint` store the operation's results. So a check passes one more value, a marker, to an operation
that has the effect and no results. When JAX removes dead code, that operation gives up its effect, and the check takes
it over only if the marker is all that is used of it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import batching, mlir

from ..._jax import primitives
from ..._jax.primitives import register_dce_rule
from .side_effects import PASS_THROUGH

EFFECT = jax.debug.DebugEffect()  # JAX allows this kind in all control flow

_keep = core.Primitive(PASS_THROUGH + "keep")
_keep.multiple_results = True
_keep.def_impl(lambda marker: [])
_keep.def_effectful_abstract_eval(lambda marker: ([], {EFFECT}))
mlir.register_lowering(_keep, lambda ctx, marker: [])
batching.primitive_batchers[_keep] = lambda args, dims: (_keep.bind(*args), [])
primitives.register(_keep, lambda: 0)
register_dce_rule(_keep, lambda used, eqn: ([True], eqn.replace(effects=set())))


def keep(marker: Any) -> None:
    """Keep the operation that this boolean has passed through, even if its other results are unused."""
    _keep.bind(marker)


def register(primitive: core.Primitive, has_marker: Callable[..., bool]) -> None:
    """Let a primitive that returns its first `count` operands be kept by `keep`.

    Args:
        has_marker: Says from its parameters whether the last of those operands is a marker.
    """

    def dce_rule(used: Sequence[bool], eqn: core.JaxprEqn) -> tuple[list[bool], core.JaxprEqn | None]:
        if not any(used):
            return [False] * len(eqn.invars), None
        is_bare = has_marker(**eqn.params) and sum(used) == 1 and used[eqn.params["count"] - 1]
        return [True] * len(eqn.invars), eqn.replace(effects={EFFECT}) if is_bare else eqn

    register_dce_rule(primitive, dce_rule)

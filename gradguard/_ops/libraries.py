"""Entries for functions of other libraries, and for gradguard's own safe primitives."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from .._report.evidence.zero import ZeroReason
from .._safe import backward, elementwise, linalg, softmax
from .jax_functions import whatever_the_operand
from .operation import Cause, Clamp, Entries, Named, Operation, Trait

_DENSITY_AT_EDGE = "A value or a parameter is at or past the edge of its range, where the log-density is not finite"
_CHECK_SUPPORT = "Keep the data strictly inside the distribution's support, and its parameters inside their ranges."

_OTHERS: Entries = [
    (["nondifferentiable_backward"], Operation(traits=Trait.REFUSES_COTANGENTS)),  # Equinox's
    (
        [Named("log_prob"), Named("logpdf"), Named("logpmf")],
        Operation(
            domain=[Cause(_DENSITY_AT_EDGE, _CHECK_SUPPORT, primitive) for primitive in (lax.log_p, lax.log1p_p)],
            infinity=Cause("The argument is outside its support, or a parameter outside its range", _CHECK_SUPPORT),
        ),
    ),
    (
        [Named("diffeqsolve", "diffrax")],
        Operation(
            infinity=Cause(
                "It fills the times that it didn't reach with inf",
                "Check the solution's result and max_steps, and mask what was not saved.",
            )
        ),
    ),
]

# A safe primitive is there to absorb rounding, so it is silent this close to its domain. That is about one rounding
# in float16, near 1. A cosine is a quotient of long sums, and gets ten times as much.
_SLACK = 1e-3
_COSINE_SLACK = 10 * _SLACK


def _clamps(needs: str, is_far_outside: Callable[..., jax.Array], operand: int = 0) -> Operation:
    return Operation(clamp=Clamp(needs, is_far_outside, operand), flat=ZeroReason.CLIP)


_SAFE: Entries = [
    ([elementwise._log, elementwise._rsqrt], _clamps("x > 0", lambda x, eps: x < -_SLACK)),
    ([elementwise._log1p], _clamps("x > -1", lambda x, eps: x < -1 - _SLACK)),
    ([elementwise._sqrt], _clamps("x >= 0", lambda x, eps: x < -_SLACK)),
    ([elementwise._exp], _clamps("exp(x) fits the dtype", lambda x: x > math.log(jnp.finfo(x.dtype).max))),
    (
        [elementwise._divide],
        _clamps("y != 0", lambda x, y, eps: (y == 0) & (eps == 0) & (jnp.abs(x) > _SLACK), operand=1),
    ),
    (
        [elementwise._power],
        _clamps("x >= 0 under a fractional exponent", lambda x, y, eps: (x < -_SLACK) & (y != jnp.floor(y))),
    ),
    ([elementwise._arcsin, elementwise._arccos], _clamps("|x| <= 1", lambda x, eps: jnp.abs(x) > 1 + _COSINE_SLACK)),
    ([elementwise._arctanh], _clamps("|x| < 1", lambda x, eps: jnp.abs(x) > 1 + _COSINE_SLACK)),
    ([elementwise._arccosh], _clamps("x >= 1", lambda x, eps: x < 1 - _COSINE_SLACK)),
    ([elementwise._xlogy], _clamps("y > 0", lambda x, y, eps: (y < -_SLACK) & (x != 0), operand=1)),
    (
        [softmax.safe_softmax, softmax.safe_log_softmax],
        Operation(flat=ZeroReason.SATURATION, is_solved=whatever_the_operand, traits=Trait.NORMALISES),
    ),
    ([softmax.safe_logsumexp], Operation(flat=ZeroReason.SATURATION, is_solved=whatever_the_operand)),
    ([linalg.safe_eigh, linalg.safe_svd], Operation(traits=Trait.MOVES_TIES)),
    ([backward.changed_gradient], Operation(deliberate="gradient clipping or scaling")),
]

ENTRIES: Entries = [*_OTHERS, *_SAFE]

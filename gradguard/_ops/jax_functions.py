"""Entries for functions of JAX's that mean more than their primitives do.

`jax.scipy` is slow to import, so its functions are given by name.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._report.evidence.zero import ZeroReason
from .._safe import elementwise, softmax
from .operation import Cause, Entries, Measured, Named, Operation, Remedy, Trait
from .primitives import LOG_DOMAIN, NOT_DEFINITE, OUT_OF_DOMAIN, SINGULAR_MATRIX, is_margin
from .replacements import on_reals, saturating

_SAFE_SQRT = {lax.sqrt_p: on_reals(elementwise.safe_sqrt)}
_SAFE_DIV = {lax.div_p: on_reals(elementwise.safe_divide)}
_SAFE_LOG = {lax.log_p: on_reals(elementwise.safe_log)}
_ROOT_AT_ZERO = "the root inside has an infinite slope at 0"
_UNDER_THE_ROOT = "If that can happen, take the root yourself, with a small constant added to the squares under it."
_NORM_AT_ZERO = "A norm has no slope at the zero vector"


def _in_jax(*names: str) -> list[Named]:
    return [Named(name, "jax") for name in names]


def _is_zero(x: Any, *others: Any) -> bool:
    return x == 0


def whatever_the_operand(program: Measured, slot: int) -> bool:
    return True


def _softmax(safe_function: Callable[..., jax.Array]) -> Operation:
    text, advice = (
        "Every entry of a row is -inf, as when all are masked",
        "Leave at least one entry of each row unmasked.",
    )
    empty_row = [
        Cause(text, advice, lax.sub_p, when=lambda x, largest: largest == -jnp.inf),
        Cause(text, advice, lax.div_p, when=lambda power, total: total == 0),
        Cause(text, advice, lax.log_p, when=_is_zero),
    ]
    shifts = {primitive: saturating(primitive) for primitive in (lax.reduce_max_p, lax.sub_p)}
    return Operation(
        domain=empty_row,
        singular=empty_row,
        remedy=Remedy(f"gg.{safe_function.__name__}", shifts | _SAFE_DIV | _SAFE_LOG),
        flat=ZeroReason.SATURATION,
        inner=["exp"],
        is_solved=whatever_the_operand,  # a cross-entropy of exactly 0
        traits=Trait.SUBTRACTS_ITS_MAXIMUM,
    )


_SINGULAR: Entries = [
    ([jax.nn.softmax, *_in_jax("softmax")], _softmax(softmax.safe_softmax)),
    ([jax.nn.log_softmax, *_in_jax("log_softmax")], _softmax(softmax.safe_log_softmax)),
    ([jax.nn.logsumexp], _softmax(softmax.safe_logsumexp)),
    (
        [jnp.linalg.norm],
        Operation(
            singular=[
                Cause(f"{_NORM_AT_ZERO}: {_ROOT_AT_ZERO}", _UNDER_THE_ROOT, lax.sqrt_p),
                Cause(_NORM_AT_ZERO, _UNDER_THE_ROOT, lax.pow_p),
            ],
            remedy=Remedy("gg.safe_norm", _SAFE_SQRT | {lax.pow_p: on_reals(elementwise.safe_power)}),
        ),
    ),
    (
        [jnp.std],
        Operation(
            singular=[Cause(f"The entries are all equal: {_ROOT_AT_ZERO}", _UNDER_THE_ROOT, lax.sqrt_p)],
            remedy=Remedy("gg.safe_std", _SAFE_SQRT),
        ),
    ),
    ([jnp.hypot], Operation(remedy=Remedy("gg.safe_hypot", _SAFE_SQRT | _SAFE_DIV))),
    (
        _in_jax("xlogy"),
        Operation(
            domain=[Cause(LOG_DOMAIN, OUT_OF_DOMAIN, lax.log_p)], remedy=Remedy("gg.safe_xlogy", _SAFE_LOG | _SAFE_DIV)
        ),
    ),
    ([jnp.linalg.eigh, jnp.linalg.svd, jnp.take], Operation(traits=Trait.IS_ITS_PRIMITIVE)),
]

# Unlike the infinity of a mask, these are not something that the user chose.
_INFINITIES: Entries = [
    (
        _in_jax("ndtri", "ppf"),
        Operation(infinity=Cause("It is finite only strictly between 0 and 1", OUT_OF_DOMAIN)),
    ),
    (
        _in_jax("entr", "kl_div", "rel_entr"),
        Operation(infinity=Cause("It is finite only for arguments above 0, and at some that are 0", OUT_OF_DOMAIN)),
    ),
    (
        [jax.ops.segment_max, jax.ops.segment_min],
        Operation(
            infinity=Cause(
                "That segment is empty", "Replace the results for empty segments, with jnp.where on their counts."
            )
        ),
    ),
    (
        _in_jax("expm"),
        Operation(
            infinity=Cause(
                "A matrix with so large a norm needs more squarings than max_squarings allows, and expm returns NaN",
                "Raise max_squarings, or scale the matrix down.",
            )
        ),
    ),
    ([jnp.linalg.slogdet], Operation(infinity=SINGULAR_MATRIX)),
    (_in_jax("cholesky"), Operation(infinity=NOT_DEFINITE, traits=Trait.IS_ITS_PRIMITIVE)),
]

_ZERO_GRADIENTS: Entries = [
    ([jax.nn.relu, jax.nn.relu6], Operation(flat=ZeroReason.DEAD_RELU, is_solved=is_margin, activation="relu")),
    ([jax.nn.relu6], Operation(flat_from=6.0)),
    ([jax.nn.softplus, jax.nn.log_sigmoid, *_in_jax("logaddexp")], Operation(flat=ZeroReason.SATURATION)),
    ([jnp.clip], Operation(flat=ZeroReason.CLIP, inner=["max", "min"])),
    ([jax.nn.hard_tanh], Operation(flat=ZeroReason.CLIP, inner=["select_n"])),
]

_WITH_TRAIT: Entries = [
    ([jax.nn.softmax, jax.nn.log_softmax, *_in_jax("softmax", "log_softmax")], Operation(traits=Trait.NORMALISES)),
    ([jax.nn.dot_product_attention], Operation(traits=Trait.SUBTRACTS_ITS_MAXIMUM)),
    (
        [jnp.where, jnp.select, jnp.piecewise, lax.select, lax.select_n, lax.cond, lax.switch],
        Operation(traits=Trait.CHOOSES),
    ),
    (
        [jnp.array, jnp.asarray, jnp.full, jnp.full_like, jnp.pad, jnp.select, jnp.where, *_in_jax("set")],
        Operation(traits=Trait.COPIES_CONSTANTS),
    ),
]

_OPTIONS: Entries = [
    # Each squaring doubles the norm that it can take, and costs a product of matrices.
    (_in_jax("expm"), Operation(options=[("max_squarings", 32), ("max_squarings", 64)])),
]

ENTRIES: Entries = [*_SINGULAR, *_OPTIONS, *_INFINITIES, *_ZERO_GRADIENTS, *_WITH_TRAIT]

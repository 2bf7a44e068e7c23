"""Entries for JAX's primitives. A primitive may have several rows, which add up to its entry."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from .._jaxpr.sites import MOVES, PRODUCTS, STEPS
from .._report.evidence.place import Scalar
from .._report.evidence.zero import ZeroReason
from .._safe import elementwise
from . import replacements
from .operation import Cause, Entries, Measured, Operation, Overflow, Remedy, Trait
from .qr import qr

STAY_INSIDE = "Keep the operand inside the domain."
STAY_AWAY = "Keep the operand away from this point, or handle it apart."
_REGULARISE = "Check the matrix's conditioning, and add a small multiple of the identity or a regulariser."
_AVOID_EXP = "Use a form that doesn't overflow, such as jax.nn.softplus, sigmoid or logsumexp, or rescale the input."
_HANDLE_ZERO = "Keep the divisor away from 0."
_HANDLE_BOTH_ZERO = "Handle the case in which both are 0: use the limit there, if the quotient has one."
_CORRECT_INDEX = "Correct the index. If it marks an entry to ignore, put a valid one in its place, and mask the result."
_FROM_LOGITS = "Keep the operand above 0. If it is a probability, use jax.nn.log_softmax or log_sigmoid on its logits."

LOG_DOMAIN = "The logarithm is finite only above 0"
SINGULAR_MATRIX = Cause("The matrix is singular", _REGULARISE)
NOT_DEFINITE = Cause("The matrix is not positive definite", _REGULARISE)
_NOT_DECOMPOSED = "The decomposition failed"
_STEEP = Cause("Its slope there is infinite", STAY_AWAY)


def _use(function: Callable[..., jax.Array], primitive: Primitive) -> Remedy:
    return Remedy(f"gg.{function.__name__}", {primitive: replacements.on_reals(function)})


def _restricted(why: str, remedy: Remedy | None = None) -> Operation:
    """A function of one operand whose domain ends, with an infinite slope at its edge."""
    return Operation(domain=[Cause(why, STAY_INSIDE)], singular=[_STEEP], remedy=remedy)


def _always(operands: Sequence[Scalar], result: Scalar) -> bool:
    return True


def _unless_zero(position: int) -> Callable[[Sequence[Scalar], Scalar], bool]:
    """An infinite result is an overflow, unless this operand is at the pole."""
    return lambda operands, result: bool(operands[position] != 0 and np.isinf(result))


def is_margin(program: Measured, slot: int) -> bool:
    """Whether a value is a positive constant less or plus something, as in the hinge loss `relu(1 - score)`."""
    graph = program.graph
    maker = graph.origin(slot, MOVES)
    if maker is None or maker.name not in ("add", "sub"):
        return False
    positive_terms = maker.ins if maker.name == "add" else maker.ins[:1]
    for term in positive_terms:
        if term in graph.constants and (extent := program.extent(term)) and extent[0] > 0:
            return True
    return False


# Where values and slopes stop being finite. If one expression holds several of these, the earliest row is suspected.
_SINGULAR: Entries = [
    (
        ["eigh"],
        Operation(
            domain=[Cause(_NOT_DECOMPOSED)],
            singular=[Cause("Two eigenvalues are equal, and the derivative of the eigenvectors divides by their gap")],
            remedy=Remedy("gg.safe_eigh", {lax.linalg.eigh_p: replacements.eigh}),
            repair=replacements.eigh,
        ),
    ),
    (
        ["svd"],
        Operation(
            domain=[Cause(_NOT_DECOMPOSED)],
            singular=[Cause("Two singular values are equal or one is zero, and the derivative divides by their gap")],
            remedy=Remedy("gg.safe_svd", {lax.linalg.svd_p: replacements.svd}),
            repair=replacements.svd,
        ),
    ),
    (["cholesky"], Operation(domain=[NOT_DEFINITE], singular=[SINGULAR_MATRIX])),
    (
        ["qr"],
        Operation(
            domain=[Cause(_NOT_DECOMPOSED, _REGULARISE)],
            singular=[Cause("The matrix does not have full rank", _REGULARISE)],
            repair=qr,
        ),
    ),
    (["lu"], Operation(domain=[SINGULAR_MATRIX], singular=[SINGULAR_MATRIX])),
    (
        ["triangular_solve"],
        Operation(
            domain=[Cause("The matrix is singular, so the solve divides by zero", _REGULARISE)],
            singular=[SINGULAR_MATRIX],
            strong_zero=replacements.strong_solve,
        ),
    ),
    (["acos"], _restricted("It is defined only from -1 to 1", _use(elementwise.safe_arccos, lax.acos_p))),
    (["asin"], _restricted("It is defined only from -1 to 1", _use(elementwise.safe_arcsin, lax.asin_p))),
    (
        ["atanh"],
        _restricted("It is finite only strictly between -1 and 1", _use(elementwise.safe_arctanh, lax.atanh_p)),
    ),
    (["acosh"], _restricted("It is defined only from 1 up", _use(elementwise.safe_arccosh, lax.acosh_p))),
    (["erf_inv"], _restricted("It is finite only strictly between -1 and 1")),
    (["lgamma"], _restricted("The gamma function has a pole at 0 and at each negative integer")),
    (["digamma"], _restricted("It has a pole at 0 and at each negative integer")),
    (
        ["atan2"],
        Operation(
            domain=[Cause("It is undefined")],
            singular=[Cause("The angle has no slope at the origin")],
            remedy=_use(elementwise.safe_arctan2, lax.atan2_p),
            repair=replacements.on_reals(elementwise.safe_arctan2),
        ),
    ),
    (
        ["pow"],
        Operation(
            domain=[
                Cause("0 has no negative power", STAY_INSIDE, when=lambda base, exponent: base == 0),
                Cause("A negative number has no real fractional power", STAY_INSIDE),
            ],
            singular=[
                Cause("A power below 1 has an infinite slope at 0", STAY_AWAY, when=lambda base, exponent: base == 0),
                Cause("Its slope is finite only for a positive base of moderate size", STAY_INSIDE),
            ],
            overflows=_unless_zero(0),
            remedy=_use(elementwise.safe_power, lax.pow_p),
            symbol="**",
        ),
    ),
    (["sqrt"], _restricted("A negative number has no real root", _use(elementwise.safe_sqrt, lax.sqrt_p))),
    (["cbrt"], Operation(domain=[Cause("It is undefined")], singular=[Cause(_STEEP.text)])),
    (
        ["log"],
        Operation(
            domain=[
                Cause(LOG_DOMAIN, _FROM_LOGITS, when=lambda x: x == 0),
                Cause(LOG_DOMAIN, STAY_INSIDE),
            ],
            singular=[Cause(_STEEP.text, _FROM_LOGITS, when=lambda x: x == 0), _STEEP],
            remedy=_use(elementwise.safe_log, lax.log_p),
        ),
    ),
    (["log1p"], _restricted("log1p is finite only above -1", _use(elementwise.safe_log1p, lax.log1p_p))),
    (["rsqrt"], _restricted("It is finite only above 0", _use(elementwise.safe_rsqrt, lax.rsqrt_p))),
    (
        ["exp"],
        Operation(
            domain=[Overflow("The result overflows", _AVOID_EXP)],
            singular=[Overflow("Its slope there overflows", _AVOID_EXP)],
            remedy=_use(elementwise.safe_exp, lax.exp_p),
        ),
    ),
    (
        ["div"],
        Operation(
            domain=[
                Cause("That is a division by zero", _HANDLE_BOTH_ZERO, when=lambda dividend, divisor: dividend == 0),
                Cause("That is a division by zero", _HANDLE_ZERO),
            ],
            singular=[Cause("The divisor is so small that the slope is not finite", _HANDLE_ZERO)],
            overflows=_unless_zero(1),
            remedy=_use(elementwise.safe_divide, lax.div_p),
            strong_zero=replacements.strong_div,
            symbol="/",
        ),
    ),
    (
        ["rem"],
        Operation(
            domain=[Cause("That is a division by zero", "Keep the divisor away from 0.")],
            singular=[Cause(_STEEP.text, "Keep the divisor away from 0.")],
        ),
    ),
    (
        ["integer_pow"],
        Operation(
            domain=[Cause("0 has no negative power", STAY_INSIDE)],
            singular=[_STEEP],
            overflows=_unless_zero(0),
            remedy=Remedy("gg.safe_power", {lax.integer_pow_p: replacements.safe_integer_pow}),
        ),
    ),
    (
        ["gather"],
        Operation(domain=[Cause("JAX reads NaN for an index that is out of bounds", _CORRECT_INDEX)]),
    ),
]

_ARITHMETIC: Entries = [
    (["add", "add_any"], Operation(symbol="+")),
    (["sub"], Operation(symbol="-")),
    (["mul"], Operation(symbol="*", strong_zero=replacements.strong_mul)),
    (["dot_general"], Operation(strong_zero=replacements.strong_product(lax.dot_general_p))),
    (["conv_general_dilated"], Operation(strong_zero=replacements.strong_product(lax.conv_general_dilated_p))),
    (
        """add add_any conv_general_dilated convert_element_type cosh cumprod cumsum dot_general exp2 expm1 fft mul
        one_minus_square reduce_prod reduce_sum scatter-add sinh square sub""".split(),
        Operation(overflows=_always),
    ),
]

_ZERO_GRADIENTS: Entries = [
    ("tanh logistic erf erfc atan expm1".split(), Operation(flat=ZeroReason.SATURATION)),
    (["exp", "exp2"], Operation(flat=ZeroReason.UNDERFLOW)),
    (["max", "min", "clamp"], Operation(flat=ZeroReason.CLIP)),
    (["select_n"], Operation(flat=ZeroReason.MASK)),
    (["max", "select_n"], Operation(is_solved=is_margin)),  # either can be a rectifier that is written out
    (
        "dynamic_slice dynamic_update_slice gather reduce_max reduce_min scatter slice split unstack".split(),
        Operation(flat=ZeroReason.DROPPED),
    ),
    (sorted(STEPS), Operation(flat=ZeroReason.ROUNDING)),
    (["argmax", "argmin", "sort", "top_k"], Operation(flat=ZeroReason.ARGMAX)),
    (["stop_gradient"], Operation(flat=ZeroReason.STOP_GRADIENT)),
    (["custom_vjp_call"], Operation(flat=ZeroReason.RULE)),
    (["tanh"], Operation(activation="tanh")),
    (["logistic"], Operation(activation="logistic")),
    # Its derivative is right on average, and is not the slope for a fixed key.
    (["random_gamma"], Operation(deliberate="a rejection sampler")),
]

_WITH_TRAIT = {
    Trait.KEEPS_FINITE: [
        *MOVES - {"convert_element_type", "gather"},
        *"abs logistic max min neg select_n tanh".split(),
    ],
    Trait.PICKS: "clamp max min reduce_max reduce_min".split(),
    Trait.USES_EVERY_ENTRY: (
        "broadcast_in_dim concatenate dot_general reduce_sum reshape rev squeeze stack transpose".split()
    ),
    Trait.FIXED_WIRING: [
        *MOVES,
        *PRODUCTS,
        *"cumsum reduce_max reduce_min reduce_prod reduce_sum reduce_window_sum scatter scatter-add".split(),
    ],
    Trait.SELECTS: ["select_n"],
    Trait.LOOPS_ON_A_TEST: ["while"],
    Trait.IN_SINGULAR_SLOPES: "div integer_pow log mul pow rsqrt".split(),
    Trait.SUMS: "add add_any reduce_sum sub".split(),
    Trait.SCALES: [*PRODUCTS, "div", "mul"],
    Trait.JOINS: "concatenate dynamic_update_slice pad scatter scatter-add stack".split(),
    Trait.SQUASHES: ["erf", "logistic", "tanh"],
}

ENTRIES: Entries = [
    *_SINGULAR,
    *_ARITHMETIC,
    *_ZERO_GRADIENTS,
    *((names, Operation(traits=trait)) for trait, names in _WITH_TRAIT.items()),
]

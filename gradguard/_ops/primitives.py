"""Entries for JAX's primitives. A primitive may have several rows, which add up to its entry."""

from collections.abc import Callable, Sequence
from typing import Any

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

OUT_OF_DOMAIN = "Find out how the operand leaves that range. If it is only by rounding, clip it."
_AT_THE_EDGE = (
    "If the operand can be exactly this, keep it a small margin inside the domain. Or give those entries their result "
    "with a where, and a harmless operand with another."
)
_AT_THE_ORIGIN = "Where both operands are 0, put in another point with a where, and mask the angle."
_WHOLE_EXPONENT = "Write the exponent as a Python int, as in x**2."
_REGULARISE = "Check the matrix's conditioning, and add a small multiple of the identity or a regulariser."
_AVOID_EXP = "Use a form that doesn't overflow, such as jax.nn.softplus, sigmoid or logsumexp, or rescale the input."
_HANDLE_ZERO = "Keep the divisor away from 0."
_HANDLE_BOTH_ZERO = "Handle the case in which both are 0: use the limit there, if the quotient has one."
_CORRECT_INDEX = "Correct the index. If it marks an entry to ignore, put a valid one in its place, and mask the result."
_FROM_LOGITS = "Keep the operand above 0. If it is a probability, use jax.nn.log_softmax or log_sigmoid on its logits."

LOG_DOMAIN = "The logarithm is finite only above 0"
SINGULAR_MATRIX = Cause("The matrix is singular", _REGULARISE)
NOT_DEFINITE = Cause("The matrix is not positive definite", _REGULARISE)
_REPEATED = "If the result is a function of the matrix, compute it without the vectors. Or perturb the matrix a little."
_NO_REAL_POWER = "A negative number has no real fractional power"
_NOT_DECOMPOSED = "The decomposition failed"
_STEEP = "Its slope there is infinite"
# The last of the causes for an elementwise operation. Like the others, it holds only if the operands are known.
_DERIVATIVE_OVERFLOWS = Overflow(
    "Its derivative there overflows",
    "Rescale the operand, keep it further from the singular point, or use a wider dtype.",
    when=lambda *operands: True,
)


def _use(function: Callable[..., jax.Array], primitive: Primitive) -> Remedy:
    return Remedy(f"gg.{function.__name__}", {primitive: replacements.on_reals(function)})


def _restricted(
    why: str, is_edge: Callable[[Any], Any], is_outside: Callable[[Any], Any], remedy: Remedy | None = None
) -> Operation:
    """A function of one operand whose domain ends, with an infinite slope at its edge."""
    singular = [Cause(_STEEP, _AT_THE_EDGE, when=is_edge), Cause(why, OUT_OF_DOMAIN, when=is_outside)]
    return Operation(domain=[Cause(why, OUT_OF_DOMAIN)], singular=[*singular, _DERIVATIVE_OVERFLOWS], remedy=remedy)


def _from(start: int, why: str, remedy: Remedy) -> Operation:
    return _restricted(why, lambda x: x == start, lambda x: x < start, remedy)


def _within_one(why: str, remedy: Remedy | None = None) -> Operation:
    return _restricted(why, lambda x: abs(x) == 1, lambda x: abs(x) > 1, remedy)


def _with_poles(why: str) -> Operation:
    pole = Cause(why, "Keep the operand above 0.", when=lambda x: x <= 0 and x % 1 == 0)
    return Operation(domain=[pole], singular=[pole, _DERIVATIVE_OVERFLOWS])


def _power_of_zero(text: str, advice: str, holds: Callable[[Any], Any]) -> Cause:
    return Cause(text, advice, when=lambda base, exponent: base == 0 and holds(exponent))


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
            singular=[
                Cause(
                    "Two eigenvalues are equal, and the derivative of the eigenvectors divides by their gap", _REPEATED
                )
            ],
            remedy=Remedy("gg.safe_eigh", {lax.linalg.eigh_p: replacements.eigh}),
            repair=replacements.eigh,
        ),
    ),
    (
        ["svd"],
        Operation(
            domain=[Cause(_NOT_DECOMPOSED)],
            singular=[
                Cause(
                    "Two singular values are equal or one is zero, and the derivative divides by their gap", _REPEATED
                )
            ],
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
            domain=[Cause("The matrix is singular, or so nearly that the solve overflows", _REGULARISE)],
            singular=[SINGULAR_MATRIX],
            strong_zero=replacements.strong_solve,
        ),
    ),
    (["acos"], _within_one("It is defined only from -1 to 1", _use(elementwise.safe_arccos, lax.acos_p))),
    (["asin"], _within_one("It is defined only from -1 to 1", _use(elementwise.safe_arcsin, lax.asin_p))),
    (
        ["atanh"],
        _within_one("It is finite only strictly between -1 and 1", _use(elementwise.safe_arctanh, lax.atanh_p)),
    ),
    (["acosh"], _from(1, "It is defined only from 1 up", _use(elementwise.safe_arccosh, lax.acosh_p))),
    (["erf_inv"], _within_one("It is finite only strictly between -1 and 1")),
    (["lgamma"], _with_poles("The gamma function has a pole at 0 and at each negative integer")),
    (["digamma"], _with_poles("It has a pole at 0 and at each negative integer")),
    (
        ["atan2"],
        Operation(
            singular=[
                Cause("The angle has no slope at the origin", _AT_THE_ORIGIN, when=lambda y, x: x == y == 0),
                _DERIVATIVE_OVERFLOWS,
            ],
            remedy=_use(elementwise.safe_arctan2, lax.atan2_p),
            repair=replacements.on_reals(elementwise.safe_arctan2),
        ),
    ),
    (
        ["pow"],
        Operation(
            domain=[
                Cause("0 has no negative power", _AT_THE_EDGE, when=lambda base, exponent: base == 0),
                Cause(_NO_REAL_POWER, OUT_OF_DOMAIN),
            ],
            singular=[
                _power_of_zero(
                    "JAX lowers a float exponent by 1 for each derivative, and so comes to 0 * 0**-1",
                    _WHOLE_EXPONENT,
                    lambda exponent: exponent >= 0 and exponent % 1 == 0,
                ),
                _power_of_zero("A power below 1 has an infinite slope at 0", _AT_THE_EDGE, lambda power: power < 1),
                _power_of_zero(
                    "Its slope at 0 is finite, but each derivative of a higher order than the exponent is infinite",
                    _AT_THE_EDGE,
                    lambda exponent: exponent > 1,
                ),
                Cause(_NO_REAL_POWER, OUT_OF_DOMAIN, when=lambda base, exponent: base < 0 and exponent % 1 != 0),
                Cause("Its slope in the exponent needs a positive base", when=lambda base, exponent: base < 0),
                _DERIVATIVE_OVERFLOWS,
            ],
            overflows=_unless_zero(0),
            remedy=_use(elementwise.safe_power, lax.pow_p),
            symbol="**",
        ),
    ),
    (["sqrt"], _from(0, "A negative number has no real root", _use(elementwise.safe_sqrt, lax.sqrt_p))),
    (["cbrt"], Operation(singular=[Cause(_STEEP, _AT_THE_EDGE, when=lambda x: x == 0), _DERIVATIVE_OVERFLOWS])),
    (
        ["log"],
        Operation(
            domain=[
                Cause(LOG_DOMAIN, _FROM_LOGITS, when=lambda x: x == 0),
                Cause(LOG_DOMAIN, OUT_OF_DOMAIN),
            ],
            singular=[Cause(_STEEP, _FROM_LOGITS, when=lambda x: x == 0), _DERIVATIVE_OVERFLOWS],
            remedy=_use(elementwise.safe_log, lax.log_p),
        ),
    ),
    (["log1p"], _from(-1, "log1p is finite only above -1", _use(elementwise.safe_log1p, lax.log1p_p))),
    (["rsqrt"], _from(0, "It is finite only above 0", _use(elementwise.safe_rsqrt, lax.rsqrt_p))),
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
            singular=[
                Cause("That is a division by zero", _HANDLE_ZERO, when=lambda dividend, divisor: divisor == 0),
                Cause("The divisor is so small that the derivative is not finite", _HANDLE_ZERO),
            ],
            overflows=_unless_zero(1),
            remedy=_use(elementwise.safe_divide, lax.div_p),
            strong_zero=replacements.strong_div,
            symbol="/",
        ),
    ),
    (
        ["rem"],
        Operation(
            domain=[Cause("That is a division by zero", _HANDLE_ZERO)],
            singular=[Cause(_STEEP, _HANDLE_ZERO)],
        ),
    ),
    (
        ["integer_pow"],
        Operation(
            domain=[Cause("0 has no negative power", _AT_THE_EDGE)],
            singular=[Cause(_STEEP, _AT_THE_EDGE, when=lambda x: x == 0), _DERIVATIVE_OVERFLOWS],
            overflows=_unless_zero(0),
            remedy=Remedy("gg.safe_power", {lax.integer_pow_p: replacements.safe_integer_pow}),
        ),
    ),
    (
        ["gather"],
        Operation(domain=[Cause("JAX reads NaN for an index that is out of bounds", _CORRECT_INDEX)]),
    ),
    (
        ["pallas_call"],
        Operation(
            domain=[
                Cause(
                    "Its operands are finite. The kernel may have computed this, or loaded it from outside a Ref",
                    "Print the kernel's values with pl.debug_print, under interpret=True.",
                )
            ]
        ),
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

"""The table of causes and fixes for NaN and inf. To teach gradguard a new cause, add a row to `KNOWN`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .. import _safe as safe
from .._program.interpreter import Interpreter, Rule
from .._program.sites import Site
from .._repair.strong import eigh_rule, svd_rule
from .._safe.floats import saturate


class Remedy(NamedTuple):
    """A function to use at the culprit, and the rules that make a replay compute what it would."""

    name: str
    rules: Mapping[str, Rule]


class Known(NamedTuple):
    """How a primitive fails: why its `value` can be non-finite, why its `slope` can, and what to do about either."""

    value: str
    slope: str = "Its slope there is infinite"
    advice: str = ""
    remedy: Remedy | None = None


def _rule(fun: Callable[..., Any]) -> Rule:
    def rule(interpreter: Interpreter, site: Site, args: list[Any]) -> Sequence[Any]:
        aval: Any = site.eqn.outvars[0].aval
        if not jnp.issubdtype(aval.dtype, jnp.floating):
            return interpreter.default(site, args)
        exponent = [site.eqn.params["y"]] if site.name == "integer_pow" else []
        return [jnp.broadcast_to(fun(*args, *exponent), aval.shape).astype(aval.dtype)]

    return rule


def _saturated(interpreter: Interpreter, site: Site, args: list[Any]) -> Sequence[Any]:
    return [
        saturate(x, x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in interpreter.default(site, args)
    ]


def _use(name: str, primitive: str) -> Remedy:
    return Remedy(f"gg.{name}", {primitive: _rule(getattr(safe, name))})


_DOMAIN = "Keep the operand inside the domain; in a loop or a solver, a smaller step often does."
_OVERFLOW = "Rescale the inputs or the weights, work with logarithms, or use a wider dtype."
_SINGULAR = "Check the matrix's conditioning, and add a small multiple of the identity or a regulariser."
_CLIP = "It is defined only from -1 to 1"

# In the order in which they are suspected when one expression holds several.
KNOWN: dict[str, Known] = {
    "eigh": Known(
        "The decomposition failed",
        "Two eigenvalues are equal, and the derivative of the eigenvectors divides by their gap",
        remedy=Remedy("gg.safe_eigh", {"eigh": eigh_rule}),
    ),
    "svd": Known(
        "The decomposition failed",
        "Two singular values are equal or one is zero, and the derivative divides by their gap",
        remedy=Remedy("gg.safe_svd", {"svd": svd_rule}),
    ),
    "cholesky": Known("The matrix is not positive definite", "The matrix is singular", _SINGULAR),
    "qr": Known("The decomposition failed", "The matrix does not have full rank", _SINGULAR),
    "lu": Known("The matrix is singular", "The matrix is singular", _SINGULAR),
    "triangular_solve": Known(
        "The matrix is singular, so the solve divides by zero", "The matrix is singular", _SINGULAR
    ),
    "acos": Known(_CLIP, advice=_DOMAIN, remedy=_use("safe_arccos", "acos")),
    "asin": Known(_CLIP, advice=_DOMAIN, remedy=_use("safe_arcsin", "asin")),
    "atanh": Known("It is finite only strictly between -1 and 1", advice=_DOMAIN, remedy=_use("safe_arctanh", "atanh")),
    "acosh": Known("It is defined only from 1 up", advice=_DOMAIN, remedy=_use("safe_arccosh", "acosh")),
    "erf_inv": Known("It is finite only strictly between -1 and 1", advice=_DOMAIN),
    "lgamma": Known("The gamma function has a pole at 0 and at each negative integer", advice=_DOMAIN),
    "digamma": Known("It has a pole at 0 and at each negative integer", advice=_DOMAIN),
    "atan2": Known("It is undefined", "The angle has no slope at the origin", remedy=_use("safe_arctan2", "atan2")),
    "pow": Known(
        "A negative number has no real fractional power",
        "Its slope is finite only for a positive base of moderate size",
        _DOMAIN,
        _use("safe_power", "pow"),
    ),
    "sqrt": Known("A negative number has no real root", advice=_DOMAIN, remedy=_use("safe_sqrt", "sqrt")),
    "cbrt": Known("It is undefined"),
    "log": Known("The logarithm is finite only above 0", advice=_DOMAIN, remedy=_use("safe_log", "log")),
    "log1p": Known("log1p is finite only above -1", advice=_DOMAIN, remedy=_use("safe_log1p", "log1p")),
    "rsqrt": Known("It is finite only above 0", advice=_DOMAIN, remedy=_use("safe_rsqrt", "rsqrt")),
    "exp": Known(
        "The result overflows",
        "Its slope there overflows",
        "Use a form that doesn't overflow, such as jax.nn.softplus, sigmoid or logsumexp, or rescale the input.",
        _use("safe_exp", "exp"),
    ),
    "div": Known(
        "That is a division by zero",
        "The divisor is so small that the slope is not finite",
        "Handle the case in which the divisor is 0: use the limit there, or add a small constant.",
        _use("safe_divide", "div"),
    ),
    "rem": Known("That is a division by zero", advice="Keep the divisor away from 0."),
    "integer_pow": Known("0 has no negative power", advice=_DOMAIN, remedy=_use("safe_power", "integer_pow")),
    "gather": Known(
        "An index is out of bounds, which JAX fills with NaN", advice="Correct the index, or pass mode='clip'."
    ),
}
OVERFLOW = Known("The result overflows", advice=_OVERFLOW)
BLOW_UP = OVERFLOW._replace(
    advice="If the loop's state grows at each iteration, it is unstable: use a smaller step or smaller weights. "
    "Otherwise rescale, or use a wider dtype."
)
GROWTH = Known(
    "The gradient has grown past the largest number on its way back",
    advice="The true gradient doesn't fit the dtype. Shorten the unrolled stretch, bound each step's gradient with "
    "gg.clip_gradient, or lower the loss scale.",
)
INFINITY = Known(
    "That has no defined value", advice="Mask with a large finite number, or handle the infinite entries apart."
)
OPAQUE = Known("It made this from finite operands", advice="Check that the operands are inside its domain.")

_SOFTMAX_RULES = {
    "reduce_max": _saturated,
    "sub": _saturated,
    "div": _rule(safe.safe_divide),
    "log": _rule(safe.safe_log),
}
_EMPTY_ROW = "Every entry of a row is -inf, as when all are masked"
_ARITHMETIC = frozenset(
    """add add_any conv_general_dilated convert_element_type cosh cumprod cumsum dot_general exp2 expm1 fft
    mul reduce_prod reduce_sum scatter-add sinh square sub""".split()
)


def overflowed(name: str, operands: Sequence[Any], value: Any) -> bool:
    """Whether an operation on finite operands failed only because its result is too large."""
    if name in ("div", "integer_pow", "pow") and operands:
        return bool(operands[1 if name == "div" else 0] != 0 and np.isinf(value))
    return name in _ARITHMETIC


def is_literal(site: Site) -> bool:
    """Whether a constant that a site uses was written by the user, and not inside a function that they call."""
    name = site.operation.rsplit(".", 1)[-1]
    return not name.isidentifier() or name in ("array", "asarray", "full", "full_like", "pad", "select", "set", "where")


# Functions that answer with an infinity of their own, which unlike a mask is not something that the user chose.
_OUTSIDE = Known("The argument is outside its support", advice="Check the data against the distribution's support.")
_ANSWERS = {
    **dict.fromkeys(("logpdf", "logpmf", "log_prob"), _OUTSIDE),
    **dict.fromkeys(("ndtri", "ppf"), Known("It is finite only strictly between 0 and 1", advice=_DOMAIN)),
    **dict.fromkeys(("entr", "kl_div", "rel_entr"), Known("The argument is outside its domain", advice=_DOMAIN)),
    **dict.fromkeys(
        ("segment_max", "segment_min"),
        Known(
            "That segment is empty", advice="Replace the results for empty segments, with jnp.where on their counts."
        ),
    ),
    "slogdet": KNOWN["lu"],
    "diffeqsolve": Known(
        "It fills the times that it didn't reach with inf",
        advice="Check the solution's result and max_steps, and mask what was not saved.",
    ),
}


def signals_failure(site: Site) -> bool:
    return site.operation.rsplit(".", 1)[-1] in _ANSWERS


def constant(site: Site) -> Known:
    """For a NaN or inf that was never computed: someone wrote it down."""
    if "cholesky" in site.operation:
        return KNOWN["cholesky"]
    if signals_failure(site):
        return _ANSWERS[site.operation.rsplit(".", 1)[-1]]
    if is_literal(site):
        return Known(
            "It is a constant written here", advice="Mask it before it reaches the output, or use a finite one."
        )
    return Known(
        "It returns this on purpose: for an argument outside its domain, an empty selection, or a solve that failed",
        advice="Check its arguments and, for a solver, its status and its limit on steps.",
    )


def is_direct(operation: str) -> bool:
    """Whether the user called a failing function itself, and not a library that calls it."""
    name = operation.rsplit(".", 1)[-1].replace("arc", "a")
    others = "divide hypot log_softmax logsumexp norm power reciprocal softmax std take true_divide xlogy"
    return not name.isidentifier() or name in KNOWN or name in others.split()


def specific(site: Site, known: Known, operands: Sequence[Any]) -> Known:
    """`known`, with the remedy and the words that fit the function that the user called."""
    called = " ".join([site.operation, *site.calls[:3]]).lower()
    last = site.operation.rsplit(".", 1)[-1]
    if site.name in ("sub", "log", "div") and last in ("softmax", "log_softmax", "logsumexp"):
        remedy = Remedy(f"gg.safe_{last}", _SOFTMAX_RULES)
        return Known(_EMPTY_ROW, _EMPTY_ROW, "Leave at least one entry of each row unmasked.", remedy)
    if site.name == "sqrt" and known.remedy:
        for word, slope in (("norm", "A norm has no slope at the zero vector"), ("std", "The entries are all equal")):
            if last == word:
                slope += ": the root inside has an infinite slope at 0"
                return known._replace(slope=slope, remedy=known.remedy._replace(name=f"gg.safe_{word}"))
    if site.name == "pow" and last == "norm" and known.remedy:
        slope = "A norm has no slope at the zero vector"
        return known._replace(slope=slope, remedy=known.remedy._replace(name="gg.safe_norm"))
    if "xlogy" in called and site.name in ("log", "div"):
        return known._replace(
            remedy=Remedy("gg.safe_xlogy", {"log": _rule(safe.safe_log), "div": _rule(safe.safe_divide)})
        )
    if last == "hypot" and known.remedy:
        return known._replace(remedy=known.remedy._replace(name="gg.safe_hypot"))
    if site.name == "log" and list(operands) == [0]:
        advice = "Keep it above 0. For a probability, start from logits, with jax.nn.log_softmax or log_sigmoid."
        return known._replace(advice=advice)
    if site.name == "pow" and operands and operands[0] == 0:
        return known._replace(value="0 has no negative power", slope="A power below 1 has an infinite slope at 0")
    return known

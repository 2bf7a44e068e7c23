"""Formulas that overflow or lose their digits as they are usually written, each with a form that doesn't.

In a pattern, a single letter stands for any expression, and `*options` for a reduction's `axis` and `keepdims`. A
function stands for JAX's of that name, however the user's code spells it. The first pattern that fits is tried first.
"""

from typing import NamedTuple


class Form(NamedTuple):
    """A stable way to write a pattern.

    Attributes:
        name: What a report calls it.
        is_identity: It is the same function, with the same domain. Otherwise it also has values where the pattern has
            none, and so could hide a fault.
    """

    pattern: str
    stable: str
    name: str
    is_identity: bool = True


def _at_zero(pattern: str, series: str, top: str, bottom: str) -> Form:
    """A quotient that is 0 / 0 at 0. The inner `where` keeps that out of the gradient."""
    stable = f"jnp.where(x == 0, {series}, {top} / jnp.where(x == 0, 1, {bottom}))"
    return Form(pattern, stable, "its series at 0", is_identity=False)


# Each function, and the ways in which people write it out.
_SIGMOIDS = ["sigmoid(x)", "(1 / (1 + exp(-x)))", "(exp(x) / (1 + exp(x)))"]
_SOFTMAXES = [
    ("exp(x) / sum(exp(x), axis=a, keepdims=True)", "x, axis=a"),
    ("exp(x) / sum(exp(x), axis=-1)[..., None]", "x, axis=-1"),
    ("exp(x) / sum(exp(x), axis=1)[:, None]", "x, axis=1"),
    ("exp(x) / sum(exp(x))", "x, axis=None"),
]
_LOG_SECH_SQUARED = "2 * (jnp.log(2) - jnp.logaddexp(x, -x))"

# Quotients that are 0 / 0 at 0, where they have a limit.
_QUOTIENTS = [
    Form("sin(x) / x", "jnp.sinc(x / jnp.pi)", "jnp.sinc", is_identity=False),
    Form("x / sin(x)", "1 / jnp.sinc(x / jnp.pi)", "jnp.sinc", is_identity=False),
    Form("x / (k * sin(x))", "1 / (k * jnp.sinc(x / jnp.pi))", "jnp.sinc", is_identity=False),
    Form("(1 - cos(x)) / square(x)", "jnp.sinc(x / (2 * jnp.pi)) ** 2 / 2", "jnp.sinc", is_identity=False),
    *(_at_zero(f"{top} / x", "1 + x / 2", "jnp.expm1(x)", "x") for top in ("expm1(x)", "(exp(x) - 1)")),
    *(_at_zero(f"x / {bottom}", "1 - x / 2", "x", "jnp.expm1(x)") for bottom in ("expm1(x)", "(exp(x) - 1)")),
    *(_at_zero(f"{top} / x", "1 - x / 2", "-jnp.expm1(-x)", "x") for top in ("-expm1(-x)", "(1 - exp(-x))")),
    *(_at_zero(f"x / {bottom}", "1 + x / 2", "x", "-jnp.expm1(-x)") for bottom in ("-expm1(-x)", "(1 - exp(-x))")),
    *(_at_zero(f"{top} / x", "1 - x / 2", "jnp.log1p(x)", "x") for top in ("log1p(x)", "log(1 + x)")),
    _at_zero("x / (exp(x / k) - 1)", "k - x / 2", "x", "jnp.expm1(x / k)"),
    _at_zero("x / (1 - exp(-x / k))", "k + x / 2", "x", "-jnp.expm1(-x / k)"),
    _at_zero("tanh(x) / x", "1", "jnp.tanh(x)", "x"),
    _at_zero("sinh(x) / x", "1", "jnp.sinh(x)", "x"),
]

FORMS = [
    *(Form(f"log({sigmoid})", "jax.nn.log_sigmoid(x)", "jax.nn.log_sigmoid") for sigmoid in _SIGMOIDS),
    *(Form(f"log(1 - {sigmoid})", "jax.nn.log_sigmoid(-x)", "jax.nn.log_sigmoid") for sigmoid in _SIGMOIDS),
    Form("log1p(-sigmoid(x))", "jax.nn.log_sigmoid(-x)", "jax.nn.log_sigmoid"),
    Form("1 - sigmoid(x)", "jax.nn.sigmoid(-x)", "jax.nn.sigmoid"),
    Form("1 / (1 + exp(-x))", "jax.nn.sigmoid(x)", "jax.nn.sigmoid"),
    Form("exp(x) / (1 + exp(x))", "jax.nn.sigmoid(x)", "jax.nn.sigmoid"),
    Form("a / (1 + exp(-x))", "a * jax.nn.sigmoid(x)", "jax.nn.sigmoid"),
    Form("1 / (1 + exp(x))", "jax.nn.sigmoid(-x)", "jax.nn.sigmoid"),
    Form("a / (1 + exp(x))", "a * jax.nn.sigmoid(-x)", "jax.nn.sigmoid"),
    Form("log(1 + exp(x))", "jax.nn.softplus(x)", "jax.nn.softplus"),
    Form("log1p(exp(x))", "jax.nn.softplus(x)", "jax.nn.softplus"),
    Form("log(exp(x) - 1)", "x + jnp.log(-jnp.expm1(-x))", "jnp.expm1"),
    Form("log(expm1(x))", "x + jnp.log(-jnp.expm1(-x))", "jnp.expm1"),
    Form("log(softmax(x, *options))", "jax.nn.log_softmax(x, *options)", "jax.nn.log_softmax"),
    *(Form(f"log({written})", f"jax.nn.log_softmax({call})", "jax.nn.log_softmax") for written, call in _SOFTMAXES),
    *(Form(written, f"jax.nn.softmax({call})", "jax.nn.softmax") for written, call in _SOFTMAXES),
    Form("log(sum(exp(x), *options))", "jax.nn.logsumexp(x, *options)", "jax.nn.logsumexp"),
    Form("log(mean(exp(x)))", "jax.nn.logsumexp(x) - jnp.log(jnp.size(x))", "jax.nn.logsumexp"),
    Form("log(mean(exp(x), axis=a))", "jax.nn.logsumexp(x, a) - jnp.log(jnp.size(x, a))", "jax.nn.logsumexp"),
    Form("log(sum(w * exp(x), *options))", "jax.nn.logsumexp(x, *options, b=w)", "jax.nn.logsumexp"),
    Form("log(exp(x) + exp(y))", "jnp.logaddexp(x, y)", "jnp.logaddexp"),
    Form("log(exp(x))", "x", "the exponent itself"),
    Form("log(cosh(x))", "jnp.logaddexp(x, -x) - jnp.log(2)", "jnp.logaddexp"),
    Form("log(1 - square(tanh(x)))", _LOG_SECH_SQUARED, "jnp.logaddexp"),
    Form("log1p(-square(tanh(x)))", _LOG_SECH_SQUARED, "jnp.logaddexp"),
    Form("(exp(x) - exp(-x)) / (exp(x) + exp(-x))", "jnp.tanh(x)", "jnp.tanh"),
    Form("(exp(2 * x) - 1) / (exp(2 * x) + 1)", "jnp.tanh(x)", "jnp.tanh"),
    Form("sinh(x) / cosh(x)", "jnp.tanh(x)", "jnp.tanh"),
    Form("exp(x) / exp(y)", "jnp.exp(x - y)", "a single exponential"),
    Form("exp(x) * exp(y)", "jnp.exp(x + y)", "a single exponential"),
    Form("exp(x) - 1", "jnp.expm1(x)", "jnp.expm1"),
    Form("1 - exp(x)", "-jnp.expm1(x)", "jnp.expm1"),
    Form("log(1 + x)", "jnp.log1p(x)", "jnp.log1p"),
    Form("log(1 - x)", "jnp.log1p(-x)", "jnp.log1p"),
    Form("1 - cos(x)", "2 * jnp.sin(x / 2) ** 2", "the half angle"),
    Form("cos(x) - 1", "-2 * jnp.sin(x / 2) ** 2", "the half angle"),
    Form("cosh(x) - 1", "2 * jnp.sinh(x / 2) ** 2", "the half angle"),
    Form("1 - square(tanh(x))", "4 * jax.nn.sigmoid(2 * x) * jax.nn.sigmoid(-2 * x)", "jax.nn.sigmoid"),
    Form("1 - erf(x)", "jax.lax.erfc(x)", "jax.lax.erfc"),
    Form("1 + erf(x)", "jax.lax.erfc(-x)", "jax.lax.erfc"),
    Form("mean(square(x), *options) - square(mean(x, *options))", "jnp.var(x, *options)", "jnp.var"),
    Form("square(x) - square(y)", "(x - y) * (x + y)", "a product"),
    Form("sqrt(square(x) + square(y))", "gg.safe_hypot(x, y)", "gg.safe_hypot", is_identity=False),
    Form("log(gamma(x))", "jax.lax.lgamma(x)", "jax.lax.lgamma", is_identity=False),
    Form("log(det(x))", "jnp.linalg.slogdet(x)[1]", "jnp.linalg.slogdet", is_identity=False),
    Form("log(prod(x, *options))", "jnp.sum(jnp.log(jnp.abs(x)), *options)", "a sum of logarithms", is_identity=False),
    *_QUOTIENTS,
    # `2 * x / y` is `(2 * x) / y` to Python.
    *(form._replace(pattern=f"c * {form.pattern}", stable=f"c * {form.stable}") for form in _QUOTIENTS),
]

# Other names under which JAX has the same functions.
SYNONYMS = {"expit": "sigmoid", "logistic": "sigmoid", "true_divide": "divide", "pow": "power"}

# A distribution's module has the logarithm of each of these as a function of its own, with the same arguments.
LOGARITHMS = {"pdf": "logpdf", "pmf": "logpmf", "cdf": "logcdf", "sf": "logsf", "ndtr": "log_ndtr"}

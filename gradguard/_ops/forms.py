"""Formulas that overflow or lose their digits as they are usually written, each with a form that doesn't.

In a pattern, a single letter stands for any expression, and `*options` for a reduction's `axis` and `keepdims`. A
function stands for JAX's of that name, however the user's code spells it. The first pattern that fits is tried first.

A stable form may call a function of `stable_functions.py`, which the patch then adds to the file. It may use a letter
twice, since the patch gives that operand a name. `tests/diagnose/fixes/test_forms.py` compares each form with mpmath.
"""

from typing import NamedTuple


class Form(NamedTuple):
    """A stable way to write a pattern.

    Attributes:
        name: What a report calls it.
        is_identity: In exact arithmetic it equals the pattern, or the pattern's limit where that is undefined. If not,
            it picks a value or a slope by convention at some point, and so could hide a fault.
    """

    pattern: str
    stable: str
    name: str
    is_identity: bool = True


# Each function, and the ways in which people write it out.
_SIGMOIDS = ["sigmoid(x)", "(1 / (1 + exp(-x)))", "(exp(x) / (1 + exp(x)))"]
_SOFTMAXES = [
    ("exp(x) / sum(exp(x), axis=a, keepdims=True)", "x, axis=a"),
    ("exp(x) / sum(exp(x), axis=-1)[..., None]", "x, axis=-1"),
    ("exp(x) / sum(exp(x), axis=1)[:, None]", "x, axis=1"),
    ("exp(x) / sum(exp(x))", "x, axis=None"),
]

# Quotients that are 0 / 0 at 0, where they have a limit.
_QUOTIENTS = [
    ("sin(x) / x", "sin_over_x(x)"),
    ("sin(x / k) / x", "sin_over_x(x / k) / k"),
    ("sin(k * x) / x", "k * sin_over_x(k * x)"),
    ("x / sin(x)", "1 / sin_over_x(x)"),
    ("x / (k * sin(x))", "1 / (k * sin_over_x(x))"),
    ("(1 - cos(x)) / square(x)", "sin_over_x(x / 2) ** 2 / 2"),
    *((f"{top} / x", "expm1_over_x(x)") for top in ("expm1(x)", "(exp(x) - 1)")),
    *((f"x / {bottom}", "x_over_expm1(x)") for bottom in ("expm1(x)", "(exp(x) - 1)")),
    *((f"{top} / x", "expm1_over_x(-x)") for top in ("-expm1(-x)", "(1 - exp(-x))")),
    *((f"x / {bottom}", "x_over_expm1(-x)") for bottom in ("-expm1(-x)", "(1 - exp(-x))")),
    *((f"{top} / x", "log1p_over_x(x)") for top in ("log1p(x)", "log(1 + x)")),
    ("x / (exp(x / k) - 1)", "x_over_expm1(x, k)"),
    ("x / (1 - exp(-x / k))", "x_over_expm1(-x, k)"),
    ("tanh(x) / x", "tanh_over_x(x)"),
    ("sinh(x) / x", "sinh_over_x(x)"),
    ("arctan(x) / x", "arctan_over_x(x)"),
    ("arctanh(x) / x", "arctanh_over_x(x)"),
    ("(x - sin(x)) / x**3", "sin_remainder(x)"),
]
SERIES = "its series near 0"

FORMS = [
    *(Form(f"log({sigmoid})", "jax.nn.log_sigmoid(x)", "jax.nn.log_sigmoid") for sigmoid in _SIGMOIDS),
    *(Form(f"log(1 - {sigmoid})", "jax.nn.log_sigmoid(-x)", "jax.nn.log_sigmoid") for sigmoid in _SIGMOIDS),
    Form("log1p(-sigmoid(x))", "jax.nn.log_sigmoid(-x)", "jax.nn.log_sigmoid"),
    Form("1 - sigmoid(x)", "jax.nn.sigmoid(-x)", "jax.nn.sigmoid"),
    # Unlike `jax.nn.sigmoid`, `expit` takes the integers that `exp` takes.
    Form("1 / (1 + exp(-x))", "jax.scipy.special.expit(x)", "expit"),
    Form("exp(x) / (1 + exp(x))", "jax.scipy.special.expit(x)", "expit"),
    Form("exp(x) / (exp(x) + exp(y))", "jax.scipy.special.expit(x - y)", "expit"),
    Form("a / (1 + exp(-x))", "a * jax.scipy.special.expit(x)", "expit"),
    Form("1 / (1 + exp(x))", "jax.scipy.special.expit(-x)", "expit"),
    Form("a / (1 + exp(x))", "a * jax.scipy.special.expit(-x)", "expit"),
    Form("log(1 + exp(x))", "jax.nn.softplus(x)", "jax.nn.softplus"),
    Form("log1p(exp(x))", "jax.nn.softplus(x)", "jax.nn.softplus"),
    Form("log(exp(x) - 1)", "x + jnp.log(-jnp.expm1(-x))", "jnp.expm1"),
    Form("log(expm1(x))", "x + jnp.log(-jnp.expm1(-x))", "jnp.expm1"),
    Form("log(softmax(x, *options))", "jax.nn.log_softmax(x, *options)", "jax.nn.log_softmax"),
    Form("log(softmax(x, axis=None))", "jax.nn.log_softmax(x, axis=None)", "jax.nn.log_softmax"),
    *(Form(f"log({written})", f"jax.nn.log_softmax({call})", "jax.nn.log_softmax") for written, call in _SOFTMAXES),
    *(Form(written, f"jax.nn.softmax({call})", "jax.nn.softmax") for written, call in _SOFTMAXES),
    Form("log(sum(exp(x), *options))", "jax.nn.logsumexp(x, *options)", "jax.nn.logsumexp"),
    Form("log(mean(exp(x), *options))", "log_mean_exp(x, *options)", "jax.nn.logsumexp"),
    Form("log(sum(w * exp(x), *options))", "log_weighted_exp(w, x, *options)", "the largest exponent taken out"),
    Form("log(exp(x) + exp(y))", "jnp.logaddexp(x, y)", "jnp.logaddexp"),
    Form("log(exp(x))", "x", "the exponent itself"),
    Form("log(cosh(x))", "log_cosh(x)", "a stable log(cosh(x))"),
    Form("log(1 - square(tanh(x)))", "-2 * log_cosh(x)", "a stable log(cosh(x))"),
    Form("log1p(-square(tanh(x)))", "-2 * log_cosh(x)", "a stable log(cosh(x))"),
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
    Form("1 - square(tanh(x))", "4 * jax.nn.sigmoid(2.0 * x) * jax.nn.sigmoid(-2.0 * x)", "jax.nn.sigmoid"),
    Form("1 - erf(x)", "jax.scipy.special.erfc(x)", "erfc"),
    Form("1 + erf(x)", "jax.scipy.special.erfc(-x)", "erfc"),
    Form("mean(square(x), *options) - square(mean(x, *options))", "jnp.var(x, *options)", "jnp.var"),
    Form("square(x) - square(y)", "(x - y) * (x + y)", "a product"),
    Form("square(norm(x, *options))", "squared_norm(x, *options)", "a sum of squares"),
    Form("square(norm(x, *options) / k)", "squared_norm(x, *options) / k**2", "a sum of squares"),
    Form("square(k * norm(x, *options))", "k**2 * squared_norm(x, *options)", "a sum of squares"),
    Form("square(sqrt(sum(square(x), *options)))", "jnp.sum(x**2, *options)", "a sum of squares"),
    Form("square(sqrt(sum(square(x), *options)) / k)", "jnp.sum(x**2, *options) / k**2", "a sum of squares"),
    Form("square(arccos(x))", "arccos_squared(x)", "its series near 1"),
    Form("sqrt(square(x) + square(y))", "gg.safe_hypot(x, y)", "gg.safe_hypot", is_identity=False),
    Form("log(gamma(x))", "jax.scipy.special.gammaln(x) + jnp.log(jax.scipy.special.gammasgn(x))", "gammaln"),
    Form("log(det(x))", "log_determinant(x)", "jnp.linalg.slogdet"),
    Form("log(prod(x, *options))", "log_product(x, *options)", "a sum of logarithms"),
    Form("sinc(x)", "sin_over_x(jnp.pi * x)", SERIES),
    *(Form(pattern, stable, SERIES) for pattern, stable in _QUOTIENTS),
    # `2 * x / y` is `(2 * x) / y` to Python.
    *(Form(f"c * {pattern}", f"c * {stable}", SERIES) for pattern, stable in _QUOTIENTS),
]

# A safe primitive also clamps an operand that is outside its domain, which hides a real fault if the program can give
# it one. These take the safe primitive's convention at the singular point alone, and leave all other NaNs in place.
GUARDS = [
    Form(pattern, stable, "a guard", is_identity=False)
    for pattern, stable in [
        ("sqrt(x)", "sqrt_flat_at_zero(x)"),
        ("x ** y", "power_flat_at_zero(x, y)"),
        ("x / y", "divide_or_zero(x, y)"),
        ("x / y", "divide_flat_at_zero(x, y)"),  # if a later `minimum` or `cond` drops the infinity
        ("x * log(y)", "times_log(x, y)"),
        ("log(x)", "log_flat_at_zero(x)"),
        ("arccos(x)", "arccos_flat_at_one(x)"),
        ("arcsin(x)", "arcsin_flat_at_one(x)"),
        ("arccosh(x)", "arccosh_flat_at_one(x)"),
    ]
]
# For a -inf that becomes NaN in a later product with 0.
FINITE_LOG = Form("log(x)", "jnp.log(jnp.where(x == 0, 1e-30, x))", "a guard", is_identity=False)

# Other names under which JAX has the same functions.
SYNONYMS = {"expit": "sigmoid", "logistic": "sigmoid", "true_divide": "divide", "div": "divide", "pow": "power"}
SYNONYMS |= {"acos": "arccos", "asin": "arcsin", "acosh": "arccosh", "atan": "arctan", "atanh": "arctanh"}

# A distribution's module has the logarithm of each of these as a function of its own, with the same arguments.
LOGARITHMS = {"pdf": "logpdf", "pmf": "logpmf", "cdf": "logcdf", "sf": "logsf", "ndtr": "log_ndtr"}

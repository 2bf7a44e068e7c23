"""`verify_grad` beside `jax.test_util.check_grads`, on correct float32 functions and with errors planted in them."""

import operator
from collections import Counter

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from common import table
from jax.test_util import check_grads

import gradguard as gg

ERRORS = (0.0, 0.5, 0.01, 0.001)
RANDOM = np.random.default_rng(0)
UNIT, OTHER = RANDOM.uniform(0.1, 0.9, (2, 6)).astype(np.float32)
ANY = np.float32([-1.3, 0.4, 2.1, -0.6, 0.9, -0.2])
SQUARE, RHS = RANDOM.normal(size=(2, 3, 3)).astype(np.float32)


def named(module, names, x, adapt=lambda f: f):
    return {f"{module.__name__}.{name}": (adapt(operator.attrgetter(name)(module)), x) for name in names.split()}


definite = lambda f: lambda a: f(a @ a.T + jnp.eye(3))
FUNCTIONS = {
    **named(
        jnp,
        "sin cos tan sinh cosh tanh arctan arcsinh exp exp2 expm1 square cbrt abs sinc i0 deg2rad "
        "cumsum cumprod sort diff gradient prod mean std var max median ptp nanmean trapezoid",
        ANY,
    ),
    **named(jnp, "log log2 log10 log1p sqrt reciprocal arcsin arccos arctanh", UNIT),
    **named(
        jnp,
        "power divide hypot arctan2 logaddexp logaddexp2 maximum convolve correlate polyval outer kron",
        UNIT,
        lambda f: lambda x: f(x, OTHER * x[::-1]),
    ),
    **named(jnp.fft, "fft rfft ifft", ANY, lambda f: lambda x: jnp.abs(f(x))),
    **named(
        jax.nn,
        "relu relu6 elu celu selu gelu silu mish softplus soft_sign sigmoid log_sigmoid leaky_relu "
        "hard_tanh hard_silu squareplus glu softmax log_softmax logsumexp standardize",
        ANY,
    ),
    **named(jsp.special, "erf erfc expit ndtr log_ndtr i0e i1 i1e", ANY),
    **named(jsp.special, "erfinv ndtri logit gammaln digamma gamma entr exp1 spence", UNIT),
    **named(jsp.special, "xlogy xlog1py betaln gammainc rel_entr", UNIT, lambda f: lambda x: f(OTHER, x)),
    **named(jsp.stats, "norm.logpdf norm.cdf cauchy.logpdf laplace.logpdf logistic.cdf", ANY),
    **named(jnp.linalg, "inv det pinv norm cond svdvals", SQUARE),
    **named(jnp.linalg, "cholesky eigvalsh", SQUARE, definite),
    **named(jsp.linalg, "expm", SQUARE),
    "solve": (lambda a: jnp.linalg.solve(a, RHS), SQUARE),
    "lstsq": (lambda a: jnp.linalg.lstsq(a, RHS)[0], SQUARE),
    "slogdet": (lambda a: jnp.linalg.slogdet(a)[1], SQUARE),
    "qr": (lambda a: jnp.linalg.qr(a)[1], SQUARE),
    "lu": (lambda a: jsp.linalg.lu(a)[2], SQUARE),
    "eigh": (definite(lambda a: jnp.linalg.eigh(a)[1] ** 2), SQUARE),
    "solve_triangular": (lambda a: jsp.linalg.solve_triangular(a, RHS), SQUARE),
}


@jax.custom_vjp
def planted(x, error):
    return x


planted.defvjp(lambda x, error: (x, error), lambda error, g: (g * (1 + error), None))


def verdicts(fun, x):
    weights = RANDOM.uniform(0.5, 1.5, jax.eval_shape(fun, x).shape).astype(np.float32)
    loss = jax.jit(lambda x, error: jnp.sum(weights * fun(planted(x, error))))
    verify = jax.jit(gg.verify_grad(loss, exhaustive=False))
    for error in ERRORS:
        try:
            check_grads(lambda x, error=error: loss(x, error), (jnp.asarray(x),), 1, modes=["rev"])
            theirs = "right"
        except AssertionError:
            theirs = "wrong"
        yield error, verify(x, error).verdict.replace("inaccurate", "wrong"), theirs


counts = Counter()
for name, (fun, x) in FUNCTIONS.items():
    for error, ours, theirs in verdicts(fun, x):
        counts.update([("gg.verify_grad", error, ours), ("check_grads", error, theirs)])
        if ours != ("wrong" if error else "right"):
            print(f"{name} with error {error}: {ours}")
    jax.clear_caches()
rows = [
    [tool, *(counts[tool, error, "wrong"] for error in ERRORS), counts[tool, 0.0, "right"]]
    for tool in ("gg.verify_grad", "check_grads")
]
table(
    f"{len(FUNCTIONS)} functions",
    ["", "false alarms", "50% caught", "1% caught", "0.1% caught", "correct ones confirmed"],
    rows,
)

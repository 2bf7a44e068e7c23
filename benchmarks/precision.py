"""`verify_grad` on generated float32 expressions, with mpmath as the oracle. `python precision.py COUNT SEED`."""

import sys
from collections import Counter

import jax
import numpy as np
from common import table
from expressions import Oracle, generated
from jax.test_util import check_grads

import gradguard as gg

COUNT, SEED = map(int, sys.argv[1:] or (150, 0))
POINTS = 24
FAR_OFF, CLOSE = 0.1, 1e-5
WELL_CONDITIONED = 100  # a relative change of the inputs moves the gradient at most this many times as much


def passes_check_grads(fun, point):
    try:
        check_grads(fun, point, 1, modes=["rev"])
    except AssertionError:
        return False
    return True


counts = Counter()
for expression in generated(COUNT, SEED):
    both = tuple(range(expression.arity))
    fun = jax.jit(expression.in_jax)
    grad, verify = jax.jit(jax.grad(fun, both)), jax.jit(gg.verify_grad(fun, both))
    for point in expression.points(POINTS):
        oracle, own = Oracle(expression, point), np.float64(grad(*point))
        if not oracle.fits_float32 or not np.isfinite([*own, fun(*point)]).all():
            continue
        error = oracle.error_of(own)
        if error > FAR_OFF and oracle.condition <= WELL_CONDITIONED:
            group = "far off"
        elif error <= CLOSE:
            group = "close"
        else:
            continue
        verdict = verify(*point).verdict
        counts.update([group, (group, verdict), (group, "check_grads", passes_check_grads(fun, point))])
        if (verdict == "right") == (group == "far off"):
            print(f"{verdict}, {error:.1e} off: {expression} at {', '.join(f'{x:.7g}' for x in point)}")
    jax.clear_caches()

rows = []
for group, label in (("far off", "over 10% off, well-conditioned"), ("close", "within 1e-5")):
    shares = [counts[group, "right"], counts[group, "inaccurate"], counts[group, "check_grads", True]]
    rows.append([label, counts[group], *(f"{share / counts[group]:.1%}" for share in shares)])
table(
    f"{COUNT} expressions at {POINTS} points each, seed {SEED}",
    ["float32 gradient", "cases", "passed by verify_grad", "called inaccurate", "passed by check_grads"],
    rows,
)

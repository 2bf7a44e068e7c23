"""`verify_grad` on badly scaled parameters that share one vector: which spoiled gradients pass, and which healthy fail.

A float32 gradient is *spoiled* if an entry is more than 10% from JAX's own in 64 bits, and *healthy* if every entry is
within 1%. A *planted* one is healthy, but for a custom rule that makes one entry 10% too large.
"""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from common import table

import gradguard as gg

POINTS = 40
RANDOM = np.random.default_rng(0)
TIMES = np.linspace(0.1, 2, 12, dtype=np.float32)


def chain(p):
    """Sixty stages, each with a weight of another size."""
    return jnp.sum(np.logspace(0, -9, 60, dtype=np.float32) * jnp.log1p(p))


# For each model: the function, and the range of each parameter's logarithm.
MODELS = {
    "share of a solvent": (lambda p: p[0] / (p[0] + p[1]), [(2, 4), (-5, 0)]),
    "saturating enzyme": (lambda p: p[0] / (p[1] + p[0]) + 1e-9 * p[2], [(0, 2), (-7, -2), (0, 2)]),
    "parallel resistors": (lambda p: p[0] * p[1] / (p[0] + p[1]), [(3, 7), (-2, 1)]),
    "hypotenuse less a leg": (lambda p: jnp.sqrt(p[0] ** 2 + p[1] ** 2) - p[0], [(2, 4), (-1, 2)]),
    "small root of a quadratic": (lambda p: jnp.sqrt(p[0] ** 2 + 4 * p[1]) - p[0], [(2, 4), (-1, 2)]),
    "kinetic energy": (lambda p: p[0] * (1 / jnp.sqrt(1 - (p[1] / 3e8) ** 2) - 1), [(-3, 0), (3, 8)]),
    "versine beside a spring": (
        lambda p: (1 - jnp.cos(p[0])) / p[0] ** 2 + 1e-3 * jnp.log(p[1]),
        [(-2.5, 0), (-8, -4)],
    ),
    "Arrhenius rate": (lambda p: jnp.sum(p[0] * jnp.exp(-p[1] / (8.314 * 300 * (1 + TIMES)))), [(8, 13), (4, 5)]),
    "decay with an offset": (
        lambda p: jnp.sum((p[0] * jnp.exp(-1e6 * p[1] * TIMES) + p[2]) ** 2),
        [(2, 4), (-7, -6), (-4, 0)],
    ),
    "diode": (
        lambda p: jnp.sum(p[0] * jnp.expm1(0.3 * TIMES / p[1]) + TIMES / p[2]),
        [(-14, -11), (-1.6, -1.4), (3, 7)],
    ),
    "chain of 60": (chain, [(-3, 3)] * 60),
}


@jax.custom_vjp
def planted(x, factors):
    return x


planted.defvjp(lambda x, factors: (x, factors), lambda factors, g: (g * factors, None))


def verdicts(fun, ranges):
    loss = lambda p, factors: fun(planted(p, factors))
    verify, gradient = jax.jit(gg.verify_grad(loss)), jax.jit(jax.grad(loss))
    ones = np.ones(len(ranges), np.float32)
    for point in np.float32(10 ** RANDOM.uniform(*np.transpose(ranges), (POINTS, len(ranges)))):
        with jax.enable_x64(True):
            true = np.asarray(gradient(np.float64(point), np.float64(ones)))
        error = np.max(np.abs(np.asarray(gradient(point, ones)) / true - 1))
        factors = np.where(np.arange(len(ranges)) == RANDOM.integers(len(ranges)), 1.1, ones).astype(np.float32)
        if error > 0.1:
            yield "spoiled", verify(point, ones).verdict
        elif error < 0.01:
            yield "healthy", verify(point, ones).verdict
            yield "planted", verify(point, factors).verdict


def row(name, counts):
    cells = []
    for kind in ("spoiled", "planted", "healthy"):
        total = sum(count for (other, _), count in counts.items() if other == kind)
        cells.append(f"{counts[kind, 'right']} of {total}")
    return [name, *cells, counts["healthy", "wrong"] + counts["healthy", "inaccurate"]]


counts = {name: Counter(verdicts(*model)) for name, model in MODELS.items()}
rows = [row(*item) for item in [*counts.items(), ("all", sum(counts.values(), Counter()))]]
table("Gradients that pass", ["", "spoiled", "planted", "healthy", "false alarms"], rows)

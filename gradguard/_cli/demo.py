"""`gradguard demo`: fit points to their distances. Each point's distance to itself, sqrt(0), gives a NaN gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

import gradguard as gg

Points = dict[str, jax.Array]


def distances(points: jax.Array) -> jax.Array:
    delta = points[:, None] - points[None]
    return jnp.sqrt(jnp.sum(delta**2, axis=-1))


def safe_distances(points: jax.Array) -> jax.Array:
    delta = points[:, None] - points[None]
    return gg.safe_sqrt(jnp.sum(delta**2, axis=-1))


def fit(measure: Callable[[jax.Array], jax.Array]) -> float:
    start, truth = jax.random.normal(jax.random.key(0), (2, 5, 3))
    target = distances(truth)

    @gg.checked
    def loss(params: Points) -> jax.Array:
        return jnp.mean((measure(params["points"]) - target) ** 2)

    @gg.checked
    @jax.jit
    def step(params: Points) -> tuple[Points, jax.Array]:
        value, grads = jax.value_and_grad(loss)(params)
        return jax.tree.map(lambda p, g: p - 0.5 * g, params, grads), value

    params, value = {"points": start}, jnp.inf
    for _ in range(500):
        params, value = step(params)
    return float(value)


def demo() -> gg.Report:
    print("Fitting 5 points to their pairwise distances, under jax.jit.\n")
    report = gg.Report()
    try:
        fit(distances)
    except gg.GradientError as error:
        report = error.report
        report.show()
    print(f"With gg.safe_sqrt at that line, the loss after 500 steps is {fit(safe_distances):.1e}.")
    return report

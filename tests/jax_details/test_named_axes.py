import jax
from jax import lax

from gradguard._jax.named_axes import free_axis_names


def test_a_collective_shows_its_axis_in_the_effects_of_its_jaxpr():
    def mean(x):
        jax.debug.print("an effect of another kind")
        return lax.pmean(x, "batch")

    closed = jax.make_jaxpr(mean, axis_env=[("batch", 2), ("unused", 3)])(1.0)
    assert free_axis_names(closed.jaxpr) == ["batch"]

"""The light curve of a body that passes wholly behind a larger one is finite and has a NaN gradient."""

import jax
import jax.numpy as jnp

try:
    from jaxoplanet.starry.core.solution import solution_vector
except ImportError:  # the faulty release keeps it elsewhere
    from jaxoplanet.experimental.starry.solution import solution_vector

# Fixed by https://github.com/exoplanet-dev/jaxoplanet/commit/73c8aac
PACKAGE = "jaxoplanet==0.0.2"
FIXED = "jaxoplanet==0.0.3"
NEEDS = ["jpu"]
JAX = "0.7.2"
FAULT = "nonfinite"
CULPRIT = [("jaxoplanet/experimental/starry/solution.py", "p_integral")]
X64 = False


def loss(params, times, flux):
    separations = jnp.hypot(params["impact"], params["speed"] * times)
    visible = jax.vmap(solution_vector(1), (0, None))(separations, params["radius"])
    brightness = jnp.array([0.2, 0.0, 0.15, 0.0])
    return jnp.mean((visible @ brightness - flux) ** 2)


def make_args():
    params = {"impact": jnp.array(0.4), "speed": jnp.array(1.0), "radius": jnp.array(3.0)}
    return params, jnp.array([1.0, 2.3, 2.8, 3.3, 3.8]), jnp.array([0.0, 0.15, 0.4, 0.7, 0.9])

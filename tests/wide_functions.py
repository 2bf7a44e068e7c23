"""A function that was traced in float32 and widened, beside the same function traced in 64 bits."""

import jax
import jax.numpy as jnp
import numpy as np

from gradguard._float64.widen import widened
from gradguard._jax.config import enable_x64
from gradguard._jaxpr.flat import lower

SIZES = np.array([1e-200, 1e-60, 1e-7, 0.3, 1.3, 12.3, 20.2, 30.4, 50.3, 95.5, 1e9 + 0.3, 1e60])
WIDE = np.concatenate([SIZES, -SIZES])


def with_slope(fun):
    def both(x):
        value, pull_back = jax.vjp(fun, x)
        return [value, pull_back(jnp.ones_like(value))[0]]

    return both


def both_ways(fun, x):
    """The widened results, and JAX's own. Nothing is rounded afterwards, so that every entry can be judged."""
    jaxpr, consts = lower(fun, [jax.ShapeDtypeStruct(x.shape, np.float32)])
    with enable_x64(True):
        return jax.device_get(jax.jit(lambda x: (widened(jaxpr, exact_constants=True)(*consts, x), fun(x)))(x))

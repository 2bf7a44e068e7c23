"""A rotation's geodesic error has a NaN gradient when one measurement is exactly half a turn away."""

import jax
import jax.numpy as jnp
from jaxlie import SO3

# Fixed by https://github.com/brentyi/jaxlie/commit/6698903
PACKAGE = "jaxlie==1.3.1"
FIXED = "jaxlie==1.3.2"
NEEDS = ["jax-dataclasses", "overrides", "tyro"]
JAX = "0.7.2"
FAULT = "nonfinite"
CULPRIT = [("jaxlie/_so3.py", "log")]
X64 = False
KINK = True


def loss(params, measured):
    attitude = SO3.exp(params["attitude"])
    errors = jax.vmap(lambda wxyz: (attitude.inverse() @ SO3(wxyz)).log())(measured)
    return jnp.mean(jnp.sum(errors**2, axis=1))


def make_args():
    measured = jnp.array([[0.8, 0.6, 0.0, 0.0], [0.0, 0.0, 0.0, 1.0], [0.5, 0.5, -0.5, 0.5]])
    return {"attitude": jnp.zeros(3)}, measured

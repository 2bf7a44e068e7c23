"""A Gaussian process with a length scale for each axis has a NaN gradient, since each site is at distance 0 from itself."""

import jax.numpy as jnp
import numpy as np
from tinygp import GaussianProcess, kernels, transforms

# Fixed by https://github.com/dfm/tinygp/commit/2bdccea
PACKAGE = "tinygp==0.2.2"
FIXED = "tinygp==0.2.3"
NEEDS = []
JAX = "0.7.2"
FAULT = "nonfinite"
CULPRIT = [("tinygp/kernels/distance.py", "distance")]
X64 = False


def loss(params, sites, rainfall):
    rough = kernels.Matern32(distance=kernels.distance.L2Distance())
    kernel = jnp.exp(params["log_variance"]) * transforms.Linear(jnp.exp(-params["log_lengths"]), rough)
    return -GaussianProcess(kernel, sites, diag=0.1).log_probability(rainfall)


def make_args():
    sites = np.random.default_rng(0).uniform(0.0, 3.0, (7, 2)).astype("float32")
    params = {"log_variance": jnp.array(0.2), "log_lengths": jnp.zeros(2)}
    return params, jnp.asarray(sites), jnp.sin(sites[:, 0]) + 0.3 * sites[:, 1]

"""A Sinkhorn divergence with the Euclidean cost has a NaN gradient, since it compares each point with itself."""

import jax
import jax.numpy as jnp
import numpy as np

jax.random.PRNGKeyArray = jax.Array  # both releases annotate with this name, which JAX has since dropped

from ott.geometry import costs, pointcloud
from ott.tools.sinkhorn_divergence import sinkhorn_divergence

# Fixed by https://github.com/ott-jax/ott/commit/12e78a76
PACKAGE = "ott-jax==0.4.3"
FIXED = "ott-jax==0.4.4"
NEEDS = ["flax", "jaxopt", "lineax==0.0.8"]
JAX = "0.7.2"
FAULT = "nonfinite"
CULPRIT = [("ott/geometry/costs.py", "pairwise")]
X64 = False


def loss(params, noise, observed):
    generated = noise * params["spread"] + params["centre"]
    return sinkhorn_divergence(pointcloud.PointCloud, generated, observed, cost_fn=costs.Euclidean(), epsilon=0.5).divergence


def make_args():
    noise, observed = np.random.default_rng(0).normal(size=(2, 6, 2)).astype("float32")
    return {"spread": jnp.array([1.2, 0.7]), "centre": jnp.array([0.1, -0.2])}, jnp.asarray(noise), jnp.asarray(observed + 1.0)

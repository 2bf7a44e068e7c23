"""A perturbation projected onto an L2 ball has a NaN gradient at its usual start, zero."""

import jax.numpy as jnp
import optax

# Fixed by https://github.com/google-deepmind/optax/commit/5978e76b
PACKAGE = "optax==0.2.4"
FIXED = "optax==0.2.5"
NEEDS = ["etils[epy]"]
JAX = "0.7.2"
FAULT = "nonfinite"
CULPRIT = [("optax/projections/_projections.py", "projection_l2_ball")]
X64 = False


def loss(params, image, weights):
    nudge = optax.projections.projection_l2_ball(params["nudge"], 0.5)
    return -optax.softmax_cross_entropy_with_integer_labels((image + nudge) @ weights, jnp.array(1))


def make_args():
    return {"nudge": jnp.zeros(3)}, jnp.array([0.2, 0.9, 0.4]), jnp.array([[1.0, -0.5], [-0.3, 0.8], [0.6, 0.1]])

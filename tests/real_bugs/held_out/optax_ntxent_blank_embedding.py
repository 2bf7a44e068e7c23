"""A contrastive loss and its gradient are NaN when a ReLU leaves one embedding all zero."""

import jax
import jax.numpy as jnp
import optax

# Fixed by https://github.com/google-deepmind/optax/commit/75fb5dbc
PACKAGE = "optax==0.2.3"
FIXED = "optax==0.2.4"
NEEDS = ["etils[epy]"]
JAX = "0.7.2"
FAULT = "nonfinite"
CULPRIT = [("optax/losses/_self_supervised.py", "ntxent")]
X64 = False


def loss(params, features, identities):
    embeddings = jax.nn.relu(features @ params["w"])
    return optax.losses.ntxent(embeddings, identities, temperature=0.5)


def make_args():
    params = {"w": jnp.array([[0.9, 0.2, 0.4], [0.1, 0.7, 0.5]])}
    features = jnp.array([[1.0, 0.2], [0.8, -0.1], [0.1, 1.2], [-0.6, -0.9], [0.3, 0.9]])
    return params, features, jnp.array([0, 0, 1, 1, 1])

"""A KL penalty between two policies has a NaN gradient when illegal actions are masked with -inf."""

import distrax
import jax.numpy as jnp

# Fixed by https://github.com/google-deepmind/distrax/commit/c013670
PACKAGE = "distrax==0.1.2"
FIXED = "distrax==0.1.3"
NEEDS = ["tfp-nightly==0.26.0.dev20261216", "setuptools<80"]
JAX = "0.7.2"
FAULT = "nonfinite"
CULPRIT = [("distrax/_src/distributions/categorical.py", "_kl_divergence_categorical_categorical")]
X64 = False


def loss(params, observations, legal, old_logits):
    policy = distrax.Categorical(logits=jnp.where(legal, observations @ params["w"], -jnp.inf))
    before = distrax.Categorical(logits=jnp.where(legal, old_logits, -jnp.inf))
    return policy.kl_divergence(before).mean()


def make_args():
    params = {"w": jnp.array([[0.5, -0.2, 0.1], [0.3, 0.8, -0.6]])}
    legal = jnp.array([[True, True, True], [True, False, True]])
    return params, jnp.array([[1.0, 0.5], [-0.4, 1.2]]), legal, jnp.array([[0.2, 0.1, -0.3], [0.6, 0.0, 0.4]])

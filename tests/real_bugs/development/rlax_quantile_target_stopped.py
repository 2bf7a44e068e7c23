"""A quantile Q-learning loss gives its target no gradient, though it is asked not to stop it."""

import jax
import jax.numpy as jnp
import numpy as np

# Both releases use these names on import, and JAX has since dropped them.
jax.tree_util.tree_multimap = jax.tree_multimap = jax.tree.map
jax.interpreters.pxla.multi_host_supported_collectives = set()
jnp.DeviceArray = jax.Array

import rlax

# Fixed by https://github.com/google-deepmind/rlax/commit/66ea2d6
PACKAGE = "rlax==0.1.1"
FIXED = "rlax==0.1.2"
NEEDS = ["distrax", "dm-env"]
JAX = "0.7.2"
FAULT = "zero"
CULPRIT = [("rlax/_src/value_learning.py", "quantile_q_learning")]
X64 = False


def loss(params, states, actions, rewards, following):
    levels = (jnp.arange(3) + 0.5) / 3
    discount = jax.nn.sigmoid(params["patience"])

    def error(state, action, reward, after):
        now, then = params["quantiles"][state], params["quantiles"][after]
        return rlax.quantile_q_learning(now, levels, action, reward, discount, then, then, huber_param=1.0, stop_target_gradients=False)

    return jax.vmap(error)(states, actions, rewards, following).mean()


def make_args():
    quantiles = np.sort(np.random.default_rng(0).normal(size=(2, 3, 2)), axis=1).astype("float32")
    params = {"quantiles": jnp.asarray(quantiles), "patience": jnp.array(1.5)}
    return params, jnp.array([0, 1, 1]), jnp.array([1, 0, 1]), jnp.array([0.5, -0.2, 1.0]), jnp.array([1, 1, 0])

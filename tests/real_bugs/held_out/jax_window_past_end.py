"""Windows cut under vmap give no gradient when they start too late, though their values are those of the last full window."""

import jax
import jax.numpy as jnp

# Fixed by https://github.com/jax-ml/jax/commit/0b4a4407b7
PACKAGE = "jax==0.8.2"
FIXED = "jax==0.9.0"
NEEDS = []
JAX = "0.8.2"
FAULT = "wrong"
CULPRIT = [("jax/_src/lax/slicing.py", "_dynamic_slice_batching_rule")]
X64 = False


def loss(params, starts, clips):
    windows = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(params["signal"], start, 3))(starts)
    return jnp.mean((windows - clips) ** 2)


def make_args():
    clips = jnp.array([[0.1, 0.5, 0.2], [0.4, -0.3, 0.8], [1.0, 0.6, -0.5], [-0.7, 1.5, 0.3]])
    return {"signal": jnp.linspace(-1.0, 1.0, 8)}, jnp.array([0, 2, 5, 6]), clips

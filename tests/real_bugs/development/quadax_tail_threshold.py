"""An integral from a learned threshold to infinity has a finite value and a NaN gradient for the threshold."""

import jax.numpy as jnp
from quadax import quadgk

# Fixed by https://github.com/f0uriest/quadax/commit/6548849
PACKAGE = "quadax==0.2.13"
FIXED = "quadax==0.3.0"
NEEDS = []
JAX = "0.7.2"
FAULT = "nonfinite"
CULPRIT = [("quadax/utils.py", "map_interval"), ("quadax/utils.py", "_map_ainf_inv")]
X64 = False


def loss(params, premium):
    def payout(claim, scale):
        return claim * jnp.exp(-claim / scale) / scale

    expected, _ = quadgk(payout, jnp.array([params["threshold"], jnp.inf]), (params["scale"],))
    return (expected - premium) ** 2


def make_args():
    return {"threshold": jnp.array(0.8), "scale": jnp.array(1.5)}, jnp.array(1.0)

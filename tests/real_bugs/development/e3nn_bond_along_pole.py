"""An equivariant convolution's gradient for the positions is wrong when a bond lies along the y axis."""

import e3nn_jax as e3nn
import jax.numpy as jnp

# Fixed by https://github.com/e3nn/e3nn-jax/commit/74d1fcc
PACKAGE = "e3nn-jax==0.17.3"
FIXED = "e3nn-jax==0.17.4"
NEEDS = ["sympy", "attrs", "flax", "dm-haiku"]
JAX = "0.7.2"
FAULT = "wrong"
CULPRIT = [("e3nn_jax/_src/tensor_product_with_spherical_harmonics.py", "impl")]
X64 = False


def loss(params, dipoles, wanted):
    bonds = e3nn.IrrepsArray("1o", params["neighbours"] - params["centre"])
    messages = e3nn.tensor_product_with_spherical_harmonics(e3nn.IrrepsArray("1o", dipoles), bonds, 1)
    return jnp.sum((messages.filter(keep="1e").array.sum(axis=0) - wanted) ** 2)


def make_args():
    params = {"centre": jnp.zeros(3), "neighbours": jnp.array([[0.0, 1.1, 0.0], [0.9, -0.4, 0.3]])}
    return params, jnp.array([[0.3, -0.5, 0.8], [-0.6, 0.2, 0.4]]), jnp.array([0.2, -0.1, 0.5])

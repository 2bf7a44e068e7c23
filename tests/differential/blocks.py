"""What losses are made of. A block maps a vector of any length and inexact dtype to another like it.

Blocks are smooth and keep their values small, so any chain of them is healthy in every dtype.
"""

import jax
import jax.numpy as jnp
from jax import lax


def elementwise(h):
    return jnp.sin(h / 2) * jnp.exp(-h / 4)


def masked(h):
    return jnp.where(jnp.arange(h.size) % 2 == 0, h, h * h / 2)


def matmul(h):
    width = 8 if h.size % 8 == 0 else 1
    return (h.reshape(-1, width) @ jnp.full((width, width), 1 / width, h.dtype)).ravel()


def mean(h):
    """The mean, summed in 32 bits or more so that it can't overflow. It is 0 for an empty array."""
    return jnp.sum(h.astype(jnp.promote_types(h.dtype, jnp.float32))) / max(h.size, 1)


def reduction(h):
    return (h + mean(h).astype(h.dtype)) / 2


def gather(h):
    return h[jnp.arange(h.size) // 2]


def scatter(h):
    return h.at[::3].add(h[::3] / 4)


def scan(h):
    return lax.scan(lambda carry, _: (jnp.sin(carry / 2) + h / 2, None), h, length=3)[0]


def cond(h):
    return lax.cond(mean(h).real > -10, lambda h: h / 2, jnp.cos, h)


def while_loop(h):
    """JAX has no reverse mode for `while`, so the loop makes a constant."""
    halve = lambda state: (state[0] + 1, state[1] / 2)
    return h / 2 + lax.while_loop(lambda state: state[0] < 2, halve, (0, lax.stop_gradient(h)))[1]


@jax.custom_jvp
def custom_jvp(h):
    return h * h / 2


custom_jvp.defjvps(lambda tangent, out, h: h * tangent)


@jax.custom_vjp
def custom_vjp(h):
    return jnp.sin(h)


custom_vjp.defvjp(lambda h: (jnp.sin(h), h), lambda h, cotangent: (jnp.cos(h) * cotangent,))


def remat(h):
    return jax.checkpoint(elementwise)(h)


def inner_jit(h):
    return jax.jit(elementwise)(h)


def random(h):
    return h * jax.random.bernoulli(jax.random.key(1), 0.8, h.shape)


BLOCKS = {
    block.__name__: block
    for block in (
        *(elementwise, masked, matmul, reduction, gather, scatter, random),
        *(scan, cond, while_loop, custom_jvp, custom_vjp, remat, inner_jit),
    )
}


def bad_value(h):
    return jnp.sum(jnp.sqrt(-1 - jnp.abs(h)))  # culprit


def bad_gradient(h):
    """Zero, with an infinite slope."""
    return jnp.sum(jnp.sqrt(h.real - lax.stop_gradient(h.real)))  # culprit


FAULTS = {"value": bad_value, "gradient": bad_gradient}
SHARE_WITH_A_FAULT = 0.2


def draw_fault(rng):
    return rng.choice(list(FAULTS)) if rng.random() < SHARE_WITH_A_FAULT else None

"""Splits an advected, diffusing field over four devices; the halo is exchanged once for both stages of Heun's step."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

DIFFERS = "value"
ARGNUMS = 0
DEVICES = 4
DT, STEPS = 0.1, 6


def reference(params, u, observed):
    def rate(u):
        north, south = jnp.roll(u, 1, 0), jnp.roll(u, -1, 0)
        laplacian = north + south + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1) - 4 * u
        return params["diffusivity"] * laplacian - params["speed"] * (south - north) / 2 + u * (1 - u)

    for _ in range(STEPS):
        first = rate(u)
        u = u + DT / 2 * (first + rate(u + DT * first))
    return jnp.mean((u - observed) ** 2)


def halos(u):
    above = jax.lax.ppermute(u[-1:], "rows", [(i, (i + 1) % DEVICES) for i in range(DEVICES)])
    below = jax.lax.ppermute(u[:1], "rows", [((i + 1) % DEVICES, i) for i in range(DEVICES)])
    return above, below


def tendency(params, u, edges):
    tall = jnp.concatenate([edges[0], u, edges[1]])  # culprit
    wide = jnp.pad(u, [(0, 0), (1, 1)], "wrap")
    spread = jnp.diff(tall, 2, 0) + jnp.diff(wide, 2, 1)
    return u - u * u + spread * params["diffusivity"] + 0.5 * params["speed"] * (tall[:-2] - tall[2:])


def device_loss(params, u, observed):
    def step(u, _):
        edges = halos(u)
        guess = u + DT * tendency(params, u, edges)
        return 0.5 * (u + guess + DT * tendency(params, guess, edges)), None  # culprit

    u, _ = jax.lax.scan(step, u, length=STEPS)
    return jax.lax.pmean(jnp.square(observed - u).mean(), "rows")


def candidate(params, u, observed):
    mesh = Mesh(np.array(jax.devices()[:DEVICES]), ("rows",))
    specs = {"diffusivity": P("rows"), "speed": P()}, P("rows"), P("rows")
    return jax.shard_map(device_loss, mesh=mesh, in_specs=specs, out_specs=P())(params, u, observed)


def make_args():
    rng = np.random.default_rng(44)
    uniform = lambda low, high, *shape: jnp.asarray(rng.uniform(low, high, shape), jnp.float32)
    params = {"diffusivity": uniform(0.2, 0.5, 20, 7), "speed": uniform(0.5, 1, 7)}
    return params, uniform(0, 1, 20, 7), uniform(0, 1, 20, 7)

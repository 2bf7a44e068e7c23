"""Scans a Kalman filter with Cholesky solves and Joseph's update instead of looping with inverses; nothing went wrong."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular

DIFFERS = "none"
ARGNUMS = 0


def reference(params, observations):
    a, c = params["transition"], params["emission"]
    q, r = jnp.diag(jnp.exp(params["log_q"])), jnp.diag(jnp.exp(params["log_r"]))
    mean, covariance, total = jnp.zeros(len(a), a.dtype), jnp.eye(len(a), dtype=a.dtype), 0.0
    for y in observations:
        mean, covariance = a @ mean, a @ covariance @ a.T + q
        innovation, s = y - c @ mean, c @ covariance @ c.T + r
        inverse = jnp.linalg.inv(s)
        total = total + 0.5 * (innovation @ inverse @ innovation + jnp.log(jnp.linalg.det(2 * jnp.pi * s)))
        gain = covariance @ c.T @ inverse
        mean, covariance = mean + gain @ innovation, covariance - gain @ c @ covariance
    return total / len(observations)


def candidate(params, observations):
    a, c = params["transition"], params["emission"]
    q, r, eye = jnp.exp(params["log_q"]), jnp.exp(params["log_r"]), jnp.eye(len(a), dtype=a.dtype)

    def step(state, y):
        mean, covariance = state
        cross = c @ covariance
        root = jnp.linalg.cholesky(cross @ c.T + jnp.diag(r))
        innovation = y - c @ mean
        white = solve_triangular(root, innovation, lower=True)
        gain = cho_solve((root, True), cross).T
        keep = eye - gain @ c
        covariance = keep @ covariance @ keep.T + (gain * r) @ gain.T
        state = a @ (mean + gain @ innovation), jnp.einsum("ij,jk,lk->il", a, covariance, a) + eye * q
        return state, white @ white / 2 + jnp.log(jnp.diagonal(root)).sum()

    _, terms = jax.lax.scan(step, (jnp.zeros(len(a), a.dtype), a @ a.T + eye * q), observations)
    return terms.mean() + len(c) / 2 * np.log(2 * np.pi)


def make_args():
    rng = np.random.default_rng(55)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    params = {"transition": 0.8 * init(6, 6), "emission": init(4, 6), "log_q": init(6) - 1, "log_r": init(4) - 4}
    return params, normal(8, 4)

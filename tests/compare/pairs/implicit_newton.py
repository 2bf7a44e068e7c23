"""Replaces unrolled Newton steps by a while loop with a custom_jvp; the rule's slope in the eccentricity has the wrong angle."""

import jax
import jax.numpy as jnp
import numpy as np

DIFFERS = "gradient"
ARGNUMS = 0


def reference(params, times, observed):
    total = 0.0
    for period, e, phase, amplitude in zip(params["period"], params["e"], params["phase"], params["amplitude"]):
        anomaly = mean = 2 * jnp.pi * times / period + phase
        for _ in range(7):
            anomaly = anomaly - (anomaly - e * jnp.sin(anomaly) - mean) / (1 - e * jnp.cos(anomaly))
        total = total + amplitude * ((jnp.cos(anomaly) - e) / (1 - e * jnp.cos(anomaly)) + e)
    return jnp.mean((total - observed) ** 2)


@jax.custom_jvp
def kepler(mean, e):
    def improve(state):
        count, anomaly = state
        return count + 1, anomaly + (mean + e * jnp.sin(anomaly) - anomaly) / (1 - e * jnp.cos(anomaly))

    return jax.lax.while_loop(lambda state: state[0] < 8, improve, (0, mean + e * jnp.sin(mean)))[1]


@kepler.defjvp
def kepler_jvp(primals, tangents):
    (mean, e), (dmean, de) = primals, tangents
    anomaly = kepler(mean, e)
    gain = jnp.reciprocal(1 - e * jnp.cos(anomaly))
    lever = jnp.sin(mean)  # culprit
    return anomaly, gain * (dmean + lever * de)  # culprit


def candidate(params, times, observed):
    e = params["e"]
    cosine = jnp.cos(kepler(jnp.outer(times, 2 * jnp.pi / params["period"]) + params["phase"], e))
    shapes = (1 - e * e) * cosine / (1 - cosine * e)
    residual = observed - shapes @ params["amplitude"]
    return residual @ residual / len(times)


def make_args():
    rng = np.random.default_rng(47)
    uniform = lambda low, high, n=3: jnp.asarray(rng.uniform(low, high, n), jnp.float32)
    params = {"period": uniform(3, 9), "e": uniform(0.05, 0.3), "phase": uniform(0, 6), "amplitude": uniform(1, 2)}
    return params, uniform(0, 10, 40), uniform(-2, 2, 40)

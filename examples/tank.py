"""A tank drains for 600 steps until an Euler step takes its level below zero. Pass a file name to save the picture."""

import sys

import jax
import jax.numpy as jnp

import gradguard as gg

GRAVITY, AREA, DT = 9.81, 0.5, 0.05


def inflow(pump, time):
    demand = 1 + 0.5 * jnp.sin(time)
    return pump * demand * jnp.exp(-time / 3)


def outflow(orifice, level):
    speed = jnp.sqrt(2 * GRAVITY * level)
    return orifice * speed


def simulate(params, times):
    def step(level, time):
        change = inflow(params["pump"], time) - outflow(params["orifice"], level)
        level = level + DT * change / AREA
        return level, level

    return jax.lax.scan(step, params["start"], times)[1]


def loss(params, times, measured):
    error = simulate(params, times) - measured
    return jnp.mean(error**2)


if __name__ == "__main__":
    times = DT * jnp.arange(600)
    params = {"pump": 0.05, "orifice": 0.012, "start": 1.0}
    try:
        gg.checked(jax.jit(loss))(params, times, jnp.exp(-times / 8))
    except gg.GradientError as error:
        error.report.show()
        for path in sys.argv[1:]:
            error.report.save(path)

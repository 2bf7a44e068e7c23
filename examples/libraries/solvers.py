"""Diffrax and Optimistix: a NaN behind "maximum number of steps", and a recycle loop that was cut short."""

import diffrax
import jax
import jax.numpy as jnp
import optimistix as optx

import gradguard as gg


def outflow(t, level, outlet):
    return -outlet * jnp.sqrt(level)


def safe_outflow(t, level, outlet):
    return -outlet * gg.safe_sqrt(level)


def last_level(outlet, field=outflow):
    options = {"stepsize_controller": diffrax.PIDController(rtol=1e-4, atol=1e-4), "max_steps": 200}
    solution = diffrax.diffeqsolve(diffrax.ODETerm(field), diffrax.Heun(), 0.0, 5.0, 0.1, 1.0, outlet, **options)
    return solution.ys[-1]


print(gg.explain(last_level)(1.0))
print(f"\nCured: the tank ends at {abs(last_level(1.0, safe_outflow)):.3f}\n")


def recycle(rate, steps):
    again = lambda flow, rate: 0.95 * (1 + flow) / (1 + rate * 0.05 * jnp.sqrt(1 + flow))
    solver = optx.FixedPointIteration(rtol=1e-6, atol=1e-6)
    return optx.fixed_point(again, solver, 0.0, rate, max_steps=steps, throw=False).value


print(gg.explain(lambda rate: recycle(rate, steps=10), verify=True)(0.2))
verdict = gg.verify_grad(lambda rate: recycle(rate, steps=1000))(0.2).verdict
print(f"\nCured: with 1,000 steps the gradient is {jax.grad(recycle)(0.2, 1000):.2f}, which is {verdict}")

"""MuJoCo MJX: a ball that rests on a plane has a NaN gradient, from a power deep inside the library."""

import jax
import jax.numpy as jnp
import mujoco
from mujoco import mjx

import gradguard as gg

SCENE = """
<mujoco>
  <option iterations="1" ls_iterations="4"/>
  <default><geom solimp="0.9 0.95 0.001 0.5 2.5"/></default>
  <worldbody>
    <geom type="plane" size="1 1 0.1"/>
    <body><freejoint/><geom type="sphere" size="0.1"/></body>
  </worldbody>
</mujoco>
"""
model = mjx.put_model(mujoco.MjModel.from_xml_string(SCENE))
data = mjx.make_data(model)


def speed(height):
    start = data.replace(qpos=data.qpos.at[2].set(height))
    return mjx.step(model, start).qvel[2]


def cured(height):
    start = data.replace(qpos=data.qpos.at[2].set(height))
    return gg.stabilize(mjx.step)(model, start).qvel[2]


height, step = jnp.float32(0.095), 1e-3
print(gg.explain(speed)(height))

with_slope = jax.jit(jax.value_and_grad(cured))
difference = (with_slope(height + step)[0] - with_slope(height - step)[0]) / (2 * step)
print(f"\nCured: the gradient is {with_slope(height)[1]:.3f}, and differences give {difference:.3f}")

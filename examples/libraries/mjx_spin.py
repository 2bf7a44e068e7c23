"""MuJoCo MJX: a body that is at rest seems not to turn when it is spun."""

import jax.numpy as jnp
import mujoco
from mujoco import mjx

import gradguard as gg

SCENE = """<mujoco><worldbody><body><freejoint/><geom type="sphere" size="0.1"/></body></worldbody></mujoco>"""
model = mjx.put_model(mujoco.MjModel.from_xml_string(SCENE))
data = mjx.make_data(model)


def tilt(spin):
    start = data.replace(qvel=data.qvel.at[3:].set(spin))
    return mjx.step(model, start).qpos[4]


print(gg.explain(tilt, verify=True)(jnp.zeros(3)))

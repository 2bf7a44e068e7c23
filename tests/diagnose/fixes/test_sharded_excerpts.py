"""A large step whose parameters are sharded gets its patch from an excerpt too."""

import pytest
from support import python, script

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np
import gradguard as gg
from gradguard._diagnose.fixes.excerpt import failing_rows, selection
from gradguard._replay import replay

replay.LARGE_WORK, selection.SMALL, failing_rows.MAX_ENTRIES = 0, 0, 100
mesh = jax.sharding.Mesh(jax.devices(), "devices")
by_rows, by_columns = jax.NamedSharding(mesh, jax.P("devices")), jax.NamedSharding(mesh, jax.P(None, "devices"))

def loss(weights, x):
    for w in weights:
        x = jax.lax.with_sharding_constraint(jnp.tanh(jnp.tanh(jnp.tanh(x @ w) @ w) @ w) @ w + x, by_rows)
        x = (x + 0.1 * jnp.where(x > 0, jnp.sqrt(x), 0)) @ w
    return jnp.mean(x**2)

random = np.random.default_rng(0)
weights = [jax.device_put(np.float32(random.normal(size=(8, 8)) / 4), by_columns) for _ in range(4)]
report = gg.explain(loss)(weights, jax.device_put(np.float32(random.normal(size=(40, 8))), by_rows))
(finding,) = report.findings
assert finding.details["proof"]["excerpt"] and report.patch(), report
"""


@pytest.mark.slow
def test_parameters_on_four_devices(tmp_path):
    run = python(script(tmp_path, PROGRAM), JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    assert run.returncode == 0, run.stderr

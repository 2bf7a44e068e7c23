"""Run twice at once by `test_steps.py`, with a coordinator's address and the process's index."""

import faulthandler
import sys

import jax
import jax.numpy as jnp
import numpy as np

import gradguard as gg

faulthandler.dump_traceback_later(280, exit=True)  # a hang says where it is
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
DEVICES = jax.device_count()
MESH = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
X = np.float32(np.random.default_rng(0).normal(size=(4 * DEVICES, 16)))
W = np.linspace(-1, 1, 16, dtype=np.float32)


def step_with(total, key_of_device):
    def loss(w, x, key):
        return jnp.mean(((x * jax.random.bernoulli(key, 0.8, x.shape)) @ w - x[:, 0]) ** 2)

    def step(state, x):
        key, dropout_key = jax.random.split(state["key"])
        value, grad = jax.value_and_grad(loss)(state["w"], x, key_of_device(dropout_key))
        return {"w": state["w"] - 0.1 * total(grad, "data"), "key": key}, jax.lax.pmean(value, "data")

    return step


def own_key(key):
    return jax.random.fold_in(key, jax.lax.axis_index("data"))


def put(x, spec):
    return jax.make_array_from_callback(x.shape, jax.NamedSharding(MESH, spec), x.__getitem__)


def under_shard_map(step):
    step = jax.shard_map(step, mesh=MESH, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P(), check_vma=False)
    state = {"w": put(W, jax.P()), "key": put(np.asarray(jax.random.PRNGKey(0)), jax.P())}
    return gg.audit_step(jax.jit(step))(state, put(X, jax.P("data")))


def under_pmap(step):
    local = jax.local_device_count()
    state = jax.tree.map(lambda x: np.stack([x] * local), {"w": W, "key": jax.random.PRNGKey(0)})
    return gg.audit_step(jax.pmap(step, "data"))(state, X.reshape(2, local, 4, -1)[jax.process_index()])


def failed(report):
    return {finding.details["check"]: finding for finding in report.findings}


report = under_shard_map(step_with(jax.lax.pmean, own_key))
assert [check.status for check in report.checks] == ["passed"] * 5, report
found = failed(under_shard_map(step_with(jax.lax.psum, lambda key: key)))
assert found.keys() == {"loss_slope", "key_reuse"} and found["loss_slope"].details["factor"] == DEVICES, found
without_sum = step_with(lambda grad, axis: grad, own_key)
assert failed(under_shard_map(without_sum)).keys() == {"replicas"}

# JAX traces a pmap over the local devices alone, so dividing by the number of all devices must not count as a fault.
report = under_pmap(step_with(lambda grad, axis: jax.lax.psum(grad, axis) / DEVICES, own_key))
if jax.__version_info__ < (0, 8):
    assert [finding.kind for finding in report.findings] == ["unverified"], report
else:
    notes = {check.name: check.note for check in report.checks if check.status == "passed"}
    assert not report.findings and "loss_slope" not in notes and "this process's devices" in notes["replicas"], report
    assert "8 rows" in notes["batch_split"], report
    assert failed(under_pmap(without_sum)).keys() == {"replicas"}
print("all passed")

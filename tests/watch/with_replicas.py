"""Run by `test_devices.py`: with 4 devices, or twice at once with a coordinator's address and the process's index."""

import faulthandler
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import gradguard as gg

faulthandler.dump_traceback_later(280, exit=True)  # a hang says where it is
if sys.argv[1:]:
    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
DEVICES = jax.device_count()


def loss(w, x):
    return jnp.mean((x @ w - jnp.sin(x[:, 0])) ** 2)


def batch(index):
    return np.float32(np.random.default_rng(index).normal(size=(2 * DEVICES, 4)))


def findings_of(step, state, batch, count=20):
    reports = []
    watched = gg.watch(step, history=64, on_fault=reports.append)
    for index in range(count):
        state, _ = jax.block_until_ready(watched(state, batch(index)))
    del watched  # a comparison that is yet to be read must outlive it
    gg.wait()
    return [report.findings[0] for report in reports]


def declared_replicas(summed_until, count=40):
    mesh = jax.make_mesh((DEVICES,), ("data",), (jax.sharding.AxisType.Explicit,))
    put = lambda x, spec: jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)
    specs = {"w": jax.P(), "count": jax.P(), "own": jax.P("data"), "mask": jax.P()}

    @functools.partial(jax.jit, donate_argnums=0)
    @jax.shard_map(mesh=mesh, in_specs=(specs, jax.P("data")), out_specs=(specs, jax.P()), check_vma=False)
    def step(state, x):
        value, grad = jax.value_and_grad(loss)(state["w"], x)
        grad = jnp.where(state["count"] < summed_until, jax.lax.pmean(grad, "data"), grad)
        new = {"w": state["w"] - 0.1 * grad, "count": state["count"] + 1, "own": state["own"] + x.mean()}
        return state | new, jax.lax.pmean(value, "data")

    state = {"w": np.ones(4, np.float32), "count": np.zeros((), np.float32), "own": np.zeros(DEVICES, np.float32)}
    state["mask"] = np.full(4, -1e30, np.float32)
    with jax.set_mesh(mesh), jax.debug_infs(True):
        return findings_of(step, jax.tree.map(put, state, specs), lambda index: put(batch(index), jax.P("data")), count)


def under_pmap(is_summed, w=1, rates=0.1):
    def step(state, x):
        key, noise_key = jax.random.split(state["key"])
        noisy = x - state["mean"] + 0.1 * jax.random.normal(noise_key, x.shape)
        value, grad = jax.value_and_grad(loss)(state["w"], noisy)
        grad = jax.lax.pmean(grad, "data") if is_summed else grad
        changed = {"w": state["w"] - state["rate"] * grad, "mean": 0.9 * state["mean"] + 0.1 * x.mean(0), "key": key}
        return state | changed, value

    keys = jax.random.split(jax.random.key(0), DEVICES)
    zeros = np.zeros((DEVICES, 4), np.float32)
    state = {"w": zeros + w, "mean": zeros, "rate": zeros[:, 0] + rates, "key": keys, "metric": batch(0)[:DEVICES, 0]}
    return findings_of(jax.pmap(step, "data"), state, lambda index: batch(index).reshape(DEVICES, 2, 4))


assert declared_replicas(summed_until=40) == []
(finding,) = declared_replicas(summed_until=5)
assert (finding.kind, finding.severity, finding.leaves) == ("differs", "warning", ["state['w']"]), finding
assert (finding.details["origin"]["step"], finding.details["step"]) == (0, 16) and finding.details["gap"] > 0.1

if jax.process_count() == 1:
    assert len(declared_replicas(summed_until=0, count=1)) == 1
    assert under_pmap(is_summed=True) == []
    assert under_pmap(is_summed=False, w=batch(0)[:DEVICES]) == []  # an ensemble
    assert under_pmap(is_summed=False, rates=np.float32(np.arange(DEVICES) / 50)) == []  # a sweep
    expected = [["state['w']"]] if jax.__version_info__ >= (0, 8) else []
    assert [finding.leaves for finding in under_pmap(is_summed=False)] == expected
print("all passed")

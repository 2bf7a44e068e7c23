"""Programs lowered for platforms that aren't here. Nothing is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src import xla_bridge
from jax._src.interpreters import mlir
from support import BAD, GOOD, TESTS, blames, further, python, report_raised_by, root_loss, script

import gradguard as gg
from gradguard._delivery import stopping
from gradguard._delivery.fault_queue import FaultQueue
from gradguard._delivery.faults import Fault
from gradguard._device import alarm
from gradguard._jax import placement
from gradguard._jax.config import enable_x64


class NoBackend:
    """All that lowering a callback asks of a TPU's client."""

    def make_python_callback_from_host_send_and_recv(self, callback, *args):
        return callback


def lowered_for(platform, fun, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mlir.ModuleContext, "get_backend", lambda self, optional=False: NoBackend())
        return jax.jit(fun).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def train_step(w, x):
    optimizer = gg.monitor(gg.guard(optax.adam(0.1)), print)
    grads = gg.checked_grad(lambda w: root_loss(w * x))(w)
    updates, state = optimizer.update(gg.check_range(grads, -1e9, 1e9), optimizer.init(w), w)
    return w + updates, state


@pytest.mark.parametrize(("platform", "call"), [("tpu", "stablehlo.send"), ("cuda", "python_gpu_callback")])
def test_a_step_lowers(platform, call):
    assert call in lowered_for(platform, train_step, GOOD, GOOD)


def test_a_callback_needs_no_cpu_device(monkeypatch):
    """As under JAX_PLATFORMS=cuda, where `jax.debug.callback` fails."""
    local_devices = xla_bridge.local_devices

    def without_cpu(*args, backend=None, **kwargs):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return local_devices(*args, backend=backend, **kwargs)

    step = jax.jit(gg.checked_grad(root_loss))
    step(GOOD)
    monkeypatch.setattr(xla_bridge, "local_devices", without_cpu)
    assert blames(report_raised_by(lambda: step(BAD)).findings[0])


def test_a_tpu_without_a_cpu_backend_says_so_when_it_is_compiled(monkeypatch):
    monkeypatch.setattr(alarm, "has_backend", lambda platform: False)
    with pytest.warns(gg.GradientWarning, match="unless JAX_PLATFORMS includes cpu"):
        assert "stablehlo.send" not in lowered_for("tpu", gg.checked_grad(root_loss), GOOD)


@pytest.mark.parametrize("local_count", [8, 4])
def test_a_tpu_is_never_left_to_raise_from_a_callback(local_count):
    where = placement.Placement(True, "tpu", devices=8, local_count=local_count, in_loop=True)
    queue = FaultQueue("raise")
    queue.errors, queue.cleared_caches_at = [FloatingPointError()], 1
    for queue.steps in (4, 999, 1999):
        assert not stopping.must_fail_now(queue, Fault(), where)
        stopping.fail_if_overdue(queue, where)


def test_64_bit_values_arrive_whole():
    x = np.array([1.0, -1e-300])
    with enable_x64(True):
        finding = report_raised_by(lambda: jax.jit(gg.checked(jnp.sqrt))(x)).findings[0]
    assert "-1e-300" in finding.cause


SHARDED_FOR_TPU = """
import sys, warnings
import jax, numpy as np
from device.test_platforms import lowered_for, train_step
from gradguard._jax import placement

hosts = int(sys.argv[1])
if hosts > 1:
    placement._local = lambda devices: tuple(devices[: len(devices) // hosts])
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    with jax.set_mesh(jax.make_mesh((4, 2), ("a", "b"), (kind, kind))), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        x = jax.device_put(np.ones((8, 6), np.float32), jax.P("a", "b"))
        mapped = jax.shard_map(lambda x: train_step(x, x)[0], in_specs=jax.P("a", "b"), out_specs=jax.P("a", "b"))
        for text in (lowered_for("tpu", train_step, x, x), lowered_for("tpu", mapped, x)):
            assert "stablehlo.send" in text and "InspectSharding" not in text and "python" not in text.lower()
            assert not any("stablehlo.send" in line and "8x6xf32" in line for line in text.splitlines())
    assert any("can't stop the run" in str(warning.message) for warning in said) == (hosts > 1)
"""


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [further(1), 2])
def test_a_sharded_step_lowers_for_tpus(tmp_path, hosts):
    environment = {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(TESTS)}
    run = python(script(tmp_path, SHARDED_FOR_TPU), hosts, **environment)
    assert run.returncode == 0, run.stderr[-3000:]

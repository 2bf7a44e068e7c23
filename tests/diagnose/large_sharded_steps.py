"""Run by `test_sharded.py`, on eight devices. The limits are lowered, so that a model of 6 MB counts as large."""

import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from held_memory import most_held, on_the_fullest_device
from jax.sharding import AxisType
from support import further

import gradguard as gg
from gradguard._checked import alarm, diagnose_step
from gradguard._delivery import pause
from gradguard._diagnose import pipeline
from gradguard._diagnose.entry_points import loss_subject
from gradguard._diagnose.fixes.excerpt import selection
from gradguard._diagnose.fixes.slopes import differences
from gradguard._jaxpr.devices import is_split
from gradguard._replay import float64_room, replay, sharded
from gradguard._replay.replay import Replay
from gradguard._replay.run import Run

LAYERS, WIDTH = 6, 512
MODEL_BYTES = 4 * LAYERS * WIDTH**2
MESH = jax.make_mesh((4, 2), ("a", "b"), (AxisType.Auto,) * 2)


@pytest.fixture(autouse=True)
def small_counts_as_large(monkeypatch):
    monkeypatch.setattr(replay, "LARGE_WORK", 0)
    monkeypatch.setattr(selection, "SMALL", 0)
    monkeypatch.setattr(differences, "MAX_COMPILED_INPUTS", WIDTH)
    monkeypatch.setattr(sharded, "MAX_GATHERED_BYTES", MODEL_BYTES // 2)
    monkeypatch.setattr(sharded, "PART_ENTRIES", WIDTH**2 // 8)


def put(x, *spec, mesh=MESH):
    return jax.device_put(np.float32(x), jax.NamedSharding(mesh, jax.P(*spec)))


def arguments(mesh=MESH):
    """Weights and batch are split by rows, for which XLA by itself gives every device the whole gradient."""
    random = np.random.default_rng(0)
    draw = lambda *shape: put(random.normal(size=shape) / WIDTH**0.5, ("a", "b"), mesh=mesh)
    return (draw(WIDTH), [draw(WIDTH, WIDTH) for _ in range(LAYERS)]), draw(8, WIDTH)


def model(params, x, activation):
    bias, (first, *others) = params
    x = activation(x @ first + bias)
    for w in others:
        x = x @ w
    return jnp.sum(x**2)


def root(x):
    return jnp.where(x > 0, jnp.sqrt(x), 0)


def masked_root(params, x):
    return model(params, x, root)


@jax.custom_vjp
def squash(x):
    return jnp.tanh(x)


squash.defvjp(lambda x: (jnp.tanh(x), jnp.tanh(x)), lambda y, cotangent: (cotangent * (1 - y),))


def wrong_rule(params, x):
    return model(params, x, lambda x: squash(10 * x))


def softplus(x):
    return jnp.log(1 + jnp.exp(1000 * x))


def overflow(params, x):
    return model(params, x, softplus)


@pytest.mark.proofs
@pytest.mark.parametrize("loss", [masked_root, further(wrong_rule), further(overflow)])
def test_the_parameters_are_never_gathered(loss):
    args = arguments()
    with most_held(0.02) as held:
        report = gg.explain(loss, verify=loss is wrong_rule)(*args)
    assert report.patch(), report
    assert held.host < MODEL_BYTES
    assert held.device < MODEL_BYTES or loss is overflow  # whose proof holds a dozen results of 64 bits


@pytest.mark.parametrize("spec", [("a",), (None, "b"), ("b", "a")])
def test_rows_come_from_the_shards_that_have_them(spec):
    x = np.arange(WIDTH**2, dtype=np.float32).reshape(WIDTH, WIDTH)
    np.testing.assert_array_equal(sharded.rows_on_host(put(x, *spec), 120, 300), x[120:300])
    parts = [part for (part,) in sharded.in_parts(put(x, *spec))]
    assert len(parts) == 8
    np.testing.assert_array_equal(sharded.joined(parts, x.shape), x)


def test_64_bits_leave_the_mesh_only_if_the_host_has_more_room(monkeypatch):
    run = Run(Replay(loss_subject(lambda w: jnp.vdot(w, w), 0, False, (arguments()[0][1][0],), {}), gradient=True))
    one_array = 8 * WIDTH**2
    monkeypatch.setattr(sharded, "MAX_GATHERED_BYTES", 0)

    def fit(platform, on_device, on_host):
        device = mock.Mock(platform=platform, memory_stats=lambda: {"bytes_limit": on_device * one_array})
        monkeypatch.setattr(float64_room, "devices_of", lambda value: {device})
        monkeypatch.setattr(float64_room, "room_on_host", lambda: on_host * one_array)
        found = float64_room.Float64Room().fit(run)
        return found.has_room_for_proof, found.is_on_mesh

    assert fit("gpu", on_device=10, on_host=10) == fit("gpu", on_device=10, on_host=100) == (True, True)
    assert fit("gpu", on_device=1, on_host=100) == fit("tpu", on_device=100, on_host=100) == (True, False)
    assert not fit("gpu", on_device=1, on_host=10)[0]


@pytest.fixture
def replayed(monkeypatch):
    """The last weights of each step that a diagnosis was run on."""
    found, run_stages = [], pipeline.run_stages

    def noting(subject, *rest):
        found.append(subject.traced.values[-2])
        return run_stages(subject, *rest)

    monkeypatch.setattr(diagnose_step, "run_stages", noting)
    return found


@pytest.mark.parametrize("kind", [AxisType.Auto, further(AxisType.Explicit)])
def test_a_step_goes_back_to_its_devices_while_its_loop_waits(replayed, kind):
    mesh, reports = MESH.update(axis_types=(kind,) * 2), []
    loss = lambda params, x: sum(jnp.sum(root(w)) for w in params[1]) + x.sum()
    params, x = arguments(mesh)
    with jax.set_mesh(mesh):
        jax.jit(gg.checked_grad(loss, on_fault=reports.append))(params, x)
        gg.wait()
    assert reports[0].findings[0].operation == "jnp.sqrt" and set(reports[0].findings[0].details["shard"]) == {"a", "b"}
    assert replayed[0].sharding.is_equivalent_to(params[1][-1].sharding, 2)
    np.testing.assert_array_equal(replayed[0], params[1][-1])


@pytest.mark.matrix
def test_a_loop_that_is_stopped_lends_its_devices_also_if_the_shardings_are_unknown(replayed, monkeypatch):
    monkeypatch.setattr(alarm, "caches_compilations", lambda: True)
    monkeypatch.setattr(pause, "PATIENCE_SECONDS", 60)
    step, args = jax.jit(gg.checked_grad(masked_root)), arguments()
    with pytest.raises(gg.GradientError, match="jnp.sqrt got") as caught:
        for _ in range(200):
            jax.block_until_ready(step(*args))
    assert is_split(replayed[0]) and "shard" not in caught.value.report.findings[0].details


def test_a_step_is_gathered_if_its_loop_runs_on(replayed, monkeypatch):
    monkeypatch.setattr(pause, "PATIENCE_SECONDS", 0.1)
    has_report, (params, x) = threading.Event(), arguments()
    jax.jit(gg.checked_grad(masked_root, on_fault=lambda report: has_report.set()))(params, x)
    assert has_report.wait(120) and isinstance(replayed[0], np.ndarray)
    np.testing.assert_array_equal(replayed[0], params[1][-1])


@pytest.mark.matrix
def test_a_step_is_gathered_if_its_devices_run_out_of_memory(replayed, monkeypatch):
    def refuse(*args):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.")

    monkeypatch.setattr(diagnose_step, "on_own_devices", refuse)
    jax.jit(gg.checked_grad(masked_root))(*arguments())
    with pytest.raises(gg.GradientError, match="jnp.sqrt got"):
        gg.wait()
    assert isinstance(replayed[0], np.ndarray)


def test_the_meter_sees_a_gathered_array():
    (_, weights), _ = arguments()
    with most_held() as held:
        gathered = [jnp.asarray(np.asarray(w)) for w in weights]
    assert min(held.host, on_the_fullest_device()) >= sum(w.nbytes for w in gathered)

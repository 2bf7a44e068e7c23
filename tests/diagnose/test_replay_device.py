"""Where a replay runs. The tests that need a second device run in a process of their own, which the last test starts.

There the second CPU device stands for the accelerator, and the first is the host.
"""

import dataclasses
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core

import gradguard as gg
from gradguard._delivery.budget import within
from gradguard._delivery.deadline import OutOfTime
from gradguard._diagnose import pipeline, replay_device, stages
from gradguard._diagnose.entry_points import loss_subject
from gradguard._diagnose.replay_device import replay_where_it_fits
from gradguard._jax.runtime_errors import is_out_of_memory, kernel_missing_on_cpu
from gradguard._jaxpr import devices
from gradguard._report import Finding, Frame, Report

pytestmark = pytest.mark.proofs

two_devices = pytest.mark.skipif(jax.device_count() < 2, reason="it runs in the process of test_on_two_devices")
HOST, DEVICE = jax.devices()[0], jax.devices()[-1]
X = np.array([1.0, -1.0], np.float32)


def loss(x):
    return jnp.sum(jnp.sqrt(x))


def subject_of(fun, *args):
    return loss_subject(fun, 0, False, args, {})


def out_of_memory():
    return jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes.")


def run_gpu_kernel():
    primitive = core.Primitive("gpu_only")
    primitive.def_abstract_eval(lambda x: x)
    jax.jit(primitive.bind)(1.0)


def raise_out_of_memory():
    raise out_of_memory()


def where(subject):
    """The device on which an operation on all of a subject's arrays runs."""
    (device,) = jax.jit(lambda *xs: sum(map(jnp.sum, xs)))(*subject.traced.values, *subject.cotangents or ()).devices()
    return device


def fail_in(monkeypatch, name, failures):
    """Make a function of the diagnosis call `failures[device]` first. Gives the devices that it is called on."""
    original, places = getattr(pipeline, name), []

    def failing(*args):
        places.extend(jnp.zeros(()).devices())
        failures.get(places[-1], lambda: None)()
        return original(*args)

    monkeypatch.setattr(pipeline, name, failing)
    return places


def compiled_fault():
    """The first finding for a step that failed on DEVICE."""
    reports = []
    jax.jit(gg.checked_grad(loss, on_fault=reports.append))(jax.device_put(X, DEVICE)).block_until_ready()
    gg.wait()
    return reports[0].findings[0]


def test_room_is_what_training_has_never_needed():
    room = lambda stats: replay_device._room(types.SimpleNamespace(memory_stats=lambda: stats))
    assert room({"bytes_limit": 100, "peak_bytes_in_use": 70, "bytes_in_use": 10}) == 30
    assert room(None) == room({"bytes_in_use": 10}) == np.inf


def test_the_estimate_counts_every_iteration_of_a_differentiated_scan():
    def unrolled(x):
        return jax.lax.scan(lambda h, _: (jnp.sin(h), None), x, length=100)[0].sum()

    x = np.ones(1000, np.float32)
    subject = subject_of(unrolled, x)
    assert 100 * x.nbytes <= replay_device._bytes_needed(subject) <= 400 * x.nbytes
    assert replay_device._bytes_needed(dataclasses.replace(subject, wrt=())) <= 10 * x.nbytes


def test_the_platform_follows_the_default_device(monkeypatch):
    with jax.default_device("cpu"):
        assert devices.current_platform() == "cpu"
    monkeypatch.setattr(devices, "current_device", lambda: types.SimpleNamespace(platform="gpu"))
    assert devices.current_platform() == "cuda"


def test_real_errors_are_recognised(on_cpu):
    from jax.experimental import pallas

    shape = jax.ShapeDtypeStruct((2,), jnp.float32)
    for call, name in [
        (run_gpu_kernel, "the kernel gpu_only"),
        (lambda: jax.ffi.ffi_call("cuda_only", shape)(X).block_until_ready(), "the kernel cuda_only"),
        (lambda: pallas.pallas_call(lambda x, out: None, shape)(X), "a Pallas kernel"),
    ]:
        with pytest.raises(Exception) as caught:
            call()
        assert kernel_missing_on_cpu(caught.value) == name
        assert not is_out_of_memory(caught.value)


def test_without_a_cpu_backend_the_report_says_how_to_get_one(monkeypatch):
    for module in (replay_device, stages):
        monkeypatch.setattr(module, "host_device", lambda: None)
    monkeypatch.setattr(replay_device, "_room", lambda device: 0)
    places = fail_in(monkeypatch, "_faulty_run", {DEVICE: raise_out_of_memory})
    for finding in compiled_fault(), gg.explain(loss)(jax.device_put(X, DEVICE)).findings[0]:
        assert finding.cause.startswith("Not located: the replay ran out of memory")
        assert "JAX_PLATFORMS=cuda,cpu" in finding.cause
    assert places == [DEVICE, DEVICE]


def test_explain_is_not_ok_if_nothing_at_all_fits(monkeypatch):
    fail_in(monkeypatch, "_faulty_run", dict.fromkeys([HOST, devices.host_device()], raise_out_of_memory))
    monkeypatch.setattr(sys.modules[loss_subject.__module__], "run_plainly", lambda *_: raise_out_of_memory())
    report = gg.explain(loss)(X)
    assert not report.ok and "ran out of memory" in report.findings[0].cause


def test_a_second_try_that_is_cut_short_keeps_what_the_first_found():
    first = stages.Stages(Report([Finding("nonfinite", "located", frames=[Frame("model.py", 1, "loss")])]))
    first.start_over(False)
    assert first.cut_short(OutOfTime()).findings[0].cause == "located"


@two_devices
class TestTwoDevices:
    @pytest.fixture
    def full(self, monkeypatch):
        monkeypatch.setattr(replay_device, "_room", lambda device: 1)

    def test_within_keeps_the_default_device(self):
        with jax.default_device(DEVICE):
            assert within(10, lambda: jnp.zeros(()).devices()) == {DEVICE}

    def test_arrays_move_to_the_device_with_most_room(self, monkeypatch):
        monkeypatch.setattr(replay_device, "_room", {HOST: 1 << 20, DEVICE: 1 << 30}.get)
        committed, loose = jax.device_put(X, HOST), jnp.asarray(X)
        subject = subject_of(lambda x: loss(x * committed * loose), X)
        subject = dataclasses.replace(subject, cotangents=[jax.device_put(1.0, HOST)])
        assert replay_where_it_fits(subject, [HOST, DEVICE], where) == DEVICE

    def test_an_eager_call_is_replayed_where_its_arrays_are(self):
        assert replay_where_it_fits(subject_of(loss, jax.device_put(X, DEVICE)), (), where) == DEVICE

    def test_a_compiled_step_is_replayed_on_its_device(self, monkeypatch):
        places = fail_in(monkeypatch, "_faulty_run", {})
        assert compiled_fault().frames and places == [DEVICE]

    def test_a_full_device_is_left_alone(self, monkeypatch, full):
        places = fail_in(monkeypatch, "_faulty_run", {})
        assert compiled_fault().frames and places == [HOST]

    def test_a_gpu_kernel_on_a_full_device_is_named(self, monkeypatch, full):
        fail_in(monkeypatch, "_faulty_run", {HOST: run_gpu_kernel})
        cause = compiled_fault().cause
        assert cause.startswith("Not located: the device lacks the memory") and "gpu_only" in cause

    @pytest.mark.parametrize("stage", ["_faulty_run", "locate", "prove"])
    def test_explain_starts_on_the_device_and_falls_back(self, monkeypatch, full, stage):
        places = fail_in(monkeypatch, stage, {DEVICE: raise_out_of_memory})
        (finding,) = gg.explain(loss)(jax.device_put(X, DEVICE)).findings
        assert finding.frames and places == [DEVICE, HOST]

    def test_what_the_device_found_stays_if_the_host_lacks_a_kernel(self, monkeypatch):
        fail_in(monkeypatch, "prove", {DEVICE: raise_out_of_memory})
        fail_in(monkeypatch, "_faulty_run", {HOST: run_gpu_kernel})
        located, unfinished = gg.explain(loss)(jax.device_put(X, DEVICE)).findings
        assert located.frames and "ran out of memory" in unfinished.cause

    def test_an_array_that_only_a_rule_holds_moves_too(self, monkeypatch):
        scale = jax.device_put(X, DEVICE)
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (g * jnp.sqrt(scale),))
        fail_in(monkeypatch, "_faulty_run", {DEVICE: raise_out_of_memory})
        finding = gg.explain(lambda x: identity(x).sum())(jax.device_put(X, DEVICE)).findings[0]
        assert finding.kind == "nonfinite" and finding.frames

    def test_sharded_arrays_stay_on_their_mesh(self, full):
        x = jax.device_put(X, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data")))
        assert replay_where_it_fits(subject_of(loss, x), (), lambda subject: subject.traced.values[-1]) is x
        assert gg.explain(loss)(x).findings[0].frames


@pytest.mark.slow
def test_on_two_devices():
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::TestTwoDevices"]
    two_cpus = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    result = subprocess.run(command, env=os.environ | two_cpus, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr

"""On a CPU the repair is compiled when it is first needed, and runs inside a callback."""

import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import gradguard as gg
from gradguard._jax.config import enable_x64, listening
from gradguard._jax.cpu_runtime import separate_cpu_device
from gradguard._repair import on_demand

MASKED, HEALTHY = np.float32([-1, 4]), np.float32([1, 4])


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def trap(x):
    return jnp.sum(jnp.where(x > 0, jnp.sqrt(x), 0))


def with_compilations(task):
    events = []
    with listening(lambda event, seconds, **_: events.append(event)):
        result = jax.block_until_ready(task())
    return result, sum(event.endswith("jaxpr_to_mlir_module_duration") for event in events)


def test_the_separate_device_has_a_runtime_of_its_own():
    with jax.default_device(separate_cpu_device()):
        (device,) = jax.jit(jnp.sin)(HEALTHY).devices()
    assert device.client is not jax.devices("cpu")[0].client


@pytest.mark.slow
def test_only_a_failing_step_compiles_the_repair_and_layers_share_it():
    def loss(x):
        return gg.stabilize(trap)(x) + gg.stabilize(trap)(x * 4)

    step = jax.jit(jax.vmap(jax.grad(loss))).lower(np.stack([HEALTHY, HEALTHY])).compile()
    assert with_compilations(lambda: step(np.stack([HEALTHY, HEALTHY])))[1] == 0
    for expected in (1, 0):
        with jax.debug_nans(True):
            gradient, count = with_compilations(lambda: step(np.stack([HEALTHY, MASKED])))
        assert gradient.tolist() == [[1.5, 0.75], [0, 0.75]] and count == expected


@pytest.mark.slow
def test_the_repair_keeps_the_settings_that_the_step_was_compiled_with():
    key, x = jax.random.key(0), np.full(16, 4.0)
    with enable_x64(True), jax.threefry_partitionable(not jax.threefry_partitionable.value):
        kept = jax.random.bernoulli(key, 0.5, x.shape)
        loss = gg.stabilize(lambda x, key: trap(x * jax.random.bernoulli(key, 0.5, x.shape)))
        step, x = jax.jit(jax.grad(loss)).lower(x, key).compile(), jnp.asarray(x)
    gradient = np.asarray(step(x, key))
    assert gradient.dtype == np.float64 and gradient.tolist() == (np.asarray(kept) / 4).tolist()


@pytest.mark.slow
def test_ctrl_c_during_a_repair_is_a_keyboard_interrupt(monkeypatch):
    step = jax.jit(jax.grad(gg.stabilize(trap))).lower(MASKED).compile()
    usual, as_words = signal.getsignal(signal.SIGINT), on_demand._as_words
    monkeypatch.setattr(on_demand, "_as_words", lambda x: signal.raise_signal(signal.SIGINT) or as_words(x))
    with pytest.raises(KeyboardInterrupt):
        jax.block_until_ready(step(MASKED))
        time.sleep(10)
    assert signal.getsignal(signal.SIGINT) is usual


@pytest.mark.matrix
def test_a_repair_inside_another():
    loss = gg.stabilize(lambda x: gg.stabilize(trap)(x) + jnp.linalg.norm(x - MASKED))
    assert jax.jit(jax.grad(loss))(MASKED).tolist() == [0, 0.25]


@pytest.mark.matrix
def test_more_repairs_at_once_than_the_runtime_has_threads():
    @jax.jit
    def step(w, batches):
        gradients = [jax.grad(gg.stabilize(lambda x: trap(x @ w)))(x) for x in batches]
        return w + 0 * sum(gradients).sum()

    w, batches = jnp.eye(300), [jnp.tile(MASKED, (40, 150)) * i for i in range(1, 9)]
    for _ in range(40):
        w = step(w, batches)
    assert np.array_equal(w, np.eye(300))


@pytest.mark.slow
def test_an_exported_step_holds_its_repair():
    exported = export.export(jax.jit(jax.grad(gg.stabilize(trap))))(MASKED)
    assert exported.call(MASKED).tolist() == [0, 0.25]


@pytest.mark.slow
def test_a_loop_repairs_a_light_function_without_calling_python():
    def calls_python(x):
        step = jax.jit(jax.grad(lambda xs: jax.lax.map(gg.stabilize(trap), xs).sum()))
        return "callback" in step.lower(x).as_text()

    assert not calls_python(jnp.ones((3, 2))) and calls_python(jnp.ones((3, 10**6)))

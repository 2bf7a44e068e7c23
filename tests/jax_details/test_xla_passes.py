import jax
import jax.numpy as jnp
import numpy as np

from gradguard._jax.fresh_traces import tracing_afresh
from gradguard._jax.xla_passes import NO_EXCESS_PRECISION, optimizing_passes, without_passes


def test_a_dump_names_the_passes_and_one_can_be_disabled(on_cpu):
    big = np.full(4, 1e30, np.float32)
    lowered = jax.jit(lambda a: a / 3e38).lower(big)  # algsimp multiplies by the reciprocal, which underflows
    assert lowered.compile()(big)[0] == 0
    for _ in range(2):  # the second time, a persistent cache would have the program
        passes = optimizing_passes(lowered)
        assert "algsimp" in passes and not any("layout" in name or "copy" in name for name in passes)
    assert lowered.compile(without_passes(passes))(big)[0] > 0


def test_a_program_with_a_loop_and_a_checkpoint_compiles_without_all_of_them():
    step = jax.checkpoint(lambda x, _: (jnp.sin(x) * x, None))
    gradient = jax.jit(jax.grad(lambda x: jax.lax.scan(step, x, length=3)[0]))
    lowered = gradient.lower(1.0)
    assert np.isclose(lowered.compile(without_passes(optimizing_passes(lowered)))(1.0), gradient(1.0))


def test_excess_precision_can_be_forbidden():
    x = jnp.bfloat16(0.25)
    lowered = jax.jit(lambda x: (x + 256).astype(jnp.float32)).lower(x)
    assert lowered.compile(dict(NO_EXCESS_PRECISION))(x) == 256


def test_a_fresh_trace_misses_the_caches_and_leaves_them():
    calls = []
    inner = jax.checkpoint(lambda x: calls.append("checkpoint") or x)
    outer = jax.jit(lambda x: calls.append("jit") or inner(x))
    jax.make_jaxpr(outer)(1.0)
    for _ in range(2):
        with tracing_afresh():
            jax.make_jaxpr(outer)(1.0)
    jax.make_jaxpr(outer)(1.0)
    assert calls == ["jit", "checkpoint"] * 3

"""A proof compares every entry, in little more memory than its runs take, and isn't begun if it wouldn't fit."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradguard as gg
from gradguard._diagnose.entry_points import loss_subject
from gradguard._diagnose.fixes import output_errors, trials
from gradguard._diagnose.fixes.reference import Float64Programs
from gradguard._float64.widen import wide_dtype
from gradguard._jaxpr.compile.footprint import peak_bytes
from gradguard._repair.strong_zeros import strong_zeros
from gradguard._replay import float64_room, float64_run
from gradguard._replay.replay import Replay
from gradguard._replay.run import Run


def norms(x):
    return jnp.linalg.norm(x, axis=1).sum()


def rows_with_zero(count, width, zero):
    return jax.random.normal(jax.random.key(0), (count, width)).at[zero].set(0)


def proof_of(report):
    return report.findings[0].details["proof"]


def test_the_peak_counts_what_is_alive_together():
    def chain(x):
        return jnp.sin(jnp.cos(jnp.tanh(x)))

    def outer_product_in_a_branch(x):
        return jax.lax.cond(x[0] > 0, lambda: jnp.outer(x, x).sum(), lambda: x[0])

    x = jnp.ones(1000)
    assert peak_bytes(jax.make_jaxpr(chain)(x).jaxpr) == 3 * x.nbytes  # the input, an operand and a result
    assert peak_bytes(jax.make_jaxpr(chain)(x).jaxpr, wide_dtype) == 6 * x.nbytes
    assert peak_bytes(jax.make_jaxpr(outer_product_in_a_branch)(x).jaxpr) == pytest.approx(1000 * x.nbytes, rel=0.01)


def test_the_size_of_a_block_changes_no_verdict(monkeypatch):
    x = rows_with_zero(7, 3, zero=6)
    whole = proof_of(gg.explain(norms)(x))
    monkeypatch.setattr(output_errors, "BLOCK", 4)
    in_blocks = proof_of(gg.explain(norms)(x))
    assert in_blocks["verdict"] == whole["verdict"] == "convention"
    assert in_blocks["error"] == pytest.approx(whole["error"], rel=1e-6)


@pytest.mark.matrix
def test_a_proof_takes_little_more_than_its_runs():
    """At a kink, five runs' outputs of 64 bits are held, which is 10 times the gradient."""
    x = [rows_with_zero(250, 1000, zero=-1) for _ in range(8)]
    tracemalloc.start()
    try:
        report = gg.explain(lambda x: norms(x[0]) + sum(jnp.sum(jnp.sin(each)) for each in x))(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert proof_of(report)["verdict"] == "convention"
    assert peak < 22 * sum(each.nbytes for each in x)


@pytest.mark.slow
def test_a_step_too_large_for_64_bits_gets_its_line_and_no_patch(monkeypatch):
    monkeypatch.setattr(float64_room, "room_on_host", lambda: 1000)
    monkeypatch.setattr(trials, "room_on_host", lambda: 1000)
    monkeypatch.setattr(float64_run, "widened", lambda *_: pytest.fail("a 64-bit run was begun"))
    report = gg.explain(norms)(rows_with_zero(7, 3, zero=6))
    (finding,) = report.findings
    assert finding.frames[0].function == "norms"
    assert proof_of(report)["finite"] and proof_of(report)["verdict"] == "unconfirmed"
    assert not report.patch()


def test_the_free_memory_is_read_once_and_a_proof_needs_more_than_a_run(monkeypatch):
    x, readings = rows_with_zero(70, 30, zero=6), []
    run = Run(Replay(loss_subject(jnp.vdot, 0, False, (x, x), {}), gradient=True))
    monkeypatch.setattr(float64_room, "room_on_host", lambda: readings.append(1) or 70 * x.size)
    programs = Float64Programs()
    for wide in (programs.of(run), programs.of(run.on([x + 1, x])), programs.of(run, strong_zeros)):
        assert wide.is_possible and not wide.has_room_for_proof
    assert len(readings) == 1


def test_no_edit_is_tried_for_a_gradient_that_its_dtype_cannot_hold():
    traces = []

    def loss(x):
        traces.append(1)
        return 1e5 * jnp.sum(x.astype(jnp.float32) ** 2)

    report = gg.explain(loss)(np.ones(2, np.float16))
    assert "float16" in report.findings[0].cause and not report.patch()
    assert len(traces) == 1


def test_a_lost_epsilon_is_restored_even_if_the_gradient_is_too_large_without_it():
    def loss(x):
        return jnp.sum(x[0] / jnp.sqrt(jnp.sum(x**2) + 1e-8))

    assert "upcast(" in gg.explain(loss)(np.full(2, 1e-6, np.float16)).patch()

import jax
import jax.export
import jax.numpy as jnp
import pytest
from support import GOOD, blames, report_raised_by

import gradguard as gg
from gradguard._delivery import stopping
from gradguard._delivery.fault_queue import FaultQueue
from gradguard._delivery.faults import PlainFault
from gradguard._jax.placement import Placement


def drain(level):
    def step(level, _):
        level = gg.check(level - 1, level - 1 >= 0, "the tank can't be overdrawn")  # culprit
        return level, level

    return jax.lax.scan(step, level, length=5)[1].sum()


def guarded_root(x):
    return jax.lax.cond(x >= 0, lambda x: jnp.sqrt(gg.check(x, x > 1, "too small")), lambda x: -x, x)


def failure(fun, *args):
    with pytest.raises(gg.GradientError) as error:
        fun(*args)
        gg.wait()
    return error.value.report.findings[0]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.grad, lambda f: jax.jit(jax.grad(f))])
def test_by_itself(wrap):
    assert wrap(drain)(9.0) in (30, 5)
    finding = failure(wrap(drain), 2.5)
    assert blames(finding) and finding.details["values"] == {"x": -0.5}
    assert finding.title == "Check failed: the tank can't be overdrawn"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: gg.checked(jax.vmap(f)),
        lambda f: gg.checked(jax.jit(jax.vmap(f))),
        lambda f: jax.jit(gg.checked(jax.vmap(f))),
        lambda f: jax.vmap(gg.checked(f)),
        lambda f: jax.jit(jax.vmap(gg.checked(f))),
        lambda f: jax.jit(jax.vmap(gg.checked_grad(f))),
        lambda f: gg.checked_grad(lambda x: jax.vmap(f)(x).sum()),
        lambda f: jax.jit(jax.grad(gg.checked(lambda x: jax.vmap(f)(x).sum()))),
    ],
)
def test_inside_checked(wrap):
    finding = failure(wrap(drain), jnp.array([9.0, 2.5]))
    assert blames(finding) and (finding.iterations, finding.batch_index) == ([2], [1])
    wrap(guarded_root)(jnp.array([4.0, -1.0]))
    gg.wait()
    assert failure(wrap(guarded_root), jnp.array([4.0, -1.0, 0.5])).batch_index == [2]


def test_lanes_that_a_while_loop_has_finished_raise_no_alarm():
    def count_down(x):
        return jax.lax.while_loop(lambda x: x > 0, lambda x: gg.check(x - 1, x > 0, "positive"), x)

    assert jax.jit(gg.checked(jax.vmap(count_down)))(jnp.array([1.0, 4.0])).tolist() == [0, 0]


def test_it_follows_the_enclosing_policy():
    step = jax.jit(gg.checked(drain, on_fault="status"))
    assert "callback" not in step.lower(1.0).as_text()
    assert step(1.0)[1].failed() == ["checks"] and step(9.0)[1].ok
    with pytest.warns(gg.GradientWarning, match="overdrawn"):
        gg.checked(drain, on_fault="warn")(1.0)


def test_helpers():
    stream = {"flow": GOOD, "T": jnp.array([300.0, 1200.0])}
    finding = failure(lambda: gg.check_range(stream, 0, 1000, "stream"))
    assert finding.details["message"] == "stream['T'] must be at least 0 and at most 1000"
    assert finding.details["element"] == [1]
    assert failure(lambda: gg.check_range(jnp.nan * GOOD)).kind == "check"
    assert gg.check_balance(GOOD, 1.0, [0.3, 0.7]) is GOOD
    assert failure(lambda: gg.check_balance(GOOD, 1.0, [0.25, 0.5])).details["values"]["difference"] == 0.25
    assert gg.check_shape(GOOD, (None,), jnp.float32) is GOOD
    with pytest.raises(AssertionError, match="shape"):
        gg.check_shape(GOOD, (3,))
    with pytest.raises(TypeError, match="boolean"):
        gg.check(GOOD, GOOD, "not a condition")


def statement(p):
    gg.check_range(p, 0, 1, name="p")  # culprit


def beside(fun):
    return lambda p: (fun(p), 2 * p)[1]


BARE = {
    "jit": jax.jit(beside(statement)),
    "inner jit under grad": jax.jit(jax.grad(beside(jax.jit(statement)))),
    "cond under grad": jax.jit(jax.grad(beside(lambda p: jax.lax.cond(p > 0, statement, lambda p: None, p)))),
    "scan": jax.jit(beside(lambda p: jax.lax.map(statement, p[None]))),
    "vmap of checkpoint": lambda p: jax.jit(jax.vmap(jax.grad(jax.checkpoint(beside(statement)))))(p[None]),
    "checked": jax.jit(beside(gg.checked(beside(statement)))),
    "in_float64": gg.in_float64(beside(statement)),
    "grad of in_float64": jax.jit(jax.grad(gg.in_float64(beside(lambda p: jax.lax.map(statement, p[None]))))),
    "stabilize": jax.jit(jax.grad(gg.stabilize(beside(statement)))),
}


@pytest.mark.parametrize("form", BARE)
def test_a_bare_statement_is_kept(form):
    jax.block_until_ready(BARE[form](jnp.float32(0.5)))
    gg.wait()
    finding = report_raised_by(lambda: jax.block_until_ready(BARE[form](jnp.float32(7)))).findings[0]
    assert blames(finding) and "p must be at least 0" in finding.title + finding.cause


def test_a_check_whose_result_is_used_leaves_jit_on_its_fast_path():
    compiled = lambda fun: jax.jit(fun).lower(0.5).compile()._executable.unsafe_call.has_unordered_effects
    assert not compiled(lambda p: gg.check_range(p, 0, 1)) and compiled(beside(statement))


def test_a_check_inside_in_float64_sees_64_bits():
    assert gg.in_float64(lambda x: gg.check_range(x**2 - (x - 1) ** 2, 8193, 8193))(jnp.float32(4097)) == 8193


def test_an_export_refuses_a_check_unless_it_is_data():
    for fun in (beside(statement), gg.checked(beside(statement))):
        with pytest.raises(NotImplementedError, match="on_fault='status'"):
            jax.export.export(jax.jit(fun))(0.5)
    exported = jax.export.export(jax.jit(gg.checked(beside(statement), on_fault="status")))(0.5)
    assert exported.call(0.5)[1].ok and not exported.call(7.0)[1].ok


def test_a_bare_check_does_not_count_in_a_lane_that_is_discarded():
    branches = lambda p: jax.lax.cond(p < 5, beside(statement), lambda p: p, p)
    step = jax.jit(gg.checked(jax.vmap(branches)))
    step(jnp.array([0.5, 7.0]))
    gg.wait()
    assert report_raised_by(lambda: step(jnp.array([7.0, 2.0]))).findings[0].batch_index == [1]


def test_in_float64_refuses_the_checks_that_it_cannot_keep():
    tap = jax.custom_vjp(lambda x: x)
    tap.defvjp(lambda x: (x, None), lambda _, g: (gg.check_range(g, 0, 1),))
    for fun in (jax.grad(gg.in_float64(tap)), jax.jit(gg.in_float64(gg.checked(jnp.log)))):
        with pytest.raises(TypeError, match="in_float64 can't"):
            fun(2.0)


def test_an_infinite_side_does_not_balance_and_an_int_has_a_range():
    assert type(gg.check_range(1, 0, 1)) is int
    for check in (lambda: gg.check_balance(1.0, jnp.inf, 1.0), lambda: gg.check_range({"n": 5}, 0, 1)):
        report_raised_by(check)


def test_a_check_that_a_checkpoint_repeats_does_not_fail_its_own_step():
    queue, fault = (
        FaultQueue("raise"),
        PlainFault("a check failed", lambda: None, lambda data: gg.Report(), is_check=True),
    )
    queue.steps, queue.errors = 1, [ValueError("the report of the forward pass")]
    assert not stopping.must_fail_now(queue, fault, Placement(compiled=True))
    queue.steps = stopping.STOP_AT
    assert stopping.must_fail_now(queue, fault, Placement(compiled=True))

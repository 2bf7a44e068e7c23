"""What a GPU's program does with its tripwires, run on whatever device there is."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings as hypothesis_settings, strategies as st
from jax import lax
from support import BAD, GOOD, assert_same, blames, report_raised_by, root_loss

import gradguard as gg
from gradguard._delivery import fault_queue
from gradguard._device.lowering import collect

pytestmark = pytest.mark.usefixtures("as_accelerator")


def callback_conditionals(fun, *args):
    """How many conditionals of a lowered program hold a callback: those in no other, and of those the ones in loops."""
    outermost = in_loops = 0

    def calls_host(op):
        if op.name == "stablehlo.custom_call":
            return "callback" in str(op.attributes["call_target_name"])
        return any(map(calls_host, children(op)))

    def children(op):
        if op.name == "func.call":
            return [functions[op.attributes["callee"].value]]
        return [inner.operation for region in op.regions for block in region for inner in block]

    def visit(op, in_loop):
        nonlocal outermost, in_loops
        if op.name == "stablehlo.case" and calls_host(op):
            outermost, in_loops = outermost + 1, in_loops + in_loop
            return
        for inner in children(op):
            visit(inner, in_loop or op.name == "stablehlo.while")

    module = jax.jit(fun).lower(*args).compiler_ir()
    functions = {op.name.value: op.operation for op in module.body if op.operation.name == "func.func"}
    visit(functions["main"], False)
    return outermost, in_loops


def positive(x):
    return gg.check(x, x > 0, "positive")  # culprit


def twice(fun):
    return lambda x: fun(fun(x))


@jax.custom_jvp
def with_a_rule(x):
    return positive(x)


with_a_rule.defjvp(lambda primals, tangents: (with_a_rule(*primals), tangents[0]))

# Each gives a function that runs `fun` on its argument at least once, inside one of JAX's constructs.
CONSTRUCTS = {
    "twice": twice,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda fun: lambda x: lax.scan(lambda x, _: (fun(x), x), x, length=2)[0],
    "reverse scan": lambda fun: lambda x: lax.scan(lambda _, x: (0, fun(x)), 0, jnp.stack([x, x]), reverse=True)[1][0],
    "while": lambda fun: lambda x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, fun(s[1])), (0, x))[1],
    "cond": lambda fun: lambda x: lax.cond(x.sum() < 1e30, fun, jnp.sin, x),
    "vmap": lambda fun: lambda x: jax.vmap(fun)(jnp.stack([x, x]))[1],
}


@pytest.mark.slow
@hypothesis_settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(list(CONSTRUCTS)), min_size=1, max_size=3))
def test_any_nest_of_constructs_has_one_conditional_and_the_same_numbers(names):
    def build(check):
        fun = lambda x: jnp.sqrt(check(x)) * 3
        for name in names:
            fun = CONSTRUCTS[name](fun)
        return twice(fun)

    checked = build(positive)
    assert callback_conditionals(checked, GOOD) == (1, 0)
    np.testing.assert_allclose(jax.jit(checked)(GOOD), jax.jit(build(lambda x: x))(GOOD), rtol=1e-6)
    gg.wait()
    finding = report_raised_by(lambda: jax.jit(checked)(BAD)).findings[0]
    assert blames(finding) and (finding.details["element"], finding.details["values"]) == ([1], {"x": 0})


@pytest.mark.parametrize("name", ["checkpoint", "scan", "cond", "jit"])
def test_under_a_gradient(name):
    loss = lambda x: CONSTRUCTS[name](lambda x: jnp.sin(with_a_rule(x) + positive(x)) + 2)(x).sum()
    assert callback_conditionals(jax.value_and_grad(loss), GOOD) == (1, 0)
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(GOOD), jax.grad(loss)(GOOD), rtol=1e-5)
    finding = report_raised_by(lambda: jax.jit(jax.value_and_grad(loss))(BAD)).findings[0]
    assert (finding.details["message"], finding.details["element"]) == ("positive", [1])


def test_a_branch_that_is_not_taken_is_silent():
    step = jax.jit(lambda x: lax.cond(x[1] > 0, positive, jnp.negative, x))
    assert_same(step(-GOOD), GOOD)
    gg.wait()


def test_a_loop_of_no_iterations_is_silent():
    assert_same(jax.jit(lambda x: lax.scan(lambda x, _: (positive(x), None), x, length=0)[0])(BAD), BAD)


def test_an_inlined_checkpoint_keeps_its_barrier():
    grad = jax.grad(lambda x: jax.checkpoint(lambda x: jnp.sin(jnp.sin(positive(x))))(x).sum())
    compiled = jax.jit(lambda x: (grad(x), jnp.sin(x))).lower(GOOD).as_text()
    assert re.search(r"optimization_barrier %arg0", compiled)


def test_ordered_effects_keep_their_order():
    seen = []

    def step(x, i):
        jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True)
        return positive(x), None

    def run(x):
        x = lax.scan(step, x, jnp.arange(3))[0]
        return step(x, 3)[0]

    jax.block_until_ready(jax.jit(run)(GOOD))
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3]


BATCHES = np.float32([[1, 2], [3, 4], [5, 0], [6, 7], [0, 8]])


@pytest.mark.parametrize(
    "form", [gg.checked_grad, lambda loss, **how: jax.grad(gg.checked(loss, **how))], ids=["checked_grad", "decorator"]
)
@pytest.mark.parametrize("carried", [False, True])
def test_a_loop_reports_its_first_failing_iteration_with_a_count(form, carried):
    reports = []
    grad = form(lambda w, x: root_loss(w * x), on_fault=reports.append)

    def run(w, batches):
        if carried:
            return lax.scan(lambda w, x: (w + 1, grad(w, x)), w, batches)[1]
        return lax.map(lambda x: grad(w, x), batches)

    assert callback_conditionals(run, GOOD, BATCHES) == (1, 0)
    jax.jit(run)(GOOD, BATCHES)
    gg.wait()
    (report,) = reports
    assert blames(report.findings[0]) and (report.findings[0].details["element"], report.count) == ([1], 2)


def test_a_later_fault_in_the_value_counts_toward_an_earlier_one_in_the_gradient():
    reports = []
    grad = jax.grad(gg.checked(root_loss, on_fault=reports.append))
    jax.jit(lambda xs: lax.map(grad, xs))(np.stack([GOOD, BAD, -GOOD, -GOOD]))
    gg.wait()
    assert [(report.findings[0].phase, report.count) for report in reports] == [("backward", 3)]


def test_a_function_that_is_not_differentiated():
    run = lambda xs: lax.map(gg.checked(root_loss), xs)
    assert callback_conditionals(run, BATCHES) == (1, 0)
    assert blames(report_raised_by(lambda: jax.jit(run)(-BATCHES)).findings[0])


def test_a_loop_keeps_no_copy_of_arguments_that_are_too_large_to_send(settings):
    settings(max_host_bytes=1)
    run = jax.jit(lambda xs: lax.map(gg.checked_grad(root_loss), xs))
    finding = report_raised_by(lambda: run(np.where(BATCHES == 0, np.nan, BATCHES))).findings[0]
    assert (finding.input, finding.details["element"]) == ("x", [1])


def training(optimizer, grad=jax.grad):
    def step(carry, x):
        w, state = carry
        updates, state = optimizer.update(grad(lambda w: root_loss(w * x))(w), state, w)
        return (optax.apply_updates(w, updates), state), None

    return step, (jnp.asarray(GOOD), optimizer.init(GOOD))


def test_a_check_a_guard_and_a_monitor_share_one_conditional():
    reports, records = [], []
    guard = gg.guard(optax.adam(0.1), max_skips=1, on_fault=reports.append)
    grad = lambda loss: gg.checked_grad(loss, on_fault=reports.append, max_norm=1e9)
    step, carry = training(gg.monitor(guard, records.append, every=2), grad)
    assert callback_conditionals(step, carry, GOOD) == (1, 0)
    compiled = jax.jit(step)
    for x in BATCHES[:4]:
        carry, _ = compiled(carry, x)
    gg.wait()
    assert sorted(report.findings[0].kind for report in reports) == ["nonfinite", "skipped"]
    assert [record["step"] for record in records] == [0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(12,), (3, 4)])
@pytest.mark.parametrize("seeds", [False, True])
def test_a_loop_keeps_every_record(shape, seeds):
    records, batches = [], np.random.default_rng(0).uniform(1, 2, (*shape, 2)).astype(np.float32)
    step, start = training(gg.monitor(optax.adam(1e-3), records.append, every=5))
    if seeds:
        step, start = jax.vmap(step, (0, None)), jax.tree.map(lambda x: jnp.stack([x, x]), start)
    one_by_one, carry = jax.jit(step), start
    for x in batches.reshape(-1, 2):
        carry, _ = one_by_one(carry, x)
    gg.wait()
    expected, records[:] = list(records), []

    inner = step if len(shape) == 1 else lambda carry, xs: lax.scan(step, carry, xs)
    run = lambda carry, batches: lax.scan(inner, carry, batches)[0]
    assert callback_conditionals(run, start, batches) == (1, 0)
    jax.jit(run)(start, batches)
    gg.wait()
    assert [record["step"] for record in records] == [0, 5, 10]
    assert records == [pytest.approx(record, rel=1e-4) for record in expected]


def test_a_loop_that_has_no_room_for_its_records_sends_them_at_once(monkeypatch):
    monkeypatch.setattr(collect, "MAX_RECORD_BYTES", 1)
    records = []
    step, carry = training(gg.monitor(optax.sgd(1e-3), records.append, every=1))
    with pytest.warns(gg.GradientWarning, match="waits for the host in each iteration"):
        jax.jit(lambda carry: lax.scan(step, carry, BATCHES[:2]))(carry)
    gg.wait()
    assert len(records) == 2


def test_records_that_a_loop_did_not_expect_are_not_lost_silently():
    records = []
    step, start = training(gg.monitor(optax.sgd(1e-3), records.append, every=100))
    with pytest.warns(gg.GradientWarning, match="kept only the first 33"):
        jax.jit(lambda xs: lax.map(lambda x: step(start, x), xs))(jnp.ones((50, 2)))
        gg.wait()
    assert len(records) == 33


def test_report_in_loops_sends_each_failing_iteration(settings):
    settings(report_in_loops=True)
    reports = []
    grad = gg.checked_grad(lambda x: jnp.sqrt(x[0]) + jnp.cbrt(x[1]), on_fault=reports.append)
    run = lambda xs: lax.map(lambda x: grad(x) + grad(2 * x), xs)
    assert callback_conditionals(run, BATCHES) == (1, 1)
    jax.jit(run)(BATCHES)
    gg.wait()
    assert [report.findings[0].operation for report in reports] == ["jnp.cbrt", "jnp.sqrt"]


def test_a_probe_still_reports_each_iteration():
    records = []
    jax.jit(lambda xs: lax.map(lambda x: gg.probe(positive(x), "x", records.append), xs))(BATCHES[:2])
    gg.wait()
    assert [record["max"] for record in records] == [2, 4]


def test_no_callback_waits_for_a_replay(monkeypatch):
    waited_in_callback, wait_for_error = [], fault_queue.FaultQueue.wait_for_error
    monkeypatch.setattr(
        fault_queue.FaultQueue, "wait_for_error", lambda *args: waited_in_callback.append(1) or wait_for_error(*args)
    )
    step = jax.jit(gg.checked_grad(root_loss))
    for _ in range(5):
        step(BAD).block_until_ready()
    assert not waited_in_callback
    with pytest.raises(gg.GradientError, match="jnp.sqrt got"):
        step(BAD)


def slope_of(factor):
    @jax.custom_vjp
    def square(x):
        return x**2

    square.defvjp(lambda x: (x**2, x), lambda x, ct: (factor * x * ct,))
    return lambda x: square(x).sum()


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "kinds"), [(2, []), (3, ["wrong"])])
def test_sampled_steps_are_verified_from_the_host(factor, kinds):
    reports = []
    step = jax.jit(gg.checked_grad(slope_of(factor), verify=4, on_fault=reports.append))
    assert "f64" not in step.lower(GOOD).as_text()
    for i in range(60):
        step(GOOD + i)
    gg.wait()
    assert [report.findings[0].kind for report in reports] == kinds
    assert all(5 <= report.count <= 30 for report in reports)


@pytest.mark.filterwarnings("ignore:With verify= inside a scan")
@pytest.mark.parametrize("over", [jax.vmap, lambda grad: lambda xs: lax.map(grad, xs)], ids=["vmap", "scan"])
@pytest.mark.matrix
def test_every_picked_lane_or_iteration_is_verified(over):
    @jax.custom_vjp
    def square(x):
        return x**2

    square.defvjp(lambda x: (x**2, x), lambda x, ct: (jnp.where(x < 20, 2, 3) * x * ct,))
    reports = []
    jax.jit(over(gg.checked_grad(square, verify=3, on_fault=reports.append)))(jnp.arange(1.0, 50))
    gg.wait()
    assert [report.findings[0].kind for report in reports] == ["wrong"]


@pytest.mark.parametrize("around", [lambda step: step, gg.checked])
def test_a_while_loop_that_a_nan_keeps_from_ending_is_stopped(around):
    descend = lambda x: x - gg.checked_grad(root_loss)(x)
    solve = around(jax.jit(lambda x: lax.while_loop(lambda x: ~(x.sum() < -1e9), descend, x)))
    with pytest.raises(Exception, match="stopped this loop after 1000|jnp.sqrt got") as stop:
        jax.block_until_ready(solve(-GOOD))
    if not isinstance(stop.value, gg.GradientError):
        assert blames(report_raised_by(lambda: None).findings[0])


def test_lanes_that_have_finished_do_not_end_a_while_loop():
    count_down = lambda x: lax.while_loop(lambda x: x > 0, lambda x: positive(x) - 1, x)
    assert gg.checked(jax.jit(jax.vmap(count_down)))(jnp.array([1.0, 1500.0])).tolist() == [0, 0]


def test_verifying_inside_the_step_says_what_it_costs():
    with pytest.warns(gg.GradientWarning, match="verify= runs inside the step"):
        jax.eval_shape(gg.checked_grad(root_loss, verify=4, on_fault="status"), GOOD)

import functools
import logging
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import BAD, GOOD, blames, root_loss

import gradguard as gg
from gradguard._calls.operation_log import OperationLog
from gradguard._delivery import deduplicate, fault_queue
from gradguard._diagnose import pipeline
from gradguard._jax.placement import expects_accelerator

STOPS_BY = 6 if expects_accelerator() else 5  # there the fifth failing step has the next call raise


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_a_run_of_failures_gives_one_explanation_and_a_count(wrap):
    reports, x, steps = [], jnp.asarray(BAD), 3000 if wrap is jax.jit else 100
    step = wrap(lambda x: x - gg.checked_grad(root_loss, on_fault=reports.append)(x))
    for _ in range(steps):
        x = step(x)
    gg.wait()
    assert [(blames(report.findings[0]), report.count) for report in reports] == [(True, steps)]


def test_another_fault_gets_its_own_report():
    reports = []
    grad = gg.checked_grad(lambda x: jnp.sqrt(x[0]) + jnp.log(x[1]), on_fault=reports.append)
    grad(BAD), grad(BAD[::-1])
    assert [report.findings[0].operation for report in reports] == ["jnp.log", "jnp.sqrt"]


def test_warn_tells_the_count_and_survives_warnings_as_errors(caplog):
    step = jax.jit(gg.checked_grad(root_loss, on_fault="warn"))
    with pytest.warns(gg.GradientWarning) as caught:
        for _ in range(20):
            step(BAD)
        gg.wait()
    assert blames(caught[0].message.report.findings[0]) and "20 steps" in str(caught[-1].message)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step(BAD)
        gg.wait()
    assert "jnp.sqrt" in caplog.text


def test_only_its_own_next_call_raises_what_is_pending():
    make = lambda: gg.checked_grad(root_loss)
    failing = make()
    jax.jit(failing)(BAD)
    optimizer = gg.guard(optax.sgd(0.1))
    (
        make()(GOOD),
        jax.jit(make())(GOOD),
        gg.checked(jax.jit(jnp.sin))(GOOD),
        optimizer.update(GOOD, optimizer.init(GOOD)),
    )
    with pytest.raises(gg.GradientError) as error:
        failing(GOOD)
    assert isinstance(error.value, FloatingPointError)
    assert pickle.loads(pickle.dumps(error.value)).report == error.value.report


def test_a_loop_over_a_compiled_step_stops():
    step, done = jax.jit(lambda x: x - gg.checked_grad(root_loss)(x)), 0
    x = jnp.asarray(BAD)
    with pytest.raises(Exception, match="jnp.sqrt got 0.0"):
        for done in range(100_000):  # noqa: B007
            x = jax.block_until_ready(step(x))
    assert done < 10


def test_a_handlers_error_is_not_lost():
    jax.jit(gg.checked_grad(root_loss, on_fault=lambda report: 1 / 0))(BAD)
    with pytest.raises(ZeroDivisionError):
        gg.wait()


@pytest.mark.slow
@pytest.mark.proofs
def test_threads():
    reports = [[] for _ in range(4)]
    steps = [gg.checked_grad(root_loss, on_fault=mine.append) for mine in reports]
    work = lambda step: [step(x) for x in (GOOD, BAD, BAD)]
    threads = [threading.Thread(target=work, args=[jax.jit(step) if i % 2 else step]) for i, step in enumerate(steps)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    gg.wait()
    assert [[(blames(r.findings[0]), r.count) for r in mine] for mine in reports] == [[(True, 2)]] * 4
    assert len({(mine[0].patch(), mine[0].findings[0].fix) for mine in reports}) == 1


def test_donated_arguments_arrive_unchanged():
    reports = []
    step = jax.jit(lambda x: gg.checked_grad(root_loss, on_fault=reports.append)(x) * 0 + 7, donate_argnums=0)
    x = jnp.ones(1 << 20).at[12345].set(0)
    x = step(x)
    for _ in range(20):
        x = step(jnp.nan_to_num(x, nan=3))
    gg.wait()
    assert reports[0].findings[0].details["element"] == [12345]


@pytest.mark.parametrize(
    ("changes", "reason"), [({"time_budget": 1e-3}, "time budget"), ({"max_host_bytes": 1}, "not replayed")]
)
def test_without_a_diagnosis_the_fault_and_its_leaves_still_arrive(settings, changes, reason):
    settings(**changes)
    jax.jit(gg.checked_grad(lambda p: root_loss(p["a"]) + p["b"]))({"a": BAD, "b": 1.0})
    with pytest.raises(gg.GradientError, match=f"(?s)Not located.*{reason}") as error:
        gg.wait()
    assert error.value.report.findings[0].leaves == ["p['a']"]


def test_side_effects_are_not_replayed():
    calls = []

    def loss(x):
        jax.debug.callback(lambda: calls.append("print"))
        return root_loss(x)

    jax.jit(gg.checked_grad(loss))(BAD)
    with pytest.raises(gg.GradientError, match="jnp.sqrt got"):
        gg.wait()
    assert calls == ["print"]

    def simulate(x):
        return jnp.sqrt(x - jax.experimental.io_callback(lambda: calls.append("io") or np.float32(9), jnp.float32(0)))

    with pytest.raises(gg.GradientError, match="io_callback"):
        gg.checked(simulate)(GOOD)
    assert calls == ["print", "io"]


def test_explaining_leaves_debug_nans_on():
    def run():
        assert blames(gg.explain(root_loss)(-GOOD).findings[0])
        with pytest.raises(gg.GradientError, match="jnp.sqrt got -1.0"):
            gg.checked_grad(root_loss)(-GOOD)
        with pytest.raises(FloatingPointError):
            jnp.log(-GOOD)

    jax.config.update("jax_debug_nans", True)
    try:
        # A fresh thread: JAX stops checking cached calls in any that has used its debug_nans context, as jnp.var does.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(run).result()
    finally:
        jax.config.update("jax_debug_nans", False)


def two_roots(w, a, b):
    first = jnp.sqrt(w * a)
    second = jnp.sqrt(w * b)
    return jnp.sum(first + second)


def two_roots_in_a_scan(w, a, b):
    def step(total, _):
        first = jnp.sqrt(total * a)
        second = jnp.sqrt(total * b)
        return first + second, None

    return jnp.sum(jax.lax.scan(step, w, length=3)[0])


ONE, MINUS = np.float32(1), np.float32(-1)
FIRST, SECOND, HEALTHY = (MINUS, ONE), (ONE, MINUS), (ONE, ONE)


def counts(reports):
    return [(report.findings[0].frames[0].source.split()[0], report.count) for report in reports]


@pytest.mark.parametrize(
    ("loss", "form"),
    [
        (two_roots, lambda f, **how: jax.jit(gg.checked_grad(f, **how))),
        (two_roots_in_a_scan, lambda f, **how: jax.jit(jax.grad(gg.checked(f, **how)))),
        (two_roots, lambda f, **how: gg.checked(jax.jit(f), **how)),
        (two_roots, gg.checked_grad),
    ],
)
def test_faults_with_the_same_symptoms_have_their_own_reports_and_counts(loss, form):
    reports = []
    step = form(loss, on_fault=reports.append)
    for scales in [FIRST] * 23 + [SECOND] + [FIRST] * 4 + [SECOND] * 5:
        step(GOOD, *scales)
    gg.wait()
    assert counts(reports) == [("first", 27), ("second", 6)]


def test_two_checks_in_one_function_have_their_own_reports():
    def loss(x):
        return jnp.sum(gg.check(gg.check(x, x[0] > 0, "first"), x[1] > 0, "second"))

    reports = []
    step = jax.jit(gg.checked(loss, on_fault=reports.append))
    for x in [BAD[::-1]] * 5 + [BAD] * 2:
        step(x)
    gg.wait()
    assert [(r.findings[0].details["message"], r.count) for r in reports] == [("first", 5), ("second", 2)]


def test_a_flood_is_thinned_out_and_loses_neither_its_count_nor_its_last_fault(monkeypatch):
    monkeypatch.setattr(fault_queue, "MAX_WAITING_BYTES", 1)
    reports, go_on = [], threading.Event()
    step = jax.jit(gg.checked_grad(two_roots, on_fault=lambda report: reports.append(report) or go_on.wait(60)))
    for scales in [FIRST] * 200 + [SECOND]:
        step(GOOD, *scales)
    go_on.set()
    gg.wait()
    assert counts(reports) == [("first", 200), ("second", 1)]


@pytest.mark.proofs
def test_an_eager_loop_stops_examining_steps_once_that_has_cost_enough(monkeypatch):
    monkeypatch.setattr(deduplicate, "ALLOWED_SECONDS", 0)
    monkeypatch.setattr(deduplicate, "ALLOWED_SHARE", 0)
    examined, reports, replay = [], [], OperationLog.replay
    monkeypatch.setattr(OperationLog, "replay", lambda *args: examined.append(1) or replay(*args))
    grad = gg.checked_grad(root_loss, on_fault=reports.append)
    for _ in range(20):
        grad(BAD)
    assert reports[0].count == 20 and len(examined) == 2


@pytest.mark.parametrize("alive", [True, False])
def test_different_losses_wrapped_on_one_line(alive):
    loss, reports = lambda x, name: getattr(jnp, name)(x), []
    names = ["sqrt", "log", "cbrt"]
    grads = (gg.checked_grad(functools.partial(loss, name=name), on_fault=reports.append) for name in names)
    for grad in list(grads) if alive else grads:
        grad(0.0)
    assert [report.count for report in reports] == [1, 1, 1]


def test_a_loss_wrapped_anew_at_each_step_gets_one_report():
    reports = []
    for _ in range(5):
        gg.checked_grad(lambda x: root_loss(x), on_fault=reports.append)(BAD)
    assert [report.count for report in reports] == [5]


def test_a_handler_that_raises_is_called_for_every_failing_call():
    def roll_back(report):
        raise KeyError("roll back")

    step = gg.checked(jax.jit(jnp.sqrt), on_fault=roll_back)
    for _ in range(3):
        with pytest.raises(KeyError):
            step(-GOOD)


def test_after_a_stop_the_next_fault_is_its_own():
    step = jax.jit(gg.checked_grad(two_roots))
    for scales, line in [(FIRST, "first = "), (SECOND, "second = "), (FIRST, "first = ")]:
        with pytest.raises(Exception, match=line):
            for _ in range(STOPS_BY):
                step(GOOD, *scales).block_until_ready()
        step(GOOD, *HEALTHY)


def test_the_name_of_a_step_does_not_delay_its_stop():
    def step_while_warm(x):
        with jax.named_scope("meanwhile"):
            return gg.checked_grad(root_loss)(x)

    step = jax.jit(step_while_warm)
    with pytest.raises(Exception, match="jnp.sqrt got"):
        for _ in range(STOPS_BY):
            step(BAD).block_until_ready()


def test_a_short_scan_runs_to_its_end():
    grad = jax.jit(gg.checked_grad(root_loss))
    jax.block_until_ready(jax.lax.scan(lambda _, x: (None, grad(x)), None, jnp.zeros((30, 2))))
    with pytest.raises(gg.GradientError) as error:
        gg.wait()
    assert error.value.report.count == 30


def test_a_fault_stays_with_its_thread():
    step = jax.jit(gg.checked_grad(root_loss))
    step(GOOD)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step, BAD).result()
        step(GOOD), gg.wait()
        assert isinstance(pool.submit(gg.wait).exception(), gg.GradientError)
        step(BAD)
        pool.submit(lambda: (step(GOOD), gg.checked_grad(root_loss)(GOOD), gg.wait())).result()
    with pytest.raises(gg.GradientError):
        gg.wait()


def test_the_fault_of_a_thread_that_has_ended_is_not_lost():
    thread = threading.Thread(target=jax.jit(gg.checked_grad(root_loss)), args=[BAD])
    thread.start(), thread.join()
    with pytest.raises(gg.GradientError):
        gg.wait()


def test_a_line_is_logged_before_the_replay(caplog, monkeypatch):
    logged_at_replay, replay = [], OperationLog.replay
    monkeypatch.setattr(OperationLog, "replay", lambda *args: logged_at_replay.extend(caplog.messages) or replay(*args))
    gg.checked_grad(root_loss, on_fault=lambda report: None)(BAD)
    (line,) = logged_at_replay
    assert "a fault in root_loss (support.py:" in line


@pytest.mark.parametrize("transform", [lambda fun: fun, jax.jit], ids=["eager", "jit"])
def test_the_location_is_logged_before_a_fix_is_proven(transform, caplog, monkeypatch):
    logged_at_proof = []
    monkeypatch.setattr(pipeline, "prove", lambda *_: logged_at_proof.extend(caplog.messages))
    transform(gg.checked_grad(lambda x: root_loss(x), on_fault=lambda report: None))(BAD)
    gg.wait()
    assert "it is at support.py:" in logged_at_proof[-1] and "jnp.sqrt got 0.0 at [1]" in logged_at_proof[-1]


def test_no_location_is_logged_for_a_nan_that_came_in(caplog):
    """Under `gradguard run`, the check of the whole step then reports the line that made it."""
    reports = []
    jax.jit(gg.checked_grad(lambda w, x: jnp.sum(w * x), on_fault=reports.append))(jnp.ones(2), jnp.full(2, jnp.nan))
    gg.wait()
    assert reports[0].findings[0].input == "x" and not any("it is at" in line for line in caplog.messages)


def test_a_step_ends_while_its_caller_holds_the_logs_lock():
    handler, logger = logging.NullHandler(), logging.getLogger("gradguard")
    handler.lock, handler.handle = threading.Lock(), functools.partial(logging.Handler.handle, handler)
    logger.addHandler(handler)
    try:
        with handler.lock:
            assert jax.jit(gg.checked_grad(root_loss, on_fault=lambda report: None))(BAD)[1] == jnp.inf
        gg.wait()
    finally:
        logger.removeHandler(handler)

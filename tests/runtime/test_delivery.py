import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BAD, GOOD, blames, python, root_loss, script

import gradguard as gg


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_a_run_of_failures_gives_one_explanation_and_a_count(wrap):
    reports, x, steps = [], jnp.asarray(BAD), 10_000 if wrap is jax.jit else 300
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


def test_the_next_call_raises_what_is_pending():
    jax.jit(gg.checked_grad(root_loss))(BAD)
    with pytest.raises(gg.GradientError) as error:
        gg.checked(jnp.sin)(GOOD)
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


def test_threads():
    reports = [[] for _ in range(4)]
    steps = [gg.checked_grad(root_loss, on_fault=mine.append) for mine in reports]
    work = lambda step: [step(x) for x in (GOOD, BAD, BAD)]
    threads = [threading.Thread(target=work, args=[jax.jit(step) if i % 2 else step]) for i, step in enumerate(steps)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    gg.wait()
    assert [[(blames(r.findings[0]), r.count) for r in mine] for mine in reports] == [[(True, 2)]] * 4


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


SCRIPT = """
    import atexit, sys
    atexit.register(print, "other handlers ran")
    import jax, jax.numpy as jnp, gradguard as gg
    step = gg.checked_grad(lambda x: jnp.sqrt(x - x), on_fault=sys.argv[1])
    jax.jit(step)(1.0)
"""


@pytest.mark.parametrize(
    ("policy", "environment", "status", "reported"),
    [
        ("raise", {}, 1, True),
        ("warn", {}, 0, True),
        ("raise", {"GRADGUARD": "off"}, 0, False),
        ("raise", {"JAX_DEBUG_NANS": "1"}, 1, True),
    ],
)
def test_a_script_whose_last_step_fails(tmp_path, policy, environment, status, reported):
    run = python(script(tmp_path, SCRIPT), policy, **environment)
    assert (run.returncode, "jnp.sqrt got 0.0" in run.stderr, run.stdout.splitlines()[-1]) == (
        status,
        reported,
        "other handlers ran",
    ), run.stderr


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

"""While a diagnosis runs: Ctrl-C, the progress line, the exit, and several processes."""

import contextlib
import os
import pty
import signal
import subprocess
import sys

import pytest
from support import further, in_two_processes, python, script

pytestmark = [pytest.mark.slow, pytest.mark.proofs]

ENDLESS = """
import sys, time
import jax, jax.numpy as jnp
import gradguard as gg

def first(x):
    print("running", flush=True)
    return x

def nap(x):
    time.sleep(0.01)
    return x

def host(fun, x):
    return jax.pure_callback(fun, jax.ShapeDtypeStruct((), jnp.float32), x)

def loss(x):
    step = jnp.cos if sys.argv[1] == "in XLA" else lambda y: host(nap, y)
    return x * jax.lax.while_loop(lambda y: y < 2, step, host(first, jax.lax.stop_gradient(x)))
"""
CAUGHT = "try:\n    gg.explain(loss)(1.0)\nexcept KeyboardInterrupt:\n    sys.exit(7)"


@contextlib.contextmanager
def started(path, place, stderr):
    # A test run in the background has SIGINT ignored, which a child would inherit.
    path.write_text("import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n" + path.read_text())
    with subprocess.Popen([sys.executable, path, place], stdout=subprocess.PIPE, stderr=stderr, text=True) as child:
        try:
            assert child.stdout.readline() == "running\n"
            yield child
        finally:
            child.kill()


@pytest.mark.parametrize(
    ("place", "is_caught"),
    [("in XLA", False), ("in callbacks", True), further("in XLA", True), further("in callbacks", False)],
)
def test_ctrl_c_ends_the_process_with_its_own_status(tmp_path, place, is_caught):
    call, status = (CAUGHT, 7) if is_caught else ("gg.explain(loss)(1.0)", -signal.SIGINT)
    with started(script(tmp_path, ENDLESS + call), place, subprocess.PIPE) as child:
        child.send_signal(signal.SIGINT)
        _, errors = child.communicate(timeout=45)
    assert child.returncode == status, errors
    assert errors.endswith("KeyboardInterrupt\n") if status < 0 else not errors


def test_the_program_goes_on_after_the_budget_and_shows_nothing_in_a_pipe(tmp_path):
    call = "gg.configure(time_budget=4)\nprint(gg.explain(loss)(1.0).ok, jnp.sum(jnp.ones(3)))"
    run = python(script(tmp_path, ENDLESS + call), "in XLA", timeout=55, JAX_PLATFORMS="cpu")  # a GPU stays busy
    assert (run.returncode, run.stdout.splitlines()[-1], run.stderr) == (0, "False 3.0", "")


def read_all(terminal):
    shown = b""
    with contextlib.suppress(OSError):  # the other end has closed
        while more := os.read(terminal, 1024):
            shown += more
    return shown


def test_a_terminal_shows_the_stage_and_is_cleared(tmp_path):
    terminal, inside = pty.openpty()
    with started(
        script(tmp_path, ENDLESS + "gg.configure(time_budget=40)\n" + CAUGHT), "in callbacks", inside
    ) as child:
        os.close(inside)
        shown = b""
        while b" s more)" not in shown:
            shown += os.read(terminal, 1024)
        child.send_signal(signal.SIGINT)
        shown += read_all(terminal)
    os.close(terminal)
    assert b"gradguard: replaying the step (" in shown
    assert shown.endswith(b" \r") and b"\n" not in shown


@pytest.mark.matrix
def test_a_background_diagnosis_shows_nothing_on_a_terminal(tmp_path):
    call = """
from gradguard._delivery.worker import enter_background
enter_background()
gg.configure(time_budget=5)
gg.explain(loss)(1.0)
"""
    terminal, inside = pty.openpty()
    with started(script(tmp_path, ENDLESS + call), "in callbacks", inside):
        os.close(inside)
        assert read_all(terminal) == b""
    os.close(terminal)


TOGETHER = """
import math, sys
import jax, jax.numpy as jnp, numpy as np
import gradguard as gg

address, index = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "data"), jax.P("data"))
x = jax.make_array_from_callback((2,), rows, np.float32([1, -1]).__getitem__)
for budget in ([1e-9, math.inf], [math.inf, 0.3], [600, 600]):
    gg.configure(time_budget=budget[index])
    print("report:", [finding.title for finding in gg.explain(lambda x: jnp.sum(jnp.log(x)))(x).findings])
print("all passed")
"""


@pytest.mark.matrix
def test_processes_stop_at_the_same_stage(tmp_path):
    runs = in_two_processes(script(tmp_path, TOGETHER), devices=1)
    ours, theirs = ([line for line in run.stdout.splitlines() if line.startswith("report:")] for run in runs)
    assert ours == theirs and "incomplete" in ours[0] and "incomplete" not in ours[2]


def test_a_compilation_that_ends_while_python_exits_does_no_harm(tmp_path):
    program = """
    import time
    import jax, jax.numpy as jnp
    from gradguard._delivery.deadline import OutOfTime
    from gradguard._delivery import budget, channel

    class SlowToGo:
        def __del__(self, sleep=time.sleep):
            sleep(5)

    def long(x):
        for i in range(100):
            x = jnp.sin(x @ x.T + i).cumsum(0)
        return x

    slow, lowered = SlowToGo(), jax.jit(long).lower(jnp.ones((4, 4)))
    budget.EXIT_GRACE_SECONDS = 0
    try:
        budget.within(0.1, lowered.compile)
    except OutOfTime:
        print("gave up")
    """
    run = python(script(tmp_path, program))
    assert (run.returncode, run.stdout) == (0, "gave up\n"), run.stderr

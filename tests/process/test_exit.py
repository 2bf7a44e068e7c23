"""What becomes of a fault when its process, or its notebook cell, ends."""

import gzip

import pytest
from support import python, script

pytestmark = pytest.mark.slow

LAST_STEP_FAILS = """
    import atexit, gzip, sys
    atexit.register(print, "early handler")
    import jax, jax.numpy as jnp, gradguard as gg
    step = jax.jit(gg.checked_grad(lambda x: jnp.sqrt(x - x), on_fault=sys.argv[1]))
    atexit.register(print, "late handler")
    text, packed = open("log.txt", "w"), gzip.open("log.gz", "wt")
    text.write("epoch 1"), packed.write("epoch 1")
    atexit.register(packed.close)
    step(1.0)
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
    run = python(script(tmp_path, LAST_STEP_FAILS), policy, cwd=tmp_path, **environment)
    assert (run.returncode, "jnp.sqrt got 0.0" in run.stderr) == (status, reported), run.stderr
    assert run.stdout.splitlines()[-2:] == ["late handler", "early handler"] and run.stdout.count("handler") == 2
    assert (tmp_path / "log.txt").read_text() == "epoch 1"
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"epoch 1"


def test_the_status_fails_without_the_c_librarys_help():
    code = """
import atexit, ctypes
from gradguard._process.exit import fail_at_exit
ctypes.CDLL = lambda name: None
atexit.register(print, "handler")
atexit.register(fail_at_exit)
"""
    run = python("-c", code)
    assert (run.returncode, run.stdout) == (120, "handler\n")


def test_a_process_that_is_killed_has_said_that_a_step_failed(tmp_path):
    code = """
        import os, signal, jax, jax.numpy as jnp, gradguard as gg
        def loss(x): return jnp.sqrt(x)
        jax.jit(gg.checked_grad(loss))(0.0).block_until_ready()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert "a fault in loss (script.py:3)" in python(script(tmp_path, code)).stderr


def test_a_forked_child_does_not_inherit_a_fault(tmp_path):
    code = """
        import os, sys, jax, jax.numpy as jnp, gradguard as gg
        jax.jit(gg.checked_grad(jnp.sqrt))(0.0).block_until_ready()
        if not os.fork():
            gg.wait()
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    run = python(script(tmp_path, code), timeout=120)
    assert (run.returncode, run.stdout) == (1, "0\n"), run.stderr


def test_a_corrected_notebook_cell_runs(tmp_path):
    code = """
        import sys
        from IPython.core.interactiveshell import InteractiveShell
        cell = InteractiveShell.instance().run_cell
        cell("import jax, jax.numpy as jnp, gradguard as gg; step = jax.jit(gg.checked_grad(lambda x: jnp.sqrt(x)))")
        assert cell("step(0.0);").success
        print("next cell", file=sys.stderr)
        assert cell("step(1.0); gg.wait()").success
        assert type(cell("step(0.0); gg.wait()").error_in_exec).__name__ == "GradientError"
    """
    run = python(script(tmp_path, code), IPYTHONDIR=str(tmp_path))
    assert run.returncode == 0 and "jnp.sqrt got 0.0" in run.stderr.partition("next cell")[0], run.stderr


def test_a_forked_worker_whose_last_step_fails(tmp_path):
    text = """
        import multiprocessing, sys
        def work():
            import jax, jax.numpy as jnp, gradguard as gg
            jax.jit(gg.checked_grad(jnp.sqrt))(0.0)
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start(), worker.join()
        sys.exit(worker.exitcode)
    """
    run = python(script(tmp_path, text))
    assert run.returncode == 1 and "Its slope there is infinite" in run.stderr, run.stderr

import importlib.util
import os
import re
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradguard as gg

TESTS = Path(__file__).parent
ROOT = TESTS.parent

# The allocator of `.ci/run`. It is read while the tests are collected, since `conftest.py` then unsets it.
ALLOCATOR = {"LD_PRELOAD": os.environ.get("LD_PRELOAD", "")}


def further(*values):
    """A further case of a test that `.ci/run` has a case of. It is left to `.ci/matrix`."""
    return pytest.param(*values, marks=pytest.mark.matrix)


def cases(*faults):
    label = lambda path: re.search(r'^FAULT = "(\w+)"', path.read_text(), re.MULTILINE)[1]
    return [path.stem for path in sorted(TESTS.glob("cases/*.py")) if label(path) in faults]


def load(name, folder=TESTS / "cases"):
    spec = importlib.util.spec_from_file_location(name, folder / f"{name}.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def blames(finding, depth=1):
    """Whether one of a finding's innermost frames is a line marked `# culprit`."""
    return any(frame.source.endswith("# culprit") for frame in finding.frames[:depth])


def report_raised_by(program):
    with pytest.raises(gg.GradientError) as caught:
        program()
        gg.wait()
    return caught.value.report


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        assert jnp.result_type(a) == jnp.result_type(b)
        if jnp.issubdtype(jnp.result_type(a), jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        np.testing.assert_array_equal(np.asarray(a).astype(complex), np.asarray(b).astype(complex))


def root_loss(x):
    return jnp.sum(jnp.sqrt(x))  # culprit


GOOD, BAD = np.array([1.0, 4.0], np.float32), np.array([1.0, 0.0], np.float32)


def python(*arguments, timeout=300, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, cwd=cwd, env=os.environ | environment
    )


def pytest_on_devices(count, *arguments):
    """Runs tests in a process with this many CPU devices, and returns its output once they have passed."""
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}
    run = python("-m", "pytest", "-q", *arguments, cwd=ROOT, **devices, **ALLOCATOR)
    assert run.returncode == 0, run.stdout[-6000:]
    return run.stdout


def in_two_processes(path, devices):
    """Runs a script twice at once, with a coordinator's address and each process's index, and returns both runs.

    Both must exit with status 0 and print "all passed".
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    start = lambda index: python(path, address, index, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(devices))
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(start, range(2)))
    assert all(run.returncode == 0 and "all passed" in run.stdout for run in runs), [run.stderr[-4000:] for run in runs]
    return runs


def script(folder, text, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text))
    return path


def import_nnx():
    """Flax's NNX. It leans on JAX's internals, so its tests are skipped on a JAX that is too new for it."""
    return pytest.importorskip("flax.nnx", reason="this Flax doesn't support this JAX", exc_type=ImportError)

import json
import subprocess
import sys

import pytest
from support import TESTS, further, python, script

pytestmark = pytest.mark.slow

TRAIN = """
    import os, sys
    os.environ["JAX_ENABLE_X64"] = "1"
    import functools
    import equinox as eqx, jax, jax.numpy as jnp
    from flax import nnx

    def loss(x):
        return jnp.sqrt(x).sum()

    @functools.partial(jax.jit, static_argnums=1)
    def simulate(x, steps):
        return jax.lax.scan(lambda x, _: (jnp.log(x), None), x, length=steps)[0]

    x = jnp.array([2.0, float(sys.argv[2])])
    assert x.dtype == "float64" and __name__ == "__main__" and simulate.lower(x, 1)
    jax.jit(lambda x: x * 2)(x * jnp.nan)
    {
        "jax": lambda: jax.jit(jax.value_and_grad(loss))(x),
        "equinox": lambda: eqx.filter_jit(eqx.filter_grad(loss))(x),
        "flax": lambda: nnx.grad(loss)(x),
        "simulation": lambda: simulate(x, 5),
    }[sys.argv[1]]()
    print("finished")
    sys.exit(7)
"""


@pytest.mark.parametrize("form", ["jax", further("equinox"), further("flax"), further("simulation")])
def test_run_finds_the_line(tmp_path, form):
    run = python(
        "-m",
        "gradguard",
        "run",
        "--json",
        tmp_path / "r.json",
        script(tmp_path, TRAIN),
        form,
        0 if form != "simulation" else 9,
    )
    assert (run.returncode, run.stdout) == (1, ""), run.stderr
    (finding,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert (finding["operation"], finding["iterations"]) == (
        ("jnp.log", [2]) if form == "simulation" else ("jnp.sqrt", [])
    )
    assert run.stderr.count("Cause") == 1 and "Traceback" not in run.stderr


def test_a_healthy_module_keeps_its_output_and_status(tmp_path):
    script(tmp_path, TRAIN)
    run = python("-m", "gradguard", "run", "-m", "script", "jax", 1, cwd=tmp_path)
    assert (run.returncode, run.stdout, run.stderr) == (7, "finished\n", "gradguard: 2 calls were checked.\n")


def test_the_debugger_has_the_operands(tmp_path):
    command = [sys.executable, "-m", "gradguard", "run", "--pdb", "--keep-going", script(tmp_path, TRAIN), "jax", "0"]
    run = subprocess.run(command, input="p operands[0].tolist()\nq\n", capture_output=True, text=True, timeout=120)
    assert "finished" in run.stdout and "-> return jnp.sqrt(x).sum()" in run.stdout and "[2.0, 0.0]" in run.stdout


@pytest.mark.parametrize(
    "code",
    [
        None,
        "def f():\n    1 / 0\nf()",
        "def (",
        # A process that is started in the background ignores Ctrl-C unless it asks for it.
        "from signal import *\nsignal(SIGINT, default_int_handler)\nraise_signal(SIGINT)\nprint()",
        "raise SystemExit('words')",
    ],
)
def test_failures_look_as_under_python(tmp_path, code):
    path = script(tmp_path, code) if code else tmp_path / "missing.py"
    ours, theirs = python("-m", "gradguard", "run", path), python(path)
    assert (ours.returncode, ours.stdout, ours.stderr) == (theirs.returncode, theirs.stdout, theirs.stderr)


def test_show_and_demo(tmp_path):
    for name in ("capture-v1.gradguard", "report-v1.json"):
        assert "model.py:2 in loss" in python("-m", "gradguard", "show", TESTS / "samples" / name).stdout
    run = python("-m", "gradguard", "show", __file__)
    assert run.returncode == 1 and run.stderr.startswith("gradguard: This is not a gradguard report")
    run = python("-m", "gradguard", "demo", "--html", tmp_path / "demo.html")
    assert (
        run.returncode == 0 and "Use gg.safe_sqrt here" in run.stdout and "<svg" in (tmp_path / "demo.html").read_text()
    )


def test_the_pytest_plugin(pytester):
    pytester.makepyfile("""
        import jax, jax.numpy as jnp, pytest
        @pytest.fixture
        def bad_teardown():
            yield
            jax.jit(jax.grad(lambda x: jnp.sqrt(x))).lower(0.0).compile()(0.0)
        def test_fixture(bad_teardown): assert bad_teardown is None
        def test_bad(): jax.jit(jax.grad(lambda x: jnp.sqrt(x)))(0.0)
        def test_good(): jax.jit(jax.grad(lambda x: jnp.sqrt(x)))(1.0)
    """)
    result = pytester.runpytest_subprocess("--gradguard")
    result.assert_outcomes(passed=2, failed=1, errors=1)
    result.stdout.fnmatch_lines(["*jnp.sqrt got 0.0*"])

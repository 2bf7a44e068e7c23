"""The examples for other libraries. They need the `libraries` extra, so pytest runs this file only by name."""

import re

import pytest
from support import ROOT, python

EXAMPLES = ROOT / "examples"


def example(name):
    run = python(EXAMPLES / "libraries" / name, timeout=900)
    assert run.returncode == 0, run.stderr
    return " ".join(run.stdout.split())


def under_gradguard(name, *arguments):
    return python("-m", "gradguard", "run", EXAMPLES / "libraries" / name, *arguments)


def test_mjx_contact():
    text = example("mjx_contact.py")
    assert re.search(r"Inside mujoco/mjx/_src/constraint.py:\d+ in \w+ .*?jp.power\(1 - imp_x, power\)", text)
    assert "vmap lane" not in text and "the gradient is right" in text and "gg.stabilize(mjx.step)" in text
    gradient, difference = map(float, re.search(r"the gradient is (\S+), and differences give (\S+)", text).groups())
    assert gradient == pytest.approx(difference, rel=1e-2) and abs(gradient) > 1


def test_mjx_spin():
    text = example("mjx_spin.py")
    assert "Wrong gradient for spin" in text and "in normalize_with_norm" in text and "quat_integrate" in text
    assert "the gradient there is 0.001, which is right" in text


def test_solvers():
    text = example("solvers.py")
    assert "failed: The maximum number of solver steps" in text and "A negative number has no real root" in text
    assert "the tank ends at 0.000" in text and "has not converged" in text and text.endswith("-19.35, which is right")


@pytest.mark.parametrize(
    ("name", "guilty", "cured"),
    [
        ("keras_fit.py", "ops.sqrt got 0.0 at [6]", "loss is 0.0"),
        ("numpyro_svi.py", "jnp.sqrt got 0.0 at [0]", "is 4.0"),
    ],
)
def test_a_trainer_is_stopped(name, guilty, cured):
    run = under_gradguard(name)
    assert (run.returncode, run.stdout) == (1, "") and f"Cause  {guilty}" in run.stderr
    run = under_gradguard(name, "--cured")
    assert run.returncode == 0 and cured in run.stdout and re.search("[1-9].* checked", run.stderr)


def test_a_sampler_finishes():
    run = under_gradguard("blackjax_hmc.py")
    assert run.returncode == 0 and "The mean is" in run.stdout and "The program itself dealt with" in run.stderr


def test_the_notebook():
    import nbformat
    from nbclient import NotebookClient

    notebook = NotebookClient(nbformat.read(EXAMPLES / "notebook.ipynb", 4), timeout=300).execute()
    *_, failing, page, cured = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    shown = "".join(output.get("text", "") + "".join(output.get("traceback", ())) for output in failing)
    assert shown.count("Cell In[3], line 3 in loss") == 1 and "Traceback" not in shown and "gg.safe_sqrt" in shown
    assert "Cell In[3], line 3" in page[-1]["data"]["text/html"]
    assert float(re.fullmatch(r"The loss is (\S+)\n", cured[0]["text"])[1]) < 0.3

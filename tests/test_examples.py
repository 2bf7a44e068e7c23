import re

import pytest
from support import ROOT, load, python

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


def output(name):
    run = python(EXAMPLES / name)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.matrix
def test_digits():
    text = output("digits.py")
    assert "return (images - mean) / std" in text and float(re.search(r"accuracy is ([\d.]+)%", text)[1]) > 90


def test_tank():
    assert re.search(r"in outflow, forward pass, iteration \d\d\d\n +speed = jnp.sqrt", output("tank.py"))


@pytest.mark.matrix
def test_corrupt_example():
    text = output("corrupt_example.py")
    assert "Batch 120, example 13." in text and 120 < int(re.search(r"Step (\d+): NaN", text)[1]) < 132
    watched, plain, without = re.findall(r": (\S+)$", text, re.MULTILINE)[-3:]
    assert plain == "nan" and watched == without and float(watched) < 0.5


@pytest.mark.matrix
def test_flowsheet():
    text = output("flowsheet.py")
    for expected in (
        "T=350, F=1: X = 0.8620, gradient norm 1.19e-02",
        "T=350, F=0.01: X = 0.9984, gradient norm 1.60e-04",
        "T=250, F=1: X = 0.0202, gradient norm 1.98e-03",
        "T=500, F=1: X = 0.9978, gradient norm 2.19e-04",
        "Gradient: 1.07e-07, -3.06e-04, 1.07e-02, 1.00e+01, 2.53e-11",
        "No effect on the loss: params['split']\n",
        "Step 0: 248.8753\nStep 5: 243.9036\nStep 10: 238.9864\nStep 15: 234.1275",
        "After 20 steps: 999998.1409, 5002.0246, 7.9539, 348.0048, 0.2946",
        "With split = 1.2: Check failed: liquid",
    ):
        assert expected in text


def test_bug_hunt():
    assert load("bug_hunt", EXAMPLES).matrix(0) == {
        "clean": [],
        "stale_gradients": ["grad_accumulation", "overfit_one_batch"],
        "double_softmax": ["logit_grad_scale", "overfit_one_batch"],
        "dropout_in_eval": ["eval_determinism"],
        "broadcast_weights": ["shape_contract"],
        "detached_layer": ["unused_params"],
    }

"""The quick test of a gradient's accuracy passes only what the full one would."""

import jax.numpy as jnp
import numpy as np
import pytest

import gradguard as gg
from gradguard._verify import verdicts

X = np.linspace(0.1, 2, 40, dtype=np.float32)


def test_an_accurate_gradient_needs_no_perturbed_runs_and_no_eager_call(monkeypatch):
    monkeypatch.setattr(verdicts, "accuracy_of", lambda *_, **__: pytest.fail("the full test was compiled"))
    monkeypatch.setattr(verdicts, "actual_derivatives", lambda *_: pytest.fail("the gradient was computed eagerly"))
    assert not gg.explain(lambda x: jnp.sum(jnp.sin(x) * x), verify=True)(X).findings


def test_an_error_in_one_small_slope_still_shows():
    def loss(x):
        return jnp.sum(x[1:] ** 2) * 1e-3 + 1e-9 * (jnp.sqrt(x[0] ** 2 + 1) - x[0]) * x[0] ** 2

    findings = gg.explain(loss, verify=True)(np.float32([3e3, 1e-3, 2e-3])).findings
    assert [finding.kind for finding in findings] == ["inaccurate"]

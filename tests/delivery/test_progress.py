"""The line that says how far a diagnosis has come. `diagnose/test_waiting.py` has it in a real terminal."""

import time
import types

import jax.numpy as jnp
import numpy as np
import pytest

import gradguard as gg
from gradguard._delivery import budget, deadline
from gradguard._diagnose.fixes import regressions
from gradguard._report.display import progress


def test_a_notebook_shows_one_line_that_is_updated_and_then_emptied(monkeypatch, capsys):
    display = pytest.importorskip("IPython.display")
    shown = []

    def first(content, raw, display_id):
        shown.append(("new", content["text/plain"]))
        return types.SimpleNamespace(update=lambda content, raw: shown.append(("update", content["text/plain"])))

    def task():
        deadline.begin_stage("proving a fix")
        for _ in deadline.with_progress("ab", "input"):
            before = len(shown)
            while len(shown) == before:
                time.sleep(0.01)

    monkeypatch.setattr(display, "display", first)
    monkeypatch.setattr(progress, "running_shell", lambda: types.SimpleNamespace(kernel=None))
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    for _ in deadline.with_progress(["only"], "check"):
        budget.within(600, task)
    assert [kind for kind, _ in shown] == ["new", *["update"] * (len(shown) - 1)] and shown[-1][1] == ""
    assert shown[0][1].startswith("gradguard: proving a fix, check 1 of 1, input 1 of 2 (")
    assert shown[0][1].endswith(" s, at most 10 min more)") and not capsys.readouterr().err


def test_a_loop_that_is_left_early_leaves_no_count():
    with deadline.until(limit := deadline.Deadline(10)):
        for _ in deadline.with_progress(range(3), "edit"):
            assert next(iter(deadline.with_progress(range(2000), "operation"))) == 0
            assert len(limit.counts) == 1
            break
    assert limit.counts == []


@pytest.mark.proofs
def test_a_proof_counts_its_inputs(monkeypatch):
    seen, at = [], regressions._RegressionSearch._at
    spy = lambda *args: seen.extend(deadline.current_deadline().counts) or at(*args)
    monkeypatch.setattr(regressions._RegressionSearch, "_at", spy)
    assert gg.explain(lambda x: jnp.linalg.norm(x))(np.zeros(2)).patch()
    assert seen == [f"input {i + 1} of {len(seen)}" for i in range(len(seen))] and len(seen) > 9

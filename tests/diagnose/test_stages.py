"""A stage that fails, or that time runs out in, is named in the report, and costs no other finding."""

import importlib
import math
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from support import BAD, GOOD, blames, root_loss

import gradguard as gg
from gradguard import _settings, testing
from gradguard._delivery import budget, deadline
from gradguard._diagnose import pipeline, verification
from gradguard._stabilize import repairs

sweeps = importlib.import_module("gradguard._sweep.sweep")


def broken(*args, **kwargs):
    raise KeyError("our own bug")


def stepped(params):
    return jnp.sum(jnp.floor(params["a"])) + jnp.sum(gg.safe_sqrt(params["b"]))


PARAMS = {"a": GOOD, "b": np.array([-1.0, 4.0], np.float32)}


def kinds(report):
    return [finding.kind for finding in report.findings]


@pytest.mark.parametrize(
    ("name", "stage", "kept"),
    [
        ("verify_gradients", "verifying", ["zero", "clamped"]),
        ("GradientFlow", "flow", ["clamped"]),
        ("explain_zeros", "zero", ["clamped"]),
        ("scale_problems", "vanishing", ["zero", "clamped"]),
        ("outline", "outlining", ["zero", "clamped"]),
        ("clamped_inputs", "clamped", ["zero"]),
    ],
)
def test_the_other_stages_still_run(name, stage, kept, monkeypatch, as_for_users):
    verify = name == "verify_gradients"
    monkeypatch.setattr(verification if verify else pipeline, name, broken)
    report = gg.explain(stepped, verify=verify)(PARAMS)
    note = report.findings.pop(kinds(report).index("unverified"))
    assert kinds(report) == kept
    assert stage in note.title and "KeyError: 'our own bug'" in note.cause
    assert note.severity == ("warning" if name == "outline" else "error")  # a picture is no check


@pytest.mark.proofs
@pytest.mark.parametrize("name", ["locate", "outline", "prove"])
def test_a_nan_outlives_a_failing_stage(name, monkeypatch, as_for_users):
    monkeypatch.setattr(pipeline, name, broken)
    report = gg.explain(root_loss)(BAD)
    assert kinds(report) == ["nonfinite", "unverified"]
    finding = report.findings[0]
    assert "KeyError" in finding.cause if name == "locate" else blames(finding)
    assert ("proof" in finding.details) == (name == "outline")


@pytest.mark.parametrize("name", ["look_for_fault", "prove"])
def test_in_our_tests_a_failure_raises(name, monkeypatch):
    monkeypatch.setattr(pipeline, name, broken)
    with pytest.raises(KeyError, match="our own bug"):
        gg.explain(root_loss)(BAD)


@pytest.fixture
def stall(monkeypatch):
    """Make a function use up the budget, and then hang until the test is over, as XLA might."""
    over, made = threading.Event(), []
    start = deadline.Deadline.__init__

    def remembered(self, *args):
        start(self, *args)
        made.append(self)

    def stalled(*args, **kwargs):
        for each in made:
            each.end = -math.inf
        over.wait(60)
        raise deadline.OutOfTime

    monkeypatch.setattr(deadline.Deadline, "__init__", remembered)
    yield lambda module, name: monkeypatch.setattr(module, name, stalled)
    over.set()


@pytest.mark.parametrize(
    ("name", "stage", "found"),
    [("look_for_fault", "replaying", []), ("locate", "locating", ["nonfinite"]), ("prove", "proving", ["nonfinite"])],
)
def test_a_nan_is_never_ok_when_time_runs_out(name, stage, found, stall):
    stall(pipeline, name)
    report = gg.explain(root_loss)(BAD)
    assert not report.ok and kinds(report) == [*found, "unverified"]
    assert f"time budget while {stage}" in report.findings[-1].cause


def test_findings_are_kept_when_time_runs_out(stall):
    stall(pipeline, "scale_problems")
    report = gg.gradient_flow(stepped)(PARAMS)
    assert kinds(report) == ["zero", "unverified"] and report.tables
    assert report.findings[-1].severity == "error"


def test_the_list_of_repairs_ends(stall):
    stall(repairs, "locate")
    report = gg.stabilize(lambda x: jnp.sum(0 * jnp.sqrt(x))).repairs(BAD)
    assert kinds(report) == ["unverified"] and "listing the repairs" in report.findings[0].title


@pytest.mark.parametrize("name", ["assert_grads", "assert_finite_grads", "assert_nonzero_grads"])
def test_an_assertion_fails_on_what_was_not_checked(name, settings):
    settings(time_budget=1e-9)
    with pytest.raises(AssertionError, match="time budget"):
        getattr(testing, name)(root_loss, GOOD)


def test_an_audit_skips_what_it_has_no_time_for(stall):
    stall(pipeline, "look_for_fault")
    report = gg.audit(GOOD, lambda w, batch: jnp.sum(w * batch), GOOD)
    status = {check.name: check.status for check in report.checks}
    assert status["shape_contract"] == "passed"
    assert status["finite_gradients"] == status["correct_gradients"] == "skipped"
    assert not report.ok and kinds(report) == ["unverified"] and "finite_gradients" in report.findings[0].title


def test_a_sweep_says_that_its_search_was_cut(stall):
    stall(sweeps, "_search")
    result = gg.sweep(lambda x: 1 / (x - 1), ranges={"x": (0, 3)}, large=math.inf)
    assert result.found is None and "searching" in result.report.findings[-1].title


def test_a_sweep_gives_the_points_that_it_had_time_for(settings, monkeypatch):
    monkeypatch.setattr(sweeps, "CHUNK_BYTES", 1000)
    settings(time_budget=1e-9)
    result = gg.sweep(lambda x: jnp.sqrt(x), grid={"x": np.arange(1000.0)})
    assert 0 < len(result.values) == len(result.points["x"]) < 1000
    np.testing.assert_allclose(result.values, np.sqrt(result.points["x"]), rtol=1e-6)
    assert kinds(result.report)[0] == "nonfinite" and "evaluating the points" in str(result.report)


def test_the_default_budget_is_longer_on_request():
    before = gg.configure(time_budget=120)
    chosen = _settings.budget_on_request()
    gg.configure(**before)
    assert (before["time_budget"], chosen, _settings.budget_on_request()) == (120, 120, 1800)


def test_a_budget_may_be_infinite(settings):
    settings(time_budget=math.inf)
    assert kinds(gg.explain(root_loss)(BAD)) == ["nonfinite"]
    assert budget.within(math.inf, lambda: 3) == 3


def test_a_check_that_failed_is_no_pass(monkeypatch, as_for_users):
    monkeypatch.setattr(verification, "verify_gradients", broken)
    report = gg.audit(GOOD, lambda w, batch: jnp.sum(w * batch), GOOD, skip="overfit_one_batch")
    assert not report.ok and kinds(report) == ["unverified"] and "No fault found" not in str(report)
    assert (report.findings[0].details["check"], report.checks[-1].status) == ("correct_gradients", "skipped")


def test_a_stored_warning_stays_one():
    finding = {"kind": "unverified", "severity": "warning", "cause": "Not all was checked.", "stage": "verifying"}
    assert gg.Report.from_dict({"version": 1, "ok": True, "findings": [finding]}).ok


def logging_loss(x):
    return jnp.sum(x**2) + io_callback(lambda: np.float32(0), jax.ShapeDtypeStruct((), np.float32))


@pytest.mark.proofs
def test_a_callback_that_only_logs_is_left_out_of_replays():
    calls, reports = [], []
    loss = lambda x: io_callback(lambda: calls.append(1), None) or jnp.sum(jnp.sqrt(x))
    jax.jit(gg.checked_grad(loss, on_fault=reports.append))(0 * GOOD)
    gg.wait()
    assert reports[0].findings[0].frames and calls == [1]


def test_a_step_that_cannot_be_replayed_passes_only_as_finite():
    testing.assert_finite_grads(logging_loss, GOOD)
    report = gg.explain(logging_loss)(GOOD)
    assert not report.ok and kinds(report) == ["unverified"]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_step_that_cannot_be_verified_does_not_stop_the_run(transform):
    reports = []
    transform(gg.checked_grad(logging_loss, verify=1, on_fault=reports.append))(GOOD)
    gg.wait()
    assert [(report.ok, kinds(report)) for report in reports] == [(False, ["unverified"])]

    step = transform(gg.checked_grad(logging_loss, verify=1))
    with pytest.warns(gg.GradientWarning, match="io_callback"):
        for _ in range(8):
            np.testing.assert_array_equal(step(GOOD), 2 * GOOD)
        gg.wait()

"""What a watch says of whole runs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same
from watch import runs
from watch.runs import FAULTY, HEALTHY, train

import gradguard as gg

QUICK = {"kick_after_a_harmless_outlier", "spike_under_adam", "too_large_from_the_start", "curriculum"}


def each(table):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in table]


def reports_of(run, **options):
    reports = []
    step = gg.watch(run.step, on_fault=reports.append, **options)
    train(run, step, until=lambda: not all(report.ok for report in reports))
    gg.wait()
    return reports


@pytest.mark.parametrize("name", each(FAULTY))
def test_the_origin_is_named(name):
    run = FAULTY[name](0)
    finding = reports_of(run)[-1].findings[0]
    origin = finding.details["origin"]
    assert {key: origin[key] for key in run.origin} == run.origin, origin["text"]
    assert finding.frames[0].file == runs.__file__
    if origin["kind"] != "unknown":
        assert "safe_" not in finding.fix and "float64" not in finding.fix and "dtype" not in finding.fix


@pytest.mark.slow
@pytest.mark.parametrize("name", each(HEALTHY))
def test_a_healthy_run_is_silent_and_unchanged(name):
    run, reports = HEALTHY[name](0), []
    step = gg.watch(run.step, on_fault=reports.append, recover=True)
    assert_same(step.settle(train(run, step)), train(run, run.step))
    assert reports == []


@pytest.mark.parametrize("name", ["kicked_momentum", "spike_under_adam"])
def test_a_recovered_run_is_the_run_without_the_batch(name):
    run = FAULTY[name](0)
    step = gg.watch(run.step, recover=True)
    with pytest.warns(gg.GradientWarning, match="goes on without") as caught:
        state = step.settle(train(run, step))
    assert_same(state, train(run, run.step, without=[run.origin["step"]]))
    (warning,) = caught
    assert warning.message.report.findings[0].details["left_out"] == [run.origin["step"]]


@pytest.mark.slow
@pytest.mark.proofs
def test_a_drift_is_told_and_raised_though_the_run_should_recover():
    run, reports = FAULTY["one_scale_drifts_under_adam"](0), []
    with pytest.raises(gg.GradientError) as caught:
        train(run, gg.watch(run.step, recover=True, on_fault=reports.append))
    (finding,) = caught.value.report.findings
    assert reports == [caught.value.report] and finding.operation == "jnp.log"
    step, (first, last) = finding.details["step"], finding.details["origin"]["values"]
    assert first == 1 and -0.02 < last <= 0
    assert f"at [2] fell from 1.0 to {last:.3g} over {step} steps" in finding.details["origin"]["text"]
    assert "softplus" in finding.fix and "no cure" in finding.fix


def test_the_smaller_step_that_is_advised_cures_the_run():
    make = lambda rate: runs.fitting(
        runs.squared_error(jax.nn.softplus), optax.sgd(rate), runs.layers(0, 8, 32, 1), runs.regression(0), 16
    )
    origin = reports_of(make(1.0))[-1].findings[0].details["origin"]
    assert (origin["kind"], origin["step"]) == ("unstable", 0)
    assert origin["factor"] < 1 and reports_of(make(origin["factor"])) == []


def test_damage_from_before_the_history_is_not_blamed_on_the_batch_that_finds_it():
    (report,) = reports_of(FAULTY["rare_row_is_read_200_steps_later"](0), history=64)
    assert report.findings[0].details["origin"]["kind"] == "unknown"
    assert report.findings[0].operation == "jnp.exp"


@pytest.mark.slow
def test_two_batches_that_are_both_to_blame_are_both_left_out():
    changes = {40: ("y", [1], lambda y: y + 4000), 41: ("y", [2], lambda y: y + 9000)}
    loss, optimizer = runs.squared_error(jax.nn.softplus), optax.sgd(0.03, momentum=0.9)
    run, reports = (
        runs.fitting(loss, optimizer, runs.layers(0, 8, 32, 1), runs.regression(0, runs.changing(changes)), 70),
        [],
    )
    step = gg.watch(run.step, recover=True, on_fault=reports.append)
    assert_same(step.settle(train(run, step)), train(run, run.step, without=[40, 41]))
    assert [report.findings[0].details["left_out"] for report in reports] == [[40, 41]]


@pytest.mark.proofs
@pytest.mark.slow
def test_a_line_that_one_sound_example_breaks_keeps_its_fix():
    def loss(w, x):
        return jnp.mean(jnp.linalg.norm(x * w, axis=1))

    def batch(index):
        x = np.random.default_rng(index).normal(size=(8, 3)).astype(np.float32)
        x[6] *= index != 12  # padding
        return x

    (report,) = reports_of(runs.fitting(loss, optax.sgd(0.01), jnp.ones(3), batch, 30))
    finding = report.findings[0]
    assert "Batch 12, example 6. batch at [6] is all zeros" in finding.details["origin"]["text"]
    assert (
        finding.phase == "backward" and "safe_norm" in finding.fix and "safe_norm" in "".join(finding.details["diff"])
    )


def test_the_report_can_be_stored_drawn_and_replayed(settings, tmp_path):
    settings(capture_dir=tmp_path)
    run = FAULTY["kicked_momentum"](0)
    (report,) = reports_of(run)
    finding = report.findings[0]
    assert finding.details["step"] > 70 and finding.title.startswith(f"Step {finding.details['step']}: ")
    assert finding.details["origin"]["feature"]["input"] == "batch['y']"
    assert gg.Report.from_json(report.to_json()) == report
    assert report.charts[0].marks[0] == [70, "origin: batch 70"] and "origin: batch 70" in report.to_html()

    state, batch = gg.load_capture(finding.details["capture"], like=(run.state, None)).args
    assert_same(batch, run.batch(70, None))
    assert_same(state, train(run._replace(steps=70), run.step))


@pytest.mark.slow
@pytest.mark.proofs
def test_a_model_that_grows_confident_gets_a_stable_form_and_no_bound():
    def loss(params, batch):
        label, logits = jnp.float32(batch["x"][:, 0] > 0), runs.mlp(params, batch["x"], jax.nn.relu)[:, 0]
        chance = jax.nn.sigmoid(logits)
        return -jnp.mean(label * jnp.log(chance) + (1 - label) * jnp.log(1 - chance))

    run = runs.fitting(loss, optax.adam(3e-3), runs.layers(0, 8, 64, 64, 1), runs.regression(0), 300)
    (report,) = reports_of(run)
    assert report.findings[0].fix.startswith("Write it with jax.nn.log_sigmoid")


@pytest.mark.slow
@pytest.mark.proofs
def test_a_covariance_gets_a_form_that_stays_positive_definite():
    loss = lambda matrix, batch: jnp.linalg.cholesky(matrix)[1, 1] + 0 * batch["y"][0]
    (report,) = reports_of(runs.fitting(loss, optax.adam(1e-2), jnp.eye(2) + 0.1, runs.regression(0), 150))
    assert report.findings[0].details["origin"]["kind"] == "drift" and "raw @ raw.T" in report.findings[0].fix

"""What a watch says of a loss that rises slowly."""

import numpy as np
import pytest
from support import assert_same, further
from watch.runs import train
from watch.slow_runs import DIVERGING, RISING, is_right

import gradguard as gg
from gradguard._watch.history.trend import SAMPLE_EVERY, LossTrend

IN_CI = {
    "attention_logits_grow",
    "all_weights_grow_behind_gelu_silu_and_a_soft_cap",
    "logit_scale_runs_away_before_the_product",
    "cyclical_rate",
    "penalty_grows_from_zero",
    "penalty_grows_beside_a_ratio_of_probabilities",
}
# For each kind of activation: a part of its line in `slow_runs.py`, and of the advice.
EXPECTED = {
    "attention": (("bqk", "dot_product_attention"), "queries and the keys"),
    "softmax": (('params["head"]', 'params["router"]'), "z-loss"),
    "temperature": (("features @ classes",), "Bound the temperature"),
    "saturating": (("jnp.tanh",), "Normalise these inputs"),
    None: (("jnp.mean",), "weight decay"),
}


def each(table):
    return [name if name in IN_CI else further(name) for name in table]


@pytest.mark.parametrize("name", each(DIVERGING))
def test_the_leaf_its_activation_and_the_cure_are_named(name):
    run, reports = DIVERGING[name](0), []
    train(run, gg.watch(run.step, on_fault=reports.append), until=lambda: reports)
    gg.wait()
    (finding,) = reports[0].findings
    assert (finding.kind, finding.severity) == ("spike", "warning")
    assert is_right(finding.details["origin"], run.origin), str(reports[0])
    lines, advice = EXPECTED[run.origin["feeds"]]
    assert any(line in finding.frames[0].source for line in lines) and advice in finding.fix


@pytest.mark.parametrize("name", each(RISING))
def test_a_healthy_rise_is_silent(name):
    run, reports = RISING[name](0), []
    step = gg.watch(run.step, on_fault=reports.append)
    step.settle(train(run, step))
    assert reports == []


def test_it_warns_once_with_the_resumed_numbers_and_leaves_the_run_as_it_is():
    run = DIVERGING["linear_weights_grow"](0)._replace(steps=600)
    step = gg.watch(run.step, recover=True, first_step=5000)
    with pytest.warns(gg.GradientWarning, match="diverges slowly") as caught:
        assert_same(step.settle(train(run, step)), train(run, run.step))
    (report,) = (warning.message.report for warning in caught)
    details, (losses, sizes) = report.findings[0].details, report.charts
    assert 5000 < details["origin"]["step"] < details["step"] == losses.x[-1] == sizes.x[-1]
    assert "not rewound" in report.findings[0].fix and gg.Report.from_json(report.to_json()) == report


def test_a_loss_that_stays_high_gets_a_few_looks_and_bounded_memory():
    trend, steps = LossTrend(), range(0, 200_000, SAMPLE_EVERY)
    rises = [trend.add(step, [1.0 + (step > 50_000)] * 32, np.zeros(1)) for step in steps]
    rises = [rise for rise in rises if rise]
    assert 1 < len(rises) <= 5 and all(len(rise.samples) < 200 for rise in rises)
    first, *_, before, last = (sample.step for sample in rises[0].samples)
    assert first == 0 and last - before == SAMPLE_EVERY

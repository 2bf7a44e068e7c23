"""The labelled train steps in `steps/`. Those that need several devices run in a process that has them."""

import re

import jax
import pytest
from support import TESTS, blames, further, in_two_processes, load, pytest_on_devices

import gradguard as gg

FOLDER = TESTS / "audit" / "steps"
SOURCES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.py"))}
ON_DEVICES = [name for name, source in SOURCES.items() if re.search("^DEVICES = [2-9]", source, re.MULTILINE)]
QUICK = {"price_mixture", "tide_height", "wind_power", "dialogue_lm", "rock_types", "river_flow"}
CHECK_FOR = {
    "gradient": "loss_slope",
    "weighting": "batch_split",
    "replicas": "replicas",
    "keys": "key_reuse",
    "frozen": "frozen_leaves",
}
SAYS = {
    "tide_height": "shard_map has summed this gradient already",
    "dialogue_lm": "from 20 to 32",
    "wind_power": "jax.lax.pmean(grads",
}


def check_step(name):
    case = load(name, FOLDER)
    report = gg.audit_step(case.step)(case.make_state(), case.make_batch(0))
    if case.FLAW == "none":
        assert not report.findings, report
        assert "passed" in [check.status for check in report.checks], report
        return
    finding = report.findings[0]
    assert finding.details["check"] == CHECK_FOR[case.FLAW], report
    if case.FLAW == "frozen":
        assert [leaf.endswith(case.LEAF) for leaf in finding.leaves] == [True], report
    else:
        assert blames(finding), report
    assert SAYS.get(name, "") in f"{finding.cause} {finding.fix}"
    assert gg.Report.from_json(report.to_json()).text() == report.text()


@pytest.mark.parametrize(
    "name", [name if name in QUICK else further(name) for name in SOURCES if name not in ON_DEVICES]
)
def test_a_step(name):
    check_step(name)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("name", ON_DEVICES)
def test_a_sharded_step(name):
    check_step(name)


@pytest.mark.slow
@pytest.mark.parametrize("quick", [True, further(False)])
def test_the_sharded_steps_on_four_devices(quick):
    tests = [f"{__file__}::test_a_sharded_step[{name}]" for name in ON_DEVICES if (name in QUICK) == quick]
    assert f"{len(tests)} passed" in pytest_on_devices(4, *tests)


@pytest.mark.slow
def test_two_processes():
    in_two_processes(TESTS / "audit" / "in_two_processes.py", devices=2)

"""The members of the public enumerations can be used as strings."""

import copy
import dataclasses
import enum
import json
import pickle

import pytest

import gradguard as gg


@pytest.mark.parametrize("words", [gg.Kind, gg.Severity, gg.Phase, gg.Verdict, gg.OutcomeStatus, gg.SkipReason])
def test_a_member_acts_as_its_text(words):
    for word in words:
        assert word == word.value and pickle.loads(pickle.dumps(word)) is word
        for use in (hash, bool, str, repr, json.dumps, "{:>20}".format):
            assert use(word) == use(word.value)


def test_known_text_becomes_a_member():
    made = gg.Finding("zero", "c", severity="warning", phase="forward")
    assigned = gg.Finding("mine", "c")
    assigned.kind, assigned.severity, assigned.phase = "zero", "warning", "forward"
    loaded = gg.Report.from_json(gg.Report([made]).to_json()).findings[0]
    for finding in (made, assigned, loaded, copy.deepcopy(made), dataclasses.replace(made, kind="zero")):
        assert finding.kind is gg.Kind.ZERO
        assert finding.severity is gg.Severity.WARNING
        assert finding.phase is gg.Phase.FORWARD


def test_other_text_stays():
    own = enum.StrEnum("Own", ["ZERO"]).ZERO
    assert gg.Finding(own, "c").kind is own
    finding = gg.Finding("mine", "c", severity="note")
    assert type(finding.kind) is type(finding.severity) is type(gg.Outcome("n", "odd").status) is str
    assert finding.phase is None


def test_a_dict_holds_plain_text():
    data = gg.Finding("zero", "c", details={"verdict": gg.Verdict.WRONG, "hops": [{"at": gg.Phase.FORWARD}]}).to_dict()
    assert {type(text) for text in (data["kind"], data["severity"], data["verdict"], data["hops"][0]["at"])} == {str}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_a_report_or_an_error_keeps_its_members(duplicate):
    original = gg.Report(
        [gg.Finding("zero", "c", phase="backward", frames=[gg.Frame("a.py", 1, "f")])],
        checks=[gg.Outcome("n", "passed")],
        tables=[gg.Table("t", ["a"], [[1]])],
        charts=[gg.Chart("t", "x", "y", [0], [1.0])],
    )
    for report in (duplicate(original), duplicate(gg.GradientError(original)).report):
        assert report == original and "a.py:1 in f, backward pass" in str(report)
        assert report.findings[0].kind is gg.Kind.ZERO and report.checks[0].status is gg.OutcomeStatus.PASSED

"""The enumerations stand in for the strings of version 0.1.0."""

import base64
import copy
import dataclasses
import enum
import json
import pickle

import pytest

import gradguard as gg

# The report of test_a_released_pickle_loads, as version 0.1.0 pickled it.
RELEASED_PICKLE = """
gASVSwIAAAAAAACMF2dyYWRndWFyZC5fcmVwb3J0Lm1vZGVslIwGUmVwb3J0lJOUKYGUfZQojAhmaW5kaW5nc5RdlGgAjAdGaW5kaW5nlJOUKYGUfZQo
jARraW5klIwEemVyb5SMBWNhdXNllIwBY5SMA2ZpeJSMAJSMCHNldmVyaXR5lIwFZXJyb3KUjAV0aXRsZZRoEIwFcGhhc2WUjAhiYWNrd2FyZJSMCW9w
ZXJhdGlvbpROjAZmcmFtZXOUXZRoAIwFRnJhbWWUk5QpgZR9lCiMBGZpbGWUjARhLnB5lIwEbGluZZRLAYwIZnVuY3Rpb26UjAFmlIwGc291cmNllGgQ
jARzcGFulE51YmGMCml0ZXJhdGlvbnOUXZSMC2JhdGNoX2luZGV4lF2UjAZsZWF2ZXOUXZSMBWlucHV0lE6MB2RldGFpbHOUfZSMBmFycmF5c5RdlHVi
YYwFY291bnSUSwGMBmNoZWNrc5RdlGgAjAdPdXRjb21llJOUKYGUfZQojARuYW1llIwBbpSMBnN0YXR1c5SMBnBhc3NlZJSMBG5vdGWUaBB1YmGMBnRh
Ymxlc5RdlGgAjAVUYWJsZZSTlCmBlH2UKGgTjAF0lIwHY29sdW1uc5RdlIwBYZRhjARyb3dzlF2UXZRLAWFhdWJhjAZjaGFydHOUXZRoAIwFQ2hhcnSU
k5QpgZR9lChoE2hBjAd4X2xhYmVslIwBeJSMB3lfbGFiZWyUjAF5lGhPXZRLAGFoUV2URz/wAAAAAAAAYXViYYwFZ3JhcGiUTnViLg==
"""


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


def test_a_released_pickle_loads():
    report = pickle.loads(base64.b64decode(RELEASED_PICKLE))
    assert report == gg.Report(
        [gg.Finding("zero", "c", phase="backward", frames=[gg.Frame("a.py", 1, "f")])],
        checks=[gg.Outcome("n", "passed")],
        tables=[gg.Table("t", ["a"], [[1]])],
        charts=[gg.Chart("t", "x", "y", [0], [1.0])],
    )
    assert report.findings[0].kind is gg.Kind.ZERO and report.checks[0].status is gg.OutcomeStatus.PASSED
    assert "a.py:1 in f, backward pass" in str(report)

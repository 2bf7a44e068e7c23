"""A comparison's finding as text and as HTML: the reference's line, the suspects and the two sources."""

import re

import pytest

import gradguard as gg

REFERENCE = ["def loss(x):", "    return x.mean()"]
CANDIDATE = ["def fast(x):", "\ty = x * 2  # `<b>`", "", "    return y.sum()"]
COUNTERPART = gg.Frame("src/plain.py", 2, "loss", REFERENCE[1], (11, 19))
DOUBLING = gg.Frame("src/fast.py", 11, "fast", CANDIDATE[1], (5, 10))
SUM = gg.Frame("src/fast.py", 13, "fast", CANDIDATE[3], (11, 18))
ELSEWHERE = gg.Frame("src/other.py", 10, "helper")
SOURCES = {
    "reference": {"file": "src/plain.py", "first_line": 1, "lines": REFERENCE},
    "candidate": {"file": "src/fast.py", "first_line": 10, "lines": CANDIDATE},
}
SUSPECTS = [frame.to_dict() for frame in (SUM, ELSEWHERE, DOUBLING)]


def report_with(**details):
    details = {"reference_frames": [COUNTERPART.to_dict()], "sources": SOURCES} | details
    finding = gg.Finding("differs", "They differ.", phase="forward", frames=[SUM], details=details)
    return gg.Report.from_json(gg.Report([finding]).to_json())


def marked_lines(report):
    return re.findall(r"<span class=(\w+)><i>(\d+)</i>", report.to_html())


def test_a_confirmed_line_as_text():
    assert str(report_with()).splitlines()[2:] == [
        "  fast.py:13 in fast, forward pass",
        "    return y.sum()",
        "           ^^^^^^^",
        "",
        "  Reference plain.py:2 in loss",
        "              return x.mean()",
        "                     ^^^^^^^^",
        "  Cause     They differ.",
    ]


def test_suspects_as_text():
    lines = str(report_with(suspects=SUSPECTS)).splitlines()
    assert lines[2] == "  fast.py:13 in fast, forward pass (a suspect, not confirmed)"
    assert lines[10:] == [
        "  Suspects  1. fast.py:13 in fast",
        "                 return y.sum()",
        "                        ^^^^^^^",
        "            2. other.py:10 in helper",
        "            3. fast.py:11 in fast",
        "                 y = x * 2  # `<b>`",
        "                     ^^^^^",
    ]


def test_the_page_marks_a_line_as_the_cause_only_if_it_is_confirmed():
    same_job = ("counterpart", "2")
    assert marked_lines(report_with()) == [same_job, ("guilty", "13")]
    unconfirmed = report_with(suspects=SUSPECTS)
    assert marked_lines(unconfirmed) == [same_job, ("suspect", "11"), ("suspect", "13")]
    assert "(a suspect, not confirmed)" in unconfirmed.to_html() and unconfirmed.to_html().count("<li>") == 3
    assert "<mark>" not in unconfirmed.to_html()  # which is red


@pytest.mark.parametrize("sides", [["reference", "candidate"], ["reference"], ["candidate"], []])
def test_either_source_may_be_missing(sides):
    page = report_with(sources={side: SOURCES[side] for side in reversed(sides)}).to_html()
    assert [side.lower() for side in re.findall(r"<figcaption><b>(\w+)", page)] == sides


def test_the_users_text_stays_text():
    markup = "<script>\x1b[31m"
    frame = gg.Frame(markup, 1, markup, markup).to_dict()
    source = {"file": markup, "first_line": 1, "lines": [markup, "`x`"]}
    report = report_with(reference_frames=[frame], suspects=[frame], sources=dict.fromkeys(SOURCES, source))
    page = report.to_html()
    assert "<script" not in page and "<code>" not in page and "\x1b" not in page + str(report)


@pytest.mark.parametrize(
    "details",
    [
        {"reference_frames": [{"file": "a.py"}]},
        {"suspects": ["a.py:1"]},
        {"sources": []},
        {"sources": {"candidate": {}}},
        {"sources": {"candidate": SOURCES["candidate"] | {"first_line": "1"}}},
        {"sources": {"reference": SOURCES["reference"] | {"lines": [1]}}},
    ],
)
def test_damaged_keys_are_refused(details):
    with pytest.raises(ValueError, match=f"damaged.*{next(iter(details))}"):
        report_with(**details)


def test_null_keys_count_as_missing():
    report = report_with(reference_frames=None, suspects=None, sources={"reference": None})
    assert "  Cause  They differ." in str(report) and "<figure>" not in report.to_html()

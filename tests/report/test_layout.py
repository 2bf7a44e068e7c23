"""The root, the diff, tables and charts, as text and as HTML."""

import io
import itertools

import pytest
from rich.console import Console

import gradguard as gg
from gradguard._report.display import pictures

FRAME = gg.Frame("src/m.py", 3, "loss", "\td = 1 - c  # `<b>`", (5, 10)).to_dict()
ROOT = {"frames": [FRAME], "reason": "cancellation", "text": "The `-` gave <0>."}
DIFF = ["@ m.py:3", "-\td = 1 - c", "+\td = `<b>`" + " + s" * 40, " \treturn d"]


def report_with(fix="Do this.", **details):
    return gg.Report.from_json(gg.Report([gg.Finding("nonfinite", "It fails.", fix, details=details)]).to_json())


def test_the_root_and_the_diff_as_text():
    assert str(report_with(root=ROOT, diff=DIFF)).splitlines()[2:] == [
        "  Cause  It fails.",
        "  Root   m.py:3 in loss",
        "           d = 1 - c  # `<b>`",
        "               ^^^^^",
        "         The `-` gave <0>.",
        "  Fix    Do this.",
        *("         " + line.replace("\t", " ") for line in DIFF),
    ]


def test_the_diff_is_red_and_green():
    screen = io.StringIO()
    Console(file=screen, force_terminal=True, color_system="standard", width=300).print(report_with(diff=DIFF))
    assert "\x1b[31m- d" in screen.getvalue() and "\x1b[32m+ d" in screen.getvalue()


def test_on_a_page_only_sentences_have_code():
    page = report_with(root=ROOT, diff=DIFF).to_html()
    assert "The <code>-</code> gave &lt;0&gt;." in page and "<mark>1 - c</mark>  # `&lt;b&gt;`" in page
    assert "<del>- d = 1 - c</del>" in page and "<ins>+ d = `&lt;b&gt;`" in page


def test_parts_may_be_missing():
    assert "Root" not in str(report_with(root={"frames": [], "reason": "jit"}))
    assert "  Root   Why." in str(report_with(root={"frames": [], "reason": "jit", "text": "Why."}))
    assert "^^^^^" in str(report_with(root={"frames": [FRAME], "reason": "jit"}))
    assert "- d = 1 - c" in str(report_with(fix="", diff=DIFF))


@pytest.mark.parametrize(
    "details",
    [{"root": "x"}, {"root": {"frames": [{}]}}, {"root": {"text": 1}}, {"diff": "-a"}, {"diff": [1]}, {"diff": [""]}],
)
def test_damage_is_refused(details):
    with pytest.raises(ValueError, match="damaged"):
        report_with(**details)


def test_a_heading_is_aligned_as_its_column():
    html = gg.Table("t", ["leaf", "norm"], [["w", "nan"], ["b", 1.0]])._repr_html_()
    assert "<th>leaf</th><th class=number>norm</th>" in html and "<td class=number>NaN</td>" in html


def test_a_chart_with_nothing_to_draw_says_so():
    page = gg.Report(charts=[gg.Chart("By leaf", "leaf", "norm", ["a", "b"], ["nan", "nan"])]).to_html()
    assert "<svg" not in page and "every norm is NaN" in page


@pytest.mark.parametrize("sizes", [[1.0, 1.0], [0.012, 0.9], [1e-30, 1e30], [1e-300, 1e300]])
def test_axis_labels_are_apart_and_names_differ(sizes):
    figure = pictures.chart(gg.Chart("t", "leaf", "norm", [f"params['{'long' * 20}'][{i}]" for i in (0, 1)], sizes))
    figure.draw_without_rendering()
    (axes,) = figure.axes
    low, high = axes.get_xlim()
    shown = [text for text in axes.get_xticklabels(which="both") if low <= text.get_position()[0] <= high]
    boxes = [text.get_window_extent() for text in shown if text.get_text()]
    assert len(boxes) >= 2 and not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert len({text.get_text() for text in axes.get_yticklabels()}) == 2

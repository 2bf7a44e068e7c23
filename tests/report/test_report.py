import base64
import io
import json
import os
import shutil
import subprocess

import jax.numpy as jnp
import pytest
from hypothesis import given, settings, strategies as st
from rich.console import Console
from support import BAD, TESTS, root_loss

import gradguard as gg

NAMES = ["<script>alert(1)</script>", "[bold]x", "$\\frac{$"]


@pytest.fixture(scope="module")
def report():
    def loss(params):
        return sum(map(root_loss, params.values()))

    return gg.gradient_flow(loss)(dict.fromkeys(NAMES, jnp.asarray(BAD)) | {"z": jnp.ones(2)})


def test_the_stored_sample_loads_whole():
    stored = json.loads((TESTS / "samples" / "report-v1.json").read_text())
    assert gg.Report.from_dict(stored).to_dict() == stored
    assert "return jnp.sum(jnp.sqrt(x))\n" + " " * 19 + "^" * 11 in str(gg.Report.from_dict(stored))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not valid JSON"),
        ("[]", "not a gradguard"),
        ('{"version": 2, "findings": []}', "Upgrade"),
        ('{"version": 1, "findings": [3]}', "damaged"),
    ],
)
def test_bad_json(text, words):
    with pytest.raises(ValueError, match=words):
        gg.Report.from_json(text)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.text() | st.sampled_from(["\x1b[31m", "<img src=x>", "[/]"]))
def test_any_text_survives_and_stays_text(text):
    report = gg.Report(
        [gg.Finding("nonfinite", text, text, title=text, leaves=[text], input=text, details={"extra": text})]
    )
    assert gg.Report.from_json(report.to_json()) == report
    assert "\x1b" not in str(report) and "<img" not in report.to_html()


@pytest.mark.slow
def test_colour_only_on_a_terminal(report):
    screen = io.StringIO()
    Console(file=screen, force_terminal=True, color_system="standard", width=300).print(report)
    assert "\x1b[1;31m" in screen.getvalue() and "\x1b" not in str(report)
    assert all(name in screen.getvalue() and name in str(report) for name in NAMES[:2])
    assert "<svg" in report._repr_html_()


@pytest.mark.slow
def test_the_page_in_a_browser(report, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    path = tmp_path / "report.html"
    report.save(path)
    probe = """<script>
    const boxes = [...document.querySelectorAll("svg path")]
        .filter(p => getComputedStyle(p).fill == "rgb(207, 34, 46)");
    document.body.textContent = "FOUND" + btoa(JSON.stringify({
        scripts: document.scripts.length, fetched: performance.getEntriesByType("resource").length,
        red: boxes.filter(p => p.getBoundingClientRect().width > 100).length,
        mark: document.querySelector("mark").innerText,
        title: document.querySelector("h2").innerText,
        drawn: [...document.querySelectorAll("svg text")].map(t => t.textContent)
            .join("|").replace(/[^ -~]/g, "")}));
    </script>"""
    path.write_text(path.read_text().replace("</body>", probe + "</body>"))
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--dump-dom",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    run = subprocess.run(
        [browser, *flags, f"--user-data-dir={tmp_path / 'profile'}", path.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    page = json.loads(base64.b64decode(run.stdout.partition("FOUND")[2].partition("<")[0]))
    assert (page["scripts"], page["fetched"], page["red"], page["mark"]) == (1, 0, 1, "jnp.sqrt(x)")
    assert all(name in page["title"] and name in page["drawn"] for name in NAMES[:2])

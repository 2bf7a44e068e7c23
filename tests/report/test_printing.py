import contextlib
import io

import pytest

import gradguard as gg
from gradguard._cli.main import main
from gradguard._report import Outcome, Table
from gradguard._training.records import Record


def report_of(text):
    frame = {"file": text, "line": 1, "function": text, "source": text}
    finding = dict.fromkeys(["kind", "cause", "fix", "title", "phase", "input", "layer"], text) | {
        "frames": [frame, frame],
        "shard": {text: 0},
        "root": {"frames": [frame], "reason": text, "text": text},
        "diff": ["+" + text],
        "path": [frame | {"phase": text, "iterations": [], "value": text}],
    }
    return gg.Report([gg.Finding.from_dict(finding)], 2, [Outcome(text, text, text)], [Table(text, [text], [[text]])])


@pytest.mark.parametrize(("encoding", "accent"), [("ascii", "temp\\xe9rature"), ("utf-8", "température")])
def test_text_reaches_any_stream_as_text(tmp_path, encoding, accent):
    text, path = "\x1b[2J\x9b\r\x07\u202e\ud800température", tmp_path / "report.json"
    report_of(text).save(path)
    record = Record({"step": 0, f"grad_norm/{text}": 1.0})
    record.histograms = {text: {"counts": [1, 8]}}
    for printer in (
        lambda: main(["show", str(path), "--path"]),
        lambda: report_of(text).show(path=True),
        lambda: gg.sinks.terminal()(record),
    ):
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)) as stream:
            printer()
        printed = stream.buffer.getvalue().decode(encoding)
        assert accent in printed and printed.replace("\n", "").isprintable() and "\\u25" not in printed


def test_a_report_of_ascii_text_is_ascii():
    assert report_of("plain").text(path=True).isascii()

import copy
import io
import json
import zipfile

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings, strategies as st
from support import BAD, TESTS, root_loss

import gradguard as gg
from gradguard._cli.main import main
from gradguard._report.storage.reading import MAX_JSON_BYTES

SAMPLES = TESTS / "samples"
CAPTURE = (SAMPLES / "capture-v1.gradguard").read_bytes()
HISTORY = (SAMPLES / "history-v1.jsonl").read_bytes()
MANIFEST = json.loads(zipfile.ZipFile(io.BytesIO(CAPTURE)).read("manifest.json"))
REPORT = json.loads((SAMPLES / "report-v1.json").read_text()) | {
    "checks": [{"name": "loss", "status": "passed", "note": ""}],
    "tables": [{"title": "t", "columns": ["a", "b"], "rows": [["w", 1.5], [None, "nan"]]}],
    "charts": [{"title": "c", "x_label": "x", "y_label": "y", "x": [0, 1], "y": [1.0, "inf"]}],
    "graph": {"nodes": [{"label": "a", "role": "culprit"}, {"label": "b", "role": "path"}], "edges": [[0, 1]]},
}
REPORT["findings"][0] |= {"shard": {"data": 1}, "layer": "w", "diff": ["@ a.py:1", "-a", "+b"]}
REPORT["findings"][0]["root"] = {"frames": copy.deepcopy(REPORT["findings"][0]["frames"]), "reason": "r", "text": "t"}
DELETE = object()
ODD = [DELETE, None, True, -1, 0, 2**63, 10**400, 1e308, 5e-324, float("nan"), "", "\x1b", [], [None], {}, {"a": []}]
seeded = lambda count: settings(max_examples=count, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "file"


def places(data):
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield (key,)
        yield from ((key, *rest) for rest in places(data[key]))


def replaced(data, place, value):
    data = parent = copy.deepcopy(data)
    for key in place[:-1]:
        parent = parent[key]
    if value is DELETE:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    return data


def mutations(data):
    return st.builds(replaced, st.just(data), st.sampled_from(list(places(data))), st.sampled_from(ODD))


def write_capture(path, manifest, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(CAPTURE)) as sample, zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("manifest.json", manifest if isinstance(manifest, str) else json.dumps(manifest))
        for name in sample.namelist()[1:]:
            archive.writestr(name, sample.read(name))


@seeded(150)
@given(mutations(REPORT))
def test_a_mutated_report_is_refused_or_prints(data):
    try:
        report = gg.Report.from_json(json.dumps(data))
    except ValueError as error:
        assert "report" in str(error)
        return
    assert gg.Report.from_json(report.to_json()) == report
    # Drawing is slow, so only a picture that changed is drawn.
    if data.get("charts") == REPORT["charts"]:
        report.charts = []
    if data.get("graph") == REPORT["graph"]:
        report.graph = None
    assert "\x1b" not in report.text(path=True) + report.to_html()


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        (("findings", 0, "frames", 0, "file"), None, r"findings\[0\].frames\[0\].file, expected `str`, got `null`"),
        (("findings", 0, "path", 0, "source"), DELETE, r"path\[0\], object missing required field `source`"),
        (("findings", 0, "extra"), json.loads("[" * 100 + "]" * 100), "nested too deeply"),
        (("tables", 0, "rows", 1), [1], r"rows\[1\] should have 2 items"),
        (("charts", 0, "y", 0), "big", r"y\[0\], invalid enum value 'big'"),
        (("charts", 0, "y", 0), "\ud800", "not valid Unicode"),
        (("charts", 0, "x", 0), "name", "all names or all numbers"),
        (("checks", 0, "extra"), 1, r"checks\[0\], .* `extra`"),
        (("graph", "edges", 0), [1, 1], "should join two"),
        (("version",), 0, "report.version, expected `int` >= 1"),
    ],
)
def test_a_reports_damage_is_named(place, value, words):
    with pytest.raises(ValueError, match=words):
        gg.Report.from_dict(replaced(REPORT, place, value))


def test_sizes_at_the_ends_of_the_floats_are_drawn():
    data = replaced(REPORT, ("charts", 0, "y"), [5e-324, 1.7e308])
    assert gg.Report.from_dict(data).to_html().count("<svg") == 2


def test_deep_and_huge_files(path):
    path.write_text("[" * 200_000)
    with pytest.raises(ValueError, match="nested too deeply"):
        gg.Report.from_json(path.read_text())
    with pytest.raises(ValueError, match="nested too deeply"):
        gg.sinks.read_jsonl(path)
    with open(path, "wb") as file:
        file.truncate(4 * MAX_JSON_BYTES)
    with pytest.raises(SystemExit, match="64 MiB"):
        main(["show", str(path)])
    with pytest.raises(ValueError, match="Line 1 .* 64 MiB"):
        gg.sinks.read_jsonl(path)


@pytest.mark.slow
def test_real_reports_load():
    def rollout(w):
        return jax.lax.scan(lambda h, _: (h * w, None), jnp.ones(2), length=40)[0].sum()

    for report in (
        gg.gradient_flow(root_loss)(BAD),
        gg.gradient_flow(rollout)(jnp.full(2, 3.0)),
        gg.audit(jnp.asarray(BAD), lambda w, batch: root_loss(w * batch), jnp.ones((4, 2))),
    ):
        loaded = gg.Report.from_json(report.to_json())
        assert loaded.to_dict() == report.to_dict() and str(loaded) == str(report)


@seeded(200)
@given(st.integers(0, len(CAPTURE) - 1), st.integers(0, 7))
def test_a_flipped_bit_in_a_capture_is_refused_or_changes_nothing(path, offset, bit):
    raw = bytearray(CAPTURE)
    raw[-1 - offset] ^= 1 << bit  # Hypothesis prefers small numbers, and the zip's directory is at the end
    path.write_bytes(raw)
    try:
        capture = gg.load_capture(path)
    except ValueError as error:
        assert str(path) in str(error)
        return
    assert repr(capture) == repr(gg.load_capture(SAMPLES / "capture-v1.gradguard"))


def test_a_truncated_capture_is_refused(path):
    for length in range(2, len(CAPTURE), 7):
        path.write_bytes(CAPTURE[:length])
        with pytest.raises(ValueError, match="truncated"):
            gg.load_capture(path)


@seeded(150)
@given(mutations(MANIFEST["call"]))
def test_a_mutated_manifest_is_refused_or_loads(path, call):
    write_capture(path, MANIFEST | {"call": call})
    try:
        capture = gg.load_capture(path)
    except ValueError as error:
        assert "damaged" in str(error)
        return
    assert type(capture.args) is tuple and capture.kwargs == {} and len(jax.tree.leaves(capture.args)) <= 4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"shape": [10**9, 10**9]}, "does not have the size"),
        ({"shape": [-1, -2]}, r"items\[0\].shape\[0\], expected `int` >= 0"),
        ({"shape": [0, 2**62]}, "impossible shape"),
        ({"dtype": "object"}, "doesn't hold numbers"),
        ({"dtype": "(99999999,)f4"}, "doesn't hold numbers"),
    ],
)
def test_absurd_arrays(path, change, words):
    manifest = copy.deepcopy(MANIFEST)
    manifest["call"]["items"][0]["items"][0] |= change
    write_capture(path, manifest)
    with pytest.raises(ValueError, match=words):
        gg.load_capture(path)


def test_a_small_capture_cannot_fill_the_memory(path):
    deep = {"type": "plain", "value": 0}
    for _ in range(250):
        deep = {"type": "list", "items": [deep]}
    for manifest, compression, words in (
        (" " * (MAX_JSON_BYTES + 1), zipfile.ZIP_DEFLATED, "manifest is too large"),
        (MANIFEST, zipfile.ZIP_BZIP2, "unknown method"),
        (MANIFEST, zipfile.ZIP_DEFLATED, "arrays/0 is compressed"),
        (MANIFEST | {"call": deep}, zipfile.ZIP_STORED, "nested too deeply"),
    ):
        write_capture(path, manifest, compression)
        with pytest.raises(ValueError, match=words):
            gg.load_capture(path)
    array = {"type": "array", "index": 9, "dtype": "uint8", "shape": [100_000]}
    write_capture(path, replaced(MANIFEST, ("call", "items", 0, "items"), [array] * 100))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("arrays/9", bytes(100_000))
    with pytest.raises(ValueError, match="more bytes than the file has"):
        gg.load_capture(path)


def test_a_capture_with_a_long_integer_is_shown(path, capsys):
    write_capture(path, replaced(MANIFEST, ("call", "items", 0, "items"), [{"type": "plain", "value": 2**70}]))
    main(["show", str(path)])
    assert "jnp.sqrt" in capsys.readouterr().out


@seeded(100)
@given(mutations(json.loads(HISTORY.splitlines()[0])))
def test_a_mutated_history_is_refused_or_holds_numbers(path, record):
    path.write_bytes(HISTORY + json.dumps(record).encode() + b"\n")
    try:
        record = gg.sinks.read_jsonl(path)[3]
    except ValueError as error:
        assert "Line 4" in str(error)
        return
    assert all(type(value) in (int, float) for key, value in record.items() if key != "histograms")


def test_any_name_of_a_leaf_is_read_back(tmp_path):
    record = {"step": 0, "grad_norm": 1.0, "grad_norm/\udce9": float("inf")}
    gg.sinks.jsonl(tmp_path / "run.jsonl")(record)
    assert gg.sinks.read_jsonl(tmp_path / "run.jsonl") == [{"version": 1, **record, "histograms": {}}]


def test_a_history_torn_anywhere_loses_only_that_line(path):
    line = json.dumps({"version": 1, 'é"\\/w': -1.5e-07, "on": True, "histograms": {}}).encode()
    for length in range(len(line)):
        path.write_bytes(line[:length] + b"\n" + HISTORY + line[:length] + b"\0\0")
        assert len(gg.sinks.read_jsonl(path)) == 3


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'"step": 1', b'"step"; 1', "Line 2 .* not valid JSON"),
        (b'"step": 1', b'"st\xe5p": 1', "Line 2 .* not UTF-8"),
        (b'"version": 1, "step": 1', b'"version": 2, "step": []', "Line 2 .* version 2"),
    ],
)
def test_a_damaged_line_is_not_taken_for_a_torn_one(path, old, new, words):
    path.write_bytes(HISTORY.replace(old, new))
    with pytest.raises(ValueError, match=words):
        gg.sinks.read_jsonl(path)

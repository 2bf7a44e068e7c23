"""A side that is saved, and is the reference later."""

import gzip
import json

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from support import TESTS, blames

import gradguard as gg

SAMPLE = TESTS / "samples" / "fingerprints-v1.gz"  # of `loss`, at `W` and `X`
W, X = np.sin(np.arange(9, dtype=np.float64)).reshape(3, 3).round(3), np.arange(6).reshape(2, 3) / 7
W, X = W.astype(np.float32), X.astype(np.float32)


def loss(w, x):
    hidden = jnp.tanh(x @ w)
    return jnp.mean(jnp.sqrt(hidden**2 + 0.01))


def slipped(w, x):
    hidden = jnp.tanh(x @ w)
    smooth = jnp.sqrt(hidden * hidden + 0.02)  # culprit
    return smooth.mean()


def check_reference(path):
    report = gg.compare(path, loss)(W, X)
    assert not report.findings and [check.status for check in report.checks] == ["passed", "passed"]
    finding = gg.compare(str(path), slipped)(W, X).findings[0]
    assert blames(finding) and finding.details["confirmed"]
    assert "0.01" in finding.details["reference_frames"][0]["source"]


def test_a_saved_side_is_the_reference(tmp_path):
    gg.save_fingerprints(loss, tmp_path / "loss")(W, X)
    check_reference(tmp_path / "loss")


def test_version_1_opens():
    check_reference(SAMPLE)


@pytest.mark.parametrize(
    ("args", "argnums", "words"),
    [
        ((W, X + 1e-6), 0, "x has other entries"),
        ((W, X[:1]), 0, r"x had shape \(2, 3\), and now has \(1, 3\)"),
        ((W, X), 1, "gradients of other arguments"),
        ((W, X, "sum"), 0, "plain arguments"),
        ((W, X, X), 0, "2 arrays as arguments, and this call has 3"),
    ],
)
def test_another_call_is_refused(args, argnums, words):
    with pytest.raises(ValueError, match=words):
        gg.compare(SAMPLE, lambda w, x, *rest: loss(w, x), argnums)(*args)


def rewritten(folder, change):
    data = json.loads(gzip.decompress(SAMPLE.read_bytes()))
    change(data)
    (folder / "changed").write_bytes(gzip.compress(json.dumps(data).encode()))
    return folder / "changed"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data.update(version=2), "Upgrade gradguard"),
        (lambda data: data.update(format="other"), "holds something else"),
        (lambda data: data["names"].pop(), "an entry for each"),
        (lambda data: data["trace"]["values"].pop(), "that it doesn't have"),
        (lambda data: data["trace"].update(rate="1"), r"trace\.rate"),
    ],
)
def test_a_file_with_other_content_names_the_cause(change, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        gg.compare(rewritten(tmp_path, change), loss)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(position=st.integers(10, 600), cut=st.booleans())  # gzip's first ten bytes hold a date, which nothing reads
def test_a_damaged_file_is_refused(tmp_path_factory, position, cut):
    data, path = bytearray(SAMPLE.read_bytes()), tmp_path_factory.getbasetemp() / "damaged"
    data[position] ^= 0x5A
    path.write_bytes(data[:position] if cut else data)
    with pytest.raises(ValueError, match="damaged"):
        gg.compare(path, loss)

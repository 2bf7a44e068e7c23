import json
import zipfile

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import BAD, TESTS, assert_same, blames, python, root_loss, script

import gradguard as gg

SAMPLE = TESTS / "samples" / "capture-v1.gradguard"


def loss(model, batch, key, *, mode):
    return root_loss(jnp.abs(model(batch["x"])) * batch["mask"]) * jax.random.uniform(key) * (mode == "train")


@pytest.mark.slow
def test_a_fault_replays_from_its_capture(tmp_path, settings):
    settings(capture_dir=tmp_path)
    model = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    batch, key = {"x": jnp.ones(2), "mask": jnp.asarray(BAD, jnp.bfloat16), "scale": float("inf")}, jax.random.key(3)
    eqx.filter_jit(gg.checked_grad(loss))(model, batch, key, mode="train")
    with pytest.raises(gg.GradientError) as error:
        gg.wait()
    (path,) = tmp_path.iterdir()
    capture = gg.load_capture(path, like=(eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(9)), None, None))
    assert_same(eqx.filter(capture.args[:2], eqx.is_array_like), eqx.filter((model, batch), eqx.is_array_like))
    assert capture.args[2] == key and capture.kwargs == {"mode": "train"}
    again = gg.explain(loss)(*capture.args, **capture.kwargs).findings[0]
    assert again.cause == capture.report.findings[0].cause == error.value.report.findings[0].cause
    assert gg.load_capture(path).args[0][".layers"][0][".weight"].shape == (3, 2)
    with pytest.raises(ValueError, match="like="):
        gg.load_capture(path, like=(model,))


def test_the_stored_sample_replays():
    capture = gg.load_capture(SAMPLE)
    assert capture.args[1]["half"].dtype == jnp.bfloat16 and capture.args[1]["key"] == jax.random.key(7)
    finding = gg.explain(root_loss)(capture.args[0]).findings[0]
    assert blames(finding) and finding.details["element"] == capture.report.findings[0].details["element"]


def test_limits_and_a_broken_folder_warn_once(tmp_path, settings):
    (tmp_path / "file").touch()
    for changes, files in (
        ({"capture_dir": tmp_path / "a", "max_captures": 2}, 2),
        ({"capture_dir": tmp_path / "file" / "b"}, 0),
        ({"capture_dir": tmp_path / "c", "max_capture_bytes": 4}, 0),
    ):
        settings(**changes)
        with pytest.warns(gg.GradientWarning, match="No capture") as caught:
            for _ in range(4):
                with pytest.raises(gg.GradientError):
                    gg.checked_grad(root_loss)(BAD)
        assert len(caught) == 1 and len(list(changes["capture_dir"].glob("*"))) == files


def test_bad_files_get_clear_errors(tmp_path):
    path, whole = tmp_path / "x.gradguard", SAMPLE.read_bytes()
    for content, words in (
        (whole[: len(whole) // 2], "truncated"),
        (b"", "not a gradguard"),
        (b"hello", "not a gradguard"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=words):
            gg.load_capture(path)
    for manifest, words in (({"format": "gradguard-capture", "version": 2}, "Upgrade"), ([], "not a gradguard")):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("manifest.json", json.dumps(manifest))
        with pytest.raises(ValueError, match=words):
            gg.load_capture(path)


def test_a_kill_while_writing_leaves_no_half_file(tmp_path):
    code = """
        import os, signal, sys, zipfile
        import jax.numpy as jnp, gradguard as gg
        zipfile.ZipFile.close = lambda self: os.kill(os.getpid(), signal.SIGKILL)
        gg.configure(capture_dir=sys.argv[1])
        gg.checked(jnp.log)(jnp.zeros(100_000))
    """
    assert python(script(tmp_path, code), tmp_path / "out").returncode == -9
    assert list((tmp_path / "out").glob("*.gradguard")) == []

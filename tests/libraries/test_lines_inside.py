"""A fault inside an installed package has that package's line, and a fix that needs no edit there."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import gradguard as gg


@pytest.mark.proofs
def test_the_packages_line_is_in_the_text_the_page_and_the_json():
    report = gg.explain(lambda w: optax.tree.norm({"w": w}))(jnp.zeros(3))
    finding = report.to_dict()["findings"][0]
    innermost = finding["library_frames"][0]
    assert innermost["source"][slice(*innermost["span"])].startswith("jnp.sqrt(")
    assert innermost["function"] == "tree_norm" and finding["frames"][0]["file"] == __file__
    for shown in (str(report), report.to_html(), str(gg.Report.from_json(report.to_json()))):
        assert "optax/" in shown and f".py:{innermost['line']} in {innermost['function']}" in shown
    assert {edit["file"] for edit in finding["edits"]} == {__file__}


def test_jaxs_own_functions_and_a_frameworks_wrappers_are_no_lines_of_a_library():
    class Root(nn.Module):
        def __call__(self, x):
            return jnp.linalg.norm(x)

    finding = gg.explain(lambda x: Root().apply({}, x))(jnp.zeros(2)).findings[0]
    assert "library_frames" not in finding.details


def test_the_users_own_vmap_of_a_librarys_function_keeps_its_batch_index():
    rows = jnp.array([[1.0, 2.0], [0.0, 0.0], [3.0, 1.0]])
    finding = gg.explain(lambda rows: jax.vmap(optax.tree.norm)(rows).sum())(rows).findings[0]
    assert finding.batch_index == [1] and finding.details["library_frames"]

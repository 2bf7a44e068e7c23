import ast

import pytest
from support import ROOT, python

import gradguard as gg

LAYERS = ["_settings", "_report", "_program", "_safe", "_repair", "_verify", "_diagnose", "_runtime", "_transforms"]
LAYERS += ["_training", "_audit", "_api", "sinks", "testing", "_cli", "__init__", "__main__"]
SOURCES = sorted(ROOT.glob("gradguard/**/*.py"))


def test_imports_point_one_way():
    for path in SOURCES:
        parts = path.relative_to(ROOT / "gradguard").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                target = (node.module or node.names[0].name).partition(".")[0]
                assert LAYERS.index(target) <= LAYERS.index(parts[0]), f"{path} imports {target}"


def test_no_private_jax_import():
    assert [path for path in SOURCES if "jax._src" in path.read_text()] == []


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [
        name for name in gg.__all__ if not getattr(gg, name).__doc__ or f"gradguard.{name}\n" not in reference
    ] == []


@pytest.mark.slow
def test_importing_patches_nothing_and_starts_nothing():
    code = """
import threading, jax
before = dict(vars(jax))
import gradguard as gg
gg.checked
assert all(vars(jax)[name] is value for name, value in before.items()) and threading.active_count() == 1
jax.config.update("jax_num_cpu_devices", 3)  # refused if a backend has started
"""
    run = python("-c", code)
    assert run.returncode == 0, run.stderr


def test_a_first_use_inside_jit_traces_the_step_once():
    code = """
import gradguard as gg, jax
step = jax.jit(lambda x: print("traced") or gg.checked_grad(jax.numpy.sqrt)(x))
step(1.0), step(2.0)
"""
    assert python("-c", code).stdout.split() == ["traced"]


def test_the_pytest_plugin_imports_no_jax():
    run = python("-c", "import sys, gradguard._cli.pytest_plugin; print('jax' in sys.modules)")
    assert run.stdout.split() == ["False"], run.stderr

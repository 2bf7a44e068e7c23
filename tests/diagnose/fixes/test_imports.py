"""An edit leaves a file that parses and imports as before, and only the user's own files are ever edited."""

import ast
import itertools
import sys
import types

import jax
import pytest

import gradguard as gg
from gradguard._diagnose.fixes.source.file import SourceFile
from gradguard._diagnose.fixes.source.writing import EditWriter
from gradguard._report.edits import Edit, digest, file_changes
from gradguard._source.files import FRAMEWORK, INSTALLED, USER, authorship

_numbers = itertools.count()


def opened(folder, text, **namespace):
    """A file that has not been run, with the globals that running it would give."""
    path = folder / f"script_{next(_numbers)}.py"
    path.write_text(text)
    return SourceFile(str(path), [types.FunctionType((lambda: None).__code__, namespace)])


def written(writer):
    (change,) = file_changes(writer.edits)
    return change.new.decode()


def rewritten(file, template):
    """The file with a template in place of its call of `old`."""
    call = next(node for node in ast.walk(file.tree) if isinstance(node, ast.Call) and ast.unparse(node.func) == "old")
    writer = EditWriter(file)
    writer.rewrite(call, template, dict(zip("ab", call.args)))
    return written(writer)


def before_and_after(marked, new):
    """Text in «» is there only after the edit."""
    parts = marked.replace("»", "«").split("«")
    return "".join(parts[::2]), "".join(parts).replace("old(", f"{new}(")


LOSS = "def loss(x):\n    return old(x)\n"
GG = "«import gradguard as gg\n»"


@pytest.mark.parametrize(
    "marked",
    [
        "#!/usr/bin/env python\n# coding: utf-8\n" + GG + LOSS,
        '"""Doc."""; x = (\n    1)\n' + GG + LOSS,
        '"""Doc."""\nfrom __future__ import annotations\n' + GG + LOSS,
        "import jax; jax.config.update(\n    'jax_enable_x64', False)\n" + GG + LOSS,
        "import os; \\\n  x = 1\n" + GG + LOSS,
        "import os\nos.environ['A'] = '1'\ntry:\n    import jax\nexcept ImportError:\n    raise\n" + GG + LOSS,
        "import os\n" + GG + "import jax; loss = lambda x: old(x)\n",
        "import os\n" + GG + LOSS + "import sys\n",
        "def loss(x):\n    import gradguard as gg\n    return old(x)\n",
    ],
)
def test_where_gradguard_is_imported(tmp_path, marked):
    old, new = before_and_after(marked, "gg.f")
    assert rewritten(opened(tmp_path, old), "gg.f(a)") == new


@pytest.mark.parametrize(
    "marked",
    [
        "import os\nos.environ['A'] = '1'\ntry:\n    import jax\nexcept ImportError:\n    raise\n" + LOSS,
        "import os\nos.environ['A'] = '1'\nfrom jax import numpy\n«import jax\n»" + LOSS,
        "import os\ndef loss(x):\n\tos.environ['A'] = '1'\n\tfrom jax import numpy\n«\timport jax\n»\treturn old(x)\n",
        "import os\ndef loss(x): «import jax; »return old(x)\nos.environ['A'] = '1'\nimport jax\n",
        "def loss(x):\n«    import jax\n»    if x:\n        pass\n    elif old(x):\n        pass\n",
        "if __name__ == '__main__':\n    from jax import numpy\n    «import jax; »loss = lambda x: old(x)\n",
        "if __name__ == '__main__':\n    import jax\n    loss = lambda x: old(x)\n",
    ],
)
def test_jax_is_never_imported_earlier_than_before(tmp_path, marked):
    old, new = before_and_after(marked, "jax.f")
    assert rewritten(opened(tmp_path, old), "jax.f(a)") == new


@pytest.mark.parametrize(
    ("other", "namespace"),
    [
        ("from constants import *\n", {"gg": 9.81}),
        ("print(gg)\n", {}),
        ("try:\n    pass\nexcept OSError as gg:\n    pass\n", {}),
        ("import gradguard as gg\ndel gg\n", {}),
        ("async def gg():\n    pass\n", {}),
    ],
)
def test_a_name_that_is_in_use_is_left_alone(tmp_path, other, namespace):
    text = rewritten(opened(tmp_path, other + LOSS, **namespace), "gg.f(a)")
    assert "import gradguard as gg_\n" in text and "return gg_.f(x)" in text


def test_a_name_is_not_pushed_on_a_file_that_imports_everything(tmp_path, monkeypatch):
    importer = types.ModuleType("importer")
    vars(importer).update(__file__=str(tmp_path / "importer.py"), gg=9.81)
    monkeypatch.setitem(sys.modules, "importer", importer)
    assert "gg_.f(x)" in rewritten(opened(tmp_path, LOSS), "gg.f(a)")


def test_no_decorator_loads_jax_before_its_settings(tmp_path):
    file = opened(tmp_path, "import os\n" + LOSS + "os.environ['A'] = '1'\nimport jax\n")
    writer = EditWriter(file)
    writer.decorate(file.tree.body[1], "gg.in_float64")
    assert writer.edits == []


@pytest.mark.parametrize(
    ("old", "template", "meant"),
    [
        ("y = old(p,\n        q)", "a - b", "y = p - q"),
        ("y = old(p\n        + r, q)", "a.dot(b)", "y = (p + r).dot(q)"),
        ("y = old(  # why\n    p, q)", "a / b", "y = p / q"),
        ("y = 1 + \\\n    old(p, \\\n q)", "a * b", "y = 1 + p * q"),
        ("y = old(p, q)(2)", "a - b", "y = (p - q)(2)"),
        ("y = old(p, q) < 1", "a > b", "y = (p > q) < 1"),
    ],
)
def test_line_breaks_and_neighbours_keep_the_meaning(tmp_path, old, template, meant):
    assert ast.unparse(ast.parse(rewritten(opened(tmp_path, old + "\n"), template))) == meant


@pytest.mark.parametrize("call", ["f((a))", "f(a,)", "f(\n    (a  # )\n    )  # b\n)"])
def test_a_keyword_goes_after_the_last_argument(tmp_path, call):
    writer = EditWriter(opened(tmp_path, call + "\n"))
    writer.set_keyword(writer.file.tree.body[0].value, "k", "1")
    assert ast.unparse(ast.parse(written(writer))) == "f(a, k=1)"


def stored_report(path, text):
    edit = Edit(str(path), digest(["x = 1\n"]), (1, 4), (1, 5), text)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("x = 1\n")
    finding = {"kind": "nonfinite", "cause": "", "edits": [edit.to_dict()]}
    return gg.Report.from_dict({"version": 1, "findings": [finding]})


def test_a_patch_that_would_not_parse_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no longer be valid Python"):
        stored_report(tmp_path / "script.py", "(").patch()


@pytest.mark.parametrize(
    ("folder", "listed", "file"),
    [
        ("libs", "geometry/__init__.py", "libs/geometry/__init__.py"),
        ("libs", '"geo,metry.py"', "libs/geo,metry.py"),
        ("env/lib/python3.12/site-packages", "../../../bin/train", "env/bin/train"),
    ],
)
def test_what_a_record_lists_is_never_edited(tmp_path, folder, listed, file):
    (info := tmp_path / folder / "geometry-1.0.dist-info").mkdir(parents=True)
    (info / "RECORD").write_text(f"{listed},,\n")
    report = stored_report(tmp_path / file, "2")
    (link := tmp_path / "link.py").symlink_to(tmp_path / file)
    assert authorship(str(tmp_path / file)) == authorship(str(link)) == INSTALLED
    with pytest.raises(ValueError, match="installed package geo"):
        report.patch()


def test_an_editable_checkout_is_the_users(tmp_path):
    (info := tmp_path / "geometry-1.0.dist-info").mkdir()
    (info / "RECORD").write_text("__editable__.geometry.pth,,\n")
    path = tmp_path / "geometry" / "__init__.py"
    assert "+x = 2" in stored_report(path, "2").patch() and authorship(str(path)) == USER


def test_no_copy_of_jax_is_the_users(tmp_path):
    path = tmp_path / "third_party" / "jax" / "_src" / "core.py"
    with pytest.raises(ValueError, match="installed package jax"):
        stored_report(path, "2").patch()
    assert authorship(str(path)) == authorship(jax.__file__) == FRAMEWORK

"""A patch changes what it must and nothing else, in files as users really save them."""

import ast
import codecs
import inspect
import os

import jax.numpy as jnp
import pytest
from hypothesis import given, settings, strategies as st
from support import python

import gradguard as gg
from gradguard._ops.plain_safe import safe_norm
from gradguard._report.edits import Edit, digest, file_changes

ZERO = jnp.zeros(2)
OLD = '"""Größe."""\nimport jax.numpy as jnp\n\x0c\ndef loss(x):\n\treturn len("é") * jnp.linalg.norm(x)  # größer'
ADDED = "def safe_norm(x, ord=None, axis=None, keepdims=False):\n" + inspect.getsource(safe_norm).partition("\n")[2]
NEW = OLD.replace("jnp.linalg.norm", "safe_norm").replace("def loss", ADDED + "\n\ndef loss")
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "windows": lambda text: codecs.BOM_UTF8 + (text + "\n").replace("\n", "\r\n").encode(),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "latin-1": lambda text: b"# coding: latin-1\n" + text.encode("latin-1"),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_keeps_its_encoding_and_line_ends(program, way):
    user = program(SAVED_AS[way](OLD))
    assert user.patched(user.explain(ZERO)).path.read_bytes() == SAVED_AS[way](NEW)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "return (\n        (x * x).sum()  # the square\n        ** 0.5  # the root\n    )",
            "return (\n        gg.safe_power((x * x).sum(),  # the square\n        0.5)  # the root\n    )",
        ),
        (
            "return (\n        (2 * x)\n        .std(\n            axis=0,  # rows\n        )\n    )",
            "return (\n        gg.safe_std(2 * x,\n            axis=0  # rows\n        )\n    )",
        ),
        ("y = x @ x\n    y **= 0.5\n    return y", "y = x @ x\n    y = gg.safe_power(y, 0.5)\n    return y"),
        ("return jax.vmap(jnp.linalg.norm)(x[None])[0]", "return jax.vmap(gg.safe_norm)(x[None])[0]"),
        ("gg = 2\n    return gg * jnp.linalg.norm(x)", "gg = 2\n    return gg * gg_.safe_norm(x)"),
    ],
)
def test_the_text_of_an_edit(program_with_gradguard, old, new):
    user = program_with_gradguard(f"def loss(x):\n    {old}\n")
    patched = user.patched(user.explain(ZERO))
    assert patched.text.endswith(f"def loss(x):\n    {new}\n") and not patched.value_and_grad(ZERO)[1].any()


@pytest.mark.slow
def test_names_are_those_that_the_file_imports(program):
    head = "import gradguard as guard\nfrom jax.numpy import exp as e, log as ln, sqrt as root\n"
    user = program("loss = lambda x: ln(e(x[0] + 100) + 1) + root(x[1] * 0)\n", head=head)
    text = user.patched(user.explain(ZERO)).text
    assert text == head + "import jax\nloss = lambda x: jax.nn.softplus(x[0] + 100) + guard.safe_sqrt(x[1] * 0)\n"


def test_a_variable_that_has_changed_is_not_looked_through(program):
    user = program("def loss(x):\n    e = jnp.exp(x)\n    x = x + 1\n    return jnp.log(1 + e).sum()\n")
    assert "softplus(x)" not in user.explain(ZERO + 1000).patch()


def test_a_stored_report_gives_the_same_patch_until_the_file_changes(program):
    user = program("def loss(x):\n    return jnp.linalg.norm(x)\n")
    report = user.explain(ZERO)
    stored = gg.Report.from_json(report.to_json())
    assert stored.patch() == report.patch() != ""
    user.path.write_text(user.text + "# more\n")
    with pytest.raises(ValueError, match="has changed since"):
        stored.patch()
    user.path.unlink()
    with pytest.raises(ValueError, match="can't be read"):
        stored.patch()


@pytest.mark.parametrize("edits", [3, [{}], [{"file": "a", "sha256": "b", "start": [1], "end": [1, 2], "text": ""}]])
def test_damaged_edits_are_refused(edits):
    with pytest.raises(ValueError, match="damaged.*edits"):
        gg.Report.from_dict({"version": 1, "findings": [{"kind": "nonfinite", "cause": "", "edits": edits}]})


@pytest.mark.slow
@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\n\0\ufeff#"), max_size=8), min_size=1),
    st.data(),
)
def test_an_edit_changes_only_its_own_stretch(tmp_path_factory, lines, data):
    path, end = tmp_path_factory.mktemp("edit") / "file.py", data.draw(st.sampled_from(["\n", "\r\n"]))
    lines = [*lines, "?"]  # in valid Python, an edit at a random place would be refused
    path.write_bytes("".join(line + end for line in lines).encode())
    row = data.draw(st.integers(0, len(lines) - 1))
    start, stop = sorted(data.draw(st.integers(0, len(lines[row]))) for _ in range(2))
    (change,) = file_changes([Edit(str(path), digest(lines), (row + 1, start), (row + 1, stop), "new")])
    lines[row] = lines[row][:start] + "new" + lines[row][stop:]
    assert change.new.decode() == "".join(line + end for line in lines)


SCRIPT = """import os
os.environ["JAX_PLATFORMS"] = "cpu"
import jax
import jax.numpy as jnp

@jax.jit
def step(w, x):
    return w - jax.grad(lambda w: jnp.linalg.norm(w * x))(w)

print("training")
{more}
print(step(jnp.zeros(2), jnp.ones(2)))
"""


def fix(folder, *arguments):
    return python("-m", "gradguard", "fix", *arguments, cwd=folder)


@pytest.mark.slow
def test_the_command_prints_the_diff_and_writes_it(tmp_path):
    path = tmp_path / "my train.py"
    path.write_text(text := SCRIPT.format(more="os.chdir('/')"))
    path.chmod(0o750)
    shown = fix(tmp_path, "--json", "report.json", path.name)
    assert shown.returncode == 0 and path.read_text() == text, shown.stderr
    assert shown.stdout.startswith("--- a/my train.py\t\n") and "training" in shown.stderr

    written = fix(tmp_path, "report.json", "--write")
    assert written.stdout == shown.stdout and "wrote my train.py" in written.stderr
    assert ast.parse(path.read_text()) and os.stat(path).st_mode & 0o777 == 0o750
    again = fix(tmp_path, "--write", path.name)
    assert (again.returncode, again.stdout) == (0, "") and "[0. 0.]" in again.stderr and "no fault" in again.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("open(__file__, 'a').write('# edited\\n')", "has changed since the fix was proven"),
        ("jax.grad(lambda x: jnp.log(x))(-1.0)", "no edit is proven"),
        ("raise KeyError('mine')", "KeyError: 'mine'"),
    ],
)
def test_the_command_writes_nothing_without_a_valid_fix(tmp_path, more, words):
    (tmp_path / "train.py").write_text(SCRIPT.format(more=more))
    run = fix(tmp_path, "--write", "train.py")
    assert (run.returncode, run.stdout) == (1, "") and words in run.stderr, run.stderr
    assert "gradguard" not in (tmp_path / "train.py").read_text()

import itertools
import subprocess
import textwrap

import jax
import pytest
from support import load

import gradguard as gg

HEAD = "import jax\nimport jax.numpy as jnp\n\n\n"
WITH_GRADGUARD = "import jax\nimport jax.numpy as jnp\nimport gradguard as gg\n\n"
_numbers = itertools.count()


class Program:
    """A user's file, imported. Its patch is applied by git, as a user would apply it."""

    def __init__(self, folder, text, head=HEAD):
        self.path = folder / f"program_{next(_numbers)}.py"
        self.path.write_bytes(text if isinstance(text, bytes) else (head + textwrap.dedent(text).lstrip()).encode())
        self.module = load(self.path.stem, folder)

    def explain(self, *args):
        return gg.explain(self.module.loss)(*args)

    def patched(self, report):
        patch = report.patch().encode(errors="surrogateescape")
        subprocess.run(["git", "apply"], input=patch, check=True, cwd=self.path.parent)
        return Program(self.path.parent, self.path.read_bytes())

    @property
    def text(self):
        return self.path.read_text()

    def value_and_grad(self, *args):
        return jax.jit(jax.value_and_grad(self.module.loss))(*args)


@pytest.fixture(autouse=True)
def proofs_where_marked():
    """All tests in this folder are about fixes."""


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *args, **kwargs: Program(tmp_path, *args, **kwargs)


@pytest.fixture
def program_with_gradguard(program):
    """A file that imports gradguard, and so gets its safe primitives and wrappers first."""
    return lambda text: program(text, head=WITH_GRADGUARD)

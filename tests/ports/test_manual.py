"""The manual's page on ports, and the docstrings of `gradguard.torch`, as `test_docs.py` has the others."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import ROOT

import gradguard as gg
import gradguard.torch

PAGE = (ROOT / "docs" / "pytorch.md").read_text("utf-8")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run(text, file):
    file.write_text(code := "\n".join(blocks(text, "python")))
    assert code
    exec(compile(code, file, "exec"), {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "gg": gg})


def test_the_page_shows_what_its_code_prints(tmp_path, capsys):
    run(PAGE, tmp_path / "port.py")
    without_numbers = lambda text: re.sub(r"same digits.*|[-\d.e%]*\d[-\d.e%]*|-{3,}|\s+", "", text)
    printed = without_numbers(capsys.readouterr().out)
    for shown in blocks(PAGE, "text"):
        assert without_numbers(shown) in printed


@pytest.mark.matrix
@pytest.mark.parametrize("name", gradguard.torch.__all__)
def test_the_example_of_a_docstring_runs(name, tmp_path):
    run(inspect.getdoc(getattr(gradguard.torch, name)), tmp_path / "example.py")

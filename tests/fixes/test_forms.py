"""A stable form may be its own reference, so each must be the function that its pattern is, and must be found."""

import ast

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradguard as gg
from gradguard._ops.forms import FORMS, SYNONYMS
from gradguard._report.edits import applied
from gradguard._source.file import Sources
from gradguard._source.patterns import Matcher
from gradguard._source.writing import Writer

IMPORTS = """import jax
import jax.numpy as jnp
import gradguard as gg
from jax.nn import sigmoid, softmax
from jax.numpy import cos, cosh, exp, expm1, log, log1p, mean, prod, sin, sinh, sqrt, square, sum, tanh
from jax.numpy.linalg import det
from jax.scipy.special import erf, gamma
"""


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.pattern)
def test_a_form_is_found_and_keeps_the_value(program, form):
    written = form.pattern.replace("*options", "axis=1").replace("axis=a", "axis=0")
    user = program(f"def f(x, y, a, w, c=3.0, k=0.7):\n    return 2 / ({written})\n", head=IMPORTS)
    file = Sources().file(str(user.path))
    node = next(node for node in ast.walk(file.tree) if isinstance(node, ast.Return)).value.right
    writer = Writer(file)
    writer.rewrite(node, form.stable, Matcher(file, SYNONYMS).fit(form.pattern, node).holes)
    edited = {"gg": gg}
    exec(applied(file.lines, writer.edits), edited)

    x = jnp.array([[0.7, 0.2], [0.3, 0.6]])
    args = (x, x.T / 3, x + 1, x + 2)
    np.testing.assert_allclose(jax.jit(edited["f"])(*args), jax.jit(user.module.f)(*args), rtol=1e-4)

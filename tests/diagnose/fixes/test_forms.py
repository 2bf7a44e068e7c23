"""A stable form may be its own reference, so each is compared with its pattern here, once and for all programs."""

import ast
import functools
import re

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import Phase, given, settings, strategies as st
from hypothesis.extra.numpy import arrays
from support import load

from gradguard._diagnose.fixes.source.file import SourceFiles
from gradguard._diagnose.fixes.source.patterns import PatternMatcher
from gradguard._diagnose.fixes.source.templates import written
from gradguard._ops import stable_functions
from gradguard._ops.forms import FINITE_LOG, FORMS, GUARDS
from gradguard._report.edits import applied

ALL = [*FORMS, *GUARDS, FINITE_LOG]
IMPORTS = """import jax
import jax.numpy as jnp
import gradguard as gg
from jax.nn import sigmoid, softmax
from jax.numpy import arccos, arccosh, arcsin, cos, cosh, exp, expm1, log, log1p, mean, prod, sin, sinh, sqrt, square
from jax.numpy import arctan, arctanh, sinc, sum, tanh
from jax.numpy.linalg import det, norm
from jax.scipy.special import erf, gamma
"""
OPTIONS = ["axis=1", "", "axis=0, keepdims=True", "axis=-1"]
each_form = functools.partial(pytest.mark.parametrize, "form", ids=lambda form: form.pattern)


def spelled(form, options):
    if "softmax(" in form.pattern:
        options = options.removesuffix(", keepdims=True")
    return form.pattern.replace(", *options", f", {options}" if options else "").replace("axis=a", "axis=0")


def spellings(form):
    return list(dict.fromkeys(spelled(form, options) for options in OPTIONS))


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """For each spelling of a pattern, a user's function, and the same after the form's edits."""
    texts = [(form, text) for form in ALL for text in spellings(form)]
    folder = tmp_path_factory.mktemp("forms")
    functions = [f"def f{i}(x, y, w, a, c=3.0, k=0.7):\n    return 1 * ({text})\n" for i, (_, text) in enumerate(texts)]
    (folder / "forms.py").write_text(IMPORTS + "".join(functions))
    module = load("forms", folder)
    file = SourceFiles().file(module.__file__)
    edits = []
    definitions = [node for node in file.tree.body if isinstance(node, ast.FunctionDef)]
    for (form, _), definition in zip(texts, definitions, strict=True):
        node = definition.body[0].value.right
        own = written(file, node, form.stable, PatternMatcher(file, node).fit(form.pattern).holes)
        assert own, form
        edits += own
    edited = {}
    exec(applied(file.lines, edits), edited)
    return lambda *key: (getattr(module, name := f"f{texts.index(key)}"), edited[name])


@each_form(ALL)
def test_a_form_keeps_the_value_the_shape_and_the_dtype(both, form):
    random = np.random.default_rng(0)
    shapes = [(3, 3), (3, 3, 3)] if len(spellings(form)) > 1 or "sum(" in form.pattern else [(3, 3)]
    for text in spellings(form):
        old, new = both(form, text)
        for shape in shapes:
            args = [np.float32(random.uniform(0.1, 0.9, shape)) for _ in range(4)]
            args[0] += "arccosh" in text
            with jax.disable_jit():  # all forms then share a few compiled operations
                np.testing.assert_allclose(new(*map(jnp.array, args)), old(*map(jnp.array, args)), 2e-4, strict=True)
    old, new = both(form, spellings(form)[0])
    narrow = [jax.ShapeDtypeStruct((3, 3), jnp.float32 if "det" in form.pattern else jnp.bfloat16)] * 4
    assert jax.eval_shape(new, *narrow).dtype == jax.eval_shape(old, *narrow).dtype


@each_form([form for form in FORMS if not re.search(r"erf|gamma|sqrt|mean\(square", form.pattern)])
def test_a_form_keeps_its_value_for_complex_operands(both, form):
    random = np.random.default_rng(0)
    args = [jnp.array(random.uniform(0.1, 0.9, (3, 3, 2)) @ [1, 2j], jnp.complex64) for _ in range(4)]
    args[0] *= jnp.array([1, -1, 1])
    old, new = both(form, spellings(form)[0])
    with jax.disable_jit():
        found, expected = new(*args), old(*args)
    same = jnp.exp if form.pattern.startswith("log") else jnp.asarray  # a logarithm may be on another branch
    np.testing.assert_allclose(same(found), same(expected), 1e-3)


@each_form([form for form in ALL if "sigmoid" not in form.pattern])
def test_a_form_takes_the_integers_that_its_pattern_takes(both, form):
    old, new = both(form, spellings(form)[0])
    args = [jnp.array([[3, 1], [1, 2]]) + i for i in range(4)]
    with jax.disable_jit():
        np.testing.assert_allclose(new(*args), old(*args), 2e-3, 1e-7)


def test_plancks_law_at_a_temperature_of_zero():
    energies = jnp.array([1.0, -1.0])
    assert stable_functions.x_over_expm1(energies, 0.0).tolist() == (energies / jnp.expm1(energies / 0.0)).tolist()


@pytest.mark.parametrize(("dtype", "x", "slope"), [("float16", [11, -2], 4424), ("float32", [100, 0], np.inf)])
def test_the_slope_for_a_weight_of_zero_is_right_or_overflows(dtype, x, slope):
    found = jax.jit(jax.grad(stable_functions.log_weighted_exp))(jnp.array([0, 100], dtype), jnp.array(x, dtype))
    np.testing.assert_allclose(found, [slope, 0.01], rtol=2e-3)


def real_only(function):
    def checked(x):
        result = function(x)
        return result if isinstance(result, mpmath.mpf) else mpmath.nan

    return np.frompyfunc(checked, 1, 1)


EXACT = {
    name: real_only(getattr(mpmath, name.replace("arc", "a")))
    for name in """arccos arccosh arcsin arctan arctanh cos cosh erf exp expm1 gamma log log1p sigmoid sin sinh sqrt
        tanh""".split()
}
EXACT |= {
    "sinc": real_only(mpmath.sincpi),
    "sum": np.sum,
    "prod": np.prod,
    "mean": lambda x, **options: np.sum(x, **options) / np.sum(np.ones(x.shape), **options),
    "square": lambda x: x * x,
    "softmax": lambda x, axis=-1: EXACT["exp"](x) / np.sum(EXACT["exp"](x), axis, keepdims=True),
    "norm": lambda x, **options: EXACT["sqrt"](np.sum(x * x, **options)),
    "det": lambda x: x[0, 0] * x[1, 1] - x[0, 1] * x[1, 0],
    "c": 3.0,
    "k": 0.7,
}
LETTERS = "xywa"


def exact_derivatives(text, point, letter):
    """Of the first entry of the result, by the first entry of an operand: orders 0 to 3, or None outside the domain."""
    with mpmath.workdps(330):
        step, samples = mpmath.mpf(10) ** -45, []
        for steps in (-1.5, -0.5, 0.5, 1.5):  # the point itself may be 0 / 0
            arrays = {name: np.frompyfunc(mpmath.mpf, 1, 1)(array.astype(float)) for name, array in point.items()}
            arrays[letter].flat[0] += steps * step
            try:
                samples.append(np.ravel(eval(text, EXACT | arrays))[0])
            except (ValueError, ZeroDivisionError):
                return None
        if not all(isinstance(sample, mpmath.mpf) and mpmath.isfinite(sample) for sample in samples):
            return None
        a, b, c, d = samples
        differences = [(b + c) / 2, c - b, (a - b - c + d) / 2, d - 3 * c + 3 * b - a]
        return [float(difference / step**order) for order, difference in enumerate(differences)]


def computed_derivatives(function, points, letter):
    """Orders 0 to 2 in float32, for all points at once. Reverse mode comes first, as it does for users."""

    def first_entry(entry, arrays):
        arrays = arrays | {letter: jnp.where(np.arange(4).reshape(2, 2) == 0, entry, arrays[letter])}
        return function(**arrays).ravel()[0]

    def orders(arrays):
        entry = arrays[letter][0, 0]
        (value, slope), (_, curvature) = jax.jvp(lambda t: jax.value_and_grad(first_entry)(t, arrays), [entry], [1.0])
        return value, slope, curvature

    with jax.disable_jit():
        return np.transpose(jax.vmap(orders)(points)).astype(float)


SIZES = [0, 1e-8, 1e-6, 1e-4, 1e-2, 0.04, 0.051, 0.3, 0.9, 1.1, 3, 12, 30, 85, 95, 200]
NUMBERS = [sign * size for size in SIZES for sign in (1, -1)]
# The first entry of `x` takes each of the numbers. Hypothesis begins with all other entries 0, and then draws them.
others = arrays(
    np.float32,
    (len(LETTERS), len(NUMBERS), 2, 2),
    elements=st.sampled_from(np.float32(NUMBERS).tolist()),
    fill=st.nothing(),
)


@pytest.mark.matrix
@each_form([form for form in ALL if not form.pattern.startswith("c * ")])
def test_a_form_is_right_or_no_worse_than_its_pattern(both, form):
    """In value, slope and curvature: near 0, far out, with zeros and ties, and outside the domain."""
    text = spellings(form)[0]
    letters = [letter for letter in LETTERS if re.search(rf"\b{letter}\b", text)]
    width = 2 if re.search(r"\b(sum|mean|prod|det|norm|softmax)\(", text) else 1

    @settings(
        derandomize=True,
        max_examples=1 if (width, letters) == (1, ["x"]) else 3,
        deadline=None,
        phases=[Phase.generate],
    )
    @given(others)
    def holds(drawn):
        points = dict(zip(LETTERS, drawn.copy()))
        points["x"][:, 0, 0] = NUMBERS
        for letter in letters:
            before, after = (computed_derivatives(function, points, letter) for function in both(form, text))
            for i in range(len(NUMBERS)):
                point = {name: points[name][i, :width, :width] for name in letters}
                compare(
                    form, point, letter, exact_derivatives(text, point, letter), before[i].tolist(), after[i].tolist()
                )

    holds()


def compare(form, point, letter, true, was, found):
    where = f"by {letter} at { ({name: x.ravel().tolist() for name, x in point.items()}) }: {true=}, {was=}, {found=}"
    if point["y" if "divide_flat" in form.stable else "x"].flat[0] == 0 and not form.is_identity:
        return  # the convention, which has a test of its own
    if true is None:
        assert np.isfinite(found[0]) == np.isfinite(was[0]), where
        return
    least = 3e-7 if form.name == "jax.nn.log_softmax" else 1e-30  # the rounding of a probability near 1
    for order in range(3):
        # The next derivative gives the error that the operand's own rounding makes. JAX computes the slope of `tanh`,
        # `expm1` and the like from their value, so that has the rounding of the order below.
        below, above = max(map(abs, true[:order]), default=0), abs(true[order + 1] * float(point[letter].flat[0]))
        allowed = 2e-3 * abs(true[order]) + 2e-6 * (below + above) + least
        old_error, error = abs(was[order] - true[order]), abs(found[order] - true[order])
        if np.isfinite(error):
            assert error <= max(allowed, 2 * np.nan_to_num(old_error, posinf=0)), f"order {order} {where}"
        else:
            assert not (np.isfinite(old_error) and old_error <= allowed), f"order {order} {where}"


@pytest.mark.parametrize(
    ("pattern", "x", "y"),
    [("sqrt(x)", 0, 1), ("x ** y", 0, 0.5), ("x / y", 0, 0), ("x * log(y)", 0, 0), ("log(x)", 0, 1)]
    + [("arccos(x)", -1, 1), ("arcsin(x)", 1, 1), ("arccosh(x)", 1, 1)],
)
def test_a_guard_is_flat_at_its_point(both, pattern, x, y):
    form = next(form for form in GUARDS if form.pattern == pattern)
    old, new = both(form, pattern)
    args = tuple(map(jnp.float32, (x, y, 1, 1)))
    with jax.disable_jit():
        (value, slopes), was = jax.value_and_grad(new, (0, 1))(*args), old(*args)
    assert value == (0 if np.isnan(was) else was) and slopes == (0, 0)


def test_the_second_guard_of_a_quotient_keeps_its_infinity(both):
    _, form = [form for form in GUARDS if form.pattern == "x / y"]
    with jax.disable_jit():
        value, slopes = jax.value_and_grad(both(form, "x / y")[1], (0, 1))(*map(jnp.float32, (-2, 0, 1, 1)))
    assert value == -np.inf and slopes == (0, 0)


def test_the_second_guard_of_a_logarithm_is_finite_and_flat_at_zero(both):
    with jax.disable_jit():
        value, slope = jax.value_and_grad(both(FINITE_LOG, "log(x)")[1])(*map(jnp.float32, (0, 1, 1, 1)))
    assert np.isfinite(value) and slope == 0

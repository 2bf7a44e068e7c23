"""Patches for gradients that are finite, but zero or wrong."""

import itertools
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import further

import gradguard as gg

X = jnp.array([0.3, -0.8, 1.4])
WITH_A_ZERO = jnp.array([0.0, -0.8, 1.4])
MATRIX = jnp.array([[1.3, 0.4, -0.2], [-0.7, 1.9, 0.6], [0.1, 0.8, 2.2]])
IN_A_SCAN = "jax.lax.scan(lambda total, x: (total + f(x, total + 1), None), 0.0, p)[0]"
_numbers = itertools.count()


def verified(user, *args):
    return gg.explain(user.module.loss, verify=True)(*args)


def jvp_rule(value, result, head="", loss="jnp.sum(f(p, p[::-1]) ** 2)"):
    return f"""
{head}
@jax.custom_jvp
def f(x, y):
    return {value}

@f.defjvp
def f_jvp(primals, tangents):
    (x, y), (dx, dy) = primals, tangents
    return {result}

def loss(p):
    return {loss}
"""


def vjp_rule(value, result, call="f(p, p[::-1] / 2)"):
    return f"""
@jax.custom_vjp
def f(x, y):
    return {value}

def f_bwd(saved, g):
    x, y = saved
    return {result}

f.defvjp(lambda x, y: (f(x, y), (x, y)), f_bwd)

def loss(p):
    return jnp.sum(jnp.abs({call} - 0.3) ** 2)
"""


def plain(result):
    return f"def loss(x):\n    return jnp.sum(({result} - 0.7) ** 2)\n"


@pytest.mark.parametrize(
    ("text", "argument", "mended"),
    [
        (jvp_rule("x**3 * y", "f(x, y), 2 * x**2 * y * dx + x**3 * dy"), X, "3 * x**2 * y * dx + x**3 * dy"),
        further(jvp_rule("jnp.cos(x) * y", "f(x, y), jnp.cos(x) * dy + jnp.sin(x) * y * dx"), X, "dy - jnp.sin(x)"),
        further(jvp_rule("x**2 * y", "f(x, y), x * y * dx + x**2 * dy"), X, "2 * x * y * dx + x**2 * dy"),
        further(jvp_rule("x**2 * y / 6", "f(x, y), x * y * dx / 2 + x**2 * dy / 6", loss=IN_A_SCAN), X, "dx / 3 +"),
        further(jvp_rule("jnp.sin(x) + y", "jnp.cos(x) + y, jnp.cos(x) * dx + dy"), X, "return f(*primals), jnp.cos"),
        further(vjp_rule("x * y", "g * x, g * y"), X, "return g * y, g * x"),
        further(vjp_rule("jnp.cos(x) + y", "g * jnp.sin(x), g", "jax.vmap(f)(p, p)"), X, "return -g * jnp.sin(x), g"),
        further(vjp_rule("x @ y", "g @ y, x.T @ g", "f(p, p * p)"), MATRIX, "return g @ y.mT, x.T @ g"),
        further(vjp_rule("x * y", "g * y.conj(), g * jnp.conj(x)"), X + 1j * X[::-1] ** 2, "return g * y, g * x"),
        further(plain("jax.nn.relu(x) - jax.nn.relu(-x)"), WITH_A_ZERO, "jnp.where("),
        (plain("jnp.where(x == 0, 1, jnp.expm1(x) / (x + (x == 0)))"), WITH_A_ZERO, "x == 0, 1 + 0.5 * x, "),
        further(plain("jnp.where(jnp.abs(x) > 1e-6, jnp.sin(x), 0)"), WITH_A_ZERO, "jnp.sin(x), x)"),
        further(plain("jnp.sign(x) * jnp.log1p(jnp.abs(x))"), WITH_A_ZERO, "jnp.where(x == 0, 1, jnp.sign(x))"),
        further(plain("jax.nn.logsumexp(jnp.arange(3.0), b=x)"), WITH_A_ZERO, "log_weighted_exp(x, jnp.arange(3.0))"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_wrong_slope_is_mended(program, text, argument, mended):
    user = program(text)
    report = verified(user, argument)
    assert report.findings[0].details["proof"]["verdict"] == "right"
    assert "finite differences in 64 bits" in report.findings[0].fix
    patched = user.patched(gg.Report.from_json(report.to_json()))
    assert mended in patched.text and "gradguard" not in patched.text
    np.testing.assert_allclose(patched.module.loss(argument), user.module.loss(argument), rtol=1e-6)


@pytest.mark.matrix
@pytest.mark.parametrize("call", ["f(p, p[::-1] / 2)", "(lambda given: given(p, p[::-1] / 2))(f)"])
def test_a_rule_is_removed_where_a_factor_would_stand_for_a_size(program, call):
    user = program(vjp_rule("jnp.mean(x * y)", "g * y, g * x / x.size", call))
    patched = user.patched(verified(user, X))
    assert "custom_vjp" not in patched.text and "f_bwd" not in patched.text
    np.testing.assert_allclose(patched.value_and_grad(X)[1], 2 * (X @ X[::-1] / 6 - 0.3) * X[::-1] / 3, rtol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        vjp_rule("x", "-g, None"),  # reverses the gradient on purpose
        further(vjp_rule("jnp.exp(x) + y", "g * jnp.exp(jnp.minimum(x, 1)), g")),  # clips it on purpose
        further(
            jvp_rule("jnp.sin(RATE * x) + y", "f(x, y), jnp.where(True, jnp.cos(RATE * x), 0) * dx + dy", "RATE = 2")
        ),
    ],
    ids=["reversal", "clipped", "setting"],
)
def test_a_rule_is_left_alone(program, text):
    assert verified(program(text), X).patch() == ""


@pytest.mark.matrix
@pytest.mark.parametrize("rate", [jnp.array(2.0), 2], ids=["array", "number"])
def test_no_series_is_written_whose_coefficient_depends_on_an_argument(program, rate):
    user = program("def loss(x, rate):\n    return jnp.sum(jnp.where(x == 0, 0, jnp.sin(rate * x)))\n")
    report = verified(user, WITH_A_ZERO, rate)
    assert not report.ok and report.patch() == ""


@pytest.mark.parametrize(
    "rounded",
    [
        "jnp.round(jnp.round(w * 4) / 4 @ w * 2)",
        "jnp.clip(jnp.round(w * 9), -8, 7).astype(jnp.int8).astype(w.dtype) / 9",
        further("jnp.floor(w * 4 + 0.5) / 4"),
        further("jnp.sign(w).T @ jnp.ones(3)"),
        further("w.astype(jnp.float8_e4m3fn).astype(jnp.float32)"),
    ],
)
def test_a_quantiser_gets_a_straight_through_estimator(program, rounded):
    user = program(f"def loss(w):\n    return 1e-6 * jnp.sum(jnp.sin({rounded}))\n")
    report = user.explain(MATRIX)
    assert "surrogate" in report.findings[0].fix and report.findings[0].details["proof"]["verdict"] == "convention"
    patched = user.patched(report)
    value, gradient = jax.value_and_grad(patched.module.loss)(MATRIX)
    assert value == user.module.loss(MATRIX) and gradient.any() and patched.text.count("def straight_through") == 1


@pytest.mark.matrix
def test_each_rounding_on_the_path_gets_slope_1_and_a_clip_keeps_its_own(program):
    user = program(
        """
        def loss(w):
            levels = jnp.clip(jnp.round(w * 9), -8, 7).astype(jnp.int8)
            return jnp.sum(jnp.round(levels.astype(w.dtype) / 3))
        """
    )
    np.testing.assert_allclose(user.patched(user.explain(X)).value_and_grad(X)[1], [3, 3, 0])


@pytest.mark.parametrize(
    "result",
    [
        "jnp.arange(9.0)[jnp.floor(x).astype(int)]",
        "jnp.sign(x) * jnp.arange(3.0)",
        "jnp.floor_divide(x, 0.5) * 3",
        "jnp.floor(x / 0.5) * 3",
        "jax.lax.stop_gradient(x)",
    ],
)
def test_no_surrogate_where_that_is_not_the_usual_thing(program, result):
    report = program(plain(result)).explain(X)
    assert not report.ok and report.patch() == ""


@pytest.mark.matrix
def test_only_the_stop_gradient_that_cuts_a_second_derivative_is_removed(program):
    user = program(
        """
        def conjugate(z):
            best = jax.lax.stop_gradient(z) / 2
            return jnp.sum(best * z - best**2)

        def loss(x):
            return jnp.sum(jax.grad(conjugate)(x) ** 2) + 0.005 * jnp.sum((x - jax.lax.stop_gradient(2 * x)) ** 2)
        """
    )
    report = verified(user, X)
    assert "was not found" in report.findings[0].fix and report.findings[0].details["proof"]["verdict"] == "closer"
    patched = user.patched(report)
    assert "best = z / 2" in patched.text and "stop_gradient(2 * x)" in patched.text


@pytest.mark.matrix
def test_a_floor_under_a_root_gets_its_curvature_back(program):
    user = program(
        """
        def wave(x, length=0.7):
            squared = jnp.sum((x / length) ** 2)
            return jnp.cos(jnp.sqrt(jnp.maximum(squared, 1e-30)))

        def loss(x):
            return jax.grad(wave)(x)[0]
        """
    )
    patched = user.patched(verified(user, jnp.zeros(2)))
    np.testing.assert_allclose(patched.value_and_grad(jnp.zeros(2))[1], [-1 / 0.7**2, 0], rtol=1e-5)


def test_a_clip_against_overflow_gives_way_to_a_stable_form(program):
    text = """
        def capped_exp(x):
            return jnp.exp(jnp.minimum(x, {}))

        def loss(x):
            return jnp.sum(jnp.log(1 + capped_exp(x)))
        """
    user, large = program(text.format(20.0)), jnp.array([30.0, 40.0])
    report = user.explain(large)
    assert "changes the value" in report.findings[0].fix and "the loss becomes 70" in report.findings[0].fix
    assert "jnp.sum(jax.nn.softplus(x))" in user.patched(report).text
    assert program(text.format(3.0)).explain(large).patch() == ""  # that bound is a part of the model


@pytest.mark.matrix
def test_a_square_that_overflows_float16_is_cast(program):
    user = program(
        """
        def rms_norm(h):
            return h * jax.lax.rsqrt(jnp.mean(h**2))

        def loss(x):
            return jnp.sum(rms_norm((1000 * x).astype(jnp.float16)).astype(jnp.float32) * jnp.arange(3))
        """
    )
    patched = user.patched(user.explain(X))
    assert patched.module.rms_norm(X.astype(jnp.float16)).dtype == jnp.float16 and patched.value_and_grad(X)[1].all()


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Installs a module, and gives its name."""
    (tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")

    def install(text):
        name = f"sloppy_{next(_numbers)}"
        head = "import jax\nimport jax.numpy as jnp\n"
        (tmp_path / "site-packages" / f"{name}.py").write_text(head + textwrap.dedent(text))
        return name

    return install


OVERRULED = """
def loss(x, stop=False):
    target = jnp.sin(x)
    target = jax.lax.stop_gradient(target)
    return jnp.sum(jax.lax.select(stop, jax.lax.stop_gradient(target), target))
"""
FLAT_CASE = """
def loss(x):
    return jnp.sum(jax.lax.cond(x[0] == 0, lambda: x[1:], lambda: x[1:] * jnp.exp(x[0])))
"""


@pytest.mark.parametrize(
    ("text", "argument", "outside", "upstream"),
    [
        (jvp_rule("jnp.sin(x) + y", "jnp.cos(x) + y, jnp.cos(x) * dx + dy"), X, 'rule_value="f"', "f(*primals)"),
        further(vjp_rule("x * y", "g * x, g * y"), X, 'rule="f"', "+ return g * y, g * x"),
        (OVERRULED, X, 'stop_gradient_in="loss"', "- target = jax.lax.stop_gradient(target)"),
        further(FLAT_CASE, WITH_A_ZERO, "jnp.where(x == 0, x + 1e-06, x)", None),
    ],
    ids=["value", "rule", "stop_gradient", "tie"],
)
def test_a_fault_in_a_package_is_cured_from_outside(program, package, text, argument, outside, upstream):
    name = package(text)
    user = program(f"import {name}\n\ndef loss(x):\n    return {name}.loss(x)\n")
    report = verified(user, argument)
    assert outside in user.patched(report).text
    if upstream:
        assert upstream in "\n".join(report.findings[0].details["upstream"]["diff"])


@pytest.mark.matrix
def test_a_caller_that_stops_the_gradient_itself_keeps_doing_so(program, package):
    name = package(OVERRULED.replace("    target = jax.lax.stop_gradient(target)\n", ""))
    user = program(f"import {name}\n\ndef loss(x):\n    return {name}.loss(jax.lax.stop_gradient(x))\n")
    assert user.explain(X).patch() == ""


@pytest.mark.matrix
def test_no_offset_is_as_large_as_the_parameters_other_entries(program, package):
    name = package(FLAT_CASE.replace("x[1:] * jnp.exp", "(1 + x[1:]) * jnp.exp").replace(": x[1:],", ": 1 + x[1:],"))
    report = verified(program(f"import {name}\n\ndef loss(x):\n    return {name}.loss(x)\n"), 1e-5 * WITH_A_ZERO)
    assert not report.ok and report.patch() == ""

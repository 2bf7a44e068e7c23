"""A patch stays in the file, so it must be right at other inputs too. Where the first edit isn't, a better one is."""

import faulty_programs
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradguard as gg

slow = pytest.mark.slow
FURTHER_SEEDS = [pytest.param(seed, marks=[slow, pytest.mark.matrix]) for seed in (1, 3, 4, 5, 6, 7)]


def floats(*values):
    return [jnp.array(value, jnp.float32) for value in values]


@pytest.mark.parametrize("seed", [0, pytest.param(2, marks=slow), *FURTHER_SEEDS])
def test_a_generated_fault_gets_a_patch_that_does_no_harm(program, tmp_path, seed):
    assert faulty_programs.check(seed, tmp_path) not in ("no fault", "no patch")


def test_an_operand_that_can_be_negative_is_not_clamped(program_with_gradguard):
    user = program_with_gradguard("def loss(x):\n    return jnp.sqrt(x).sum()\n")
    report = user.explain(*floats([0, 4]))
    assert "gg.safe_sqrt would also give a number for an input outside the domain" in report.findings[0].fix
    patched = user.patched(report)
    assert patched.value_and_grad(*floats([0, 4]))[1].tolist() == [0, 0.25]
    assert np.isnan(patched.value_and_grad(*floats([-1, 4]))[0])


def test_a_change_that_does_harm_is_named_but_not_offered(program):
    user = program("def loss(x):\n    return jnp.sqrt(x).sum() + 1\n")
    user.path.write_text(user.text.replace("+ 1", "- 1"))  # no edit can be run now, so there is no better one
    report = user.explain(*floats([0, 4]))
    proof = report.findings[0].details["proof"]
    assert (proof["verdict"], proof["breaks"]) == ("masks", "domain") and report.patch() == ""
    assert "Not offered: use gg.safe_sqrt here. That cures this step, but would" in report.findings[0].fix


ROTATION = """
def loss(x, target):
    v, target = {}
    angle = jnp.linalg.norm(v)
    return jnp.sum((jnp.sin(angle) * v / jnp.where(angle > 0, angle, 1) - target) ** 2)
"""


@slow
@pytest.mark.parametrize("parts", ["x[0], target", "x[0], x[1]"])
def test_a_slope_that_is_right_only_for_this_target_is_not_offered(program, parts):
    user, zeros = program(ROTATION.format(parts)), jnp.zeros((2, 3))
    report = user.explain(zeros, zeros[1])
    assert "with other values for the other arguments" in report.findings[0].fix, report
    x = zeros.at[1].set(0.5)
    np.testing.assert_allclose(user.patched(report).value_and_grad(x, x[1])[1][0], -1, rtol=1e-3)


@slow
def test_a_right_slope_with_a_wrong_curvature_is_not_offered(program):
    report = program("def loss(x):\n    return jnp.cos(jnp.linalg.norm(x))\n").explain(jnp.zeros(2))
    assert "gg.safe_norm would make the second derivative here finite, but 100% off" in report.findings[0].fix
    assert "norm_off_zero(x)" in report.patch()


@slow
def test_a_stiff_term_hides_no_wrong_curvature(program_with_gradguard):
    user = program_with_gradguard(
        "def loss(x):\n    return jnp.cos(jnp.linalg.norm(x[:2] - x[2])) + 1000 * x[2] ** 2\n"
    )
    report = user.explain(jnp.zeros(3))
    assert "gg.safe_norm would make the second derivative here finite, but" in report.findings[0].fix
    assert "gg.stabilize" in report.patch()


ADAM = """
def step(w, m, v, g):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g**2
    return w - 0.01 * ((m / 0.1) / (jnp.sqrt(v / 0.001) + 1e-8)).astype(w.dtype), m, v
"""


@slow
def test_a_cast_that_comes_after_the_underflow_is_not_offered(program):
    user, zeros = program(ADAM), jnp.zeros(2, jnp.float16)
    report = gg.explain(user.module.step, argnums=None)(zeros, zeros, zeros, jnp.array([0, 2], jnp.float16))
    assert "upcast(" not in report.patch(), report
    if report.patch():
        w, _, _ = user.patched(report).module.step(zeros, zeros, zeros, jnp.array([0.0026, 2], jnp.float16))
        assert jnp.abs(w).max() < 0.02
    else:
        assert "Not offered" in report.findings[0].fix, report


def test_a_loss_that_only_a_wider_dtype_holds_gets_no_patch(program):
    report = program("def loss(x):\n    return jnp.sum(x**2)\n").explain(jnp.full(2, 300, jnp.float16))
    assert report.patch() == "" and report.findings[0].details["proof"]["breaks"] == "dtype", report


COUNTED = "calls = []\n\ndef noisy(x):\n    calls.append(1)\n    return x\n\ndef loss(x):\n    {}\n"


@pytest.mark.parametrize(
    ("body", "x", "text"),
    [
        ("return jnp.log(jnp.exp(noisy(x)) - 1).sum()", [1, 100], "(z := noisy(x)) + jnp.log(-jnp.expm1(-z))"),
        ("p = jax.nn.sigmoid(noisy(x))\n    return jnp.log(1 - p).sum()", [1, 30], "jax.nn.sigmoid(z := noisy(x))"),
        pytest.param("return (jnp.sinh(noisy(x)) / jnp.cosh(noisy(x))).sum()", [1, 100], "in_float64", marks=slow),
    ],
)
def test_each_operand_is_evaluated_as_often_as_before(program, body, x, text):
    user, (x,) = program(COUNTED.format(body)), floats(x)
    patched = user.patched(user.explain(x))
    for version in (user.module, patched.module):
        version.calls.clear()
        jax.eval_shape(lambda x, loss=version.loss: loss(x), x)
    assert text in patched.text and patched.module.calls == user.module.calls


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("jnp.log(jax.scipy.special.softmax(x))[0].sum()", [0, 200]),
        ("jax.scipy.special.softmax(jnp.where(x > 1, x, -jnp.inf))[0].sum() + x.sum()", [0, 0]),
    ],
)
def test_a_default_of_the_replaced_call_is_kept(program, body, x):
    """For a vector, SciPy's softmax and that of `jax.nn` are the same."""
    user, matrix = program(f"def loss(x):\n    return {body}\n"), jnp.array([[2.0, 3], [4, 6]])
    patched = user.patched(user.explain(*floats(x)))
    assert "axis=None" in patched.text
    np.testing.assert_allclose(patched.value_and_grad(matrix)[0], user.value_and_grad(matrix)[0], rtol=1e-5)


@slow
def test_a_cast_leaves_calls_with_other_types_as_they_were(program):
    user = program("def loss(y, target):\n    gap = y - target\n    return jnp.mean(gap**2) + jnp.mean(target)\n")
    half = jnp.zeros(4, jnp.float16)
    patched = user.patched(user.explain(half.at[0].set(300), half))
    assert "upcast(" in patched.text
    for args in [(half + 999, jnp.zeros(4)), (jnp.arange(4), jnp.ones(4, int)), (2.0, 1.0), (half + 1, half)]:
        np.testing.assert_array_equal(patched.module.loss(*args), user.module.loss(*args), strict=True)


CLIPPED_RATIO = "r = jnp.exp(x)\n    return -jnp.mean(jnp.minimum(r * y, jnp.clip(r, 0.8, 1.2) * y))"


@slow
@pytest.mark.parametrize(
    ("body", "failing", "later"),
    [
        (CLIPPED_RATIO, ([99, 0.1], [1, -1]), ([99, 0.1], [-1e-6, -1])),
        ("return jnp.sum(x * y) / jnp.sum(y)", ([1, 2], [0, 0]), ([1, 2], [1, -1])),
    ],
)
def test_a_later_overflow_is_not_hidden(program, body, failing, later):
    user = program(f"def loss(x, y):\n    {body}\n")
    assert np.isinf(user.patched(user.explain(*floats(*failing))).value_and_grad(*floats(*later))[0])


@pytest.mark.parametrize(
    ("body", "now", "later"),
    [
        ("return jnp.sqrt(x**2 - option).sum()", 0.0, 1.0),
        ("return jnp.sqrt(x**2 * option).sum()", 1.0, -0.5),
        pytest.param("return jnp.arcsin(option * jnp.cos(x)).sum()", 1.0, 1.5, marks=slow),
        ("y = x**2\n    if option:\n        y = y - 1\n    return jnp.sqrt(y).sum()", False, True),
    ],
)
def test_a_python_number_or_branch_may_later_leave_the_domain(program, body, now, later):
    user, (x,) = program(f"def loss(x, option):\n    {body}\n"), floats([0, 2])
    assert np.isnan(user.patched(user.explain(x, now)).module.loss(x, later))


def test_a_python_number_under_a_square_needs_no_guard(program_with_gradguard):
    user = program_with_gradguard("def loss(x, scale):\n    return jnp.sqrt(2 * jnp.mean((x / scale) ** 2))\n")
    assert "gg.safe_sqrt" in user.explain(jnp.zeros(2), 3.0).patch()


@slow
@pytest.mark.parametrize("weights", ["prior * jax.nn.sigmoid(mean)", "(prior * mean) ** 2"])
def test_a_weight_of_zero_gets_no_floor(program, weights):
    """However likely the data are under a component that is ruled out, it stays so."""
    user = program(f"""
        def loss(mean, prior, width):
            return -jax.nn.logsumexp(jnp.log({weights}) - 0.5 * ((1.9 - mean) / width) ** 2)
    """)
    args = floats([1, 2, 3], [0.5, 0, 0.5])
    patched = user.patched(user.explain(*args, 1.0))
    np.testing.assert_allclose(patched.module.loss(*args, 0.05), user.module.loss(*args, 0.05), rtol=1e-6)


@slow
def test_a_loss_that_an_overflow_leaves_finite_and_wrong_gets_no_patch(program):
    report = program("def loss(x):\n    return jnp.tanh(jnp.log(jnp.cosh(x)) / 50).sum()\n").explain(*floats([95]))
    assert report.patch() == "" and "finite now but 4% off, and becomes 0.955" in report.findings[0].fix, report


@slow
def test_two_points_that_meet_later_are_not_hidden(program):
    user = program("""
        def loss(x):
            r = jnp.linalg.norm(x[:, None] - x[None], axis=-1)
            return jnp.where(jnp.triu(jnp.ones((3, 3), bool), 1), 1 / r, 0).sum()
    """)
    apart, met = floats([[0, 0], [1, 0], [0, 2]], [[0, 0], [0, 0], [0, 2]])
    assert np.isinf(user.patched(user.explain(apart)).module.loss(met))


def test_a_line_that_may_run_with_numpy_is_not_edited(program):
    either = "try:\n    import jax.numpy as xp\nexcept ImportError:\n    import numpy as xp\n"
    report = program(f"{either}def loss(x):\n    return xp.log(1 + xp.exp(x)).sum()\n").explain(*floats([100]))
    assert not report.ok and report.patch() == ""

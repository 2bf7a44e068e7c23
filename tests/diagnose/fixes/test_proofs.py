"""Each patch is applied, and the patched file's gradient is compared with one that is worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import further

import gradguard as gg
from gradguard._jax.config import enable_x64

slow = pytest.mark.slow

# The body of `loss(x)`, x, a part of the patched text, and the true gradient.
RIGHT = {
    "softplus": ("return jnp.log(1 + jnp.exp(x)).sum()", [0, 100], "jax.nn.softplus(x)", [0.5, 1]),
    "past 64 bits": ("return jnp.log1p(jnp.exp(x)).sum()", [0, 1000], "jax.nn.softplus(x)", [0.5, 1]),
    "sigmoid": ("return (1 / (1 + jnp.exp(-x))).sum()", [0, -100], "(jax.scipy.special.expit(x)).sum()", [0.25, 0]),
    "through a variable": (
        "p = jax.nn.sigmoid(2 * x)\n    return jnp.log(1 - p).sum()",
        [0, 20],
        "jax.nn.sigmoid(z := 2 * x)\n    return jax.nn.log_sigmoid(-z)",
        [-1, -2],
    ),
    "softmax": (
        "e = jnp.exp(x)\n    p = e / e.sum(-1, keepdims=True)\n    return p[0]",
        [200, 200],
        "p = jax.nn.softmax(x, axis=-1)",
        [0.25, -0.25],
    ),
    "logsumexp": ("return jnp.log(jnp.sum(jnp.exp(x), axis=0))", [-200, -200], "logsumexp(x, axis=0)", [0.5, 0.5]),
    "expm1": ("return jnp.log(1 - jnp.exp(x)).sum()", [-1e-9], "jnp.log(-jnp.expm1(x))", [-1e9]),
    "variance": (
        "var = jnp.mean(x * x) - x.mean() ** 2\n    return jnp.log(var)",
        [16384, 16385],
        "var = jnp.var(x)",
        [-2, 2],
    ),
    "density": ("return jnp.log(jax.scipy.stats.norm.pdf(x, scale=2.0)).sum()", [60], "logpdf(x, scale=2.0)", [-15]),
    "series": ("return (x / (jnp.exp(x) - 1)).sum()", [0], "(x_over_expm1(x)).sum()", [-0.5]),
    "rate": (
        "return (0.1 * (x + 4) / (1 - jnp.exp(-(x + 4) / 10))).sum()",
        [-4],
        "x_over_expm1(-(x + 4), 10)",
        [0.05],
    ),
    "both logarithms": (
        "p = jax.nn.sigmoid(x)\n    return jnp.log(p)[0] + jnp.log(1 - p)[1]",
        [0, 20],
        "jax.nn.log_sigmoid(x)[0] + jax.nn.log_sigmoid(-x)[1]",
        [0.5, -1],
    ),
    "no needless edit": ("return jnp.where(x > 0, x, jnp.exp(x) - 1).sum()", [100, 0], "0, x)) - 1", [1, 1]),
    "lost epsilon": (
        "h = x.astype(jnp.float16)\n    return jnp.sum(h[0] / jnp.sqrt(jnp.sum(h**2) + 1e-8))",
        [1e-4],
        "upcast(h)**2",
        [1e-8 / 2e-8**1.5],
    ),
    "sinc": ("return (jnp.sin(x) / x + x).sum()", [0], "sin_over_x(x) + x", [1]),
    "where trap": ("return jnp.where(x > 0, jnp.sqrt(x), 0).sum()", [-1, 4], "sqrt(jnp.where(x > 0, x, 1))", [0, 0.25]),
    "edge": ("return (jnp.arccos(x) ** 2).sum()", [1, 1], "(arccos_squared(x))", [-2, -2]),
    "any edge": ("return (jnp.arccosh(x) ** 2).sum()", [1, 1], "@gg.stabilize\ndef loss", [2, 2]),
    "removable": ("return (jnp.sqrt(x) ** 2).sum()", [0, 4], "@gg.stabilize\ndef loss", [1, 1]),
    "steep, but no pole": ("return (jnp.sqrt(x) ** 2 * jnp.exp(-3e3 * x)).sum()", [0], "@gg.stabilize\ndef loss", [1]),
    "smooth at zero": ("return jnp.linalg.norm(x) ** 2 + x[0]", [0, 0], "squared_norm(x) + x[0]", [1, 0]),
    "curved at zero": ("return jnp.cos(jnp.linalg.norm(x)) + x[0]", [0, 0], "cos(norm_off_zero(x))", [1, 0]),
    "product": ("return jnp.log(jnp.prod(x))", [1e-20] * 3, "log_product(x)", [1e20] * 3),
    "range": ("return jnp.log(jnp.prod(x) + x[0] ** 3)", [1e-20] * 3, "gg.in_float64", [2e20, 5e19, 5e19]),
    "16 bits": (
        "h = x.astype(jnp.float16)\n    return jnp.sqrt(jnp.sum(h**2))",
        [300, 400],
        "cast_back(jnp.sqrt(jnp.sum(upcast(h)**2)), h)",
        [0.6, 0.8],
    ),
}
QUICK = ["softplus", "through a variable", "softmax", "where trap", "any edge"]


@pytest.mark.parametrize("name", [name if name in QUICK else further(name) for name in RIGHT])
def test_a_right_fix_gives_the_true_gradient(program, name):
    body, x, text, gradient = RIGHT[name]
    user, x = program(f"def loss(x):\n    {body}\n"), jnp.array(x, jnp.float32)
    report = user.explain(x)
    (finding,) = report.findings
    assert finding.details["proof"]["verdict"] == "right" and "is right, within" in finding.fix, report
    patched = user.patched(report)
    assert text in patched.text
    np.testing.assert_allclose(patched.value_and_grad(x)[1], gradient, rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("expression", "x", "words"),
    [
        ("jnp.linalg.norm(x)", [0, 0], "has a kink here"),
        ("jnp.sqrt(x).sum()", [0, 4], "true slope here is infinite"),
        ("(x * jnp.log(x * jnp.array([0, 1])) * jnp.array([0, 1])).sum()", [1, 2], "has no value here"),
        ("jax.nn.softmax(jnp.where(x > 9, x, -jnp.inf)).sum() + x[0]", [1, 2], "has no value here"),
    ],
)
def test_a_convention_is_called_one(program, expression, x, words):
    user, x = program(f"def loss(x):\n    return {expression}\n"), jnp.array(x, jnp.float32)
    report = user.explain(x)
    assert report.findings[0].details["proof"]["verdict"] == "convention" and words in report.findings[0].fix, report
    assert np.isfinite(user.patched(report).value_and_grad(x)[1]).all()


@pytest.mark.parametrize(
    ("expression", "x", "words"),
    [
        ("jnp.log(x).sum()", [-1, 2], "only mask the fault"),
        ("jnp.log(x).sum()", [0, 2], "only mask the fault"),
        ("(x / jnp.sum(x * x) ** 0.5)[0]", [0, 0], "no limit at this point"),
        ("(x[0] - x[1]) / jnp.log(x[0] / x[1])", [3, 3], "no cure"),  # the limit is 3, and a safe division gives 0
        ("10 * (1 / x).sum()", [1e-25], ""),  # the gradient doesn't fit
    ],
)
def test_what_only_hides_a_fault_is_not_offered(program, expression, x, words):
    report = program(f"def loss(x):\n    return {expression}\n").explain(jnp.array(x, jnp.float32))
    assert report.patch() == "" and "gg.safe" not in str(report) and words in report.findings[0].fix, report


ROTATION = """
def to_quaternion(rotation):
    angle = jnp.linalg.norm(rotation)
    axis = rotation / jnp.where(angle > 0, angle, 1.0)
    return axis * jnp.sin(angle / 2)

def loss(rotations):
    return jnp.sum(jax.vmap(to_quaternion)(rotations))
"""


@pytest.mark.slow
def test_a_true_pole_doesnt_excuse_a_steep_slope_beside_it(program):
    user = program("""
        def loss(x):
            roots = jnp.sqrt(x)
            return 1e-3 * roots[0] + roots[1] ** 2 * jnp.exp(-3e3 * x[1])
    """)
    report = user.explain(jnp.zeros(2))
    assert report.patch() == "", report


@pytest.mark.slow
def test_one_wrong_row_doesnt_hide_among_many_right_ones(program):
    user, x = program(ROTATION), jax.random.normal(jax.random.key(0), (30_000, 3)).at[7].set(0)
    report = user.explain(x)
    assert "A slope of 0 here, as a safe primitive has, would be 100% off." in report.findings[0].fix
    np.testing.assert_allclose(user.patched(report).value_and_grad(x)[1][7], 0.5, rtol=1e-3)


@pytest.mark.slow
def test_a_wrong_gradient_doesnt_hide_in_a_small_update(program):
    user = program(ROTATION + "\ndef step(w):\n    return w - 1e-3 * jax.grad(lambda w: loss(w - 5))(w)\n")
    x, reports = jnp.full((1, 3), 5.0), []
    gg.checked(jax.jit(user.module.step), on_fault=reports.append)(x)
    np.testing.assert_allclose((x - user.patched(reports[0]).module.step(x)) / 1e-3, 0.5, rtol=1e-2)


@pytest.mark.matrix
def test_distances_by_expansion_that_rounding_takes_below_zero(program):
    user = program("""
        def loss(x):
            squares = jnp.sum(x**2, -1)
            return jnp.sum(jnp.sqrt(squares[:, None] + squares[None] - 2 * x @ x.T))
    """)
    x = jax.random.normal(jax.random.key(0), (12, 5))
    true = jax.grad(lambda x: gg.safe_norm(x[:, None] - x[None], axis=-1).sum())(x)
    np.testing.assert_allclose(user.patched(user.explain(x)).value_and_grad(x)[1], true, atol=2e-2)


@pytest.mark.slow
def test_two_faults_are_fixed_and_judged_together(program_with_gradguard):
    user = program_with_gradguard(
        "def loss(x):\n    return jnp.arccos(x[0]) * 0 + jnp.where(x[1] > 0, jnp.sqrt(x[1]), x[1])\n"
    )
    x = jnp.array([1.0, -1.0])
    report = user.explain(x)
    columns = {finding.frames[0].source[slice(*finding.frames[0].span)] for finding in report.findings}
    assert columns == {"jnp.arccos(x[0])", "jnp.sqrt(x[1])"}  # the second is found in the edited line
    patched = user.patched(report)
    assert patched.text.count("import gradguard") == 1 and patched.value_and_grad(x)[1].tolist() == [0, 1]


@pytest.mark.matrix
def test_a_remedy_that_lacks_an_argument_of_the_call_is_not_offered(program_with_gradguard):
    user, x = program_with_gradguard("def loss(x):\n    return jnp.std(x, where=x > 0)\n"), jnp.array([1.0, 1.0, -1.0])
    report = user.explain(x)
    assert "safe_std" not in str(report)
    assert user.patched(report).value_and_grad(x)[1].tolist() == [0, 0, 0]


@pytest.mark.slow
def test_a_function_in_a_variable_is_not_replaced(program):
    """At another call the variable may hold another function."""
    user = program("def apply(f, x):\n    return f(x)\n\ndef loss(x):\n    return apply(jnp.linalg.norm, x)\n")
    patched = user.patched(user.explain(jnp.zeros(2)))
    assert patched.module.apply(jnp.sum, -jnp.ones(2)) == -2 and not patched.value_and_grad(jnp.zeros(2))[1].any()


@slow
def test_a_fault_inside_a_library_is_fixed_from_outside(program):
    user = program("import optax\n\ndef loss(x):\n    return optax.tree.norm({'a': x}) + x[0]\n")
    report = user.explain(jnp.zeros(2))
    assert "inside this call" not in str(report)
    assert user.patched(report).value_and_grad(jnp.zeros(2))[1].tolist() == [1, 0]


@pytest.mark.matrix
def test_an_option_of_the_call(program):
    text = (
        "def loss(t):\n    return jax.scipy.linalg.expm(\n        (t * jnp.array([[-1e6, 0], [0, -1]])),\n    )[1, 1]\n"
    )
    with enable_x64(True):
        user = program(text)
        patched = user.patched(user.explain(1.0))
        assert "]])), max_squarings=32,\n" in patched.text
        np.testing.assert_allclose(patched.value_and_grad(1.0)[1], -np.exp(-1), rtol=1e-6)


@slow
def test_a_surrogate_gradient_is_not_called_right(program):
    user = program("""
        @jax.custom_vjp
        def spike(x):
            return (x > 0).astype(x.dtype)

        def backward(x, ct):
            tail = jnp.exp(-x)
            return (ct * tail / (1 + tail) ** 2,)

        spike.defvjp(lambda x: (spike(x), x), backward)

        def loss(x):
            return spike(x).sum()
    """)
    report = user.explain(jnp.array([-100.0, 0.5]))
    assert report.patch() == "" and report.findings[0].details["proof"]["verdict"] == "unconfirmed"


@slow
@pytest.mark.parametrize("other, edit", [("x", "jax.nn.softplus(x)"), ("x + 0 * soft", "@gg.in_float64")])
def test_rounding_counts_against_a_fix_only_where_the_fault_reaches(program, other, edit):
    user = program(f"""
        def step(x):
            soft = jnp.log(1 + jnp.exp(x))
            return soft, jnp.sqrt({other} + 1e-6) - jnp.sqrt(x)
    """)
    with pytest.raises(gg.GradientError) as caught:
        gg.checked(user.module.step)(jnp.array([100.0, 200.0]))
        gg.wait()
    assert edit in caught.value.report.patch()


def test_a_pole_beside_the_input_is_not_taken_for_one_at_it(program):
    user = program("def loss(x):\n    return jnp.sum(jnp.where(x - 1 > 0, jnp.sqrt(x - 1), 0) + x)")
    report = user.explain(np.float32([0.5, 1 - 2.0**-20, 4]))
    assert report.patch() and report.findings[0].details["proof"]["verdict"] == "right"

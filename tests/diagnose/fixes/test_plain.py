"""A file that doesn't import gradguard gets its patch in plain JAX, and a package's maintainers get theirs."""

import ast
import inspect
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradguard as gg
from gradguard._diagnose.fixes.source.file import SourceFiles
from gradguard._diagnose.fixes.source.masks import masks_over
from gradguard._ops import plain_safe
from gradguard._ops.stable_functions import squared_norm

slow = pytest.mark.slow
NAN = np.nan

# The body of `loss(x, m)`, x, a part of the patched text, and the true gradient. `m` is [False, True].
PLAIN = {
    "a mask that is there": (
        "y = jnp.sqrt(4 * x)\nreturn jnp.where(m, y, 0).sum()",
        [-1, 1],
        "y = jnp.sqrt(jnp.where(m, 4 * x, 1))",
        [0, 1],
    ),
    "a mask that comes later, for two faults": (
        "y = 1 / x + jnp.log(x)\nis_off = ~m\nreturn jnp.where(is_off, 0, y).sum()",
        [0, 2],
        "y = 1 / jnp.where(~m, 1, x) + jnp.log(jnp.where(~m, 1, x))",
        [0, 0.25],
    ),
    "a mask in the caller": (
        "logit = lambda p: jnp.log(p) - jnp.log1p(-p)\nreturn jnp.sum(logit(x), where=m)",
        [0, 0.5],
        "logit(jnp.where(m, x, 0.5))",
        [0, 4],
    ),
    "a mask with an axis less": (
        "r = jnp.linalg.norm(x[:, None] * m[:, None], axis=-1)\nreturn jnp.where(m, r, 0).sum()",
        [3, 2],
        "norm(jnp.where(jnp.expand_dims(m, -1), x[:, None] * m[:, None], 1), axis=-1)",
        [0, 1],
    ),
    "a factor": ("return (m * jnp.sqrt(x)).sum()", [-1, 4], "m * jnp.sqrt(jnp.where(m, x, 1))", [0, 0.25]),
    "a bound after a quotient": (
        "return jnp.minimum(1, 2 / x).sum()",
        [0, 4],
        "divide_flat_at_zero(2, x)",
        [0, -1 / 8],
    ),
    "any elementwise function": ("return jnp.cbrt(x).sum()", [0, 8], "flat_where_steep(jnp.cbrt, x)", [0, 1 / 12]),
    "in place": ("y = x @ x\ny **= 0.5\nreturn y", [0, 0], "y = power_flat_at_zero(y, 0.5)", [0, 0]),
    "a rotation by zero": (
        "angle = jnp.linalg.norm(x)\nreturn jnp.sum(x / angle * jnp.sin(angle / 2))",
        [0, 0],
        "angle = norm_off_zero(x)\n    return jnp.sum(x / angle *",
        [0.5, 0.5],
    ),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (i > 1)) for i, name in enumerate(PLAIN)])
def test_a_plain_patch_gives_the_true_gradient(program, name):
    body, x, text, gradient = PLAIN[name]
    user = program(f"def loss(x, m):\n{textwrap.indent(body, '    ')}\n")
    args = jnp.array(x, jnp.float32), jnp.array([False, True])
    patched = user.patched(user.explain(*args))
    assert text in patched.text and "gradguard" not in patched.text
    np.testing.assert_allclose(patched.value_and_grad(*args)[1], gradient, rtol=1e-3)


@slow
def test_a_series_replaces_the_constant_that_stood_for_it(program):
    user = program("def loss(x):\n    return jnp.where(x == 0, 1.0, jnp.sin(x) / x)\n")
    patched = user.patched(user.explain(jnp.float32(0)))
    np.testing.assert_allclose(jax.hessian(patched.module.loss)(0.0), -1 / 3, rtol=1e-5)


@slow
def test_a_helper_stays_nan_outside_its_domain_for_other_callers(program):
    user = program("""
        def root(x):
            return jnp.sqrt(x[::-1])[::-1]

        def loss(x):
            return jnp.where(x > 0, root(x), 0).sum()
    """)
    patched = user.patched(user.explain(x := jnp.array([-1.0, 4])))
    assert "gradguard" not in patched.text and np.isnan(patched.module.root(x)[0])
    assert patched.value_and_grad(x)[1].tolist() == [0, 0.25]


def test_a_vector_of_zeros_is_not_given_a_direction(program):
    user = program("""
        import optax

        def loss(w, x):
            return optax.cosine_similarity(w * x, jnp.array([1.0, 2.0]))
    """)
    assert user.explain(jnp.float32(2), jnp.zeros(2)).patch() == ""


@slow
def test_a_curvature_that_is_wrong_everywhere_is_not_held_against_a_patch(program):
    user = program("""
        @jax.custom_jvp
        def square(x):
            return x**2

        square.defjvps(lambda dx, _, x: 2 * jax.lax.stop_gradient(x) * dx)

        def loss(x):
            return square(jnp.linalg.norm(x[:, None] - x[None], axis=-1).sum())
    """)
    assert "safe_norm(" in user.explain(jnp.array([[0.0, 1], [2, 4]])).patch()


def test_a_squared_norm_takes_integers_and_has_a_curvature_at_a_complex_zero():
    assert squared_norm(jnp.array([200, 100], jnp.uint8)) == 50_000
    assert jax.hessian(lambda x: squared_norm(1j * x))(0.0) == 2


def test_missing_labels_are_masked_before_the_arithmetic(program):
    user = program("def loss(w, y):\n    error = (w - y) ** 2\n    return jnp.where(jnp.isnan(y), 0, error).sum()\n")
    args = jnp.ones(2), jnp.array([NAN, 3])
    assert user.patched(user.explain(*args)).value_and_grad(*args)[1].tolist() == [0, -4]


@pytest.mark.parametrize(
    ("body", "masks"),
    [
        ("y = jnp.log(x)\nreturn jnp.where(m, 2 * y, 0)", ["m"]),
        ("y = jnp.log(x)\nreturn jax.lax.select(m, x, y)", ["not m"]),
        ("y = jnp.log(x)\nz = x + 1\nreturn y.sum(where=z > 0)", ["x + 1 > 0"]),
        ("y = jnp.log(x)\ny = jnp.where(m, y, 0)\nreturn y", ["m"]),
        ("hide = lambda a, b: jnp.where(b, a, 0).sum()\ny = jnp.log(x)\nreturn hide(y, x > 0)", ["x > 0"]),
        ("twice = lambda a: 2 * a\ny = twice(jnp.log(x))\nreturn jnp.where(m, y, 0)", ["m"]),
        ("y = jnp.log(x)\nif x.ndim:\n    y = y - y.mean()\nreturn jnp.where(m, y, 0)", []),
        ("y = jnp.log(x).sum(-1)\nreturn jnp.where(m, y, 0)", []),
        ("y = m.transform(jnp.log(x))\nreturn jnp.where(m, y, 0)", []),
        ("y = jnp.log(x)\nfor i in range(x.ndim):\n    y = y + jnp.roll(y, 1)\nreturn jnp.where(m, y, 0)", []),
        ("y = jnp.log(x)\ndef total():\n    return y.sum()\nreturn jnp.where(m, y, 0), total", []),
        ("y = x\nfor i in range(2):\n    z = y.sum()\n    y = jnp.log(x)\nreturn jnp.where(m, y, 0), z", []),
        ("y = jnp.log(x)\nreturn jnp.where(m, y, 0), y", []),  # the caller gets it unmasked too
        ("y = jnp.log(x)\nm.last = y\nreturn jnp.where(m, y, 0)", []),
        ("y = jnp.log(x)\nreturn jnp.where(m, y, -y)", []),
        ("y = jnp.log(x)\nif m is not None:\n    y = jnp.where(m, y, 0)\nreturn y", []),
        ("y = jnp.log(x)\nreturn jnp.where(m, y, 0) if m is not None else 0", []),
        ("y = jnp.log(x)\nreturn jnp.where(y > 0, y, 0)", []),  # it can't be evaluated before
        ("y = jnp.log(x)\nx = x - 1\nreturn jnp.where(x > 0, y, 0)", []),
        ("y = jnp.log(x)\nreturn jnp.where(m(), y, 0)", []),  # it may draw anew at each call
        ("for i in range(2):\n    m = ~m\n    x = x + jnp.log(x)\nreturn jnp.where(m, x, 0)", []),
    ],
)
def test_which_masks_can_guard_an_operand(program, body, masks):
    user = program(f"def loss(x, m):\n{textwrap.indent(body, '    ')}\n")
    file = SourceFiles().file(user.module.__file__)
    node = next(node for node in ast.walk(file.tree) if ast.unparse(node) == "jnp.log(x)")
    assert ["not " * (not mask.keeps_true) + mask.text for mask in masks_over(file, node)] == masks


POINTS = {
    "safe_sqrt": [[-1, 0, 4]],
    "safe_arccos": [[-2, -1, 0.5, 1]],
    "safe_arcsin": [[-2, -1, 0.5, 1]],
    "safe_arccosh": [[0, 1, 2]],
    "safe_arctan2": [[0, 0, 1], [0, -1, 2]],
    "safe_xlogy": [[0, 2], [3, 3]],
    "safe_norm": [[0, 0]],
    "safe_std": [[2, 2]],
    "safe_softmax": [[[-np.inf, -np.inf], [-np.inf, 1], [0, 1]]],
    "safe_logsumexp": [[-np.inf, 0, 1]],
}


@pytest.mark.parametrize("name", [name for name, _ in inspect.getmembers(plain_safe, inspect.isfunction)])
def test_a_copy_agrees_with_its_safe_primitive(name):
    args = [jnp.array(each, jnp.float32) for each in POINTS[name]]
    with jax.disable_jit():
        found, expected = (jax.vjp(getattr(module, name), *args) for module in (plain_safe, gg))
        cotangent = jnp.cumsum(jnp.ones_like(found[0])).reshape(found[0].shape)
        for ours, theirs in zip([found[0], *found[1](cotangent)], [expected[0], *expected[1](cotangent)]):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7, equal_nan=False)


def test_the_copy_of_xlogy_is_flat_at_zero():
    assert jax.value_and_grad(plain_safe.safe_xlogy, (0, 1))(0.0, 0.0) == (0, (0, 0))


PACKAGE = """
import jax.numpy as jnp

def harmonic(slopes):
    is_flat = (slopes[1:] * slopes[:-1]) <= 0
    mean = 1 / slopes[1:] + 1 / slopes[:-1]
    return jnp.where(is_flat, 0, 2 / mean)
"""


@slow
def test_a_fault_in_a_package_gets_a_cure_from_outside_and_an_edit_to_send(program, tmp_path, monkeypatch):
    """The point is a plateau, where several kinks meet."""
    folder = tmp_path / "site-packages"
    (folder / "splines").mkdir(parents=True)
    (folder / "splines/__init__.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(folder)
    user = program("import splines\n\ndef loss(x):\n    return splines.harmonic(jnp.diff(x)).sum()\n")
    x = jnp.array([0.0, 1, 2, 2, 2])
    report = user.explain(x)
    upstream = report.findings[0].details["upstream"]
    assert upstream["package"] == "splines" and upstream["proof"]["verdict"] == "convention"
    assert "+ mean = 1 / jnp.where(is_flat, 1, slopes[1:]) + 1 / jnp.where(is_flat, 1, slopes[:-1])" in upstream["diff"]
    assert "An edit to send to the maintainers of splines." in str(gg.Report.from_json(report.to_json()))
    gradient = user.patched(report).value_and_grad(x)[1]
    assert np.isfinite(gradient).all() and gradient[0] == -0.5
    assert (folder / "splines/__init__.py").read_text() == PACKAGE


def test_a_jacobian_in_forward_mode_gets_a_proven_patch(program):
    user = program("def flow(a, h):\n    return a[0] * jnp.sqrt(jnp.maximum(h - a[1], 0))\n")
    args = jnp.array([2.0, 1.0]), jnp.array([0.4, 2.0, 5.0])
    report = gg.explain(jax.jacfwd(user.module.flow), argnums=None)(*args)
    np.testing.assert_allclose(jax.jacfwd(user.patched(report).module.flow)(*args), [[0, 0], [1, -1], [2, -0.5]])


@slow
@pytest.mark.matrix
def test_a_laplacian_gets_its_true_value_at_a_data_point_of_zero(program):
    user = program("""
        def loss(w, x):
            return jnp.trace(jax.hessian(lambda x: jnp.cos(w * jnp.linalg.norm(x)))(x))
    """)
    args = jnp.float32(3), jnp.zeros(2)
    np.testing.assert_allclose(user.patched(user.explain(*args)).value_and_grad(*args), [-18, -12], rtol=1e-3)


@pytest.mark.matrix
def test_a_kernels_curvature_on_its_diagonal_is_not_made_zero(program):
    user = program("""
        def kernel(a, b, scale):
            r = jnp.sqrt((a - b) ** 2) / scale
            return (1 + r) * jnp.exp(-r)

        def loss(scale, x):
            return jax.grad(jax.grad(kernel), 1)(x, x, scale)
    """)
    args = jnp.float32(2), jnp.float32(1)
    report = user.explain(*args)
    assert "safe_sqrt" not in report.patch()
    if report.patch():
        np.testing.assert_allclose(user.patched(report).value_and_grad(*args), [0.25, -0.25], rtol=1e-2)
    else:
        assert "no cure" in report.findings[0].fix

"""What keeps a bad entry out of the value, which derivative fails, and advice that the reader can follow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import load

import gradguard as gg
from gradguard._report.messages import evidence_of

X = np.array([0.0, 2.0, 3.0], np.float32)
KEEPS = "keeps it out of the value, but not out of the gradient"


def found(fun, *args, **options):
    return gg.explain(fun, **options)(*args).findings[0]


def advice(finding):
    """Where there is a remedy to try, a report holds its advice back until the trial has ended."""
    return evidence_of(finding).advice


def masking_expression(finding):
    mask = finding.details["masked_by"]
    return mask["source"][slice(*mask["span"])]


@pytest.mark.parametrize(
    ("loss", "expression"),
    [
        (lambda x: jnp.where(x > 0, x * jnp.log(x), 0).sum(), "jnp.where("),
        (lambda x: lax.select(x > 0, x / x, x).sum(), "lax.select("),
        (lambda x: (jnp.sqrt(x) * np.float32([0, 1, 1])).sum(), "jnp.sqrt(x) * "),
        (lambda x: jnp.clip(jnp.log(x), -9).sum(), "jnp.clip("),
        (lambda x: jnp.sqrt(x)[1:].sum(), "jnp.sqrt(x)[1:]"),
        (lambda x: lax.cond(x[0] > 0, jnp.sum, lambda _: x.sum(), jnp.sqrt(x)), "lax.cond("),
        (lambda x: jnp.where(x > 0, lax.fori_loop(0, 900, lambda _, y: jnp.sqrt(y), x), 0).sum(), "jnp.where("),
    ],
)
def test_the_mask_is_named(loss, expression):
    finding = found(loss, X)
    assert masking_expression(finding).startswith(expression) and KEEPS in finding.cause
    assert finding.details["derivative"] == {"order": 1, "modes": ["reverse"]}


def test_a_masked_row_of_features_with_a_nan():
    features = np.float32([[1, np.nan, 1], [1, 1, 1]])
    finding = found(lambda w, rows: jnp.where(np.array([False, True]), rows @ w, 0).sum(), X, features)
    assert finding.input == "rows" and KEEPS in finding.cause


def also_used_unmasked(x):
    root = jnp.sqrt(x)
    return jnp.sum(jnp.where(x > 0, root, 0) + jnp.cos(root))


@pytest.mark.parametrize(
    "loss",
    [lambda x: jnp.where(x < 1, jnp.sqrt(x) ** 2, 0).sum(), lambda x: (x * jnp.sqrt(x)).sum(), also_used_unmasked],
)
def test_a_slope_of_zero_is_no_mask(loss):
    assert "masked_by" not in found(loss, X / 2).details


def test_forward_mode_is_compared_with_reverse_mode():
    def wet(x):
        return jnp.sqrt(jnp.where(x > 1, x - 1, 0))

    finding = found(jax.jacfwd(wet), X, argnums=None)
    assert finding.details["derivative"] == {"order": 1, "modes": ["forward"], "finite_in_reverse": True}
    assert "tangent is 0" in finding.cause and "sends back" not in finding.cause and "jacrev" in advice(finding)

    finding = found(jax.jacfwd(lambda x: jnp.log(x)), X, argnums=None)
    assert finding.details["derivative"] == {"order": 1, "modes": ["forward"]} and "jacrev" not in advice(finding)


def test_a_hessian_blames_the_power_that_was_written():
    finding = found(jax.hessian(lambda x: jnp.sum(x**1.5)), X, argnums=None)
    assert finding.cause.startswith("The `**` got 0.0 ** 1.5 at [0] (1 of 3 entries). Its slope at 0 is finite")
    assert "second derivative of this line, in forward over reverse mode" in finding.cause


def test_a_where_on_the_operand_is_no_mask_of_the_forces():
    def energy(w, x):
        return jnp.exp(-w * jnp.sqrt(jnp.where(x > 0, x * w, 0))).sum()

    finding = found(lambda w: jnp.sum(jax.grad(energy, 1)(w, X) ** 2), 2.0)
    assert finding.details["derivative"] == {"order": 2, "modes": ["reverse", "reverse"]}
    assert "masked_by" not in finding.details


def test_a_checkpoint_is_no_second_derivative():
    step = jax.grad(lambda x: jax.checkpoint(jax.jit(lambda x: jnp.sqrt(x).sum()))(x))
    assert found(step, X, argnums=None).details["derivative"] == {"order": 1, "modes": ["reverse"]}


def test_a_slope_outside_the_domain_is_not_called_infinite():
    assert "only from -1 to 1" in found(lambda x: jnp.where(x < 1, jnp.arccos(x), 0).sum(), X).cause


def test_without_source_a_function_is_not_taken_for_its_primitive():
    loss = eval("lambda w, x: jnp.linalg.norm(w * x)")
    assert found(loss, X + 1, 0 * X).cause.startswith("norm got all zeros.")


LIBRARY = """
import jax.numpy as jnp

def saturation(x):
    ratio = (x - x / 2) / x
    return jnp.where(x > 0, ratio, 0.0)

def log_prob(x, concentration):
    return jnp.log(x) * (concentration - 1)

def length(x):
    return jnp.linalg.norm(x)
"""


def test_a_librarys_fault_is_explained_as_the_users_is_and_asks_for_no_edit(tmp_path):
    folder = tmp_path / "site-packages" / "colours"
    folder.mkdir(parents=True)
    (folder / "formulas.py").write_text(LIBRARY)
    library = load("formulas", folder)

    masked = found(lambda x: library.saturation(x).sum(), X)
    assert f"The where at formulas.py:6 {KEEPS}" in masked.cause
    assert masked.details["library_frames"][0]["line"] == 5 and "The fault is in colours" in advice(masked)

    product = found(lambda x: library.log_prob(x, 1.0).sum(), X)
    assert "0 * log(0)" in product.cause and "may well be valid" in product.fix and "support" not in product.fix
    assert "support" in found(lambda x: library.log_prob(x, 2.0).sum(), X).fix
    assert "xlogy" in found(lambda x: jnp.sum(x * jnp.log(x)), X).fix

    assert "the fault is in colours" in advice(found(lambda x: library.length(x), 0 * X))


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.matrix
def test_an_unstable_backward_solve_needs_another_adjoint(adaptive):
    diffrax = pytest.importorskip("diffrax")

    def loss(rate):
        term = diffrax.ODETerm(lambda t, y, rate: -rate * (y**3 + y - jnp.cos(t)))
        options = {"stepsize_controller": diffrax.PIDController(1e-4, 1e-6)} if adaptive else {}
        solver, adjoint = diffrax.Tsit5() if adaptive else diffrax.Euler(), diffrax.BacksolveAdjoint()
        return diffrax.diffeqsolve(term, solver, 0, 10, 0.02, 1.0, rate, adjoint=adjoint, **options).ys.sum()

    finding = found(loss, 5.0)
    assert "forward solve is finite" in finding.cause and "RecursiveCheckpointAdjoint" in finding.fix

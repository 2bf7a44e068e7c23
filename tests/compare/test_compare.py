"""The three answers of a comparison, and what it says when it can give none."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import blames, import_nnx

import gradguard as gg

X = jnp.asarray(np.random.default_rng(0).normal(size=(4, 6)), jnp.float32)


def compared(reference, candidate, *args, **options):
    return gg.compare(reference, candidate, **options)(*(args or [X]))


def statuses(report):
    return [check.status for check in report.checks]


def squares(x):
    return jnp.sum(jnp.tanh(x) ** 2)


def test_a_rewrite_is_the_same_and_the_report_gives_the_gap():
    report = compared(squares, lambda x: jnp.vdot(jnp.tanh(x.T), 2 * jax.nn.sigmoid(2 * x.T) - 1))
    assert not report.findings and statuses(report) == ["passed", "passed"]
    assert "largest relative gap is" in report.checks[0].note and "rounding moves" in report.checks[1].note


def test_bfloat16_is_the_same_and_a_slip_far_under_its_rounding_is_not():
    narrow = lambda x, scale: jnp.sum(jnp.tanh((scale * x).astype(jnp.bfloat16)).astype(jnp.float32) ** 2)
    assert not compared(squares, lambda x: narrow(x, 1.0)).findings
    assert compared(squares, lambda x: narrow(x, 1.00001)).findings[0].kind == "differs"


@pytest.mark.parametrize(
    "candidate",
    [
        lambda x: jnp.sum(x * np.cos(np.arange(6) / 7)),
        lambda x: jnp.sum(x * jnp.cos(jnp.arange(6) * np.float32(1 / 7))),
        lambda x: jnp.sum(x * jnp.cos(jnp.arange(6) * 0.14285714)),
    ],
    ids=["a table from NumPy", "a rounded scalar", "a typed scalar"],
)
def test_a_constant_that_was_rounded_before_jax_saw_it_is_no_difference(candidate):
    assert not compared(lambda x: jnp.sum(x * jnp.cos(jnp.arange(6) / 7)), candidate).findings


@pytest.mark.parametrize("x", [X, jnp.arange(7.0)], ids=["any numbers", "whole numbers"])
def test_cancellation_in_64_bits_is_no_difference_of_formulas(x):
    one_pass = lambda x: jnp.mean((x + 1e5) ** 2) - jnp.mean(x + 1e5) ** 2
    assert compared(jnp.var, one_pass, x).checks[0].status == "passed"


def test_a_difference_that_float32_cannot_show_is_a_warning():
    report = compared(lambda x: jnp.sqrt(jnp.sum(x**2)), lambda x: jnp.sqrt(jnp.sum(x**2) + 1e-7))
    assert report.ok and [finding.kind for finding in report.findings] == ["differs"]


def test_a_small_update_is_judged_by_its_own_size():
    step = lambda rate: lambda w: w - rate * jnp.tanh(w)
    assert not compared(step(1e-6), step(1.01e-6), argnums=None).ok


def test_a_mask_does_not_hide_the_other_entries():
    masked = lambda scale: lambda x: jnp.where(x > 0, scale * x, -1e30)
    assert not compared(masked(1.0), masked(1.001), argnums=None).ok


@pytest.mark.parametrize("argnums", [0, None])
def test_the_line_that_loses_the_digits(argnums):
    def one_pass(x):
        x = x + 3000
        variance = jnp.mean(x * x) - jnp.mean(x) ** 2  # culprit
        return jnp.log(jnp.abs(variance) + 1)

    report = compared(lambda x: jnp.log(jnp.var(x) + 1), one_pass, argnums=argnums)
    assert statuses(report) == ["passed", "failed"]
    assert report.findings[0].kind == "inaccurate" and blames(report.findings[0])
    assert compared(one_pass, lambda x: jnp.log(jnp.var(x) + 1), argnums=argnums).ok


@pytest.mark.parametrize(
    ("candidate", "pattern", "words"),
    [
        (lambda x: {"a": x.T, "n": 1}, "shape", "has shape (6, 4) in the candidate and (4, 6)"),
        (lambda x: {"b": x, "n": 1}, "structure", "Only the reference has output['a']"),
        (lambda x: {"a": x, "n": 2}, "structure", "is 2 in the candidate and 1"),
    ],
)
def test_results_of_another_form(candidate, pattern, words):
    (finding,) = compared(lambda x: {"a": x, "n": 1}, candidate, argnums=None).findings
    assert finding.kind == "differs" and finding.details["pattern"] == pattern and words in finding.cause


def test_a_python_number_is_a_scalar():
    assert not compared(lambda x: (x, 2.0), lambda x: [x, jnp.float32(2)], argnums=None).findings


def test_integers_and_keys_must_be_equal():
    step = lambda n: lambda key, count: (jax.random.fold_in(key, n), count + 1)
    args = jax.random.key(0), jnp.int32(10**9)
    assert compared(step(1), step(1), *args, argnums=None).ok
    assert compared(step(1), step(2), *args, argnums=None).findings[0].leaves == ["output[0]"]
    assert not compared(lambda n: n + 1, lambda n: n + 2, args[1], argnums=None).ok


def test_integers_that_rounding_spoils():
    def through_floats(ids):
        return (ids / 2).astype(jnp.int32)  # culprit

    report = compared(lambda ids: ids // 2, through_floats, jnp.arange(2000) + 2**26, argnums=None)
    (finding,) = report.findings
    assert not report.ok and finding.kind == "inaccurate" and blames(finding)
    assert finding.details["error"] == pytest.approx(0.75, abs=0.1)


def test_a_slip_is_not_put_down_to_constants_in_16_bits():
    w = (X.T @ X / 9).astype(jnp.bfloat16)
    merged = w @ w
    assert compared(lambda x: x @ w @ w, lambda x: x @ merged, argnums=None).ok
    assert compared(lambda x: x @ w @ w, lambda x: 1.03 * x @ merged, argnums=None).findings[0].kind == "differs"


def test_a_formula_that_relies_on_its_dtype_is_only_a_warning():
    report = compared(jnp.round, lambda x: jax.lax.optimization_barrier(x + 12582912.0) - 12582912.0, argnums=None)
    assert report.ok and "agree in their own dtypes" in report.findings[0].title and not report.findings[0].fix


def test_auxiliary_results_are_compared():
    report = compared(lambda x: (squares(x), x.mean()), lambda x: (squares(x), x.sum()), has_aux=True)
    assert report.findings[0].leaves == ["output[1]"]


def logistic_map(product):
    return lambda x: jax.lax.scan(lambda x, _: (product(x), None), jax.nn.sigmoid(x), length=300)[0]


@pytest.mark.parametrize(
    ("reference", "candidate", "words"),
    [
        (jnp.log, lambda x: jnp.log(2 * x) - jnp.log(2.0), "give NaN"),
        (logistic_map(lambda x: 3.9 * x * (1 - x)), logistic_map(lambda x: 3.9 * (x - x * x)), "through chaos"),
        (lambda x: jnp.exp(100 + x), lambda x: jnp.exp(x + 100), "in their own dtypes"),
        (lambda x: None, lambda x: None, "returns an array"),
    ],
    ids=["NaN", "chaos", "overflow", "no result"],
)
def test_what_cannot_be_compared_is_no_pass(reference, candidate, words):
    report = compared(reference, candidate, argnums=None)
    assert not report.ok and "skipped" in statuses(report)
    assert report.findings[0].kind == "unverified" and words in report.findings[0].cause


def test_a_nan_on_one_side_is_a_difference():
    report = compared(lambda x: jnp.sum(jnp.sqrt(jnp.abs(x))), lambda x: jnp.sum(jnp.sqrt(x)))
    assert report.findings[0].kind == "differs" and "is NaN in the candidate" in report.findings[0].cause


def test_side_effects_are_not_repeated_and_arguments_are_not_donated():
    seen = []

    @jax.jit
    def noisy(x):
        jax.debug.callback(seen.append, x)
        return 2 * x

    x = X + 0
    assert compared(noisy, jax.jit(lambda x: x + x, donate_argnums=0), x, argnums=None).ok
    assert not seen and not x.is_deleted()


def test_an_equinox_module():
    model = eqx.nn.MLP(6, 1, 5, 1, activation=jnp.tanh, key=jax.random.key(0))

    def by_hand(model, x):
        first, last = model.layers
        return jnp.mean(jnp.tanh(x @ first.weight.T + first.bias) @ last.weight.T + last.bias)

    assert not compared(lambda model, x: jax.vmap(model)(x).mean(), by_hand, model, X).findings


def test_what_a_function_changes_in_an_nnx_module_is_compared_and_not_kept():
    nnx = import_nnx()
    norm = nnx.BatchNorm(6, rngs=nnx.Rngs(0))

    def twice(layer, x):
        layer(x)
        return squares(layer(x))

    for argnums in (0, None):
        report = compared(lambda norm, x: squares(norm(x)), twice, norm, X, argnums=argnums)
        assert sorted(report.findings[0].leaves) == ["layer.mean", "layer.var"]
    assert not np.any(norm.mean[...])


def test_bad_calls_name_their_cause():
    with pytest.raises(TypeError, match="scalar-output") as caught:
        compared(jnp.sin, jnp.sin)
    assert "argnums=None" in "".join(caught.value.__notes__)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(gg.compare(squares, squares))(X)
    with pytest.raises(TypeError, match="Expected a function"):
        gg.compare(squares, 3)
    with pytest.raises(TypeError, match="a PyTorch reference or the path"):
        gg.compare(3, squares)


def test_a_program_that_is_too_large_is_refused_at_once():
    huge = lambda x: jnp.sum(jnp.sin(x[0, 0] * jnp.ones((1 << 16, 1 << 16))))
    (finding,) = compared(huge, huge).findings
    assert finding.kind == "unverified" and "smaller batch" in finding.cause


def test_assert_equivalent():
    gg.testing.assert_equivalent(squares, lambda x: jnp.square(jnp.tanh(x)).sum(), X)
    with pytest.raises(AssertionError, match="The programs differ"):
        gg.testing.assert_equivalent(jnp.sin, jnp.cos, X, argnums=None)

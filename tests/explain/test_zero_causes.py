"""Zero gradients from second derivatives, narrow casts, cancellation and saddles, in a user's code and in a package."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import blames, load, script

import gradguard as gg

RANDOM = np.random.default_rng(0)
PARAMS = {name: RANDOM.normal(size=shape).astype("f") for name, shape in {"w": (2, 4), "b": 4, "v": 4}.items()}
PARAMS["b"] += 1  # so that some units are active
POINTS = RANDOM.normal(size=(3, 2)).astype("f")
V = np.array([1.0, 4.0, 2.0], np.float32)
ALL = ["p['b']", "p['v']", "p['w']"]


def only_finding(loss, *args):
    (finding,) = gg.explain(loss)(*args).findings
    return finding


def network(activation, features=lambda x: x):
    def field(p, x):
        return activation(features(x) @ p["w"] + p["b"]) @ p["v"]  # culprit

    return field


def layers_in_a_scan(p, x):
    return lax.scan(lambda h, _: (jax.nn.relu(h * p["v"] + p["b"]), None), x @ p["w"], length=2)[0].sum()  # culprit


def laplacian(field, p):
    return jax.vmap(lambda x: jnp.trace(jax.hessian(field, 1)(p, x)))(POINTS)


def forward_twice(field, p):
    return jax.jacfwd(jax.jacfwd(field, 1), 1)(p, POINTS[0])


def along_a_line(field, p):
    return jax.grad(jax.grad(lambda t: field(p, t * POINTS[0])))(0.3)


def slope_and_curvature(field, p):
    return jax.jvp(lambda x: jax.grad(field, 1)(p, x), (POINTS[0],), (POINTS[1],))


def curvature(field, p):
    return slope_and_curvature(field, p)[1]


def advection_diffusion(field, p):
    return sum(slope_and_curvature(field, p))


def forces(field, p):
    return jax.vmap(jax.grad(field, 1), (None, 0))(p, POINTS)


def residual(operator, field, boundary=False):
    def loss(p):
        inside = jnp.mean((operator(field, p) - 1) ** 2)
        return inside + field(p, POINTS[0]) ** 2 if boundary else inside

    return loss


RELU = network(jax.nn.relu)


@pytest.mark.parametrize(
    ("operator", "field"),
    [
        (laplacian, RELU),
        (forward_twice, network(jax.nn.leaky_relu)),
        (along_a_line, network(jnp.abs)),
        (curvature, jax.jit(network(jax.nn.relu6))),
        (curvature, jax.checkpoint(network(jax.nn.hard_tanh))),
        (curvature, network(jax.tree_util.Partial(jnp.interp, xp=jnp.arange(3.0), fp=V))),
        (curvature, layers_in_a_scan),
    ],
)
def test_a_piecewise_linear_function_has_no_second_derivative(operator, field):
    finding = only_finding(residual(operator, field), PARAMS)
    assert (finding.severity, finding.details["reason"], finding.leaves) == ("error", "piecewise_linear", ALL)
    assert blames(finding) and "second derivative is therefore 0" in finding.cause


@pytest.mark.parametrize("operator", [along_a_line, advection_diffusion])
def test_a_boundary_term_does_not_hide_a_dead_second_derivative(operator):
    finding = only_finding(residual(operator, RELU, boundary=True), PARAMS)
    assert (finding.severity, finding.details["reason"]) == ("warning", "piecewise_linear") and blames(finding)


def test_a_boundary_at_the_origin_is_not_taken_for_an_empty_mask():
    loss = lambda p: residual(along_a_line, RELU)(p) + (RELU(p, 0 * POINTS[0]) - 1) ** 2
    finding = only_finding(loss, PARAMS | {"b": jnp.abs(PARAMS["b"])})
    assert (finding.details["reason"], finding.leaves) == ("piecewise_linear", ["p['w']"])


def test_forces_through_a_relu_give_its_bias_no_gradient_and_drop_an_offset():
    field = jax.checkpoint(lambda p, x: RELU(p, x) + p["offset"])
    kink, offset = gg.explain(residual(forces, field))(PARAMS | {"offset": 1.0}).findings
    assert (kink.details["reason"], kink.leaves) == ("piecewise_linear", ["p['b']"]) and blames(kink)
    assert "only decide which slope" in kink.cause
    assert "never uses" not in offset.cause and "Possibly they only add a constant" in offset.cause


def test_a_dead_relu_under_a_derivative_is_one_cause():
    finding = only_finding(residual(forces, RELU, boundary=True), PARAMS | {"b": PARAMS["b"] - 99})
    assert (finding.details["reason"], finding.leaves) == ("dead_relu", ALL) and blames(finding)


def test_a_constant_at_a_singular_point_drops_the_second_derivative():
    def sinc(x):
        quotient = jnp.sin(x) / jnp.where(x == 0, 1.0, x)
        return jnp.where(x == 0, 1.0, quotient)  # culprit

    finding = only_finding(jax.grad(sinc), 0.0)
    assert blames(finding) and "picks other values" in finding.cause and "series" in finding.fix


def test_a_threshold_under_a_derivative_is_no_kink():
    def field(p, x):
        mask = x > p
        return jnp.sum(jnp.sin(x) * mask)

    assert only_finding(residual(forces, field), 0.1).details["reason"] == "comparison"


@pytest.mark.parametrize(
    ("operator", "field"),
    [
        (curvature, network(jax.nn.elu)),
        (curvature, network(lambda x: jax.nn.relu(x) ** 2)),
        (curvature, network(jax.nn.relu, features=jnp.sin)),
        (along_a_line, lambda p, x: RELU(p, x) + jnp.sum(x * x)),
        (forces, jax.checkpoint(RELU)),
        pytest.param(laplacian, network(jax.nn.softplus), marks=pytest.mark.matrix),
    ],
)
def test_a_kink_beside_curvature_is_healthy(operator, field):
    assert not gg.explain(residual(operator, field, boundary=True))(PARAMS).findings


def quantised(x, dtype=jnp.float8_e4m3fn):
    narrow = x.astype(dtype)  # culprit
    return narrow.astype(x.dtype)


@pytest.mark.parametrize(("dtype", "size"), [(jnp.float8_e4m3fn, 1e-4), (jnp.float16, 1e-9)])
def test_a_cast_flushes_the_gradient(dtype, size):
    finding = only_finding(lambda x: size * quantised(x, dtype).sum(), V)
    assert finding.details["reason"] == "cast" and blames(finding)
    assert jnp.dtype(dtype).name in finding.cause and f"about {size}" in finding.cause


def test_the_verifier_doesnt_report_a_flush_again():
    report = gg.explain(lambda x: 1e-4 * quantised(x).sum(), verify=True)(V)
    assert [finding.kind for finding in report.findings] == ["zero"]


def test_a_quantisers_rounding_is_blamed_and_not_its_fixed_scale():
    def loss(w):
        scale = lax.stop_gradient(jnp.max(jnp.abs(w))) / 127
        levels = jnp.round(w / scale)  # culprit
        return jnp.sum((levels * scale) ** 2)

    assert blames(only_finding(loss, V))


def test_a_cast_that_flushes_most_entries_is_a_warning():
    loss = lambda x, weights: quantised(x) @ weights
    finding = only_finding(loss, V, jnp.array([1, 1e-4, 1e-4]))
    assert (finding.severity, finding.details["share"]) == ("warning", pytest.approx(2 / 3)) and blames(finding)
    assert not gg.explain(loss)(V, jnp.array([1.0, 0, 0])).findings


@pytest.mark.parametrize(
    "cancel",
    [
        lambda x: x - x,  # culprit
        lambda x: jnp.tanh(x) - jnp.tanh(x),  # culprit
        lambda x: jax.nn.relu(x) - x,  # culprit
        lambda x: jax.nn.softmax(x * 0.5).sum(),  # culprit
    ],
)
def test_terms_that_cancel_have_a_line(cancel):
    finding = only_finding(lambda x: jnp.sum(cancel(x)), V)
    assert finding.details["reason"] == "cancellation" and blames(finding)
    assert (finding.severity == "error") == (not jax.jit(jax.grad(lambda x: jnp.sum(cancel(x))))(V).any())


def test_a_bias_that_cancels_exactly_is_only_a_warning():
    def loss(p):
        chosen, rejected = (x * p["w"] + p["b"] for x in V[:2])
        margin = chosen - rejected  # culprit
        return jax.nn.softplus(margin)

    finding = only_finding(loss, {"w": 0.3, "b": 0.2})
    assert (finding.severity, finding.leaves) == ("warning", ["p['b']"]) and blames(finding)


def test_a_symmetric_start_is_stuck_unless_it_is_a_minimum_or_descent_breaks_it():
    distance, start = lambda p: jnp.sum((p["a"] - p["b"]) ** 2), {"a": V, "b": V}
    finding = only_finding(lambda p: jnp.exp(-distance(p)), start)
    assert (finding.details["reason"], len(finding.leaves)) == ("stationary", 2)
    assert not gg.explain(lambda p: 1e6 + distance(p))(start).findings
    assert not gg.explain(lambda p: p["a"].sum() - distance(p))(start).findings


def test_a_loss_that_reads_a_copy_of_its_argument():
    weights = jnp.asarray(V)
    assert (
        "a closed-over array, which has the same values" in only_finding(lambda w: jnp.sum(weights**2), weights).cause
    )


PACKAGE = """
    import jax
    import jax.numpy as jnp

    def clip(x):
        return jnp.exp(jnp.clip(30 * x, max=20.0) - 20)

    def stop_gradient(x):
        return jax.lax.stop_gradient(x)

    def cast(x):
        return 1e-5 * x.astype(jnp.float8_e4m3fn).astype(x.dtype)

    def rounding(x):
        return jnp.round(x)

    def branch(x):
        return jax.lax.cond(x.sum() > 100, lambda: 2 * x, lambda: jnp.ones_like(x))

    def mask(x):
        return jnp.where(x > 100, x, 3.0)

    @jax.custom_jvp
    def square(x):
        return x**2

    @square.defjvp
    def rule(primals, tangents):
        return square(*primals), tangents[0] * (primals[0] < 0)
"""


def test_inside_a_package_the_step_is_named_and_the_advice_is_for_its_caller(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    script(folder, PACKAGE, "blockers.py")
    package = load("blockers", folder)
    words = {
        "clip": "jnp.clip got 30.0 to 120.0, and holds every entry at its bound of 20.0",
        "stop_gradient": "jax.lax.stop_gradient cuts",
        "cast": "x.astype puts the gradient into float8_e4m3fn",
        "rounding": "jnp.round is a step function",
        "branch": "compares is 7.0",
        "mask": "compares is 1.0 to 4.0",
        "rule": "custom derivative",
    }
    functions = {reason: getattr(package, reason) for reason in words} | {"rule": package.square}
    report = gg.explain(lambda p: sum(functions[name](x).sum() for name, x in p.items()))(dict.fromkeys(words, V))
    found = {finding.details["reason"]: finding for finding in report.findings}
    assert found.keys() == words.keys()
    for reason, finding in found.items():
        assert words[reason] in finding.cause and "is the library's" in finding.fix
        assert finding.details["library_frames"][0]["function"] == reason

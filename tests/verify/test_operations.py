"""Wrong slopes that fit no pattern of a guard or a rule, and wrong derivatives of higher order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.experimental.ode import odeint
from support import GOOD, blames, load, script
from wrong_slopes import findings

import gradguard as gg

pytestmark = pytest.mark.slow

LIBRARY = """
    import jax
    import jax.numpy as jnp

    def normalise(x):
        return x / jax.lax.stop_gradient(jnp.mean(x**2))

    def usual(x):
        target = jax.lax.stop_gradient(2 * x[::-1]) - x
        straight_through = x + jax.lax.stop_gradient(jnp.round(x + 0.2) - x)
        score = jax.nn.log_softmax(x)[0] * jax.lax.stop_gradient(x[1])
        return jnp.sum(target**2 + straight_through**2) + score

    @jax.custom_jvp
    def sine(x):
        return jnp.sin(x)

    @sine.defjvp
    def sine_jvp(primals, tangents):
        return jnp.cos(*primals), jnp.cos(*primals) * tangents[0]
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed") / "site-packages"
    folder.mkdir()
    script(folder, LIBRARY, "slope_library.py")
    return load("slope_library", folder)


def blamed(loss, x, pattern):
    (finding,) = findings(loss, x)
    assert finding.severity == "error" and blames(finding) and finding.details["pattern"] == pattern, finding
    return finding


def inside(finding):
    return [frame["function"] for frame in finding.details["library_frames"]]


def meant(loss, x):
    report = gg.explain(loss, verify=True)(x)
    (finding,) = report.findings
    assert finding.severity == "warning" and finding.details["verdict"] == "deliberate" and not report.patch()
    return finding


@pytest.mark.matrix
def test_a_librarys_stop_gradient_is_taken_as_meant_and_its_line_is_named(library):
    def loss(x):
        def step(x, _):
            return x + jnp.sin(library.normalise(x)), None

        y, _ = lax.scan(jax.checkpoint(step), x, length=3)
        return lax.cond(y[0] > 0, lambda: jnp.sum(y**2), lambda: y[0]) + library.usual(x)

    assert "library's normalise (slope_library.py:" in meant(loss, GOOD).cause


@pytest.mark.matrix
def test_a_frameworks_stop_gradient_is_taken_as_meant():
    nn = pytest.importorskip("flax.linen")
    layer, x = nn.SpectralNorm(nn.Dense(2)), jnp.eye(2)
    state = layer.init(jax.random.key(0), x, update_stats=False)
    loss = lambda params: jnp.sum(jnp.sin(layer.apply({**state, "params": params}, x, update_stats=False)))
    assert gg.verify_grad(loss)(state["params"]).verdict == "deliberate"


@pytest.mark.matrix
def test_a_linear_solvers_stop_gradient_excuses_nothing():
    lx = pytest.importorskip("lineax")
    solve = lambda shift: lx.linear_solve(lx.MatrixLinearOperator(jnp.eye(2) + shift), jnp.ones(2)).value[0]
    assert gg.verify_grad(lambda rate: rate + solve(guarded(rate)))(0.5).verdict == "wrong"


def test_a_stop_gradient_that_shapes_the_inner_derivative_is_meant():
    def weighted(x):
        return jnp.sum(x * lax.stop_gradient(jnp.exp(x)))  # culprit

    assert blames(meant(lambda x: jnp.sum(jax.grad(weighted)(x) ** 2), GOOD))


@pytest.mark.matrix
def test_a_gradient_reversal_is_meant_and_hides_no_mistake():
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, g: (-0.3 * g,))
    found = findings(lambda x: reverse(x) ** 2 + guarded(x), 0.5)
    assert {each.severity: each.frames[0].function for each in found} == {"error": "guarded", "warning": "<lambda>"}


@pytest.mark.matrix
def test_a_clip_that_lets_the_gradient_through_is_meant():
    clip = jax.custom_jvp(lambda x: jnp.clip(x, -1, 1))
    clip.defjvps(lambda dx, *_: dx)
    assert "custom rule" in meant(lambda x: clip(x) ** 2, 2.0).cause


def test_a_librarys_rule_is_shown_and_not_given_to_the_reader_to_edit(library):
    finding = blamed(lambda x: library.sine(x) ** 2, 0.3, "value")  # culprit
    assert inside(finding) == ["sine_jvp", "sine"] and "library's" in finding.fix


def test_a_minimizer_that_is_held_fixed_spoils_the_second_derivative():
    def envelope(x):
        iterate = lambda state: (state[0] + 1, (x + state[1]) / 3)
        _, best = lax.while_loop(lambda state: state[0] < 30, iterate, (0, 0.0))
        best = lax.stop_gradient(best)  # culprit
        return (x - best) ** 2 + best**2

    finding = blamed(lambda x: jnp.sum(jax.vmap(jax.jacfwd(envelope))(x) ** 2), GOOD, "stop_gradient")
    assert "second derivative" in finding.cause


@pytest.mark.matrix
def test_a_callback_behind_a_stop_gradient():
    def energy(x):
        fixed = lax.stop_gradient(x)  # culprit
        return jnp.sum(x * jax.pure_callback(np.sin, fixed, fixed))

    blamed(lambda x: jnp.sum(jax.grad(energy)(x) ** 2), GOOD, "stop_gradient")


def test_a_target_network_under_an_inner_gradient_is_deliberate():
    def inner(w):
        return (jnp.tanh(0.3 * w) - jnp.tanh(0.8 * lax.stop_gradient(w))) ** 2

    assert gg.verify_grad(lambda w: jnp.sin(w - jax.grad(inner)(w)))(0.7).verdict == "deliberate"


@pytest.mark.matrix
def test_a_zero_entry_of_a_sparse_matrix():
    def loss(dense):
        matrix = sparse.BCOO.fromdense(dense, nse=4)  # culprit
        return jnp.sum((matrix @ GOOD) ** 2)

    assert "sparsity pattern" in blamed(loss, [[1.0, 0.0], [2.0, 3.0]], "sparse").fix


@pytest.mark.matrix
def test_a_primitive_that_is_wrong_only_in_reverse_mode():
    def loss(x):
        return jnp.sum(jnp.zeros(2).at[jnp.array([0, 0])].set(x, unique_indices=True) ** 2)  # culprit

    assert "Forward mode is right" in blamed(loss, GOOD, "transpose").cause


@pytest.mark.matrix
def test_an_angle_that_jumps_at_the_origin_is_named_as_likely():
    angle_of = jax.custom_jvp(lambda point: jnp.arctan2(point[1], point[0]))
    angle_of.defjvps(lambda dp, _, p: (p[0] * dp[1] - p[1] * dp[0]) / jnp.maximum(p @ p, 1e-30))

    def loss(point):
        angle = angle_of(point)  # culprit
        return gg.safe_norm(point) * jnp.sin(angle)

    assert "likely" in blamed(loss, [0.0, 0.0], "jump").cause


@pytest.mark.parametrize("floor", [1e-30, 1e-10])
def test_a_floor_under_a_distance_loses_the_curvature(floor):
    def kernel(x):
        return jnp.cos(jnp.sqrt(jnp.clip((x - 0.5) ** 2, floor)))  # culprit

    assert "second derivative" in blamed(jax.grad(kernel), 0.5, "floor").cause
    if floor == 1e-30:
        assert gg.verify_grad(jax.grad(kernel))(0.5).verdict == "wrong"  # and not chaotic


@pytest.mark.parametrize(
    "backward, words",
    [
        (lambda z, g: 2 * jnp.conj(z) * g, "conjugate of the Jacobian"),
        (lambda z, g: jnp.conj(2 * z * g), "conjugate of the true value"),
        (lambda z, g: 2 * z * jnp.conj(g), "conjugate of its cotangent"),
    ],
)
@pytest.mark.matrix
def test_a_conjugate_in_a_rule(backward, words):
    square = jax.custom_vjp(lambda z: z * z)
    square.defvjp(lambda z: (z * z, z), lambda z, g: (backward(z, g),))
    finding = blamed(lambda z: jnp.abs(square(z) - 1) ** 2, 1 + 2j, "conjugate")  # culprit
    assert words in finding.cause


@pytest.mark.matrix
def test_a_rule_that_equinox_wraps_is_still_the_users():
    eqx = pytest.importorskip("equinox")

    @eqx.filter_custom_vjp
    def cube(x):
        return x**3

    cube.def_fwd(lambda _, x: (x**3, None))
    cube.def_bwd(lambda _, g, perturbed, x: 2 * x**2 * g)
    finding = blamed(lambda x: jnp.sum(cube(x)), GOOD, "factor")  # culprit
    assert "rule of cube" in finding.cause and "Correct the rule at test_operations.py" in finding.fix


@pytest.mark.matrix
def test_a_dissipative_system_that_is_solved_backwards_needs_another_adjoint():
    dx = pytest.importorskip("diffrax")

    def loss(rate):
        term, options = dx.ODETerm(lambda t, y, rate: jnp.sin(t) - rate * y), {"adjoint": dx.BacksolveAdjoint()}
        return jnp.sum(dx.diffeqsolve(term, dx.Heun(), 0.0, 3.0, 0.1, 1.0, args=rate, **options).ys ** 2)  # culprit

    assert "RecursiveCheckpointAdjoint" in blamed(loss, 6.0, "adjoint").fix


@pytest.mark.matrix
def test_a_value_is_blamed_on_the_forward_rule():
    def forward(x):
        return 2 * x, None

    same = jax.custom_vjp(lambda x: x)
    same.defvjp(forward, lambda _, g: (g,))
    finding = blamed(lambda x: same(x) ** 2, 0.7, "value")  # culprit
    assert "(forward at" in finding.cause and inside(finding)[0] == "forward"


@jax.custom_vjp
def miscounted(x):
    return x**2


miscounted.defvjp(lambda x: (x**2, x), lambda x, g: (3 * x * g,))


def guarded(rate):
    return jnp.where(rate != 0.5, jnp.sin(rate - 0.5), 0.0)  # culprit


def stopped(rate):
    return lax.stop_gradient(rate)  # culprit


def by_wrong_rule(rate):
    return miscounted(rate)  # culprit


def by_odeint(field):
    return odeint(lambda y, t: field(y), 1.0, jnp.array([0.0, 1.0]), rtol=1e-6, atol=1e-6)[-1]


def by_diffrax(field):
    dx = pytest.importorskip("diffrax")
    return dx.diffeqsolve(dx.ODETerm(lambda t, y, _: field(y)), dx.Euler(), 0.0, 1.0, 0.1, 1.0, max_steps=16).ys[0]


def by_optimistix(field):
    optx = pytest.importorskip("optimistix")
    return optx.root_find(lambda y, _: field(y), optx.Newton(1e-6, 1e-6), jnp.array(1.0)).value


@pytest.mark.parametrize(
    "solve, part, pattern",
    [
        (by_odeint, guarded, "guard"),
        (by_odeint, by_wrong_rule, "factor"),
        (by_diffrax, guarded, "guard"),
        (by_diffrax, by_wrong_rule, "factor"),
        (by_optimistix, stopped, None),
    ],
)
@pytest.mark.matrix
def test_a_solver_is_not_blamed_for_the_function_that_it_is_given(solve, part, pattern):
    (finding,) = findings(lambda rate: solve(lambda y: rate + part(rate) - y), 0.5)
    assert blames(finding) and finding.details.get("pattern") == pattern, finding
    assert finding.severity == ("error" if pattern else "warning")

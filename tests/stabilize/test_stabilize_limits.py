"""The values that `stabilize` gives at singular points, against derivatives that are known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import gammainc
from support import further, load

import gradguard as gg
from gradguard._repair import limit_search

pytestmark = pytest.mark.slow  # each compiles a repair

norm = jnp.linalg.norm
ORIGIN, TARGET = np.zeros(3, np.float32), np.array([0.2, -0.4, 0.4], np.float32)


def gradient(loss, x):
    return jax.jit(jax.grad(gg.stabilize(loss)))(jnp.asarray(x))


@functools.cache
def compiled(losses, transform):
    """One program for all of the losses, since compiling a repair takes far longer than running it."""
    return jax.jit(transform(lambda x, which, unit=None: lax.switch(which, losses, x if unit is None else x / unit)))


def repaired(loss):
    return jax.grad(gg.stabilize(loss))


def gradient_in(table, name, transform=repaired):
    """That of one row of a table. Rows whose inputs have the same type share a program."""
    loss, x = table[name][0], jnp.asarray(table[name][1])
    kind = lambda x: (jnp.shape(jnp.asarray(x)), jnp.asarray(x).dtype)
    losses = tuple(row[0] for row in table.values() if kind(row[1]) == kind(x))
    return compiled(losses, transform)(x.astype(x.dtype), losses.index(loss))


def quaternion(v):
    """Its slope at the origin is 1/2."""
    angle = norm(v, axis=-1, keepdims=True)
    return v / jnp.where(angle > 0, angle, 1.0) * jnp.sin(angle / 2)


def quaternion_loss(v):
    return jnp.sum((quaternion(v) - TARGET) ** 2)


def exp_map(v, eps=1e-8):
    angle = norm(v)
    k = jnp.cross(jnp.eye(3), v / (angle + eps))
    return jnp.eye(3) + jnp.sin(angle) * k + (1 - jnp.cos(angle)) * k @ k


def log_map(r):
    angle = jnp.arccos(jnp.clip((jnp.trace(r) - 1) / 2, -1, 1))
    axis = jnp.stack([r[2, 1] - r[1, 2], r[0, 2] - r[2, 0], r[1, 0] - r[0, 1]])
    return axis * angle / (2 * jnp.sin(angle) + 1e-12)


KNOWN = {
    "square of a root": (lambda x: jnp.sqrt(x) ** 2, 0.0, 1),
    "cosine of a root": (lambda x: jnp.cos(jnp.sqrt(x)), 0.0, -0.5),
    "edges of two domains": (lambda x: jnp.arccos(x[0]) ** 2 + jnp.sqrt(x[1]) ** 2, [1.0, 0.0], [-2, 1]),
    "root times itself and more": (lambda x: x * jnp.sqrt(x), 0.0, 0),
    "square of a norm": (lambda x: norm(x) ** 2, ORIGIN, 0),
    "quaternion": (quaternion_loss, ORIGIN, -TARGET),
    "quaternion and a kink": (lambda x: quaternion_loss(x) + norm(x), ORIGIN, -TARGET),
    "exp map": (lambda x: exp_map(x)[2, 1], ORIGIN, [1, 0, 0]),
    "exp map with a large guard": (lambda x: exp_map(x, 1e-6)[2, 1], ORIGIN, [1, 0, 0]),
    "log map": (lambda x: log_map(exp_map(x)) @ TARGET, ORIGIN, TARGET),
    "sinc": (lambda x: jnp.where(x == 0, 1, jnp.sin(x) / x), 0.0, 0),
    "exprel": (lambda x: jnp.where(x == 0, 1, (jnp.exp(x) - 1) / x), 0.0, 0.5),
    "cancellation": (lambda x: jnp.where(x == 0, 0.5, (jnp.exp(x) - 1 - x) / x**2), 0.0, 1 / 6),
    "singular only in float32": (lambda x: jnp.sqrt(1 - jax.nn.sigmoid(x)) * 1e4, 20.0, -0.5e4 * np.exp(-10)),
    "kink": (norm, ORIGIN, 0),
    "cusp behind a where": (lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), 0.0, 0),
    "where with stop_gradient": (lambda x: jnp.where(x > 0, jnp.sqrt(x), x) * lax.stop_gradient(x), -2.0, -2),
    "complex": (lambda z: jnp.real(z / jnp.where(z == 0, 1, norm(z[None])) * jnp.sin(norm(z[None]))), 0j, 1),
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_derivatives(name):
    assert not np.isfinite(gradient_in(KNOWN, name, jax.grad)).all()
    np.testing.assert_allclose(gradient_in(KNOWN, name), KNOWN[name][2], rtol=5e-3, atol=1e-4)


def along_first_axis(profile):
    """`profile(norm(u))` times the first entry of the direction of `u`."""
    return lambda u: profile(norm(u)) * u[0] / jnp.where(norm(u) > 0, norm(u), 1)


# Each with its slope in the first entry, and the smallest and the largest unit in which that must be found.
IN_ANY_UNITS = {
    "saturating": (along_first_axis(jnp.tanh), 1, 1e-18, 1e9),
    "damped": (along_first_axis(lambda r: jnp.sin(r) * jnp.exp(-(r**2))), 1, 1e-18, 1e9),
    "beside other terms": (lambda u: along_first_axis(jnp.tanh)(u) + 2 * u[0] + 5, 3, 1e-18, 1e6),
    "beside a kink": (lambda u: along_first_axis(jnp.tanh)(u) + norm(u), 1, 1e-18, 1e6),
    "cancelling": (lambda u: jnp.where(u[0] == 0, 1, (jnp.exp(u[0]) - 1) / u[0]), 0.5, 1e-18, 1e3),
    "on one side": (lambda u: jnp.tanh(jnp.sqrt(u[0])) ** 2, 1, 1e-18, 1e9),
    "right with strong zeros": (lambda u: jnp.tanh(u[0]) + jnp.tanh(norm(u) ** 2) + 2 * u[0], 3, 1e-18, 1e9),
    "linear further out": (along_first_axis(lambda r: r**2 / (1 + r)), 0, 1e-18, 1e9),
    "cusp": (lambda u: jnp.where(u[0] > 0, jnp.sqrt(u[0]), 0), 0, 1e-18, 1e9),
    "infinite": (lambda u: jnp.tanh(jnp.sqrt(u[0])), np.inf, 1, 0),
}


@pytest.mark.parametrize("name", IN_ANY_UNITS)
def test_the_limit_or_nothing_in_any_units(name):
    loss, truth, smallest, largest = IN_ANY_UNITS[name]
    losses = tuple(row[0] for row in IN_ANY_UNITS.values())
    for unit in (1e-18, 1e-15, 1e-10, 1e-9, 1e-7, 1e-6, 1e-5, 1e-3, 1.0, 1e3, 1e6, 1e9, 1e12):
        found = float(compiled(losses, repaired)(jnp.zeros(2), losses.index(loss), unit)[0]) * unit
        if np.isfinite(found) or smallest <= unit <= largest:
            assert found == pytest.approx(truth, abs=0.02), unit


@pytest.mark.matrix
def test_a_guard_that_is_passed_in_is_looked_past():
    found = jax.jit(repaired(lambda x, eps: exp_map(x, eps)[2, 1]))(ORIGIN, 1e-8)
    np.testing.assert_allclose(found, [1, 0, 0], atol=5e-3)


def test_second_derivatives_are_right_or_nan():
    cases = [
        (lambda u: norm(u) ** 2 * jnp.exp(-u @ u), 2),
        (lambda u: norm(u) ** 3, 0),
        (norm, np.nan),
        (lambda u: (u[0] * u[1] / jnp.where(norm(u) > 0, norm(u), 1)) ** 2, np.nan),  # it depends on the direction
    ]
    hessian = compiled(tuple(loss for loss, _ in cases), lambda loss: jax.hessian(gg.stabilize(loss)))
    for which, (_, curvature) in enumerate(cases):
        for unit in (1e-10, 1.0, 1e6):
            np.testing.assert_allclose(hessian(jnp.zeros(2), which, unit) * unit**2, curvature * np.eye(2), atol=1e-3)


@pytest.mark.matrix
def test_a_curvature_that_rounding_hides_close_by_is_not_zero():
    """The curvatures are 2, 4 and 4, but `cos(x)` and `1 + x**2` round to 1 at a very short step."""

    def loss(x):
        angles = jnp.arccos(jnp.cos(x[:2])) ** 2
        return angles.sum() + norm(x[1:2]) ** 2 + jnp.arccosh(1 + x[2] ** 2) ** 2

    found = jax.jit(lambda x: jax.jvp(jax.grad(gg.stabilize(loss)), [x], [jnp.ones(3)])[1])(jnp.zeros(3))
    assert (np.isnan(found) | np.isclose(found, [2, 4, 4], rtol=1e-2)).all(), found


@pytest.mark.matrix
def test_a_large_second_derivative_hides_no_small_one():
    hessian = jax.jit(jax.hessian(gg.stabilize(lambda p: norm(p[:1]) ** 2 + 1e4 * p[0] * p[1])))
    np.testing.assert_allclose(hessian(jnp.array([0.0, 1.0])), [[2, 1e4], [1e4, 0]], rtol=1e-4)


@pytest.mark.matrix
def test_the_hessian_of_a_healthy_decomposition():
    loss, a = lambda a: jnp.sum(jnp.linalg.eigvalsh(a) ** 2), jnp.array([[2.0, 0.3], [0.3, 1.0]])
    np.testing.assert_allclose(jax.hessian(gg.stabilize(loss))(a), jax.hessian(loss)(a), atol=1e-5)


def test_a_pole_gets_no_slope():
    assert np.isnan(jax.jit(jax.grad(gg.stabilize(lambda x: 1 / norm(x))))(jnp.zeros(2))).all()


def test_reverse_over_reverse_through_a_custom_vjp():
    cube = jax.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (cube(x), x), lambda x, ct: (3 * x**2 * ct,))
    loss = lambda x: jnp.where(x > 0, x * jnp.log(x), cube(x) ** 2)
    assert jax.jit(jax.grad(repaired(loss)))(-1.0) == 30


@jax.custom_vjp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defvjp(lambda x: (spike(x), jnp.exp(-x)), lambda tail, ct: (ct * tail / (1 + tail) ** 2,))

FAULTS = {
    "infinite": (jnp.sqrt, 0.0),
    "infinite with a small weight": (lambda x: jnp.exp(x) + 1e-6 * jnp.sqrt(x), 0.0),
    "infinite on both sides": (lambda x: jnp.sign(x) * jnp.sqrt(jnp.sqrt(x**2)), 0.0),
    "infinite behind a zero": (lambda x: jnp.sqrt(jnp.sqrt(x)) ** 2, 0.0),
    "too large": (lambda x: jnp.sin(1e30 * (1e30 * x)), 0.0),
    "a surrogate": (spike, -100.0),
    "a limit that differences deny": (lambda x: jnp.sqrt(x) ** 2 + lax.stop_gradient(x), 0.0),
    "no points around": (lambda x: jnp.sqrt(x) ** 2 + 2 * jnp.sqrt(-x) ** 2, 0.0),
}


@pytest.mark.parametrize("name", FAULTS)
def test_what_is_not_confirmed_stays_a_fault(name):
    assert not np.isfinite(gradient_in(FAULTS, name))


@pytest.mark.matrix
def test_a_surrogate_with_a_small_share_of_the_slope():
    case = load("spike_surrogate_custom_vjp")
    assert not np.isfinite(jax.jit(jax.grad(gg.stabilize(case.loss)))(*case.make_args())["synapses"]).all()


@pytest.mark.matrix
def test_forward_mode_and_vmap():
    loss, points = gg.stabilize(quaternion_loss), jnp.stack([ORIGIN, TARGET])
    truth = np.stack([-TARGET, jax.grad(quaternion_loss)(TARGET)])
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.jacfwd(loss)))(points), truth, rtol=1e-4)
    np.testing.assert_allclose(jax.jit(jax.grad(lambda x: jax.vmap(loss)(x).sum()))(points), truth, rtol=1e-4)


@pytest.mark.parametrize("outer", [jax.jacfwd, further(jax.jacrev)])
def test_a_limit_has_no_second_derivative(outer):
    assert np.isnan(jax.jit(outer(jax.grad(gg.stabilize(quaternion_loss))))(ORIGIN)).all()


@pytest.mark.matrix
def test_large_leaves_are_judged_each_on_its_own():
    def loss(leaves):
        return jnp.sum(jnp.sqrt(leaves[0]) ** 2 + jnp.cos(jnp.sqrt(leaves[1])) + 1e-6 * jnp.sqrt(leaves[2]))

    square, cosine, root = jax.jit(jax.grad(gg.stabilize(loss)))([jnp.zeros((300, 300))] * 3)
    np.testing.assert_allclose(square, 1, rtol=1e-4)
    np.testing.assert_allclose(cosine, -0.5, rtol=1e-4)
    assert not np.isfinite(root).any()


@pytest.mark.matrix
def test_one_row_among_thousands_in_a_relu_net():
    rng = np.random.default_rng(0)
    x, targets = rng.normal(size=(4096, 8)).astype("f"), rng.normal(size=(4096, 3)).astype("f")
    weights = [rng.normal(size=shape).astype("f") / 8 for shape in [(8, 128), (128, 3)]]

    def loss(weights, rotate, rows=slice(None)):
        v = jax.nn.relu(x[rows] @ weights[0]) @ weights[1]
        is_first = (np.arange(len(x)) == 0)[rows, None]
        return jnp.sum(rotate(jnp.where(is_first, v - still, v)) * targets[rows])

    # The first row has a single input, so that its output is exact in any precision.
    x[0], weights[0][0], weights[1] = np.eye(8)[0], 0.125, np.round(weights[1] * 64) / 64
    still = weights[1].sum(0) / 8
    found = jax.jit(jax.grad(gg.stabilize(lambda weights: loss(weights, quaternion))))(weights)
    others = jax.grad(loss)(weights, quaternion, slice(1, None))
    first = jax.grad(loss)(weights, lambda v: v / 2, slice(1))
    for total, rest, share in zip(found, others, first):
        np.testing.assert_allclose(total - rest, share, atol=0.05 * np.abs(share).max())


def test_around_one_library_call():
    x = jnp.array([0.0, 1.0])
    found = jax.jit(jax.grad(lambda a, x: gg.stabilize(gammainc)(a, x).sum(), 1))(1.0, x)
    np.testing.assert_allclose(found, np.exp(-x), rtol=1e-4)


@pytest.mark.matrix
def test_on_a_method_in_a_scan():
    class Joint:
        @gg.stabilize
        def rotate(self, v, scale):
            return scale * quaternion(v)

    def loss(vs):
        return lax.scan(lambda total, v: (total + Joint().rotate(v, 2) @ TARGET, None), 0.0, vs)[0]

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(jnp.zeros((2, 3))), [TARGET, TARGET], rtol=1e-4)


def test_a_loop_that_ends_only_at_the_inputs():
    def loss(x):
        count = lax.while_loop(lambda n: n != 3, lambda n: n + 1, lax.stop_gradient(x))
        return count * jnp.sqrt(x) ** 2

    assert not np.isfinite(gradient(loss, 0.0))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_on_a_mesh(inside, check_vma):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
    if mesh.size < 2:
        pytest.skip("needs two devices")

    def local(v):
        return lax.psum(quaternion_loss(v), "i")

    def mapped(fun):
        return jax.shard_map(fun, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P(), check_vma=check_vma)

    loss = mapped(gg.stabilize(local)) if inside else gg.stabilize(mapped(local))
    found = jax.jit(jax.grad(loss))(jnp.stack([ORIGIN, TARGET]))
    np.testing.assert_allclose(found, [-TARGET, jax.grad(quaternion_loss)(TARGET)], rtol=1e-4)


@pytest.mark.parametrize("has_float64", [True, False])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_other_precisions(monkeypatch, dtype, has_float64):
    if not has_float64:
        monkeypatch.setattr(limit_search, "PLATFORMS_WITH_FLOAT64", ())
    found = gradient(lambda x: jnp.sum(jnp.sqrt(x) ** 2), jnp.zeros(2, dtype))
    assert found.dtype == dtype
    np.testing.assert_allclose(found.astype("f"), 1, rtol=2e-2)


@pytest.mark.parametrize(
    ("shape", "mode", "derivative"),
    [
        ((5, 4), "reduced", jax.grad),
        ((4, 4), "complete", jax.jacfwd),
        ((3, 5), "reduced", jax.grad),
        ((2, 5, 4), "complete", jax.grad),
    ],
)
@pytest.mark.matrix
def test_the_leading_columns_of_a_qr_without_full_rank(shape, mode, derivative):
    a = np.random.default_rng(0).normal(size=(*shape[:-1], 2)).astype("f")
    try:
        jax.eval_shape(jax.grad(lambda a: jnp.linalg.qr(a, mode)[1].sum()), jnp.zeros(shape))
    except NotImplementedError:
        pytest.skip("this JAX has no derivative for such a QR")

    def loss(a, qr):
        q, r = qr(a)
        return jnp.sum(jnp.sin(1 + q[..., :2])) + jnp.sum(jnp.sin(r[..., :2, :2]))

    def padded(a):
        return jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, shape[-1] - 2)])

    truth = jax.grad(loss)(a, jnp.linalg.qr)
    whole = gg.stabilize(lambda a: loss(padded(a), lambda a: jnp.linalg.qr(a, mode)))
    np.testing.assert_allclose(jax.jit(derivative(whole))(a), truth, atol=1e-4)
    one_call = lambda a: loss(padded(a), lambda a: gg.stabilize(jnp.linalg.qr)(a, mode))
    np.testing.assert_allclose(jax.jit(derivative(one_call))(a), truth, atol=1e-4)


def test_the_other_columns_of_a_qr_have_no_derivative():
    a = jnp.array([[1.0, 0], [2, 0], [3, 0]])
    assert not np.isfinite(gradient(lambda a: jnp.linalg.qr(a)[0][0, 1], a)).all()


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_an_overflow_in_64_bits_is_no_slope_of_zero(derivative):
    slope = jax.jit(derivative(gg.stabilize(lambda x: jnp.log1p(jnp.exp(x)))))
    assert slope(100.0) == pytest.approx(1) and np.isnan(slope(800.0))


@pytest.mark.matrix
def test_an_entry_whose_slope_is_smaller_than_the_effect_of_an_epsilon():
    case = load("rodrigues_zero_rotation")
    found = jax.jit(jax.grad(gg.stabilize(case.loss)))(*case.make_args())["pose"][2]
    np.testing.assert_allclose(found, [0, 0.0496, -0.0126], atol=5e-4)

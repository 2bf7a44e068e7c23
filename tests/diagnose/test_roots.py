"""The earlier line behind a fault, and the growth behind an overflow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.sparse.linalg import bicgstab, cg, gmres
from support import blames, load

import gradguard as gg

ONES = np.ones(3, np.float32)


def explained(loss, *args):
    return gg.explain(loss)(*map(jnp.asarray, args)).findings[0]


def explained_case(name):
    case = load(name)
    return gg.explain(case.loss)(*case.make_args()).findings[0]


def hmm(emission):
    def step(alpha, likelihood):
        moved = alpha @ jnp.array([[0.9, 0.1, 0.0], [0.0, 0.9, 0.1], [0.0, 0.0, 1.0]])
        return moved * likelihood, None  # root

    alpha, _ = lax.scan(step, jnp.array([1.0, 0.0, 0.0]), emission)
    return -jnp.log(jnp.sum(alpha))


def product_in_while(x):
    def step(state):
        return state[0] + 1, state[1] * x  # root

    return jnp.sum(x / lax.stop_gradient(lax.while_loop(lambda state: state[0] < 30, step, (0, jnp.ones(3)))[1]))


def log_in_later_loop(x):
    weights = lax.cond(x[0] > 0, lambda: jnp.exp(-x), lambda: x)  # root
    return lax.scan(lambda total, weight: (total + jnp.log(weight), None), 0.0, weights)[0]


def one_pass_variance(x):
    squares = jnp.mean(x**2)
    variance = squares - jnp.mean(x) ** 2  # root
    return jnp.log(jnp.maximum(variance, 0))


def cast_to_float16(x):
    half = x.astype(jnp.float16)  # root
    return jnp.sum(jnp.log(half).astype(jnp.float32))


def probability_in_bfloat16(x):
    p = jax.nn.sigmoid(x)
    p = p.astype(jnp.bfloat16)  # root
    return jnp.sum(jnp.log1p(-p).astype(jnp.float32))


def times_in_bfloat16(x):
    times = x.astype(jnp.bfloat16)  # root
    return jnp.sum(1 / jnp.diff(times).astype(jnp.float32))


def over_infinity(x):
    total = 1 + jnp.exp(x)  # root
    return jnp.sum(jnp.log(1 / lax.stop_gradient(total)) + x)


def confident_softmax(x):
    p = jax.nn.softmax(x)  # root
    return jnp.sum(jnp.log(1 - p))


def squashed_action(x):
    action = jnp.tanh(x)  # root
    return jnp.sum(jnp.log(1 - action**2))


def gaussian(x):
    density = jnp.exp(-x)  # root
    return jnp.sum(jnp.log(0.4 * density))  # some versions of XLA cancel a bare log(exp(x))


def epsilon_in_float16(x):
    x = x.astype(jnp.float16)
    variance = jnp.var(x) + 1e-8  # root
    return lax.rsqrt(variance).astype(jnp.float32)


def beside_another_underflow(x):
    other = jnp.exp(-200 * x)
    tiny = (1e-30 * x) ** 2  # root
    return jnp.sum(jnp.log(jnp.where(x > 0, tiny, other)))


def unrolled_product(x):
    total = x
    for _ in range(150):
        total = total * x  # root
    return jnp.sum(jnp.log(total))


KEEPS_SUBNORMALS = jax.default_backend() == "gpu"
ROOTS = [
    (unrolled_product, ONES / 20, "underflow", "too small for float32"),
    (hmm, np.full((40, 3), 1e-3, np.float32), "underflow", f"in iteration {14 if KEEPS_SUBNORMALS else 12}"),
    (product_in_while, ONES / 100, "underflow", f"in iteration {22 if KEEPS_SUBNORMALS else 18}"),
    (log_in_later_loop, [1.0, 120.0, 2.0], "underflow", "got -120.0 and gave 0.0 at [1], where 64 bits give 7.668e-53"),
    (one_pass_variance, [4096.0, 4096.25, 4096.5, 4096.25], "cancellation", "where 64 bits give 0.03125"),
    (cast_to_float16, [1.0, 1e-9], "underflow", "too small for float16"),
    (probability_in_bfloat16, [1.0, 8.0], "rounding", "1 - 0.00034"),
    (times_in_bfloat16, [1000.0, 1001.0], "rounding", "where 64 bits give 1001.0"),
    (over_infinity, [1.0, 100.0], "overflow", "too large for float32"),
    (confident_softmax, [0.0, 20.0], "rounding", "jax.nn.softmax gave 1.0 at [1], where 64 bits give 1 - 2.1e-09"),
    (squashed_action, [0.0, -12.0], "rounding", "got -12.0 and gave -1.0"),
    (gaussian, [1.0, 1e4], "underflow", "gave 0.0 at [1]. The exact result is not 0"),
    (epsilon_in_float16, ONES, "underflow", "The constant 1e-08 is too small for float16"),
    (beside_another_underflow, ONES, "underflow", "1e-60"),
]


@pytest.mark.parametrize(("loss", "x", "reason", "words"), ROOTS, ids=[row[0].__name__ for row in ROOTS])
def test_root(loss, x, reason, words):
    if loss is squashed_action and jnp.tanh(-12.0) > -1:
        pytest.skip("this XLA's tanh stops short of -1, so there is no fault")
    root = explained(loss, x).details["root"]
    assert root["frames"][0]["source"].endswith("# root")
    assert root["reason"] == reason
    assert words in root["text"]


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: jnp.sum(jnp.log(jnp.exp(-200 * x) * jnp.zeros(3))),
        lambda x: jnp.sum(jnp.log(jax.nn.relu(x - 2))),
        lambda x: jnp.sum(jnp.log(jax.nn.softmax(jnp.where(jnp.arange(3) > 0, x, -1e4)))),
        lambda x: jnp.sum(jnp.log(jnp.pad(jnp.exp(-200 * x), 1)[:1])),
        lambda x: jnp.linalg.norm(jnp.sin(x) - jnp.sin(x[::-1])),
    ],
    ids=["mask", "relu", "masked softmax", "padding", "equal points"],
)
def test_a_zero_that_is_meant_has_no_root(loss):
    finding = explained(loss, ONES)
    assert "root" not in finding.details and "64 bits" not in finding.cause


def test_root_of_a_backward_fault():
    root = explained_case("focal_loss_fractional_gamma").details["root"]
    assert (root["frames"][0]["source"].strip(), root["reason"]) == ("pt = jnp.exp(log_pt)", "rounding")


def test_healthy_in_64_bits_without_a_root():
    finding = explained(lambda x: jnp.sum(jnp.linalg.cholesky(1 + 1e-9 * jnp.diag(x))), ONES)
    assert "root" not in finding.details and "In 64 bits the step is finite" in finding.cause


def test_only_under_jit():
    def loss(sigma, churn):
        return jnp.sum(jnp.sqrt((sigma * (1 + churn)) ** 2 - sigma**2) * sigma)

    finding = explained(loss, [1.3, 0.7, 0.3, 0.1], np.zeros(4, np.float32))
    if finding.phase != "forward":
        pytest.skip("this machine has no fused multiply-add")
    assert "only under jit" in finding.cause and finding.details["root"]["reason"] == "fusion"


def scanned(x, factors):
    return jnp.sum(lax.scan(lambda state, factor: (state * factor, None), x, factors)[0])


def doubled_in_while(x):
    _, state = lax.while_loop(lambda s: s[0] < 200, lambda s: (s[0] + 1, 2 * s[1]), (0, lax.stop_gradient(x)))
    return jnp.sum(state * x)


def unrolled(x):
    for _ in range(30):
        x = jax.nn.relu(x @ jnp.full((3, 3), 10.0))
    return jnp.sum(x)


def unrolled_backward(x):
    for _ in range(30):
        x = jnp.sin(100 * x)
    return jnp.sum(x)


def running_total(x):
    steps = jnp.full(700, 100, jnp.float16)
    return jnp.sum(lax.scan(lambda total, step: (total + step, None), x.astype(jnp.float16), steps)[0])


def spiked(state, factors):
    def step(state, factor):
        return state * factor + state**2 * 1e-3, None

    return jnp.sum(lax.scan(step, state, factors)[0])


GROWTHS = {
    "scan": (
        lambda x: scanned(x, jnp.full(60, 10.0)),
        "from 10.0 at iteration 0 to 1e+38 at iteration 37, about 10 times",
    ),
    "after the scan": (lambda x: scanned(x, jnp.full(25, 10.0)) ** 2, "to 1e+25 at iteration 24, about 10 times"),
    "while": (doubled_in_while, "about 2 times an iteration"),
    "unrolled": (unrolled, "about 30 times a pass"),
    "unrolled backward": (lambda x: unrolled_backward(x - 1), "about 100 times a pass"),
    "total": (running_total, "an iteration on average"),
    "jump": (lambda x: spiked(x, jnp.ones(200).at[131].set(1e25)), "at iteration 131"),
    "input": (lambda x: scanned(100 * x, jnp.ones(9).at[5].set(1e37)), "jumps to 1e+37 at iteration 5"),
    "operation": (lambda x: jnp.sum((x / 1e-25) ** 2), "jumped to 1e+25 in the `/`"),
}


@pytest.mark.parametrize("name", GROWTHS)
def test_growth(name):
    loss, words = GROWTHS[name]
    assert words in explained(loss, ONES).cause


def test_growth_of_a_gradient():
    finding = explained_case("chaotic_map_long_rollout")
    assert "the gradient grew from 0.00025 at iteration 399" in finding.cause
    assert finding.details["growth"]["pace"] == "steady"


def normalised(x):
    length = jnp.linalg.norm(x)  # root
    return (x / length)[0]


def rms_norm(x):
    x = x.astype(jnp.float16)
    variance = jnp.mean(x * x)  # root
    return jnp.sum((x * lax.rsqrt(variance + 1e-3)).astype(jnp.float32) * jnp.arange(3.0))


@pytest.mark.parametrize(("loss", "size"), [(normalised, 1e20), (rms_norm, 300.0)])
def test_zero_behind_an_overflow(loss, size):
    finding = explained(loss, size * ONES)
    assert finding.details["reason"] == finding.details["root"]["reason"] == "overflow"
    assert finding.details["root"]["frames"][0]["source"].endswith("# root")


def test_an_unrelated_overflow_is_not_blamed_for_a_zero():
    finding = explained(lambda x: jnp.sum(jax.nn.relu(-x) + 1 / jnp.exp(100 * lax.stop_gradient(x))), ONES)
    assert finding.details["reason"] == "dead_relu"


@pytest.mark.matrix
def test_zero_behind_gmres():
    def loss(diagonal):
        x, _ = gmres(jnp.diag(diagonal), jnp.ones(3))  # culprit
        return 1e-10 * jnp.sum(x**2)

    finding = explained(loss, [1.0, 2.0, 4.0])
    assert blames(finding) and finding.details["reason"] == "tolerance"


@pytest.mark.slow
@pytest.mark.parametrize("solver", [cg, bicgstab])
def test_the_advice_for_a_tolerance_works(solver):
    def loss(diagonal):
        x, _ = solver(lambda v: diagonal * v, jnp.ones(3), atol=1e-4)  # culprit
        return 2e-7 * jnp.sum(x)

    diagonal = jnp.array([1.0, 2.0, 4.0])
    finding = explained(loss, diagonal)
    assert blames(finding) and "Multiply the loss by 1e+07" in finding.fix
    np.testing.assert_allclose(jax.grad(lambda d: 1e7 * loss(d))(diagonal), -2 / diagonal**2, rtol=1e-3)

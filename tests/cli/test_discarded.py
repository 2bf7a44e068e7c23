"""Under `gradguard run`, a NaN that the program deals with passes, and one that it never gets over is reported."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale
from jax import lax
from jax.experimental import io_callback
from support import blames

from gradguard._cli.patching import patch


@contextlib.contextmanager
def run(*rules):
    """Gives the session, with the reports that it has told by the end of the block."""
    reports = []
    with patch.patched(reports.append, rules) as session:
        session.reports = reports
        yield session
        session.finish()


def half_precision_loss(w):
    return jnp.mean((jnp.tanh(w.astype(jnp.float16)).astype(jnp.float32) - 1) ** 2) * 50


def norm(w):
    return jnp.linalg.norm(w)  # culprit


def scaled_step(loss):
    def step(w, scale):
        grads = jax.grad(lambda w: loss(w) * scale)(w)
        is_good = jnp.isfinite(grads).all()
        return jnp.where(is_good, w - 1e-3 * grads / scale, w), jnp.where(is_good, scale, scale / 2)

    return step


def train(step, steps):
    state = jnp.zeros(2), jnp.float32(2**16)
    for _ in range(steps):
        state = step(*state)
    return state


@pytest.mark.parametrize("form", ["jit", "scan", "accelerator"])
def test_a_scaler_that_finds_its_level_passes(form, request):
    if form == "accelerator":
        request.getfixturevalue("as_accelerator")
    with run() as session:
        step = scaled_step(half_precision_loss)
        if form == "jit":
            _, scale = train(jax.jit(step), 12)
        else:
            (_, scale), _ = lax.scan(lambda state, _: (step(*state), None), train(step, 0), length=12)
    assert not session.reports and scale == 2**10
    assert "dealt with a NaN or inf at 6 of its steps" in session.summary()


def test_a_scaler_that_is_still_coming_down_at_the_end_passes():
    with run() as session:
        train(jax.jit(scaled_step(half_precision_loss)), 2)
    assert not session.reports and session.summary().startswith("gradguard: 2 calls were checked.")


@pytest.mark.parametrize("steps", [3, 60])
def test_a_step_that_flaxs_scaler_always_skips_is_reported(steps):
    with run() as session:

        @jax.jit
        def step(w, scaler):
            scaler, is_good, _, grads = scaler.value_and_grad(norm)(w)
            return jnp.where(is_good, w - grads, w), scaler

        state = jnp.zeros(2), DynamicScale()
        for _ in range(steps):
            state = step(*state)
    (finding,) = [report.findings[0] for report in session.reports]
    assert blames(finding) and finding.details["streak"] == min(steps, 50)


def test_an_optimizer_that_skips_a_bad_batch_passes():
    optimizer = optax.apply_if_finite(optax.sgd(0.1), 5)
    with run() as session:

        @jax.jit
        def step(w, state, x):
            loss, grads = jax.value_and_grad(lambda w: jnp.sum(jnp.log(w * x)))(w)
            updates, state = optimizer.update(grads, state)
            return w + updates, state, loss

        w = jnp.ones(2)
        state = optimizer.init(w)
        for x in (1.0, 0.0, 1.0):
            w, state, _ = step(w, state, x)
    assert not session.reports


@pytest.mark.parametrize("keeps_a_mean", [False, True])
def test_a_skipped_step_that_spoils_running_statistics_is_reported(keeps_a_mean):
    def loss(w, mean, x):
        return jnp.sum(w * jnp.log(x)), 0.9 * mean + 0.1 * jnp.log(x)  # culprit

    with run() as session:

        @jax.jit
        def step(w, mean, x):
            grads, mean = jax.grad(loss, has_aux=True)(w, mean if keeps_a_mean else 0.0, x)
            return jnp.where(jnp.isfinite(grads), w - grads, w), mean

        state = jnp.float32(1), jnp.float32(0)
        for x in (1.0, -1.0, 1.0, 2.0):
            state = jax.device_get(step(*state, x))
    assert [blames(report.findings[0]) for report in session.reports] == [True] * keeps_a_mean


@pytest.mark.parametrize("form", ["jit", "scan"])
def test_a_nan_that_is_kept_out_of_the_parameters_but_not_out_of_the_optimizer(form):
    optimizer = optax.adam(0.1)
    with run() as session:

        def step(state, x):
            updates, moments = optimizer.update(jax.grad(lambda w: norm(w * x))(state[0]), state[1])
            return (state[0] + jnp.nan_to_num(updates), moments), None

        state, batches = (jnp.ones(2), optimizer.init(jnp.ones(2))), jnp.array([1.0, 0.0, 1.0, 1.0])
        if form == "scan":
            lax.scan(step, state, batches)
        else:
            jitted = jax.jit(step)
            for x in batches:
                state, _ = jitted(state, x)
    assert [blames(report.findings[0]) for report in session.reports] == [True]


def test_a_sampler_that_rejects_by_a_comparison_passes():
    energy = lambda x: x - jnp.log(x)

    def transition(x, key):
        def leapfrog(state, _):
            x, speed = state
            return (x + 0.7 * speed, speed - 0.7 * jax.grad(energy)(x + 0.7 * speed)), None

        kick, coin = jax.random.split(key)
        speed = jax.random.normal(kick)
        (proposal, last), _ = lax.scan(leapfrog, (x, speed), length=80)
        gain = energy(x) + speed**2 / 2 - energy(proposal) - last**2 / 2
        return jnp.where(jnp.log(jax.random.uniform(coin)) < gain, proposal, x), gain

    with run() as session:
        keys = jax.random.split(jax.random.key(0), 20)
        x, gains = jax.jit(lambda x: lax.scan(transition, x, keys))(jnp.float32(1))
    assert not session.reports and x > 0 and (gains != gains).any()


def test_a_rejected_proposal_may_be_returned():
    def transition(x, jump):
        density = jnp.log(x + jump)
        return jnp.where(density > jnp.log(x) - 1, x + jump, x), density

    with run() as session:
        step = jax.jit(transition)
        densities = [step(jnp.float32(1), jump)[1] for jump in (0.5, -2.0, 0.5)]
    assert not session.reports and densities[1] != densities[1]


def test_a_whole_chain_may_return_what_it_made_of_its_rejected_proposals():
    def transition(x, jump):
        density = jnp.log(x + jump)
        return jnp.where(density > jnp.log(x) - 1, x + jump, x), jnp.exp(density)

    with run() as session:
        _, ratios = jax.jit(lambda jumps: lax.scan(transition, jnp.float32(1), jumps))(jnp.array([0.5, -2.0, 0.5]))
    assert not session.reports and ratios[1] != ratios[1]


@pytest.mark.parametrize("transform", [lambda fun: fun, lambda fun: jax.jit(fun)], ids=["eager", "jit"])
def test_a_nan_that_comes_back_to_python_is_reported_unless_it_is_allowed(transform):
    with run() as session:
        gradient = transform(jax.grad(norm))
        for start in (1.0, 0.0, 1.0):
            assert jnp.isnan(gradient(jnp.full(2, start))).any() == (start == 0)  # gradguard: allow
        assert not session.reports
        if jnp.isnan(gradient(jnp.zeros(2))).any():
            assert blames(session.reports[0].findings[0])


def keeps_a_scalar(state, x):
    grads = jax.grad(lambda w: norm(w * x))(state[0])
    return (state[0] - jnp.nan_to_num(grads), state[1] + grads.sum()), None


POINTS = jnp.array([[1.0, 1.0], [0.0, 0.0], [1.0, 1.0]])
DISCARDING = {
    "nanmean": lambda: jax.jit(lambda xs: jnp.nanmean(jax.vmap(jax.grad(norm))(xs)))(POINTS),
    "mask": lambda: jax.jit(lambda xs: lax.map(lambda x: jnp.where(x != 0, jax.grad(norm)(x), 0), xs))(POINTS),
    "fori_loop": lambda: lax.fori_loop(0, 3, lambda i, w: w + jnp.nan_to_num(jax.grad(norm)(POINTS[i])), jnp.ones(2)),
}
KEEPING = {
    "map": lambda: lax.map(jax.grad(norm), POINTS),
    "vmap of jit": lambda: jax.vmap(jax.jit(jax.grad(norm)))(POINTS),
    "accuracy": lambda: jax.jit(lambda x: jnp.mean(x - jax.grad(norm)(x) > 0))(POINTS[1]),
    "clean metric": lambda: jax.jit(lambda x: (g := jax.grad(norm)(x), jnp.nan_to_num(g.sum())))(POINTS[1]),
    "scalar state": lambda: lax.scan(keeps_a_scalar, (jnp.ones(2), 0.0), POINTS)[0][1] / 2,
    "argmax": lambda: jax.jit(lambda x: jnp.argmax(jax.grad(norm)(x)))(POINTS[1]),
    "sort": lambda: jax.jit(lambda x: jnp.sort(jax.grad(norm)(x)))(POINTS[1]),
    "logaddexp": lambda: jax.jit(lambda x: jnp.logaddexp(jax.grad(norm)(x), x))(POINTS[1]),
}


@pytest.mark.parametrize("form", [*DISCARDING, *KEEPING])
def test_a_calls_results_decide(form):
    with run() as session:
        (DISCARDING | KEEPING)[form]()
        assert [blames(report.findings[0]) for report in session.reports] == [True] * (form in KEEPING)
        session.forget()  # a single call doesn't show whether the fault lasts


@pytest.mark.parametrize("form", ["vmap of jit", "compiled"])
def test_a_scaler_passes_however_its_step_is_called(form):
    with run() as session:
        step, state = jax.jit(scaled_step(half_precision_loss)), train(None, 0)
        if form == "compiled":
            step = step.lower(*state).compile()
        else:
            step, state = jax.vmap(step), jax.tree.map(lambda x: x[None], state)
        for _ in range(8):
            state = step(*state)
    assert not session.reports and "at 6 of its steps" in session.summary()


@pytest.mark.parametrize("has_result", [False, True])
def test_missing_data_passes_beside_a_callback(has_result):
    def convert(x):
        count = io_callback(lambda: np.float32(0) if has_result else None, x[0] if has_result else None)
        return x - (count if has_result else 1)

    with run() as session:
        jax.jit(convert)(jnp.array([1.0, jnp.nan]))
    assert not session.reports


def test_keeping_the_best_parameters_discards_nothing():
    def step(w, best, lowest):
        loss, grads = jax.value_and_grad(lambda w: jnp.sum(jnp.sqrt(w)))(w)  # culprit
        return w - 0.6 * grads, jnp.where(loss < lowest, w, best), jnp.minimum(loss, lowest)

    with run() as session:
        step, state = jax.jit(step), (jnp.ones(1), jnp.ones(1), jnp.float32(9))
        for _ in range(5):
            state = step(*state)
    assert blames(session.reports[0].findings[0])


def test_clipping_is_no_test():
    with run() as session:
        jax.jit(lambda w: optax.clip_by_global_norm(1.0).update(jax.grad(norm)(w), ())[0])(jnp.zeros(2))
        assert blames(session.reports[0].findings[0])


def test_the_earlier_of_an_inner_and_an_outer_cause_wins():
    def update(w, index):
        reward = jnp.log(jnp.abs(index - 3) + jnp.arange(2.0))  # culprit
        return w - jax.grad(lambda w, reward: jnp.mean((reward - reward.mean()) * w))(w, reward), None

    with run() as session:
        jax.jit(lambda w: lax.scan(update, w, jnp.arange(5.0))[0])(jnp.ones(2))
    (report,) = session.reports
    assert blames(report.findings[0]) and report.findings[0].iterations == [3]


def test_only_a_lane_with_its_own_parameters_spares_the_others():
    distance = lambda w, x: jnp.sqrt(jnp.sum((w - x) ** 2))
    lanes = jnp.array([[1.0], [0.0]])
    with run() as session:
        jax.jit(jax.vmap(jax.grad(distance), (0, None)))(lanes, jnp.zeros(1))
        jax.jit(jax.vmap(jax.grad(distance), (None, 0)))(jnp.zeros(1), lanes)
    sweep, examples = (report.findings[0] for report in session.reports)
    assert sweep.batch_index == examples.batch_index == [1]
    assert sweep.details["spares_lanes"] and "spares_lanes" not in examples.details


def meant(x):
    return jnp.sqrt(x)  # gradguard: allow


def test_lines_and_outputs_can_be_allowed():
    line = f"cli/test_discarded.py:{norm.__code__.co_firstlineno + 1}"
    both = lambda x: {"mean": x + 1, "logs": (jnp.log(x),)}
    with run(line, "output['logs']") as session:
        jax.grad(norm)(jnp.zeros(2))
        jax.grad(meant)(0.0)
        step = jax.jit(jax.grad(lambda x: jnp.sqrt(x)))
        step(1.0)
        step(0.0)  # gradguard: allow
        jax.jit(both)(-1.0)
        assert not session.reports
        jax.jit(lambda x: {"logs2": jnp.log(x)})(-1.0)
    assert session.reports[0].findings[0].leaves == ["output['logs2']"]


def test_a_nan_that_is_given_does_not_hide_one_that_is_made():
    def step(best, w):
        return best, jnp.sqrt(w)  # culprit

    with run() as session:
        for w in (1.0, -1.0):
            jax.jit(step)(jnp.float32(jnp.nan), jnp.float32(w))
    assert [blames(report.findings[0]) for report in session.reports] == [True]


@pytest.mark.parametrize("loop", ["scan", "early stopping"])
def test_a_diverged_loop_that_returns_its_best_state_is_reported(loop):
    def step(state):
        w, best, lowest, waited = state
        value, grad = jax.value_and_grad(lambda w: jnp.sqrt(w) + (w - 0.1) ** 2)(w)  # culprit
        is_best = value < lowest
        return w - 0.1 * grad, jnp.where(is_best, w, best), jnp.minimum(value, lowest), (waited + 1) * ~is_best

    def fit(w):
        if loop == "scan":
            return lax.scan(lambda state, _: (step(state), None), (w, w, jnp.inf, 0), length=7)[0][1]
        return lax.while_loop(lambda state: state[3] < 3, step, (w, w, jnp.inf, 0))[1]

    with run() as session:
        assert jnp.isfinite(jax.jit(fit)(0.3))
    assert blames(session.reports[0].findings[0])


@pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="older JAX has another cache of traces while it lowers")
def test_the_body_of_a_map_is_traced_once():
    traces = []
    with run() as session:
        lax.map(lambda x: traces.append(1) or jnp.nan_to_num(jax.grad(norm)(x)), POINTS)
    assert not session.reports and traces == [1]


def test_a_loop_whose_length_is_a_numpy_array_runs():
    with run():
        assert lax.scan(lambda w, _: (w - jax.grad(norm)(w), None), jnp.ones(2), length=np.array(1))[0].shape == (2,)

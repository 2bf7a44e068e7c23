"""Where two programs part: the line, what confirms it, and the form of the gap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import blames

import gradguard as gg
from gradguard._compare import fingerprints
from gradguard._replay import unrolled

RANDOM = np.random.default_rng(0)
W, X = (jnp.asarray(RANDOM.normal(size=shape) / 2, jnp.float32) for shape in [(6, 6), (4, 6)])


def reference(w, x):
    h = jnp.tanh(x @ w)
    h = h / jnp.sqrt(jnp.mean(h**2, -1, keepdims=True) + 1e-3)  # twin
    h = h + jnp.sin(h @ w)
    return jnp.mean(h**2)


def other_epsilon(w, x):
    h = jnp.tanh(w.T @ x.T)
    h = h * jax.lax.rsqrt(jnp.square(h).mean(0) + 1e-2)  # culprit
    h += jnp.sin(w.T @ h)
    return jnp.vdot(h, h) / h.size


def other_function(w, x):
    h = jnp.tanh(x @ w)
    h = h / jnp.sqrt(jnp.mean(h**2, -1, keepdims=True) + 1e-3)
    wave = jnp.arctan(h @ w)  # culprit
    h = h + wave
    return jnp.mean(h**2)


def missing_term(w, x):
    h = jnp.tanh(x @ w)
    h = h / jnp.sqrt(jnp.mean(h**2, -1, keepdims=True) + 1e-3)
    h = jnp.sin(h @ w)  # culprit
    return jnp.mean(h**2)


def needless_stop(w, x):
    h = jnp.tanh(x @ w)
    size = jax.lax.stop_gradient(jnp.sqrt(jnp.mean(h**2, -1, keepdims=True) + 1e-3))  # culprit
    h = h / size
    return jnp.mean((h + jnp.sin(h @ w)) ** 2)


def finding_of(reference, candidate, *args, **options):
    return gg.compare(reference, candidate, **options)(*(args or (W, X))).findings[0]


@pytest.mark.parametrize(
    ("candidate", "phase", "words"),
    [
        (other_epsilon, "forward", "constant 0.001 in place of 0.01"),
        (other_function, "forward", "the reference's value put in"),
        (missing_term, "forward", "the reference's value put in"),
        (needless_stop, "backward", "left out"),
    ],
)
def test_a_trial_confirms_the_line(candidate, phase, words):
    finding = finding_of(reference, candidate)
    assert blames(finding) and finding.phase == phase, finding
    assert finding.details["confirmed"] and "suspects" not in finding.details
    assert words in finding.cause + finding.fix


@pytest.mark.parametrize(
    "move",
    [
        lambda y: y.at[0].set(0.0),  # culprit
        lambda y: jnp.roll(y, 1, 0),  # culprit
        lambda y: jnp.broadcast_to(y[0], y.shape),  # culprit
        lambda y: jnp.sort(y, 0),  # culprit
    ],
)
def test_a_line_that_only_moves_rows_is_not_cleared_by_the_twins_after_it(move):
    def loss(move):
        def run(w, x):
            z = move(jnp.tanh(x @ w)) @ w
            return jnp.sum(jnp.sin(z) * x)

        return run

    assert blames(finding_of(loss(lambda y: y), loss(move)))


@pytest.mark.parametrize("argnums", [0, None], ids=["a loss", "a function that takes the gradient itself"])
def test_a_stop_that_halves_the_gradient_is_not_put_down_to_a_factor(argnums):
    def halved(error):
        return jnp.vdot(error, jax.lax.stop_gradient(error))  # culprit

    def program(square):
        loss = lambda w, x: jax.lax.map(lambda row: square(jnp.tanh(row @ w)), x).sum()
        return loss if argnums == 0 else lambda w, x: w - 0.1 * jax.grad(loss)(w, x)

    finding = finding_of(program(lambda error: jnp.sum(error**2)), program(halved), argnums=argnums)
    assert blames(finding) and finding.details["confirmed"] == (argnums == 0), finding


def test_the_report_has_both_lines_both_values_and_a_chart():
    report = gg.compare(reference, other_epsilon)(W, X)
    details = report.findings[0].details
    assert details["reference_frames"][0]["source"].endswith("# twin")
    assert details["value"] - details["reference_value"] == pytest.approx(0.009) == details["offset"]
    assert all(any("def " in line for line in text["lines"]) for text in details["sources"].values())
    (chart,) = report.charts
    start = chart.marks[0][0]
    assert max(y for x, y in zip(chart.x, chart.y) if x < start) < 1e-12 < 1e-4 < chart.y[-1]
    assert "# culprit" in report.to_html()


def test_a_factor_that_any_of_several_lines_could_hold_confirms_none():
    def summed(w, x):
        total = jnp.sum(jnp.tanh(x @ w) ** 2, 0)
        return 0.5 * jnp.mean(total)

    finding = finding_of(lambda w, x: 0.5 * jnp.mean(jnp.tanh(x @ w) ** 2), summed)
    assert (finding.details["pattern"], finding.details["factor"]) == ("factor", 4.0)
    assert "4 times (the length of x)" in finding.cause
    assert not finding.details["confirmed"] and len(finding.details["suspects"]) == 2


def test_where_both_call_one_function_the_call_is_blamed():
    def soften(x, temperature):
        return jax.nn.softmax(x / temperature)

    def warm(x):
        return soften(x, 3.0)  # culprit

    assert blames(finding_of(lambda x: soften(x, 2.5), warm, X, argnums=None))


def recurrence(w, xs):
    h = xs[0]
    for x in xs:
        h = jnp.tanh(h @ w + x)
    return h


def scanned(late):
    def run(w, xs):
        def step(h, both):
            t, x = both
            drive = h @ w + x
            drive = jnp.where(t >= late, drive.at[2:].multiply(1.5), drive)  # culprit
            return jnp.tanh(drive), None

        return jax.lax.scan(step, xs[0], (jnp.arange(len(xs)), xs))[0]

    return run


XS = jnp.asarray(RANDOM.normal(size=(5, 4, 6)), jnp.float32)


def test_the_iteration_and_the_rows():
    finding = finding_of(recurrence, scanned(3), W, XS, argnums=None)
    assert blames(finding) and finding.iterations == [3], finding
    assert (finding.details["pattern"], finding.details["axis"], finding.details["rows"]) == ("rows", 0, [2, 3])


def test_a_large_program_is_located_from_samples_and_without_keeping_values(monkeypatch):
    monkeypatch.setattr(fingerprints, "MAX_ENTRIES", 2000)
    monkeypatch.setattr(unrolled, "MAX_KEPT_BYTES", 0)
    finding = finding_of(reference, other_epsilon, W, jnp.asarray(RANDOM.normal(size=(300, 6)), jnp.float32))
    assert blames(finding) and finding.details["confirmed"], finding


def test_a_loop_that_is_too_long_to_write_out_is_located_in_its_first_iterations(monkeypatch):
    monkeypatch.setattr(unrolled, "MAX_STEPS", 20)
    finding = finding_of(recurrence, scanned(1), W, XS, argnums=None)
    assert finding.iterations == [1] and any("# culprit" in frame["source"] for frame in finding.details["suspects"])


def test_inside_a_while_loop_and_a_branch():
    def halving(rate):
        def body(state):
            shrink = lambda x: rate * jnp.sin(x)  # culprit
            return state[0] + 1, jax.lax.cond(state[0] == 2, shrink, jnp.tanh, state[1])

        return lambda x: jax.lax.while_loop(lambda state: state[0] < 4, body, (0, x))[1]

    finding = finding_of(lambda x: jnp.tanh(0.3 * jnp.sin(jnp.tanh(jnp.tanh(x)))), halving(0.4), X, argnums=None)
    assert blames(finding) and finding.iterations == [2] and finding.details["confirmed"], finding


@pytest.mark.parametrize("scale", [1.0, 1.1])
def test_other_random_numbers_are_told_as_that_and_the_rest_is_compared(scale):
    def dropped(x, key):
        return jnp.tanh(x * jax.random.bernoulli(key, 0.8, x.shape))

    def with_another_key(x, key):
        key = jax.random.fold_in(key, 1)  # culprit
        return jnp.tanh(scale * jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x, 0))

    first, *others = gg.compare(dropped, with_another_key, argnums=None)(X, jax.random.key(0)).findings
    assert first.details["pattern"] == "random" and blames(first)
    assert ("they agree" in first.cause) == (scale == 1) == (not others)
    assert all("scale *" in other.frames[0].source and other.details["confirmed"] for other in others)


def test_a_missing_stop_is_named_with_its_operand():
    def reference(w, x):
        h = jnp.tanh(x @ w)
        return jnp.mean((h[1:] - jax.lax.stop_gradient(h[:-1])) ** 2)

    def candidate(w, x):
        h = jnp.tanh(x @ w)
        error = h[1:] - h[:-1]  # culprit
        return jnp.mean(error**2)

    w, x = (jax.random.normal(jax.random.key(i), (5, 5)) for i in range(2))
    (finding,) = gg.compare(reference, candidate)(w, x).findings
    assert blames(finding) and "`lax.stop_gradient` around the second operand of the `-`" in finding.fix


def test_an_edit_for_the_gradient_keeps_the_loss():
    """At a weight of zero another factor shows only in the gradient, and halving the `2 * x` of a square would do."""

    def reference(w, x):
        return jnp.mean((x + 3 * (x @ w)) ** 2)

    def candidate(w, x):
        y = x + 6 * (x @ w)  # culprit
        return jnp.mean(y**2)

    x = jax.random.normal(jax.random.key(0), (6, 4))
    (finding,) = gg.compare(reference, candidate)(jnp.zeros((4, 4)), x).findings
    assert blames(finding) and "the constant 3 in place of 6" in finding.fix


def test_a_constant_is_edited_for_all_callers_of_its_function():
    def reference(w, x):
        for _ in range(2):
            x = jnp.where(x @ w > 0, x @ w, 0.2 * (x @ w))
        return jnp.mean(x**2)

    def layer(w, x):
        return jax.nn.leaky_relu(x @ w)  # culprit

    def candidate(w, x):
        x = layer(w, x)
        return jnp.mean(layer(w, x) ** 2)

    w, x = (jax.random.normal(jax.random.key(i), (5, 5)) for i in range(2))
    (finding,) = gg.compare(reference, candidate)(w, x).findings
    assert blames(finding) and "the constant 0.2 in place of 0.01" in finding.fix


def test_an_edit_that_helps_for_one_caller_names_that_call():
    def reference(w, x):
        return jnp.mean((jnp.tanh(x @ w) - jax.lax.stop_gradient(jnp.tanh(x**2 @ w)))[1:] ** 2)

    def encode(w, x):
        return jnp.tanh(x @ w)

    def candidate(w, x):
        target = encode(w, x**2)  # culprit
        both = jnp.stack([encode(w, x), target])
        return jnp.mean(jnp.einsum("s,sij->ij", jnp.array([1.0, -1.0]), both)[1:] ** 2)

    w, x = (jax.random.normal(jax.random.key(i), (5, 5)) for i in range(2))
    (finding,) = gg.compare(reference, candidate)(w, x).findings
    assert blames(finding) and "but only in the call at" in finding.fix

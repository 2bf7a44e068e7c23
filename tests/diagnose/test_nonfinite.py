"""The line, entry and iteration that are blamed for a NaN or an infinity."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import source_info_util
from support import BAD, GOOD, blames, root_loss

import gradguard as gg
from gradguard._replay import tape


def found(fun, *args, **options):
    report = gg.explain(fun, **options)(*args)
    assert not report.ok and blames(report.findings[0]), report
    return report.findings[0]


def test_reference_programs():
    def pole(x):
        return x / (x - 1)  # culprit

    def logarithm(x):
        return jnp.log(x)  # culprit

    finding = found(pole, 1.0)
    assert (finding.operation, finding.details["operands"], finding.leaves) == ("/", [1.0, 0.0], ["x"])
    assert found(logarithm, 0.0).details["value"] == "-inf"


def test_the_path_runs_from_the_culprit_to_the_output():
    def loss(x):
        y = jnp.log(x)  # culprit
        z = y * 0
        return jnp.sum(z)

    finding = found(loss, BAD)
    assert [(hop["source"].split()[0], hop["value"]) for hop in finding.details["path"]] == [
        ("y", "-inf"),
        ("z", "nan"),
        ("return", "nan"),
    ]
    assert "z = y * 0" in gg.Report([finding]).text(path=True)


def test_a_harmless_nan_in_the_same_array_is_ignored():
    def loss(x):
        harmless = jnp.log(x - 2)
        mixed = jnp.stack([harmless[0], jnp.sqrt(-x[1])])  # culprit
        return jnp.sort(mixed[:, None], axis=1)[1:].sum()

    assert found(loss, GOOD).operation == "jnp.sqrt"


def test_nested_loops_and_a_buffer_that_starts_as_nan():
    def simulate(x):
        def inner(j, state):
            i, history = state
            return i, history.at[i, j].set(jnp.sqrt(x * 7 - i * j))  # culprit

        def outer(history, i):
            return lax.fori_loop(0, 6, inner, (i, history))[1], None

        return lax.scan(outer, jnp.full((4, 6), jnp.nan), jnp.arange(4))[0]

    assert found(simulate, jnp.float32(1), argnums=None).iterations == [2, 4]


def test_the_batch_index_that_fails_first_in_a_loop_is_named():
    def fall(level):
        def step(level, _):
            return level - 1 + 0 * jnp.log(level), None  # culprit

        return lax.scan(step, level, length=20)[0]

    finding = found(lambda x: jax.vmap(fall)(x).sum(), jnp.array([9.5, 30.0, 3.5]))
    assert (finding.iterations, finding.batch_index) == ([4], [2])


def test_a_vmap_over_a_later_axis():
    finding = found(lambda x: jax.vmap(root_loss, 1)(x).sum(), jnp.ones((3, 5)).at[1, 4].set(0))
    assert finding.batch_index == [4]


@pytest.mark.slow
def test_a_late_fault_in_a_long_scan():
    def loss(x):
        def step(state, t):
            return state + 1e-9 * jnp.sqrt(89_999.5 - t) * x, None  # culprit

        return lax.scan(step, jnp.zeros(2000), jnp.arange(100_000.0))[0].sum()

    finding = found(loss, jnp.ones(2000))
    assert (finding.iterations, finding.leaves) == ([90_000], ["x"])


@pytest.mark.slow
@pytest.mark.proofs
def test_cond_inside_remat_inside_jit():
    @jax.jit
    @jax.checkpoint
    def block(x):
        return lax.cond(x[0] > 0, lambda x: jnp.arcsin(x).sum(), jnp.sum, x)  # culprit

    finding = found(lambda x: block(x) ** 2, BAD)
    assert (finding.phase, finding.details["proof"]["change"]) == ("backward", "a guard")


def test_a_written_infinity_blames_what_made_it_nan():
    def loss(x, upper):
        width = upper - 1.0
        return jnp.sum(width * x)  # culprit

    finding = found(loss, BAD, np.array([2, np.inf], np.float32))
    assert (finding.operation, finding.input) == ("*", "upper")


def test_an_index_out_of_bounds_and_a_matrix_that_is_not_definite():
    def lookup(x):
        return jnp.take(x, jnp.array([0, 5])).sum()  # culprit

    def factor(x):
        return jnp.linalg.cholesky(jnp.diag(x) - 2).sum()  # culprit

    assert "out of bounds" in found(lookup, GOOD).cause
    assert "positive definite" in found(factor, GOOD).cause


def test_a_nan_that_only_fused_code_makes():
    def loss(x):
        return jnp.sqrt(x[0] * x[1] - x[2] * x[3]).sum()  # culprit

    a, b = np.random.default_rng(0).uniform(1, 2, (2, 64)).astype(np.float32)
    assert found(loss, jnp.stack([a, b, a, b])).operation == "jnp.sqrt"


@pytest.mark.matrix
def test_through_diffrax():
    def field(t, y, k):
        return -k * jnp.sqrt(y)  # culprit

    def loss(k):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field), diffrax.Euler(), 0, 3, 0.25, jnp.ones(1), k, max_steps=16, throw=False
        ).ys.sum()

    assert found(loss, 1.0).phase == "forward"


@pytest.mark.slow
@pytest.mark.proofs
def test_a_second_fault_behind_the_first():
    def loss(x):
        first = jnp.sqrt(x[1])  # culprit
        return first + jnp.arccos(x[0])

    first, second = gg.explain(loss)(BAD).findings
    assert {first.operation, second.operation} == {"jnp.sqrt", "jnp.arccos"}
    assert (
        first.details["proof"]["finite"],
        second.details["proof"]["finite"],
        second.details["proof"]["same_loss"],
    ) == (False, True, True)
    assert second.details["proof"]["verdict"] == "convention"


@pytest.mark.proofs
def test_a_fix_that_does_not_help_is_not_offered():
    def loss(x):
        return jnp.sum(jnp.exp(x) ** 2)  # culprit

    (finding,) = gg.explain(loss)(100 * GOOD).findings
    assert "gg." not in finding.fix and "proof" not in finding.details


def test_a_deep_model_in_small_segments(monkeypatch):
    monkeypatch.setattr(tape, "SEGMENT_BYTES", 256)

    def loss(layers, x):
        for layer in layers:
            x = x + jnp.sqrt(jnp.abs(layer["w"] * jnp.tanh(x)))  # culprit
        return x.sum()

    layers = [{"w": jnp.array([1.0, i != 40])} for i in range(60)]
    assert found(loss, layers, GOOD).details["layer"] == "after layers[40]['w']"


def test_clamping_from_well_outside_the_domain_is_told():
    def loss(x):
        def step(total, shift):
            return total + gg.safe_log(x - shift).sum(), None  # culprit

        return lax.scan(step, 0.0, jnp.arange(4.0))[0] + gg.safe_sqrt(x[0] - 1 - 1e-6)

    report = gg.explain(loss)(GOOD + np.float32([0.5, 0]))
    (finding,) = report.findings
    assert (
        report.ok
        and blames(finding)
        and (finding.kind, finding.iterations, finding.details["operands"]) == ("clamped", [2], [-0.5])
    )


def test_an_infinity_that_a_library_answers_with_is_its_fault():
    def pooled(x):
        top = jax.ops.segment_max(x, jnp.array([0, 2]), 3)  # culprit
        return top @ jnp.array([1.0, 0.0, 1.0])

    def likelihood(x):
        log_p = jax.scipy.stats.expon.logpdf(x - 0.5)  # culprit
        return log_p @ BAD

    assert "segment is empty" in found(pooled, GOOD).cause
    assert "got -0.5 at [1], which led to -inf. The argument is outside its support" in found(likelihood, BAD).cause


@pytest.mark.slow
@pytest.mark.parametrize(
    "answer",
    [
        jnp.median,
        lambda y: jax.scipy.special.ndtri(y / 2).sum(),
        lambda y: jax.scipy.stats.dirichlet.logpdf(y / y.sum(), GOOD),
        lambda y: jnp.quantile(y, 0.2),
        lambda y: jax.scipy.stats.gamma.logpdf(y, 2.0).sum(),
        lambda y: jnp.where(jnp.isfinite(y.sum()), y.sum(), jnp.inf),
    ],
)
def test_a_constant_that_answers_a_nan_is_not_its_origin(answer):
    def loss(x):
        harmless = jnp.sqrt(x - 2)
        y = jnp.stack([harmless, jnp.sqrt(x - 3)])  # culprit
        return jax.vmap(answer)(y)[1]

    assert found(loss, GOOD).details["operands"] == [-2.0]


def test_a_cached_function_of_jaxs_keeps_no_foreign_line():
    elsewhere = jax.make_jaxpr(lambda x: x + 1)(1.0).eqns[0].source_info.traceback
    with source_info_util.user_context(elsewhere):  # as when JAX traces a rule
        jax.make_jaxpr(jnp.linalg.norm)(np.zeros(13, np.float32))

    def loss(x):
        return jnp.linalg.norm(x)  # culprit

    found(loss, np.zeros(13, np.float32))


def test_the_users_function_inside_one_of_jaxs():
    def branch(x):
        return jnp.log(x - 2)  # culprit

    found(lambda x: jnp.piecewise(x, [x < 2], [branch, 0.0]).sum(), GOOD)


def test_a_vmap_inside_jax_gives_no_batch_index():
    def loss(a):
        return jnp.linalg.solve(a[:, None, None], jnp.ones((2, 1, 1))).sum()  # culprit

    assert found(loss, BAD).batch_index == []


def test_numpys_64_bit_arguments_are_replayed_in_the_dtypes_that_the_step_saw():
    def pooled(table, tokens, mask):
        return jnp.sum((table[tokens] * mask).sum(axis=1) / mask.sum(axis=1))

    report = gg.explain(pooled)(jnp.ones(5), np.ones((2, 4), np.int64), np.float64([[1] * 4, [0] * 4]))
    assert [finding.operation for finding in report.findings] == ["/"]

import equinox as eqx
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import BAD, GOOD, assert_same, blames, root_loss

import gradguard as gg
from gradguard._jax.config import enable_x64


def scanned(f):
    return lambda x: jax.lax.scan(lambda total, _: (total + f(x + 0 * total.sum().astype(int)), None), x * 0, length=2)[
        0
    ]


def summed(f):
    return lambda x: jnp.sum(f(x))


NESTINGS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "filter_jit": eqx.filter_jit,
    "donated": lambda f: lambda x: jax.jit(f, donate_argnums=0)(jnp.array(x)),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([GOOD, x])),
    "jit_vmap": lambda f: lambda x: jax.jit(jax.vmap(f, 1))(jnp.stack([GOOD, x], 1)),
    "vmap_jit": lambda f: lambda x: jax.vmap(jax.jit(f))(jnp.stack([GOOD, x])),
    "scan": scanned,
    "remat": lambda f: jax.jit(jax.grad(summed(jax.checkpoint(f)))),
    "grad": lambda f: jax.grad(summed(f)),
    "jit_grad": lambda f: jax.jit(jax.grad(summed(f))),
    "jacfwd": jax.jacfwd,
    "jit_jacfwd": lambda f: jax.jit(jax.jacfwd(f)),
    "grad_scan": lambda f: jax.jit(jax.grad(summed(scanned(f)))),
    "jacrev_jacfwd": lambda f: jax.jit(jax.jacrev(jax.jacfwd(f))),
    "cond": lambda f: jax.jit(lambda x: jax.lax.cond(x[0] > 0, f, lambda x: x, x)),
}
FORMS = {
    "checked_grad": lambda handler: gg.checked_grad(root_loss, on_fault=handler),
    "decorator": lambda handler: jax.grad(gg.checked(root_loss, on_fault=handler)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("nesting", NESTINGS)
def test_every_nesting_gives_jaxs_numbers_and_one_report(nesting, form):
    reports = []
    ours, theirs = NESTINGS[nesting](FORMS[form](reports.append)), NESTINGS[nesting](jax.grad(root_loss))
    with jax.numpy_rank_promotion("raise"):
        assert_same(ours(GOOD), theirs(GOOD))
        gg.wait()
        assert not reports
        ours(BAD)
    gg.wait()
    (report,) = reports
    (finding,) = report.findings
    assert blames(finding), report
    assert (finding.phase, finding.operation, finding.leaves) == ("backward", "jnp.sqrt", ["x"])
    assert finding.batch_index == ([1] if "vmap" in nesting else [])


def test_nested_vmaps_give_lanes_outermost_first():
    x = jnp.ones((2, 3, 4)).at[1, 2, 3].set(0)
    with pytest.raises(gg.GradientError) as error:
        jax.vmap(jax.vmap(gg.checked_grad(root_loss)), 1)(x)
    assert error.value.report.findings[0].batch_index == [2, 1]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_argnums_aux_and_keywords(wrap):
    def loss(a, b, *, scale):
        return scale * jnp.mean(a["w"] * jnp.sin(b)) / 3, {"count": jnp.int32(3), "missing": jnp.nan}

    for argnums in (1, -1, (1, 0)):
        for ours, theirs in ((gg.checked_grad, jax.grad), (gg.checked_value_and_grad, jax.value_and_grad)):
            with jax.numpy_dtype_promotion("strict"):
                assert_same(*(wrap(f(loss, argnums, True))({"w": GOOD}, 0.3, scale=2.0) for f in (ours, theirs)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.complex64, jnp.float64, jnp.complex128])
def test_other_dtypes(dtype):
    def loss(x, key):
        return jnp.sum(jnp.abs(jnp.log(x))) * jax.random.uniform(key)  # culprit

    with enable_x64(dtype in (jnp.float64, jnp.complex128)):
        key, step = jax.random.key(1), jax.jit(gg.checked_grad(loss))
        good = jnp.array([2, 1e-200 if dtype == jnp.float64 else 3], dtype)
        assert_same(step(good, key), jax.jit(jax.grad(loss))(good, key))
        step(jnp.append(good[1], 0).astype(dtype), key)
    with pytest.raises(gg.GradientError) as error:
        gg.wait()
    assert blames(error.value.report.findings[0])
    assert error.value.report.findings[0].details["element"] == [1]


def test_huge_finite_gradients_are_healthy():
    for dtype in (jnp.float16, jnp.float32):
        large = float(jnp.finfo(dtype).max) / 2
        grads = jax.jit(gg.checked_grad(lambda x, w: jnp.sum(x * w)))(jnp.zeros(64, dtype), jnp.full(64, large, dtype))
        assert (grads == large).all()


@pytest.mark.slow
def test_an_equinox_module_with_other_leaves():
    model = eqx.nn.Sequential([eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5, inference=True)])
    loss = lambda model, x: jnp.sum(model(x) ** 2)
    assert_same(gg.checked_grad(loss)(model, GOOD), eqx.filter_grad(loss)(model, GOOD))
    eqx.filter_jit(eqx.filter_grad(gg.checked(loss)))(model, GOOD * np.nan)
    with pytest.raises(gg.GradientError, match="x came in with NaN") as error:
        gg.wait()
    assert "model.layers[0].layers[0].weight" in error.value.report.findings[0].leaves


@pytest.mark.parametrize("form", ["checked_grad", "decorator"])
def test_python_control_flow_works_eagerly(form):
    calls = []

    def loss(x):
        calls.append(1)
        if x[0] > 0:
            return jnp.sum(jax.nn.relu(jnp.sqrt(x) + 1))  # culprit
        return x[0]

    grad = gg.checked_grad(loss) if form == "checked_grad" else jax.grad(gg.checked(loss))
    assert grad(-jnp.asarray(GOOD)).tolist() == [1, 0] and len(calls) == 1
    with pytest.raises(gg.GradientError) as error:
        grad(jnp.asarray(BAD))
    assert blames(error.value.report.findings[0]), error.value


def test_a_closed_over_batch_is_named():
    @jax.jit
    def step(w, batch):
        return gg.checked_grad(lambda w: jnp.sum(w * batch["x"]))(w)

    step(GOOD, {"x": GOOD * np.nan})
    with pytest.raises(gg.GradientError) as error:
        gg.wait()
    assert error.value.report.findings[0].input == "batch['x']"


def test_a_python_nan_is_named_as_an_input():
    with pytest.raises(gg.GradientError, match="rate came in with NaN"):
        gg.checked_grad(lambda x, rate: jnp.sum(x * rate))(GOOD, float("nan"))


@pytest.mark.proofs
@pytest.mark.slow
def test_everything_runs_under_strict_promotion():
    half, optimizer = GOOD.astype(jnp.bfloat16), gg.monitor(gg.guard(optax.sgd(0.1, 0.9), spike=3, max_norm=1.0))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert gg.verify_grad(root_loss)(GOOD).ok
        funs = gg.safe_norm, gg.safe_log, gg.safe_softmax, gg.safe_std, lambda x: gg.safe_power(x, 0.5)
        loss = gg.stabilize(lambda x: jnp.stack([fun(x).sum() for fun in funs]).sum())
        assert jax.jit(gg.checked_grad(loss))(half).dtype == jnp.bfloat16
        assert jax.jit(optimizer.update)(GOOD, optimizer.init(GOOD))[0].all()


def test_status_compiles_no_callback():
    step = jax.jit(gg.checked_grad(root_loss, on_fault="status"))
    assert "callback" not in step.lower(GOOD).as_text()
    assert "callback" in jax.jit(gg.checked_grad(root_loss)).lower(GOOD).as_text()
    grads, status = jax.export.export(step)(GOOD).call(GOOD)
    assert status.ok and grads.tolist() == [0.5, 0.25]
    assert step(BAD)[1].failed() == ["x"]
    assert jax.vmap(step)(jnp.stack([GOOD, BAD]))[1].ok.tolist() == [True, False]


def test_off_leaves_jaxs_own_program(settings):
    def loss(x):
        return jnp.sum(jnp.sqrt(gg.probe(gg.check(x, jnp.bool_(True), "fine"), "x")))

    step = jax.jit(gg.checked_grad(root_loss))
    step(GOOD)
    settings(enabled=False)
    step(BAD)
    for ours in (
        gg.checked_value_and_grad(root_loss),
        jax.value_and_grad(gg.checked(root_loss)),
        jax.value_and_grad(loss),
    ):
        assert str(jax.make_jaxpr(ours)(GOOD)) == str(jax.make_jaxpr(jax.value_and_grad(root_loss))(GOOD))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: gg.checked_grad(jnp.sin)(GOOD), TypeError, "scalar-output"),
        (lambda: gg.checked_grad(lambda x: (x[0], 1))(GOOD), TypeError, "has_aux=True"),
        (lambda: gg.checked_grad(root_loss, has_aux=True)(GOOD), TypeError, "pair"),
        (
            lambda: gg.checked_grad(lambda p: p["a"] * 1.0)({"a": 1.0, "n": jnp.int32(1)}),
            TypeError,
            r"p\['n'\] is int32",
        ),
        (lambda: gg.checked_grad(root_loss)(3), TypeError, "x is int"),
        (lambda: gg.checked_grad(root_loss, 2)(GOOD), TypeError, "out of range"),
        (lambda: gg.checked_grad(root_loss, "x"), TypeError, "argnums"),
        (lambda: gg.checked_grad(root_loss, on_fault="ignore"), ValueError, "on_fault"),
        (lambda: gg.checked_grad(root_loss, min_norm=-1), ValueError, "min_norm"),
        (lambda: gg.checked(3), TypeError, "function"),
        (lambda: gg.configure(budget=1), TypeError, "time_budget"),
        (lambda: jax.jit(gg.explain(root_loss))(GOOD), TypeError, "outside jit"),
    ],
)
def test_bad_input_is_named(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_thresholds_inside_jit():
    def loss(p):
        return jnp.floor(p["cut"]) + jnp.exp(p["wild"] ** 2)  # culprit

    reports = []
    step = jax.jit(gg.checked_grad(loss, on_fault=reports.append, min_norm=0, max_norm=1e6))
    step({"cut": 0.5, "wild": 5.0})
    gg.wait()
    assert [(f.kind, f.leaves, blames(f)) for f in reports[0].findings] == [
        ("zero", ["p['cut']"], True),
        ("exploding", ["p['wild']"], True),
    ]
    jax.jit(gg.checked_grad(loss, min_norm=0, max_norm=1e6, frozen="cut"))({"cut": 0.5, "wild": 1.0})


def test_a_run_of_warnings_hides_no_nan():
    reports = []
    step = jax.jit(gg.checked_grad(root_loss, on_fault=reports.append, max_norm=0.1))
    for x in [GOOD] * 14 + [BAD, GOOD]:
        step(x)
    gg.wait()
    assert [(report.findings[0].kind, report.count) for report in reports] == [("exploding", 15), ("nonfinite", 1)]


@pytest.mark.slow
def test_spot_checks_inside_jit():
    @jax.custom_jvp
    def cube(x):
        return x**3

    cube.defjvps(lambda dx, _, x: 2 * x**2 * dx)

    def loss(x):
        return jnp.sum(cube(x))  # culprit

    jax.jit(gg.checked_grad(loss, verify=True))(GOOD)
    with pytest.raises(gg.GradientError) as error:
        gg.wait()
    assert error.value.report.findings[0].kind == "wrong" and blames(error.value.report.findings[0])
    sometimes = jax.jit(gg.checked_grad(loss, verify=10, on_fault="status"))
    assert 8 <= sum(not sometimes(GOOD + i)[1].ok for i in range(200)) <= 35

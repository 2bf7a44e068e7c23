import jax
import jax.numpy as jnp
import optax
import pytest
from support import BAD, GOOD, assert_same, blames, further, root_loss

import gradguard as gg


def failure(fun, *args):
    with pytest.raises(gg.GradientError) as error:
        fun(*args)
        gg.wait()
    return error.value.report.findings[0]


@pytest.mark.parametrize("transform", [jax.grad, jax.value_and_grad, jax.jacfwd, lambda f: f])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_fault_in_the_value_alone_is_reported_once(transform, wrap):
    def loss(w, y):
        return jnp.sum(w) + jnp.log(y)  # culprit

    reports = []
    wrap(transform(gg.checked(loss, on_fault=reports.append)))(GOOD, jnp.float32(-1))
    gg.wait()
    assert [(report.count, blames(report.findings[0]), report.findings[0].phase) for report in reports] == [
        (1, True, "forward")
    ]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_the_cotangent_that_came_back_is_replayed(wrap):
    @gg.checked
    def loss(x):
        return jnp.sum(x * 100).astype(jnp.float32)  # culprit

    assert blames(failure(wrap(jax.grad(lambda x: 1024 * loss(x))), GOOD.astype(jnp.float16)))


def test_a_nan_from_the_caller_is_not_this_functions_fault():
    assert jnp.isnan(jax.jit(jax.grad(lambda x: jnp.sqrt(-gg.checked(root_loss)(x))))(GOOD)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inner", "outer"), [(lambda f: f, lambda f: f), further(lambda f: f, jax.jit), (jax.jit, jax.jit)]
)
def test_grad_of_vmap_names_the_lane_and_shares_the_parameters(inner, outer):
    def total(w, xs, wrap=gg.checked):
        each = inner(wrap(lambda w, x: (root_loss(x @ w), w.sum())))
        return jax.vmap(each, (None, 0), (0, None))(w, xs)[0].sum()

    w, xs = jnp.ones((2, 5)), jnp.stack([GOOD, GOOD, 0 * GOOD])
    finding = failure(outer(jax.grad(total)), w, xs)
    assert blames(finding) and finding.batch_index == [2]
    assert (
        "dot_general" in (text := str(jax.make_jaxpr(jax.grad(total))(w, xs)))
        and ":f32[3,2,5] = dot_general" not in text
    )
    gg.testing.assert_close(outer(jax.grad(total))(w, xs + 1), jax.grad(total)(w, xs + 1, lambda f: f))
    repaired = outer(
        jax.grad(lambda w: jax.vmap(inner(gg.stabilize(lambda w, x: jnp.linalg.norm(x @ w))), (None, 0))(w, xs).sum())
    )
    assert jnp.isfinite(repaired(w)).all()


def test_forward_mode_through_a_while_loop():
    def power(x):
        return jax.lax.while_loop(lambda y: y < 100, lambda y: y * x, x)

    assert_same(jax.jit(jax.jacfwd(gg.checked(power)))(3.0), jax.jit(jax.jacfwd(power))(3.0))


@pytest.mark.slow
@pytest.mark.proofs
@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_a_whole_step_raises_at_the_failing_call(donate):
    optimizer = optax.adam(0.1)

    def step(params, state, shift):
        value, grads = jax.value_and_grad(lambda p: root_loss(p * shift))(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    step, params = gg.checked(jax.jit(step, donate_argnums=donate)), jnp.array(GOOD)
    params, state, _ = step(params, optimizer.init(params), GOOD)
    with pytest.raises(gg.GradientError) as error:
        step(params, state, BAD)
    finding = error.value.report.findings[0]
    assert blames(finding) and finding.phase == "backward"
    assert finding.details["proof"]["change"] == "gg.safe_sqrt"
    assert params.is_deleted() == bool(donate)


def test_outputs_that_may_be_infinite():
    def simulate(x):
        return {"log": jnp.log(x), "root": jnp.sqrt(x)}

    for allowed in (True, "log", ["['log']"], lambda name: "log" in name):
        assert gg.checked(simulate, allow_inf=allowed)(BAD)["log"][1] == -jnp.inf
    assert failure(gg.checked(simulate, allow_inf="root"), BAD).leaves == ["output['log']"]
    assert failure(gg.checked(simulate, allow_inf=True), -GOOD).kind == "nonfinite"


def test_a_method_and_results_that_are_not_arrays():
    class Model:
        @gg.checked(on_fault="status")
        def run(self, x, label="a"):
            return label, jnp.sqrt(x), 3

    (label, _, count), status = Model().run(-GOOD)
    assert (label, count, status.failed()) == ("a", 3, ["output[1]"])

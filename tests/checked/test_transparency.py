"""Programs that plain JAX runs, run checked. `tests/differential` generates many more."""

import dataclasses
import enum
import functools
import warnings

import equinox as eqx
import flax.linen as nn
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.jet import jet
from support import BAD, GOOD, assert_same, blames, python, report_raised_by, root_loss

import gradguard as gg

pytestmark = pytest.mark.proofs

# Keys that can't be sorted, where JAX's own `grad` takes them.
Term = (enum.Enum if jax.__version_info__ >= (0, 10, 2) else enum.IntEnum)("Term", "a b")
FORMS = {"checked_grad": gg.checked_grad, "decorator": lambda f, **how: jax.grad(gg.checked(f), **how)}
each_form = pytest.mark.parametrize("grad", FORMS.values(), ids=FORMS)
eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def square(w):
    return jnp.sum(w * w)


def first_finding(fun, *args):
    with pytest.raises(gg.GradientError) as error:
        fun(*args)
        gg.wait()
    return error.value.report.findings[0]


@each_form
def test_a_gradient_of_4096_entries_compiles(grad):
    assert not jax.jit(grad(lambda w: jnp.sum((w - 1) ** 2)))(jnp.ones(4096)).any()


@each_form
@eager_and_jit
def test_arguments_that_are_not_differentiated_stay_as_they_are(grad, wrap):
    def loss(w, mask, count, table, terms, **named):
        first, second = named["batch"].values()
        assert list(named) == ["z", "batch"] and isinstance(table, np.ndarray)
        total = jnp.sum(w[mask] * np.exp(table)[0]) + sum(w[i] for i in range(count))
        return total * terms[Term.a] + jnp.sum(first * w - second)

    def run(grad):
        mask, table = np.array([True, False]), np.ones(2)
        call = lambda w, y: grad(loss)(w, mask, np.int64(2), table, {Term.b: 1, Term.a: y}, z=0, batch={"y": y, "x": 5})
        return wrap(call)(jnp.asarray(GOOD), 3.0)

    assert_same(run(grad), run(jax.grad))


@eager_and_jit
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_numpy_argument_is_still_named(wrap, dtype):
    data, mask = np.array([1, np.nan], dtype), np.array([False, True])
    loss = lambda w, data, mask: jnp.sum((w * data)[mask])
    assert first_finding(wrap(lambda w: gg.checked_grad(loss)(w, data, mask)), GOOD).input == "data"


@eager_and_jit
def test_results_keep_their_order_and_their_kind(wrap):
    table = np.arange(3)

    def step(x):
        result = gg.checked(lambda x: {"z": x, "a": table, Term.a: 2})(x)
        assert list(result) == ["z", "a", Term.a] and result["a"] is table
        return result["z"]

    assert_same(wrap(step)(GOOD), GOOD)
    same = [GOOD]
    assert gg.checked(lambda: same)() is same


def test_a_float64_numpy_result_is_judged_in_its_own_precision():
    assert gg.checked(lambda: np.array([1e300]))()[0] == 1e300
    assert not gg.checked(lambda: np.array([np.inf]), on_fault="status")()[1].ok


def test_donation_beside_python_scalars():
    root = gg.checked(jax.jit(lambda n, p: jnp.sqrt(p - n), donate_argnums=1))
    for n in (jnp.float32(0), 0.5, np.float32(1)):
        root(n, p := jnp.ones(2))
        assert p.is_deleted()
    assert first_finding(root, 2.0, jnp.ones(2)).operation == "jnp.sqrt"
    assert gg.checked(jax.jit(jnp.ones, static_argnums=0))(np.int64(2)).shape == (2,)


def test_a_jitted_function_that_branches_while_jit_is_off():
    with jax.disable_jit():
        assert gg.checked(jax.jit(lambda x: x if x > 0 else -x))(jnp.float32(-2)) == 2


def test_a_jitted_step_needs_no_implicit_transfer():
    step, x = gg.checked(jax.jit(jnp.sqrt)), jnp.asarray(GOOD)
    with jax.transfer_guard("disallow"):
        result = step(x)
    assert result.tolist() == [1, 2]


@pytest.mark.slow
@each_form
def test_an_empty_array_beside_a_key(grad):
    def loss(w, empty, key):
        return root_loss(w) * jax.random.uniform(key) + jnp.sum(empty)

    rest = jnp.zeros((0, 2)), jax.random.key(0)
    assert_same(jax.jit(grad(loss))(GOOD, *rest), jax.jit(jax.grad(loss))(GOOD, *rest))
    assert blames(first_finding(jax.jit(grad(loss)), BAD, *rest))


def with_key_reuse_checked(grad):
    with jax.debug_key_reuse(True):
        return jax.jit(grad(lambda w, key: jnp.sum(w * jax.random.normal(key, (2,)))))(GOOD, jax.random.key(0))


TRANSFORMS = {
    "linear_transpose": lambda grad: jax.linear_transpose(grad(square), GOOD)(GOOD),
    "linear_transpose of jit": lambda grad: jax.linear_transpose(jax.jit(grad(square)), GOOD)(GOOD),
    "gmres": lambda grad: jax.jit(lambda b: jax.scipy.sparse.linalg.gmres(grad(square), b)[0])(GOOD),
    "jet": lambda grad: jet(grad(lambda w: jnp.sum(jnp.exp(w))), (GOOD,), ((GOOD, GOOD),)),
    "key reuse": with_key_reuse_checked,
    "empty vmap": lambda grad: jax.jit(jax.vmap(grad(square)))(jnp.zeros((0, 3))),
}


@each_form
@pytest.mark.parametrize("name", TRANSFORMS)
def test_other_transformations(name, grad):
    gg.testing.assert_close(TRANSFORMS[name](grad), TRANSFORMS[name](jax.grad))


def test_other_transformations_of_a_function_that_is_not_differentiated():
    assert_same(jax.linear_transpose(gg.checked(jnp.cumsum), GOOD)(GOOD), (jnp.array([5.0, 4.0]),))
    assert_same(*(jet(f, (GOOD,), ((GOOD,),)) for f in (gg.checked(jnp.exp), jnp.exp)))
    assert jax.grad(lambda x: jax.vmap(gg.checked(square))(x).sum())(jnp.zeros((0, 3))).shape == (0, 3)


def test_an_export_leaves_out_the_callback_and_says_so():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)
    with pytest.warns(gg.GradientWarning, match="checks are left out"):
        exported = jax.export.export(jax.jit(gg.checked_grad(root_loss)))(shape)
    assert exported.call(GOOD).tolist() == [0.5, 0.25]
    with warnings.catch_warnings(record=True) as caught:
        exported = jax.export.export(jax.jit(gg.checked_grad(root_loss, on_fault="status")))(shape)
    assert exported.call(BAD)[1].failed() == ["x"] and not caught


@eager_and_jit
def test_allow_int(wrap):
    loss, params = lambda p: root_loss(p["w"] * p["n"]), {"w": GOOD, "n": jnp.int32(4)}
    ours, theirs = (wrap(grad(loss, allow_int=True))(params) for grad in (gg.checked_grad, jax.grad))
    assert ours["n"].dtype == theirs["n"].dtype == jax.dtypes.float0 and (ours["w"] == theirs["w"]).all()
    assert blames(first_finding(wrap(gg.checked_grad(loss, allow_int=True)), {**params, "w": BAD}))


@eager_and_jit
def test_holomorphic(wrap):
    def loss(z):
        return jnp.sum(jnp.log(z)), z[0]  # culprit

    z = jnp.array([1 + 2j, 3j])
    assert_same(*(wrap(f(loss, 0, True, True))(z) for f in (gg.checked_value_and_grad, jax.value_and_grad)))
    assert blames(first_finding(wrap(gg.checked_grad(loss, has_aux=True, holomorphic=True)), z * 0))
    with pytest.raises(TypeError, match="complex inputs"):
        gg.checked_grad(loss, holomorphic=True)(GOOD)


class Scale(eqx.Module):
    w: jax.Array

    def __call__(self, x):
        return root_loss(self.w * x)


@dataclasses.dataclass(slots=True)
class Slotted:
    w: jax.Array

    def apply(self, x):
        return root_loss(self.w * x)


def through_a_helper(w):
    params = {"layers": [(w, None)]}
    scaled = lambda x: params["layers"][0][0] * x
    return lambda x: root_loss(scaled(x))


CLOSURES = {
    "variable": lambda w: lambda x: root_loss(w * x),
    "helper": through_a_helper,
    "partial": lambda w: functools.partial(lambda w, x: root_loss(w * x), w),
    "module": Scale,
    "method": lambda w: Slotted(w).apply,
}


@pytest.mark.parametrize("name", CLOSURES)
def test_the_gradient_of_a_closed_over_value_is_watched_eagerly(name):
    def loss(w):
        return gg.checked(CLOSURES[name](w))(jnp.ones(2))

    assert_same(jax.grad(loss)(GOOD), jax.grad(root_loss)(GOOD))
    finding = first_finding(jax.grad(loss), BAD)
    assert blames(finding) and finding.phase == "backward" and len(finding.leaves) == 1


def test_a_closure_keeps_its_side_effects_and_its_values():
    ended = []
    jax.grad(lambda w: ended.append(w) or w)(1.0)

    def loss(w):
        kept, total = {"w": w}, w

        def part(x):
            nonlocal total
            total = total * 2
            kept["square"] = kept["w"] ** 2
            return x * len(ended)

        result = gg.checked(part)(w)
        assert kept["w"] is w
        return result + total + kept["square"]

    assert jax.grad(loss)(3.0) == 1 + 2 + 6


class KeyStream:
    def __init__(self, key):
        self.key = key

    def __next__(self):
        self.key, key = jax.random.split(self.key)
        return key


@pytest.mark.parametrize("grad", [*FORMS.values(), lambda f: jax.grad(gg.stabilize(f))], ids=[*FORMS, "stabilize"])
@eager_and_jit
def test_what_a_loss_stores_elsewhere_is_kept(grad, wrap):
    def step(grad, w, x, key):
        keys, state, seen = KeyStream(key), {"mean": x, "same": x}, []

        def loss(w, state):
            assert state["mean"] is state["same"]
            state["mean"] = 0.9 * state["mean"] + jax.random.normal(next(keys), x.shape)
            seen.append((x.sum(), "sum"))
            return root_loss(w * x)

        return grad(loss)(w, state), state, seen[0][0], jax.random.normal(next(keys))

    ours, theirs = (wrap(functools.partial(step, form)) for form in (grad, jax.grad))
    with jax.checking_leaks():
        gg.testing.assert_close(ours(GOOD, GOOD, jax.random.key(0)), theirs(GOOD, GOOD, jax.random.key(0)))


@eager_and_jit
def test_an_output_without_a_derivative_gets_none(wrap):
    def loss(w, x):
        value, limit = gg.checked(lambda w, x: (square(w), x + 1))(w, x)
        return value * jax.lax.while_loop(lambda y: y < 10, lambda y: 2 * y, limit)

    assert wrap(jax.grad(loss))(GOOD, jnp.float32(1)).tolist() == [32, 128]


def test_a_result_that_is_no_pytree():
    step = jax.jit(lambda w: gg.checked(lambda w: Slotted(2 * w))(w).w)
    assert step(GOOD).tolist() == [2, 8]


@pytest.mark.slow
def test_fast_math_hides_no_nan():
    code = """
import jax, jax.numpy as jnp, optax, gradguard as gg
x, optimizer = jnp.ones(5000).at[7].set(jnp.nan), gg.guard(optax.sgd(0.1))
for allow_inf in (False, True):
    assert not jax.jit(gg.checked(lambda x: 2 * x, on_fault="status", allow_inf=allow_inf))(x)[1].ok
assert jax.jit(optimizer.update)(x, optimizer.init(x))[1].skipped == 1
"""
    run = python("-c", code, XLA_FLAGS="--xla_cpu_enable_fast_math=true")
    assert run.returncode == 0, run.stderr


@pytest.mark.slow
def test_a_sharded_step_hits_the_persistent_cache(tmp_path):
    code = """
import jax, jax.numpy as jnp, gradguard as gg
w = jax.device_put(jnp.ones(8), jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d")))
def train_step(w): return gg.checked_grad(lambda w: jnp.sqrt(w).sum())(w)
jax.jit(train_step)(w).block_until_ready()
"""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for _ in range(2):
        assert python("-c", code, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu", **cache).returncode == 0
    stores_callbacks = jax.__version_info__ >= (0, 11)
    assert len(list(tmp_path.glob("jit_train_step*cache"))) == stores_callbacks


@pytest.mark.matrix
def test_a_diagnosis_in_a_later_process_compiles_nothing(tmp_path):
    code = """
import collections, jax, jax.numpy as jnp, numpy as np, gradguard as gg
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.rpartition("/")[2]]))
gg.explain(lambda w: jnp.tanh(w).sum())(np.float32([1, 2]))
print(events["compile_requests_use_cache"] - events["cache_hits"])
"""
    first, second = (python("-c", code, JAX_COMPILATION_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert int(first.stdout) > 0 == int(second.stdout)


def test_a_fault_is_located_where_the_weights_and_a_mask_are_numpy_arrays():
    loss = gg.checked(lambda w, mask: root_loss(w[mask]))
    report = report_raised_by(lambda: jax.grad(loss)(BAD, np.array([True, True])))
    assert blames(report.findings[0])


def test_the_marks_of_other_decorators_are_kept():
    class Model(nn.Module):
        @gg.checked
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(x)

    variables = jax.jit(Model().init)(jax.random.key(0), GOOD)
    assert variables["params"]["Dense_0"]["kernel"].shape == (2, 1)


def test_a_checked_step_has_the_methods_of_the_jitted_one():
    step = jax.jit(lambda w: 2 * w, donate_argnums=0)
    checked = gg.checked(gg.checked(step))
    assert checked.lower(GOOD).as_text() == step.lower(GOOD).as_text()
    assert checked.eval_shape(GOOD).shape == checked(jnp.asarray(GOOD)).shape


def test_a_status_passes_a_transfer_guard():
    step, w = gg.checked(jax.jit(lambda w: 2 * w), on_fault="status"), jnp.ones(2)
    with jax.transfer_guard("disallow"):
        _, status = step(w)
    assert status.ok

"""Flax NNX models are graphs, and are changed in place. A check must leave both as they are."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same, blames, import_nnx, report_raised_by

import gradguard as gg

nnx = import_nnx()

X = jnp.arange(8.0).reshape(4, 2)
eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])


class Shared(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = self.second = nnx.Linear(2, 2, rngs=rngs)
        self.norm = self.norm_again = nnx.BatchNorm(2, rngs=rngs)
        self.drop = self.drop_again = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        y = self.second(self.norm_again(self.norm(self.first(x)) + 3))
        self.sow(nnx.Intermediate, "y", y)
        return jnp.mean((self.drop(y) - self.drop_again(y)) ** 2)


class NoPytree(Shared, pytree=False):
    pass


def numbers(*trees):
    leaves = jax.tree.leaves([nnx.state(tree) for tree in trees])
    return [jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in leaves]


@eager_and_jit
@pytest.mark.parametrize("kind", [Shared, NoPytree])
@pytest.mark.parametrize("grad", [gg.checked_grad, lambda f: nnx.grad(gg.checked(f))], ids=["checked_grad", "checked"])
def test_shared_layers_train_as_they_do_unchecked(wrap, kind, grad):
    def train(grad):
        model = kind()
        optimizer, layer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), model.norm
        wrap(lambda model, optimizer: optimizer.update(model, grad(lambda m: m(X))(model)))(model, optimizer)
        assert model.norm is model.norm_again is layer and hasattr(model, "y")
        return numbers(model)

    gg.testing.assert_close(train(grad), train(nnx.grad))


@eager_and_jit
def test_a_model_in_two_arguments_and_in_the_result_is_one_object(wrap):
    def count(model, layer):
        assert model.norm is layer
        layer.mean[...] += 1
        return model

    model = Shared()
    assert wrap(gg.checked(count))(model, model.norm) is model and gg.checked(wrap(count))(model, model.norm) is model
    assert_same(model.norm.mean[...], jnp.full(2, 2.0))


@pytest.mark.slow
@eager_and_jit
def test_a_fault_names_the_shared_leaf_once(wrap):
    def loss(model, x):
        return jnp.sum(jnp.sqrt(model.first.bias[...])) + model(x)  # culprit

    with pytest.raises(gg.GradientError) as error:
        wrap(nnx.grad(gg.checked(loss)))(Shared(), X)
        gg.wait()
    finding = error.value.report.findings[0]
    assert blames(finding) and finding.leaves == ["model.first.bias.value"]


@eager_and_jit
def test_flax_state_changes_as_it_would_unchecked(wrap):
    def run(decorate):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        step = wrap(nnx.grad(decorate(lambda model, x: jnp.sum(model(x) ** 3))))
        grads = [step(model, jnp.arange(8.0).reshape(4, 2)) for _ in range(2)]
        return jax.tree.leaves((grads, nnx.state(model, nnx.BatchStat)))

    for ours, theirs in zip(run(gg.checked), run(lambda f: f), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@eager_and_jit
@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.__call__], ids=["module", "method"])
def test_a_checked_module_changes_its_own_state(part, wrap):
    def run(check):
        model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
        grads = wrap(nnx.grad(lambda model: jnp.sum(check(part(model))(X) ** 3)))(model)
        return jax.tree.leaves((grads, nnx.state(model)))

    np.testing.assert_allclose(run(gg.checked), run(lambda f: f), atol=1e-6)


def schedule(count):
    return 1e-2 * jnp.sqrt(1 - count / 1.5)  # culprit


@pytest.mark.parametrize(
    "check",
    [
        lambda step: gg.checked(nnx.jit(step, donate_argnums=(0, 1))),
        pytest.param(lambda step: nnx.jit(gg.checked(step)), marks=pytest.mark.slow),
    ],
    ids=["around jit", "inside jit"],
)
def test_a_nan_that_is_written_in_place_fails_its_own_step(check):
    @check
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(X) ** 2))(model))

    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(schedule), wrt=nnx.Param)
    step(model, optimizer), step(model, optimizer), gg.wait()
    finding = report_raised_by(lambda: step(model, optimizer)).findings[0]
    assert blames(finding) and finding.leaves == ["model.bias", "model.kernel"]


class Best(nnx.Module):
    def __init__(self):
        self.top, self.unset = nnx.Variable(jnp.full(3, -jnp.inf)), nnx.Variable(jnp.full(2, jnp.nan))
        self.lowest, self.total = nnx.Variable(float("inf")), nnx.Variable(jnp.ones(()))

    def __call__(self, x):
        self.top[...] = jnp.roll(self.top[...], 1).at[0].set(x)
        self.unset[...] = self.unset[...].at[0].set(x)
        nnx.update(self, {"lowest": jnp.maximum(jax.tree.leaves(self.lowest)[0], x)})
        self.total[...] /= x
        self.sow(nnx.Intermediate, "masked", jnp.where(X > 3, X, -jnp.inf))


@eager_and_jit
def test_a_variable_fails_only_if_it_gets_worse(wrap):
    def failed(x, **options):
        step = wrap(gg.checked(lambda model, x: model(x), on_fault="status", **options))
        return step(Best(), jnp.float32(x))[1].failed()

    assert failed(2) == failed(0, allow_inf="total") == []
    assert failed(0) == ["model.total"]
    assert sorted(failed(np.nan)) == ["model.lowest", "model.top", "model.total"]


@pytest.mark.slow
def test_batch_statistics_are_watched_beside_a_finite_loss():
    def loss(model, x):
        model.mean[...] = jnp.log(x.min(0) - 1)  # culprit
        return jnp.sum(model.scale[...] * x)

    step = nnx.jit(nnx.grad(gg.checked(loss)))
    finding = report_raised_by(lambda: step(nnx.BatchNorm(2, rngs=nnx.Rngs(0)), X)).findings[0]
    assert blames(finding) and finding.leaves == ["model.mean"]

"""What Equinox's transforms return under `gradguard run` is still a module, and still finds a fault."""

import copy
import inspect
import pickle

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import BAD, GOOD, assert_same, blames, report_raised_by, root_loss


class Root(eqx.Module):
    shift: jax.Array

    def __call__(self, x):
        return jnp.sqrt(x - self.shift).sum()  # culprit


class Outer(eqx.Module):
    inner: eqx.Module


def model(shift=0.0):
    return Root(jnp.full(2, shift))


def test_a_jitted_module_trains(either):
    loss = lambda outer: outer.inner(GOOD)
    outer = Outer(eqx.filter_jit(model()))
    grads = eqx.filter_jit(eqx.filter_grad(loss))(outer)
    assert_same(jax.tree.leaves(grads), jax.tree.leaves(eqx.filter_grad(loss)(Outer(model()))))
    assert eqx.apply_updates(outer, grads).inner.__wrapped__.shift.tolist() == [-0.5, -0.25]


@pytest.mark.parametrize("name", ["filter_jit", "filter_grad", "filter_value_and_grad"])
def test_a_transformed_module_is_a_pytree(either, tmp_path, name):
    transform = getattr(eqx, name)
    zero, other = transform(model()), transform(model(-5.0))
    assert isinstance(zero, eqx.Module) and jax.tree.structure(zero) == jax.tree.structure(other)
    assert isinstance(zero.__wrapped__, Root) and "gradguard" not in repr(zero)
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", other)
    for same in (
        eqx.tree_deserialise_leaves(tmp_path / "model.eqx", zero),
        eqx.tree_at(lambda f: f.__wrapped__.shift, zero, jnp.full(2, -5.0)),
        copy.copy(other),
    ):
        assert_same(same(GOOD), other(GOOD))


@pytest.mark.parametrize("name", ["filter_jit", "filter_grad"])
def test_a_transformed_function(either, name):
    transform = getattr(eqx, name)
    f = transform(root_loss)
    assert f.__wrapped__ is root_loss and f.__name__ == "root_loss" and list(inspect.signature(f).parameters) == ["x"]
    assert f == transform(root_loss)
    assert_same(copy.deepcopy(f)(GOOD), f(GOOD))
    saved = cloudpickle.dumps(f)
    assert b"gradguard._" not in saved
    assert_same(pickle.loads(saved)(GOOD), f(GOOD))


def test_transforms_that_are_made_again_hit_the_cache(either):
    traces = []
    loss = lambda x: traces.append(x) or x.sum()
    for _ in range(2):
        eqx.filter_jit(eqx.filter_grad(loss))(GOOD)
    assert len(traces) == 1


def test_a_jitted_function_as_a_static_argument(either):
    traces = []
    apply = jax.jit(lambda f, x: traces.append(x) or f(x), static_argnums=0)
    assert apply(eqx.filter_jit(root_loss), GOOD) == apply(eqx.filter_jit(root_loss), GOOD) == 3
    assert len(traces) == 1


def test_the_gradient_of_a_jitted_module_that_was_updated(either):
    loss = jax.tree.map(lambda leaf: leaf, eqx.filter_jit(model()))
    assert jax.grad(loss)(GOOD).tolist() == [0.5, 0.25]


def test_methods_options_and_donation(either):
    class Model(eqx.Module):
        w: jax.Array

        @eqx.filter_jit(donate="all-except-first")
        def scale(self, x):
            return self.w * x

        @eqx.filter_value_and_grad(has_aux=True)
        def loss(self):
            return self.w**2, None

    scaler, x = Model(jnp.array(3.0)), jnp.ones(2)
    assert scaler.scale(x).tolist() == [3, 3] and x.is_deleted() and scaler.loss()[1].w == 6
    assert eqx.filter_jit(root_loss).lower(GOOD).compile()(GOOD) == 3


FAULTY = {
    "jit": lambda: eqx.filter_jit(model(2.0))(GOOD),
    "donated": lambda: eqx.filter_jit(donate="all")(lambda f, x: f(x))(model(2.0), jnp.array(GOOD)),
    "donated module": lambda: eqx.filter_jit(model(2.0), donate="all")(jnp.array(GOOD)),
    "updated": lambda: eqx.tree_at(lambda f: f.__wrapped__.shift, eqx.filter_jit(model()), jnp.full(2, 2.0))(GOOD),
    "copy": lambda: copy.deepcopy(eqx.filter_jit(root_loss))(-GOOD),
    "grad": lambda: eqx.filter_grad(root_loss)(BAD),
    "grad of a module": lambda: eqx.filter_value_and_grad(model())(BAD),
    "grad of a jitted module": lambda: eqx.filter_grad(lambda f: f(BAD))(eqx.filter_jit(model())),
    "jit of grad": lambda: eqx.filter_jit(eqx.filter_grad(root_loss))(BAD),
}


@pytest.mark.parametrize("form", FAULTY)
def test_a_fault_is_found(patched, form):
    assert blames(report_raised_by(FAULTY[form]).findings[0])


def test_the_gradient_of_a_jitted_custom_function(either):
    square = eqx.filter_custom_vjp(lambda x: x**2)
    square.def_fwd(lambda perturbed, x: (x**2, None))
    square.def_bwd(lambda residual, g, perturbed, x: 2 * x * g)
    assert eqx.filter_grad(eqx.filter_jit(square))(jnp.array(3.0)) == 6

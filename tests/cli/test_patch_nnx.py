"""Flax NNX's transforms under `gradguard run` change the same objects, and still find a fault."""

import copy
import inspect
from importlib.metadata import version

import jax
import jax.numpy as jnp
import pytest
from support import BAD, GOOD, blames, import_nnx, report_raised_by

from gradguard._jax.versions import release

nnx = import_nnx()


class Model(nnx.Module):
    def __init__(self):
        self.w, self.calls = nnx.Param(jnp.ones(2)), nnx.BatchStat(jnp.zeros(()))


def loss(model, x):
    model.calls[...] += 1
    return jnp.sqrt(model.w * x).sum()  # culprit


def test_a_jitted_function(either):
    f, model = nnx.jit(loss), Model()
    assert f.__wrapped__ is loss and inspect.signature(f) == inspect.signature(loss)
    assert f(model, GOOD) == f.lower(model, GOOD).compile()(model, GOOD) == copy.deepcopy(f)(model, GOOD) == 3
    assert f.eval_shape(model, GOOD).shape == () and model.calls[...] == 3


def test_a_method_with_options(either):
    class Counter(Model):
        @nnx.jit(static_argnames="times")
        def count(self, times):
            self.calls[...] += len(times)
            return self

    counter = Counter()
    assert counter.count(times="abc") is counter and counter.calls[...] == 3


def test_cached_partial(either):
    if release(version("flax")) < (0, 12, 1):
        pytest.skip("this Flax fails by itself on nnx.grad inside cached_partial")
    traces, model = [], Model()
    step = nnx.cached_partial(nnx.jit(lambda model, x: traces.append(x) or nnx.grad(loss)(model, x)), model)
    step(GOOD), step(GOOD)
    assert (model.calls[...], len(traces)) == (2, 1)


def test_gradient_options(either):
    model = Model()
    statistic = nnx.grad(lambda model: 2 * model.calls[...], argnums=nnx.DiffState(0, nnx.BatchStat))(model)
    assert jax.tree.leaves(statistic) == [2]
    (value, aux), _ = nnx.value_and_grad(has_aux=True)(lambda model: (loss(model, GOOD), model))(model)
    assert value == 3 and aux is model and model.calls[...] == 1


FAULTY = {
    "jit": lambda: nnx.jit(loss)(Model(), -GOOD),
    "donated": lambda: nnx.jit(donate_argnums=0)(loss)(Model(), -GOOD),
    "cached_partial": lambda: nnx.cached_partial(nnx.jit(loss), Model())(-GOOD),
    "DiffState": lambda: nnx.grad(loss, argnums=nnx.DiffState(0, nnx.Param))(Model(), BAD),
    "jit of grad": lambda: nnx.jit(nnx.value_and_grad(loss))(Model(), BAD),
}


@pytest.mark.parametrize("form", FAULTY)
def test_a_fault_is_found(patched, form):
    assert blames(report_raised_by(FAULTY[form]).findings[0])

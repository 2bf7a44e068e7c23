"""What JAX's transforms return under `gradguard run` is as good as the real thing, and still finds a fault."""

import collections
import copy
import functools
import inspect
import pickle
import weakref

import cloudpickle
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from differential.observe import compilations
from support import BAD, GOOD, blames, report_raised_by, root_loss

import gradguard as gg

JIT_MAKES_DECORATORS = jax.__version_info__ >= (0, 8, 1)


def scale(x, factor=2):
    """Changes the scale."""
    return x * factor


def root(x):
    return jnp.sqrt(x - 1)  # culprit


def test_a_jitted_function_has_its_stages(either):
    f, x = jax.jit(scale, static_argnums=1), jnp.ones(2)
    assert isinstance(f, jax.stages.Wrapped)
    assert jax.export.export(f)(x, 3).call(x).tolist() == [3, 3]
    assert f.lower(x, 3).compile()(x).tolist() == f.trace(x, 3).lower().compile()(x).tolist() == [3, 3]
    assert f.eval_shape(x, 3).shape == (2,)
    assert jax.eval_shape(jax.jit(lambda n: jnp.zeros(n), static_argnums=0), 3).shape == (3,)


def test_a_gradient_exports(either):
    exported = jax.export.export(jax.jit(jax.grad(root_loss)))(GOOD)
    assert exported.call(GOOD).tolist() == [0.5, 0.25]


def test_an_export_leaves_the_check_in_the_function(patched):
    step = jax.jit(jax.grad(root_loss))
    jax.export.export(step)(GOOD)
    with pytest.raises(gg.GradientError):
        step(BAD)


@pytest.mark.parametrize("name", ["jit", "pmap", "grad", "value_and_grad"])
def test_a_transformed_function_describes_the_original(either, name):
    f = getattr(jax, name)(scale)
    assert f.__wrapped__ is scale and inspect.signature(f) == inspect.signature(scale)
    assert (f.__name__, f.__module__) == ("scale", scale.__module__) and "scale" in f.__doc__
    assert "gradguard" not in repr(f) and "_plain" not in dir(f)
    f.note = 1
    assert vars(f)["note"] == 1


def test_the_cache_of_a_jitted_function(either):
    traces = []
    body = lambda x: traces.append(x) or x + 1
    f = jax.jit(body)
    f(GOOD), f(GOOD), jax.jit(body)(GOOD), jax.jit(f)(GOOD)
    assert (len(traces), f._cache_size()) == (1, 1)
    f.clear_cache()
    assert f._cache_size() == 0
    f(GOOD)
    assert len(traces) == 2


def test_a_function_that_is_jitted_twice_compiles_once(either):
    def body(x, factor):
        return x * factor

    with compilations() as names:
        jax.jit(body)(GOOD, 2.0), jax.jit(body)(GOOD, 3.0)
    assert names.count("jit(body)") == 1


@pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="older JAX has another cache of traces while it lowers")
def test_a_jitted_loss_is_traced_once(either):
    traces = []
    loss = jax.jit(lambda x: traces.append(x) or x.sum())
    jax.grad(loss)(GOOD), jax.grad(loss)(GOOD), jax.jit(jax.grad(loss))(GOOD)
    assert len(traces) == 1


def test_a_jitted_function_as_a_static_argument(either):
    traces = []
    apply, f = jax.jit(lambda f, x: traces.append(x) or f(x), static_argnums=0), jax.jit(scale)
    assert apply(f, 1.0) == apply(f, 1.0) == 2 and len(traces) == 1
    assert f == f and f != jax.jit(scale) and {f: 1}[f] == 1 and jax.tree.leaves(f) == [f]


def test_an_unused_jitted_function_is_freed(either):
    f = jax.jit(lambda x: x + 1)
    reference = weakref.ref(f)
    assert reference()(1) == 2
    del f
    assert reference() is None


@pytest.mark.parametrize("name", ["jit", "grad"])
def test_copies_and_pickles(either, name):
    f = getattr(jax, name)(lambda x: (x * x).sum())
    saved = cloudpickle.dumps(f)
    for other in (copy.copy(f), copy.deepcopy(f), pickle.loads(saved)):
        assert other(GOOD).tolist() == f(GOOD).tolist()


def test_a_pickle_needs_no_gradguard(either):
    assert b"gradguard._" not in cloudpickle.dumps([jax.jit(lambda x: x), jax.jit, jax.grad])
    assert pickle.loads(pickle.dumps(jax.jit)) is jax.jit


def test_methods(either):
    class Model:
        @functools.partial(jax.jit, static_argnums=0)
        def double(self, x):
            return 2 * x

        @staticmethod
        @jax.jit
        def triple(x):
            return 3 * x

    model = Model()
    assert model.double(1.0) == Model.double(model, 1.0) == 2 and model.triple(1.0) == 3
    assert model.double == model.double and model.double.__self__ is model and model.double.__name__ == "double"
    assert list(inspect.signature(model.double).parameters) == ["x"]
    assert model.double.lower(model, 1.0).compile()(1.0) == 2


@pytest.mark.parametrize(
    "options", [{"static_argnums": 1, "donate_argnums": 0}, {"static_argnames": "self", "donate_argnames": "x"}]
)
def test_static_and_donated_arguments(either, options):
    def repeat(x, self):
        return sum(x for _ in self)

    forms = [jax.jit(repeat, **options), functools.partial(jax.jit, **options)(repeat)]
    if JIT_MAKES_DECORATORS:
        forms.append(jax.jit(**options)(repeat))
    for f in forms:
        first, second = jnp.ones(2), jnp.ones(2)
        assert f(first, "abc").tolist() == f(self=(1, 2, 3), x=second).tolist() == [3, 3]
        assert first.is_deleted() and second.is_deleted()


def test_a_numpy_number_as_a_static_argument(either):
    assert jax.jit(lambda n: jnp.ones(n), static_argnums=0)(np.int64(2)).tolist() == [1, 1]


def test_the_body_runs_once_a_call_with_jit_disabled(either):
    runs = []
    with jax.disable_jit():
        assert jax.jit(lambda x: runs.append(x) or (x if x > 0 else -x))(jnp.array(-2.0)) == 2
    assert len(runs) == 1


def test_gradient_options(either):
    assert jax.grad(lambda z: z * z, holomorphic=True)(1j) == 2j
    assert jax.grad(lambda n: n * 2.0, allow_int=True)(jnp.int32(1)).dtype == jax.dtypes.float0
    assert jax.grad(fun=scale, argnums=1)(3.0, 2.0) == jax.grad(scale, 1)(3.0, 2.0) == 3
    assert jax.value_and_grad(lambda x: 1.0)(2.0) == (1, 0)


@pytest.mark.parametrize("loss", [lambda x: 1.0, lambda x: x], ids=["Python number", "array"])
def test_aux_may_be_nan(either, loss):
    _, aux = jax.grad(lambda x: (loss(x), jnp.log(-x)), has_aux=True)(2.0)
    assert jnp.isnan(aux)


def test_mistakes_get_the_same_errors(either):
    with pytest.raises(TypeError, match="Expected a callable"):
        jax.jit(3)
    with pytest.raises(TypeError, match="unexpected keyword"):
        jax.jit(static=1)
    with pytest.raises(TypeError, match="scalar-output"):
        jax.grad(scale)(GOOD)


Pair = collections.namedtuple("Pair", "loss aux")
FAULTY = {
    "jit": lambda: jax.jit(root)(BAD),
    "decorator": lambda: jax.jit(donate_argnames="x")(root)(x=jnp.array(BAD)),
    "partial": lambda: functools.partial(jax.jit, keep_unused=True)(root)(BAD),
    "inline": lambda: jax.jit(root, inline=True)(BAD),
    "copy": lambda: copy.deepcopy(jax.jit(root))(BAD),
    "method": lambda: type("Model", (), {"f": jax.jit(lambda self, x: root(x), static_argnums=0)})().f(BAD),
    "pmap": lambda: jax.pmap(root)(BAD[None]),
    "grad": lambda: jax.grad(fun=root_loss)(BAD),
    "grad of jit": lambda: jax.grad(jax.jit(root_loss))(BAD),
    "namedtuple": lambda: jax.grad(lambda x: Pair(root(x).sum(), x), has_aux=True)(BAD),
    "compiled": lambda: jax.jit(jax.grad(root_loss)).lower(BAD).compile()(BAD),
}


@pytest.mark.parametrize("form", FAULTY)
def test_a_fault_is_found(patched, form):
    if form == "inline" and jax.__version_info__ < (0, 12, 1):
        pytest.skip("this JAX credits an inlined function's operations to its caller")
    if form == "decorator" and not JIT_MAKES_DECORATORS:
        pytest.skip("jax.jit(**options) needs jax 0.8.1")
    assert blames(report_raised_by(FAULTY[form]).findings[0])

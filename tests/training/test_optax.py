"""The guard and the monitor go wherever optax's own transformations go, and change no number."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradguard as gg

PARAMS = {"w": jnp.array([1.0, -2.0, 3.0]), "b": jnp.float32(0.5)}
WRAPPERS = {
    "guard": lambda inner: gg.guard(inner, max_norm=1e6, spike=1e6),
    "monitor": lambda inner: gg.monitor(inner, every=2),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
both = lambda inner: WRAPPERS["monitor"](WRAPPERS["guard"](inner))
ADAM = optax.adam(0.1)
PLACES = {
    "around lookahead": lambda wrap: wrap(optax.lookahead(ADAM, 2, 0.5)),
    "in lookahead": lambda wrap: optax.lookahead(wrap(ADAM), 2, 0.5, reset_state=True),
    "around MultiSteps": lambda wrap: wrap(optax.MultiSteps(ADAM, 2)),
    "in MultiSteps": lambda wrap: optax.MultiSteps(wrap(ADAM), 2),
    "in masked": lambda wrap: optax.masked(wrap(ADAM), {"w": True, "b": False}),
    "all masked": lambda wrap: optax.masked(wrap(ADAM), {"w": False, "b": False}),
    "in partition": lambda wrap: optax.partition({0: wrap(ADAM), 1: wrap(optax.sgd(0.1))}, {"w": 0, "b": 1}),
    "in chain": lambda wrap: optax.chain(optax.clip(1), wrap(optax.scale_by_adam()), optax.scale(-0.1)),
    "injected": lambda wrap: optax.inject_hyperparams(lambda rate: wrap(optax.adam(rate)))(0.1),
    "lbfgs": lambda wrap: wrap(optax.lbfgs()),
    "key in the state": lambda wrap: wrap(optax.noisy_sgd(0.01, key=jax.random.key(0))),
    "bfloat16 moments": lambda wrap: wrap(optax.adam(0.1, mu_dtype=jnp.bfloat16)),
}


def loss(params):
    return sum(jnp.sum(x**4) for x in jax.tree.leaves(params))


def train(optimizer, params):
    def step(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(getattr(params, "fast", params))
        extra = {"value": value, "grad": grads, "value_fn": loss} if takes_extra else {}
        updates, state = optimizer.update(grads, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    takes_extra = isinstance(optimizer, optax.GradientTransformationExtraArgs)
    return jax.lax.scan(step, (params, optimizer.init(params)), length=4)[0][0]


def assert_close(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, strict=True), ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
def test_the_numbers_are_optaxs(place):
    params = optax.LookaheadParams.init_synced(PARAMS) if "lookahead" in place else PARAMS
    assert_close(train(PLACES[place](both), params), train(PLACES[place](lambda inner: inner), params))


@pytest.mark.slow
def test_vmap():
    batch = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), PARAMS)
    assert_close(jax.vmap(lambda p: train(both(ADAM), p))(batch), jax.vmap(lambda p: train(ADAM, p))(batch))


@pytest.mark.slow
@pytest.mark.parametrize("compile", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_every_option_can_be_injected(compile):
    records = []

    def make(max_norm, spike, max_skips, every):
        guarded = gg.guard(optax.sgd(1.0), max_norm=max_norm, spike=spike, max_skips=max_skips)
        return gg.monitor(guarded, records.append, every=every)

    optimizer, w = optax.inject_hyperparams(make)(1.0, 10.0, 2, 3), jnp.array([3.0, 4.0])
    state, update = compile(optimizer.init)(w), compile(optimizer.update)
    for max_norm in (1.0, 1.0, 1.0, 2.0):
        state.hyperparams["max_norm"] = jnp.float32(max_norm)
        updates, state = update(w, state, w)
        np.testing.assert_allclose(updates, -max_norm * w / 5, rtol=1e-6)
    with pytest.raises(gg.GradientError, match="2 steps in a row"):
        for _ in range(2):
            _, state = update(w * jnp.nan, state, w)
        gg.wait()
    assert [record["step"] for record in records] == [0, 3]


def test_bad_options_are_still_refused():
    for every in (0, 1.5, "3", None, jnp.int32(-1)):
        with pytest.raises(ValueError, match="every"):
            gg.monitor(ADAM, every=every)
    with pytest.raises(ValueError, match="max_norm"):
        gg.guard(ADAM, max_norm=jnp.float32(0))


def test_lookaheads_ratio_is_that_of_the_fast_parameters():
    records, params = [], optax.LookaheadParams(fast={"w": jnp.ones(2)}, slow={"w": jnp.full(2, 9.0)})
    optimizer = gg.monitor(optax.lookahead(optax.sgd(0.1), 5, 0.5), records.append)
    optimizer.update(params.fast, optimizer.init(params), params)
    assert records[0]["update_ratio/w"] == pytest.approx(0.1)


ODD_TREES = {
    "nothing": {},
    "none": None,
    "empty": {"w": jnp.ones(2), "empty": jnp.ones((0, 3)), "none": None},
    "integers": {"w": jnp.ones(2), "count": jnp.arange(2), "no slope": np.zeros(2, jax.dtypes.float0)},
    "mixed": [jnp.ones(2, jnp.bfloat16), jnp.ones(2, jnp.complex64), 2.0],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("compile", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("tree", ODD_TREES.values(), ids=ODD_TREES)
def test_odd_leaves_pass_through(tree, compile):
    optimizer = both(optax.identity())
    state, update = optimizer.init(tree), compile(optimizer.update)
    for _ in range(5):
        updates, state = update(tree, state, tree)
    gg.wait()
    assert eqx.tree_equal(jax.tree.map(np.shape, updates), jax.tree.map(np.shape, tree))
    for ours, theirs in zip(jax.tree.leaves(updates), jax.tree.leaves(tree)):
        assert ours is theirs or ours.dtype == jax.dtypes.float0 or (ours == theirs).all()


@each_wrapper
def test_a_donated_bfloat16_state_compiles_once(wrap):
    optimizer, params, traces = wrap(ADAM), jnp.ones(3, jnp.bfloat16), []

    def update(grads, state):
        traces.append(None)
        return optimizer.update(grads, state, params)[1]

    step, state = jax.jit(update, donate_argnums=1), optimizer.init(params)
    for scale in (1.0, np.nan, 1.0):
        state = step(params * scale, state)
    assert len(traces) == 1 and state.inner[0].mu.dtype == jnp.bfloat16


def test_a_state_has_the_dtypes_that_the_optimizer_gives_it():
    inner = optax.GradientTransformation(lambda params: jnp.zeros(2), lambda g, state, params: (g, g))
    optimizer, grads = gg.guard(inner), jnp.ones(2, jnp.bfloat16)
    assert jax.jit(optimizer.update)(grads, optimizer.init(grads))[1].inner.dtype == jnp.bfloat16


def test_a_state_may_hold_text_and_infinities_on_purpose():
    start = {"name": "mine", "best": jnp.full(5, jnp.inf), "total": 0}

    def update(grads, state, params):
        return grads, {"name": "mine", "best": state["best"].at[0].min(1.0), "total": state["total"] + grads.sum()}

    optimizer = gg.guard(optax.GradientTransformation(lambda params: start, update))
    _, state = eqx.filter_jit(optimizer.update)(jnp.ones(2), optimizer.init(jnp.ones(2)))
    assert (state.skipped, state.inner["name"], state.inner["total"]) == (0, "mine", 2)


@pytest.mark.slow
def test_an_equinox_model():
    params = eqx.filter(eqx.nn.MLP(2, 1, 2, 1, key=jax.random.key(0)), eqx.is_array)
    assert_close(train(both(ADAM), params), train(ADAM, params))


@each_wrapper
def test_a_jitted_step_may_close_over_the_state(wrap):
    optimizer = wrap(optax.sgd(1.0))
    state = optimizer.init(PARAMS)
    assert jax.jit(lambda grads: optimizer.update(grads, state)[0])(PARAMS)["b"] == -0.5


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, lambda f: jax.jit(jax.vmap(f))], ids=["jit", "vmap", "both"])
@each_wrapper
def test_a_newer_state_is_refused_when_traced(wrap, transform):
    optimizer, grads = wrap(optax.sgd(0.1)), jnp.ones((2, 3))
    init = optimizer.init if transform is jax.jit else jax.vmap(optimizer.init)
    _, state = transform(optimizer.update)(grads, init(grads))  # so that the monitor's next step isn't a recorded one
    with pytest.raises(ValueError, match="version 9"):
        transform(optimizer.update)(grads, state._replace(version=9 * state.version))
        gg.wait()


@each_wrapper
def test_the_number_of_callbacks_does_not_grow_with_the_leaves(wrap):
    optimizer = wrap(ADAM)
    text = jax.jit(optimizer.update).lower(PARAMS, optimizer.init(PARAMS)).as_text()
    expected = 2 if wrap is WRAPPERS["guard"] else 1  # a guard logs skips, and reports faults
    assert text.count(f"python_{jax.default_backend()}_callback") == expected


def test_without_a_callback_a_newer_state_is_refused_when_it_is_read():
    optimizer = gg.guard(ADAM, on_fault="status")
    _, state = jax.jit(optimizer.update)(PARAMS, optimizer.init(PARAMS)._replace(version=jnp.int32(9)))
    with pytest.raises(ValueError, match="version 9"):
        _ = state.reason

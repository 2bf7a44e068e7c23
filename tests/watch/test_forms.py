"""The ways in which people write a train step. Each recovers to the very numbers of a run without the bad batch."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same, import_nnx
from watch import steps
from watch.steps import ADAM, batch, loss, new_state, origins

import gradguard as gg


def assert_recovers(step, start, call, carried=lambda state: (state,), arrays=lambda state: state):
    """`call` takes one step: it gets the function, the state, the batch and its index, and gives the new state."""

    def train(step, without=()):
        state = start()
        for index in range(20):
            if index not in without:
                state = call(step, state, batch(index, bad=[5]), index)
        return state

    reports = []
    watched = gg.watch(step, recover=True, on_fault=reports.append)
    state = watched.settle(*carried(train(watched)))
    assert_same(jax.tree.leaves(arrays(state)), jax.tree.leaves(arrays(train(step, without=[5]))))
    assert origins(reports) == [("batch", 5, [3])]
    return reports[0].findings[0]


def test_parameters_and_moments_apart_with_everything_donated():
    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def step(w, moments, x, *, scale):
        state, value = steps.plain_step({"w": w, "moments": moments}, x * scale)
        return state["w"], state["moments"], 2 * x, {"precision": jnp.nan, "loss": value}

    start = lambda: tuple(new_state().values())
    call = lambda step, state, x, index: step(*state, jnp.asarray(x), scale=1 + index / 10)[:2]
    finding = assert_recovers(step, start, call, carried=tuple)
    assert finding.input == "x" and finding.leaves[:2] == ["the loss", "w"]


@pytest.mark.slow
def test_equinox_with_the_loss_first():
    @eqx.filter_jit(donate="all")
    def step(model, x, moments):
        value, grads = eqx.filter_value_and_grad(lambda model: jnp.mean(jax.vmap(model)(x) ** 2))(model)
        updates, moments = ADAM.update(grads, moments)
        return value, eqx.apply_updates(model, updates), moments

    def start():
        model = eqx.nn.MLP(4, 1, 8, 1, activation=jnp.tanh, key=jax.random.key(0))
        return model, ADAM.init(eqx.filter(model, eqx.is_array))

    call = lambda step, state, x, index: step(state[0], x, state[1])[1:]
    finding = assert_recovers(step, start, call, tuple, lambda state: eqx.filter(state, eqx.is_array))
    assert "model.layers[0].weight" in finding.leaves


@pytest.mark.slow
def test_linen_with_batch_statistics():
    nn, train_state = pytest.importorskip("flax.linen"), pytest.importorskip("flax.training.train_state")
    model = nn.Sequential([nn.Dense(8), nn.BatchNorm(use_running_average=False), nn.Dense(1)])

    class State(train_state.TrainState):
        statistics: dict

    @jax.jit
    def step(state, x):
        def loss(params):
            y, new = state.apply_fn({"params": params, "batch_stats": state.statistics}, x, mutable="batch_stats")
            return jnp.mean((y - x[:, :1]) ** 2), new["batch_stats"]

        (value, statistics), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, statistics=statistics), value

    variables = jax.jit(model.init)(jax.random.key(0), batch(0))
    state = State.create(apply_fn=model.apply, params=variables["params"], tx=ADAM, statistics=variables["batch_stats"])
    finding = assert_recovers(step, lambda: state, lambda step, state, x, index: step(state, x)[0])
    assert "state.statistics['layers_1']['mean']" in finding.leaves


@pytest.mark.slow
@pytest.mark.parametrize("limit", [1 << 30, 4000])
def test_nnx_objects_that_change_in_place(limit, settings, recwarn):
    if limit == 4000 and jax.default_backend() != "cpu":
        pytest.skip("a GPU fuses the step that holds its state differently, which changes last bits")
    nnx = import_nnx()
    settings(max_history_bytes=limit)

    @nnx.jit
    def step(model, optimizer, x):
        value, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - x) ** 2))(model)
        optimizer.update(model, grads)
        return value

    def start():
        rngs = nnx.Rngs(0)
        tied = nnx.Linear(16, 16, rngs=rngs)
        middle = [tied, nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.2, rngs=rngs), tied]
        model = nnx.Sequential(nnx.Linear(4, 16, rngs=rngs), *middle, nnx.Linear(16, 4, rngs=rngs))
        return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)

    def call(step, state, x, index):
        step(*state, x)
        return state

    finding = assert_recovers(step, start, call, tuple, lambda state: nnx.state(state, nnx.Not(nnx.RngKey)))
    assert any(name.startswith("model.layers[2].mean") for name in finding.leaves)


def test_a_scalar_that_is_carried_and_a_key_that_is_replaced_outside():
    @jax.jit
    def step(state, average, x):
        noise = 0.01 * jax.random.normal(state["key"], x.shape)
        inner, value = steps.plain_step(state["inner"], x + noise)
        return {"inner": inner, "key": state["key"]}, value, 0.9 * average + 0.1 * value

    def call(step, state, x, index):
        return step(state[0] | {"key": jax.random.key(index)}, state[1], x)[::2]

    start = lambda: ({"inner": new_state(), "key": None}, jnp.float32(0))
    assert_recovers(step, start, call, tuple, lambda state: (state[0]["inner"], state[1]))


def test_a_loader_that_fills_one_buffer_again():
    buffer = batch(0)

    def call(step, state, x, index):
        buffer[:] = x
        return jax.block_until_ready(step(state, buffer))[0]

    assert_recovers(steps.step, new_state, call)


def test_batches_of_every_length():
    def call(step, state, x, index):
        return step(state, x[: 6 if index == 5 else 8])[0]

    assert_recovers(steps.step, new_state, call)


def test_a_replay_prints_and_records_nothing_again():
    seen = []

    @jax.jit
    def step(state, x, index):
        jax.debug.callback(lambda index: seen.append(int(index)), index)
        return steps.plain_step(state, x)

    watched, state = gg.watch(step, recover=True, on_fault=lambda report: None), new_state()
    for index in range(20):
        state, _ = watched(state, batch(index, bad=[5]), index)
    assert_same(watched.settle(state), steps.train(steps.step, 20, without=[5]))
    jax.effects_barrier()
    assert seen == list(range(20))


def test_a_step_that_is_not_jitted_and_reads_its_loss():
    def step(state, x):
        state, value = steps.step(state, x)
        return state, float(value)

    with pytest.raises(gg.GradientError, match="not rewound") as caught:
        steps.train(gg.watch(step, recover=True), 20, bad=[5])
    assert origins([caught.value.report]) == [("batch", 5, [3])]


@pytest.mark.slow
def test_the_copies_that_an_accelerator_gets(as_accelerator):
    """They are in pinned host memory, and come back as they were: free to move, and with their types."""

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x):
        inner, value = steps.plain_step(state["inner"], jnp.tile(x, (1, 128)))
        return {"inner": inner, "keys": jax.vmap(jax.random.fold_in, (0, None))(state["keys"], 1)}, value

    start = lambda: {"inner": new_state(512), "keys": jax.random.split(jax.random.key(0), 256)}

    def arrays(state):
        assert not state["inner"]["w"].committed
        return state["inner"], jax.random.key_data(state["keys"])

    call = lambda step, state, x, index: step(state, jnp.tile(x, (8, 1)).at[8:].set(0.5))[0]
    assert_recovers(step, start, call, arrays=arrays)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.complex64, jnp.float8_e4m3fn])
def test_a_nan_is_seen_in_every_dtype_and_place(dtype):
    for size, place in ((1, 0), (4099, 4098), (1 << 17, 77777)):
        reports, values = [], np.ones(size, np.float32)
        watched = gg.watch(lambda state, x: x.astype(dtype), on_fault=reports.append)
        state = watched(jnp.ones(size, dtype), -values)
        gg.wait()
        assert reports == []
        values[place] = np.nan
        watched(state, values)
        gg.wait()
        assert [report.findings[0].leaves for report in reports] == [["state"]]


def test_infinities_that_the_state_starts_with_are_no_fault_but_a_nan_there_is():
    @jax.jit
    def step(state, x):
        best = jnp.where(x[0] > 2, jnp.inf, jnp.minimum(state["best"], x[0]))
        return {"best": best, "mask": state["mask"] * x[1]}, x[0]

    watched, state = gg.watch(step), {"best": jnp.inf, "mask": jnp.array([0, -jnp.inf])}
    for x in ([1.0, 1.0], [3.0, 1.0], [1.0, 1.0]):
        state, _ = watched(state, np.float32(x))
    state, _ = watched(watched.settle(state), np.float32([1, 0]))
    with pytest.raises(gg.GradientError, match=r"Step 3: NaN in state\['mask'\]"):
        watched.settle(state)


def test_the_guard_and_the_loss_scaler_may_skip_steps_unseen():
    optimizer = gg.guard(optax.sgd(0.1))

    @jax.jit
    def step(w, moments, x, scale):
        value, grad = jax.value_and_grad(loss)(w, x)
        updates, moments = optimizer.update((grad * scale).astype(jnp.float16) / scale, moments)
        return w + updates, moments, {"loss": value, "loss_scale": scale, "grad_norm": jnp.sum(grad * scale * scale)}

    watched, state = gg.watch(step), (jnp.zeros(4), optimizer.init(jnp.zeros(4)))
    for index in range(6):
        state = watched(*state, batch(index), 1e30 if index == 2 else 8.0)[:2]
    assert watched.settle(*state)[1].skipped == 1


def test_a_part_of_the_loss_that_is_only_logged_may_be_nan():
    @jax.jit
    def step(state, x):
        state, value = steps.plain_step(state, x)
        return state, {"loss": value, "rare_class_loss": jnp.mean(x, where=x > 1e3)}

    assert_recovers(step, new_state, lambda step, state, x, index: step(state, x)[0])


def test_a_batch_with_time_in_front_of_its_examples():
    @jax.jit
    def step(state, sequences, weights):
        return steps.plain_step(state, weights[:, None] * sequences.mean(axis=0))

    def call(step, state, x, index):
        sequences = np.ones((12, *x.shape), np.float32)
        sequences[10] = x
        return step(state, sequences, np.ones(len(x), np.float32) + index / 100)[0]

    assert assert_recovers(step, new_state, call).details["origin"]["feature"]["element"][:2] == [10, 3]

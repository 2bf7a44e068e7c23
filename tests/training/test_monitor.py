import io
import subprocess
import sys
import threading
import warnings

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import GOOD, TESTS, assert_same, import_nnx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradguard as gg
from gradguard._checked.selection import Selector
from gradguard._jax.config import enable_x64
from gradguard._training.monitor.measures import checksum, floats_by_path, leaves_of
from gradguard._training.monitor.stacks import guessed_stacks
from gradguard._training.monitor.transform import _described


def train(optimizer, steps, gradient=lambda i: {"w": jnp.array([3.0, 4.0, 0.0, 0.0])}):
    params = jax.tree.map(jnp.ones_like, gradient(0))
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for i in range(steps):
        _, state = update(gradient(i), state, params)
    gg.wait()


def test_every_sink(tmp_path):
    records, screen = [], io.StringIO()
    sinks = (
        records.append,
        gg.sinks.jsonl(tmp_path / "run.jsonl"),
        gg.sinks.tensorboard(tmp_path),
        gg.sinks.terminal(screen),
    )
    train(gg.monitor(optax.sgd(0.01), *sinks, every=10), 25)
    assert [record["step"] for record in records] == [0, 10, 20]
    assert records[1] == pytest.approx(
        {"step": 10, "grad_norm": 5, "grad_norm/w": 5, "update_ratio/w": 0.025, "grad_zeros/w": 0.5}
        | {"max_grad_norm": 5, "any_nonfinite": 0}
    )
    counts = gg.sinks.read_jsonl(tmp_path / "run.jsonl")[2]["histograms"]["w"]["counts"]
    assert (counts[0], counts[22], counts[-1], sum(counts)) == (2, 1, 1, 4)
    events = EventAccumulator(str(tmp_path), {"histograms": 0, "scalars": 0}).Reload()
    assert [(event.step, event.value) for event in events.Scalars("grad_norm/w")] == [(0, 5), (10, 5), (20, 5)]
    assert list(events.Histograms("grad/w")[2].histogram_value.bucket) == counts
    assert "Step 20" in screen.getvalue()
    assert gg.sinks.plot_history(tmp_path / "run.jsonl").axes[0].lines[0].get_ydata().tolist() == [5, 5, 5]


def test_a_failing_sink_warns_once():
    records = []
    with pytest.warns(gg.GradientWarning, match="ZeroDivisionError") as caught:
        train(gg.monitor(optax.sgd(0.01), lambda record: 1 / 0, records.append, every=1), 5)
    assert (len(caught), len(records)) == (1, 5)


def test_gradients_that_die_or_grow():
    gradient = lambda i: {
        "steady": jnp.ones(2),
        "dies": jnp.ones(2) * (i < 8),
        "grows": jnp.ones(2) * (1 + 999 * (i > 8)),
    }
    with pytest.warns(gg.GradientWarning) as caught:
        train(gg.monitor(optax.sgd(1e-6), every=1), 20, gradient)
    assert [(w.message.report.findings[0].kind, w.message.report.findings[0].leaves) for w in caught] == [
        ("zero", ["dies"]),
        ("exploding", ["grows"]),
    ]


def findings_of_a_run(inner, params=None, gradient=lambda step, name: 1.0, steps=250, every=10):
    """What the monitor warns of while the updates are applied. `gradient` gives that of all entries of a leaf."""
    params = params or {"a": jnp.ones(2), "b": jnp.array([1.0, -0.0]), "c": jnp.zeros(2)}
    optimizer = gg.monitor(inner, every=every)

    def step(carry, index):
        params, state = carry
        grads = {name: jnp.full_like(leaf, gradient(index, name)) for name, leaf in params.items()}
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.block_until_ready(jax.lax.scan(step, (params, optimizer.init(params)), jnp.arange(steps)))
        gg.wait()
    return [finding for warning in caught for finding in warning.message.report.findings]


SGD = optax.sgd(1e-3)


def for_b_and_c(optimizer):
    return optax.partition({"rest": SGD, "own": optimizer}, {"a": "rest", "b": "own", "c": "own"})


FROZEN = for_b_and_c(optax.set_to_zero())


@pytest.mark.parametrize(
    "inner",
    [FROZEN, optax.MultiSteps(FROZEN, 5), optax.chain(FROZEN, optax.apply_every(5))],
    ids=["plain", "MultiSteps", "apply_every"],
)
def test_frozen_leaves_get_one_warning(inner):
    (finding,) = findings_of_a_run(inner)
    assert (finding.kind, finding.severity, finding.leaves) == ("frozen", "warning", ["b", "c"])
    assert "stop_gradient" in finding.fix


STANDSTILLS = {
    "a schedule that starts and ends at 0": optax.sgd(lambda step: 1e-3 * ((step > 120) & (step < 130))),
    "some leaves are updated between the records": for_b_and_c(optax.chain(SGD, optax.apply_every(90))),
    "some leaves accumulate for long": for_b_and_c(optax.MultiSteps(SGD, 200).gradient_transformation()),
    "some leaves stop": for_b_and_c(optax.sgd(lambda step: 1e-3 * (step < 5))),
}


@pytest.mark.parametrize("name", STANDSTILLS)
def test_a_normal_standstill_is_silent(name):
    assert findings_of_a_run(STANDSTILLS[name]) == []


def test_skipped_steps_are_no_standstill():
    inner = optax.apply_if_finite(for_b_and_c(optax.chain(SGD, optax.apply_every(50))), 1000)
    is_bad = lambda step: (step > 30) & (step % 10 > 0)
    gradient = lambda step, name: jnp.where(is_bad(step), jnp.nan, 1.0)
    assert findings_of_a_run(inner, gradient=gradient, steps=300) == []


def test_a_leaf_with_no_gradient_or_only_noise_is_not_called_frozen():
    params = {name: jnp.ones(2) for name in "abc"}
    (finding,) = findings_of_a_run(SGD, params, lambda step, name: {"a": 1, "b": 0, "c": 1e-8}[name])
    assert (finding.kind, finding.leaves) == ("zero", ["b"])


def test_updates_that_are_lost_in_bfloat16():
    params = {"scale": jnp.ones(2, jnp.bfloat16)}
    (finding,) = findings_of_a_run(SGD, params)
    assert (finding.kind, finding.leaves) == ("frozen", ["scale"])
    assert "1.0e-03 of its norm, too small for bfloat16" in finding.cause
    # These updates are lost too until step 200, but they are still rising.
    assert findings_of_a_run(optax.sgd(optax.linear_schedule(0, 1e-2, 1000)), params) == []


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.float64, jnp.complex64])
def test_the_checksum_sees_last_bits_that_move_in_opposite_directions(dtype):
    with enable_x64(dtype == jnp.float64):
        x, last_bits = np.full(2, 1.5, dtype), np.array([1, -1], dtype) * jnp.finfo(dtype).eps
        assert jax.jit(checksum)(x) != jax.jit(checksum)(x + last_bits)


def test_a_gradient_that_grows_names_the_parameters_that_have_grown():
    params = {"embed": jnp.ones(2), "query": jnp.ones(2), "bias": jnp.full(2, 1e-6)}
    inner = optax.chain(optax.sgd(1e-6), optax.add_decayed_weights(0.02, {name: name != "embed" for name in params}))
    gradient = lambda step, name: jnp.where((name == "embed") & (step >= 150), 1e3, 1.0) * (-1 if name == "bias" else 1)
    (finding,) = findings_of_a_run(inner, params, gradient)
    assert (finding.title, finding.leaves) == ("The gradient of embed has grown", ["embed"])
    assert "The values of query have grown to at least 28 times their norm at step 0." in finding.cause


@pytest.mark.parametrize("spike", [1e3, 1e25])
def test_a_record_has_the_worst_since_the_last_and_the_skips(spike):
    records, sizes = [], {2: spike, 5: np.nan, 6: 7.0, 7: np.inf}
    optimizer = gg.monitor(optax.chain(gg.guard(optax.sgd(1e-3), max_norm=1.0)), records.append, every=4)
    train(optimizer, 13, lambda i: {"w": jnp.array([0.6, 0.8]) * sizes.get(i, 1.0)})
    assert [record["max_grad_norm"] for record in records] == pytest.approx([1, spike, 7, 1], rel=4e-5)
    assert [(record["any_nonfinite"], record["skipped"]) for record in records] == [(0, 0), (0, 0), (1, 2), (0, 2)]


@pytest.mark.parametrize("every", [2, 8])
def test_under_accumulation_the_ratio_is_that_of_the_last_update(every):
    records, inner = [], optax.MultiSteps(optax.sgd(1e-3), 3)
    train(gg.monitor(gg.guard(inner), records.append, every=every), 17, lambda i: {"w": jnp.full(2, 1.0 + i)})
    # Steps 2, 5, 8 and so on apply the mean of three gradients, which is then their own number.
    expected = [1e-3 * max(0, step - (step + 1) % 3) for step in range(0, 17, every)]
    assert [record["update_ratio/w"] for record in records] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_each_layer_of_a_stack_and_each_seed():
    records, depth = [], jnp.arange(1.0, 4.0)
    grads = {"blocks": {"w": jnp.ones((3, 2, 8)) * depth[:, None, None], "b": jnp.ones((3, 4))}, "in": jnp.ones((2, 3))}
    optimizer, params = (
        gg.monitor(gg.guard(optax.sgd(0.01)), records.append, every=2),
        jax.tree.map(jnp.ones_like, grads),
    )

    def run(sizes):
        step = lambda state, size: (optimizer.update(jax.tree.map(lambda x: x * size, grads), state, params)[1], None)
        return jax.lax.scan(step, optimizer.init(params), sizes)[0]

    jax.jit(jax.vmap(run))(jnp.array([[1, 1, 0], [1, np.nan, 1]]))
    gg.wait()
    record = records[1]
    assert [record[f"layer/{i}/grad_norm/blocks/w"] for i in range(3)] == pytest.approx([4, 8, 12])
    assert record["layer/2/update_ratio/blocks/w"] == pytest.approx(0.03 / 2**0.5)
    assert "layer/0/grad_norm/blocks/b" in record and "layer/0/grad_norm/in" not in record
    per_seed = lambda key: [record[f"seed/{i}/{key}"] for i in range(2)]
    assert per_seed("skipped") == per_seed("any_nonfinite") == [0, 1]
    assert per_seed("grad_norm") == pytest.approx([0, record["grad_norm"]])
    assert per_seed("update_ratio/in") == pytest.approx([0, 0.01])
    assert per_seed("max_grad_norm") == pytest.approx([record["grad_norm"]] * 2, rel=4e-5)


@pytest.mark.parametrize(
    ("shapes", "stacked", "expected"),
    [
        ({"w": (4, 8, 8), "head": (8, 2)}, None, ["w"]),
        ({"a": (3, 3, 2, 2), "b": (3, 3, 2, 4)}, None, []),
        ({"a": (8, 8), "b": (8, 8)}, None, []),
        ({"up": (4, 8, 32), "down": (4, 32, 8)}, None, ["down", "up"]),
        ({"w": (3, 8, 8), "b": (8,)}, None, []),
        ({"wq": (64, 8, 8), "wk": (64, 8, 8)}, None, []),
        ({"a": (8, 8), "b": (8, 8)}, "b", ["b"]),
        ({"w": (4, 8, 8)}, False, []),
    ],
)
def test_which_leaves_are_stacks(shapes, stacked, expected):
    grads = {name: jnp.ones(shape) for name, shape in shapes.items()}
    leaves = _described(
        floats_by_path(grads), leaves_of(grads, None, None), stacked if stacked is None else Selector(stacked, "")
    )
    assert [leaf.name for leaf in leaves if leaf.layers] == expected


KEY = jax.random.key(0)


def linen(module, *shape):
    return lambda key: module.init(key, jnp.ones(shape))


def nnx_attention(key):
    nnx = import_nnx()
    return nnx.state(nnx.MultiHeadAttention(8, 64, decode=False, rngs=nnx.Rngs(key)), nnx.Param)


def equinox(make, *args, **options):
    return lambda key: eqx.filter(make(*args, **options, key=key), eqx.is_array)


STOCK = {
    "attention": linen(nn.MultiHeadDotProductAttention(8), 5, 64),
    "attention with a head a feature": linen(nn.MultiHeadDotProductAttention(8, qkv_features=64), 5, 8),
    "NNX attention": nnx_attention,
    "dense": linen(nn.Dense(16), 16),
    "1-D": linen(nn.Conv(64, (3,)), 1, 5, 64),
    "2-D": linen(nn.Conv(8, (3, 3)), 1, 5, 5, 8),
    "Equinox 1-D": equinox(eqx.nn.Conv1d, 3, 64, 3),
    "Equinox 2-D": equinox(eqx.nn.Conv2d, 32, 64, 3),
    "Equinox MLP": equinox(eqx.nn.MLP, 8, 8, 16, 1),
    "Equinox with no bias": equinox(eqx.nn.Linear, 64, 64, use_bias=False),
}
UNBIASED = {
    "attention with no bias": linen(nn.MultiHeadDotProductAttention(8, use_bias=False), 5, 64),
    "1-D with no bias": linen(nn.Conv(64, (3,), use_bias=False), 1, 5, 64),
    "Equinox 1-D with no bias": equinox(eqx.nn.Conv1d, 3, 64, 3, use_bias=False),
}


def shapes_of(init, keys):
    return {path: x.shape for path, x in jax.tree.leaves_with_path(jax.eval_shape(init, keys))}


@pytest.mark.parametrize("name", STOCK | UNBIASED)
def test_a_stock_layer_is_no_stack(name):
    assert not guessed_stacks(shapes_of((STOCK | UNBIASED)[name], KEY))


@pytest.mark.parametrize("name", STOCK)
def test_a_stack_of_stock_layers_is_one(name):
    shapes = shapes_of(jax.vmap(STOCK[name]), jax.random.split(KEY, 6))
    assert guessed_stacks(shapes) == set(shapes)


def test_the_worst_of_many_lanes_is_that_of_one():
    records, grads = [], jnp.ones((129, 4)).at[7].set(3).at[8].set(jnp.nan)
    optimizer = gg.monitor(optax.sgd(1e-3), records.append)
    jax.jit(jax.vmap(lambda grad: optimizer.update(grad, optimizer.init(grad))))(grads)
    gg.wait()
    assert (records[0]["max_grad_norm"], records[0]["any_nonfinite"]) == (6, 1)


UNDER_PMAP = """
import jax, jax.numpy as jnp, optax, gradguard as gg
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
records, grads = [], jnp.array([[3.0], [4.0]])
optimizer = gg.monitor(optax.sgd(1e-3), records.append, every=2)
state, update = jax.pmap(optimizer.init)(grads), jax.pmap(optimizer.update)
for same in (False, False, True):
    _, state = update(grads * 0 + 1 if same else grads, state)
gg.wait()
found = [(round(record["grad_norm"], 3), round(record["max_grad_norm"], 3)) for record in records]
assert found == [(5, 5), (1, 5)], records
"""


@pytest.mark.slow
def test_under_pmap_blocks_that_differ_are_added_up_and_copies_are_not():
    subprocess.run([sys.executable, "-c", UNDER_PMAP], check=True)


def test_a_finite_gradient_whose_norm_overflows_is_finite():
    records, sizes = [], [3e38, 3e38, 1.0]
    train(gg.monitor(optax.sgd(1e-3), records.append, every=2), 3, lambda i: {"w": jnp.full(10_000, sizes[i])})
    assert [record["any_nonfinite"] for record in records] == [0, 0]
    assert [record["max_grad_norm"] for record in records] == pytest.approx([3.4e38] * 2, rel=1e-4)


@pytest.mark.parametrize("name", ["terminal", "jsonl", "tensorboard", "mlflow", "wandb"])
def test_a_sink_that_was_not_made_is_refused(name):
    with pytest.raises(TypeError, match=f"gg.sinks.{name} makes a sink"):
        gg.monitor(optax.sgd(1.0), getattr(gg.sinks, name))


def test_a_resumed_run_goes_on_from_its_step():
    records, inner = [], optax.sgd(1e-3)
    optimizer = gg.monitor(inner, records.append)
    optimizer.update(GOOD, optimizer.init(GOOD)._replace(inner=inner.init(GOOD), step=jnp.int32(300)), 0 * GOOD)
    assert (records[0]["step"], records[0]["update_ratio/params"]) == (300, 0)


def test_stored_history_and_a_torn_line(tmp_path):
    path = tmp_path / "run.jsonl"
    path.write_text((TESTS / "samples" / "history-v1.jsonl").read_text() + '{"version": 1, "st')
    gg.sinks.jsonl(path)({"step": 3})
    records = gg.sinks.read_jsonl(path)
    assert [record["step"] for record in records] == [0, 1, 2, 3] and np.isnan(records[1]["grad_norm/w"])
    path.write_text("step,loss\n")
    with pytest.raises(ValueError, match="Line 1"):
        gg.sinks.read_jsonl(path)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_probe_sees_both_directions(wrap):
    records = []

    def loss(x, probe=lambda h: gg.probe(h, "h", records.append)):
        return jax.lax.scan(lambda x, _: (jax.vmap(probe)(2 * x), None), x, length=2)[0].sum()

    assert_same(wrap(jax.grad(loss))(GOOD), jax.grad(lambda x: loss(x, lambda h: h))(GOOD))
    gg.wait()
    assert [(r["phase"], r["mean"]) for r in records] == [
        ("forward", 5),
        ("forward", 10),
        ("backward", 1),
        ("backward", 2),
    ]
    assert wrap(jax.jacfwd(loss))(GOOD).tolist() == [4, 4]


def test_a_probe_prints_by_default(capsys):
    gg.probe({"a": GOOD}, "state")
    assert capsys.readouterr().err.startswith("state['a'] forward: mean=2.5  std=1.5")


@pytest.mark.slow
def test_a_slow_sink_loses_no_record():
    steps, is_over = [], threading.Event()
    optimizer = gg.monitor(optax.sgd(0.1), lambda record: is_over.wait() and steps.append(record["step"]), every=1)
    step = lambda state, _: (optimizer.update(GOOD, state)[1], None)
    jax.block_until_ready(jax.lax.scan(step, optimizer.init(GOOD), length=10_100))
    is_over.set()
    gg.wait()
    assert steps == list(range(10_100))

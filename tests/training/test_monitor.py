import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import GOOD, TESTS, assert_same
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradguard as gg
from gradguard._training.measures import floats_by_path, leaves_of
from gradguard._training.monitor import _described
from gradguard._transforms.selection import Selector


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


def test_leaves_that_die_or_drift():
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

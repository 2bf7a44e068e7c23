import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import GOOD, TESTS, assert_same
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradguard as gg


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

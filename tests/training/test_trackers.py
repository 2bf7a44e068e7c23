"""The sinks for MLflow, with a real store in a folder, and for Weights & Biases, with a stand-in."""

import sys
import types

import jax
import jax.numpy as jnp
import optax
import pytest

import gradguard as gg

PARAMS = {"w": jnp.array([3.0, 4.0]), "odd[0]": jnp.ones(1), "odd(0)": jnp.ones(1)}


def train(optimizer, after_step=lambda step: None):
    state, update = optimizer.init(PARAMS), jax.jit(optimizer.update)
    for step in range(5):
        _, state = update(jax.tree.map(lambda x, step=step: x * (step + 1), PARAMS), state, PARAMS)
        after_step(step)
    gg.wait()


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    return pytest.importorskip("mlflow")


@pytest.mark.slow
def test_mlflow_gets_each_record_in_the_users_run(mlflow):
    sink = gg.sinks.mlflow()  # before there is a run
    optimizer, client = gg.monitor(optax.sgd(0.01), sink, every=2), mlflow.MlflowClient()
    for _ in range(2):
        with mlflow.start_run() as run:
            train(optimizer)
            gg.probe({"h": jnp.full(2, jnp.nan)}, "layer", sink)
        history = client.get_metric_history(run.info.run_id, "grad_norm/w")
        assert [(point.step, point.value) for point in history] == [(0, 5), (2, 15), (4, 25)]
    keys = client.get_run(run.info.run_id).data.metrics.keys()
    assert {"grad_norm_total", "grad_norm/odd_0_", "grad_norm/odd_0__2", "layer__h__/forward/nonfinite"} <= keys
    assert len(client.search_runs([run.info.experiment_id])) == 2


@pytest.mark.slow
@pytest.mark.parametrize("is_traced_in_a_run", [True, False])
def test_mlflow_follows_one_compiled_function_through_several_runs(mlflow, is_traced_in_a_run):
    optimizer = gg.monitor(optax.sgd(0.01), gg.sinks.mlflow())
    step = jax.jit(lambda grad: optimizer.update(grad, optimizer.init(grad)))
    if not is_traced_in_a_run:
        step = step.lower(jnp.float32(0)).compile()
    runs = []
    for size in (1, 2):
        with mlflow.start_run() as run:
            step(jnp.float32(size))
            gg.wait()
        runs.append(run.info.run_id)
    with pytest.warns(gg.GradientWarning, match="no active MLflow run"):
        step(jnp.float32(3))
        gg.wait()
    histories = [mlflow.MlflowClient().get_metric_history(run, "max_grad_norm") for run in runs]
    assert [[point.value for point in history] for history in histories] == [[1], [2]]


class Run:
    """Keeps rows as W&B does: what is logged for a step that has passed is dropped."""

    def __init__(self):
        self.rows, self.axes, self.step = {}, {}, 0

    def define_metric(self, name, step_metric):
        self.axes[name] = step_metric

    def log(self, data, step=None, commit=None):
        if step is not None and step < self.step:
            return
        self.step = self.step if step is None else step
        self.rows.setdefault(self.step, {}).update(data)
        self.step += step is None if commit is None else commit

    def series(self, axis, key):
        return [(row.get(axis, step), row[key]) for step, row in self.rows.items() if key in row]


def test_wandb_gets_late_records_and_drops_none_of_the_users(monkeypatch):
    wandb = types.SimpleNamespace(run=None, Histogram=lambda np_histogram: np_histogram)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    sink, records = gg.sinks.wandb(), []
    train(gg.monitor(optax.sgd(0.01), records.append, every=2))
    with pytest.raises(RuntimeError, match="wandb.init"):
        sink(records[0])

    run = wandb.run = Run()
    for step in range(8):
        run.log({"loss": 1}, step=step)
        if step in (3, 5, 7):
            sink(records[(step - 3) // 2])
    assert len(run.series("", "loss")) == 8 and run.axes["grad_norm/w"] == "gradguard/step"
    assert run.series("gradguard/step", "grad_norm/w") == [(0, 5), (2, 15), (4, 25)]

    run = wandb.run = Run()  # the user logs nothing
    for record in records:
        sink(record)
    assert run.series("gradguard/step", "grad_norm/w") == [(0, 5), (2, 15), (4, 25)]

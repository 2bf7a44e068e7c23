"""The sinks for MLflow and for Weights & Biases, with the real clients and local stores."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import optax
import pytest

import gradguard as gg
from gradguard._delivery import waiting
from gradguard._training import trackers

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


@pytest.mark.slow
def test_mlflow_gets_records_in_its_default_store_after_their_run_has_ended(mlflow, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    is_over, sink, runs = threading.Event(), gg.sinks.mlflow(), []
    optimizer = gg.monitor(optax.sgd(0.01), lambda record: is_over.wait() and sink(record))
    step = jax.jit(lambda grad: optimizer.update(grad, optimizer.init(grad)))
    for size in (1, 2):
        with mlflow.start_run() as run:
            step(jnp.float32(size))
        runs.append(run.info.run_id)
    is_over.set()
    gg.wait()
    histories = [mlflow.MlflowClient().get_metric_history(run, "grad_norm") for run in runs]
    assert [[point.value for point in history] for history in histories] == [[1], [2]]


@pytest.fixture
def start_wandb_run(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    settings = wandb.Settings(mode="offline", silent=True, console="off", x_disable_stats=True, x_disable_meta=True)
    yield lambda: wandb.init(settings=settings)
    wandb.teardown()


@pytest.mark.slow
def test_wandb_gets_every_record_in_its_run_and_keeps_its_counter(start_wandb_run):
    optimizer = gg.monitor(optax.sgd(0.01), gg.sinks.wandb(), gg.sinks.wandb(), every=2)  # they share the run's rows
    for waits in (True, False):
        with start_wandb_run() as run:
            rows, log = {}, run.log
            run.log = lambda row, run=run, rows=rows, log=log, **options: (
                log(row, **options) or rows.setdefault(run.step, {}).update(row)
            )
            state, update = optimizer.init(PARAMS), jax.jit(optimizer.update)
            for _ in range(7):
                _, state = update(PARAMS, state)
            if waits:
                gg.wait()
                assert run.step == 0
                run.log({"accuracy": 0.5}, step=0, commit=False)
        assert [row["gradguard/step"] for row in rows.values()] == [0, 0, 2, 2, 4, 4, 6, 6]
        assert ("accuracy" in rows[0]) == waits


@pytest.mark.slow
def test_mlflow_gets_the_records_of_a_worker_in_its_own_run_or_else_in_the_makers(mlflow):
    def trial():
        with mlflow.start_run() as own:
            runs.append(own)
            train(optimizer)

    with mlflow.start_run() as run:
        runs, optimizer = [run], gg.monitor(optax.sgd(0.01), gg.sinks.mlflow())
        for work in (lambda: train(optimizer), trial):
            worker = threading.Thread(target=work)
            worker.start(), worker.join()
    assert [len(mlflow.MlflowClient().get_metric_history(each.info.run_id, "max_grad_norm")) for each in runs] == [1, 1]


# The sinks rely on three private hooks. Each of these tests fails if one of them goes away.


@pytest.mark.slow
def test_mlflow_has_steps_waited_for_before_it_starts_a_run(mlflow, monkeypatch):
    from mlflow.tracking.context.registry import _run_context_provider_registry as providers

    active_runs = []
    monkeypatch.setattr(providers, "_registry", list(providers._registry))
    monkeypatch.setattr(waiting, "wait_for_steps", lambda: active_runs.append(mlflow.active_run()))
    trackers._wait_for_steps_before_each_run.__wrapped__()
    with mlflow.start_run():
        assert active_runs == [None]


@pytest.mark.slow
def test_mlflow_tells_the_active_run_of_another_thread(mlflow):
    sink, own_thread = trackers.MlflowSink(run_id=None), threading.current_thread()
    with mlflow.start_run() as run, ThreadPoolExecutor(1) as pool:
        assert pool.submit(sink.run_of, [own_thread], may_be_late=False).result().run_id == run.info.run_id


@pytest.mark.slow
def test_wandb_has_waiting_records_logged_as_a_run_finishes(start_wandb_run):
    with start_wandb_run() as run:
        rows = trackers._WandbRows(run)
        waiting = [rows.add("own/step", {"own/step": step}, commit=False) for step in range(2)]
        assert waiting == [0, 1]
    assert not rows._waiting["own/step"]

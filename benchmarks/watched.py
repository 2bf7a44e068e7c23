"""What `gg.watch` costs: a healthy step's time, memory over a long run, and the time to find an origin."""

import logging
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from common import apart, peak_megabytes, table
from steps import ADAM, PLAIN, STEPS, WATCHED, Loop, jitted, train_step
from workloads import WORKLOADS

import gradguard as gg

SNAPSHOT_EVERY = 64  # steps, at the default history
BACK = 200  # steps from the guilty batch to the step that fails


def mean_ratio(candidate, baseline, seconds):
    """The ratio of two loops' whole times, over enough turns to hold snapshots. A median would leave those out."""
    ours = theirs = turns = 0
    deadline = time.perf_counter() + seconds
    while turns * 2 * STEPS < 4 * SNAPSHOT_EVERY or time.perf_counter() < deadline:
        first, second, third, fourth = (loop.seconds() for loop in (baseline, candidate, candidate, baseline))
        ours, theirs, turns = ours + second + third, theirs + first + fourth, turns + 1
    return ours / theirs


def step_times():
    feeds = {
        "one batch, on the device": None,
        "a new batch on the device at each step": lambda batch: [jnp.array(x) for x in batch],
        "a new NumPy batch at each step": lambda batch: [np.array(x) for x in batch],
    }
    rows = [["plain JAX, ms"], *([name] for name in feeds), ["plain JAX against itself"]]
    for workload in WORKLOADS.values():
        loss, args = workload()
        plain = Loop(PLAIN, loss, args)
        rows[0].append(statistics.median(plain.seconds() for _ in range(5)) / STEPS * 1e3)
        for row, feed in zip(rows[1:], feeds.values()):
            row.append(mean_ratio(Loop(WATCHED, loss, args, feed), Loop(PLAIN, loss, args, feed), seconds=15))
        rows[-1].append(mean_ratio(Loop(PLAIN, loss, args), plain, seconds=15))
    table(f"{STEPS} donated Adam steps under a watch, over plain JAX", ["", *WORKLOADS], rows)


def long_run():
    """Print the peak memory at three points of a run with a new batch at each step."""
    rng = np.random.default_rng(0)
    loss = lambda w, x: jnp.mean((jnp.tanh(x @ w) - x[:, :8]) ** 2)
    step, params = gg.watch(jitted(train_step(jax.value_and_grad(loss), ADAM))), jnp.zeros((64, 8))
    state, peaks = ADAM.init(params), []
    for count in range(1, 100_001):
        params, state, _ = step(params, state, rng.random((32, 64), np.float32))
        if count in (10_000, 50_000, 100_000):
            peaks.append(round(peak_megabytes()))
    print(*peaks)


def with_a_fuse(loss):
    """A loss in which one example's weight kicks a gain, whose exponential is read only `BACK` steps later."""

    def fused(params, weights, is_read, *batch):
        gain = params["gain"]
        return loss(params["model"], *batch) - jnp.mean(weights) * gain + jnp.exp(is_read * gain)

    return fused


def time_to_origin(name):
    """Print a plain step's seconds, and those from the look at the failing step to its report, without compiling."""
    loss, (model, *batch) = WORKLOADS[name]()
    rate, rng, reports, compiling = 1e-5, np.random.default_rng(0), [], []

    @jax.jit(donate_argnums=0)
    def sgd(params, *batch):
        value, grads = jax.value_and_grad(with_a_fuse(loss))(params, *batch)
        return jax.tree.map(lambda p, g: p - rate * g, params, grads), value

    guilty, params = 50, {"model": model, "gain": jnp.zeros(())}
    step = gg.watch(sgd, on_fault=reports.append, spikes=False)
    for index in range(guilty + BACK + 1):
        weights = np.float32(rng.uniform(0.5, 1.5, 128))
        weights[7] *= 1e10 if index == guilty else 1
        params, _ = jax.block_until_ready(step(params, weights, np.float32(index == guilty + BACK), *batch))

    def note(event, seconds, **_):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            compiling.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(note)
    start = time.perf_counter()
    gg.wait()
    total, origin = time.perf_counter() - start, reports[0].findings[0].details["origin"]
    assert (origin["step"], origin["examples"]) == (guilty, [7]), origin
    plain, params = [], {"model": WORKLOADS[name]()[1][0], "gain": jnp.zeros(())}
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(STEPS):
            params, _ = sgd(params, weights, np.float32(0), *batch)
        jax.block_until_ready(params)
        plain.append((time.perf_counter() - start) / STEPS)
    print(statistics.median(plain), total, sum(compiling))


def origin_times():
    rows = []
    for name in WORKLOADS:
        step, total, compiling = map(float, apart(__file__, "origin", name))
        rows.append([name, total, compiling, round((total - compiling) / step)])
    columns = ["", "seconds to the report", "of those, compiling", "the rest, in plain steps"]
    table(f"An origin {BACK} steps before the NaN", columns, rows)


logging.getLogger("gradguard").setLevel(logging.ERROR)
if sys.argv[1:2] == ["origin"]:
    time_to_origin(sys.argv[2])
elif sys.argv[1:] == ["long"]:
    long_run()
else:
    # Memory comes first, since a new process inherits the peak of the one that starts it.
    table("Peak MB of a watched run", ["10,000 steps", "50,000", "100,000"], [apart(__file__, "long")])
    step_times()
    origin_times()

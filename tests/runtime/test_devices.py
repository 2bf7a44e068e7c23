import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import ROOT, python, script

CPUS = {"JAX_PLATFORMS": "cpu"}


def test_eight_devices():
    run = python(
        "-m", "pytest", "-q", Path(__file__).with_name("many_devices.py"), cwd=ROOT, JAX_NUM_CPU_DEVICES="8", **CPUS
    )
    assert run.returncode == 0, run.stdout[-6000:]


PROCESS = """
    import sys
    import jax, jax.numpy as jnp, numpy as np, optax, gradguard as gg

    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    put = lambda x, *spec: jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, jax.P(*spec)), x.__getitem__)
    batch = lambda value: put(np.where(np.arange(8) == 7, value, 2).astype(np.float32), "data")

    def loss(w, x):
        return jnp.mean(jnp.log(w * x))

    reports, optimizer = [], gg.guard(optax.sgd(0.1))

    @jax.jit
    def step(w, state, x):
        updates, state = optimizer.update(gg.checked_grad(loss, on_fault=reports.append)(w, x), state)
        return w + updates, state

    w = put(np.float32(1)[...])
    state = jax.jit(optimizer.init)(w)
    for value in (2, np.nan, 2):
        w, state = jax.block_until_ready(step(w, state, batch(value)))
    gg.wait()
    (finding,) = [finding for report in reports for finding in report.findings]
    print("quick", finding.leaves, finding.input, finding.details["shard"], reports[0].count, int(state.skipped))
    finding = gg.explain(loss)(w, batch(-1)).findings[0]
    print("explained", finding.operation, finding.details["shard"])
    try:
        gg.checked(jax.jit(loss))(w, batch(-1))
    except gg.GradientError as error:
        print("around", error.report.findings[0].operation)
    raising, x = jax.jit(gg.checked_grad(loss)), batch(np.nan)
    try:
        for _ in range(1000):
            jax.block_until_ready(raising(w, x))
    except gg.GradientError:
        print("stopped")
"""


def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    path = script(tmp_path, PROCESS)
    with ThreadPoolExecutor() as pool:
        runs = list(
            pool.map(lambda i: python(path, address, i, timeout=120, JAX_NUM_CPU_DEVICES="2", **CPUS), range(2))
        )
    for run in runs:
        expected = ["quick ['w'] x {'data': 3} 1 1", "explained jnp.log {'data': 3}", "around jnp.log", "stopped"]
        assert (run.returncode, run.stdout.splitlines()[-4:]) == (0, expected), run.stderr[-3000:]

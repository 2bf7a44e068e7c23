"""Run by `test_devices.py`: with 8 devices, or twice at once with a coordinator's address and the process's index."""

import faulthandler
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

sys.path.append(str(Path(__file__).parent.parent))

from support import ROOT, load
from watch import steps

import gradguard as gg

faulthandler.dump_traceback_later(280, exit=True)  # a hang says where it is
if sys.argv[1:]:
    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
gg.configure(max_host_bytes=1)  # which a watch has no need of


def assert_same_shards(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
        for mine, other in zip(a.addressable_shards, b.addressable_shards):
            np.testing.assert_array_equal(mine.data, other.data)


def in_turn(step):
    """Virtual CPU devices share few threads, and can hang if a loop with collectives runs far ahead of them."""
    return lambda *args: jax.block_until_ready(step(*args))


def the_transformer_recovers():
    example, reports, options = (
        load("corrupt_example", ROOT / "examples"),
        [],
        {"steps": 50, "corrupt": 20, "layers": 1},
    )
    step = gg.watch(example.train_step, recover=True, on_fault=reports.append)
    state = step.settle(*example.train(step, **options))
    assert_same_shards(state, example.train(in_turn(example.train_step), without=20, **options))
    assert steps.origins(reports) == [("batch", 20, [13])]
    finding = reports[0].findings[0]
    assert finding.kind == "nonfinite" and finding.details["step"] > 20 and finding.frames[0].function == "loss"


def a_drift_on_explicit_axes_is_raised_everywhere():
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Explicit,))
    put = lambda x: jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, jax.P("data")), x.__getitem__)
    step = gg.watch(jax.jit(lambda scale, x: (scale - x, jnp.sum(jnp.log(scale))), donate_argnums=0))
    with jax.set_mesh(mesh):
        scale = put(np.ones(8, np.float32))
        for index in range(18):
            scale, _ = step(scale, put(np.float32(np.arange(8) / 100 + index / 1e4)))
    try:
        gg.wait()
    except gg.GradientError as error:
        finding = error.report.findings[0]
        origin = finding.details["origin"]
        assert (finding.operation, origin["kind"], origin["element"]) == ("jnp.log", "drift", [7]), error
    else:
        raise AssertionError("nothing was raised")


def a_state_with_no_room_for_snapshots_gets_its_line():
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    put = lambda x: jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, jax.P("data")), x.__getitem__)
    plain, reports = jax.jit(lambda w, x: (w + 1, jnp.sum(jnp.log(x * w[0]))), donate_argnums=0), []

    def train(step, without=None):
        w = put(np.ones(1 << 16, np.float32))
        for index in range(16):
            if index != without:
                w, _ = step(w, put(np.float32(np.where((np.arange(8) == 5) & (index == 4), -9, 1 + index / 100))))
        return w

    before = gg.configure(max_history_bytes=200_000)
    step = gg.watch(plain, recover=True, on_fault=reports.append)
    with warnings.catch_warnings(record=True) as caught:
        assert_same_shards(step.settle(train(step)), train(in_turn(plain), without=4))
    gg.configure(**before)
    assert "keeps no history" in str(caught[0].message)
    assert steps.origins(reports) == [("batch", 4, [5])] and reports[0].findings[0].operation == "jnp.log"


the_transformer_recovers()
a_drift_on_explicit_axes_is_raised_everywhere()
a_state_with_no_room_for_snapshots_gets_its_line()
print("all passed")

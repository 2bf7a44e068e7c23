"""Run by `test_devices.py`, in a process with 8 CPU devices: shards on their way to the host, also as on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from support import blames, further, report_raised_by

import gradguard as gg
from gradguard._device import shards, transport
from gradguard._device.alarm import Alarm
from gradguard._device.tripwire import trip
from gradguard._diagnose import replay_device

P, AUTO, EXPLICIT = jax.P, AxisType.Auto, AxisType.Explicit
MATRIX = np.arange(128, dtype=np.float32).reshape(8, 16)
SPECS = [P(), P("a"), P(None, "b"), P("b", "a"), P(("b", "a")), P(None, ("a", "b"))]


def mesh_of(*kinds):
    return jax.make_mesh((4, 2), ("a", "b"), axis_types=kinds)


class Sender(Alarm):
    together = may_raise = True

    def __init__(self):
        self.received = []

    def prepare(self, flag, payload, levels, placement):
        return transport.Bulk(payload), lambda read, repeats: self.received.append(read)

    def __call__(self, *arrays):
        return trip([jnp.zeros(())], jnp.bool_(True), arrays, self)[0][0]


@pytest.fixture(params=["as it lies", "split evenly"])
def either_way(request, monkeypatch):
    """The second is how a TPU sends."""
    if request.param == "split evenly":
        monkeypatch.setattr(transport, "_leaves_sharding_to_xla", lambda mesh, placement: False)


@pytest.mark.parametrize("kinds", [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (AUTO, EXPLICIT)])
def test_any_sharding_arrives_whole(kinds, either_way):
    mesh, sender = mesh_of(*kinds), Sender()
    others = np.int8(3), np.zeros((0, 4)), MATRIX.astype(jnp.bfloat16), MATRIX > 60, MATRIX * np.complex64(1j)
    arrays = [jax.device_put(MATRIX + i, NamedSharding(mesh, spec)) for i, spec in enumerate(SPECS)]
    arrays += [jax.device_put(x, NamedSharding(mesh, P("a") if np.size(x) > 1 else P())) for x in others]
    keys = jax.device_put(jax.random.split(jax.random.key(0), 8), NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        jax.block_until_ready(jax.jit(sender)(*arrays, keys))
    (read,) = sender.received
    *found, found_keys = read()
    for ours, theirs in zip(found, arrays, strict=True):
        np.testing.assert_array_equal(ours, np.asarray(theirs), strict=True)
    np.testing.assert_array_equal(jax.random.key_data(found_keys), jax.random.key_data(keys))


def test_shardings_that_only_xla_knows(either_way):
    """No type says how these are sharded, and the devices don't divide the second."""
    mesh, sender = mesh_of(AUTO, AUTO), Sender()
    step = jax.jit(lambda x: sender(x.T, x[:7, :13] + 1), in_shardings=NamedSharding(mesh, P("a", "b")))
    jax.block_until_ready(step(MATRIX))
    transposed, uneven = sender.received[0]()
    np.testing.assert_array_equal(transposed, MATRIX.T)
    np.testing.assert_array_equal(uneven, MATRIX[:7, :13] + 1)


def test_a_shard_map_over_some_of_the_axes():
    mesh, sender = mesh_of(AUTO, AUTO), Sender()
    mapped = jax.shard_map(sender, mesh=mesh, in_specs=P("a"), out_specs=P(), axis_names={"a"})
    jax.block_until_ready(jax.jit(mapped)(jax.device_put(MATRIX, NamedSharding(mesh, P("a", "b")))))
    np.testing.assert_array_equal(sender.received[0]()[0], MATRIX.reshape(4, 2, 16))


def test_steps_that_run_ahead_keep_their_own_shards():
    mesh, sender = mesh_of(AUTO, AUTO), Sender()
    sender.may_raise = False  # so no collective keeps the devices in step
    step, x = jax.jit(lambda x: x + 1 + sender(x)), jax.device_put(MATRIX, NamedSharding(mesh, P("a", "b")))
    for _ in range(20):
        x = step(x)
    jax.block_until_ready(x)
    np.testing.assert_array_equal([read()[0] for read in sender.received], [MATRIX + i for i in range(20)])


def loss(w, x):
    return jnp.mean(jnp.sqrt(jnp.sum((x @ w) ** 2, axis=-1)))  # culprit


W = np.ones((4, 8), np.float32)
BATCHES = np.arange(1, 97, dtype=np.float32).reshape(3, 8, 4)
FAULTY = np.where(np.arange(8)[:, None] == 5, 0, BATCHES[0]).astype(np.float32)  # row 5 is on shard 2 along "a"


def test_a_shard_that_never_arrives_is_not_guessed(monkeypatch):
    monkeypatch.setattr(shards, "ARRIVAL_SECONDS", 0.1)
    add = shards.ShardAssembler.add
    monkeypatch.setattr(
        shards.ShardAssembler, "add", lambda self, device, *rest: device == 3 or add(self, device, *rest)
    )
    x = jax.device_put(FAULTY, NamedSharding(mesh_of(AUTO, AUTO), P("a")))
    finding = report_raised_by(lambda: jax.jit(gg.checked_grad(loss))(W, x)).findings[0]
    assert finding.cause.startswith("Not located: not all shards") and finding.leaves == ["w"]


def test_a_step_on_some_of_the_devices_is_replayed_on_one_of_those(monkeypatch):
    places, run_on = [], replay_device._run_on
    monkeypatch.setattr(replay_device, "_run_on", lambda device, *rest: places.append(device) or run_on(device, *rest))
    x = jax.device_put(FAULTY, NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[4:6]), "a"), P("a")))
    finding = report_raised_by(lambda: jax.jit(gg.checked_grad(loss))(W, x).block_until_ready()).findings[0]
    assert blames(finding) and finding.details["shard"] == {"a": 1} and places == [jax.devices()[4]]


@pytest.mark.parametrize(
    ("typed", "loop_is_inside"), [(True, True), (False, False), further(True, False), further(False, True)]
)
def test_a_loop_and_a_shard_map_on_an_accelerator(as_accelerator, typed, loop_is_inside):
    mesh, reports, records = jax.make_mesh((8,), ("a",), axis_types=(AUTO,)), [], []
    optimizer = gg.monitor(gg.guard(optax.adam(1e-3)), records.append, every=2)
    grad = jax.grad(gg.checked(lambda w, x: lax.pmean(loss(w, x), "a"), on_fault=reports.append))

    def step(carry, x):
        w, state = carry
        updates, state = optimizer.update(lax.pmean(grad(w, x), "a"), state, w)
        return (w + updates, state), None

    mapped = lambda f, spec: jax.shard_map(f, mesh=mesh, in_specs=(P(), spec), out_specs=P(), check_vma=typed)
    if loop_is_inside:
        run = mapped(lambda carry, xs: lax.scan(step, carry, xs), P(None, "a"))
    else:
        run = lambda carry, xs: lax.scan(mapped(step, P("a")), carry, xs)
    (_, state), _ = jax.jit(run)((W, optimizer.init(W)), np.stack([BATCHES[0], FAULTY, BATCHES[1], FAULTY]))
    jax.block_until_ready(state)
    gg.wait()
    (report,) = reports
    assert blames(report.findings[0]) and (report.findings[0].details["shard"], report.count) == ({"a": 5}, 2)
    assert [record["step"] for record in records] == [0, 2] and state.inner.skipped == 2


def test_a_check_of_one_shard_in_a_loop_on_an_accelerator(as_accelerator):
    mesh = mesh_of(AUTO, AUTO)
    check = jax.shard_map(lambda x: gg.check(x, x > 0, "positive"), mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    run = jax.jit(lambda xs: lax.map(check, xs))
    np.testing.assert_array_equal(run(BATCHES), BATCHES)
    finding = report_raised_by(lambda: run(np.stack([BATCHES[0], FAULTY]))).findings[0]
    assert (finding.details["shard"]["a"], finding.details["element"]) == (2, [1, 0])


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_sharded_loop_on_an_accelerator(as_accelerator, kind):
    mesh = mesh_of(kind, kind)
    run = jax.jit(lambda w, xs: lax.scan(lambda w, x: (w - 1e-3 * jax.jit(gg.checked_grad(loss))(w, x), None), w, xs))
    with jax.set_mesh(mesh):
        w, xs = jax.device_put(W, P(None, "b")), jax.device_put(np.stack([BATCHES[0], FAULTY]), P(None, "a"))
        finding = report_raised_by(lambda: run(w, xs)).findings[0]
    assert blames(finding) and finding.details["shard"] == {"a": 2}


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_monitor_and_a_guard_on_sharded_parameters(kind):
    def first_record(w, x):
        records = []
        optimizer = gg.monitor(gg.guard(optax.adam(1e-3), max_norm=1.0, spike=10), records.append)
        jax.block_until_ready(jax.jit(lambda w, x: optimizer.update(w * x, optimizer.init(w), w))(w, x))
        gg.wait()
        (record,) = records
        return record

    with jax.set_mesh(mesh_of(kind, kind)):
        sharded = first_record(*jax.device_put((MATRIX, MATRIX), P("a", "b")))
    whole = first_record(MATRIX, MATRIX)
    assert sharded == pytest.approx(whole, rel=1e-5)
    assert sharded.histograms["params"]["counts"] == whole.histograms["params"]["counts"]


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize("mapped", [False, True])
def test_a_check_gathers_nothing_to_show_a_value(as_accelerator, kind, mapped):
    check = lambda x: gg.check(x, x > 0, "positive", x=x, row=x[..., :1], name=jnp.int8(7), odd=x > 1)
    step = jax.jit(jax.vmap(check) if mapped else check)
    faulty = (MATRIX + 1).copy()
    faulty[5, 9], faulty[6, 2] = -0.0, -1
    with jax.set_mesh(mesh_of(kind, kind)):
        x = jax.device_put(faulty, P("a"))
        assert "all-gather" not in step.lower(x).compile().as_text()
        finding = report_raised_by(lambda: step(x)).findings[0]
    assert [*finding.batch_index, *finding.details["element"]] == [5, 9]
    assert finding.details["values"] == {"x": 0, "row": 81, "name": 7, "odd": 0} and "x = -0.0" in finding.cause


@pytest.mark.parametrize(("kind", "has_state"), [(AUTO, False), (EXPLICIT, False), (EXPLICIT, True)])
def test_seeds_that_are_sharded_over_the_devices(kind, has_state):
    if kind == EXPLICIT and not has_state and jax.__version_info__ < (0, 10, 2):
        pytest.skip("under a vmap over an explicit axis, jnp.where between values that aren't mapped needs jax 0.10.2")
    reports = []
    optimizer, grad = gg.guard(optax.adam(1e-3)), gg.checked_grad(loss, on_fault=reports.append)
    step = jax.jit(
        jax.vmap(lambda w, x, state: optimizer.update(grad(w, x), state or optimizer.init(w))[1].last_reason)
    )
    batches = np.stack([BATCHES[0]] * 6 + [FAULTY, BATCHES[0]])
    ws = np.stack([W] * 8)
    states = jax.vmap(optimizer.init)(ws) if has_state else None
    with jax.set_mesh(mesh_of(kind, kind)):
        reasons = np.asarray(step(*jax.device_put((ws, batches, states), P("a"))))
        gg.wait()
    assert reasons.tolist() == [0] * 6 + [1, 0]
    assert blames(reports[0].findings[0]) and reports[0].findings[0].batch_index == [6]


@pytest.mark.matrix
def test_a_sharded_step_is_verified_on_one_device(as_accelerator):
    mesh, reports = mesh_of(AUTO, AUTO), []

    @jax.custom_vjp
    def square(x):
        return x**2

    square.defvjp(lambda x: (x**2, x), lambda x, ct: (3 * x * ct,))
    wrong = lambda x: square(lax.with_sharding_constraint(x, NamedSharding(mesh, P("a")))).sum()
    step = jax.jit(gg.checked_grad(wrong, verify=2, on_fault=reports.append))
    for i in range(12):
        step(jax.device_put(BATCHES[0] + i, NamedSharding(mesh, P("a")))).block_until_ready()
    gg.wait()
    assert [report.findings[0].kind for report in reports] == ["wrong"]


@pytest.mark.parametrize("typed", [True, further(False)])
def test_a_monitor_inside_shard_map_has_the_whole_leaves_figures(typed):
    specs = {"both": P("a", "b"), "rows": P("a"), "copies": P()} | ({"ones": P("b")} if typed else {})
    grads = {name: np.ones((8, 16), np.float32) if name == "ones" else MATRIX - 40 for name in specs}
    params, records = jax.tree.map(lambda x: x[::-1] + 1, grads), []
    optimizer = gg.monitor(optax.sgd(0.1), records.append, every=2)
    options = {"in_specs": (specs, P(), specs), "out_specs": (specs, P()), "check_vma": typed}
    for update in (optimizer.update, jax.shard_map(optimizer.update, mesh=mesh_of(AUTO, AUTO), **options)):
        state, update = optimizer.init(params), jax.jit(update)
        for scale in (1, 3, 2):
            _, state = jax.block_until_ready(update(jax.tree.map(lambda x, k=scale: k * x, grads), state, params))
        gg.wait()
    _, whole, _, sharded = records
    assert dict(sharded) == pytest.approx(dict(whole), rel=1e-4)
    for name, histogram in whole.histograms.items():
        assert sharded.histograms[name].pop("counts") == histogram.pop("counts")
        assert sharded.histograms[name] == pytest.approx(histogram, rel=1e-4, abs=1e-5)

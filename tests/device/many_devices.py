"""Run by `test_devices.py`, in a process with 8 CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from support import blames

import gradguard as gg

P = jax.P
W = np.ones((4, 8192), np.float32)
HEALTHY = np.arange(1, 65, dtype=np.float32).reshape(16, 4)
FAULTY = np.where(np.arange(16)[:, None] == 11, 0, HEALTHY).astype(np.float32)  # row 11 is on shard 5


def loss(w, x):
    return jnp.mean(jnp.sqrt(jnp.sum((x @ w) ** 2, axis=-1)))  # culprit


def mesh_of(kind):
    return jax.make_mesh((8,), ("data",), axis_types=(kind,))


def placed(mesh, x):
    return jax.device_put(W, NamedSharding(mesh, P())), jax.device_put(x, NamedSharding(mesh, P("data")))


def one_report(step, make_args, reports, axis="data"):
    healthy = jax.block_until_ready(step(*make_args(HEALTHY)))
    gg.wait()
    assert not reports
    jax.block_until_ready(step(*make_args(FAULTY)))
    gg.wait()
    (report,) = reports
    assert blames(report.findings[0]) and report.count == 1, report
    assert list(report.findings[0].details["shard"].values()) == [5], report
    assert axis is None or axis in report.findings[0].details["shard"]
    return healthy


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("form", ["checked_grad", "decorator", "around", "inside"])
def test_jit(kind, form):
    mesh, reports = mesh_of(kind), []
    step = {
        "checked_grad": jax.jit(gg.checked_grad(loss, on_fault=reports.append)),
        "decorator": jax.jit(jax.grad(gg.checked(loss, on_fault=reports.append))),
        "inside": jax.jit(gg.checked(jax.grad(loss), on_fault=reports.append)),
        "around": gg.checked(jax.jit(jax.grad(loss)), on_fault=reports.append),
    }[form]
    with jax.set_mesh(mesh):
        grads = one_report(step, lambda x: placed(mesh, x), reports)
    np.testing.assert_allclose(grads, jax.grad(loss)(W, HEALTHY), rtol=1e-5)


@pytest.mark.parametrize("typed", [True, False])
@pytest.mark.parametrize("form", ["inside", "decorator", "outside"])
def test_shard_map(form, typed):
    mesh, reports = mesh_of(AxisType.Auto), []
    mapped = lambda f: jax.shard_map(f, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=typed)
    mean = lambda w, x: jax.lax.pmean(loss(w, x), "data")
    step = {
        "inside": mapped(gg.checked_grad(mean, on_fault=reports.append)),
        "decorator": mapped(jax.grad(gg.checked(mean, on_fault=reports.append))),
        "outside": gg.checked_grad(mapped(mean), on_fault=reports.append),
    }[form]
    one_report(jax.jit(step), lambda x: placed(mesh, x), reports)


def test_pmap():
    reports = []
    step = jax.pmap(
        lambda w, x: jax.lax.pmean(gg.checked_grad(loss, on_fault=reports.append)(w, x), "data"),
        "data",
        in_axes=(None, 0),
    )
    one_report(step, lambda x: (W, x.reshape(8, 2, 4)), reports)


@pytest.mark.filterwarnings("ignore:.*includes a pmap")
@pytest.mark.parametrize("form", ["inside", "outside"])
def test_a_loop_over_a_pmap_stops(form):
    mean = lambda w, x: jax.lax.pmean(loss(w, x), "data")
    mapped = lambda f: jax.pmap(f, "data", in_axes=(None, 0))
    step = {
        "inside": mapped(gg.checked_grad(mean)),
        "outside": jax.jit(gg.checked_grad(lambda w, x: mapped(mean)(w, x).mean())),
    }[form]
    with pytest.raises(gg.GradientError, match="jnp.sqrt got"):
        for _ in range(10_000):
            jax.block_until_ready(step(W[:, :8], FAULTY.reshape(8, 2, 4)))


def test_a_large_gradient_whose_sum_overflows_is_healthy():
    step = jax.jit(jax.vmap(gg.checked_grad(lambda w, x: w @ x, on_fault="status")))
    x = jnp.full((3, 40_000), 3e38).at[0].set(1.0).at[2, 7].set(jnp.inf)
    _, status = step(jnp.zeros_like(x), x)
    assert status.passed["w"].tolist() == [True, True, False]


def test_a_healthy_step_gathers_nothing():
    mesh = mesh_of(AxisType.Auto)
    w = jax.device_put(np.ones((4, 8), np.float32), NamedSharding(mesh, P(None, "data")))
    entry = lambda f: jax.jit(f).lower(w, HEALTHY).compile().as_text().partition("\nENTRY")[2]
    assert "all-gather" not in entry(gg.checked_grad(loss)) and "conditional" in entry(gg.checked_grad(loss))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_explain_on_the_devices(kind):
    mesh = mesh_of(kind)
    with jax.set_mesh(mesh):
        finding = gg.explain(loss)(*placed(mesh, FAULTY)).findings[0]
        assert not gg.explain(loss)(*placed(mesh, HEALTHY)).findings
    assert blames(finding) and finding.details["shard"] == {"data": 5}


def test_a_step_too_large_for_the_host_names_the_input_and_its_shard(settings):
    settings(max_host_bytes=1)
    jax.jit(gg.checked_grad(loss))(*placed(mesh_of(AxisType.Auto), np.where(FAULTY == 0, np.nan, FAULTY)))
    with pytest.raises(gg.GradientError) as error:
        gg.wait()
    finding = error.value.report.findings[0]
    assert (finding.input, finding.details["shard"], finding.leaves) == ("x", {"data": 5}, ["w"])


def test_wait_sees_a_step_that_is_still_running(settings):
    settings(max_host_bytes=1)
    reports, args = [], placed(mesh_of(AxisType.Auto), FAULTY)
    step = jax.jit(gg.checked_grad(loss, on_fault=reports.append))
    for count in range(1, 20):
        step(*args)
        gg.wait()
        assert len(reports) == count


def looping_steps(mesh):
    mapped = lambda f: jax.jit(jax.shard_map(f, mesh=mesh, in_specs=(P(), P("data")), out_specs=P()))
    mean = lambda w, x: jax.lax.pmean(loss(w, x), "data")
    check = lambda x: jax.lax.pmean(gg.check(x, x > 0, "positive").mean(), "data")
    return {
        "jit": (jax.jit(lambda w, x: w - gg.checked_grad(loss)(w, x)), "jnp.sqrt got"),
        "shard_map": (mapped(lambda w, x: w - gg.checked_grad(mean)(w, x)), "jnp.sqrt got"),
        "check": (mapped(lambda w, x: w * check(x)), "positive"),
    }


@pytest.mark.parametrize("blocks", [True, False])
@pytest.mark.parametrize("name", ["jit", "shard_map", "check"])
def test_a_loop_stops(name, blocks):
    if not blocks and jax.__version_info__ < (0, 12, 1):
        pytest.skip("this JAX hangs by itself when a loop with collectives runs far ahead of its CPU devices")
    mesh, done = mesh_of(AxisType.Auto), 0
    (step, words), (w, x) = looping_steps(mesh)[name], placed(mesh, FAULTY)
    with pytest.raises(gg.GradientError, match=words):
        for done in range(10_000):  # noqa: B007
            w = jax.block_until_ready(step(w, x)) if blocks else step(w, x)
    assert done < (6 if blocks else 200)
    assert jnp.isfinite(step(*placed(mesh, HEALTHY))).all()


def test_a_loop_over_a_step_that_was_compiled_ahead_of_time_stops():
    w, x = placed(mesh_of(AxisType.Auto), FAULTY)
    step = jax.jit(lambda w, x: w - gg.checked_grad(loss)(w, x)).lower(w, x).compile()
    with pytest.raises(jax.errors.JaxRuntimeError, match="jnp.sqrt got"):
        for _ in range(1_000_000):
            w = jax.block_until_ready(step(w, x))


def test_outputs_on_different_devices():
    spread = lambda x: [jax.device_put(x, device) for device in jax.devices()[:2]]
    assert gg.checked(spread, on_fault="status")(jnp.float32(1))[1].ok
    with pytest.raises(gg.GradientError):
        gg.checked(spread)(jnp.float32(np.nan))


def test_every_shard_skips_the_same_step():
    optimizer = gg.guard(optax.sgd(1.0))

    def step(w, x):
        return optimizer.update(jax.grad(loss)(w, x), optimizer.init(w))

    updates, state = jax.pmap(step, in_axes=(None, 0))(W, FAULTY.reshape(8, 2, 4))
    assert not updates.any() and state.skipped.tolist() == [1] * 8


@pytest.mark.parametrize("enclosed", [False, True])
def test_a_check_inside_shard_map(enclosed):
    mesh = mesh_of(AxisType.Auto)
    step = jax.shard_map(lambda x: gg.check(x, x > 0, "positive"), mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    with pytest.raises(gg.GradientError, match="positive") as error:
        jax.jit(gg.checked(step) if enclosed else step)(placed(mesh, FAULTY)[1])
        gg.wait()
    assert error.value.report.findings[0].details["shard"] == {"data": 5}


@pytest.mark.parametrize("form", ["checked_grad", "decorator"])
def test_shard_map_with_an_axis_that_the_step_does_not_vary_along(form):
    mesh, reports = jax.make_mesh((4, 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2), []
    grad = {
        "checked_grad": gg.checked_grad(loss, on_fault=reports.append),
        "decorator": jax.grad(gg.checked(loss, on_fault=reports.append)),
    }[form]
    mapped = lambda f: jax.jit(jax.shard_map(f, mesh=mesh, in_specs=(P(), P("data")), out_specs=P()))
    np.testing.assert_allclose(mapped(grad)(W, HEALTHY), mapped(jax.grad(loss))(W, HEALTHY), rtol=1e-5)
    mapped(grad)(W, FAULTY)
    gg.wait()
    (report,) = reports
    assert blames(report.findings[0]) and report.count == 1, report


unreduced = pytest.mark.skipif(jax.__version_info__ < (0, 8, 2), reason="unreduced gradients need jax 0.8.2")


@unreduced
@pytest.mark.parametrize("form", ["checked_grad", "decorator", "around"])
def test_a_gradient_that_is_not_summed_yet(form):
    mesh, reports = mesh_of(AxisType.Explicit), []
    step = {
        "checked_grad": jax.jit(gg.checked_grad(loss, on_fault=reports.append, max_norm=1e30)),
        "decorator": jax.jit(jax.grad(gg.checked(loss, on_fault=reports.append))),
        "around": gg.checked(jax.jit(jax.grad(loss)), on_fault=reports.append),
    }[form]
    with jax.set_mesh(mesh):
        w = jax.device_put(W, P(reduced={"data"}))
        grads = step(w, jax.device_put(HEALTHY, P("data")))
        assert grads.sharding.spec.unreduced == {"data"}
        whole = jax.sharding.reshard(grads, P())
        step(w, jax.device_put(FAULTY, P("data")))
        gg.wait()
    np.testing.assert_allclose(whole, jax.grad(loss)(W, HEALTHY), rtol=1e-5)
    (report,) = reports
    assert blames(report.findings[0]), report


@unreduced
def test_an_input_that_is_not_summed_yet():
    add = gg.checked(lambda total, w, x: total + jax.grad(loss)(w, x), on_fault=(reports := []).append)
    step = jax.jit(lambda w, x, y: jax.sharding.reshard(add(jax.grad(loss)(w, x), w, y), P()))
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        w, good, bad = jax.device_put(W, P(reduced={"data"})), *jax.device_put((HEALTHY, FAULTY), P("data"))
        total = step(w, good, good)
        step(w, good, bad)
        gg.wait()
    np.testing.assert_allclose(total, 2 * jax.grad(loss)(W, HEALTHY), rtol=1e-5)
    (report,) = reports
    assert report.findings[0].cause.startswith("Not located: an argument is unreduced"), report


def test_a_16_bit_constant_inside_shard_map():
    mesh = mesh_of(AxisType.Auto)
    scaled = lambda w, x: jax.lax.pmean(loss(w, x) / 3, "data")
    step = jax.jit(jax.shard_map(jax.grad(scaled), mesh=mesh, in_specs=(P(), P("data")), out_specs=P()))
    w, x = (array.astype(jnp.bfloat16) for array in placed(mesh, FAULTY))
    with pytest.raises(gg.GradientError) as error:
        gg.checked(step)(w, x)
    assert blames(error.value.report.findings[0])


def test_a_long_scan_stops(settings):
    settings(report_in_loops=True)  # as on a CPU
    w, x = placed(mesh_of(AxisType.Auto), FAULTY)
    step = lambda w, _: (w - gg.checked_grad(loss)(w, x), None)
    with pytest.raises(jax.errors.JaxRuntimeError, match="stopped this loop|jnp.sqrt got") as stop:
        jax.block_until_ready(jax.jit(lambda w: jax.lax.scan(step, w, length=10**7)[0])(w[:, :8]))
    if "stopped this loop" in str(stop.value):  # the report wasn't ready by then
        with pytest.raises(gg.GradientError, match="jnp.sqrt got"):
            gg.wait()

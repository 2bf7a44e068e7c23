"""Run by `test_devices.py`, twice at once, with the coordinator's address and the index of the process."""

import faulthandler
import logging
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import gradguard as gg

faulthandler.dump_traceback_later(280, exit=True)  # a hang says where it is
ADDRESS, INDEX = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(ADDRESS, 2, INDEX, coordinator_bind_address=ADDRESS)
AUTO, EXPLICIT = (
    jax.make_mesh((jax.device_count(),), ("data",), (kind,)) for kind in (AxisType.Auto, AxisType.Explicit)
)
LAST = {"data": jax.device_count() - 1}


class Slow(logging.Handler):
    """One process writes its reports long after the other."""

    def emit(self, record):
        time.sleep(0.2 * INDEX)


logging.getLogger("gradguard").addHandler(Slow())


def put(x, *spec, mesh=AUTO):
    return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, jax.P(*spec)), x.__getitem__)


def rows(last):
    return np.where(np.arange(8) == 7, last, 2).astype(np.float32)


def loss(w, x):
    return jnp.mean(jnp.log(w * x))


ONE = np.float32(1)[...]
W, HEALTHY, NAN, NEGATIVE = put(ONE), *(put(rows(last), "data") for last in (2, np.nan, -1))


def every_process_reports_and_skips():
    reports, optimizer = [], gg.guard(optax.sgd(0.1))

    @jax.jit
    def step(w, state, x):
        updates, state = optimizer.update(gg.checked_grad(loss, on_fault=reports.append)(w, x), state)
        return w + updates, state

    w, state = W, jax.jit(optimizer.init)(W)
    for x in (HEALTHY, NAN, HEALTHY):
        w, state = jax.block_until_ready(step(w, state, x))
    gg.wait()
    ((finding,),) = [report.findings for report in reports]
    assert (finding.leaves, finding.input, finding.details["shard"]) == (["w"], "x", LAST)
    assert (reports[0].count, state.skipped) == (1, 1)


def the_line_is_found_together():
    finding = gg.explain(loss)(W, NEGATIVE).findings[0]
    assert (finding.operation, finding.details["shard"]) == ("jnp.log", LAST)
    with pytest.raises(gg.GradientError, match="jnp.log got"):
        gg.checked(jax.jit(loss))(W, NEGATIVE)


def masked_root(w, x):
    return jnp.mean(jnp.where(x > 0, jnp.sqrt(w * x), 0))


def a_patch_is_proven_together():
    report = gg.explain(masked_root)(put(rows(3), "data"), NEGATIVE)
    assert report.findings[0].details["proof"]["verdict"] == "right" and report.patch(), report


def stops_at_the_fifth_step(step, *args, match="NaN"):
    for _ in range(2):
        for _ in range(4):
            jax.block_until_ready(step(*args))
        with pytest.raises(Exception, match=f"GradientError: .*{match}"):
            jax.block_until_ready(step(*args))
        gg.wait()


def loops_stop_at_the_same_step():
    stops_at_the_fifth_step(jax.jit(gg.checked_grad(loss)), W, NAN)
    with jax.set_mesh(EXPLICIT):
        args = put(ONE, mesh=EXPLICIT), put(rows(np.nan), "data", mesh=EXPLICIT)
        stops_at_the_fifth_step(jax.jit(gg.checked_grad(loss)), *args)
    mean = gg.checked_grad(lambda w, x: jax.lax.pmean(loss(w, x), "data"))
    mapped = jax.shard_map(mean, mesh=AUTO, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    stops_at_the_fifth_step(jax.jit(mapped), W, NAN)
    optimizer = gg.guard(optax.sgd(0.1), max_skips=1)
    guarded = jax.jit(lambda w, x: optimizer.update(jax.grad(loss)(w, x), optimizer.init(w)))
    stops_at_the_fifth_step(guarded, W, NAN, match="skipped")
    stops_at_the_fifth_step(jax.jit(lambda x: gg.check(x, x > 0, "positive")), NEGATIVE, match="positive")


def unrelated_collectives_do_not_hang():
    def step(w, x, other):
        waves = [jnp.sin(other @ other.T * k) for k in range(12)]
        centred = [jax.lax.fori_loop(0, 2, lambda _, c: c - c.mean(0), wave) for wave in waves]
        return gg.checked_grad(loss)(w, x), [jnp.sort(a, axis=0) @ b for a, b in zip(waves, centred)]

    other = put(np.random.default_rng(0).random((256, 256), np.float32), "data")
    stops_at_the_fifth_step(jax.jit(step), W, put(rows(np.nan)), other)


def only_wait_raises_what_one_process_may_not_know():
    def handler(report):
        if INDEX == 0:
            raise KeyError("only here")

    step = jax.jit(gg.checked_grad(loss, on_fault=handler))
    for _ in range(8):
        jax.block_until_ready(step(W, NAN))
        gg.checked(jnp.sin)(1.0)
    if INDEX == 0:
        with pytest.raises(KeyError, match="only here"):
            gg.wait()
    gg.wait()


def wait_sees_a_step_that_is_still_running():
    step = jax.jit(gg.checked_grad(loss))
    for _ in range(4):
        time.sleep(0.1 * INDEX)
        step(W, NAN)
        with pytest.raises(gg.GradientError):
            gg.wait()


every_process_reports_and_skips()
the_line_is_found_together()
a_patch_is_proven_together()
loops_stop_at_the_same_step()
unrelated_collectives_do_not_hang()
only_wait_raises_what_one_process_may_not_know()
wait_sees_a_step_that_is_still_running()
print("all passed")

"""What XLA's CUDA compiler makes of a healthy step. `.ci/run` runs this for 1 device and for 8:

H100_COUNT=8 pytest -p h100 tests/device/compiled_for_h100.py
"""

import functools
import re

import adam_steps
import h100
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import gradguard as gg

cost = functools.cache(adam_steps.cost)
CLIPPED = "`clip_by_global_norm`"
SLACK = 1.15  # XLA's order of kernels decides whether a layer or two more are alive at once
one_device = pytest.mark.skipif(h100.COUNT > 1, reason="it needs no more than one device")


@pytest.mark.parametrize("form", [*adam_steps.WITH_CALLBACK, *adam_steps.WITHOUT_CALLBACK])
def test_a_step_waits_once_at_most_with_the_scratch_of_a_clipped_one(form):
    assert cost(form).waits == (form in adam_steps.WITH_CALLBACK)
    assert cost(form).scratch <= SLACK * cost(CLIPPED).scratch


@pytest.mark.parametrize("form", adam_steps.WATCHED)
def test_a_watched_step_never_waits(form):
    watched = adam_steps.WATCHED[form]()
    assert watched.waits == 0 and watched.scratch <= SLACK * cost(CLIPPED).scratch


@one_device
@pytest.mark.parametrize("form", adam_steps.WITH_CALLBACK)
def test_no_parameter_is_copied(form):
    assert not re.search(r"= f32\[1024,1024\]\S* copy\(", cost(form).text)


@one_device
@pytest.mark.parametrize("form", ["`@checked` on the loss", "`check` in each layer", "`monitor`"])
def test_a_loop_waits_only_at_its_end(form):
    assert cost(form, 100)[:2] == (1, 0)
    # It may keep one copy of the parameters, which are those of its first failing iteration.
    assert cost(form, 100).scratch <= cost("plain JAX", 100).scratch + adam_steps.PARAMETER_MIB + 1


@one_device
def test_a_wait_in_a_loop_would_be_seen(settings):
    settings(report_in_loops=True)
    assert adam_steps.cost("`check` in each layer", 100)[:2] == (0, 1)


@pytest.mark.skipif(h100.COUNT == 1, reason="it needs a mesh")
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit, "manual"])
def test_sharded_parameters_are_never_whole(kind):
    mesh = h100.MESH if kind == "manual" else h100.MESH.update(axis_types=(kind,))
    whole = jax.NamedSharding(mesh, jax.P())

    def gathered(w):
        if kind == "manual":
            return lax.all_gather(w, "data", tiled=True)
        return jax.sharding.reshard(w, whole) if mesh.explicit_axes else lax.with_sharding_constraint(w, whole)

    def loss(stack, x):
        return jnp.mean(lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ gathered(w)), None)), x, stack)[0] ** 2)

    def scratch(grad):
        step = lambda stack, x: stack - 1e-3 * grad(loss)(stack, x)
        if kind == "manual":
            specs = jax.P(None, "data"), jax.P("data")
            step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[0])
        stack, x = (
            h100.array((48, 1024, 1024), spec=(None, "data"), mesh=mesh),
            h100.array((64, 1024), spec=("data",), mesh=mesh),
        )
        return h100.cost(jax.jit(step, donate_argnums=0, out_shardings=stack.sharding), stack, x).scratch

    one_shard = 192 / h100.COUNT
    assert scratch(gg.checked_grad) <= scratch(jax.grad) + one_shard + 4


def checked_test(x):
    goes_on = jnp.sqrt(x[0]) * x[1] > 1
    gg.check(x, ~goes_on, "it has ended")
    return goes_on


root_grad = gg.checked_grad(lambda x: jnp.sum(jnp.sqrt(x)))
SINGLE_RESULTS = {
    "program": root_grad,
    "loop": lambda x: (lax.while_loop(lambda x: x[0] > 0, root_grad, x), x),
    "loop's test": lambda x: (lax.while_loop(checked_test, jnp.sin, x), x),
}


@one_device
@pytest.mark.parametrize("name", SINGLE_RESULTS)
def test_a_single_result_does_not_abort_the_compiler(name, settings):
    """It would end this process. The array has no mesh, since only then is it tested in the form that XLA fuses."""
    settings(report_in_loops=True)
    with jax.default_device(h100.DEVICES[0]):
        cost = h100.cost(jax.jit(SINGLE_RESULTS[name]), jax.ShapeDtypeStruct((2,), jnp.float32))
    assert cost.waits + cost.waits_in_loops == 1


def narrow_loss(w, x):
    return jnp.sum(w.astype(jnp.float32) * x)


GUARD = gg.guard(optax.identity(), on_fault="status")
NARROWING = {
    "checked_grad": gg.checked_grad(narrow_loss),
    "checked": gg.checked(lambda w, x: x.astype(jnp.float16)),
    "guard": lambda w, x: GUARD.update(jax.grad(narrow_loss)(w, x), GUARD.init(w)),
}


@one_device
@pytest.mark.parametrize("size", [64, 8192])
@pytest.mark.parametrize("name", NARROWING)
def test_a_float16_value_is_tested_as_float16(name, size):
    """XLA drops a conversion to float16 and back, and with it the overflow."""
    text = h100.cost(jax.jit(NARROWING[name]), h100.array((size,), jnp.float16), h100.array((size,))).text
    narrow = set(re.findall(r"(%\S+) = f16\[", text))
    assert narrow.intersection(re.findall(r" is-finite\((%[^)]+)\)", text))

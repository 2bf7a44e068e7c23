"""`stabilize` and `in_float64` take Python code that needs values, as far as an eager `jax.grad` does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradguard as gg

X = np.array([1.5, -2.0], np.float32)


def needs_values(x, weight):
    if x[0] * weight > 0:
        x = 2 * x
    while jnp.sum(jax.nn.relu(x)) > 2:
        x = x / 2
    count = (x > 0).sum()
    scale = float(jnp.sqrt(2.0)) + np.sum(jnp.ones(2)) + float(lax.stop_gradient(x[0])) + count.item()
    doubled = lax.fori_loop(0, count, lambda _, y: 2 * y, x)
    return scale * jnp.sum(x[x > 0] ** 2) + doubled[: int(count)].sum() * sum(jnp.argsort(x).tolist()) * weight


@pytest.mark.parametrize("wrap", [gg.in_float64, pytest.param(gg.stabilize, marks=pytest.mark.slow)])
def test_branches_masks_and_conversions(wrap):
    calls = []

    def outer(wrap, x, weight):
        return wrap(lambda x: calls.append(wrap) or needs_values(x, weight))(x)

    found = jax.value_and_grad(outer, (1, 2))(wrap, jnp.asarray(X), 3.0)
    assert calls == [wrap]
    expected = jax.value_and_grad(outer, (1, 2))(lambda fun: fun, jnp.asarray(X), 3.0)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), found, expected)


@pytest.mark.parametrize("wrap", [gg.in_float64, gg.stabilize])
def test_what_jax_refuses_is_refused(wrap):
    for convert in (float, np.asarray):
        with pytest.raises(TypeError):  # the derivative would silently be lost
            jax.grad(wrap(lambda x, convert=convert: x * convert(2 * x)))(1.0)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jax.vmap(wrap(lambda x: x if x > 0 else -x))(X)


def test_a_branch_is_taken_as_in_64_bits():
    def sign_of_gap(a, b):
        return a * 0 + 1 if a**2 - b**2 > 8192.5 else a * 0 - 1

    a, b = jnp.float32(4097), jnp.float32(4096)
    assert (sign_of_gap(a, b), gg.in_float64(sign_of_gap)(a, b)) == (-1, 1)


def test_a_custom_rule_and_a_shard_map_that_close_over_values():
    def loss(x):
        offset = jnp.ones(2)
        shifted = jax.custom_jvp(lambda y: y + offset)
        shifted.defjvp(lambda primals, tangents: (primals[0] + 1, 3 * tangents[0]))
        mesh = jax.sharding.Mesh(jax.devices()[:1], ("i",))
        y = jax.shard_map(lambda y: 2 * y, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(shifted(x))
        return y.sum() if y[0] > 0 else 0.0

    assert jax.grad(gg.in_float64(loss))(jnp.asarray(X)).tolist() == [6, 6]


def test_a_cast_computes_nothing_ahead():
    calls = []

    def loss(x):
        offset = jax.pure_callback(lambda: calls.append(1) or np.float32(1), jax.ShapeDtypeStruct((), np.float32))
        return jnp.sum(x + offset.astype(jnp.float32))

    assert jax.grad(gg.stabilize(loss))(jnp.asarray(X)).tolist() == [1, 1] and calls == [1]

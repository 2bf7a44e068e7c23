"""Run by `test_meshes.py`, in a process with 4 CPU devices: verifying around and inside `shard_map` and `pmap`.

A rule's error is an argument, so that one compiled verifier sees both a healthy and a wrong gradient.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from support import blames, further

import gradguard as gg

P = jax.P
W, X = np.float32([0.3, -0.5]), np.float32(np.random.default_rng(0).normal(size=(8, 2)))
RIGHT, WRONG = np.float32([3, 2])
SPECS = P(), P("d"), P()


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("d",), axis_types=(kind,))


@jax.custom_vjp
def cube(x, factor):
    return x**3


cube.defvjp(lambda x, factor: (x**3, (x, factor)), lambda saved, g: (saved[1] * saved[0] ** 2 * g, None))


def loss(w, x, factor):
    y = cube(x @ w, factor)  # culprit
    halo = lax.ppermute(y, "d", [(0, 1), (1, 2), (2, 3)])
    return lax.pmean(jnp.mean(y + y * halo), "d")


@jax.custom_vjp
def summed_forward(x):
    return lax.psum(x, "d")


summed_forward.defvjp(lambda x: (lax.psum(x, "d"), None), lambda _, g: (g,))


@jax.custom_vjp
def summed_backward(x):
    return x


summed_backward.defvjp(lambda x: (x, None), lambda _, g: (lax.psum(g, "d"),))


def test_around_a_shard_map_on_explicit_axes():
    mesh = mesh_of(AxisType.Explicit)
    sharded = jax.shard_map(loss, mesh=mesh, in_specs=SPECS, out_specs=P())
    w, x = jax.device_put((W, X), (NamedSharding(mesh, P()), NamedSharding(mesh, P("d"))))
    with jax.set_mesh(mesh):
        verify = jax.jit(gg.verify_grad(sharded))
        assert [verify(w, x, factor).verdict for factor in (RIGHT, WRONG)] == ["right", "wrong"]


@pytest.mark.matrix
def test_around_a_pmap():
    mapped = jax.pmap(loss, "d", in_axes=(None, 0, None))
    verify = jax.jit(gg.verify_grad(lambda w, factor: mapped(w, X.reshape(4, 2, 2), factor)[0]))
    assert [verify(W, factor).verdict for factor in (RIGHT, WRONG)] == ["right", "wrong"]


@pytest.mark.parametrize("check_vma", [True, further(False)])
def test_inside_a_shard_map_each_shard_gets_the_slopes_of_its_own_gradient(check_vma):
    def both(*args):
        result = gg.verify_grad(loss)(*args)
        return result.ok[None], result.numeric[None], jax.grad(loss)(*args)[None]

    run = jax.jit(jax.shard_map(both, mesh=mesh_of(), in_specs=SPECS, out_specs=P("d"), check_vma=check_vma))
    ok, numeric, gradient = run(W, X, RIGHT)
    assert np.all(ok) and not np.any(run(W, X, WRONG)[0])
    np.testing.assert_allclose(numeric, gradient, rtol=1e-4)


def test_steps_that_are_picked_inside_a_pmap():
    reports = []
    step = jax.pmap(gg.checked_grad(loss, verify=2, on_fault=reports.append), "d", in_axes=(None, 0, None))
    for factor in (RIGHT, WRONG):
        assert not reports
        for i in range(8):
            jax.block_until_ready(step(W + i, X.reshape(4, 2, 2), factor))
        gg.wait()
    (finding,) = reports[0].findings
    assert finding.kind == "wrong" and blames(finding)
    assert (finding.details["pattern"], finding.details["arguments"]) == ("factor", ["x"])


def test_a_result_that_is_not_replicated():
    sharded = jax.shard_map(
        lambda w, x: jnp.sum(x @ w), mesh=mesh_of(), in_specs=SPECS[:2], out_specs=P(), check_vma=False
    )

    def total(w):
        return sharded(w, X)  # culprit

    (finding,) = gg.explain(total, verify=True)(W).findings
    assert finding.details["pattern"] == "shards" and blames(finding)


@pytest.mark.matrix
def test_a_rule_with_collectives_in_a_loop_on_two_axes():
    @jax.custom_vjp
    def product(w, x, factor):
        return lax.psum(x @ w, "b")

    def backward(saved, g):
        w, x, factor = saved
        return factor / RIGHT * lax.psum(g @ x, "a"), jnp.outer(g, w), None

    product.defvjp(lambda *args: (product(*args), args), backward)

    def layers(w, x, factor):
        layer = lambda _, scale: (None, jnp.sum(product(w, scale * x, factor) ** 2))
        return lax.psum(lax.scan(layer, None, jnp.arange(1.0, 3.0))[1].sum(), "a")

    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    verify = jax.jit(
        gg.verify_grad(jax.shard_map(layers, mesh=mesh, in_specs=(P("b"), P("a", "b"), P()), out_specs=P()))
    )
    assert [verify(W, X, factor).verdict for factor in (RIGHT, WRONG)] == ["right", "wrong"]


@pytest.mark.matrix
def test_collectives_over_two_axes_at_once():
    both = ("a", "b")

    def exchanges(x):
        x = lax.all_gather(x, both)[2] * lax.ppermute(x, both, [(i, (i + 1) % 4) for i in range(4)])
        return x * lax.all_to_all(jnp.sin(x), both, 0, 0, tiled=True) * lax.psum_scatter(x, both)

    mesh = jax.make_mesh((2, 2), both, axis_types=(AxisType.Auto,) * 2)
    sharded = lambda x: jax.shard_map(exchanges, mesh=mesh, in_specs=P(both), out_specs=P(both))(x) @ X.ravel()
    result = gg.verify_grad(sharded)(x := jnp.linspace(0.1, 1, 16))
    assert result.ok
    np.testing.assert_allclose(result.numeric, jax.jit(jax.grad(sharded))(x), rtol=1e-3)


def test_tensor_parallel_rules_are_no_fault_inside_a_pmap():
    def layer(w, x):
        return jnp.sum(summed_forward(jnp.tanh(x @ summed_backward(w))) ** 2)

    result = jax.pmap(gg.verify_grad(layer), "d", in_axes=(None, 0))(W, X.reshape(4, 2, 2))
    assert result.verdict == "deliberate" and "one direction" in result.reason

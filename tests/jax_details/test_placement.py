"""Canaries for what gradguard learns of meshes, loops and devices while a program is traced or lowered."""

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import jet
from jax.extend import core
from jax.interpreters import batching, mlir
from support import python

from gradguard._jax import lowering, meshes, primitives
from gradguard._jax.equations import jaxpr_and_consts
from gradguard._jax.placement import program_placement

X = np.arange(1, 3, dtype=np.float32)
MESH = jax.sharding.Mesh(np.array(jax.devices()[:1]), "x")

# An identity that shows its lowering context to a function.
probe_p = core.Primitive("canary_probe")
probe_p.multiple_results = True
probe_p.def_impl(lambda x, look: [x])
probe_p.def_abstract_eval(lambda x, look: [x])
mlir.register_lowering(probe_p, lambda ctx, x, look: [look(ctx), x][1:], cacheable=False)
batching.primitive_batchers[probe_p] = lambda args, dims, look: (args, dims)
primitives.register(probe_p, lambda look: 1)


def probe(x, look=lambda ctx: None):
    return probe_p.bind(x, look=look)[0]


def answer_while_lowering(question, wrap=lambda f: f, lower=lambda f: f.lower(X)):
    answers = []
    lower(jax.jit(wrap(lambda x: probe(x, lambda ctx: answers.append(question(ctx))))))
    return answers[-1]


@pytest.mark.parametrize(
    ("wrap", "in_loop"),
    [
        (lambda f: f, False),
        (lambda f: lambda x: lax.cond(x[0] > 0, f, f, x), False),
        (lambda f: lambda x: lax.while_loop(lambda x: x[0] < 0, f, x), True),
    ],
)
def test_a_lowering_rule_knows_where_it_is(wrap, in_loop):
    placement = answer_while_lowering(program_placement, wrap)
    assert (placement.in_loop, placement.devices, placement.local_count) == (in_loop, 1, 1)


def test_a_lowering_rule_knows_its_platform_and_an_export():
    for_tpu = lambda f: f.trace(X).lower(lowering_platforms=("tpu",))
    assert answer_while_lowering(lowering.platform, lower=for_tpu) == "tpu"
    assert answer_while_lowering(lowering.is_exporting, lower=lambda f: jax.export.export(f)(X))
    assert not answer_while_lowering(lowering.is_exporting)


def test_the_rules_of_one_program_share_a_dict():
    def count(ctx):
        memory = lowering.memory(ctx)
        memory["canary"] = memory.get("canary", 0) + 1
        return memory["canary"]

    assert [answer_while_lowering(count, lambda f: lambda x: f(f(x))) for _ in range(2)] == [2, 2]


def test_the_manual_axes_are_those_of_shard_map_and_pmap_but_not_of_vmap():
    def axes_under(wrap):
        found = []
        jax.make_jaxpr(wrap(lambda x: found.append(meshes.manual_axes()) or x))(X[None])
        return found[0]

    assert axes_under(lambda f: jax.shard_map(f, mesh=MESH, in_specs=jax.P(), out_specs=jax.P())) == {"x": 1}
    assert axes_under(lambda f: jax.pmap(jax.vmap(f, axis_name="batch"), "p")) == {"p": 1}
    assert axes_under(lambda f: lambda x: jax.pmap(f, "p").lower(X[None]) and x) == {"p": 1}
    assert axes_under(lambda f: jax.vmap(f, axis_name="batch")) == {}


def test_a_type_says_along_which_axes_a_value_varies():
    def body(same, varying):
        passed = meshes.barrier([same, varying, meshes.as_varying(same, ("x",))])
        assert list(map(meshes.varying_axes, passed)) == [set(), {"x"}, {"x"}]

    mapped = jax.shard_map(body, mesh=MESH, in_specs=(jax.P(), jax.P("x")), out_specs=None)
    assert meshes.shard_map_axes(jaxpr_and_consts(jax.make_jaxpr(mapped)(X, X))[0].eqns[-1]) == ("x",)


def test_an_identity_primitive_works_under_jet_and_linear_transpose():
    _, (term,) = jet.jet(probe, [jnp.asarray(X)], [[jnp.asarray(X)]])
    (cotangent,) = jax.linear_transpose(probe, X)(X)
    assert term.tolist() == cotangent.tolist() == X.tolist()


def test_a_rule_for_dead_code_is_asked():
    primitive, asked = core.Primitive("canary_for_dce"), []
    primitive.def_abstract_eval(lambda x: x)
    primitives.register_dce_rule(primitive, lambda used, eqn: asked.append((used, eqn.primitive)) or ([False], None))
    jax.jit(lambda x: [primitive.bind(x), x][1]).lower(X)
    assert asked[0] == ([False], primitive)


@pytest.mark.slow
def test_a_lowering_rule_is_told_its_devices_on_request():
    code = """
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 3)
from jax.extend import core
from jax.interpreters import mlir
from gradguard._jax import lowering, primitives

probe = core.Primitive("probe")
probe.def_abstract_eval(lambda x, devices: x)
look = lambda ctx: print(lowering.device_count(ctx), *(device.id for device in lowering.devices(ctx)))
mlir.register_lowering(probe, lambda ctx, x, devices: [look(ctx), x][1:], cacheable=False)
sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[1:]), "x"), jax.P("x"))
jax.jit(lambda x: probe.bind(x, devices=primitives.device_request())).lower(jax.device_put(np.ones(2), sharding))
"""
    run = python("-c", code)
    assert run.stdout.split() == ["2", "1", "2"], run.stderr

"""Canaries for what gradguard reads out of equations: their primitives' names, parameters and constants."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core

from gradguard._jax import arrays, custom_rules, equations, kernel_names, runtime_errors
from gradguard._jax.config import caches_compilations, enable_x64, is_debugging, listening
from gradguard._jax.custom_rules import is_missing_forward_rule
from gradguard._jax.primitives import without_dead_code
from gradguard._jax.solves import equation_of_solve
from gradguard._jax.source_files import JAX_FOLDER
from gradguard._jaxpr import sites
from gradguard._jaxpr.identify.jax_calls import original_of
from gradguard._jaxpr.rewrite.side_effects import quiet_rule

X = np.arange(1, 3, dtype=np.float32)
MESH = jax.sharding.Mesh(np.array(jax.devices()[:1]), "x")


def trace(fun, *args):
    return equations.jaxpr_and_consts(jax.make_jaxpr(fun)(*args or [X]))[0]


def with_jvp(fun):
    custom = jax.custom_jvp(fun)
    custom.defjvps(lambda t, out, x: t)
    return custom


def with_vjp(fun):
    custom = jax.custom_vjp(fun)
    custom.defvjp(lambda x: (x, None), lambda _, g: (g,))
    return custom


HOLDERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "shard_map": lambda f: jax.shard_map(f, mesh=MESH, in_specs=jax.P(), out_specs=jax.P()),
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "while": lambda f: lambda x: lax.while_loop(lambda c: c[0] < 0, f, x),
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, f, lambda x: x, x),
    "solve": lambda f: lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: f(b)),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_the_body_of_each_call_and_loop_is_found(name):
    """A primitive that isn't known to have a body is taken for a single operation, with no error."""
    found = [site for site in sites.all_sites(trace(HOLDERS[name](lambda x: lax.sin(x)))) if site.name == "sin"]
    assert len(found) == 1 and found[0].parent is not None
    assert (found[0].parent.name in sites.SEALED) == (name in ("custom_jvp", "custom_vjp", "solve"))
    assert (found[0].parent.name in sites.REMAT) == (name == "checkpoint")


def test_the_operands_of_a_scan_are_told_apart():
    fun = lambda a, b, c: lax.scan(lambda carry, x: ((carry[0] * a, carry[1] + x), None), (b, b), c)
    assert equations.scan_counts(trace(fun, X, X, X).eqns[-1]) == (1, 2)


def test_a_checkpoint_gives_its_options():
    policy = jax.checkpoint_policies.dots_saveable
    (eqn,) = trace(jax.checkpoint(lax.sin, policy=policy, prevent_cse=False)).eqns
    assert equations.checkpoint_options(eqn) == {"policy": policy, "prevent_cse": False}


def test_donation_and_platform_branches_show_in_parameters():
    assert trace(jax.jit(lambda x: x + x, donate_argnums=0)).eqns[0].params["donated_invars"] == (True,)
    cond = trace(lambda x: lax.platform_dependent(x, cuda=lax.sin, default=lax.cos)).eqns[-1]
    assert cond.params["branches_platforms"] == (("cuda",), None)


@pytest.mark.parametrize(
    "effect",
    [
        lambda x: jax.debug.print("{}", x),
        lambda x: jax.debug.callback(print, x),
        lambda x: jax.debug.inspect_array_sharding(x, callback=print),
        lambda x: jax.experimental.io_callback(print, None, x),
    ],
)
def test_a_side_effect_is_recognised(effect):
    (site,) = sites.all_sites(trace(effect))
    assert quiet_rule(site) is not None


def test_equations_with_other_settings_have_other_keys():
    def fun(x):
        with jax.threefry_partitionable(not jax.threefry_partitionable.value):
            y = lax.sin(x)
        return lax.sin(lax.sin(y))

    changed, first, second = (equations.settings_key(eqn, {}) for eqn in trace(fun).eqns)
    assert changed != first == second


def test_a_literal_keeps_its_dtype_when_64_bits_are_turned_on():
    loop = trace(lambda x: lax.fori_loop(0, 3, lambda i, total: total + x[i], 0.0))
    literals = [atom for site in sites.all_sites(loop) for atom in site.eqn.invars if isinstance(atom, core.Literal)]
    with enable_x64(True):
        used = jax.eval_shape(lambda: [jnp.asarray(equations.literal_value(atom)) for atom in literals])
    assert {x.dtype.name for x in used} == {"float32", "int32"}


def test_a_numpy_constant_can_be_taken_out_of_its_wrapper():
    (constant,) = jax.make_jaxpr(lambda x: x * X)(X).consts
    assert isinstance(arrays.inner_array(constant), np.ndarray)
    assert isinstance(arrays.as_result(constant), np.ndarray | jax.Array)
    assert arrays.is_copy_of(X, arrays.numpy_array_in(constant))


def test_a_mutable_array_is_recognised():
    assert arrays.is_ref(jax.new_ref(jnp.asarray(X))) and not arrays.is_ref(jnp.asarray(X))


def test_a_key_is_made_again_from_its_bits():
    key = jax.random.key(0, impl="rbg")
    assert arrays.wrap_key_data(jax.random.key_data(key), key.dtype).dtype == key.dtype


def test_the_rules_of_a_custom_function_are_found():
    first, second, third = (lambda *args: None for _ in range(3))
    by_argument, whole = jax.custom_jvp(lax.sin), jax.custom_vjp(lax.sin)
    by_argument.defjvps(first)
    whole.defvjp(second, third)
    assert first in custom_rules.rules_of(by_argument) and custom_rules.rules_of(whole) == [second, third]


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_custom_call_names_its_function_its_rule_and_its_arguments(kind):
    def wave(height, angle):
        return height * lax.sin(angle)

    def rule(saved, given):
        return given

    fun = jax.custom_jvp(wave) if kind == "jvp" else jax.custom_vjp(wave)
    fun.defjvp(rule) if kind == "jvp" else fun.defvjp(lambda height, angle: (height, None), rule)
    (eqn,) = trace(fun, X, X).eqns
    assert custom_rules.custom_name(eqn) == "wave"
    assert custom_rules.rule_definition(eqn) == (__file__, rule.__code__.co_firstlineno, "rule")
    assert [custom_rules.custom_argument(eqn, i) for i in range(2)] == ["height", "angle"]
    assert len(custom_rules.rules_with_own_lines(eqn)) in ((1,) if kind == "jvp" else (1, 2))


def test_an_implicit_solve_is_recognised_and_gives_its_residual():
    linear = trace(lambda b: lax.custom_linear_solve(lambda x: 2 * x, b, lambda _, b: b / 2)).eqns[-1]
    root = trace(lambda x: lax.custom_root(lambda x: 2 * x, x, lambda _, x: x, lambda _, y: y)).eqns[-1]
    assert custom_rules.is_implicit_solve(linear) and custom_rules.is_implicit_solve(root)
    residual, count = equation_of_solve(linear, [X])
    assert count == 1 and residual([X])[0].tolist() == X.tolist()
    if root.primitive.name != "custom_jvp_call":  # older JAX keeps the function out of reach
        assert equation_of_solve(root, [X])[0]([X])[0].tolist() == (2 * X).tolist()


def test_high_level_primitives_are_replaced_in_a_lowered_jaxpr():
    fun = lambda x: lax.custom_root(lambda x: 2 * x, x, lambda _, x: lax.sin(x), lambda _, y: y)
    jaxpr = trace(fun)
    assert equations.is_high(jaxpr) == any(eqn.primitive.name == "call_hi_primitive" for eqn in jaxpr.eqns)
    lowered, _ = equations.jaxpr_and_consts(equations.lowered_jaxpr(fun, [X]))
    assert "sin" in [site.name for site in sites.all_sites(lowered)]


def test_a_function_of_jaxs_that_depends_on_the_dtype_is_found_again():
    assert original_of(trace(jnp.sinc).eqns[0]) is not None


def test_the_names_in_gradguards_tables_are_still_those_of_primitives():
    text = "".join(path.read_text(encoding="utf-8") for path in Path(JAX_FOLDER).rglob("*.py"))
    quoted = set(re.findall(r"""["'](\w+)["']""", text))
    names = sites.ELEMENTWISE | sites.MOVES | sites.PRODUCTS | sites.STEPS | kernel_names.KERNELS
    # Each of these is in some supported versions only.
    elsewhere = set("mpmd_map scaled_dot triton_kernel_call log2 stack tile unstack".split())
    assert {name for name in names - quoted - elsewhere if not name.endswith("_wrapper")} == set()


def test_a_foreign_call_is_told_from_an_annotation():
    lowered = lambda fun: jax.jit(fun).lower(X).as_text()
    assert kernel_names.FOREIGN_CALL.search(lowered(lambda x: jax.ffi.ffi_call("kernel", jax.typeof(X))(x)))
    constrained = lambda x: lax.with_sharding_constraint(x, jax.NamedSharding(MESH, jax.P("x")))
    assert not kernel_names.FOREIGN_CALL.search(lowered(constrained))


def test_running_out_of_memory_is_recognised():
    with pytest.raises(Exception) as caught:
        jax.jit(lambda x: jnp.broadcast_to(x[0], (2**25, 2**25)))(X).block_until_ready()  # 4 PB
    assert runtime_errors.is_out_of_memory(caught.value)


def test_a_primitive_without_a_kernel_for_the_cpu_is_recognised():
    primitive = core.Primitive("canary_without_lowering")
    primitive.def_abstract_eval(lambda x: x)
    with pytest.raises(NotImplementedError) as caught:
        jax.jit(primitive.bind).trace(X).lower(lowering_platforms=("cpu",))
    assert runtime_errors.kernel_missing_on_cpu(caught.value) == "the kernel canary_without_lowering"


def test_jaxs_settings_can_be_read():
    assert not is_debugging() and isinstance(caches_compilations(), bool)
    for mode in (jax.debug_nans, jax.debug_infs, jax.disable_jit):
        with mode(True):
            assert is_debugging()


def test_a_listener_hears_of_a_trace_until_it_is_removed():
    events = []
    with listening(lambda event, seconds, **details: events.append(event)):
        jax.jit(lambda x: x).lower(X)
    heard = len(events)
    jax.jit(lambda x: x).lower(X)
    assert len(events) == heard > 0


def test_forward_mode_through_a_custom_vjp_leaves_an_equation_that_can_be_told():
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))
    equations = lambda fun: jax.make_jaxpr(lambda x: jax.jvp(fun, [x], [x]))(1.0).eqns
    assert any(map(is_missing_forward_rule, equations(double)))
    assert not any(map(is_missing_forward_rule, equations(jnp.sin)))


def test_dead_code_is_removed_and_the_inputs_stay():
    jaxpr = without_dead_code(trace(lambda x, y: (jnp.sin(x), jnp.cos(y)), X, X), 1)
    assert (len(jaxpr.invars), [eqn.primitive.name for eqn in jaxpr.eqns]) == (2, ["cos"])


def test_a_differentiated_custom_vjp_whose_constant_left_a_loop_can_be_differentiated_again():
    @jax.custom_vjp
    def product(w, x):
        return jnp.arange(2.0, 4) * w * x

    product.defvjp(lambda w, x: (product(w, x), (w, x)), lambda saved, g: (product(g, saved[1]), product(g, saved[0])))
    loss = lambda w: lax.scan(lambda h, _: (product(w, h), None), jnp.ones(2), length=3)[0].sum()
    jaxpr, consts = equations.jaxpr_and_consts(jax.make_jaxpr(jax.value_and_grad(loss))(X))
    jaxpr = equations.with_params(jaxpr, custom_rules.with_forwarding_mended)
    again = jax.grad(lambda w: jax.core.eval_jaxpr(jaxpr, consts, w)[0])(X)
    np.testing.assert_allclose(again, jax.grad(loss)(X))

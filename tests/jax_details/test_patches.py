"""Canaries for `_jax/patches/`: each change to JAX still takes effect, and changes no number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from jax.interpreters import mlir

from gradguard._calls.logging_trace import run_logged
from gradguard._calls.operation_log import OperationLog
from gradguard._jax.equations import jaxpr_and_consts
from gradguard._jax.patches.array_reads import SEES_ALL_READS, count_reads, host_view, noting_reads, read_unnoted
from gradguard._jax.patches.cache_keys import float64_context, trial_context
from gradguard._jax.patches.lowering_rules import when_lowered, wrap_main_function, wrap_rules
from gradguard._jax.stablehlo import last_operation
from gradguard._jax.tracing import trace_state
from gradguard._jaxpr.compile.constants import as_written

X = np.arange(1, 3, dtype=np.float32)


def constants_as_written(fun, x):
    jaxpr, _ = jaxpr_and_consts(jax.make_jaxpr(fun)(x))
    return [as_written(atom.val) for eqn in jaxpr.eqns for atom in eqn.invars if isinstance(atom, core.Literal)]


@pytest.mark.parametrize(
    ("number", "dtype"),
    [(1e-50, np.float32), (1e-8, np.float16), (np.float64(0.1), np.float32), (np.complex128(0.1j), np.complex64)],
)
def test_a_constant_is_seen_before_it_is_rounded(number, dtype):
    assert number in constants_as_written(lambda x: x * number, X.astype(dtype))


def test_a_rounded_constant_is_still_known_in_a_vmapped_derivative():
    assert 1e-50 in constants_as_written(jax.vmap(jax.grad(lambda x: x * 1e-50)), X)


READS = [float, bool, complex, lambda x: x.item(), lambda x: x.tolist(), lambda x: x.tobytes(), jax.device_get]


@pytest.mark.parametrize("read", READS + [np.asarray, np.sin] * SEES_ALL_READS)
def test_a_read_of_an_array_is_noticed(read):
    array, seen, before = jnp.float32(2), [], count_reads()
    with noting_reads(seen.append):
        read(array)
    assert any(each is array for each in seen) and count_reads() > before


def test_a_view_on_the_host_is_no_transfer_and_does_not_prevent_donation():
    array = jax.device_put(X, jax.devices("cpu")[0]) + 0
    with jax.transfer_guard("disallow_explicit"):
        assert host_view(array).tolist() == [1, 2]
    jax.jit(lambda x: x + 1, donate_argnums=0)(array)
    assert array.is_deleted()


def test_computing_with_an_array_is_no_read():
    array, before = jnp.asarray(X), count_reads()
    assert read_unnoted(array + array).tolist() == [2, 4]
    assert count_reads() == before


def test_the_logging_trace_passes_for_the_one_around_it():
    states = []
    run_logged(OperationLog(), lambda: states.append(trace_state()) or [], [])
    assert states == [trace_state()]


def test_the_logging_trace_is_shown_a_cached_jitted_call():
    double, x = jax.jit(lambda x: x + x), jnp.asarray(X)
    double(x), double(x)
    for log in (OperationLog(), OperationLog()):
        run_logged(log, lambda x: [double(x)], [x])
        assert len(log.operations) == 1


def test_a_mesh_can_be_set_under_the_logging_trace_and_still_not_under_jit():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "x")

    def set_mesh():
        with jax.set_mesh(mesh):
            return []

    run_logged(OperationLog(), set_mesh, [])
    with pytest.raises(ValueError, match="set_mesh"):
        jax.make_jaxpr(set_mesh)()


def test_a_wrapped_lowering_rule_is_called_for_every_equation():
    primitive, calls = core.Primitive("canary_for_wrap_rules"), []
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lambda ctx, x: [x])
    wrap_rules([primitive.name], lambda rule: lambda ctx, x: calls.append(ctx.primitive) or rule(ctx, x))
    jax.jit(lambda x: primitive.bind(primitive.bind(x))).lower(X)
    assert calls == [primitive, primitive]


def test_a_rule_can_see_the_finished_program_once():
    primitive, results = core.Primitive("canary_for_when_lowered"), []
    primitive.def_abstract_eval(lambda x: x)
    finish = lambda main: results.append(len(last_operation(main.entry_block).operands))
    mlir.register_lowering(primitive, lambda ctx, x: when_lowered(ctx, finish) or [x], cacheable=False)
    wrap_main_function()
    jax.jit(lambda x: (jax.jit(primitive.bind)(x), primitive.bind(x), x + 1)).lower(X)
    assert results == [3]


def test_jaxs_control_flow_is_in_the_table_of_rules_that_can_be_wrapped():
    assert {"scan", "while", "cond", "jit"} <= {primitive.name for primitive in mlir._lowerings}


@pytest.mark.parametrize("key", [trial_context, float64_context])
def test_a_cache_key_has_a_function_traced_anew_and_keeps_the_first_trace(key):
    traces = []
    fun = jax.jit(lambda x: traces.append(None) or x)
    fun.trace(X)
    with key(True):
        fun.trace(X)
    fun.trace(X)
    assert len(traces) == 2

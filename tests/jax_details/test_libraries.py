"""Canaries for what gradguard assumes of Equinox's and Flax's private workings."""

import importlib.util
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import import_nnx

from gradguard._calls import flax_nnx
from gradguard._calls.call import Call
from gradguard._calls.logging_trace import run_logged
from gradguard._calls.operation_log import OperationLog
from gradguard._jax import equinox_errors
from gradguard._jax.equations import jaxpr_and_consts
from gradguard._jax.library_files import PLUMBING
from gradguard._jaxpr.identify.library_errors import error_calls, is_error_test
from gradguard._jaxpr.sites import all_sites

X = np.arange(1, 3, dtype=np.float32)


@pytest.fixture
def eqx():
    return pytest.importorskip("equinox")


@pytest.fixture
def nnx():
    return import_nnx()


@pytest.mark.parametrize("path", PLUMBING)
def test_a_file_that_reports_leave_out_still_exists(path):
    package, _, rest = path.partition("/")
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"{package} is not installed")
    assert Path(spec.submodule_search_locations[0], rest).exists()


def test_error_if_is_found_in_a_jaxpr_with_its_messages(eqx):
    fun = lambda x, i: eqx.branched_error_if(x, x[0] < 0, i, ["first message", "second message"])
    jaxpr, _ = jaxpr_and_consts(jax.make_jaxpr(fun)(X, 1))
    (test,) = filter(is_error_test, all_sites(jaxpr))
    assert equinox_errors.error_message(test.eqn, 1) == "second message"
    integers = [7 if var.aval.dtype == np.int32 else None for var in test.eqn.invars]
    assert equinox_errors.message_number(test.eqn, integers) == 7
    assert len(error_calls(jaxpr)) == 1


@pytest.mark.parametrize("jit", ["jax", "equinox"])
def test_the_error_of_error_if_is_recognised_and_not_logged(eqx, jit, caplog):
    fun = (jax.jit if jit == "jax" else eqx.filter_jit)(lambda x: eqx.error_if(x, x[0] > 0, "positive"))
    with equinox_errors.unless_a_library_raises():
        fun(jnp.asarray(X)).block_until_ready()
        pytest.fail("error_if did not raise")
    assert caplog.records == []


def counter(nnx):
    class Counter(nnx.Module):
        def __init__(self):
            self.weight, self.calls = nnx.Param(jnp.ones(())), nnx.BatchStat(jnp.zeros(()))
            self.tied = self.weight

    return Counter()


def test_an_nnx_object_is_split_with_each_variable_once(nnx):
    leaves, _ = flax_nnx.split([counter(nnx)])
    found = [(leaf.owner, jax.tree_util.keystr(leaf.path), leaf.is_state) for leaf in leaves]
    assert found == [(0, ".calls.value", True), (0, ".tied.value", False)]


def test_changes_to_copies_of_nnx_objects_are_written_back(nnx):
    model = counter(nnx)

    def count(model):
        model.calls[...] += 1

    flat, layout = (call := Call(count, [model], {})).flat()
    layout.result(jax.jit(flat)(*call.arrays), call.given)
    assert model.calls[...] == 1 and model.tied is model.weight


def test_flax_lets_a_module_be_changed_under_the_logging_trace(nnx):
    model = counter(nnx)
    run_logged(OperationLog(), lambda: setattr(model, "extra", nnx.Param(X)) or [], [])
    with pytest.raises(Exception, match="trace level"):
        jax.make_jaxpr(lambda: setattr(model, "other", nnx.Param(X)))()

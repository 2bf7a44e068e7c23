"""An eager call is logged as it runs, and its Python code is run again only on request."""

import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BAD, GOOD, blames, import_nnx, report_raised_by, root_loss

import gradguard as gg
from gradguard._calls import operation_log


def counted(calls):
    return lambda x: calls.append(1) or root_loss(x)


def test_the_fault_is_explained_on_the_data_that_it_had():
    batches = iter([BAD, GOOD])
    report = report_raised_by(lambda: gg.checked_grad(lambda w: root_loss(w * next(batches)))(jnp.ones(2)))
    assert blames(report.findings[0]) and "got 0.0 at [1]" in report.findings[0].cause
    assert report.patch() == "" and "did not fail in this way" in report.findings[0].fix


@pytest.mark.proofs
def test_edits_are_tried_when_a_patch_is_asked_for_or_nothing_catches_the_error(monkeypatch):
    calls = []
    with pytest.raises(gg.GradientError, match="report.patch") as caught:
        gg.checked_grad(counted(calls))(BAD)
    assert len(calls) == 1 and pickle.loads(pickle.dumps(caught.value)).report.patch() == ""
    monkeypatch.setattr(sys, "last_value", caught.value, raising=False)
    assert "Replayed with this edit" in " ".join(str(caught.value).split()) and len(calls) > 1
    assert "+    return jnp.sum(" in caught.value.report.patch()


def test_a_buffer_that_is_filled_again_inside_the_call():
    def loss(w):
        buffer, total = np.empty(2, np.float32), 0
        for batch in (BAD, GOOD):
            buffer[:] = batch
            total += root_loss(w * buffer)
        return total

    assert "got 0.0 at [1]" in report_raised_by(lambda: gg.checked_grad(loss)(jnp.ones(2))).findings[0].cause


def test_a_rule_that_only_numpy_can_run():
    @jax.custom_vjp
    def erfish(x):
        return jnp.asarray(np.tanh(np.asarray(x)))

    erfish.defvjp(lambda x: (erfish(x), x), lambda x, g: (g / jnp.cosh(x) ** 2,))
    assert blames(report_raised_by(lambda: gg.checked_grad(lambda x: root_loss(erfish(x)))(BAD)).findings[0])


@pytest.mark.proofs
def test_a_bad_loss_is_explained_before_its_backward_rule_has_run():
    backward = []
    tap = jax.custom_vjp(lambda x: x)
    tap.defvjp(lambda x: (x, None), lambda _, g: backward.append(1) or (g,))
    report = report_raised_by(lambda: jax.grad(gg.checked(lambda x: root_loss(tap(x))))(-GOOD))
    assert [blames(finding) for finding in report.findings] == [True] and not backward


def test_a_failed_check_is_named_without_a_second_run():
    calls = []

    def step(x):
        calls.append(1)
        gg.check_range(x, 0, 1, name="share")  # culprit
        return 2 * x

    assert blames(report_raised_by(lambda: gg.checked(step)(jnp.asarray(GOOD))).findings[0]) and calls == [1]


def test_the_function_can_do_all_that_eager_code_can():
    nnx, mesh = import_nnx(), jax.make_mesh((1,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))
    counter = nnx.Variable(jnp.zeros(()))

    def step(x):
        counter[...] += 1
        with jax.set_mesh(mesh):
            doubled = jax.shard_map(lambda x: 2 * x, in_specs=jax.P("a"), out_specs=jax.P("a"))(x)
            assert np.asarray(doubled).shape == (2,)
            return root_loss(doubled)

    assert gg.checked(step)(jnp.asarray(GOOD)) > 0 and counter[...] == 1
    assert blames(report_raised_by(lambda: gg.checked(step)(-jnp.asarray(GOOD))).findings[0]) and counter[...] == 2


def test_a_call_that_is_too_long_to_log_is_located_on_request(monkeypatch):
    monkeypatch.setattr(operation_log, "MAX_OPERATIONS", 1)
    report = report_raised_by(lambda: gg.checked_grad(root_loss)(BAD))
    assert "operations outside jit" in report.findings[0].cause
    report.patch()
    assert blames(report.findings[0])


def test_a_rule_in_numpy_is_not_called_wrong():
    sine = jax.custom_vjp(lambda x: jnp.asarray(np.sin(np.asarray(x))))
    sine.defvjp(lambda x: (sine(x), x), lambda x, g: (g * jnp.cos(x),))
    reports = []
    gg.checked_grad(lambda x: sine(x).sum(), verify=True, on_fault=reports.append)(GOOD)
    assert [report.findings[0].kind for report in reports] == ["unverified"]


def test_a_rule_gets_numpys_own_arrays_and_a_caught_error_leaves_the_log_whole():
    @jax.custom_vjp
    def masked(x, mask):
        return x * mask

    def forward(x, mask):
        assert isinstance(mask, np.ndarray)
        return masked(x, mask), mask

    masked.defvjp(forward, lambda mask, g: (g * mask, None))

    def loss(x):
        with pytest.raises(TypeError):
            jax.lax.add(x, jnp.ones(3))
        return root_loss(jax.nn.relu(masked(x, BAD)) - 1)

    assert blames(report_raised_by(lambda: gg.checked_grad(loss)(GOOD)).findings[0])


@pytest.mark.parametrize("read", [jax.device_get, np.asarray, lambda x: jnp.asarray(np.asarray(x)) * 2])
def test_a_nan_is_followed_through_a_copy_on_the_host(read):
    checked = gg.checked(lambda x: read(jax.grad(root_loss)(x)))
    assert blames(report_raised_by(lambda: checked(jnp.asarray(BAD))).findings[0])


def test_a_nan_that_numpy_has_made_is_not_said_to_be_only_an_input():
    with np.errstate(invalid="ignore"):
        finding = report_raised_by(lambda: gg.checked(lambda x: np.sqrt(np.asarray(-x)))(GOOD)).findings[0]
    assert "made during the call, by NumPy" in finding.fix


@pytest.mark.matrix
def test_a_wrong_rule_is_found_at_a_python_float():
    square = jax.custom_jvp(lambda x: x**2)
    square.defjvp(lambda primals, tangents: (primals[0] ** 2, primals[0] * tangents[0]))
    assert report_raised_by(lambda: gg.checked_grad(square, verify=True)(3.0)).findings[0].kind == "wrong"

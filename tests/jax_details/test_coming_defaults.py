"""Under the flags that are to become JAX's defaults, custom rules and checkpoints are hijax primitives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from support import BAD, GOOD, blames

import gradguard as gg
from gradguard._jax.custom_rules import (
    custom_argument,
    custom_closed_over,
    custom_name,
    is_hijax_custom_call,
    rule_definition,
)
from gradguard._jax.debug_info import is_recomputation
from gradguard._jax.equations import checkpoint_options, is_hijax_checkpoint, jaxpr_and_consts
from gradguard._jax.tracebacks import is_custom_call
from gradguard._jaxpr.flat import lower
from gradguard._jaxpr.sites import all_sites
from gradguard._source import frames

FLAGS = ("jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3")

pytestmark = pytest.mark.skipif(not set(FLAGS) <= set(jax.config.values), reason="this JAX lacks a flag")


@pytest.fixture(autouse=True, scope="module")
def coming_defaults():
    """The flags are set for the whole process, since a diagnosis runs on another thread."""
    before = {flag: jax.config.values[flag] for flag in FLAGS}
    for flag in FLAGS:
        jax.config.update(flag, True)
    jax.clear_caches()
    yield
    for flag, value in before.items():
        jax.config.update(flag, value)
    jax.clear_caches()


def in_a_scan(fun):
    return lambda x: lax.scan(lambda total, _: (total + fun(x), None), jnp.zeros_like(x), length=2)[0]


def with_saved_names(fun):
    policy = jax.checkpoint_policies.save_only_these_names("saved")
    return jax.checkpoint(lambda x: fun(checkpoint_name(x, "saved")), policy=policy)


def all_at_once(fun):
    return jax.jit(in_a_scan(jax.checkpoint(jax.vmap(fun))))


WRAPS = [lambda fun: fun, jax.vmap, with_saved_names, all_at_once]
WRAP_NAMES = ["plain", "vmap", "checkpoint", "all"]
OFFSET = np.zeros(3, np.float32)  # a closed-over array is an operand too, and comes before the arguments


def wrong_vjp():
    @jax.custom_vjp
    def wave(height, angle):
        return height * jnp.sin(angle) + jnp.sum(OFFSET)

    def backward(saved, g):  # the rule
        height, angle = saved
        return g * jnp.sin(angle), 2 * g * height * jnp.cos(angle)

    wave.defvjp(lambda *args: (wave(*args), args), backward)
    return wave


def wrong_jvp():
    @jax.custom_jvp
    def wave(height, angle):
        return height * jnp.sin(angle)

    def slope(primals, tangents):  # the rule
        height, angle = primals
        return wave(*primals), tangents[0] * jnp.sin(angle) + 2 * tangents[1] * height * jnp.cos(angle)

    wave.defjvp(slope)
    return wave


def test_the_flags_take_effect():
    for fun in (lambda x: wrong_vjp()(x, x), lambda x: wrong_jvp()(x, x), jax.checkpoint(jnp.sin)):
        assert [eqn.primitive.name for eqn in jax.make_jaxpr(fun)(GOOD).eqns] == ["call_hi_primitive"]


@pytest.mark.parametrize("wrap", WRAPS, ids=WRAP_NAMES)
@pytest.mark.parametrize(("make", "name"), [(wrong_vjp, "custom_vjp_call"), (wrong_jvp, "custom_jvp_call")])
def test_a_custom_call_reads_like_a_classic_one(make, name, wrap):
    wave = make()
    jaxpr, _ = jaxpr_and_consts(jax.make_jaxpr(wrap(lambda x: wave(x, x)))(GOOD))
    (eqn,) = [site.eqn for site in all_sites(jaxpr) if site.name == name]
    assert custom_name(eqn) == "wave"
    assert frames.definition(*rule_definition(eqn)).source.endswith("# the rule")
    arguments = range(custom_closed_over(eqn), len(eqn.invars))
    assert [custom_argument(eqn, i) for i in arguments] == ["height", "angle"]


def test_a_custom_call_is_known_by_its_traceback():
    for make in (wrong_vjp, wrong_jvp):
        (eqn,) = jax.make_jaxpr(make())(GOOD, GOOD).eqns
        assert is_hijax_custom_call(eqn) and is_custom_call(eqn.source_info.traceback)


def test_a_checkpoint_and_what_it_computes_again_are_recognised():
    block = jax.checkpoint(lambda x: lax.sin(lax.exp(x)), prevent_cse=False)
    (eqn,) = jax.make_jaxpr(block)(GOOD).eqns
    assert is_hijax_checkpoint(eqn) and checkpoint_options(eqn)["policy"] is None
    jaxpr, _ = lower(lambda x: [jax.grad(lambda x: block(x).sum())(x)], [GOOD])
    assert any(is_recomputation(site.holder) for site in all_sites(jaxpr) if site.holder)


@pytest.mark.matrix
def test_a_wrong_rule_is_named():
    wave = wrong_vjp()
    fun = all_at_once(lambda x: wave(x + 1, x))  # culprit
    finding = gg.explain(lambda x: fun(x).sum(), verify=True)(GOOD).findings[0]
    assert finding.kind == "wrong" and blames(finding), finding
    assert finding.details["rule"]["source"].endswith("# the rule")
    assert (finding.details["arguments"], finding.details["pattern"]) == (["angle"], "factor")


def infinite_vjp():
    double = jax.custom_vjp(lambda x: 2 * x)

    def backward(x, g):
        return (g / x,)  # culprit

    double.defvjp(lambda x: (double(x), x), backward)
    return double


def infinite_jvp():
    double = jax.custom_jvp(lambda x: 2 * x)

    def slope(primals, tangents):
        return double(*primals), tangents[0] * jnp.log(primals[0])  # culprit

    double.defjvp(slope)
    return double


@pytest.mark.parametrize("wrap", [with_saved_names, all_at_once])
@pytest.mark.parametrize("make", [infinite_vjp, infinite_jvp])
def test_a_fault_inside_a_rule(make, wrap):
    fun = wrap(make())
    finding = gg.explain(lambda x: fun(x).sum())(BAD).findings[0]
    assert blames(finding) and finding.phase == "backward", finding


def test_a_rule_keeps_its_lines_in_a_checked_step():
    fun = jax.checkpoint(infinite_vjp())
    with pytest.raises(gg.GradientError) as caught:
        jax.jit(jax.grad(gg.checked(lambda x: fun(x).sum(), on_fault="raise")))(BAD)
        gg.wait()
    assert blames(caught.value.report.findings[0])


@pytest.mark.parametrize(("x", "phase"), [(BAD, "backward"), (-GOOD, "forward")])
def test_a_fault_inside_a_checkpoint(x, phase):
    @jax.checkpoint
    def block(x):
        return jnp.sqrt(x)  # culprit

    def loss(x):
        return block(x).sum()  # call

    finding = gg.explain(loss)(x).findings[0]
    assert blames(finding) and finding.phase == phase, finding
    assert finding.frames[1].source.endswith("# call")


def test_a_checkpoint_of_a_library_function_is_named_at_its_call():
    def loss(x):
        return jax.checkpoint(jnp.sqrt)(x).sum()  # culprit

    assert blames(gg.explain(loss)(BAD).findings[0])


def test_a_rule_is_kept_where_python_branches_on_a_value():
    double = infinite_vjp()
    finding = gg.explain(lambda x: double(x).sum() if x.sum() > 0 else x.sum())(BAD).findings[0]
    assert blames(finding), finding


@pytest.mark.proofs
def test_a_safe_primitive_that_was_first_traced_to_prove_a_fix_warns_at_its_call():
    assert not gg.explain(lambda x: jnp.sqrt(x).sum())(BAD).ok

    def block(x):
        return gg.safe_sqrt(x)  # culprit

    (finding,) = gg.explain(lambda x: jax.checkpoint(block)(x).sum())(BAD - 0.5).findings
    assert finding.kind == "clamped" and blames(finding), finding


def test_a_zero_gradient_behind_relu():
    def block(x):
        return jax.nn.relu(-x)  # culprit

    finding = gg.explain(lambda x: jax.checkpoint(block)(x).sum())(GOOD).findings[0]
    assert finding.kind == "zero" and blames(finding) and "relu" in finding.cause.lower(), finding


@pytest.mark.slow
def test_stabilize():
    def loss(x):
        return jax.checkpoint(lambda x: jnp.where(x > 0, jnp.sqrt(x), jax.nn.relu(x)))(x).sum()

    assert jnp.isnan(jax.grad(loss)(BAD)).any()
    np.testing.assert_allclose(jax.jit(jax.grad(gg.stabilize(loss)))(BAD), [0.5 / np.sqrt(BAD[0]), 0], rtol=1e-6)


@pytest.mark.parametrize("accelerator", [False, True])
def test_a_check_inside_a_checkpoint(accelerator, request):
    if accelerator:
        request.getfixturevalue("as_accelerator")

    def block(x):
        return gg.check(x, x > 0, "x must be positive") ** 2  # culprit

    step = jax.jit(jax.grad(lambda x: in_a_scan(jax.checkpoint(block))(x).sum()))
    np.testing.assert_allclose(step(GOOD), 4 * GOOD)
    if accelerator:  # the calls to the host have left the loops. The repeated forward pass may have its own
        assert step.lower(GOOD).as_text().count("callback") in (1, 2)
    with pytest.raises(gg.GradientError, match="x must be positive") as caught:
        step(BAD)
        gg.wait()
    assert blames(caught.value.report.findings[0])


def test_checks_change_no_number():
    vjp, jvp = wrong_vjp(), wrong_jvp()

    def loss(x):
        return all_at_once(lambda x: vjp(x, x) * jvp(x, x) + gg.safe_sqrt(x))(x).sum()

    expected = jax.jit(jax.grad(loss))(GOOD)
    for gradient in (gg.checked_grad(loss), jax.grad(gg.checked(loss))):
        np.testing.assert_array_equal(jax.jit(gradient)(GOOD), expected)

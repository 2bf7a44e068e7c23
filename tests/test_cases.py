"""The labelled programs in `cases/`, through each transform."""

import jax
import numpy as np
import pytest
from support import TESTS, blames, cases, load

import gradguard as gg

pytestmark = pytest.mark.slow

# Its surrogate gradient is not the function's slope, so no repair or fix can be confirmed.
NOT_CONFIRMED = {"spike_surrogate_custom_vjp"}
# These take the longest, and other tests cover their kind.
LONG = set(
    """arctan2_at_origin attention_fully_masked_row chaotic_map_long_rollout cosine_similarity_zero_embedding
    custom_root_critical_point eigh_repeated_eigenvalues focal_loss_fractional_gamma gp_kernel_matern_diagonal
    inaccurate_one_pass_variance inaccurate_rotary_positions inaccurate_running_total md_collinear_angle
    nan_labels_masked_by_where nbody_self_distance newton_while_loop_zero_slope numpyro_beta_observation_at_boundary
    odeint_sqrt_drain ok_badly_scaled_parameters ok_complex_fft_phase_retrieval ok_cond_guarded_log
    ok_converged_least_squares ok_correct_custom_vjp_in_scan ok_ctc_loss ok_eqx_conv_dropout ok_gp_cholesky
    ok_infinite_box_bounds ok_integer_gather_embedding ok_logsumexp_masked_minus_inf ok_mixed_precision_block
    ok_nanmean_missing_labels ok_optimistix_implicit_root ok_remat_scan_layers poincare_arccosh_same_point
    ray_sphere_miss_discriminant rmse_perfect_fit rodrigues_zero_rotation shallow_water_dry_cell
    spike_surrogate_custom_vjp std_of_constant_advantages switch_material_model vmapped_triplet_duplicate_anchor
    wrong_custom_vjp_missing_transpose wrong_custom_vjp_swapped_cotangents wrong_implicit_fixed_point_truncated
    wrong_layernorm_rule_missing_term wrong_small_factor_in_one_leaf zero_detached_encoder
    zero_multiplied_by_empty_mask""".split()
)


def marked(name, *marks):
    return pytest.param(name, marks=[*marks, pytest.mark.matrix] if name in LONG else marks)


def faulty():
    """Only a fault of the backward pass is sure to have a patch, so no other is worth a proof."""
    for name in cases("nonfinite"):
        is_forward = 'PHASE = "forward"' in (TESTS / "cases" / f"{name}.py").read_text()
        yield marked(name) if is_forward else marked(name, pytest.mark.proofs)


def flat(tree):
    return np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])


def close(ours, theirs):
    return np.allclose(flat(ours), flat(theirs), rtol=1e-3, atol=1e-4 * np.abs(flat(theirs)).max())


@pytest.mark.parametrize("name", list(faulty()))
def test_a_fault_is_located_and_repaired(name):
    case, reports = load(name), []
    args = case.make_args()
    value, _ = jax.jit(gg.checked_value_and_grad(case.loss, on_fault=reports.append))(*args)
    gg.wait()
    (report,) = reports
    finding = report.findings[0]
    if hasattr(case, "CULPRIT_INPUT"):
        assert case.CULPRIT_INPUT in finding.input
    else:
        assert blames(finding, 3 if "custom" in name else 1), report
        assert case.PHASE in (finding.phase, "either")
    if hasattr(case, "ITERATION"):
        assert finding.iterations[0] == case.ITERATION
    assert gg.Report.from_json(report.to_json()) == report
    if case.PHASE == "forward":
        return
    repairable = getattr(case, "REPAIRABLE", True)
    assert bool(report.patch()) == (repairable and name not in NOT_CONFIRMED), report
    same_value, grads = jax.jit(jax.value_and_grad(gg.stabilize(case.loss)))(*args)
    assert np.isclose(same_value, value, rtol=1e-5)
    assert np.isfinite(flat(grads)).all() == (repairable and name not in NOT_CONFIRMED)


@pytest.mark.parametrize("name", [marked(name) for name in cases("none")])
def test_a_healthy_program_is_silent_and_unchanged(name):
    case = load(name)
    args = case.make_args()
    ours = jax.jit(gg.checked_value_and_grad(gg.stabilize(case.loss)))(*args)
    assert close(ours, jax.jit(jax.value_and_grad(case.loss))(*args))
    report = gg.explain(case.loss, verify=True)(*args)
    assert not report.findings, report


@pytest.mark.parametrize("name", [marked(name) for name in cases("zero")])
def test_a_zero_gradient_is_located(name):
    case = load(name)
    args = case.make_args()
    # Without fused multiply-adds, XLA's tanh stops just short of 1, and leaves a slope of 4e-7.
    kind = "zero" if any(not np.any(leaf) for leaf in jax.tree.leaves(jax.grad(case.loss)(*args))) else "vanishing"
    (finding,) = [finding for finding in gg.explain(case.loss)(*args).findings if finding.kind == kind]
    assert blames(finding)
    assert sorted(finding.leaves) == sorted("params" + leaf for leaf in case.ZERO_LEAVES)


PATTERNS = {
    "wrong_bce_zero_logits": "kink",
    "wrong_custom_vjp_missing_transpose": "transpose",
    "wrong_custom_vjp_swapped_cotangents": "swapped",
    "wrong_small_factor_in_one_leaf": "factor",
}


@pytest.mark.parametrize("name", [marked(name) for name in cases("wrong")])
def test_a_wrong_slope_is_blamed(name):
    case = load(name)
    (finding,) = gg.explain(case.loss, verify=True)(*case.make_args()).findings
    assert finding.kind == "wrong" and blames(finding)
    assert finding.details["pattern"] == PATTERNS.get(name)


MECHANISMS = {
    "inaccurate_embedding_sum": "absorption",
    "inaccurate_one_pass_variance": "cancellation",
    "inaccurate_rotary_positions": "cast",
    "inaccurate_running_total": "absorption",
}


@pytest.mark.parametrize("name", [marked(name) for name in cases("inaccurate")])
def test_lost_digits_are_located_and_cured(name):
    case = load(name)
    report = gg.explain(case.loss, verify=True)(*case.make_args())
    (finding,) = report.findings
    assert finding.kind == "inaccurate" and blames(finding), report
    assert finding.details["mechanism"] == MECHANISMS[name] and finding.details["share"] > 0.5
    assert report.patch()
    assert gg.Report.from_json(report.to_json()) == report

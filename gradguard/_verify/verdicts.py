"""From a traced call to a `Verification`: the answers of `formula`, `accuracy` and `values`, combined for each leaf.

The functions here take the positions of the differentiated inputs as `indices`, and those of the outputs as `outs`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._calls.call import TracedCall
from .._delivery.deadline import check_deadline
from .._float64.stepwise import is_stepwise
from .._jax.config import allow_promotion
from .._jax.meshes import manual_axes
from .._jaxpr.finiteness import to_host
from .._jaxpr.graph import Graph
from .._jaxpr.identify.libraries import library_frames
from .._report.evidence.verify import VerdictCode
from .._report.messages.verify import deliberate_changes, precision_note
from .accuracy import accuracy_of
from .actual import actual_derivatives, random_weights
from .compare import worst_of
from .entries import entries_agree
from .formula import StackedChecks, check_formula
from .problem import SMALL_INPUTS, SMALL_OUTPUTS, DerivativeProblem, Mode, to_real
from .result import Accuracy, LeafCheck, Verification
from .rounding import MARGIN, coarsest_rounding, relative
from .screen_accuracy import clear_accuracy
from .screen_formula import clear_formula
from .shards import this_shards_part, without_mesh
from .trees import tree_index, tree_stack, tree_where
from .values import ValueComparison, compare_values

# The limits of an exhaustive check.
MAX_INPUTS = 20_000
MAX_ENTRIES = 4_000_000
_SHARP = 1e-4  # the relative uncertainty of differences that have clearly converged


@allow_promotion()
def verify_traced(
    traced: TracedCall,
    indices: Sequence[int],
    outs: Sequence[int] = (0,),
    *,
    mode: Mode = "reverse",
    order: int = 1,
    exhaustive: bool | None = None,
    seed: int = 0,
) -> Verification:
    """The work of `verify_jacobian`. In the result, the whole Jacobians, if any, are lists by output, then by input."""
    if exhaustive is None and manual_axes():  # the default goes by the size of one shard's arguments
        inputs, outputs = _sizes(traced, indices, outs)
        exhaustive = (inputs <= SMALL_INPUTS and outputs <= SMALL_OUTPUTS) or None

    def verify(traced: TracedCall, indices: Sequence[int], _: Any) -> Verification:
        problem = _problem(traced, indices, outs, mode, order, exhaustive)
        checks, _ = _all_checks(problem, exhaustive, seed)
        is_of_second = None
        if order == 2:
            of_gradient = DerivativeProblem(traced.jaxpr, traced.values, problem.indices, outs, mode, order=2)
            second, _ = _all_checks(of_gradient, exhaustive, seed)
            is_of_second = jnp.max(second.leaves.code) > jnp.max(checks.leaves.code)
            worse = jax.vmap(worst_of, 1)(tree_stack([checks.leaves, second.leaves]))
            checks = checks._replace(leaves=worse, evaluations=checks.evaluations + second.evaluations)
        result = _verification(traced, indices, problem, checks)
        return dataclasses.replace(result, is_of_second_derivative=is_of_second)

    result, axes = without_mesh(verify, traced, indices, forward=mode == "forward")
    if result.analytic is None:
        return result
    ranks = [jnp.ndim(traced.values[i]) for i in indices]
    local = lambda jacobians: [list(map(this_shards_part, by_input, axes, ranks)) for by_input in jacobians]
    return dataclasses.replace(result, analytic=local(result.analytic), numeric=local(result.numeric))


@allow_promotion()
def verify_formula(
    traced: TracedCall, indices: Sequence[int], *, exhaustive: bool = False, seed: int = 0
) -> Verification:
    """Verify only the formula of a loss's gradient. Every slope in the result is from 64 bits."""
    problem = _problem(traced, indices, exhaustive=exhaustive)
    return _verification(traced, indices, problem, check_formula(problem, exhaustive, seed))


@allow_promotion()
def verify_values(traced: TracedCall, indices: Sequence[int], outs: Sequence[int]) -> ValueComparison:
    """Compare the outputs of a plain call with those that the function gives while it is differentiated."""
    return compare_values(_problem(traced, indices, outs))


@allow_promotion()
def verify_gradients(
    traced: TracedCall, indices: Sequence[int], gradients: Sequence[Any], exact: Sequence[Any] = ()
) -> tuple[Verification | None, Accuracy]:
    """Verify the very `gradients` that a step has computed. Leaves with no entries are left out of the results.

    Differences take minutes for a large model. So if rounding spoils its gradient, there is no `Verification`.

    Args:
        exact: The same gradients from 64 bits, if they are known. That can save compiling both checks.
    """

    def verify(traced: TracedCall, indices: Sequence[int], gradients: Any) -> tuple[Verification | None, Accuracy]:
        problem, actual = _problem(traced, indices), list(map(jnp.asarray, _as_reals(gradients)))
        if is_stepwise(problem.size, actual):
            accuracy = accuracy_of(problem, random_weights(problem), actual)
            if np.any(accuracy.is_spoiled):
                return None, accuracy
        checks, accuracy = _all_checks(problem, exhaustive=False, seed=0, actual=actual, exact=_as_reals(exact))
        return _verification(traced, indices, problem, checks), accuracy

    return without_mesh(verify, traced, indices, gradients)[0]


@allow_promotion()
def accuracy_without_jit(
    traced: TracedCall, indices: Sequence[int], gradients: Sequence[Any], known: Accuracy, unfused: Sequence[Any] = ()
) -> Accuracy:
    """The accuracy of the gradient that an eager call gives.

    `gradients` are those under `jit`, and `known` is their accuracy. If the two are close, that is returned, which
    saves the 64-bit run.

    Args:
        unfused: The gradients with each operation run by itself, if they are known. An eager call rounds no more often
            than that. So if even these are close, it isn't made, which saves compiling each of its operations.
    """
    problem, compiled = _problem(traced, indices), _as_reals(gradients)
    if unfused and _is_as_accurate(problem, _as_reals(unfused), compiled, known):
        return known
    weights = random_weights(problem)
    eager = actual_derivatives(problem, weights)
    return known if _is_as_accurate(problem, eager, compiled, known) else accuracy_of(problem, weights, eager)


def _is_as_accurate(problem: DerivativeProblem, eager: Sequence[Any], compiled: Sequence[Any], known: Accuracy) -> bool:
    gaps = np.array(list(map(_relative_gap, eager, compiled)))
    error, allowed = np.asarray(known.error), np.asarray(known.allowed)
    with np.errstate(invalid="ignore"):
        is_close = np.isinf(allowed) | (error + gaps * (1 + error) <= allowed)  # by the triangle inequality
    rounding = coarsest_rounding(Graph(problem.derivative.jaxpr))
    by_leaf = zip(problem.leaves_of(problem.values), eager, compiled)
    return bool(is_close.all()) and all(
        entries_agree(to_host(x), to_host(a), to_host(b), rounding) for x, a, b in by_leaf
    )


def _relative_gap(found: Any, reference: Any) -> float:
    found, reference = to_host(found), to_host(reference)
    largest = np.abs(reference).max() or 1  # the squares of a float32 gradient may overflow
    return float(relative(np.linalg.norm((found - reference) / largest), np.linalg.norm(reference / largest), np))


def _as_reals(gradients: Sequence[Any]) -> list[Any]:
    """The gradients as real slopes. For a complex leaf, JAX gives the conjugate of those."""
    return [to_real(jnp.conj(leaf)) if jnp.iscomplexobj(leaf) else leaf for leaf in gradients if jnp.size(leaf)]


def _sizes(traced: TracedCall, indices: Sequence[int], outs: Sequence[int]) -> tuple[int, int]:
    """The numbers of input and of output entries."""
    out_avals: list[Any] = [traced.jaxpr.outvars[i].aval for i in outs]
    return sum(jnp.size(traced.values[i]) for i in indices), sum(aval.size for aval in out_avals)


def _problem(
    traced: TracedCall,
    indices: Sequence[int],
    outs: Sequence[int] = (0,),
    mode: Mode = "reverse",
    order: int = 1,
    exhaustive: bool | None = False,
) -> DerivativeProblem:
    """The problem of the first derivative, without empty leaves. Raises if one of this `order` would be too large."""
    inputs, outputs = _sizes(traced, indices, outs)
    if not inputs or not outputs:
        raise ValueError("There is nothing to verify: the function has no floating-point input or output entries.")
    if exhaustive and (inputs > MAX_INPUTS or inputs * max(outputs, inputs * (order - 1)) > MAX_ENTRIES):
        raise ValueError(
            f"An exhaustive check is limited to {MAX_INPUTS:,} inputs and {MAX_ENTRIES:,} derivatives, but this has "
            f"{inputs:,} inputs and {outputs:,} outputs. Leave exhaustive out: random directions cost the same at any "
            "size, and narrow down to the element on failure."
        )
    filled = [i for i in indices if jnp.size(traced.values[i])]
    return DerivativeProblem(traced.jaxpr, traced.values, filled, outs, mode, order=1)


def _all_checks(
    problem: DerivativeProblem,
    exhaustive: bool | None,
    seed: int,
    actual: Sequence[Any] | None = None,
    exact: Sequence[Any] = (),
) -> tuple[StackedChecks, Accuracy]:
    weights = random_weights(problem)
    actual = actual_derivatives(problem, weights) if actual is None else actual
    screened = clear_formula(problem, exact) if exact else None
    checks = screened or check_formula(problem, exhaustive, seed, actual)
    check_deadline()
    is_wrong = False if screened else jnp.any(checks.leaves.code == VerdictCode.WRONG)
    clear = clear_accuracy(problem, actual, exact) if exact and not is_wrong else None
    accuracy = clear or accuracy_of(problem, weights, actual, needs_spread=is_wrong)
    has_index = problem.has_slope_per_entry
    if checks.entries and not problem.is_gradient:
        accuracy, has_index = _at_furthest_entries(accuracy, checks.entries, tuple(map(int, problem.bounds))), True
    if screened and clear:
        leaves = dataclasses.replace(checks.leaves, rounding=accuracy.error)
    else:
        leaves = _with_accuracy(checks.leaves, accuracy, actual, has_index, problem.limits.has_solver)
    if any(problem.reaches_a_users_rule):
        differs = compare_values(problem).differs & np.array(problem.reaches_a_users_rule)
        leaves = dataclasses.replace(leaves, code=jnp.maximum(leaves.code, differs * np.int32(VerdictCode.OTHER_VALUE)))
    return checks._replace(leaves=leaves), accuracy


@functools.partial(jax.jit, static_argnums=(3, 4))
def _with_accuracy(
    formula: LeafCheck, accuracy: Accuracy, actual: Sequence[Any], has_index: bool, has_solver: bool
) -> LeafCheck:
    """The verdicts on the `formula`, corrected by what is known of the user's `actual` derivatives."""
    # INACCURATE overrules WRONG and KINK. Where float32 keeps no digit, differences in 64 bits keep few, and then see
    # kinks and gaps that aren't there.
    is_spoiled = accuracy.is_spoiled & (formula.code != VerdictCode.NO_VALUE)
    spoiled = LeafCheck(
        code=jnp.full_like(formula.code, VerdictCode.INACCURATE),
        error=jnp.abs(accuracy.own - accuracy.exact) / (jnp.abs(accuracy.own) + jnp.abs(accuracy.exact)),
        index=accuracy.index if has_index else jnp.full_like(accuracy.index, -1),
        analytic=accuracy.own,
        numeric=accuracy.exact,
        uncertainty=accuracy.spread,
    )
    leaves = tree_where(is_spoiled, spoiled, formula)

    # Differences can't refute a derivative that changes over their finest steps by as much as it is off.
    is_noise = jnp.isinf(accuracy.allowed)
    is_unsteady = is_noise & (MARGIN * accuracy.spread >= jnp.abs(accuracy.exact - formula.numeric))
    # But if they agree closely with each other, the function is smooth, and only the derivative jumps, as at a guard.
    gap = jnp.abs(formula.analytic - formula.numeric)
    is_unsteady &= has_solver | ~(formula.uncertainty < _SHARP * jnp.minimum(gap, jnp.abs(formula.numeric)))
    code = jnp.where((leaves.code == VerdictCode.WRONG) & is_unsteady, jnp.int32(VerdictCode.CHAOS), leaves.code)
    is_finite = jnp.stack([jnp.all(jnp.isfinite(leaf)) for leaf in actual])
    code = jnp.where(is_finite | (code == VerdictCode.NO_VALUE), code, jnp.int32(VerdictCode.NONFINITE))
    return dataclasses.replace(leaves, code=code, rounding=jnp.where(is_noise, 0, accuracy.error))


@functools.partial(jax.jit, static_argnums=2)
def _at_furthest_entries(accuracy: Accuracy, entries: LeafCheck, bounds: tuple[int, ...]) -> Accuracy:
    """A Jacobian's accuracy is that of a random combination of its rows. This shows a real entry in place of that."""
    shown = []
    for leaf, (start, end) in enumerate(itertools.pairwise(bounds)):
        own, exact = entries.analytic[start:end], entries.numeric[start:end]
        is_eligible = ~accuracy.is_of_entry[leaf] | (jnp.arange(end - start) == accuracy.index[leaf])
        gaps = jnp.where(is_eligible[:, None], jnp.nan_to_num(jnp.abs(own - exact)), -1)
        at = jnp.unravel_index(jnp.argmax(gaps), own.shape)
        shown.append((at[0].astype(jnp.int32), own[at], exact[at]))
    index, own, exact = map(jnp.stack, zip(*shown))
    return accuracy._replace(index=index, own=own, exact=exact)


def _verification(
    traced: TracedCall, indices: Sequence[int], problem: DerivativeProblem, checks: StackedChecks
) -> Verification:
    # On JAX's arrays these are jitted, since eagerly each of their many small operations would be compiled by itself.
    @jax.jit
    def jacobians(matrix: jax.Array) -> list[list[jax.Array]]:
        """From shape (inputs, outputs) to a block for each output and input, in the shapes of `jax.jacobian`."""
        blocks = []
        for rows in jax.vmap(problem.split_outputs, out_axes=-1)(matrix):
            parts = dict(zip(problem.indices, jax.vmap(problem.split_leaves)(rows.reshape(-1, problem.size))))
            blocks.append([_block(parts.get(i), rows.shape[:-1], traced.values[i]) for i in indices])
        return blocks

    def unstacked(leaves: LeafCheck) -> tuple[jax.Array, jax.Array, list[LeafCheck]]:
        code = leaves.code.max()
        return code == VerdictCode.RIGHT, code, [tree_index(leaves, i) for i in range(len(names))]

    names, narrow = [str(traced.names[i]) for i in problem.indices], problem.limits.narrow_primitive
    ok, code, leaves = (unstacked if isinstance(checks.leaves.code, np.ndarray) else jax.jit(unstacked))(checks.leaves)
    return Verification(
        ok=ok,
        code=code,
        leaves=dict(zip(names, leaves)),
        evaluations=jnp.asarray(checks.evaluations),
        analytic=checks.entries and jacobians(checks.entries.analytic),
        numeric=checks.entries and jacobians(checks.entries.numeric),
        shapes=tuple(zip(names, problem.shapes)),
        deliberate=deliberate_changes(
            (change, site.frames, library_frames(site)) for site, change in problem.deliberate
        ),
        note=precision_note(narrow) if narrow else "",
    )


def _block(slopes: jax.Array | None, output_shape: tuple[int, ...], leaf: Any) -> jax.Array:
    """One block of a Jacobian, from real `slopes` with a row for each entry of the output. An empty leaf has none."""
    shape = (*output_shape, *jnp.shape(leaf))
    if slopes is None:
        return jnp.zeros(shape)
    return (slopes[:, 0] - 1j * slopes[:, 1] if jnp.iscomplexobj(leaf) else slopes).reshape(shape)

"""From a traced function to a verdict on each leaf.

Two questions are asked in turn. Is the derivative's formula right? `compare.py` answers that in 64 bits, with finite
differences. And does the user get what that formula gives? `accuracy.py` answers that.
"""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._calls.call import Traced
from .._delivery.deadline import check_deadline, current_deadline
from .._float64.primitive import with_x64
from .._float64.stepwise import is_stepwise, run_in_64_bits
from .._jax.arrays import is_traced
from .._jax.config import lenient
from .._jax.meshes import manual_axes
from .._jax.tracing import is_staging
from .._jaxpr.finiteness import to_host
from .._jaxpr.graph import Graph
from .._report.display.progress import track
from .accuracy import Accuracy, accuracy_of, relative
from .compare import Comparison, worst
from .differences import EVALUATIONS
from .entries import entries_agree
from .own import SMALL_INPUTS, SMALL_OUTPUTS, is_by_entry, mixing_weights, own_derivatives, own_jacobian
from .problem import Problem, to_real
from .result import Code, LeafCheck, Verification
from .rounding import MARGIN, coarsest_rounding
from .shards import own_block, without_mesh
from .values import Values, compare_values

MAX_INPUTS = 20_000
MAX_ENTRIES = 4_000_000
CHUNK = 128

Mode = Literal["reverse", "forward"]


class _Checks(NamedTuple):
    """A verdict for each leaf, along the first axis, and if every entry was checked, one for each of those."""

    leaves: LeafCheck
    evaluations: Any
    entries: LeafCheck | None


def _shapes(*shape: int) -> Any:
    whole, real = (jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.int32, jnp.result_type(float)))
    fields: list[Any] = [whole, real, whole, real, real, real]
    return LeafCheck(*fields)


def _comparison(problem: Problem, arguments: Sequence[Any], every_row: bool, seed: int) -> Comparison:
    """From the flat arguments of a 64-bit call: the iterations, the problem's values, and perhaps its own gradient."""
    iterations, *rest = arguments
    count = len(problem.values)
    return Comparison(problem, rest[:count], iterations, every_row, seed, own=rest[count:])


def _every_element(problem: Problem, seed: int, arguments: list[Any]) -> LeafCheck:
    """Verdicts of shape (inputs, outputs)."""
    size = min(CHUNK, problem.size)

    def chunk(start: jax.Array, *arguments: Any) -> LeafCheck:
        comparison = _comparison(problem, arguments, True, seed)
        return lax.map(comparison.element, jnp.minimum(start + jnp.arange(size), problem.size - 1))

    run = with_x64(chunk, _shapes(size, problem.out_size))
    starts = np.arange(0, problem.size, size, dtype=np.int32)
    if is_traced(problem.values) or is_staging():
        found = jax.tree.map(jnp.concatenate, lax.map(lambda start: run(start, *arguments), starts))
    else:
        # A diagnosis has a progress line of its own.
        shown = len(starts) > 1 and sys.stderr.isatty() and not current_deadline()
        parts = []
        for start in track(starts, "Verifying", shown):
            check_deadline()
            parts.append(jax.block_until_ready(run(start, *arguments)))
        found = jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)
    return jax.tree.map(lambda x: x[: problem.size], found)


def _sampled(problem: Problem, seed: int, arguments: list[Any]) -> tuple[LeafCheck, jax.Array]:
    def run(narrow: bool) -> tuple[LeafCheck, jax.Array]:
        check_deadline()
        sample = lambda *arguments: _comparison(problem, arguments, False, seed).sample(narrow)
        shapes = _shapes(len(problem.shapes)), jax.ShapeDtypeStruct((), jnp.int32)
        return run_in_64_bits(sample, shapes, arguments, problem.size)

    # Most gradients are right, and then the search for the wrong element need not be compiled.
    is_compiled_now = not (is_traced(problem.values) or is_staging() or is_stepwise(problem.size, arguments))
    if is_compiled_now and (quick := run(False))[1]:
        return quick
    return run(True)


def _worst_of(checks: LeafCheck) -> LeafCheck:
    flat = jax.tree.map(jnp.ravel, checks)
    position = worst(flat)
    return jax.tree.map(lambda x: x[position], flat)


def _stacked(checks: Sequence[LeafCheck]) -> LeafCheck:
    return jax.tree.map(lambda *xs: jnp.stack(xs), *checks)


def _is_gradient(problem: Problem) -> bool:
    return problem.out_size == 1 and not problem.forward


def _formula(problem: Problem, exhaustive: bool | None, seed: int, own: Sequence[Any] = ()) -> _Checks:
    """The verdicts in 64 bits. If the user's `own` derivatives are given, those are the slopes that they show."""
    is_gradient = _is_gradient(problem)
    arguments = [problem.iterations, *problem.values, *(own if is_gradient else ())]
    entries = None
    if exhaustive or (exhaustive is None and problem.size <= SMALL_INPUTS and problem.out_size <= SMALL_OUTPUTS):
        found = entries = _every_element(problem, seed, arguments)
        evaluations = np.int32(2 * EVALUATIONS * problem.size)
        if own and not is_gradient:
            found = entries = dataclasses.replace(entries, analytic=own_jacobian(problem))
    else:
        found, evaluations = _sampled(problem, seed, arguments)

    @jax.jit
    def by_leaf(found: LeafCheck) -> LeafCheck:
        if entries:
            spans = map(slice, problem.bounds, problem.bounds[1:])
            found = _stacked([_worst_of(jax.tree.map(lambda x, span=span: x[span], found)) for span in spans])
        starts = problem.bounds[:-1].astype(np.int32)
        return dataclasses.replace(found, index=jnp.where(found.index < 0, -1, found.index - starts))

    return _Checks(by_leaf(found), evaluations, entries)


def _with_accuracy(formula: LeafCheck, accuracy: Accuracy, own: Sequence[Any], has_element: bool) -> LeafCheck:
    """The verdicts on what the user gets."""
    # Where float32 keeps no digit, differences in 64 bits keep few. They then see kinks and gaps that aren't there.
    is_spoiled = accuracy.is_spoiled & (formula.code != Code.NO_VALUE)
    spoiled = LeafCheck(
        code=jnp.full_like(formula.code, Code.INACCURATE),
        error=jnp.abs(accuracy.own - accuracy.exact) / (jnp.abs(accuracy.own) + jnp.abs(accuracy.exact)),
        index=accuracy.index if has_element else jnp.full_like(accuracy.index, -1),
        analytic=accuracy.own,
        numeric=accuracy.exact,
        uncertainty=accuracy.spread,
    )
    leaves = jax.tree.map(lambda new, old: jnp.where(is_spoiled, new, old), spoiled, formula)

    # Differences can't refute a derivative that changes over their finest steps by as much as it is off.
    is_noise = jnp.isinf(accuracy.allowed)
    is_unsteady = is_noise & (MARGIN * accuracy.spread >= jnp.abs(accuracy.exact - formula.numeric))
    code = jnp.where((leaves.code == Code.WRONG) & is_unsteady, jnp.int32(Code.CHAOS), leaves.code)
    is_finite = jnp.stack([jnp.all(jnp.isfinite(leaf)) for leaf in own])
    code = jnp.where(is_finite | (code == Code.NO_VALUE), code, jnp.int32(Code.NONFINITE))
    return dataclasses.replace(leaves, code=code, rounding=jnp.where(is_noise, 0, accuracy.error))


_compiled_with_accuracy = jax.jit(_with_accuracy, static_argnums=3)


@functools.partial(jax.jit, static_argnums=2)
def _at_furthest_entries(accuracy: Accuracy, entries: LeafCheck, bounds: tuple[int, ...]) -> Accuracy:
    """A Jacobian is judged on a mixture of its entries. Where all of them are known, one of them is shown instead."""
    shown = []
    for leaf, (start, end) in enumerate(itertools.pairwise(bounds)):
        own, exact = entries.analytic[start:end], entries.numeric[start:end]
        is_eligible = ~accuracy.is_of_entry[leaf] | (jnp.arange(end - start) == accuracy.index[leaf])
        gaps = jnp.where(is_eligible[:, None], jnp.nan_to_num(jnp.abs(own - exact)), -1)
        at = jnp.unravel_index(jnp.argmax(gaps), own.shape)
        shown.append((at[0].astype(jnp.int32), own[at], exact[at]))
    index, own, exact = map(jnp.stack, zip(*shown))
    return accuracy._replace(index=index, own=own, exact=exact)


def _as_the_user_gets_it(
    problem: Problem, exhaustive: bool | None, seed: int, own: Sequence[Any] | None = None
) -> tuple[_Checks, Accuracy]:
    weights = mixing_weights(problem)
    own = own_derivatives(problem, weights) if own is None else own
    checks = _formula(problem, exhaustive, seed, own)
    check_deadline()
    accuracy = accuracy_of(problem, weights, own, needs_spread=jnp.any(checks.leaves.code == Code.WRONG))
    has_element = is_by_entry(problem)
    if checks.entries and not _is_gradient(problem):
        accuracy, has_element = _at_furthest_entries(accuracy, checks.entries, tuple(map(int, problem.bounds))), True
    leaves = _compiled_with_accuracy(checks.leaves, accuracy, own, has_element)
    if any(problem.passes_a_users_rule):
        differs = compare_values(problem).differs & np.array(problem.passes_a_users_rule)
        leaves = dataclasses.replace(leaves, code=jnp.maximum(leaves.code, differs * np.int32(Code.OTHER_VALUE)))
    return checks._replace(leaves=leaves), accuracy


def _filled(traced: Traced, indices: Sequence[int]) -> list[int]:
    return [i for i in indices if jnp.size(traced.values[i])]


def _problem(
    traced: Traced, indices: Sequence[int], outs: Sequence[int], mode: Mode, order: int, exhaustive: bool | None
) -> Problem:
    """That of the first derivative. It refuses what would be too large at `order`."""
    filled = _filled(traced, indices)
    out_avals: list[Any] = [traced.jaxpr.outvars[i].aval for i in outs]
    inputs, outputs = sum(jnp.size(traced.values[i]) for i in filled), sum(aval.size for aval in out_avals)
    if not inputs or not outputs:
        raise ValueError("There is nothing to verify: the function has no floating-point input or output entries.")
    if exhaustive and (inputs > MAX_INPUTS or inputs * max(outputs, inputs * (order - 1)) > MAX_ENTRIES):
        raise ValueError(
            f"An exhaustive check is limited to {MAX_INPUTS:,} inputs and {MAX_ENTRIES:,} derivatives, but this has "
            f"{inputs:,} inputs and {outputs:,} outputs. Leave exhaustive out: random directions cost the same at any "
            "size, and narrow down to the element on failure."
        )
    return Problem(traced.jaxpr, traced.values, filled, outs, mode, 1)


def _verification(traced: Traced, indices: Sequence[int], problem: Problem, checks: _Checks) -> Verification:
    @jax.jit
    def jacobians(matrix: jax.Array) -> list[list[Any]]:
        blocks = []
        for rows in jax.vmap(problem.outputs, out_axes=-1)(matrix):
            lead = rows.shape[:-1]
            parts = dict(zip(problem.indices, jax.vmap(problem.leaves)(rows.reshape(-1, problem.size))))
            whole = lambda i, x: x[:, 0] - 1j * x[:, 1] if jnp.iscomplexobj(traced.values[i]) else x
            shape = lambda i, lead=lead: (*lead, *jnp.shape(traced.values[i]))
            blocks.append(
                [whole(i, parts[i]).reshape(shape(i)) if i in parts else jnp.zeros(shape(i)) for i in indices]
            )
        return blocks

    @jax.jit
    def unstacked(leaves: LeafCheck) -> tuple[jax.Array, jax.Array, list[LeafCheck]]:
        code = jnp.max(leaves.code)
        return code == Code.RIGHT, code, [jax.tree.map(lambda x, i=i: x[i], leaves) for i in range(len(names))]

    names = [str(traced.names[i]) for i in problem.indices]
    ok, code, leaves = unstacked(checks.leaves)
    places = [f"{what} at {site.frames[0].place}" if site.frames else what for site, what in problem.deliberate]
    limit = f"{problem.limit} can't be widened to 64 bits, so only errors above the uncertainty shown can be seen"
    return Verification(
        ok=ok,
        code=code,
        leaves=dict(zip(names, leaves)),
        evaluations=jnp.asarray(checks.evaluations),
        analytic=checks.entries and jacobians(checks.entries.analytic),
        numeric=checks.entries and jacobians(checks.entries.numeric),
        shapes=tuple(zip(names, problem.shapes)),
        deliberate=", ".join(dict.fromkeys(places)),
        note=limit if problem.limit else "",
    )


@lenient()
def verify_traced(
    traced: Traced,
    indices: Sequence[int],
    outs: Sequence[int] = (0,),
    *,
    mode: Mode = "reverse",
    order: int = 1,
    exhaustive: bool | None = None,
    seed: int = 0,
) -> Verification:
    """Verify outputs `outs` against inputs `indices`. The whole Jacobians, if any, are lists by output, then input."""
    if exhaustive is None and manual_axes():  # the default goes by the size of one shard's arguments
        out_avals: list[Any] = [traced.jaxpr.outvars[i].aval for i in outs]
        inputs, outputs = sum(jnp.size(traced.values[i]) for i in indices), sum(aval.size for aval in out_avals)
        exhaustive = (inputs <= SMALL_INPUTS and outputs <= SMALL_OUTPUTS) or None

    def verify(traced: Traced, indices: Sequence[int], _: Any) -> Verification:
        return _verify(traced, indices, outs, mode, order, exhaustive, seed)

    result, axes = without_mesh(verify, traced, indices, forward=mode == "forward")
    if result.analytic is None:
        return result

    def own_blocks(jacobians: list[list[Any]]) -> list[list[Any]]:
        return [[own_block(x, axes[k], ranks[k]) for k, x in enumerate(by_input)] for by_input in jacobians]

    ranks = [jnp.ndim(traced.values[i]) for i in indices]
    return dataclasses.replace(result, analytic=own_blocks(result.analytic), numeric=own_blocks(result.numeric))


def _verify(
    traced: Traced,
    indices: Sequence[int],
    outs: Sequence[int],
    mode: Mode,
    order: int,
    exhaustive: bool | None,
    seed: int,
) -> Verification:
    problem = _problem(traced, indices, outs, mode, order, exhaustive)
    checks, _ = _as_the_user_gets_it(problem, exhaustive, seed)
    if order == 2:
        of_slopes = Problem(traced.jaxpr, traced.values, problem.indices, outs, mode, 2)
        second, _ = _as_the_user_gets_it(of_slopes, exhaustive, seed)
        worse = jax.vmap(_worst_of, 1)(_stacked([checks.leaves, second.leaves]))
        checks = checks._replace(leaves=worse, evaluations=checks.evaluations + second.evaluations)
    return _verification(traced, indices, problem, checks)


@lenient()
def verify_formula(
    traced: Traced, indices: Sequence[int], *, exhaustive: bool | None = False, seed: int = 0
) -> Verification:
    """Verify only the formula of a loss's gradient. Every slope in the result is from 64 bits."""
    problem = _problem(traced, indices, (0,), "reverse", 1, exhaustive)
    return _verification(traced, indices, problem, _formula(problem, exhaustive, seed))


@lenient()
def verify_values(traced: Traced, indices: Sequence[int], outs: Sequence[int]) -> Values:
    """Compare outputs `outs` with those that the function gives while it is differentiated by inputs `indices`."""
    return compare_values(_problem(traced, indices, outs, "reverse", 1, False))


@lenient()
def verify_gradients(
    traced: Traced, indices: Sequence[int], gradients: Sequence[Any]
) -> tuple[Verification | None, Accuracy]:
    """Verify the very `gradients` that a step has computed. Leaves with no entries are left out of the results.

    Differences take minutes for a large model. So if rounding spoils its gradient, there is no `Verification`.
    """
    return without_mesh(_verify_gradients, traced, indices, gradients)[0]


def _verify_gradients(
    traced: Traced, indices: Sequence[int], gradients: Sequence[Any]
) -> tuple[Verification | None, Accuracy]:
    problem, own = _problem(traced, indices, (0,), "reverse", 1, False), _as_reals(gradients)
    if is_stepwise(problem.size, own):
        accuracy = accuracy_of(problem, mixing_weights(problem), own)
        if np.any(accuracy.is_spoiled):
            return None, accuracy
    checks, accuracy = _as_the_user_gets_it(problem, False, 0, own)
    return _verification(traced, indices, problem, checks), accuracy


@lenient()
def accuracy_without_jit(traced: Traced, indices: Sequence[int], gradients: Sequence[Any], known: Accuracy) -> Accuracy:
    """That of an eager call's gradient. If it is close enough to `gradients`, their `known` accuracy is returned."""
    problem = _problem(traced, indices, (0,), "reverse", 1, False)
    weights = mixing_weights(problem)
    own = own_derivatives(problem, weights)
    compiled = _as_reals(gradients)
    gaps = np.array(list(map(_gap, own, compiled)))
    rounding = coarsest_rounding(Graph(problem.derivative.jaxpr))
    by_leaf = zip((problem.values[i] for i in problem.indices), own, compiled)
    by_entry = (entries_agree(to_host(x), to_host(a), to_host(b), rounding) for x, a, b in by_leaf)
    error, allowed = np.asarray(known.error), np.asarray(known.allowed)
    with np.errstate(invalid="ignore"):
        is_close = np.isinf(allowed) | (error + gaps * (1 + error) <= allowed)
    return known if is_close.all() and all(by_entry) else accuracy_of(problem, weights, own)


def _gap(found: Any, reference: Any) -> float:
    found, reference = to_host(found), to_host(reference)
    largest = np.abs(reference).max() or 1  # the squares of a float32 gradient may overflow
    return float(relative(np.linalg.norm((found - reference) / largest), np.linalg.norm(reference / largest), np))


def _as_reals(gradients: Sequence[Any]) -> list[jax.Array]:
    """JAX's gradient of a complex leaf is the conjugate of the slopes along its two parts."""
    return [to_real(jnp.conj(leaf) if jnp.iscomplexobj(leaf) else leaf) for leaf in gradients if jnp.size(leaf)]

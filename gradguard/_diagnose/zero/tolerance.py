"""Gradients that are zero because an iterative solver takes a small right-hand side for zero.

    x, _ = gmres(A, b)
    return 1e-10 * jnp.sum(x**2)    # the backward pass solves for a cotangent near 1e-10, and stops before it starts

A linear solve must give the same if its right-hand side is scaled up and its solution down. If that brings the
gradient back, the solver's tolerance is to blame.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.finiteness import to_host
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.observe import Visit
from ..._jaxpr.sites import Site, all_sites
from ..._replay.bounded import BoundedFunction
from ..._replay.run import Run
from ..._report.evidence.zero import SkippedSolve, ZeroGradient, ZeroReason
from ..places import place_of
from ..values.largest import largest_at

# The right-hand side is brought to each of these sizes in turn. Most tolerances are meant for the first.
_SIZES = (1e0, 1e2, 1e4, 1e6, 1e8)
_SAME_GRADIENT = 1e-2  # relative to its largest entry: what an iterative solve in float32 can be asked for


def behind_tolerance(run: Run, zeros: Sequence[int]) -> ZeroGradient | None:
    """The evidence for those leaves at the positions `zeros` that get a gradient once the skipped solves are scaled."""
    replay = run.replay
    solves = [site for site in all_sites(replay.jaxpr) if _is_solve(site)]
    if not solves:
        return None
    sizes = largest_at(solves, _size_if_skipped, replay.jaxpr, replay.values)
    skipped = {site: size for site in solves if (size := float(sizes[site.path])) > 0}
    if not skipped:
        return None

    def gradients(scales: list[jax.Array], values: list[Any]) -> list[jax.Array]:
        rules = {site.path: functools.partial(_scaled, scale) for site, scale in zip(skipped, scales)}
        outputs = Interpreter(replay.jaxpr, lambda site: rules.get(site.path))(*values)
        return [outputs[replay.output_count + i] for i in zeros]

    scaled = shared_jit(BoundedFunction(gradients, ([np.float32(1)] * len(skipped), replay.values)))
    site, size = next(iter(skipped.items()))
    tries: list[tuple[float, list[np.ndarray]]] = []
    is_settled = False  # whether two scales in a row gave the same gradient
    for target in _SIZES:
        scales = [target / 10.0 ** math.floor(math.log10(each)) for each in skipped.values()]
        if max(scales) > float(np.finfo(np.float32).max):
            break
        results, finished = scaled([np.float32(scale) for scale in scales], replay.values)
        results = [to_host(result) for result in results]
        if not finished or not all(np.isfinite(result).all() for result in results):
            break
        if is_settled := bool(tries) and _are_same(tries[-1][1], results):
            break
        if any(result.any() for result in results):
            tries.append((scales[0], results))
    if not tries:
        return None

    scale, results = tries[-1] if is_settled else tries[0]
    leaves = [replay.subject.leaves[i] for i, result in zip(zeros, results) if result.any()]
    solve = SkippedSolve(size=size, is_adjoint=site.transposed, scale=scale, is_settled=is_settled)
    return ZeroGradient(leaves, ZeroReason.TOLERANCE, place_of(site), None, solve=solve)


def _are_same(ours: list[np.ndarray], theirs: list[np.ndarray]) -> bool:
    return all(np.abs(a - b).max() <= _SAME_GRADIENT * np.abs(b).max() for a, b in zip(ours, theirs))


def _is_solve(site: Site) -> bool:
    """Whether a site is a `custom_linear_solve`, or the `jit` of that name that a replay may put in its place."""
    return "custom_linear_solve" in (site.name, site.eqn.params.get("name")) and _side_count(site) > 0


def _side_count(site: Site) -> int:
    """How many arrays a solve's right-hand side has: its last operands, with the types of its first results."""

    def types(variables: Sequence[Any]) -> list[tuple[object, ...]]:
        return [(var.aval.shape, var.aval.dtype) for var in variables]

    operands, results = types(site.eqn.invars), types(site.eqn.outvars)
    return next((count for count in range(len(results), 0, -1) if operands[-count:] == results[:count]), 0)


def _right_hand_side(site: Site, operands: Sequence[Any]) -> list[Any]:
    return list(operands[-_side_count(site) :])


def _scaled(scale: jax.Array, interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
    """An interpreter's rule that solves for `scale` times the right-hand side, and scales the solution back."""
    sides = [(side * scale).astype(side.dtype) for side in _right_hand_side(site, operands)]
    results = interpreter.default(site, [*operands[: -len(sides)], *sides])
    return [*((result / scale).astype(result.dtype) for result in results[: len(sides)]), *results[len(sides) :]]


def _largest(arrays: Sequence[jax.Array]) -> jax.Array:
    return jnp.max(jnp.stack([jnp.max(jnp.abs(array), initial=0).astype(float) for array in arrays]))


def _size_if_skipped(visit: Visit) -> jax.Array:
    """The largest entry of a solve's right-hand side if its solution is all zeros, and otherwise 0."""
    sides = _right_hand_side(visit.site, visit.operands)
    return jnp.where(_largest(visit.results[: len(sides)]) == 0, _largest(sides), 0)

"""`gg.sweep`: evaluates the points and, for ranges, searches for one that is not finite."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._calls.derivative import check_function
from .._delivery.budget import Budget
from .._delivery.deadline import OutOfTime
from .._diagnose.stages import why_not
from .._replay.bounded import BoundedFunction
from .._report.evidence.unlocated import Unfinished
from .candidates import SPECIAL_POINTS, candidate_points
from .evaluate import FINE, NONFINITE, PointResults, SweptFunction, in_chunks
from .inputs import InputRanges, Points, grid_points, sample_points, scenario_points
from .result import Sweep

CHUNK_BYTES = 256 << 20  # the estimated memory of the points that are evaluated at once
EVALUATING, SEARCHING = "evaluating the points", "searching for a singular point"


def _search(function: SweptFunction, ranges: InputRanges, seed: int) -> Points | None:
    """The first candidate at which the value or the gradient is not finite, as a batch of one point."""
    # A `while` loop may never end at a candidate. The first sample has been evaluated, so there all loops end.
    evaluated = ranges.samples(seed)[0]
    vectorised = lambda points: function.evaluate(points, math.inf).classes
    alone = lambda point: vectorised({name: x[None] for name, x in point.items()})[0]
    bounded = BoundedFunction(alone, [ranges.points(evaluated)], runs=SPECIAL_POINTS)

    @jax.jit
    def one_by_one(points: Points) -> jax.Array:
        classes, finished = jax.lax.map(bounded, points)  # bounded loops can't be under `vmap`
        return jnp.where(finished, classes, FINE)

    of_vector = lambda x: function.fun(**function.fixed, **ranges.split(x))
    for batch in candidate_points(of_vector, ranges.low, ranges.high, evaluated.astype(jnp.result_type(float)), seed):
        points = ranges.points(batch)
        classes = in_chunks(one_by_one if bounded.may_run_away else vectorised, points, function.chunk_size)
        if len(hits := np.flatnonzero(classes == NONFINITE)):
            return {name: x[hits[:1]] for name, x in points.items()}
    return None


def sweep(
    fun: Callable[..., Any],
    *,
    grid: Mapping[str, Any] | None = None,
    samples: Mapping[str, Any] | None = None,
    scenarios: Mapping[str, Mapping[str, Any]] | None = None,
    ranges: Mapping[str, tuple[Any, Any]] | None = None,
    fixed: Mapping[str, Any] | None = None,
    wrt: str | Sequence[str] | None = None,
    large: float = 1e6,
    seed: int = 0,
) -> Sweep:
    """Evaluate a scalar function and its gradient at many points, and class each as fine, non-finite, zero or large.

    ```python
    result = gg.sweep(lambda x: x / (x - 1), ranges={"x": (0, 3)})
    assert result.found == {"x": 1.0}
    print(result)   # the line that fails, and a table
    ```

    Args:
        fun: It is called with keyword arguments. Give exactly one of the next four.
        grid: For each input, its values. All combinations are evaluated.
        samples: For each input, its value at each point.
        scenarios: For each name, the inputs of one point.
        ranges: For each input, `(low, high)`, which may be arrays. They are sampled, and then searched for a point
            at which the value or the gradient is not finite.
        fixed: Arguments that are the same at every point.
        wrt: The arguments to differentiate, swept or fixed. By default, the swept ones.
        large: A gradient with a norm above this is large.
        seed: For the samples and the search.

    Returns:
        A `Sweep`. If the time budget runs out, it holds the points done so far, in flat arrays.
    """
    check_function(fun)
    if sum(bool(option) for option in (grid, samples, scenarios, ranges)) != 1:
        raise TypeError("Give exactly one of grid=, samples=, scenarios= and ranges=, with at least one input in it.")
    fixed, shape = dict(fixed or {}), None
    box = InputRanges(ranges) if ranges else None
    if grid:
        points, shape = grid_points(grid)
    elif box:
        points = box.points(box.samples(seed))
    elif scenarios:
        points = scenario_points(scenarios, fixed)
    else:
        points = sample_points(samples or {})
    fixed = {name: value for name, value in fixed.items() if name not in points}
    wrt = [wrt] if isinstance(wrt, str) else list(points if wrt is None else wrt)
    if not wrt or not set(wrt) <= {*points, *fixed}:
        raise ValueError(f"wrt must name some of the arguments {', '.join([*points, *fixed])}, but got {wrt}.")
    example = {name: np.zeros(x.shape[1:], x.dtype) for name, x in points.items()}
    function, budget = SweptFunction(fun, fixed, wrt, example, CHUNK_BYTES), Budget()

    def evaluate(points: Points) -> PointResults:
        return in_chunks(lambda chunk: function.evaluate(chunk, large), points, function.chunk_size, budget)

    results, cut_short, found = evaluate(points), None, None
    if (done := len(results.classes)) < min(map(len, points.values())):
        points, shape = {name: x[:done] for name, x in points.items()}, None
        cut_short = Unfinished(EVALUATING, why_not(OutOfTime(EVALUATING)), finite_is_known=False)
    elif box and NONFINITE not in results.classes:
        try:
            hit = budget.run(SEARCHING, lambda: _search(function, box, seed))
        except OutOfTime as error:
            hit, cut_short = None, Unfinished(SEARCHING, why_not(error), finite_is_known=True)
        if hit:
            points, results = jax.tree.map(
                lambda *parts: np.concatenate(parts), (points, results), (hit, evaluate(hit))
            )
    if box and len(hits := np.flatnonzero(results.classes == NONFINITE)):
        found = {name: x[hits[0]] if x.ndim > 1 else float(x[hits[0]]) for name, x in points.items()}

    shaped = lambda x: np.asarray(x).reshape((shape or x.shape[:1]) + x.shape[1:])
    values, gradients, norms, classes = jax.tree.map(shaped, results)
    points = {name: shaped(x) for name, x in points.items()}
    labels = [str(label) for label in scenarios] if scenarios else None
    return Sweep(points, values, gradients, norms, classes, found, function, labels, cut_short)

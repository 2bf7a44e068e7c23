"""The points of a sweep, from a grid, samples, scenarios or ranges."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_POINTS = 50_000_000  # of a grid, whose points and results are all held in the host's memory
SAMPLES = 1024  # of ranges; enough to meet a region of 1% almost surely, and the search looks for smaller ones

Point = dict[str, Any]  # a value for each input, by name
Points = dict[str, Any]  # the same, with the points along a first axis


def _numbers(name: str, values: Any) -> Any:
    try:
        array = values if isinstance(values, jax.Array) else np.asarray(values)
        array = array.astype(jnp.result_type(array, float), copy=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"The values of {name} must be numbers of one shape: {error}") from None
    if not array.ndim or not len(array):
        raise ValueError(f"{name} needs a sequence of at least one value. Put a single value in fixed=.")
    return array


def sample_points(samples: Mapping[str, Any]) -> Points:
    points = {name: _numbers(name, values) for name, values in samples.items()}
    if len(lengths := {len(x) for x in points.values()}) > 1:
        raise ValueError(f"Every input needs the same number of samples, but got {sorted(lengths)}.")
    return points


def scenario_points(scenarios: Mapping[str, Mapping[str, Any]], fixed: Point) -> Points:
    """An input that some scenarios leave out takes its value from `fixed` in those."""
    samples = {name: [] for point in scenarios.values() for name in point}
    for label, point in scenarios.items():
        for name, values in samples.items():
            if name not in point and name not in fixed:
                raise ValueError(f"The scenario {label!r} has no value for {name}, and fixed= has none either.")
            values.append(point[name] if name in point else fixed[name])
    return sample_points(samples)


def grid_points(grid: Mapping[str, Any]) -> tuple[Points, tuple[int, ...]]:
    """All combinations of the inputs' values, and the grid's shape. A value may itself be an array."""
    axes = {name: np.asarray(_numbers(name, values)) for name, values in grid.items()}
    shape = tuple(map(len, axes.values()))
    if math.prod(shape) > MAX_POINTS:
        raise ValueError(
            f"A grid is limited to {MAX_POINTS:,} points, but this has {math.prod(shape):,}. Use ranges= instead."
        )
    points = {}
    for axis, (name, values) in enumerate(axes.items()):
        on_its_axis = np.expand_dims(values, [other for other in range(len(shape)) if other != axis])
        points[name] = np.broadcast_to(on_its_axis, shape + values.shape[1:]).reshape(-1, *values.shape[1:])
    return points, shape


class InputRanges:
    """The ranges of all inputs, flattened and joined into the two vectors `low` and `high`."""

    def __init__(self, ranges: Mapping[str, Any]) -> None:
        if any(not isinstance(pair, Sequence) or len(pair) != 2 for pair in ranges.values()):
            raise ValueError("Each range must be a pair (low, high).")
        ends = {name: np.broadcast_arrays(*(np.asarray(end, float) for end in pair)) for name, pair in ranges.items()}
        for name, (low, high) in ends.items():
            if not np.all(np.isfinite(low) & np.isfinite(high) & (low <= high)):
                raise ValueError(f"The range of {name} must be finite, with low <= high, but got {ranges[name]}.")
        self.shapes = {name: low.shape for name, (low, _) in ends.items()}
        self.low, self.high = (np.concatenate([pair[i].ravel() for pair in ends.values()]) for i in range(2))

    def split(self, x: Any) -> Point:
        """The inputs by name, from vectors like `low` along the last axis of `x`."""
        bounds = np.cumsum([0, *map(math.prod, self.shapes.values())])
        return {
            name: x[..., lo:hi].reshape(x.shape[:-1] + shape)
            for (name, shape), lo, hi in zip(self.shapes.items(), bounds, bounds[1:])
        }

    def samples(self, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).uniform(self.low, self.high, (SAMPLES, len(self.low)))

    def points(self, x: np.ndarray) -> Points:
        """Like `split`, but clipped to the ranges and in JAX's default dtype."""
        return self.split(np.clip(x, self.low, self.high).astype(jnp.result_type(float)))

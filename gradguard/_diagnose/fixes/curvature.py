"""Whether a patched step's second derivative is right at the failing input.

A safe primitive is flat at its singular point, and so has no curvature there. That can spoil the Hessian of a smooth
function whose gradient is right: `gg.safe_norm(x) ** 2` has slope 0 at 0, as it should, but curvature 0 instead of 2.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.arrays import is_inexact
from ..._jaxpr.flat import lower, substituted
from ..._jaxpr.interpreter import evaluate
from ..._replay.bounded import Runaway
from ..._replay.float64_run import Float64Run
from ..._replay.run import Run
from ..._replay.runner import Runner
from ..._replay.sharded import sharded_like
from .nearby import NearbyPoints
from .output_errors import FlatOutputs, OutputBlock, OutputErrors, flat_outputs

# The points between which slopes are taken, in steps from the failing input.
_POINTS = (-10, -3, -1, 1, 3, 10)


def curvature_error(before: Run, after: Run, moved: Sequence[int]) -> float:
    """How far the derivative of a patched step's outputs, its gradient included, is from their finite differences.

    It is 0 if that derivative isn't finite, or if JAX can't take it: the user then gets no wrong number.

    Args:
        moved: The positions of the patched step's inputs that move along the line.
    """
    line = NearbyPoints(Float64Run(after), moved)
    values, shapes = after.replay.values, after.replay.input_shapes
    tangents = [sharded_like(values[i], np.asarray(line.direction(i), shapes[i].dtype)) for i in moved]
    found = _derivative(after, moved, tangents)
    if found is None or not all(np.isfinite(np.asarray(each)).all() for each in found):
        return 0.0
    measure = OutputErrors(before, after, of_updates=False)
    samples = [(t * line.step, line.at(t * line.step)) for t in _POINTS]

    def compare(block: OutputBlock) -> tuple[np.ndarray, list[np.ndarray]]:
        slopes = [(block.of(b) - block.of(a)) / (tb - ta) for (ta, a), (tb, b) in itertools.pairwise(samples)]
        low, high = np.fmin.reduce(slopes), np.fmax.reduce(slopes)
        # Where the slopes disagree, a kink lies between the points, and they show nothing.
        gap = np.abs(block.of(found) - np.clip(block.of(found), low, high)) - (high - low)
        size = np.maximum(np.abs(low), np.abs(high)) + np.abs(block.found)
        # Each error is relative to its own entry, so that a large one hides no other, unless that entry is mere noise.
        size = np.maximum(size, measure.noise_share * np.fmax.reduce(size, initial=0))
        is_beside_a_pole = high - low > size / 2  # the curvature at the point may then be any times larger
        return np.ones_like(size), [np.where(block.were_bad & (gap > 0) & ~is_beside_a_pole, gap / size, 0)]

    return measure.errors(compare)[0]


def _derivative(run: Run, moved: Sequence[int], tangents: Sequence[Any]) -> FlatOutputs | None:
    """The derivative of a run's outputs along some `tangents`, or None if JAX can take it in neither mode."""
    replay, wanted = run.replay, list(run.allowed)
    count, shapes = len(replay.values), replay.input_shapes

    def outputs(values: Sequence[Any], chosen: Sequence[Any]) -> list[Any]:
        outs = evaluate(replay.jaxpr, substituted(values, moved, chosen))
        return [outs[i] if is_inexact(jax.typeof(outs[i])) else jnp.zeros(jnp.shape(outs[i])) for i in wanted]

    def forward(*args: Any) -> list[Any]:
        values, chosen = args[:count], [args[i] for i in moved]
        return jax.jvp(lambda chosen: outputs(values, chosen), (chosen,), (list(args[count:]),))[1]

    def backward(*args: Any) -> list[Any]:
        """A Hessian is symmetric, so reverse mode gives the same product. It also works through a `custom_vjp`."""
        values, chosen, own = args[:count], [args[i] for i in moved], len(replay.subject.watched)
        outs, pull_back = jax.vjp(lambda chosen: outputs(values, chosen)[own:], chosen)
        return [*map(jnp.zeros_like, outputs(values, chosen)[:own]), *pull_back(list(args[count:]))[0]]

    for mode in (forward, backward):
        try:
            jaxpr, constants = lower(mode, [*shapes, *(shapes[i] for i in moved)])
            runner = Runner(jaxpr, range(len(wanted)), run.compiled, original=replay)
            return flat_outputs(runner([*constants, *replay.values, *tangents]))
        except (TypeError, ValueError, NotImplementedError, Runaway):  # JAX's ways to refuse a mode
            continue
    return None

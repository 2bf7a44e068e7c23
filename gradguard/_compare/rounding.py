"""How far rounding takes a program's results from their values in 64 bits, and how far it may."""

from collections.abc import Callable

import numpy as np

from .._jax.arrays import is_inexact
from .._verify.rounding import MARGIN, SMALLEST_PERTURBATION, tolerance, unit_roundoff
from .noise import moved
from .program import Program
from .summary import Summary, gap

PERTURBATIONS = 3  # a single one may happen to move a scalar very little


def least_allowed_error(program: Program) -> float:
    """What no program is blamed for: half of the digits in float32, and the verifier's tolerance in 16 bits."""
    rounding = program.rounding
    return tolerance(rounding) if rounding > 2.0**-20 else rounding**0.5


def allowed_errors(program: Program, measure: Callable[[Summary, Summary], float] = gap) -> np.ndarray:
    """The relative error that rounding explains in each result.

    No program can be more accurate than its inputs allow. So those are moved by about their own rounding, and a result
    may be off by a few times as much as that moves it.
    """
    _, constants = program.wide
    allowed = np.full(len(program.exact), least_allowed_error(program))
    for stream in range(PERTURBATIONS):
        inputs = program.wide_inputs()
        for i, shape in enumerate(program.opened.input_shapes, len(constants)):
            if is_inexact(shape):
                rounding = unit_roundoff(shape.dtype)
                inputs[i] = moved(inputs[i], np.clip(SMALLEST_PERTURBATION, 2 * rounding, 16 * rounding), stream)
        allowed = np.maximum(allowed, MARGIN * np.array(list(map(measure, program.run_wide(inputs), program.exact))))
    return allowed

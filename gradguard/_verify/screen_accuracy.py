"""A quick way to see that rounding has done a gradient no harm, for one that is far more accurate than it need be.

Most are. `accuracy.py` then needn't compile its program, which is built to excuse errors.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._jaxpr.finiteness import to_host
from .entries import entries_agree
from .problem import DerivativeProblem
from .result import Accuracy
from .rounding import tolerance, unit_roundoff

# A leaf's relative error, also with each slope scaled by its parameter. `entries.py` ignores four times this.
CLEARLY_ACCURATE = 2.5e-5


@np.errstate(all="ignore")
def clear_accuracy(problem: DerivativeProblem, actual: Sequence[Any], exact: Sequence[Any]) -> Accuracy | None:
    """The accuracy of the `actual` gradients if each is very close to the `exact` one from 64 bits, and else None."""
    rounding, rows = unit_roundoff(np.float32), []
    for leaf, own, true in zip(*(map(to_host, x) for x in (problem.leaves_of(problem.values), actual, exact))):
        gaps, sizes = np.abs(own - true), np.abs(leaf).astype(float)
        sizes = np.where(sizes > 0, sizes, sizes.mean() or 1)
        errors = [np.linalg.norm(gaps * scale) / np.linalg.norm(true * scale) for scale in (1, sizes)]
        if not (np.max(errors) <= CLEARLY_ACCURATE and entries_agree(leaf, own, true, rounding)):
            return None
        index = np.argmax(gaps)
        rows.append((errors[0], tolerance(rounding), 0.0, np.int32(index), own.flat[index], true.flat[index], False))
    return Accuracy(*map(np.array, zip(*rows)))

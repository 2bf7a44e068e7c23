"""What lies behind a fault: an earlier line's rounding, the compiler's fusion, or a value that has grown."""

from ..._replay.run import Run
from ..._replay.wide import Wide
from ..nonfinite.culprit import Culprit


def with_root(run: Run, culprit: Culprit, wide: Wide) -> Culprit:
    return culprit

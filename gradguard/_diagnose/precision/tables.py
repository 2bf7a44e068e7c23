"""The rounding error of a gradient by leaf and by line, for `gradient_flow` and `simulate_precision`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._replay.run import Run
from ..._replay.switched import SwitchedRounding, sketches_of
from ..._report import Chart, Frame, number
from ..._verify.rounding import coarsest_rounding
from .arithmetic import OwnRounding
from .errors import GradientErrors
from .search import RankedGroup, Ranking, by_line

NEGLIGIBLE = 1e-4  # a large program isn't run again for each line, to share out an error below this


class RoundingErrors(NamedTuple):
    """The relative errors of a gradient.

    Attributes:
        leaves: That of each leaf, or None if its true gradient is only noise.
        lines: Those that the worst lines make, by file and line number.
    """

    are_healthy: bool
    leaves: list[float | None]
    lines: dict[tuple[str, int], float]
    chart: Chart | None


def frame_of(line: RankedGroup) -> Frame | None:
    return next(iter(line.sites[0].frames), None)


def line_chart(title: str, ranking: Ranking) -> Chart:
    lines = ranking.in_order()
    names = [frame.place if (frame := frame_of(line)) else "outside your code" for line in lines]
    errors = [line.error for line in lines]
    if ranking.rest:
        names, errors = [*names, "all other lines"], [*errors, ranking.rest]
    return Chart(title, "line", "relative error of the worst leaf", names, list(map(number, errors)))


def of_leaves(errors: GradientErrors, found: Sequence[float] | np.ndarray) -> list[float | None]:
    return [float(error) if np.isfinite(allowed) else None for error, allowed in zip(found, errors.allowed)]


def rounding_errors(run: Run) -> RoundingErrors:
    """The errors of a finite run, in its own dtypes."""
    program = SwitchedRounding(run.replay, OwnRounding())
    errors = GradientErrors(program, coarsest_rounding(run.replay.graph))
    found = errors.of(sketches_of(run.stored_gradients))
    if not errors.are_healthy(found):
        errors.allow_for_conditioning()
    are_healthy, leaves = errors.are_healthy(found), of_leaves(errors, found)
    if not program.sites or (errors.worst(found) < NEGLIGIBLE and not program.is_small):
        return RoundingErrors(are_healthy, leaves, {}, None)
    ranking = Ranking(by_line(program.sites), errors.worst_with_only)
    lines = {key: line.error for line in ranking if (key := line.sites[0].line)}
    return RoundingErrors(are_healthy, leaves, lines, line_chart("Rounding error of the gradient, by line", ranking))

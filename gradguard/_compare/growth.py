"""The chart of how the gap to the reference grows along the candidate."""

from collections import defaultdict

import numpy as np

from .._report import Chart
from .twins import Twins

MAX_POINTS = 200
_MAX_STEPS = 4000  # that are looked at
_STANDS_OUT = 30
_LEAST = 1e-17  # where a gap of 0 is drawn


def gap_chart(twins: Twins, mark: tuple[int, str] | None) -> Chart | None:
    """For each value that can be paired: its distance from its twin, or else from the most alike value of its size.

    The second compares only the sizes of the entries, so it is a lower bound of the true gap.

    Args:
        mark: The number of a step to point out, and its label.
    """
    by_size = defaultdict(list)
    for value in twins.other.values:
        if value.is_new and value.mean and value.spread:
            by_size[value.size].append((value.mean, value.spread))
    logarithms = {size: np.log(pairs) for size, pairs in by_size.items()}

    points = []
    for number in twins.used_steps[:: len(twins.used_steps) // _MAX_STEPS + 1]:
        for slot in twins.trace.steps[number].outs:
            value, found = twins.trace.values[slot], twins.lookups.get(slot)
            if not found or not value.is_new:
                continue
            if found.share == 1:
                points.append((number, max(found.distance, _LEAST)))
            elif twins.agreement[number] < 1 and value.size in logarithms and value.mean and value.spread:
                nearest = np.abs(logarithms[value.size] - np.log([value.mean, value.spread])).max(axis=1).min()
                if nearest < 0.5 and (not mark or number >= mark[0]):
                    points.append((number, max(float(nearest), _LEAST)))
    # A value that the reference doesn't have at all is paired with a stranger, and stands out from those after it.
    following = [[gap for _, gap in points[i + 1 : i + 4]] for i in range(len(points))]
    points = [
        point
        for point, later in zip(points, following)
        if not later or point[1] <= max(_STANDS_OUT * np.median(later), 1e-9)
    ]
    if len(points) < 2:
        return None
    groups = np.array_split(np.array(points), min(len(points), MAX_POINTS))
    x, y = [int(group[-1, 0]) for group in groups], [float(np.median(group[:, 1])) for group in groups]
    marks = [list(mark)] if mark else []
    return Chart("The gap to the reference along the candidate, in 64 bits", "operation", "relative gap", x, y, marks)

"""Decides whether a run can be rewound.

It can if taking the steps after the guilty batch again gives just what a run without that batch would have. The
caller's loop is not run again, so anything that it may have done in reaction to the damage is an obstacle.
"""

import itertools
from collections import defaultdict
from typing import Any

import jax.numpy as jnp

from ..._jax.arrays import is_key
from ..._jaxpr.finiteness import FINITE, to_host, worst
from ..._report.evidence.origin import Recovery
from ..history.flat import is_real_float
from ..history.step_history import StepRecord
from ..history.summaries import agree_up_to_rounding
from .history_replay import HistoryReplay

LASTING = 4  # an argument that is non-finite in more steps in a row than this has gone bad for good
SCHEDULE_STEPS = 16  # this many steps before the guilty batch show how fast a scalar usually changes
SCHEDULE_JUMP = 4  # a scalar that then changes this many times as fast has left its schedule


def obstacle(replay: HistoryReplay, guilty: int) -> Recovery | None:
    """Why the run can't be rewound to the step at the index `guilty`. None if it can."""
    later = replay.records[guilty:]
    if any(leaf.is_lost for record in later for leaf in [*record.data, *record.edits.values()]):
        return Recovery.NOT_KEPT
    if _python_might_differ(replay.records[max(guilty - 1, 0) :]):
        return Recovery.PYTHON
    is_replaced = replay.diverging_at(guilty) is not replay or any(record.is_restart for record in later[1:])
    if is_replaced or _edits_what_the_step_advances(replay, guilty):
        return Recovery.STATE_REPLACED
    if _has_spoiled_argument(later):
        return Recovery.SPOILED_ARGUMENT
    if any(record.follows_a_read for record in later[1:]) and _has_reacted(replay.records, guilty):
        return Recovery.LOOP_REACTED
    # The last steps that were finite in the run show whether a replay computes what the run did.
    for index in range(max(guilty - 1, replay.beginning(guilty)), guilty + 1):
        if not agree_up_to_rounding(replay.replayed_summary(index).values, replay.records[index].summary.values):
            return Recovery.UNLIKE_RUN
    return None


def _python_might_differ(records: list[StepRecord]) -> bool:
    """Whether the Python code of a step that isn't jitted might have done something else with another state.

    Its log only shows what it did in the damaged run. That is trusted if it was the same in each step.
    """
    first_of_its_types: dict[object, StepRecord] = {}
    for record in records:
        if (program := record.program) is None:
            continue
        count = len(record.inputs.data)
        first = first_of_its_types.setdefault((record.inputs, *(leaf.type for leaf in record.data[:count])), record)
        if program.reads_state or program.makes_state or program is not first.program:
            return True
        for k, (own, earlier) in enumerate(zip(record.data[count:], first.data[count:])):
            if own is not earlier and not (k in record.passed and k in first.passed):
                return True
    return False


def _edits_what_the_step_advances(replay: HistoryReplay, guilty: int) -> bool:
    """Whether the loop has replaced a key or a counter that the step also advances.

    The loop has then probably computed it from the step's result, which would differ without the guilty step.
    """
    later = replay.records[guilty + 1 :]
    edited = {i for record in later for i, leaf in record.edits.items() if _is_key_or_count(leaf.get())}
    if not edited:
        return False
    before = replay.state_before(guilty)
    after, _ = replay.attempt(guilty, before)
    return any(not jnp.array_equal(before[i], after[i]) for i in edited)


def _is_key_or_count(value: Any) -> bool:
    """A count that is reset to 0 is left out, since it is the same in any run."""
    return is_key(value) or (not is_real_float(value) and bool(to_host(value).any()))


def _has_reacted(records: list[StepRecord], guilty: int) -> bool:
    """Whether a scalar that the loop passes, such as a learning rate, has left its schedule after the guilty batch."""
    scalars: dict[tuple[bool, int], list[tuple[int, float]]] = defaultdict(list)
    start = max(guilty - SCHEDULE_STEPS, 0)
    for index, record in enumerate(records[start:], start):
        for is_edit, leaves in ((False, enumerate(record.data)), (True, record.edits.items())):
            for i, leaf in leaves:
                if leaf.type[0] == () and not leaf.is_lost and is_real_float(value := leaf.get()):
                    scalars[is_edit, i].append((index, float(to_host(value))))
    for (is_edit, _), values in scalars.items():
        moves = [(index, abs(new - old)) for (_, old), (index, new) in itertools.pairwise(values)]
        earlier = max((move for index, move in moves if index <= guilty), default=0)
        later = max((move for index, move in moves if index > guilty), default=0)
        is_new_edit = is_edit and values[0][0] > guilty and values[0][1] != 0
        if is_new_edit or later > SCHEDULE_JUMP * earlier:
            return True
    return False


def _has_spoiled_argument(records: list[StepRecord]) -> bool:
    """Whether the loop seems to make an argument from a damaged state, such as another network or an agent's rollouts.

    Such an argument becomes non-finite and stays so. Leaving out those steps would drop healthy batches, and cure
    nothing.
    """
    guilty, latest = records[0], records[-1]
    if len(records) == 1 or not all(record.is_like(guilty) for record in records):
        return False
    is_bad = lambda record, i: worst(record.data[i].get()) != FINITE
    varying = [i for i, leaf in enumerate(latest.data) if leaf is not guilty.data[i]]
    bad = [i for i in varying if is_bad(latest, i)]
    if not all(is_bad(guilty, i) for i in bad):
        return True
    # An argument that was bad from the guilty step on may come from a state that another step has damaged. Only JAX
    # arrays are suspected of that, since a loader's bad batches are mostly NumPy's.
    from_jax = [i for i in bad if latest.data[i].is_from_jax]
    has_lasted = any(all(is_bad(record, i) for record in records) for i in from_jax)
    return has_lasted and len(records) > LASTING and len(bad) < len(varying)

"""Whether taking the steps after a guilty batch again gives just what a run without that batch would have."""

import itertools
from collections import defaultdict
from typing import Any

import jax.numpy as jnp

from ..._jax.arrays import is_key
from ..._jaxpr.finiteness import FINITE, to_host, worst
from ..._report.evidence.origin import Recovery
from ..history.flat import is_real
from ..history.journal import Entry
from .rerun import Rerun
from .search import differ_by_rounding

LASTING = 4  # steps in a row
COURSE, SWERVE = 16, 4  # a schedule moves by no more than this many times what it has in so many earlier steps


def obstacle(rerun: Rerun, guilty: int) -> Recovery | None:
    """What stands in the way of a rewind to the step at this index."""
    later = rerun.entries[guilty:]
    if any(leaf.is_lost for entry in later for leaf in [*entry.data, *entry.edits.values()]):
        return Recovery.NOT_KEPT
    if _python_has_a_say(rerun.entries[max(guilty - 1, 0) :]):
        return Recovery.PYTHON
    if rerun.detour(guilty) is not rerun or any(entry.is_restart for entry in later[1:]):
        return Recovery.STATE_REPLACED
    if _edits_what_the_step_advances(rerun, guilty):
        return Recovery.STATE_REPLACED
    if _feeds_on_the_damage(later):
        return Recovery.SPOILED_ARGUMENT
    if any(entry.follows_a_read for entry in later[1:]) and _has_reacted(rerun.entries, guilty):
        return Recovery.LOOP_REACTED
    # The last steps that were finite in the run show whether a replay computes what the run did.
    for index in range(max(guilty - 1, rerun.beginning(guilty)), guilty + 1):
        if not differ_by_rounding(rerun.reading_again(index).values, rerun.entries[index].reading.values):
            return Recovery.UNLIKE_RUN
    return None


def _python_has_a_say(entries: list[Entry]) -> bool:
    """A log shows what Python did in the damaged run. It must have done the same in each step, whatever the state."""
    first_of_its_types: dict[object, Entry] = {}
    for entry in entries:
        if (program := entry.program) is None:
            continue
        count = len(entry.inputs.data)
        first = first_of_its_types.setdefault((entry.inputs, *(leaf.type for leaf in entry.data[:count])), entry)
        if program.reads_state or program.makes_state or program is not first.program:
            return True
        for k, (own, earlier) in enumerate(zip(entry.data[count:], first.data[count:])):
            if own is not earlier and not (k in entry.passed and k in first.passed):
                return True
    return False


def _edits_what_the_step_advances(rerun: Rerun, guilty: int) -> bool:
    """Whether the loop has replaced a key or a counter that the step moves on too, and so made it from the step's."""
    edited = {
        i for entry in rerun.entries[guilty + 1 :] for i, leaf in entry.edits.items() if _is_key_or_count(leaf.get())
    }
    if not edited:
        return False
    before = rerun.state_before(guilty)
    after, _ = rerun.attempt(guilty, before)
    return any(not jnp.array_equal(before[i], after[i]) for i in edited)


def _is_key_or_count(value: Any) -> bool:
    """A count that is set to 0 is the same in any run."""
    return is_key(value) or (not is_real(value) and bool(to_host(value).any()))


def _has_reacted(entries: list[Entry], guilty: int) -> bool:
    """Whether a number that the loop passes, such as a learning rate, has left its course after the guilty batch."""
    courses: dict[tuple[bool, int], list[tuple[int, float]]] = defaultdict(list)
    for index, entry in enumerate(entries[max(guilty - COURSE, 0) :], max(guilty - COURSE, 0)):
        for is_edit, leaves in ((False, enumerate(entry.data)), (True, entry.edits.items())):
            for i, leaf in leaves:
                if leaf.type[0] == () and not leaf.is_lost and is_real(value := leaf.get()):
                    courses[is_edit, i].append((index, float(to_host(value))))
    for (is_edit, _), course in courses.items():
        moves = [(index > guilty, abs(new - old)) for (_, old), (index, new) in itertools.pairwise(course)]
        earlier, later = (
            max((move for is_late, move in moves if is_late == side), default=0) for side in (False, True)
        )
        is_new_edit = is_edit and course[0][0] > guilty and course[0][1] != 0
        if is_new_edit or later > SWERVE * earlier:
            return True
    return False


def _feeds_on_the_damage(entries: list[Entry]) -> bool:
    """Whether the loop seems to make an argument from a damaged state, as with another network or an agent's rollouts.

    Such an argument goes bad and stays so. Leaving out those steps would drop healthy batches, and cure nothing.
    """
    guilty, latest = entries[0], entries[-1]
    if len(entries) == 1 or not all(entry.is_like(guilty) for entry in entries):
        return False
    is_bad = lambda entry, i: worst(entry.data[i].get()) != FINITE
    varying = [i for i, leaf in enumerate(latest.data) if leaf is not guilty.data[i]]
    bad = [i for i in varying if is_bad(latest, i)]
    if not all(is_bad(guilty, i) for i in bad):
        return True
    # It may also have come from a state that another step has damaged. A loader's bad batches are mostly NumPy's.
    from_jax = [i for i in bad if latest.data[i].is_from_jax]
    has_lasted = any(all(is_bad(entry, i) for entry in entries) for i in from_jax)
    return has_lasted and len(entries) > LASTING and len(bad) < len(varying)

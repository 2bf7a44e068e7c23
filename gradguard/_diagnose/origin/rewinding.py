"""Whether taking the steps after a guilty batch again gives just what a run without that batch would have."""

from ..._history.journal import Entry
from ..._program.finiteness import FINITE, worst
from ..._replay.rerun import Rerun
from ..._report.evidence.origin import Recovery
from .search import differ_by_rounding

LASTING = 4  # steps in a row


def obstacle(rerun: Rerun, guilty: int) -> Recovery | None:
    """What stands in the way of a rewind to the step at this index."""
    later = rerun.entries[guilty:]
    if any(leaf.is_lost for entry in later for leaf in [*entry.data, *entry.edits.values()]):
        return Recovery.NOT_KEPT
    if _python_has_a_say(rerun.entries[max(guilty - 1, 0) :]):
        return Recovery.PYTHON
    if rerun.detour(guilty) is not rerun or any(entry.is_restart for entry in later[1:]):
        return Recovery.STATE_REPLACED
    if _feeds_on_the_damage(later):
        return Recovery.SPOILED_ARGUMENT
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

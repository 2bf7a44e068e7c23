"""The check `key_reuse`: random numbers that are applied to different values differ too.

Equal draws are often right. A mask on activations that are replicated must be the same on all their devices, and a loss
that is computed twice draws twice. So a repeated key counts only if its numbers meet other values the second time.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._compare.program import DRAW
from ..._compare.summary import as_numbers
from ..._diagnose.places import place_of, vmap_levels
from ..._jaxpr.sites import ELEMENTWISE, LOOPS, Site
from ..._replay.bounded import Runaway
from ..._replay.unrolled import Step
from ..._report import Frame
from ..._report.evidence.step import Repetition, SameDraws
from ..setup import CheckSkipped
from .context import Checked, StepUnderAudit
from .lines import derivative_call, inside
from .recording import COPIES, SAME, Recording

_ON_KEYS = ("random_seed", "random_split", "random_fold_in", DRAW)


class _Draw(NamedTuple):
    """A draw, and the first operation that combines its numbers entry by entry with a value that isn't random.

    Attributes:
        keys: The bits of its keys, with a row for each.
        meeting: The slots of the random operand of that operation and of the other one. None if there is none.
    """

    step: Step
    keys: np.ndarray
    meeting: tuple[int, int] | None


def key_reuse(audited: StepUnderAudit) -> Checked:
    if not any(node.name == DRAW or node.name == "xla_pmap" for node in audited.step.graph.nodes):
        raise CheckSkipped("the step draws no random numbers")
    run = audited.run
    steps = [step for step in run.steps_before(run.outputs) if step.name == DRAW and step.ins[0] in run.keys]
    steps = [step for step in reversed(steps) if step.outs[0] not in run.backward]
    draws = [_Draw(step, run.keys[step.ins[0]], _meeting(run, step, audited.devices)) for step in steps]
    if not draws:
        raise CheckSkipped("the step draws no random numbers")
    # A second pass at changed parameters, as in sharpness-aware minimisation, is meant to have the first one's masks.
    applied = [draw for draw in draws if draw.meeting and not _is_in_a_second_pass(run, draw)]
    found = [next(_within_one_draw(run, applied), None) or next(_between_draws(run, applied), None)]
    note = "no draw is repeated within the step"
    try:
        found.append(_between_steps(audited, draws))
        note += " or in the next"
    except CheckSkipped as reason:
        note += f". Not compared with the next step's: {reason}"
    return Checked([each for each in found if each], note)


def _meeting(run: Recording, draw: Step, devices: int) -> tuple[int, int] | None:
    own_sources = run.sources[draw.ins[0]]
    queue, seen = deque(draw.outs), set(draw.outs)
    while queue:
        slot = queue.popleft()
        for step in run.readers.get(slot, ()):
            if not step.outs or step.outs[0] in seen or step.outs[0] in run.backward:
                continue
            others = [each for each in step.ins if run.sources[each] & ~own_sources and run.size(each) > devices]
            if step.name in ELEMENTWISE and others:
                # A single number, such as one that drops a layer, is often meant for the whole batch.
                if run.size(slot) > devices and run.size(draw.outs[0]) > devices:
                    return slot, others[0]
            elif step.name in ELEMENTWISE or step.name in COPIES or run.shape(step.outs[0]) == run.shape(slot):
                seen.update(step.outs)
                queue.extend(step.outs)
    return None


def _is_in_a_second_pass(run: Recording, draw: _Draw) -> bool:
    return draw.meeting is not None and draw.meeting[1] in run.from_gradient and draw.step.site.differentiated


def _within_one_draw(run: Recording, draws: Sequence[_Draw]) -> Iterator[SameDraws]:
    """Under a `shard_map` or a `vmap`, one draw has leading axes for the devices and the elements."""
    doubtful = {}
    for draw in draws:
        has_repeats = len(np.unique(draw.keys, axis=0)) < len(draw.keys)
        if draw.meeting and (has_repeats or len(run.shape(draw.step.ins[0])) < len(vmap_levels(draw.step.site))):
            doubtful.setdefault(tuple(draw.step.site.frames), (draw.step.site, draw.meeting))
    values = run.values(slot for _, meeting in doubtful.values() for slot in meeting) if doubtful else {}

    for site, meeting in doubtful.values():
        levels = vmap_levels(site)
        numbers, others = np.broadcast_arrays(*(as_numbers(values[slot]) for slot in meeting))
        if numbers.ndim <= len(levels):
            continue
        shared = [k for k in range(len(levels)) if _is_constant(numbers, k) and not _is_constant(others, k)]
        if axes := [axis for k in shared if (axis := levels[k])]:
            outside = next(outer for outer in site.lineage if not any(vmap_levels(outer)))
            count = math.prod(numbers.shape[k] for k in shared if levels[k])
            yield SameDraws(inside(site, outside), place_of(site), Repetition.DEVICES, count, axes)
        elif shared:
            yield SameDraws(site.frames, place_of(site), Repetition.VMAP, numbers.shape[shared[0]])


def _is_constant(array: np.ndarray, axis: int) -> bool:
    first = array.take([0], axis)
    return bool(np.allclose(array, first, rtol=SAME, atol=SAME * np.abs(first).max(initial=0), equal_nan=True))


def _between_draws(run: Recording, draws: Sequence[_Draw]) -> Iterator[SameDraws]:
    first_with: dict[bytes, _Draw] = {}
    for draw in draws:
        earlier = next((first_with[key.tobytes()] for key in draw.keys if key.tobytes() in first_with), None)
        first_with = {key.tobytes(): draw for key in draw.keys} | first_with
        if not earlier or not earlier.meeting or not draw.meeting:
            continue
        if run.totals[earlier.meeting[1]].has_same_entries(run.totals[draw.meeting[1]]):
            continue
        site = draw.step.site
        count = sum(np.array_equal(each.keys, draw.keys) for each in draws)
        loop = _loop_between(earlier.step, draw.step)
        if loop is None and site.frames != earlier.step.site.frames:
            yield SameDraws(site.frames, place_of(earlier.step.site), Repetition.LINES, count)
            continue
        is_in_series = draw.meeting[1] in run.downstream(earlier.step.outs)
        kind = Repetition.ITERATIONS if is_in_series else Repetition.MICROBATCHES
        frames = inside(site, loop) if loop else site.frames if is_in_series else derivative_call(site)
        yield SameDraws(frames, place_of(site), kind, max(count, 2))


def _loop_between(first: Step, second: Step) -> Site | None:
    """The outermost loop in whose iterations two runs of one operation differ."""
    if first.site.path != second.site.path:
        return None
    loops = [outer for outer in reversed(second.site.lineage) if outer.name in LOOPS]
    return next((loop for loop, a, b in zip(loops, first.iterations, second.iterations) if a != b), None)


def _between_steps(audited: StepUnderAudit, draws: Sequence[_Draw]) -> SameDraws | None:
    run, step = audited.run, audited.step
    state = [leaf for leaf in step.state if any(run.depends_on(draw.step.ins[0], [leaf.input]) for draw in draws)]
    new_state = run.values(run.outputs[leaf.output] for leaf in state)
    inputs = {run.inputs[leaf.input]: new_state[run.outputs[leaf.output]] for leaf in state}
    try:
        later = run.values([draw.step.ins[0] for draw in draws], inputs=inputs)
    except Runaway:
        raise CheckSkipped("that takes other branches") from None
    next_keys = {
        key.tobytes() for slot, keys in later.items() for key in as_numbers(keys).reshape(run.keys[slot].shape)
    }
    repeated = [draw for draw in draws if all(key.tobytes() in next_keys for key in draw.keys)]

    data = [i for argument in step.data for i in argument]
    passed = [i for i in data if step.traced.names[i] not in audited.repeated]
    own = [draw for draw in repeated if not run.depends_on(draw.step.ins[0], passed)]
    # A fixed key that never meets the batch makes a constant, such as a random projection.
    on_batch = [draw for draw in own if draw.meeting and run.depends_on(draw.meeting[1], data)]
    from_state = [draw for draw in own if run.depends_on(draw.step.ins[0], [leaf.input for leaf in state])]
    if not (on_batch or from_state):
        if len(own) < len(repeated):
            raise CheckSkipped("the key is an argument, and it is up to the caller to pass a new one")
        return None
    if step.has_python_integers or step.changes_between_calls():
        raise CheckSkipped("the key may come from Python code, or from an integer that is passed")
    draw = (on_batch or from_state)[0]
    names = [
        step.traced.names[i] or ""
        for i in range(step.traced.closed, len(run.inputs))
        if run.depends_on(draw.step.ins[0], [i])
    ]
    kind = Repetition.STEPS if on_batch else Repetition.STEPS_OF_CONSTANT
    return SameDraws(_first_use_of_key(run, draw.step), place_of(draw.step.site), kind, 2, leaves=names)


def _first_use_of_key(run: Recording, draw: Step) -> Sequence[Frame]:
    uses = [step for step in run.steps_before(draw.outs) if step.name in _ON_KEYS and step.site.frames]
    return uses[-1].site.frames if uses else ()

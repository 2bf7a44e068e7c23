"""The check `key_reuse`: random numbers that are applied to different values differ too.

Equal draws are often right. A mask on activations that are replicated must be the same on all their devices, and a loss
that is computed twice draws twice. So a repeated key counts only if its numbers meet other values the second time.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._compare.program import DRAW
from ..._compare.summary import as_numbers
from ..._diagnose.places import place_of, vmap_levels
from ..._jaxpr.sites import ELEMENTWISE, LOOPS, Site
from ..._replay.bounded import Runaway
from ..._replay.unrolled import LINK, Step
from ..._report import Frame
from ..._report.evidence.step import Repetition, SameDraws
from ..running import Checked
from ..setup import CheckSkipped
from .context import StepUnderAudit
from .lines import derivative_call, inside
from .recording import COPIES, SAME, RecordedRun
from .train_step import Leaf

MIN_NUMBERS = 64  # two smaller masks may be equal by chance
_ON_KEYS = ("random_seed", "random_split", "random_fold_in", DRAW)


class _Meeting(NamedTuple):
    """A step that combines the random `numbers` entry by entry with an `other` value, which isn't random."""

    step: Step
    numbers: int
    other: int


class _Draw(NamedTuple):
    """A draw, with the bits of its keys in a row for each, and its meetings with the nearest first."""

    step: Step
    keys: np.ndarray
    meetings: list[_Meeting]


def key_reuse(audited: StepUnderAudit) -> Checked:
    if not audited.draws:
        raise CheckSkipped("the step draws no random numbers")
    run = audited.run
    steps = [step for step in run.steps_before(run.outputs) if step.name == DRAW and step.ins[0] in run.keys]
    steps = [step for step in reversed(steps) if step.outs[0] not in run.backward]
    draws = [_Draw(step, run.keys[step.ins[0]], list(_meetings(run, step, audited.devices))) for step in steps]
    if not draws:
        raise CheckSkipped("the step draws no random numbers")
    # A second pass at changed parameters, as in sharpness-aware minimisation, is meant to have the first one's masks.
    applied = [draw for draw in draws if draw.meetings and not _is_in_a_second_pass(run, draw)]
    repeats = (
        each for search in (_within_one_draw, _between_draws, _moved_out_of_a_loop) for each in search(run, applied)
    )
    found = [next(repeats, None)]
    note = "no draw is repeated within the step"
    try:
        found.append(_between_steps(audited, draws))
        note += " or in the next"
    except CheckSkipped as reason:
        note += f". Not compared with the next step's: {reason}"
    return Checked([each for each in found if each], note)


def _meetings(run: RecordedRun, draw: Step, devices: int) -> Iterator[_Meeting]:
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
                    yield _Meeting(step, slot, others[0])
            elif step.name in ELEMENTWISE or step.name in COPIES or run.shape(step.outs[0]) == run.shape(slot):
                seen.update(step.outs)
                queue.extend(step.outs)


def _is_in_a_second_pass(run: RecordedRun, draw: _Draw) -> bool:
    return draw.meetings[0].other in run.from_gradient and draw.step.site.differentiated


def _within_one_draw(run: RecordedRun, draws: Sequence[_Draw]) -> Iterator[SameDraws]:
    """Under a `shard_map` or a `vmap`, one draw has leading axes for the devices and the elements."""
    doubtful = {}
    for draw in draws:
        has_repeats = len(np.unique(draw.keys, axis=0)) < len(draw.keys)
        if has_repeats or len(run.shape(draw.step.ins[0])) < len(vmap_levels(draw.step.site)):
            doubtful.setdefault(tuple(draw.step.site.frames), (draw.step, draw.meetings[0][1:]))
    values = run.values(slot for _, meeting in doubtful.values() for slot in meeting) if doubtful else {}

    for draw, meeting in doubtful.values():
        site, levels = draw.site, vmap_levels(draw.site)
        numbers, others = np.broadcast_arrays(*(as_numbers(values[slot]) for slot in meeting))
        if numbers.ndim <= len(levels):
            continue
        repeats = {k: count for k in range(len(levels)) if (count := _repeats_along(k, numbers, others)) > 1}
        if axes := [axis for k in repeats if (axis := levels[k])]:
            outside = next(outer for outer in site.lineage if not any(vmap_levels(outer)))
            count = math.prod(count for k, count in repeats.items() if levels[k])
            # The line of the devices' function that last makes the key, or else the one that leads to the draw.
            uses = [use.frames for use in _uses_of_key(run, draw) if any(vmap_levels(use))]
            frames = inside(site, outside)
            frames = next((use for use in uses if use[1:] == frames[1:]), frames)
            yield SameDraws(frames, place_of(site), Repetition.DEVICES, count, axes)
        elif repeats:
            yield SameDraws(site.frames, place_of(site), Repetition.VMAP, max(repeats.values()))


def _repeats_along(axis: int, numbers: np.ndarray, others: np.ndarray) -> int:
    """The most slices along an axis that have the same random numbers, and not the same `others`."""
    groups = defaultdict(list)
    for drawn, other in zip(np.moveaxis(numbers, axis, 0), np.moveaxis(others, axis, 0)):
        groups[drawn.tobytes()].append(other)
    if len(groups) > 1 and numbers.size < MIN_NUMBERS * numbers.shape[axis]:
        return 1
    are_equal = lambda a, b: np.allclose(a, b, rtol=SAME, atol=SAME * np.abs(a).max(initial=0), equal_nan=True)
    return max(len(group) if not all(are_equal(group[0], each) for each in group) else 1 for group in groups.values())


def _between_draws(run: RecordedRun, draws: Sequence[_Draw]) -> Iterator[SameDraws]:
    first_with: dict[bytes, _Draw] = {}
    for draw in draws:
        earlier = next((first_with[key.tobytes()] for key in draw.keys if key.tobytes() in first_with), None)
        for key in draw.keys:
            first_with.setdefault(key.tobytes(), draw)
        if not earlier or _meet_the_same(run, earlier.meetings[0], draw.meetings[0]):
            continue
        site = draw.step.site
        count = sum(np.array_equal(each.keys, draw.keys) for each in draws)
        loop = _loop_between(earlier.step, draw.step)
        if loop is None and site.frames != earlier.step.site.frames:
            yield SameDraws(site.frames, place_of(earlier.step.site), Repetition.LINES, count)
            continue
        is_in_series = draw.meetings[0].other in run.downstream(earlier.step.outs)
        kind = Repetition.ITERATIONS if is_in_series else Repetition.MICROBATCHES
        if loop:
            frames = _line_of_scanned_keys(run, draw.step, loop) or inside(site, loop)
        else:
            frames = site.frames if is_in_series else derivative_call(site)
        yield SameDraws(frames, place_of(site), kind, max(count, 2))


def _line_of_scanned_keys(run: RecordedRun, draw: Step, loop: Site) -> Sequence[Frame]:
    """If a scan takes a key from an array in each iteration, then that array has equal ones."""
    for step in run.steps_before(draw.ins):
        if step.name == LINK and step.site.path == loop.path and step.outs[0] in run.keys:
            return maker.site.frames if (maker := run.made_by(step.ins[0])) else ()
    return ()


def _moved_out_of_a_loop(run: RecordedRun, draws: Sequence[_Draw]) -> Iterator[SameDraws]:
    """If a draw in a loop always has the same key, differentiation moves it before the loop, where it runs once."""
    for draw in draws:
        first, *later = draw.meetings
        again = [each for each in later if each.step.site.path == first.step.site.path]
        loop = _loop_between(first.step, again[0].step) if again else None
        if not loop or not first.step.site.frames or _meet_the_same(run, first, again[0]):
            continue
        # One that the user has written before the loop is meant for all iterations.
        body = inside(first.step.site, loop)[0]
        if lines := [
            each for each in draw.step.site.frames if (each.file, each.function) == (body.file, body.function)
        ]:
            is_in_series = again[0].other in run.downstream(first.step.outs)
            kind = Repetition.ITERATIONS if is_in_series else Repetition.MICROBATCHES
            yield SameDraws([lines[0], *loop.frames], place_of(draw.step.site), kind, 1 + len(again))


def _meet_the_same(run: RecordedRun, first: _Meeting, second: _Meeting) -> bool:
    return run.totals[first.other].has_same_entries(run.totals[second.other])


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
    later = _keys_with(run, draws, {leaf: new_state[run.outputs[leaf.output]] for leaf in state})
    repeated = in_next_step = _with_one_of(later, draws)
    # A counter of updates stays the same while gradients are accumulated, and the step that is checked ends that.
    if not repeated and (before := audited.inputs_before(state)):
        repeated = _with_one_of(_keys_with(run, draws, before), draws)

    data = step.data_inputs
    passed = [i for i in data if step.traced.names[i] not in audited.repeated]
    own = [draw for draw in repeated if not run.depends_on(draw.step.ins[0], passed)]
    # A fixed key that never meets the batch makes a constant, such as a random projection.
    on_batch = [draw for draw in own if any(run.depends_on(each.other, data) for each in draw.meetings)]
    from_state = [draw for draw in own if run.depends_on(draw.step.ins[0], [leaf.input for leaf in state])]
    if not (on_batch or from_state):
        if len(own) < len(repeated):
            raise CheckSkipped("the key is an argument, and it is up to the caller to pass a new one")
        return None
    if step.has_python_integers or step.may_change_between_calls():
        raise CheckSkipped("the key may come from Python code, or from an integer that is passed")
    draw = (on_batch or from_state)[0]
    names = [
        step.traced.names[i] or ""
        for i in range(step.traced.closed, len(run.inputs))
        if run.depends_on(draw.step.ins[0], [i])
    ]
    kind = Repetition.STEPS if on_batch else Repetition.STEPS_OF_CONSTANT
    if not in_next_step:
        kind = Repetition.SOME_STEPS
    elif not np.array_equal(later[draw.step.ins[0]], draw.keys):
        kind = Repetition.NEXT_STEP
    uses = _uses_of_key(run, draw.step)
    return SameDraws(uses[-1].frames if uses else (), place_of(draw.step.site), kind, 2, leaves=names)


def _keys_with(run: RecordedRun, draws: Sequence[_Draw], state: Mapping[Leaf, Any]) -> dict[int, np.ndarray]:
    """The bits of the draws' keys by slot, if some leaves of the state have other values."""
    try:
        replaced = {run.inputs[leaf.input]: value for leaf, value in state.items()}
        keys = run.values([draw.step.ins[0] for draw in draws], replaced=replaced)
    except Runaway:
        raise CheckSkipped("that takes other branches") from None
    return {slot: as_numbers(value).reshape(run.keys[slot].shape) for slot, value in keys.items()}


def _with_one_of(keys: Mapping[int, np.ndarray], draws: Sequence[_Draw]) -> list[_Draw]:
    known = {key.tobytes() for rows in keys.values() for key in rows}
    return [draw for draw in draws if all(key.tobytes() in known for key in draw.keys)]


def _uses_of_key(run: RecordedRun, draw: Step) -> list[Site]:
    """The operations that a draw's key is made by, and the draw itself. The latest come first."""
    return [step.site for step in run.steps_before(draw.outs) if step.name in _ON_KEYS and step.site.frames]

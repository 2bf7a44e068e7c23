"""The check `batch_split`: the step gives the same result if its examples are dealt to other microbatches and devices.

The examples are shuffled, with the random draws held. If that changes the result, they are also put in reverse order,
which keeps together those that shared a group. If even that changes it, then the rows aren't examples, or their order
is meant to matter, and nothing is claimed.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._compare.summary import norm
from ..._diagnose.places import place_of, vmap_levels
from ..._float64.noise import sketch
from ..._jax.arrays import is_key
from ..._jax.config import enable_x64
from ..._jax.pmap import PRIMITIVE
from ..._replay.unrolled import Step
from ..._report.evidence.step import GroupEffect, SplitMatters
from ..setup import CheckSkipped
from .context import Checked, StepUnderAudit
from .gradient_paths import SUMS, GradientPaths, LeafPath
from .recording import COPIES, Recording, Totals

MIN_GAP = 1e-6  # relative; an operation that exists only in 32 bits rounds by less
MAX_LAYOUTS = 4


class _Layout(NamedTuple):
    """Where the examples may be: in the inputs at some positions, along `count` axes in a row from the `first`."""

    positions: list[int]
    first: int
    count: int


def batch_split(audited: StepUnderAudit) -> Checked:
    audited.require_equal_replicas()
    if not (layouts := list(_layouts(audited))[:MAX_LAYOUTS]):
        raise CheckSkipped("no argument is a batch of several examples")
    wide_step, base = audited.with_draws_held
    results = _Results(audited, base)
    for layout in layouts:
        shape = np.shape(audited.inputs[layout.positions[0]])
        count = math.prod(shape[layout.first : layout.first + layout.count])
        shuffled = wide_step.record(_reordered(audited.inputs, layout, np.random.default_rng(0).permutation(count)))
        if max(gaps := results.gaps(shuffled)) <= MIN_GAP:
            return Checked([], f"the same with its {count} examples in another order")
        backwards = wide_step.record(_reordered(audited.inputs, layout, np.arange(count)[::-1]))
        if max(results.gaps(backwards)) <= MIN_GAP and math.isfinite(max(gaps)):
            if found := _explain(audited, base, shuffled, results.slots, *gaps):
                return Checked([found])
    raise CheckSkipped("the order of the batch's rows matters, so they can't be dealt in another way")


def _layouts(audited: StepUnderAudit) -> Iterator[_Layout]:
    """The likeliest first. Arguments that are built like parameters, with leaves of many lengths, aren't batches."""
    values = audited.inputs
    is_like_a_key = lambda x: is_key(x) or (x.dtype == np.uint32 and x.shape[-1:] == (2,))
    arguments = [[i for i in each if np.ndim(values[i]) and not is_like_a_key(values[i])] for each in audited.step.data]
    for first in (0, 1):  # a sequence's batch may have time as its first axis
        by_length = defaultdict(list)
        for argument in filter(None, reversed(arguments)):
            lengths = [values[i].shape[first : first + 1] for i in argument]
            length = max(lengths, key=lengths.count)
            if length and 2 * lengths.count(length) > len(lengths):
                by_length[length] += [i for i in argument if values[i].shape[first : first + 1] == length]
        for positions in by_length.values():
            largest = max(positions, key=lambda i: values[i].size)
            for count in range(1 if first else 1 + _axes_of_groups(audited, largest), 0, -1):
                shapes = {values[i].shape[first : first + count] for i in positions}
                if len(shapes) == 1 and math.prod(*shapes) > 2:
                    yield _Layout(positions, first, count)


def _axes_of_groups(audited: StepUnderAudit, position: int) -> int:
    """How many leading axes of an input the step takes apart with `pmap`, `scan` or indices. They number the groups."""
    graph = audited.step.graph
    shape, dropped = audited.inputs[position].shape, 0
    moves = lambda node: node.link or node.name in COPIES
    for node in graph.search([graph.inputs[position]], True, moves):
        shapes = [graph.avals[slot].shape for slot in node.outs] if moves(node) else []
        dropped = max([dropped, node.name == PRIMITIVE, *(k for k in range(len(shape)) if shape[k:] in shapes)])
    return dropped


def _reordered(values: Sequence[Any], layout: _Layout, order: np.ndarray) -> dict[int, np.ndarray]:
    changed = {}
    for i in layout.positions:
        x = np.asarray(values[i])
        rows = x.reshape(*x.shape[: layout.first], len(order), *x.shape[layout.first + layout.count :])
        changed[i] = rows.take(order, layout.first).reshape(x.shape)
    return changed


class _Results:
    """The losses of a run, and the gradients that it hands over or, for a leaf that has none, its change."""

    def __init__(self, audited: StepUnderAudit, base: Recording) -> None:
        paths = audited.paths if base is audited.run else GradientPaths(base, audited.devices)
        self._base, self._losses = base, [base.outputs[loss.output] for loss in audited.step.losses]
        self._gradients: dict[int, LeafPath | int] = {}
        for leaf in audited.step.parameters:
            path = LeafPath(paths, leaf)
            if len(path.handed) == 1:
                self._gradients[next(iter(path.handed))] = path
            elif path.end in base.from_gradient:
                self._gradients[path.end] = base.inputs[leaf.input]
        self.slots = [*self._losses, *self._gradients]
        self._own = self._measured(base)

    def _measured(self, run: Recording) -> tuple[np.ndarray, np.ndarray]:
        routes = {slot: path.route(slot) for slot, path in self._gradients.items() if isinstance(path, LeafPath)}
        olds = {slot: old for slot, old in self._gradients.items() if isinstance(old, int)}
        others = [slot for route in routes.values() for slot in run.other_operands(route)]
        values = run.values([*self.slots, *olds.values(), *others])
        sketches = [np.zeros(0)]
        for slot in self._gradients:
            value = run.carried(values[slot], routes[slot], values) if slot in routes else values[slot]
            with enable_x64(True):
                sketches.append(np.asarray(sketch(value - values[olds[slot]] if slot in olds else value)))
        return np.array([np.mean(values[slot]) for slot in self._losses]), np.concatenate(sketches)

    def gaps(self, run: Recording) -> tuple[float, float]:
        """The relative gaps of the losses and of the gradient. They are infinite if the run took other branches."""
        if [(step.name, step.outs) for step in run.steps] != [(step.name, step.outs) for step in self._base.steps]:
            return math.inf, math.inf
        gaps = [norm(new - old) / (norm(old) or 1) for new, old in zip(self._measured(run), self._own)]
        loss_gap, gradient_gap = np.nan_to_num(gaps, nan=math.inf, posinf=math.inf).tolist()
        return loss_gap, gradient_gap


def _explain(
    audited: StepUnderAudit, base: Recording, shuffled: Recording, results: list[int], loss_gap: float, gap: float
) -> SplitMatters | None:
    """Find the first operation that takes a statistic of each group. None if it isn't applied to groups at all."""
    changed = _changed_by_shuffling(base, shuffled)
    steps = [step for step in base.steps_before(changed.intersection(results), changed.__contains__)][::-1]
    suspects = [step for step in steps if not _is_linear(step, base, shuffled) and step.outs[0] not in base.backward]
    if not suspects:
        return SplitMatters(None, GroupEffect.STATISTIC, loss_gap, gap, "groups")
    first, effect, counts = suspects[0], GroupEffect.STATISTIC, []
    twins = [step for step in base.steps if _expression(step) == _expression(first)]
    parameters = [leaf.input for leaf in audited.step.parameters]
    if first.outs[0] in base.from_gradient:
        effect = GroupEffect.GRADIENT
    elif division := next((step for step in suspects[:3] if _divides_by_a_count(step, base, parameters, first)), None):
        first, effect = division, GroupEffect.COUNT
        twins = [step for step in base.steps if _expression(step) == _expression(first)]
        divisors = base.values(step.ins[-1] for step in twins).values()
        counts = np.concatenate([np.ravel(x) for x in divisors]).tolist()

    is_on_devices = any(vmap_levels(first.site))
    is_in_parts = len(twins) > 1 or None in vmap_levels(first.site)
    if not (is_on_devices or is_in_parts or effect is GroupEffect.COUNT):
        return None
    groups = (
        "devices and microbatches" if is_on_devices and is_in_parts else "devices" if is_on_devices else "microbatches"
    )
    return SplitMatters(place_of(first.site), effect, loss_gap, gap, groups, counts)


def _expression(step: Step) -> Hashable:
    """The same for all runs of an operation, in a `scan` or in a Python loop."""
    return step.name, tuple(step.site.frames), step.site.transposed, step.site.traceback


def _changed_by_shuffling(base: Recording, shuffled: Recording) -> set[int]:
    """The slots of the operations whose results, in all groups together, aren't the same after a shuffle.

    A value for each example only changes places. A sum over a group changes, but the total of those sums doesn't.
    """
    slots, is_a_sum = defaultdict(list), {}
    for step in base.steps:
        for k, slot in enumerate(step.outs):
            key = _expression(step), k, base.shape(slot)
            slots[key].append(slot)
            is_a_sum[key] = step.name == "mul" or _is_linear(step, base, shuffled)
    changed = set()
    for key, group in slots.items():
        old, new = Totals(), Totals()
        for slot in group:
            old, new = old.plus(base.totals[slot]), new.plus(shuffled.totals[slot])
        keeps_its_sum = is_a_sum[key] and old.has_same_sum(new) and not old.has_same_sum(Totals())
        if not keeps_its_sum and not old.has_same_entries(new):
            changed.update(group)
    return changed


def _is_linear(step: Step, base: Recording, shuffled: Recording) -> bool:
    """Whether an operation is linear in those of its operands that a shuffle changes or moves."""
    if step.name in COPIES or step.name in SUMS or step.name in ("reduce_sum", "neg"):
        return True
    is_fixed = [base.totals[slot] == shuffled.totals[slot] or not base.sources[slot] for slot in step.ins]
    if step.name == "div":
        return is_fixed[1] or (
            base.size(step.ins[1]) == 1 and base.totals[step.ins[1]].has_same_sum(shuffled.totals[step.ins[1]])
        )
    return step.name in ("mul", "dot_general") and any(is_fixed)


def _divides_by_a_count(step: Step, run: Recording, parameters: list[int], first: Step) -> bool:
    """Whether a step divides by a sum over the group's data, which may have been kept away from 0 by `first`."""
    is_division = step.name == "div" or (step.name == "integer_pow" and step.site.eqn.params["y"] == -1)
    if not is_division or run.depends_on(step.ins[-1], parameters):
        return False
    return step is first or (
        first.name in ("max", "clamp", "eq", "gt", "select_n") and step.ins[-1] in run.downstream(first.outs)
    )

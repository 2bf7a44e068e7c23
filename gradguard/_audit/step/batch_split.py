"""The check `batch_split`: the step gives the same result if its examples are dealt to other microbatches and devices.

The examples are shuffled, with the random draws held. If that changes the result, they are also put in reverse order,
which keeps together those that shared a group. If even that changes it, then the rows aren't examples, or their order
is meant to matter, and nothing is claimed.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._compare.summary import norm
from ..._float64.noise import sketch
from ..._jax.arrays import is_key
from ..._jax.config import enable_x64
from ..._jax.pmap import PRIMITIVE
from ..._report.evidence.step import GroupEffect
from ..running import Checked
from ..setup import CheckSkipped
from .context import StepUnderAudit
from .gradient_paths import GradientPaths, LeafPath
from .recording import COPIES, RecordedRun
from .split_causes import Shuffle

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
        parameters = [leaf.input for leaf in audited.step.parameters]
        found = math.isfinite(max(gaps)) and Shuffle(base, shuffled, parameters).explain(results.slots, *gaps)
        if not found:
            continue
        controls = [np.arange(count)[::-1]]
        if found.effect is GroupEffect.COUNT:  # groups of different sizes aren't kept by a reversal
            controls.append(np.array([1, 0, *range(2, count)]))
        for order in controls:
            if max(results.gaps(wide_step.record(_reordered(audited.inputs, layout, order)))) <= MIN_GAP:
                return Checked([found])
    raise CheckSkipped("the order of the batch's rows matters, and not only which of them are together")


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

    def __init__(self, audited: StepUnderAudit, base: RecordedRun) -> None:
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

    def _measured(self, run: RecordedRun) -> tuple[np.ndarray, np.ndarray]:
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

    def gaps(self, run: RecordedRun) -> tuple[float, float]:
        """The relative gaps of the losses and of the gradient. They are infinite if the run took other branches."""
        if [(step.name, step.outs) for step in run.steps] != [(step.name, step.outs) for step in self._base.steps]:
            return math.inf, math.inf
        gaps = [norm(new - old) / (norm(old) or 1) for new, old in zip(self._measured(run), self._own)]
        loss_gap, gradient_gap = np.nan_to_num(gaps, nan=math.inf, posinf=math.inf).tolist()
        return loss_gap, gradient_gap

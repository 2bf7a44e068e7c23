"""The check `batch_split`: the step gives the same result if its examples are dealt to other microbatches and devices.

The examples are shuffled, with the random draws held. If that changes the result, they are also put in orders that keep
together those that shared a group, such as the reverse one. If even those change it, then the rows aren't examples, or
their order is meant to matter, and nothing is claimed.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..._compare.program import DRAW, held_bits
from ..._compare.summary import norm
from ..._float64.noise import sketch
from ..._jax.arrays import is_key
from ..._jax.config import enable_x64
from ..._jax.pmap import PRIMITIVE
from ..._replay.bounded import Runaway
from ..._report.evidence.step import GroupEffect
from ..running import Checked
from ..setup import CheckSkipped
from .context import StepUnderAudit
from .recording import COPIES, Totals
from .split_causes import Shuffle

MIN_GAP = 1e-6  # relative; an operation that exists only in 32 bits rounds by less
MAX_LAYOUTS = 4


class _Layout(NamedTuple):
    """Where the examples may be: in the inputs at some positions, along so many `axes` in a row from the `first`."""

    positions: list[int]
    first: int
    axes: int


def batch_split(audited: StepUnderAudit) -> Checked:
    audited.require_equal_replicas()
    if not (layouts := list(_layouts(audited))[:MAX_LAYOUTS]):
        raise CheckSkipped("no argument is a batch of several examples")
    try:
        results = _Results(audited)
        for layout in layouts:
            if checked := _deal(audited, results, layout):
                return checked
    except Runaway:
        raise CheckSkipped("with the examples in another order, the step takes other branches") from None
    raise CheckSkipped("the result depends on the order of the rows, and no operation on groups of them explains that")


def _deal(audited: StepUnderAudit, results: "_Results", layout: _Layout) -> Checked | None:
    count = math.prod(np.shape(audited.inputs[layout.positions[0]])[layout.first : layout.first + layout.axes])
    shuffled = _reordered(audited, layout, np.random.default_rng(0).permutation(count))
    if max(gaps := results.gaps(shuffled)) <= MIN_GAP:
        axes = f"axis {layout.first}" if layout.axes == 1 else f"the first {layout.axes} axes"
        return Checked([], f"the same with the batch's {count} rows along {axes} shuffled")
    shuffle = Shuffle(audited.run, results.own_totals, results.totals(shuffled), audited.step.parameter_inputs)
    if not math.isfinite(max(gaps)) or not (found := shuffle.explain(results.slots, *gaps)):
        return None
    controls = [np.arange(count)[::-1]]
    # A reversal doesn't keep groups of different sizes, and a swap within one does.
    if found.effect is GroupEffect.COUNT:
        controls.append(np.array([1, 0, *range(2, count)]))
    if audited.devices > 1 and not count % audited.devices and count > audited.devices:
        controls.append(np.arange(count).reshape(audited.devices, -1)[:, ::-1].ravel())
    is_confirmed = any(max(results.gaps(_reordered(audited, layout, order))) <= MIN_GAP for order in controls)
    return Checked([found]) if is_confirmed else None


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


def _reordered(audited: StepUnderAudit, layout: _Layout, order: np.ndarray) -> dict[int, np.ndarray]:
    """The batch's arrays with the examples in another order, by their slots."""
    changed = {}
    for slot, value in audited.run.values(audited.run.inputs[i] for i in layout.positions).items():
        rows = np.reshape(value, (*value.shape[: layout.first], len(order), *value.shape[layout.first + layout.axes :]))
        changed[slot] = np.take(rows, order, layout.first).reshape(value.shape)
    return changed


class _Results:
    """With the draws held: the losses, and each leaf's gradient. If that is handed over in parts, the leaf's change."""

    def __init__(self, audited: StepUnderAudit) -> None:
        run = self._run = audited.run
        draws = {number: step for number, step in enumerate(run.steps) if step.name == DRAW}
        self._held = {
            number: step._replace(compute=lambda _, site=step.site: [held_bits(site)]) for number, step in draws.items()
        }
        self._losses = audited.loss_slots
        self._routes, self._changes = {}, {}
        for leaf in audited.step.parameters:
            path = audited.path_of(leaf)
            if len(path.handed) == 1:
                self._routes[leaf] = next(iter(path.handed)), path.route(next(iter(path.handed)))
            elif path.end in run.from_gradient:
                self._changes[path.end] = run.inputs[leaf.input]
        self.slots = [*self._losses, *(slot for slot, _ in self._routes.values()), *self._changes]
        if not draws:
            audited.keep_gradients()
        self._own = self._measured({})

    def _measured(self, batch: Mapping[int, Any]) -> tuple[np.ndarray, np.ndarray]:
        others = [slot for _, route in self._routes.values() for slot in self._run.other_operands(route)]
        values = self._run.values([*self.slots, *self._changes.values(), *others], self._held, batch)
        gradients = (self._run.carried(values[slot], route, values) for slot, route in self._routes.values())
        changes = (np.asarray(values[new]) - np.asarray(values[old]) for new, old in self._changes.items())
        with enable_x64(True):
            sketches = [np.asarray(sketch(value)) for each in (gradients, changes) for value in each]
        return np.array([np.mean(np.asarray(values[slot])) for slot in self._losses]), np.concatenate([[], *sketches])

    def gaps(self, batch: Mapping[int, Any]) -> tuple[float, float]:
        """How far another batch moves the losses and the gradient, relative to their sizes."""
        gaps = [norm(new - old) / (norm(old) or 1) for new, old in zip(self._measured(batch), self._own)]
        loss_gap, gradient_gap = np.nan_to_num(gaps, nan=math.inf, posinf=math.inf).tolist()
        return loss_gap, gradient_gap

    @cached_property
    def own_totals(self) -> list[Totals]:
        """The totals of every slot, on the step's own batch."""
        return self.totals({})

    def totals(self, batch: Mapping[int, Any]) -> list[Totals]:
        """The totals of every slot, on another batch."""
        totals = list(self._run.totals)
        if batch or self._held:
            every = [slot for step in self._run.steps for slot in step.outs if slot not in self._run.readers]
            self._run.values(every, self._held, batch, lambda slot, value: totals.__setitem__(slot, Totals.of(value)))
        return totals

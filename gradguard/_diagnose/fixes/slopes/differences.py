"""The true slopes of a loss, from finite differences in 64 bits. No derivative rule has a say in them.

They are taken along a few random directions, once for each input. Any number of gradients can then be compared with
them, at the cost of a dot product each.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...._calls.subject import Subject
from ...._delivery.deadline import check_deadline, with_progress
from ...._float64.stepwise import MAX_COMPILED_INPUTS
from ...._jaxpr.interpreter import Choose
from ...._replay.float64_run import Float64Run, on_host
from ...._replay.replay import Replay
from ...._replay.run import Run
from ...._replay.sharded import sharded_like
from ...two_points.run import Direction, entry_sizes

NEGLIGIBLE = 1e-6  # of the loss: a slope below this, for a step as large as the entries, may be all rounding
# Relative to each entry's size. The first seldom crosses a kink, and the second leaves a guard with a threshold.
STEPS = (1e-5, 1e-3)
CLEARLY_WRONG = 1e-3  # the error that a gradient must have for a repair to be told from no change


class Slope(NamedTuple):
    """The loss along one direction.

    Attributes:
        direction: For some leaves, by their positions among the gradients.
        bend: Half of the gap between the slopes on the two sides. At a kink, `true` is uncertain by this much.
    """

    direction: Direction
    true: float
    bend: float
    floor: float

    def given_by(self, gradients: Sequence[np.ndarray]) -> float:
        return sum(float(np.sum(gradients[i] * step).real) for i, step in self.direction.items())

    def size(self, gradients: Sequence[np.ndarray]) -> float:
        """What an error is relative to. The terms of a slope may cancel by chance, so their norm counts too."""
        terms = (float(np.linalg.norm(gradients[i] * step)) for i, step in self.direction.items())
        return max(abs(self.true), math.hypot(*terms), self.floor)

    def error(self, gradients: Sequence[np.ndarray]) -> float:
        return abs(self.given_by(gradients) - self.true) / self.size(gradients)

    def doubt(self, gradients: Sequence[np.ndarray]) -> float:
        """The error that the differences themselves may have."""
        return self.bend / self.size(gradients)

    def refutes(self, gradients: Sequence[np.ndarray], tolerance: float = CLEARLY_WRONG) -> bool:
        return self.error(gradients) > tolerance + 2 * self.doubt(gradients)


def has_many_parameters(subject: Subject) -> bool:
    return sum(np.size(subject.traced.values[i]) for i in subject.wrt) > MAX_COMPILED_INPUTS


def affordable(subject: Subject, leaves: Sequence[int]) -> Sequence[int]:
    """Of some leaves, those to take differences for. In a large model that is the smallest, such as the biases.

    A direction for all of its parameters would take twice their memory, and longer to draw than the loss takes to run.
    """
    if not has_many_parameters(subject):
        return leaves
    sizes = {i: np.size(subject.traced.values[subject.wrt[i]]) for i in leaves}
    by_size = sorted(leaves, key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[i] for i in by_size)
    return sorted([i for i, total in zip(by_size, totals) if total <= MAX_COMPILED_INPUTS] or by_size[:1])


class Differences:
    """Finite differences of one step's loss, after the rules `intended` have changed it."""

    def __init__(self, run: Run, intended: Choose) -> None:
        self._wide = Float64Run(Run(Replay(run.replay.subject, gradient=False, before=intended), run.compiled))
        self._wide.run.drop_tape()
        self._first = len(self._wide.run.replay.constants)
        self._wrt = run.replay.subject.wrt

    def inputs_of(self, run: Run) -> list[Any]:
        """The inputs of a run of the same step, as the methods here take them."""
        arguments = run.replay.values[len(run.replay.constants) :]
        return self._wide.inputs([*self._wide.run.replay.constants, *arguments])

    def value(self, inputs: Sequence[Any]) -> float:
        """The loss. It is NaN if it can't be computed."""
        check_deadline()
        outputs = self._wide.at(inputs) if self._wide.is_possible else None
        return float(next(iter(outputs.values()))) if outputs else math.nan

    def slopes(self, inputs: Sequence[Any], groups: Sequence[Sequence[int]], step: float) -> Iterator[Slope]:
        """One slope for each group of leaves. `step` is relative to the size of each entry."""
        random, middle = np.random.default_rng(0), self.value(inputs)
        for group in with_progress(groups, "direction"):
            direction = {i: _random_direction(on_host(inputs[self._first + self._wrt[i]]), random) for i in group}
            ahead, behind = (self.value(self._moved(inputs, direction, side * step)) for side in (1, -1))
            floor = max(NEGLIGIBLE * abs(middle), float(np.finfo(np.float32).tiny))
            yield Slope(direction, (ahead - behind) / (2 * step), abs(ahead + behind - 2 * middle) / (2 * step), floor)

    def _moved(self, inputs: Sequence[Any], direction: Direction, step: float) -> list[Any]:
        moved = list(inputs)
        for i, part in direction.items():
            position = self._first + self._wrt[i]
            moved[position] = sharded_like(inputs[position], np.asarray(on_host(inputs[position]) + step * part))
        return moved


def _random_direction(leaf: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """No entry's share is near 0, where it would hide that entry."""
    shares = random.uniform(0.5, 1.5, leaf.shape) * random.choice([-1, 1], leaf.shape)
    if np.iscomplexobj(leaf):
        shares = shares * np.exp(1j * random.uniform(0, np.pi, leaf.shape))
    return entry_sizes(leaf) * shares

"""What each check of a train step gets. It computes, once, the results that several of them need."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..._calls.subject import Subject
from ..._compare.program import DRAW, Program, refuse_mutable_arrays
from ..._compare.summary import as_numbers
from ..._delivery.budget import Budget
from ..._diagnose.entry_points import explain_subject
from ..._diagnose.pipeline import DiagnosisOptions
from ..._jax.arrays import is_inexact, is_key, wrap_key_data
from ..._jax.meshes import shard_map_axes
from ..._jax.pmap import PRIMITIVE
from ..._jaxpr.finiteness import FINITE
from ..._jaxpr.sites import all_sites
from ..._report import Finding, Frame
from ..._report.evidence.step import StepNotFinite
from ..._report.messages import describe
from ..setup import CheckSkipped
from .first_steps import FirstSteps
from .gradient_paths import GradientPaths, LeafPath
from .recording import COPIES, REDUCTIONS, RecordedRun, Totals, WideStep, expression_of
from .train_step import Leaf, TrainStep
from .true_slopes import TrueSlopes

Slopes = dict[Leaf, np.ndarray]
# A slope under this share of the largest is rounding. That of a bias before a normalisation is 0 in exact arithmetic.
NEGLIGIBLE = 1e-9


class StepUnderAudit:
    """A train step with its runs.

    Args:
        frozen: From a leaf's name, whether it is meant not to move.
        repeated: The names of the arguments' leaves that the caller is known to pass unchanged to the next step.
        holds_draws: Let every random draw give one fixed number, in all runs in 64 bits.
    """

    def __init__(
        self, step: TrainStep, frozen: Callable[[str], bool], repeated: Sequence[str] = (), holds_draws: bool = False
    ) -> None:
        self.step, self.frozen, self.repeated, self._holds_draws = step, frozen, repeated, holds_draws
        self._not_finite: Finding | None = None
        self.has_parted_parameters = False
        self._leaf_paths: dict[Leaf, LeafPath] = {}

    @cached_property
    def first_steps(self) -> FirstSteps:
        refuse_mutable_arrays(Subject(self.step.traced))
        return FirstSteps(self.step)

    def why_not_finite(self, budget: Budget) -> Finding:
        """The usual diagnosis of a NaN, for a first step that has one."""
        if self._not_finite is None:
            step = self.step
            watched = {each.output: FINITE for each in [*step.losses, *step.parameters]}
            names = {leaf.output: f"the new {leaf.name}" for leaf in step.parameters}
            names |= {loss.output: loss.name for loss in step.losses}
            subject = Subject(step.traced, watched, mesh=step.abstract_mesh, output_names=names)
            findings = explain_subject(subject, DiagnosisOptions(), budget).findings
            self._not_finite = findings[0] if findings else describe(StepNotFinite())
        return self._not_finite

    @cached_property
    def draws(self) -> bool:
        """Whether the step may draw random numbers. The body of a classic `pmap` isn't looked into."""
        return any(site.name in (DRAW, PRIMITIVE) for site in all_sites(self.step.traced.jaxpr))

    @cached_property
    def inputs(self) -> list[Any]:
        """The inputs of the step that is checked. Those on several devices are gathered."""
        return list(map(_gathered, self.first_steps.inputs))

    @cached_property
    def wide_step(self) -> WideStep:
        program = Program(Subject(self.step.traced.on(self.inputs), mesh=self.step.abstract_mesh))
        return WideStep(_with_draws_held(program) if self._holds_draws and self.draws else program)

    @cached_property
    def run(self) -> RecordedRun:
        return self.wide_step.record()

    @cached_property
    def with_draws_held(self) -> tuple[WideStep, RecordedRun]:
        """The same step and its run, where every random draw gives one fixed number."""
        if not any(step.name == DRAW for step in self.run.steps):
            return self.wide_step, self.run
        wide_step = WideStep(_with_draws_held(self.wide_step.program))
        return wide_step, wide_step.record()

    @cached_property
    def paths(self) -> GradientPaths:
        return GradientPaths(self.run, self.devices)

    def path_of(self, leaf: Leaf) -> LeafPath:
        if leaf not in self._leaf_paths:
            self._leaf_paths[leaf] = LeafPath(self.paths, leaf)
        return self._leaf_paths[leaf]

    @cached_property
    def mesh_axes(self) -> dict[str, int]:
        """The size of each axis that the step's `shard_map`s and `pmap`s run over."""
        axes = {}
        for site in all_sites(self.step.traced.jaxpr):
            params = site.eqn.params
            if site.name == "shard_map":
                axes |= {str(axis): params["mesh"].shape[axis] for axis in shard_map_axes(site.eqn)}
            elif site.name == PRIMITIVE:
                axes[str(params["axis_name"])] = params["axis_size"]
        return axes

    @property
    def devices(self) -> int:
        return math.prod(self.mesh_axes.values())

    @cached_property
    def stacked(self) -> set[Leaf]:
        """The leaves that came in with an equal row for each device, as a replicated state does under `pmap`."""
        values, parameters = self.step.traced.values, self.step.parameters
        rows = {}
        for leaf in self.step.state:
            if (
                self.devices > 1
                and is_inexact(values[leaf.input])
                and np.shape(values[leaf.input])[:1] == (self.devices,)
            ):
                array = as_numbers(values[leaf.input])
                if (array == array[0]).all():
                    rows[leaf] = array[0]
        if all(leaf in rows for leaf in parameters):
            return set(rows)
        # Among parameters that differ between devices, a bias that starts at zero says nothing of how it is meant.
        return {leaf for leaf, row in rows.items() if np.unique(row).size > 1}

    @cached_property
    def true_slopes(self) -> list[TrueSlopes]:
        return [TrueSlopes(self.step, loss, self.inputs, self._holds_draws) for loss in self.step.losses]

    @cached_property
    def slopes(self) -> list[Slopes]:
        """For each loss, its slopes."""
        if not self.step.losses:
            raise CheckSkipped("no result is known to be the loss. Say which is with loss=")
        slopes = []
        for each in self.true_slopes:
            try:
                slopes.append(self.tied(each.of_parameters(each.computed_outside)))
            except (TypeError, ValueError, NotImplementedError):  # a function with a rule may have no other derivative
                try:
                    slopes.append(self.tied(each.of_parameters(each.computed_outside, trusted=each.user_rules)))
                except (TypeError, ValueError, NotImplementedError) as error:
                    reason = str(error).partition(". ")[0].partition("\n")[0]
                    raise CheckSkipped(f"the loss can't be differentiated as the step computes it: {reason}") from error
        return slopes

    def other_slopes(self) -> Iterator[list[Slopes]]:
        """The same under other readings of what the step means. They are computed only if they are needed."""
        if any(each.computed_outside for each in self.true_slopes):
            yield [self.tied(each.of_parameters()) for each in self.true_slopes]
        # A loss with an entry for each seed of a `vmap`, or for each device's own model, stands for their sum.
        sizes = [self.run.size(self.run.outputs[loss.output]) for loss in self.step.losses]
        if max(sizes) > 1:
            own_rows = lambda leaf, size: leaf not in self.stacked and np.shape(self.inputs[leaf.input])[:1] == (size,)
            yield [
                {leaf: size * slope for leaf, slope in slopes.items() if own_rows(leaf, size)}
                for slopes, size in zip(self.slopes, sizes)
            ]

    def tied(self, slopes: Slopes) -> Slopes:
        """Slopes with the rows of each `stacked` leaf taken as one parameter. Those that are 0 or NaN are left out."""
        slopes = {leaf: np.broadcast_to(x.sum(0), x.shape) if leaf in self.stacked else x for leaf, x in slopes.items()}
        norms = {leaf: size for leaf, x in slopes.items() if np.isfinite(size := np.linalg.norm(x.ravel()))}
        return {leaf: slopes[leaf] for leaf, size in norms.items() if size > NEGLIGIBLE * max(norms.values())}

    def computes_gradient(self, leaf: Leaf) -> bool:
        """Whether any value that comes from a backward pass has a leaf's slope, in any order and with any factor."""
        totals = self.run.totals
        for slope in (Totals.of(slopes[leaf]) for slopes in self.slopes if leaf in slopes):
            count = slope.count // (self.devices if leaf in self.stacked else 1)
            for total in (totals[slot] for slot in self.paths.gradients):
                if total.count in (count, slope.count, count * self.devices) and total.is_multiple_of(slope):
                    return True
        return False

    @cached_property
    def microbatch_counts(self) -> set[int]:
        """How many parts the gradient may be summed from: the lengths of loops and sums, and a Python loop's."""
        run, counts = self.run, set()
        passes = Counter(expression_of(step) for step in run.steps if run.backward.intersection(step.outs))
        counts.add(min(passes.values(), default=1))
        for step in run.steps:
            if not step.outs or step.outs[0] not in self.paths.gradients or step.outs[0] in self.paths.optimized:
                continue
            if step.name in REDUCTIONS and step.outs[0] not in run.backward and run.size(step.outs[0]):
                counts.add(run.size(step.ins[0]) // run.size(step.outs[0]))
            if step.site.name == "scan" and not step.iterations:
                counts.add(step.site.eqn.params["length"])
        return counts

    @cached_property
    def returned_counts(self) -> list[float]:
        """The returned numbers that depend on the batch alone, such as how many tokens it has."""
        run, state = self.run, {leaf.output for leaf in self.step.state}
        parameters = [leaf.input for leaf in self.step.parameters]
        slots = [slot for i, slot in enumerate(run.outputs) if i not in state and not run.depends_on(slot, parameters)]
        return [run.totals[slot].signed / run.size(slot) for slot in slots if run.size(slot) in (1, self.devices)]

    def line_that_makes(self, output: int) -> Sequence[Frame]:
        """The user's stack at the last operation that computes one of the step's outputs."""
        steps = self.run.steps_before([self.run.outputs[output]])
        return next((step.site.frames for step in steps if step.name not in COPIES and step.site.frames), ())

    def require_equal_replicas(self) -> None:
        if self.has_parted_parameters:
            raise CheckSkipped("the devices train different copies of the parameters")


def _with_draws_held(program: Program) -> Program:
    if (held := program.with_draws_held()) is None:
        raise CheckSkipped("a while loop draws random numbers, which can't be held")
    return held


def _gathered(value: Any) -> Any:
    if not isinstance(value, jax.Array) or value.is_fully_addressable:
        return value
    if is_key(value):
        return wrap_key_data(jax.numpy.asarray(as_numbers(value)), value.dtype)
    return as_numbers(value).astype(value.dtype)

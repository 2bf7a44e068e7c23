"""What each check of a train step gets. It computes, once, the results that several of them need."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..._calls.subject import Subject
from ..._compare.program import DRAW, Program
from ..._compare.summary import as_numbers
from ..._delivery.budget import Budget
from ..._diagnose.entry_points import explain_subject
from ..._diagnose.pipeline import DiagnosisOptions
from ..._jax.arrays import is_inexact, is_key, wrap_key_data
from ..._jax.meshes import shard_map_axes
from ..._jax.pallas import is_ref
from ..._jax.pmap import BETWEEN_PROCESSES, PRIMITIVE
from ..._jaxpr.finiteness import FINITE
from ..._jaxpr.rewrite.side_effects import NotReplayable
from ..._jaxpr.sites import Site, all_sites
from ..._report import Finding, Frame
from ..._report.evidence.step import StepNotFinite
from ..._report.messages import describe
from ..setup import CheckSkipped
from .first_steps import FirstSteps
from .gradient_paths import GradientPaths, LeafPath
from .recording import COPIES, RecordedRun, Totals
from .train_step import Leaf, TrainStep
from .true_slopes import TrueSlopes

ONE_PROCESS = "Only this process's devices took part, since JAX traces a pmap so"


class StepUnderAudit:
    """A train step with its runs.

    Args:
        frozen: From a leaf's name, whether it is meant not to move.
        repeated: The names of the arguments' leaves that the caller is known to pass unchanged to the next step.
        loss_is_given: The step computes its loss only because the audit has added that. The two may use their keys
            differently, so in 64 bits every random draw then gives one fixed number.
    """

    def __init__(
        self, step: TrainStep, frozen: Callable[[str], bool], repeated: Sequence[str] = (), loss_is_given: bool = False
    ) -> None:
        self.step, self.frozen, self.repeated, self.loss_is_given = step, frozen, repeated, loss_is_given
        self._not_finite: Finding | None = None
        self.has_parted_parameters = self._has_kept_gradients = False
        self._leaf_paths: dict[Leaf, LeafPath] = {}
        self._sites = list(all_sites(step.traced.jaxpr))

    @cached_property
    def first_steps(self) -> FirstSteps:
        if any(map(is_ref, self.step.graph.avals)):
            raise NotReplayable("the step uses a mutable array, whose contents can't be followed")
        if jax.process_count() > 1 and any(site.name == PRIMITIVE for site in self._sites):
            raise NotReplayable("before jax 0.8, a pmap over several processes can't run inside a jit")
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
        return any(site.name in (DRAW, PRIMITIVE) for site in self._sites)

    @cached_property
    def inputs(self) -> list[Any]:
        """The inputs of the step that is checked. Those on several devices are gathered."""
        return list(map(_gathered, self.first_steps.inputs))

    def inputs_before(self, leaves: Sequence[Leaf]) -> dict[Leaf, Any]:
        """What the counters and keys among some leaves were one step earlier. Empty if the first step is checked."""
        before = self.first_steps.inputs_before
        return {leaf: _gathered(before[leaf.input]) for leaf in leaves if before and not is_inexact(before[leaf.input])}

    @cached_property
    def run(self) -> RecordedRun:
        program: Program | None = Program(Subject(self.step.traced.on(self.inputs), mesh=self.step.abstract_mesh))
        if self.loss_is_given and self.draws:
            program = program.with_draws_held()
        if program is None:
            raise CheckSkipped("a while loop draws random numbers, which can't be held")
        return RecordedRun(program)

    @property
    def loss_slots(self) -> list[int]:
        """The slots of `run` that hold the returned losses."""
        return [self.run.outputs[loss.output] for loss in self.step.losses]

    @cached_property
    def paths(self) -> GradientPaths:
        return GradientPaths(self.run, self.devices)

    def path_of(self, leaf: Leaf) -> LeafPath:
        if leaf not in self._leaf_paths:
            self._leaf_paths[leaf] = LeafPath(self.paths, leaf)
        return self._leaf_paths[leaf]

    def keep_gradients(self) -> None:
        """Keep what the optimizer starts from, so that its values can be had without running the model again."""
        if not self._has_kept_gradients:
            self._has_kept_gradients = True
            self.run.keep([*self.paths.operands_of_the_rest, *self.loss_slots])

    @cached_property
    def mesh_axes(self) -> list[int]:
        """The sizes of the axes of that `shard_map` or `pmap` which, with those around it, has the most devices."""
        maps = (site for site in self._sites if _axis_sizes(site))
        nested = ([size for outer in site.lineage for size in _axis_sizes(outer)] for site in maps)
        return max(nested, key=math.prod, default=[])

    @cached_property
    def has_pmap_of_one_process(self) -> bool:
        """Whether the step has a `pmap` over several processes. JAX traces that over this process's devices alone."""
        return any(site.name in BETWEEN_PROCESSES for site in self._sites)

    @property
    def devices(self) -> int:
        return math.prod(self.mesh_axes)

    @cached_property
    def stacked(self) -> set[Leaf]:
        """The leaves that came in with an equal row for each device, as a replicated state does under `pmap`."""
        values, parameters = self.step.traced.values, self.step.parameters
        rows = {}
        for leaf in self.step.state if self.devices > 1 else ():
            if is_inexact(values[leaf.input]) and np.shape(values[leaf.input])[:1] == (self.devices,):
                array = as_numbers(values[leaf.input])
                if (array == array[0]).all():
                    rows[leaf] = array[0]
        if all(leaf in rows for leaf in parameters):
            return set(rows)
        # Among parameters that differ between devices, a bias that starts at zero says nothing of how it is meant.
        return {leaf for leaf, row in rows.items() if np.unique(row).size > 1}

    @cached_property
    def true_slopes(self) -> list[TrueSlopes]:
        if not self.step.losses:
            raise CheckSkipped("no result is known to be the loss. Say which is with loss=")
        return [TrueSlopes(self.step, loss, self.inputs, self.stacked, self.loss_is_given) for loss in self.step.losses]

    def has_slope(self, leaf: Leaf) -> bool:
        return any(leaf in each.slopes for each in self.true_slopes)

    def computes_gradient(self, leaf: Leaf) -> bool:
        """Whether any result of a backward pass has a leaf's slope, in any order and with any factor.

        The values inside that pass don't count. In `base + a @ b`, one of them is the slope for a `base` that is fixed.
        """
        run = self.run
        is_inside = lambda slot: any(run.backward.intersection(step.outs) for step in run.readers.get(slot, ()))
        for slope in (Totals.of(each.slopes[leaf]) for each in self.true_slopes if leaf in each.slopes):
            count = slope.size // (self.devices if leaf in self.stacked else 1)
            for slot in self.paths.gradients:
                fits = run.totals[slot].size in (count, slope.size, count * self.devices)
                if fits and run.totals[slot].is_multiple_of(slope) and not is_inside(slot):
                    return True
        return False

    def line_that_makes(self, output: int) -> Sequence[Frame]:
        """The user's stack at the last operation that computes one of the step's outputs."""
        steps = self.run.steps_before([self.run.outputs[output]])
        return next((step.site.frames for step in steps if step.name not in COPIES and step.site.frames), ())

    def require_equal_replicas(self) -> None:
        if self.has_parted_parameters:
            raise CheckSkipped("the devices train different copies of the parameters")


def _axis_sizes(site: Site) -> list[int]:
    if site.name == "shard_map":
        return [site.eqn.params["mesh"].shape[axis] for axis in shard_map_axes(site.eqn)]
    return [site.eqn.params["axis_size"]] if site.name == PRIMITIVE else []


def _gathered(value: Any) -> Any:
    if not isinstance(value, jax.Array) or value.is_fully_addressable:
        return value
    if is_key(value):
        return wrap_key_data(jax.numpy.asarray(as_numbers(value)), value.dtype)
    return as_numbers(value).astype(value.dtype)

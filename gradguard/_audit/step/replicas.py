"""The check `replicas`: what is declared replicated, or came in equal on all devices, stays equal."""

import numpy as np

from ..._compare.summary import as_numbers, relative_gap
from ..._replay.unrolled import Step
from ..._report.evidence.step import LossOfOneDevice, ParametersPart, StateParts
from ..._watch.history.replicas import MIN_GAP, sketch_replicas
from ..setup import CheckSkipped
from .context import Checked, StepUnderAudit
from .lines import is_collective
from .train_step import Leaf


def replicas(audited: StepUnderAudit) -> Checked:
    if audited.devices == 1:
        raise CheckSkipped("the step has no shard_map or pmap over several devices, so JAX keeps its replicas equal")
    step, outputs = audited.step, audited.first_steps.outputs
    if not audited.first_steps.is_finite:
        raise CheckSkipped("the step is not finite")
    positions = [each.output for each in [*step.state, *step.losses]]
    sketches = sketch_replicas([outputs[i] for i in positions])
    declared = {positions[k]: gap for k, gap in sketches.gaps().items()} if sketches and not sketches.is_stacked else {}
    gaps = {leaf: declared.get(leaf.output, 0.0) for leaf in step.state}
    for leaf in audited.stacked:
        rows = as_numbers(outputs[leaf.output])
        gaps[leaf] = max(relative_gap(row, rows[0]) for row in rows)
    parted = {leaf: gap for leaf, gap in gaps.items() if gap > MIN_GAP}

    found, run, count = [], audited.run, audited.first_steps.count
    trained = [leaf for leaf in step.parameters if run.outputs[leaf.output] in run.from_gradient]
    if own_gradients := [leaf for leaf in parted if run.outputs[leaf.output] in run.from_gradient]:
        # Their moments part first. Under a warm-up, the parameters may still be equal within rounding.
        optimized = [leaf for leaf in own_gradients if leaf in trained or _is_optimized(audited, leaf)]
        if optimized := sorted(optimized, key=lambda leaf: leaf not in trained):
            audited.has_parted_parameters = True
            found.append(_parameters_part(audited, optimized, trained, parted[optimized[0]]))
    if others := [leaf for leaf in parted if not audited.has_parted_parameters or leaf not in own_gradients]:
        names = [leaf.name for leaf in others]
        found.append(StateParts(audited.line_that_makes(others[0].output), names, parted[others[0]], count))
    for loss in step.losses:
        if loss.output in declared and not audited.has_parted_parameters:
            found.append(LossOfOneDevice(audited.line_that_makes(loss.output), loss.name, declared[loss.output]))

    if not found and not audited.stacked and (sketches is None or sketches.is_stacked):
        raise CheckSkipped("no leaf of the state is replicated")
    return Checked(found, f"equal on {audited.devices} devices after {count} steps")


def _is_optimized(audited: StepUnderAudit, leaf: Leaf) -> bool:
    return audited.run.outputs[leaf.output] in audited.paths.optimized


def _parameters_part(audited: StepUnderAudit, parted: list[Leaf], trained: list[Leaf], gap: float) -> ParametersPart:
    run, first = audited.run, parted[0]
    names = [leaf.name for leaf in parted if leaf in trained] or [first.name]
    path, found = audited.path_of(first), dict(leaves=names, gap=gap, steps=audited.first_steps.count)
    if not path.handed:
        return ParametersPart(audited.line_that_makes(first.output), **found)
    gradient, taker = next(iter(path.handed.items()))

    # Here a value has the entries of all devices, unless a sum over all of them has made it equal.
    one_copy = np.size(audited.inputs[first.input]) // (audited.devices if first in audited.stacked else 1)
    if run.size(gradient) == one_copy and (total := _sum_of_each_device(audited, path.end)):
        return ParametersPart(total.site.frames, **found, is_summed=True)
    if partial := next((step for step in path.linear_steps(gradient) if is_collective(step.site)), None):
        return ParametersPart(partial.site.frames, **found, misses_an_axis=True)
    return ParametersPart(taker.site.frames, **found)


def _sum_of_each_device(audited: StepUnderAudit, slot: int) -> Step | None:
    """The last sum before a slot that gives each device one number of its own, as that in a gradient's norm does."""
    run, gradients = audited.run, audited.paths.gradients
    for step in run.steps_before([slot], lambda each: each in run.from_gradient and each not in gradients):
        if step.name in ("add", "reduce_sum") and run.is_float(step.outs[0]):
            if run.size(step.outs[0]) == audited.devices:
                return step
    return None

"""The check `replicas`: what should be equal on all devices is.

That is each leaf that is declared replicated or came in equal on all devices, and any number that scales the gradient.
"""

import math

import numpy as np

from ..._compare.summary import as_numbers, relative_gap
from ..._diagnose.places import vmap_levels
from ..._replay.unrolled import Step
from ..._report import Frame
from ..._report.evidence.place import Evidence
from ..._report.evidence.step import LossOfOneDevice, NormOfOneShard, ParametersPart, StateParts, WhereCopiesPart
from ..._watch.history.replicas import MIN_GAP, sketch_replicas
from ..running import Checked
from ..setup import CheckSkipped
from .context import ONE_PROCESS, StepUnderAudit
from .lines import derivative_call, is_collective
from .recording import REDUCTIONS
from .train_step import Leaf


def replicas(audited: StepUnderAudit) -> Checked:
    if audited.devices == 1 and audited.has_pmap_of_one_process:
        raise CheckSkipped(f"there is one replica. {ONE_PROCESS}")
    if audited.devices == 1:
        raise CheckSkipped("the step has no shard_map or pmap over several devices, so JAX keeps its replicas equal")
    step, run, count = audited.step, audited.run, audited.first_steps.count
    gaps = _gaps_between_copies(audited)
    parted = [leaf for leaf in step.state if leaf.output in gaps]
    trained = [leaf for leaf in step.parameters if run.outputs[leaf.output] in run.from_gradient]

    found: list[Evidence] = []
    # In a warm-up only the optimizer's moments may have parted so far.
    moments = [leaf for leaf in parted if run.outputs[leaf.output] in audited.paths.optimized]
    if leaves := [leaf for leaf in parted if leaf in trained] or moments:
        audited.has_parted_parameters = True
        where, frames = _where_copies_part(audited, leaves[0])
        found.append(ParametersPart(frames, [leaf.name for leaf in leaves], gaps[leaves[0].output], count, where))
        parted = [leaf for leaf in parted if run.outputs[leaf.output] not in run.from_gradient]
    else:
        for loss in (loss for loss in step.losses if loss.output in gaps):
            found.append(LossOfOneDevice(audited.line_that_makes(loss.output), loss.name, gaps[loss.output]))
        is_one_model = any(
            step.name in REDUCTIONS and is_collective(step.site)
            for step in run.steps_before(run.outputs[leaf.output] for leaf in trained)
        )
        if is_one_model and (total := _sum_of_one_shard(audited, trained)):
            (sums,) = run.values(total.outs).values()
            found.append(NormOfOneShard(total.site.frames, float(np.min(sums)), float(np.max(sums))))
    if parted:
        frames = audited.line_that_makes(parted[0].output)
        found.append(StateParts(frames, [leaf.name for leaf in parted], gaps[parted[0].output], count))
    return Checked(found, f"no copies differ on {audited.devices} devices after {count} steps")


def _gaps_between_copies(audited: StepUnderAudit) -> dict[int, float]:
    """For each output whose copies differ on the real devices, by how much."""
    step, outputs = audited.step, audited.first_steps.outputs
    positions = [each.output for each in [*step.state, *step.losses]]
    sketches = sketch_replicas([outputs[i] for i in positions])
    gaps = {positions[k]: gap for k, gap in sketches.gaps().items()} if sketches and not sketches.is_stacked else {}
    for leaf in sorted(audited.stacked):  # in the same order in every process
        rows = as_numbers(outputs[leaf.output])
        if (gap := max(relative_gap(abs(row - rows[0]) + abs(rows[0]), abs(rows[0])) for row in rows)) > MIN_GAP:
            gaps[leaf.output] = gap
    return gaps


def _where_copies_part(audited: StepUnderAudit, leaf: Leaf) -> tuple[WhereCopiesPart, tuple[Frame, ...]]:
    run, path = audited.run, audited.path_of(leaf)
    if not path.hops:
        return WhereCopiesPart.UNKNOWN, tuple(audited.line_that_makes(leaf.output))
    # A sum over all devices is held once. Any other value has the devices along its leading axes.
    first = min(path.hops)
    one_copy = np.size(audited.inputs[leaf.input]) // (audited.devices if leaf in audited.stacked else 1)
    if run.size(first) == one_copy:
        if total := _sum_of_one_shard(audited, [leaf]):
            return WhereCopiesPart.OWN_NORM, tuple(total.site.frames)
        # The parameter and its moments differ as a result, and so can't be the cause.
        floats = sum(1 << each.input for each in audited.step.state if run.is_float(run.inputs[each.input]))
        is_from_the_state = lambda slot: run.sources[slot] and not run.sources[slot] & ~floats
        others = {slot: hop.step for hop in path.route(first) for slot in hop.step.ins if slot not in run.from_gradient}
        others = {slot: step for slot, step in others.items() if not is_from_the_state(slot)}
        for slot, value in run.values(slot for slot in others if not run.size(slot) % audited.devices).items():
            if np.shape(value)[0] in audited.mesh_axes and np.ptp(np.reshape(value, (audited.devices, -1)), 0).any():
                return WhereCopiesPart.AFTER_SUM, tuple(others[slot].site.frames)
    for gradient, taker in path.handed.items():
        if partial := next((step for step in path.linear_steps(gradient) if is_collective(step.site)), None):
            return WhereCopiesPart.PARTIAL_SUM, tuple(partial.site.frames)
        # The sum belongs before the optimizer or, if that runs outside the `shard_map`, where the gradient is taken.
        site = (path.hops[path.entries[0]].step if path.entries else taker).site
        is_inside = any(vmap_levels(site)) or not path.backward_steps
        return WhereCopiesPart.NO_SUM, tuple(site.frames if is_inside else derivative_call(path.backward_steps[0].site))
    return WhereCopiesPart.UNKNOWN, tuple(audited.line_that_makes(leaf.output))


def _sum_of_one_shard(audited: StepUnderAudit, leaves: list[Leaf]) -> Step | None:
    """The last sum over a gradient that gives each device another number, which goes into its update as it is."""
    run, gradients = audited.run, audited.paths.gradients

    def is_on_one_device(slot: int) -> bool:
        step = run.made_by(slot)
        return slot in run.from_gradient and slot not in gradients and not (step and is_collective(step.site))

    for step in run.steps_before([run.outputs[leaf.output] for leaf in leaves], is_on_one_device):
        total = run.totals[step.outs[0]]
        is_a_sum = step.name in ("add", "reduce_sum", "dot_general") and run.is_float(step.outs[0])
        if is_a_sum and total.size == audited.devices and any(vmap_levels(step.site)):
            is_a_leaf = any(np.size(audited.inputs[leaf.input]) == total.size for leaf in leaves)
            if not math.isclose(total.squares * total.size, total.signed**2, rel_tol=MIN_GAP**2) and not (
                is_a_leaf and step.name == "add"
            ):
                return step
    return None

"""The check `frozen_leaves`: each parameter that gets a gradient moves, and so do the optimizer's moments."""

import jax.numpy as jnp
import numpy as np

from ..._replay.unrolled import Step
from ..._report.evidence.place import Evidence
from ..._report.evidence.step import LeavesNeverMove, MomentsDiscarded, Standstill
from ..._report.phrases import listed
from ..running import Checked
from ..setup import CheckSkipped
from .context import StepUnderAudit
from .lines import is_in_optimizer
from .train_step import Leaf
from .true_slopes import norm_of


def frozen_leaves(audited: StepUnderAudit) -> Checked:
    steps = audited.first_steps
    parameters = [leaf for leaf in audited.step.parameters if not audited.frozen(leaf.name)]
    if not parameters:
        raise CheckSkipped("the step returns no new parameters")
    found: list[Evidence] = [*_discarded_moments(audited)]
    still = [leaf for leaf in parameters if leaf not in steps.moved and audited.has_slope(leaf)]
    dropped = {leaf: update for leaf in still if (update := _dropped_update(audited, leaf))}
    reasons = {leaf: _reason(audited, leaf) for leaf in still if leaf in dropped or audited.computes_gradient(leaf)}
    # A counter that is put forward makes Adam's steps longer for a while, which would hide an update that rounds away.
    is_schedule_possible = steps.has_warm_up or set(reasons.values()) != {Standstill.ROUNDED}
    never = steps.never_moving(reasons, put_forward=is_schedule_possible)
    stuck = {leaf: _reason(audited, leaf) for leaf in reasons if leaf in never}
    for reason in dict.fromkeys(stuck.values()):
        leaves = [leaf for leaf in stuck if stuck[leaf] is reason]
        slope = next(each.slopes[leaves[0]] for each in audited.true_slopes if leaves[0] in each.slopes)
        dtype, names = str(audited.inputs[leaves[0].input].dtype), [leaf.name for leaf in leaves]
        frames = dropped[leaves[0]].site.frames if leaves[0] in dropped else audited.line_that_makes(leaves[0].output)
        found.append(LeavesNeverMove(frames, names, norm_of(slope), steps.count, reason, dtype))

    note = f"{len(steps.moved)} of the {len(audited.step.parameters)} leaves that the loss reads move"
    if untrained := [leaf.name for leaf in still if leaf not in steps.moved]:
        note += f". No gradient of the loss was found for {listed(untrained)}"
    if flat := [leaf.name for leaf in parameters if leaf not in steps.moved and leaf not in still]:
        note += f". The loss has no slope for {listed(flat)}"
    return Checked(found, note)


def _dropped_update(audited: StepUnderAudit, leaf: Leaf) -> Step | None:
    """The operation that adds an optimizer's update to a leaf, if the step returns the leaf as it came in."""
    run = audited.run
    if run.outputs[leaf.output] != (old := run.inputs[leaf.input]):
        return None
    sums = (step for step in run.readers.get(old, ()) if step.name == "add" and not is_in_optimizer(step.site))
    return next(
        (step for step in sums if step.outs[0] in audited.paths.optimized and not step.site.differentiated), None
    )


def _reason(audited: StepUnderAudit, leaf: Leaf) -> Standstill:
    run, graph = audited.run, audited.step.graph
    # The graph has the branches that this run didn't take.
    in_any_branch = any(node.site.transposed for node in graph.search([graph.outputs[leaf.output]], forward=False))
    if not in_any_branch and run.outputs[leaf.output] not in run.from_gradient:
        return Standstill.DISCONNECTED
    old, new = run.totals[run.inputs[leaf.input]], run.totals[run.outputs[leaf.output]]
    if jnp.finfo(audited.inputs[leaf.input].dtype).bits < 64 and not old.has_same_entries(new):
        return Standstill.ROUNDED
    return Standstill.ZERO_UPDATE if audited.first_steps.moved else Standstill.NOTHING_MOVES


def _discarded_moments(audited: StepUnderAudit) -> list[MomentsDiscarded]:
    """The leaves that an optimizer adds a gradient to, and that the step then returns as they came in."""
    run, state = audited.run, audited.step.state
    unchanged = [leaf for leaf in state if run.sources[run.outputs[leaf.output]] == 1 << leaf.input]
    unchanged = {1 << leaf.input: leaf for leaf in unchanged if run.copied_from(run.outputs[leaf.output]) in run.inputs}
    moments = {}
    for step in run.steps:
        if step.name == "add" and step.outs[0] in audited.paths.optimized and is_in_optimizer(step.site):
            leaves = [unchanged.get(run.sources[slot]) for slot in step.ins if run.size(slot) == run.size(step.outs[0])]
            moments |= {
                leaf.name: step
                for leaf in leaves
                if leaf and leaf not in audited.step.parameters and np.ndim(audited.inputs[leaf.input])
            }
    return [MomentsDiscarded(next(iter(moments.values())).site.frames, list(moments))] if moments else []

"""The check `frozen_leaves`: each parameter whose gradient the step computes moves, once a warm-up is over."""

import jax.numpy as jnp
import numpy as np

from ..._report.evidence.step import LeavesNeverMove, Standstill
from ..._report.phrases import listed
from ..running import Checked
from ..setup import CheckSkipped
from .context import StepUnderAudit
from .train_step import Leaf


def frozen_leaves(audited: StepUnderAudit) -> Checked:
    steps = audited.first_steps
    parameters = [leaf for leaf in audited.step.parameters if not audited.frozen(leaf.name)]
    if not parameters:
        raise CheckSkipped("the step returns no new parameters")
    if not (still := [leaf for leaf in parameters if leaf not in steps.moved]):
        return Checked([], f"all {len(parameters)} parameters move")

    with_slope = [leaf for leaf in still if any(leaf in slopes for slopes in audited.slopes)]
    never = steps.never_moving([leaf for leaf in with_slope if audited.computes_gradient(leaf)])
    stuck = {leaf: _reason(audited, leaf) for leaf in still if leaf in never}
    if stuck and not steps.moved and Standstill.DISCONNECTED not in stuck.values():
        raise CheckSkipped(f"no parameter moved in {steps.count} steps, as if a learning rate were 0")
    found = []
    for reason in dict.fromkeys(stuck.values()):
        leaves = [leaf for leaf in stuck if stuck[leaf] is reason]
        slope = next(slopes[leaves[0]] for slopes in audited.slopes if leaves[0] in slopes)
        dtype, names = str(audited.inputs[leaves[0].input].dtype), [leaf.name for leaf in leaves]
        frames = audited.line_that_makes(leaves[0].output)
        found.append(LeavesNeverMove(frames, names, float(np.linalg.norm(slope)), steps.count, reason, dtype))

    note = f"{len(steps.moved)} parameters move"
    if untrained := [leaf.name for leaf in with_slope if leaf not in steps.moved]:
        note += f". The loss depends on {listed(untrained)} too, but the step takes no gradient for that"
    return Checked(found, note)


def _reason(audited: StepUnderAudit, leaf: Leaf) -> Standstill:
    run, graph = audited.run, audited.step.graph
    if not any(node.site.transposed for node in graph.search([graph.outputs[leaf.output]], forward=False)):
        if run.outputs[leaf.output] not in run.from_gradient:
            return Standstill.DISCONNECTED
    old, new = run.totals[run.inputs[leaf.input]], run.totals[run.outputs[leaf.output]]
    is_narrow = jnp.finfo(audited.inputs[leaf.input].dtype).bits < 64
    return Standstill.ROUNDED if is_narrow and old != new else Standstill.ZERO_UPDATE

"""Further faults that the check `loss_slope` finds in the way from a gradient to an update."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..._compare.summary import norm
from ..._replay.bounded import Runaway
from ..._replay.unrolled import Step
from ..._report.evidence.step import GradientKept, GradientOfZero, StepsUphill, SumOverSteps
from .context import StepUnderAudit
from .lines import is_in_optimizer
from .mismatch import factor_of
from .recording import COPIES, RecordedRun
from .train_step import Leaf

UPHILL_COSINE = 0.3  # Lion's signs still have a cosine of 0.8 with a normal gradient, and Muon's updates one above 0.5


def gradients_kept(audited: StepUnderAudit, leaves: Sequence[Leaf]) -> Iterator[GradientKept | SumOverSteps]:
    """A sum in the state, which the gradient is added to on its way to an optimizer, must be reset and averaged."""
    run, kept, emptied = audited.run, dict[str, Step](), list[Leaf]()
    state = {run.inputs[leaf.input]: leaf for leaf in audited.step.state if leaf not in audited.step.parameters}
    for leaf in leaves:
        path = audited.path_of(leaf)
        if not path.has_library_optimizer or leaf not in audited.first_steps.last_moved:
            continue
        for step in path.handed.values():
            if step.name != "add" or step.outs[0] in audited.paths.optimized:
                continue
            for total in filter(None, (state.get(run.copied_from(slot)) for slot in step.ins)):
                if _is_kept(run, step.outs[0], run.outputs[total.output]):
                    kept.setdefault(total.name, step)
                elif not run.totals[run.outputs[total.output]].absolute:
                    emptied.append(leaf)
    if kept:
        yield GradientKept(next(iter(kept.values())).site.frames, list(kept))
    elif emptied and (found := _sum_over_steps(audited, emptied[0])):
        yield found


def _is_kept(run: RecordedRun, total: int, new: int) -> bool:
    """Whether a sum becomes a `new` value of the state, with only more added to it or a factor applied."""
    is_plain = lambda slot: (step := run.made_by(slot)) is not None and step.name in COPIES | {"add", "mul", "div"}
    steps = run.steps_before([new], is_plain) if is_plain(new) and run.totals[new].absolute else ()
    return any(total in step.outs for step in steps)


def _sum_over_steps(audited: StepUnderAudit, leaf: Leaf) -> SumOverSteps | None:
    """The steps since the last update had one batch and the same parameters, so their mean gradient is the slope."""
    run, path = audited.run, audited.path_of(leaf)
    entry = path.entries[0]
    values = run.values([entry, *run.other_operands(path.route(entry))])
    gradient = run.carried(values[entry], path.route(entry), values)
    for truth in audited.true_slopes:
        if leaf in truth.slopes and (factor := factor_of(gradient, truth.slopes[leaf]) or 0) > 1.5:
            return SumOverSteps(path.hops[entry].step.site.frames, leaf.name, factor)
    return None


def gradients_of_zero(audited: StepUnderAudit, leaves: Sequence[Leaf]) -> Iterator[GradientOfZero]:
    """Of some leaves that have a slope and get no gradient, those that an optimizer updates all the same."""
    run, updated = audited.run, dict[Leaf, Step]()
    for leaf in leaves:
        end = run.outputs[leaf.output]
        is_like_the_leaf = lambda slot, end=end: run.size(slot) * audited.devices >= run.size(end) > audited.devices
        step = next((each for each in run.steps_before([end], is_like_the_leaf) if is_in_optimizer(each.site)), None)
        if step and not audited.frozen(leaf.name) and not audited.computes_gradient(leaf):
            updated[leaf] = step
    if not updated:
        return
    leaf, step = next(iter(updated.items()))
    truth = next(each for each in audited.true_slopes if leaf in each.slopes)
    rule = truth.rule_with(lambda slopes: leaf not in slopes)
    yield GradientOfZero(rule or step.site.frames, [each.name for each in updated], is_by_a_rule=bool(rule))


def steps_uphill(audited: StepUnderAudit, right: Mapping[Leaf, tuple[int, np.ndarray]]) -> Iterator[StepsUphill]:
    """`right` has each leaf's gradient, as its slot and its value.

    Momentum may carry a leaf uphill for a while. So if one goes that way, the step is run again with the gradients
    turned round. What that changes is the part of the update that they cause.
    """
    run = audited.run
    values = run.values(slot for leaf in right for slot in (run.inputs[leaf.input], run.outputs[leaf.output]))
    new = {leaf: np.asarray(values[run.outputs[leaf.output]]) for leaf in right}

    def goes_uphill(leaf: Leaf, old: np.ndarray) -> bool:
        change, slope = new[leaf] - np.asarray(old), right[leaf][1]
        return np.sum(change * slope).real > UPHILL_COSINE * norm(abs(change)) * norm(abs(slope))

    if not (leaves := [leaf for leaf in right if goes_uphill(leaf, values[run.inputs[leaf.input]])]):
        return
    gradients = run.values(slot for slot, _ in right.values())
    try:
        turned = run.values(
            [run.outputs[leaf.output] for leaf in leaves], None, {slot: -np.asarray(x) for slot, x in gradients.items()}
        )
    except Runaway:
        return
    if leaves := [leaf for leaf in leaves if goes_uphill(leaf, turned[run.outputs[leaf.output]])]:
        names = [leaf.name for leaf in leaves]
        yield StepsUphill(audited.line_that_makes(leaves[0].output), names, is_all=len(leaves) == len(right))

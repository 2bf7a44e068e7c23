"""The numbers that a step has a reason to multiply or divide a gradient by."""

import math
from collections import Counter
from collections.abc import Collection

import numpy as np

from ..._report.evidence.step import FactorMeaning
from .context import StepUnderAudit
from .mismatch import MIN_GAP
from .recording import REDUCTIONS, expression_of
from .train_step import Loss

MIN_LOSS_SCALE = 8


def is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=10 * MIN_GAP)


class KnownFactors:
    def __init__(self, audited: StepUnderAudit) -> None:
        self._meanings: list[tuple[float, FactorMeaning]] = [(-1, FactorMeaning.SIGN)]
        self._meanings += [(audited.devices, FactorMeaning.DEVICES)]
        self._meanings += [(size, FactorMeaning.MESH_AXIS) for size in audited.mesh_axes]
        self._meanings += [(count, FactorMeaning.MICROBATCHES) for count in _microbatch_counts(audited)]
        self._meanings += [(scalar, FactorMeaning.LOSS_SCALE) for scalar in _scales_of_the_loss(audited)]

    def meaning(self, factor: float | None, earlier: Collection[float] = ()) -> FactorMeaning | None:
        """What a factor or its inverse is. `earlier` has those that the same gradient had before.

        A gradient that was too large, and then right, had a loss scale in it, which may now be taken out twice.
        """
        scales = [each for each in earlier if each > 1] if any(is_close(each, 1) for each in earlier) else []
        for number, meaning in [*self._meanings, *((scale, FactorMeaning.LOSS_SCALE) for scale in scales)]:
            if factor and not is_close(number, 1) and (is_close(factor, number) or is_close(1 / factor, number)):
                return meaning
        return None


def _scales_of_the_loss(audited: StepUnderAudit) -> list[float]:
    """The large numbers that a differentiated scalar is multiplied by."""
    run, data = audited.run, [i for i in audited.step.data_inputs if np.size(audited.inputs[i]) > 1]
    scales = []
    for step in run.steps:
        if step.name == "mul" and run.size(step.outs[0]) in (1, audited.devices) and step.site.differentiated:
            scales += [run.mean(slot) for slot in step.ins if not run.depends_on(slot, data)]
    return [scale for scale in scales if scale >= MIN_LOSS_SCALE]


def slope_of_reporting(audited: StepUnderAudit, loss: Loss) -> float | None:
    """If a loss is returned negated, as a root, as a perplexity or in bits: the slope of that last operation."""
    run = audited.run
    step = run.made_by(run.copied_from(run.outputs[loss.output]))
    if step is None or step.site.differentiated or run.size(step.outs[0]) not in (1, audited.devices):
        return None
    result = run.mean(step.outs[0])
    if step.name == "div" and is_close(run.mean(step.ins[1]), math.log(2)):
        return 1 / math.log(2)
    return {"neg": -1, "exp": result, "sqrt": 0.5 / result if result else None}.get(step.name)


def _microbatch_counts(audited: StepUnderAudit) -> set[int]:
    """How many parts a gradient may be summed from: the lengths of scans and sums, and of a loop in Python."""
    run, paths = audited.run, audited.paths
    runs = Counter(expression_of(step) for step in run.steps if run.backward.intersection(step.outs))
    counts = {min(runs.values(), default=1)}
    for step in run.steps:
        if not step.outs or step.outs[0] not in paths.gradients or step.outs[0] in paths.optimized:
            continue
        if step.name in REDUCTIONS and step.outs[0] not in run.backward and run.size(step.outs[0]):
            counts.add(run.size(step.ins[0]) // run.size(step.outs[0]))
        if step.site.name == "scan" and not step.iterations:
            counts.add(step.site.eqn.params["length"])
    return counts


def returned_counts(audited: StepUnderAudit) -> list[float]:
    """The returned numbers that don't depend on the parameters, such as how many tokens the batch has."""
    run, state = audited.run, {leaf.output for leaf in audited.step.state}
    parameters = audited.step.parameter_inputs
    slots = [slot for i, slot in enumerate(run.outputs) if i not in state and not run.depends_on(slot, parameters)]
    return [run.mean(slot) for slot in slots if run.size(slot) in (1, audited.devices)]

"""Messages of `gg.audit_step`."""

from collections.abc import Sequence
from typing import Any

from ..enums import Kind, Severity
from ..evidence import step
from ..evidence.step import FactorMeaning, GroupEffect, Repetition, SlopeCause, Standstill, WhereCopiesPart
from ..finding import Finding, Frame
from ..phrases import listed, starting_with
from ..scalars import number, show
from .dispatch import to_finding
from .place import at_place


def _finding(
    title: str,
    cause: str,
    fix: str,
    frames: Sequence[Frame],
    leaves: Sequence[str] = (),
    may_be_meant: bool = False,
    **details: Any,
) -> Finding:
    severity = Severity.WARNING if may_be_meant else Severity.ERROR
    return Finding(Kind.AUDIT, cause, fix, severity, title, frames=list(frames), leaves=list(leaves), details=details)


def _percent(gap: float) -> str:
    return f"{100 * gap:.2g}%" if gap < 0.995 else f"{gap:.0%}"


@to_finding.register
def step_not_finite(found: step.StepNotFinite) -> Finding:
    cause = "Its loss or its new parameters have a NaN or an infinity, so it was not audited."
    fix = "Call it through gg.watch, which names the line that makes the value."
    return Finding(Kind.NONFINITE, cause, fix, title="The step is not finite", details={"located": False})


def _copies_differ(leaves: Sequence[str], gap: float, steps: int) -> str:
    size = f"those of {leaves[0]} by" if leaves[1:] else "by"
    return f"After {steps} steps the devices hold different copies of {listed(leaves)}, {size} {_percent(gap)}."


_SUM_THE_NORM = "For leaves that are sharded, add up the shards' parts of the norm with jax.lax.psum."
_WHERE_COPIES_PART = {
    WhereCopiesPart.NO_SUM: (
        "Each device updates with its own gradient here.",
        "Average the gradient over the devices first, with jax.lax.pmean(grads, axis_name).",
    ),
    WhereCopiesPart.PARTIAL_SUM: (
        "The gradient is summed or averaged here, and still differs between devices.",
        "Name every mesh axis that the batch is split over, and that the parameter is not.",
    ),
    WhereCopiesPart.OWN_NORM: (
        "Their gradient is equal, but is then scaled by this sum, which differs between devices.",
        f"Take the norm of the averaged gradient. {_SUM_THE_NORM}",
    ),
    WhereCopiesPart.AFTER_SUM: (
        "The update is equal on all devices until it is combined here with a value that isn't.",
        "Make that value equal too: sum a count with jax.lax.psum, and draw noise from one key for all devices.",
    ),
    WhereCopiesPart.UNKNOWN: ("This line computes the new value.", "Average the gradient over all the devices."),
}


@to_finding.register
def norm_of_one_shard(found: step.NormOfOneShard) -> Finding:
    cause = (
        f"The update depends on this sum over the gradient, which is from {show(found.least, 3)} to "
        f"{show(found.most, 3)} on different devices. On another number of devices the step would be another."
    )
    return _finding(
        "Each device takes the norm of its own shard", cause, _SUM_THE_NORM, found.frames, may_be_meant=True
    )


@to_finding.register
def parameters_part(found: step.ParametersPart) -> Finding:
    why, fix = _WHERE_COPIES_PART[found.where]
    cause = f"{_copies_differ(found.leaves, found.gap, found.steps)} {why}"
    return _finding(
        "The devices train different parameters", cause, fix, found.frames, found.leaves, gap=number(found.gap)
    )


@to_finding.register
def state_parts(found: step.StateParts) -> Finding:
    cause = f"{_copies_differ(found.leaves, found.gap, found.steps)} A checkpoint usually keeps only the first."
    fix = "Unless each device is meant to have its own, average them with jax.lax.pmean."
    return _finding(
        "A state differs between devices", cause, fix, found.frames, found.leaves, True, gap=number(found.gap)
    )


@to_finding.register
def loss_of_one_device(found: step.LossOfOneDevice) -> Finding:
    cause = (
        f"out_specs calls {found.loss} replicated, but the devices' values differ by {_percent(found.gap)}. "
        "What you see is the first device's."
    )
    fix = "Return jax.lax.pmean(loss, axis_name)."
    return _finding("The returned loss is one device's", cause, fix, found.frames, (), True, gap=number(found.gap))


@to_finding.register
def split_matters(found: step.SplitMatters) -> Finding:
    gaps = {"the loss": found.loss_gap, "the gradient": found.gradient_gap}
    changes = listed([f"{name} by {_percent(gap)}" for name, gap in gaps.items() if gap > 1e-9])
    cause = f"Dealing the same examples to other {listed(found.groups)} changes {changes}."
    fix = "If that isn't meant, compute it for the whole batch. Between devices, jax.lax.pmean and all_gather do that."
    title = "The result depends on how the batch is split"
    if found.effect is GroupEffect.COUNT:
        counts = sorted(found.counts)
        title = "A mean of means over unequal counts"
        cause += (
            f" Each part is divided here by its own count, from {counts[0]:.4g} to {counts[-1]:.4g}, so what is in a "
            "small part weighs more."
        )
        fix = "Add up the parts' sums and their counts, and divide once. Between devices, jax.lax.psum adds them."
    elif found.effect is GroupEffect.GRADIENT:
        cause += " Each part's gradient is changed here by itself, before the parts are summed."
        fix = "If that isn't meant, sum the gradients first, and clip or scale the sum."
    else:
        cause += " This is the first operation whose result depends on which examples are together."
    details = {"gap": number(found.gradient_gap), "loss_gap": number(found.loss_gap)}
    return at_place(found.place, _finding(title, cause, fix, (), (), found.effect is not GroupEffect.COUNT, **details))


_WRONG_SLOPE = "The optimizer doesn't get the slope of the loss"
_MEANINGS = {
    FactorMeaning.DEVICES: "the number of devices",
    FactorMeaning.MESH_AXIS: "the size of a mesh axis",
    FactorMeaning.MICROBATCHES: "the number of microbatches",
    FactorMeaning.LOSS_SCALE: "the loss's scale",
}
# For a gradient that is too large by such a factor, and for one that is too small.
_FIXES_OF_DEVICES = (
    "Average the gradient over the devices as the loss is. Use pmean for a psum, and divide a psum_scatter by their "
    "number.",
    "The gradient is divided by the number of devices once more than the loss is. Drop one division.",
)
_FIXES_OF_FACTORS = {
    FactorMeaning.DEVICES: _FIXES_OF_DEVICES,
    FactorMeaning.MESH_AXIS: _FIXES_OF_DEVICES,
    FactorMeaning.MICROBATCHES: (
        "Divide the sum of the microbatches' gradients by their number, as is done for the loss.",
        "The gradient is divided by the number of microbatches once more than the loss is. Drop one division.",
    ),
    FactorMeaning.LOSS_SCALE: (
        "Divide the gradient of every leaf by the scale, before it is clipped or used.",
        "Divide the gradient by the scale only once.",
    ),
}


_CHECK_THE_RULE = "gg.verify_grad(loss) shows what the derivative rule gives, and what it should."


def _factor_details(factor: float) -> dict[str, Any]:
    return {"pattern": "factor", "factor": float(f"{factor:.6g}")}


def _size_of_error(found: step.WrongSlope) -> str:
    slope, factor = f"the slope of {found.loss}", found.factor
    if factor is None:
        return f"is {_percent(found.gap)} off {slope}"
    if found.meaning is FactorMeaning.SIGN:
        return f"is minus {slope}"
    times = f"1/{1 / factor:.4g} of" if found.meaning and 0 < factor < 1 else f"{factor:.4g} times"
    return f"is {times} {slope}" + (
        f", and {max(factor, 1 / factor):.4g} is {_MEANINGS[found.meaning]}" if found.meaning else ""
    )


@to_finding.register
def wrong_slope(found: step.WrongSlope) -> Finding:
    cause = f"The gradient that it gets for {found.leaves[0]} {_size_of_error(found)}."
    if others := len(found.leaves) - 1:
        cause += f" It is wrong for {others} more {'leaves' if others > 1 else 'leaf'}."
    if found.others_are_right:
        cause += " For the others it is right."
    fix = "Add up the gradient from the same parts, with the same weights, as the loss."
    may_be_meant = found.factor is not None and found.includes_a_rate
    if found.meaning in _FIXES_OF_FACTORS and found.factor:
        fix = _FIXES_OF_FACTORS[found.meaning][found.factor < 1]
    elif found.meaning:
        fix, may_be_meant = "Optax's optimizers go against the gradient. Don't negate it, unless this is to rise.", True
    elif found.factor and not found.others_are_right:
        fix, may_be_meant = "It acts like another learning rate. Scale the loss and the gradient alike.", True

    match found.cause:
        case SlopeCause.CHANGED:
            cause += " It is right until this line."
        case SlopeCause.SUMMED_TWICE:
            cause += " Every device brings the same gradient to this line."
            fix = (
                "shard_map has summed this gradient already: drop the pmean or psum here, and differentiate "
                "jax.lax.pmean(loss, axis_name)."
            )
        case SlopeCause.TRANSPOSED_SUM:
            cause += " In the backward pass this is a sum too, to which every device brings the same cotangent."
            fix = (
                "Take the gradient outside the shard_map. Or use check_vma=True, under which JAX sums the gradient of "
                "a replicated parameter, and drop your own sum of it."
            )
        case SlopeCause.OVERWRITTEN:
            cause += " This line takes a gradient several times, and some of the results are never used."
            fix = "Add each microbatch's gradient to the sum so far, and don't put it in the sum's place."
        case SlopeCause.RULE:
            cause += " With this call's custom derivative the loss has just that gradient, so the rule is the cause."
            fix = _CHECK_THE_RULE
            if found.factor:
                fix = "Mend the rule. It must multiply by the cotangent that it gets, which needn't be 1."
            may_be_meant = False
        case SlopeCause.UNTRIED_RULE:
            cause += " It comes through a custom derivative, and no line of the step changes it."
            fix = _CHECK_THE_RULE
        case SlopeCause.OTHER_PARAMETERS:
            cause += " It is taken at other parameters than the loss is."
            fix = "Pass the same parameters to both."
        case SlopeCause.OTHER_LOSS:
            cause += " The loss that is returned is not the one that is differentiated."
            fix = "Differentiate the loss that you mean to train on, and return that, or pick it with loss=."
            may_be_meant = True
        case SlopeCause.OTHER_LEAF:
            cause += " It is the slope for another leaf."
            fix = "Put the gradients in the same order as the parameters."

    details: dict[str, Any] = {"gap": number(found.gap)}
    if found.factor:
        details |= _factor_details(found.factor)
    if found.suspects:
        details["suspects"] = [frame.to_dict() for frame in found.suspects]
    return _finding(_WRONG_SLOPE, cause, fix, found.frames, found.leaves, may_be_meant, **details)


@to_finding.register
def gradient_kept(found: step.GradientKept) -> Finding:
    cause = (
        f"Each step adds its gradient to {listed(found.leaves)}, updates with the sum, and keeps it. So every "
        "update has the gradients of the earlier steps in it too."
    )
    fix = "Start each step's sum from zeros. To accumulate over several steps on purpose, use optax.MultiSteps."
    return _finding("Gradients carry over between steps", cause, fix, found.frames, found.leaves)


@to_finding.register
def sum_over_steps(found: step.SumOverSteps) -> Finding:
    cause = (
        f"The gradients of several steps are added up, and not divided by their number. For {found.leaf} the optimizer "
        f"gets {found.factor:.4g} times the slope of the loss."
    )
    fix = "Unless the learning rate allows for that, divide the sum. optax.MultiSteps does both."
    details = _factor_details(found.factor)
    return _finding(_WRONG_SLOPE, cause, fix, found.frames, [found.leaf], True, **details)


@to_finding.register
def gradient_of_zero(found: step.GradientOfZero) -> Finding:
    cause = f"The loss depends on {listed(found.leaves)}, but the optimizer gets a gradient of zero for that."
    fix = "Let the loss read it from the argument that is differentiated, and not from a closure or another argument."
    if found.is_by_a_rule:
        cause += " This call's custom derivative is the cause."
        fix = "Return a cotangent for each argument from the rule."
    fix += " If it is meant to be frozen, say so with jax.lax.stop_gradient."
    return _finding(_WRONG_SLOPE, cause, fix, found.frames, found.leaves, may_be_meant=not found.is_by_a_rule, gap=1.0)


@to_finding.register
def steps_uphill(found: step.StepsUphill) -> Finding:
    leaves = "every parameter" if found.is_all else listed(found.leaves)
    cause = f"The gradient is right, but it moves {leaves} in the direction in which the loss rises."
    fix = "Unless it is meant to rise, mend the sign. Optax's updates are to be added to the parameters."
    if not found.is_all:
        fix += " optax.masked passes on the bare gradient of a leaf that it leaves out: use optax.multi_transform."
    return _finding("The step goes uphill", cause, fix, found.frames, found.leaves, may_be_meant=True)


@to_finding.register
def same_draws(found: step.SameDraws) -> Finding:
    draw, count = starting_with(found.draw.operation), found.count
    if found.draw.frames and found.draw.frames[0] not in found.frames[:1]:
        draw += f" at {found.draw.frames[0].place}"
    may_be_meant = True
    match found.repetition:
        case Repetition.DEVICES:
            axes = found.axes[0] if len(found.axes) == 1 else tuple(found.axes)
            cause, may_be_meant = (
                f"draws the same numbers on {count} devices, which apply them to different values.",
                False,
            )
            fix = f"Give each device its own key here: jax.random.fold_in(key, jax.lax.axis_index({axes!r}))."
        case Repetition.MICROBATCHES:
            cause, may_be_meant = f"draws the same numbers for {count} microbatches.", False
            fix = "Give each microbatch its own key here, from jax.random.split or jax.random.fold_in."
        case Repetition.ITERATIONS:
            cause = f"draws the same numbers in {count} iterations of a loop."
            fix = "Unless they are meant to share them, give each its own key here, from jax.random.split."
        case Repetition.VMAP:
            cause = f"draws the same numbers for all {count} elements of a vmap."
            fix = "Unless they are meant to share them, split the key and map over its parts."
        case Repetition.LINES:
            cause = "has already drawn from this key, so the two draws are not independent."
            fix = "Unless they are meant to be equal, split the key with jax.random.split, and use each part once."
        case Repetition.SOME_STEPS:
            cause = f"draws the same numbers in two steps in a row. Its key comes from {listed(found.leaves)}."
            fix = "Unless they are meant to share them, fold in a counter that advances at every call of the step."
        case Repetition.NEXT_STEP:
            cause, may_be_meant = "draws numbers that the next step draws again, in another place.", False
            fix = "Fold the step's number into the key, and then split that. Sums such as step + index overlap."
        case Repetition.STEPS | Repetition.STEPS_OF_CONSTANT:
            source = f"comes from {listed(found.leaves)}, and stays the same" if found.leaves else "is a constant"
            cause = f"draws the same numbers at every step: its key {source}."
            fix = "Fold the step's number into the key here, or keep one part of a split key for the next step."
            may_be_meant = found.repetition is Repetition.STEPS_OF_CONSTANT
    return _finding("A PRNG key is reused", f"{draw} {cause}", fix, found.frames, found.leaves, may_be_meant)


_STANDSTILLS = {
    Standstill.DISCONNECTED: (
        "The new value isn't computed from the gradient.",
        "Look at the optimizer's labels and masks, and at where the new state is put together.",
    ),
    Standstill.ZERO_UPDATE: ("The update is zero.", "Look at the optimizer's labels, masks and learning rates."),
    Standstill.NOTHING_MOVES: (
        "No other parameter moves either.",
        "Look for a learning rate of 0, a step counter that doesn't advance, or a condition that skips every update.",
    ),
    Standstill.ROUNDED: ("The update is lost when it is added in {dtype}.", "Keep the parameters in a wider dtype."),
}


@to_finding.register
def leaves_never_move(found: step.LeavesNeverMove) -> Finding:
    why, fix = _STANDSTILLS[found.reason]
    cause = (
        f"The step computes a gradient for {found.leaves[0]}, of norm {show(found.norm, 3)}, but {found.steps} steps "
        f"leave that leaf as it was. {why.format(dtype=found.dtype)}"
    )
    if found.leaves[1:]:
        cause += f" The same holds for {listed(found.leaves[1:])}."
    if found.reason in (Standstill.DISCONNECTED, Standstill.ZERO_UPDATE):
        fix += " If it is frozen on purpose, say so with jax.lax.stop_gradient, or with frozen= here."
    finding = _finding("A parameter with a gradient never moves", cause, fix, found.frames, found.leaves, True)
    finding.kind = Kind.FROZEN
    return finding


@to_finding.register
def moments_discarded(found: step.MomentsDiscarded) -> Finding:
    cause = f"The optimizer computes new values for {listed(found.leaves)} here, but the step returns the old ones."
    fix = "Return the state that the optimizer's update gives."
    return _finding("The optimizer's state is discarded", cause, fix, found.frames, found.leaves)

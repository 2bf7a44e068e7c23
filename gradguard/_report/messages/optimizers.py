"""Messages for an Optax optimizer that takes other steps than the PyTorch optimizer it was ported from."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..enums import Kind
from ..evidence.optimizers import LEAST_STEPS, ClipSetting, Setting, SettingDiffers, StepsDiffer, StepsNotCompared
from ..finding import Finding
from ..phrases import counted, listed
from ..scalars import number
from .dispatch import to_finding

MODELS_DIFFER = "the models themselves differ, or could not be compared"
NOTHING_MOVED = "neither optimizer moved a weight in these steps"
NEVER_CLIPPED = "before_step never changed the gradients, so its clipping was not compared"
RATE_CHANGING = "PyTorch's learning rate was still changing, so later steps may differ"
RATE_MAY_CHANGE = "PyTorch's scheduler may change the learning rate in later steps, which were not compared"
_SHOWN_RATES, _SHOWN_CAUSES = 5, 8
_SAME_RATE = 2.0**-23  # a relative gap that rounding to float32 could make
_RATES = (Setting.RATE, Setting.SCHEDULE, Setting.SCHEDULE_AHEAD, Setting.SCHEDULE_BEHIND)
_OF_THE_LAYOUT = (Setting.ONE_BIAS, Setting.OFFSET)  # their fixes need no label or mask
_ADAGRAD_EPS = "optax.adagrad can't add the epsilon to the root. eps=0 comes close, unless gradients are tiny."

# For a setting that is one argument of Optax: what it is, and that argument.
_NUMBERS = {
    Setting.B1: ("first moment's decay", "b1"),
    Setting.B2: ("second moment's decay", "b2"),
    Setting.EPS: ("epsilon", "eps"),
    Setting.EPS_ROOT: ("epsilon under the root", "eps_root"),
    Setting.INITIAL_ACCUMULATOR: ("initial accumulator", "initial_accumulator_value"),
    Setting.MOMENTUM: ("momentum", "momentum"),
}
_FLAGS = {
    Setting.CENTERED: ("centers the second moment", "centered"),
    Setting.BIAS_CORRECTION: ("corrects the second moment's bias", "bias_correction"),
    Setting.NESTEROV: ("uses Nesterov's momentum", "nesterov"),
}
_OTHER_ARGUMENTS = {
    ("RMSprop", Setting.B2): "decay",
    ("RMSprop", Setting.INITIAL_ACCUMULATOR): "initial_scale",
    ("Adadelta", Setting.B2): "rho",
}


class _CauseWords(NamedTuple):
    cause: str
    fix: str


def agreement_note(steps: int, leaves: int, gap: float, left_out: Sequence[str], without_clip_epsilon: bool) -> str:
    extent = f"{counted(steps, 'step')} of {counted(leaves, 'array')}"
    note = f"in 64 bits the largest relative gap is {gap:.1g}, over {extent}"
    if without_clip_epsilon:
        note += ", without the 1e-6 that PyTorch adds to the norm when it clips"
    return f"{note}. Entries of {listed(left_out)} have no counterpart, and were left out" if left_out else note


def difference_note(found: StepsDiffer) -> str:
    how = f"differs by {_percent(found.gap)}" if math.isfinite(found.gap) else "is NaN or infinite only in Optax"
    return f"in step {found.step} of {found.steps} the update of {found.worst} {how}"


def non_finite_note(step: int) -> str:
    return f"PyTorch's gradients or updates are NaN or infinite in step {step}"


def _percent(gap: float) -> str:
    return f"{100 * gap:.0f}%" if gap >= 0.1 else f"{100 * gap:.2g}%"


def _shown(value: float | Sequence[float], digits: int = 6) -> str:
    """A number, or one for each step."""
    if isinstance(value, Sequence):
        return ", ".join(_shown(each, digits) for each in value[:_SHOWN_RATES]) + ", ..." * (len(value) > _SHOWN_RATES)
    return f"{value + 0.0:.{digits}g}"


def _shown_rates(own: Sequence[float], theirs: Sequence[float]) -> tuple[str, str]:
    """Both sides' rates, with enough digits to tell them apart."""
    are_close = any(_SAME_RATE * abs(b) < abs(a - b) < 1e-4 * abs(b) for a, b in zip(own, theirs))
    digits = 9 if are_close else 6
    return _shown(own, digits), _shown(theirs, digits)


def _only(in_torch: Any) -> str:
    return "Only PyTorch" if in_torch else "Only Optax"


def _words(found: SettingDiffers) -> _CauseWords:
    setting, theirs, own, rule = found[:4]
    is_for_some, leaves = not found.is_general, listed(found.leaves)
    where = f" for {leaves}, with optax.multi_transform" if is_for_some else ""
    if setting in _NUMBERS:
        what, argument = _NUMBERS[setting]
        argument = _OTHER_ARGUMENTS.get((rule, setting), argument)
        cause = f"The {what} is {_shown(own)} in Optax and {_shown(theirs)} in PyTorch"
        if isinstance(theirs, Sequence):
            return _CauseWords(cause, f"Give {argument} PyTorch's schedule, with optax.inject_hyperparams.")
        is_stuck = (rule, setting) == ("Adagrad", Setting.EPS)
        return _CauseWords(cause, _ADAGRAD_EPS if is_stuck else f"Pass {argument}={_shown(theirs)}{where}.")
    if setting in _FLAGS:
        what, argument = _FLAGS[setting]
        return _CauseWords(f"{_only(theirs)} {what}", f"Pass {argument}={bool(theirs)}{where}.")
    match setting:
        case Setting.RATE:
            in_optax, in_torch = _shown_rates([own], [theirs])
            cause = f"The learning rate is in effect {in_optax} in Optax and {in_torch} in PyTorch"
            if own * theirs < 0:
                return _CauseWords(cause, f"End the chain with optax.scale_by_learning_rate({in_torch}).")
            return _CauseWords(cause, f"Use a learning_rate of {in_torch}{where}.")
        case Setting.SCHEDULE:
            first = next((i for i, x in enumerate(zip(own, theirs)) if not math.isclose(*x, rel_tol=_SAME_RATE)), 0)
            in_optax, in_torch = _shown_rates(own[first:], theirs[first:])
            return _CauseWords(
                f"The schedules differ: from step {first + 1}, the learning rates are in effect {in_optax} in Optax "
                f"and {in_torch} in PyTorch",
                "Pass a learning_rate that gives PyTorch's rates, and check what else in the chain scales the update.",
            )
        case Setting.SCHEDULE_AHEAD | Setting.SCHEDULE_BEHIND:
            where, sign = ("ahead", "-") if setting is Setting.SCHEDULE_AHEAD else ("behind", "+")
            in_optax, in_torch = _shown_rates(own, theirs)
            return _CauseWords(
                f"Optax's schedule is one step {where}: its rates are {in_optax}, and PyTorch's {in_torch}",
                f"Evaluate the schedule at count {sign} 1. Optax counts from 0, and the first rate should be "
                f"{_shown(theirs[0])}.",
            )
        case Setting.EPS_IN_ROOT:
            return _CauseWords(
                "Optax adds the epsilon under the root, and PyTorch to the root",
                "Pass eps_in_sqrt=False." if rule == "RMSprop" else _ADAGRAD_EPS,
            )
        case Setting.AMSGRAD if theirs and own:
            return _CauseWords(
                "Optax takes AMSGrad's maximum after the bias correction, and PyTorch before it",
                "No argument of optax.amsgrad does exactly that, so it takes a transformation of your own.",
            )
        case Setting.AMSGRAD:
            fix = "optax.amsgrad comes closest, but takes its maximum after the bias correction, and PyTorch before it."
            return _CauseWords(f"{_only(theirs)} uses AMSGrad", fix if theirs else "Use optax.adam or optax.adamw.")
        case Setting.DAMPENING:
            return _CauseWords(
                f"PyTorch dampens the momentum by {_shown(theirs)}, and Optax doesn't",
                "optax.sgd has no dampening. Put an optax.scale_by_schedule before it that gives 1 for the first step, "
                f"and then {_shown(1 - theirs)}.",
            )
        case Setting.RATE_IN_MOMENTUM:
            return _CauseWords(
                "Optax applies the changing learning rate before the momentum, and PyTorch after it",
                "Chain optax.trace first and optax.scale_by_learning_rate last, in place of the momentum argument.",
            )
        case Setting.WEIGHT_DECAY:
            cause = f"The weight decay is {_shown(own)} in Optax and {_shown(theirs)} in PyTorch"
            if is_for_some and not theirs:
                return _CauseWords(cause, f"Leave {leaves} out of the weight decay, with its mask argument.")
            if not own:
                mask = f", with a mask that includes {leaves}" if is_for_some else ""
                how = f"weight_decay={_shown(theirs)} to optax.adamw"
                if rule != "AdamW":
                    how = f"the gradients through optax.add_decayed_weights({_shown(theirs)}) first"
                return _CauseWords(cause, f"Pass {how}{mask}.")
            return _CauseWords(cause, f"Pass weight_decay={_shown(theirs)}{f' for {leaves}' if is_for_some else ''}.")
        case Setting.DECOUPLED:
            decouples, couples = ("PyTorch", "Optax") if theirs else ("Optax", "PyTorch")
            fix = "Chain optax.add_decayed_weights before an optimizer that has no decay of its own."
            return _CauseWords(
                f"{decouples} decouples the weight decay, and {couples} adds it to the gradient",
                "Use optax.adamw, in place of optax.add_decayed_weights before the optimizer." if theirs else fix,
            )
        case Setting.MAXIMIZE:
            return _CauseWords("Only PyTorch maximizes the loss", "Chain optax.scale(-1) first.")
        case Setting.CLIPPING:
            return _clipping_words(theirs, own)
        case Setting.UNCONJUGATED:
            return _CauseWords(
                "Optax gets JAX's complex gradients, which are the conjugates of PyTorch's, and doesn't conjugate them",
                "Chain optax.stateless(lambda grads, _: jax.tree.map(jnp.conj, grads)) first.",
            )
        case Setting.COMPLEX_MODULUS:
            return _CauseWords(
                "Optax scales a complex gradient by its modulus, and PyTorch scales each of its two parts by itself",
                "Wrap the optimizer in optax.contrib.split_real_and_imaginary.",
            )
        case Setting.ONE_BIAS:
            return _CauseWords(
                "PyTorch updates each of two biases, and Optax updates their sum only once",
                "Keep both biases in the port, or leave one of them out of PyTorch's optimizer.",
            )
        case Setting.OFFSET:
            return _CauseWords(
                "The port holds the weight with something added to it, so it decays towards another value",
                "Hold it as PyTorch does, or leave it out of the weight decay on both sides.",
            )
    assert setting is Setting.FROZEN
    if theirs:
        return _CauseWords(
            "Only Optax moves the weight. PyTorch skips one that has no gradient or isn't in its optimizer",
            f"Use optax.set_to_zero() for {leaves}, with optax.multi_transform.",
        )
    return _CauseWords("Only PyTorch moves the weight", f"Check the learning_rate, masks and labels for {leaves}.")


def _fix_for_parts(found: SettingDiffers) -> str:
    fix = f"Labels and masks apply to whole leaves, so split {listed(found.leaves)} into one leaf for each of PyTorch's"
    if found.setting in _RATES or (found.setting is Setting.FROZEN and found.in_torch):
        return f"{fix} weights, or end the chain by multiplying the update by an array with a factor for each part."
    return f"{fix} weights, and give each its own setting."


def _clipping_words(theirs: ClipSetting, own: ClipSetting) -> _CauseWords:
    if theirs.by == own.by == "norm" and math.isclose(theirs.limit, own.limit, rel_tol=1e-6):
        return _CauseWords(
            f"Both clip the gradients to a norm of {_shown(own.limit)}, but take that norm over other weights",
            "Clip the same weights on both sides. PyTorch's norm leaves out frozen weights: if there are any, set "
            "their gradients to zero before Optax clips.",
        )

    def does(clipping: ClipSetting) -> str:
        return {
            "nothing": "doesn't clip the gradients in these steps",
            "norm": f"clips the gradients to a global norm of {_shown(clipping.limit)}",
            "value": f"clips each entry of the gradients at {_shown(clipping.limit)}",
            "unknown": "changes the gradients in before_step",
        }[clipping.by]

    def call(clipping: ClipSetting) -> str:
        name = {"norm": "clip_by_global_norm", "value": "clip"}.get(clipping.by)
        return f"optax.{name}({_shown(clipping.limit)})" if name else "what before_step does"

    if theirs.by == "nothing":
        fix = "Take the clipping out of the chain. If your PyTorch loop clips too, pass that as before_step, and use "
        fix += "its limit."
    elif own.by == "nothing":  # the chain may have a limit that these gradients didn't reach
        fix = f"Start the chain with {call(theirs)}, in place of any other clipping."
    else:
        fix = f"Replace {call(own)} with {call(theirs)}."
    return _CauseWords(f"Optax {does(own)}, and PyTorch {does(theirs)}", fix)


def _stored(value: Any) -> Any:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(_stored, value))
    return number(value) if isinstance(value, float) else value


@to_finding.register
def steps_not_compared(found: StepsNotCompared) -> Finding:
    fix = {
        NOTHING_MOVED: "Compare more steps, with a learning rate and gradients that aren't 0.",
        MODELS_DIFFER: "See the notes of the other checks.",
    }.get(found.reason, "Use a learning rate and a batch with which PyTorch's steps are finite.")
    cause = f"{found.reason[0].upper()}{found.reason[1:]}."
    return Finding(Kind.UNVERIFIED, cause, fix, title="The optimizers could not be compared")


@to_finding.register
def steps_differ(found: StepsDiffer) -> Finding:
    sentences = [f"From the same weights and gradients, {difference_note(found)}."]
    fixes = []
    for each in sorted(found.causes, key=lambda each: not each.is_general)[:_SHOWN_CAUSES]:
        cause, fix = _words(each)
        if not each.is_general:
            start = cause[0] if cause.startswith(("Optax", "PyTorch")) else cause[0].lower()
            whose = listed(each.leaves)
            if each.parts:
                whose = f"only the part of {whose} that is PyTorch's {listed(each.parts)}"
                fix = fix if each.setting in _OF_THE_LAYOUT else _fix_for_parts(each)
            cause = f"For {whose}, {start}{cause[1:]}"
        sentences.append(f"{cause}.")
        fixes.append(fix)
    if len(found.causes) > _SHOWN_CAUSES:
        sentences.append(f"The finding's details have all {len(found.causes)} differences.")
    if any(each.setting is not Setting.FROZEN for each in found.causes):
        whose = "those leaves agree" if found.unexplained else "the two agree"
        sample = ", on a sample of the entries" if found.is_sampled else ""
        sentences.append(f"With PyTorch's update changed to match, {whose} in every step{sample}.")
    if found.steps < LEAST_STEPS:
        sentences.append("So few steps can't tell one cause from another.")
        fixes.append(f"Compare at least {LEAST_STEPS} steps.")
    elif found.unexplained:
        sentences.append(f"No setting that was tried explains the updates of {listed(found.unexplained)}.")
        fixes.append("Compare the two optimizers' formulas, and the order of the transformations in the chain.")
    finding = Finding(
        Kind.DIFFERS,
        " ".join(sentences),
        " ".join(dict.fromkeys(fixes)),
        title="The Optax optimizer takes other steps than PyTorch's",
        leaves=list(found.leaves),
    )
    finding.details = {
        "pattern": "optimizer",
        "gap": number(found.gap),
        "first_step": found.step,
        "confirmed": not found.unexplained,
        "located": False,
        "settings": [
            {
                "setting": each.setting.name.lower(),
                "reference": _stored(each.in_torch),
                "candidate": _stored(each.in_optax),
                "leaves": list(each.leaves),
                **({"parts": list(each.parts)} if each.parts else {}),
            }
            for each in found.causes
        ],
        "unexplained": list(found.unexplained),
    }
    return finding

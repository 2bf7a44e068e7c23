"""Messages for an Optax optimizer that takes other steps than the PyTorch optimizer it was ported from."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..enums import Kind
from ..evidence.optimizers import LEAST_STEPS, ClipSetting, Setting, SettingDiffers, StepsDiffer
from ..finding import Finding
from ..phrases import listed
from ..scalars import number
from .dispatch import to_finding

MODELS_DIFFER = "the models themselves differ, or could not be compared"
NOTHING_MOVED = "neither optimizer moved a weight in these steps"
_SHOWN_RATES, _SHOWN_CAUSES = 5, 8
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
    note = f"in 64 bits the largest relative gap is {gap:.1g}, over {_steps(steps)} of {_arrays(leaves)}"
    if without_clip_epsilon:
        note += ", without the 1e-6 that PyTorch adds to the norm when it clips"
    return f"{note}. Entries of {listed(left_out)} have no counterpart, and were left out" if left_out else note


def difference_note(found: StepsDiffer) -> str:
    how = f"differs by {_percent(found.gap)}" if math.isfinite(found.gap) else "is NaN or infinite only in Optax"
    return f"in step {found.step} of {found.steps} the update of {found.worst} {how}"


def non_finite_note(step: int) -> str:
    return f"PyTorch's gradients or updates are NaN or infinite in step {step}"


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count != 1)}"


def _arrays(count: int) -> str:
    return f"{count} array{'s' * (count != 1)}"


def _percent(gap: float) -> str:
    return f"{100 * gap:.0f}%" if gap >= 0.1 else f"{100 * gap:.2g}%"


def _shown(value: float | Sequence[float]) -> str:
    """A number, or one for each step."""
    if isinstance(value, Sequence):
        return ", ".join(map(_shown, value[:_SHOWN_RATES])) + ", ..." * (len(value) > _SHOWN_RATES)
    return f"{value + 0.0:.6g}"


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
            cause = f"The learning rate is in effect {_shown(own)} in Optax and {_shown(theirs)} in PyTorch"
            if own * theirs < 0:
                return _CauseWords(cause, f"End the chain with optax.scale_by_learning_rate({_shown(theirs)}).")
            return _CauseWords(cause, f"Use a learning_rate of {_shown(theirs)}{where}.")
        case Setting.SCHEDULE:
            first = next((i for i, pair in enumerate(zip(own, theirs)) if not math.isclose(*pair, rel_tol=1e-6)), 0)
            return _CauseWords(
                f"From step {first + 1}, the learning rates are in effect {_shown(own[first:])} in Optax and "
                f"{_shown(theirs[first:])} in PyTorch",
                "Pass a learning_rate that gives PyTorch's rates, and check what else in the chain scales the update.",
            )
        case Setting.SCHEDULE_AHEAD | Setting.SCHEDULE_BEHIND:
            where, sign = ("ahead", "-") if setting is Setting.SCHEDULE_AHEAD else ("behind", "+")
            return _CauseWords(
                f"Optax's schedule is one step {where}: its rates are {_shown(own)}, and PyTorch's {_shown(theirs)}",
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


def _clipping_words(theirs: ClipSetting, own: ClipSetting) -> _CauseWords:
    if theirs.by == own.by == "norm" and math.isclose(theirs.limit, own.limit, rel_tol=1e-6):
        return _CauseWords(
            f"Both clip the gradients to a norm of {_shown(own.limit)}, but take that norm over other weights",
            "Clip the same weights on both sides.",
        )

    def does(clipping: ClipSetting) -> str:
        return {
            "nothing": "doesn't clip the gradients",
            "norm": f"clips the gradients to a global norm of {_shown(clipping.limit)}",
            "value": f"clips each entry of the gradients at {_shown(clipping.limit)}",
            "unknown": "changes the gradients in before_step",
        }[clipping.by]

    fix = {
        "nothing": "Take the clipping out of the chain. If your PyTorch loop clips too, pass that as before_step.",
        "norm": f"Start the chain with optax.clip_by_global_norm({_shown(theirs.limit)}).",
        "value": f"Start the chain with optax.clip({_shown(theirs.limit)}).",
        "unknown": "Start the chain with what before_step does.",
    }[theirs.by]
    return _CauseWords(f"Optax {does(own)}, and PyTorch {does(theirs)}", fix)


def _stored(value: Any) -> Any:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(_stored, value))
    return number(value) if isinstance(value, float) else value


@to_finding.register
def steps_differ(found: StepsDiffer) -> Finding:
    sentences = [f"From the same weights and gradients, {difference_note(found)}."]
    fixes = []
    for each in sorted(found.causes, key=lambda each: not each.is_general)[:_SHOWN_CAUSES]:
        cause, fix = _words(each)
        if not each.is_general:
            start = cause[0] if cause.startswith(("Optax", "PyTorch")) else cause[0].lower()
            cause = f"For {listed(each.leaves)}, {start}{cause[1:]}"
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
            }
            for each in found.causes
        ],
        "unexplained": list(found.unexplained),
    }
    return finding

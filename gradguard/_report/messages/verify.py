"""The words of a `Verification`: its verdict, its reason and its notes."""

from collections.abc import Iterable, Sequence

from ..enums import Verdict
from ..evidence.verify import DeliberateChange, VerdictCode
from ..finding import Frame

_MEANINGS = {
    VerdictCode.RIGHT: (Verdict.RIGHT, ""),
    VerdictCode.DELIBERATE: (Verdict.DELIBERATE, "the derivative differs from the slope only through {deliberate}"),
    VerdictCode.SOLVER: (Verdict.INCONCLUSIVE, "the gap may come from an iterative solver's tolerance; tighten it"),
    VerdictCode.STOPPED: (
        Verdict.INCONCLUSIVE,
        "the gap may come from {deliberate}, which hides code that has no derivative",
    ),
    VerdictCode.NOISY: (
        Verdict.INCONCLUSIVE,
        "the differences do not settle: the function is too rough or too flat here",
    ),
    VerdictCode.EDGE: (
        Verdict.INCONCLUSIVE,
        "the point is on the edge of the domain: steps to one side are not finite, or a loop doesn't end there",
    ),
    VerdictCode.KINK: (Verdict.NOT_DIFFERENTIABLE, "a kink: the slopes to the left and to the right differ"),
    VerdictCode.JUMP: (
        Verdict.NOT_DIFFERENTIABLE,
        "the smallest steps change the value as much as larger ones, which may be a jump or chaos",
    ),
    VerdictCode.CHAOS: (
        Verdict.NOT_DIFFERENTIABLE,
        "the derivative changes entirely when the inputs move by a millionth, so differences can't test it",
    ),
    VerdictCode.NO_VALUE: (
        Verdict.INCONCLUSIVE,
        "the function's value is not finite (gg.explain says why), or a loop doesn't end in 64 bits",
    ),
    VerdictCode.INACCURATE: (
        Verdict.INACCURATE,
        "rounding spoils the derivative; gg.explain(fun, verify=True) names the line",
    ),
    VerdictCode.OTHER_VALUE: (
        Verdict.WRONG,
        "a custom rule returns another value than its function; gg.explain(fun, verify=True) names the line",
    ),
    VerdictCode.WRONG: (
        Verdict.WRONG,
        "the derivative differs from the slope; gg.explain(fun, verify=True) names the line",
    ),
    VerdictCode.NONFINITE: (Verdict.WRONG, "the derivative is NaN or infinite; gg.explain says why"),
}
_EXPLAIN_GRADIENT = "gg.explain with verify=True, on a loss that calls jax.grad(fun),"
_DELIBERATE_CHANGES = {
    DeliberateChange.STOP_GRADIENT: "stop_gradient",
    DeliberateChange.ONE_WAY_COLLECTIVE: "a rule with a collective in only one direction",
    DeliberateChange.SURROGATE: "a straight-through estimator or surrogate",
    DeliberateChange.ONLY_A_RULE: "the custom rule of a function that just copies or clips its operand",
}


def verdict_for(code: VerdictCode) -> Verdict:
    return _MEANINGS[code][0]


def reason_for(code: VerdictCode, deliberate: str, note: str, is_of_second_derivative: bool = False) -> str:
    """`deliberate` and `note` are from the two functions below."""
    reason = _MEANINGS[code][1].format(deliberate=deliberate)
    if is_of_second_derivative:  # `explain` checks only a first derivative, so it has to be given the gradient
        reason = "in the second derivative, " + reason.replace("gg.explain(fun, verify=True)", _EXPLAIN_GRADIENT)
    return "; ".join(filter(None, [reason, note]))


def deliberate_changes(changes: Iterable[tuple[DeliberateChange | str, Sequence[Frame], Sequence[Frame]]]) -> str:
    """Each comes with the user's frames and a library's: "stop_gradient at model.py:12, ..."."""
    phrases = []
    for change, frames, library_frames in changes:
        name = change if isinstance(change, str) else _DELIBERATE_CHANGES[change]
        if library_frames and change is DeliberateChange.STOP_GRADIENT:
            phrases.append(f"{name} in the library's {library_frames[0].function} ({library_frames[0].place})")
        else:
            phrases.append(f"{name} at {frames[0].place}" if frames else name)
    return ", ".join(dict.fromkeys(phrases))


def precision_note(primitive: str) -> str:
    return f"{primitive} can't be widened to 64 bits, so only errors above the uncertainty shown can be seen"

"""Messages for what `gg.monitor` sees over several records."""

import math

from ..enums import Kind, Severity
from ..evidence.monitor import (
    MAX_GROWTH,
    MAX_UPDATE_RATIO,
    MIN_SHARE,
    RECORDS_IN_A_ROW,
    FrozenLeaves,
    LastingProblem,
    LeafProblem,
)
from ..finding import Finding
from ..phrases import listed
from .dispatch import to_finding

_TITLES = {
    LeafProblem.NO_GRADIENT: "No gradient for {}",
    LeafProblem.LARGE_UPDATES: "Large updates of {}",
    LeafProblem.GROWN: "The gradient of {} has grown",
    LeafProblem.FADED: "The gradient of {} has faded",
}
_PROBLEMS = {
    LeafProblem.NO_GRADIENT: "has had no gradient",
    LeafProblem.LARGE_UPDATES: f"has moved by more than {MAX_UPDATE_RATIO:.0%} of its size a step",
    LeafProblem.GROWN: f"has had a gradient over {MAX_GROWTH:g} times that at the start",
    LeafProblem.FADED: f"has had under {MIN_SHARE:g} of the share of the gradient that it started with",
}


@to_finding.register
def lasting_problem(found: LastingProblem) -> Finding:
    title = _TITLES[found.problem].format(listed(found.leaves))
    cause = f"Up to step {found.step}, for {RECORDS_IN_A_ROW} records, {found.leaves[0]} {_PROBLEMS[found.problem]}."
    fix = "Call gg.explain on the loss at the current parameters."
    if grown := found.grown:
        names, factor = listed(grown.leaves), math.floor(grown.factor)
        cause += f" The values of {names} have grown to at least {factor} times their norm at step {grown.since}."
        fix = f"Look first at why the values of {names} grow, since that can change any leaf's gradient. {fix}"
    elif found.problem is LeafProblem.NO_GRADIENT:
        fix = "Unless a stop_gradient is meant to do that, call gg.explain on the loss at the current parameters."
    return Finding(found.problem.kind, cause, fix, Severity.WARNING, title, leaves=list(found.leaves))


@to_finding.register
def frozen_leaves(found: FrozenLeaves) -> Finding:
    title = f"{listed(found.leaves)} never moved"
    cause = f"From step {found.since} to {found.step}, {found.leaves[0]} has had a gradient, and no entry has changed"
    if small := found.too_small:
        cause += f". Its recorded updates were at most {small.ratio:.1e} of its norm, too small for {small.dtype}."
        fix = "Keep the parameters in a wider dtype and cast them inside the loss, or raise the learning rate."
    else:
        cause += ", while other leaves have moved."
        fix = (
            "Check the optimizer's labels, masks and learning rates. To freeze a leaf on purpose, pass it through "
            "jax.lax.stop_gradient in the loss."
        )
    return Finding(Kind.FROZEN, cause, fix, Severity.WARNING, title, leaves=list(found.leaves))

"""Messages for the leaves that `gg.monitor` sees die or drift."""

from ..enums import Severity
from ..evidence.monitor import MAX_GROWTH, MAX_UPDATE_RATIO, MIN_SHARE, RECORDS_IN_A_ROW, LastingProblem, LeafProblem
from ..finding import Finding
from ..phrases import listed
from .dispatch import to_finding

_PROBLEMS = {
    LeafProblem.NO_GRADIENT: "has had no gradient",
    LeafProblem.LARGE_UPDATES: f"has moved by more than {MAX_UPDATE_RATIO:.0%} of its size a step",
    LeafProblem.GROWN: f"has had a gradient over {MAX_GROWTH:g} times that at the start",
    LeafProblem.FADED: f"has had under {MIN_SHARE:g} of the share of the gradient that it started with",
}


@to_finding.register
def lasting_problem(found: LastingProblem) -> Finding:
    title = f"{listed(found.leaves)} {'died' if found.problem is LeafProblem.NO_GRADIENT else 'drifted'}"
    cause = f"Up to step {found.step}, for {RECORDS_IN_A_ROW} records, {found.leaves[0]} {_PROBLEMS[found.problem]}."
    fix = "Call gg.explain on the loss at the current parameters."
    return Finding(found.problem.kind, cause, fix, Severity.WARNING, title, leaves=list(found.leaves))

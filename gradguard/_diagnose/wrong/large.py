"""Finding a wrong rule in a large model without verifying all of it.

One run of such a model in 64 bits takes seconds, and the verifier needs hundreds to narrow a gap down to an entry. But
a rule can be tested by itself, and a few runs then show whether the loss's gradient suffers from it.
"""

from ..._jaxpr.interpreter import no_rule
from ..._replay.run import Run
from ..._report.evidence.wrong import NotConfirmed, WrongGradient
from ..fixes.slopes.differences import STEPS, Differences, affordable
from .blame import mistaken_rules

_NOT_TESTED = "the model is large, so its verification stopped at the wrong rule. Verify it again once that is mended"


def decided_by_rules(run: Run) -> list[WrongGradient | NotConfirmed]:
    """The rules that make a run's gradient wrong, and a note on the leaves that they don't reach. It may be empty."""
    subject = run.replay.subject
    rules = mistaken_rules(subject.traced, subject.wrt)
    if not rules:
        return []
    differences, gradients = Differences(run, no_rule), run.gradients

    def is_confirmed(found: WrongGradient) -> bool:
        leaves = affordable(subject, [i for i, name in enumerate(subject.leaves) if name in found.leaves])
        slopes = differences.slopes(differences.inputs_of(run), [leaves, leaves], STEPS[0])
        return any(slope.refutes(gradients) for slope in slopes)

    confirmed = list(filter(is_confirmed, rules))
    reached = {name for found in confirmed for name in found.leaves}
    others = [name for name in subject.leaves if name not in reached]
    return [*confirmed, NotConfirmed(others, "not tested", _NOT_TESTED)] if confirmed and others else [*confirmed]

"""`gg.audit_step`: runs each check in turn within one time budget, and gathers their report."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ..._calls.derivative import check_function
from ..._calls.wrapping import wraps
from ..._checked.selection import Selection, Selector
from ..._delivery.budget import Budget
from ..._delivery.deadline import OutOfTime, begin_stage
from ..._diagnose.entry_points import report_within
from ..._diagnose.stages import Stages, note_failure, why_not
from ..._jaxpr.rewrite.side_effects import NotReplayable
from ..._report import Outcome, Report
from ..._report.enums import OutcomeStatus
from ..._report.evidence.step import StepNotFinite
from ..._report.evidence.unlocated import Unfinished
from ..._report.messages import describe
from ..._watch.watch import WatchedStep
from ..setup import CheckSkipped
from . import batch_split, frozen, keys, replicas, slope
from .context import Checked, StepUnderAudit
from .train_step import TrainStep

CHECKS: dict[str, Callable[[StepUnderAudit], Checked]] = {
    "replicas": replicas.replicas,
    "batch_split": batch_split.batch_split,
    "loss_slope": slope.loss_slope,
    "key_reuse": keys.key_reuse,
    "frozen_leaves": frozen.frozen_leaves,
}
OUT_OF_TIME = "the audit passed its time budget"


def audit_step(
    train_step: Callable[..., Any],
    *,
    loss: Callable[[Any], Any] | None = None,
    frozen: Selection = (),
    skip: Collection[str] = (),
) -> Callable[..., Report]:
    """Make a function that checks a train step for faults that leave it finite, with no reference to compare with.

    ```python
    def loss(w, x):
        return jnp.mean((x @ w - 1) ** 2)

    def train_step(w, x):
        losses, grads = jax.vmap(jax.value_and_grad(loss), (None, 0))(w, x.reshape(4, -1, 2))
        return w - 0.1 * grads.sum(0), losses.mean()   # a sum, and a mean

    report = gg.audit_step(train_step)(jnp.zeros(2), jnp.arange(16.0).reshape(8, 2) / 16)
    assert report.findings[0].details["factor"] == 4
    ```

    Args:
        train_step: Any step that `gg.watch` takes. Its state is each argument that it returns anew, and each NNX object.
        loss: Picks the loss from the step's result, as for `gg.watch`.
        frozen: Leaves that are meant not to move.
        skip: The names of checks to leave out, of `replicas`, `batch_split`, `loss_slope`, `key_reuse` and
            `frozen_leaves`.

    Returns:
        A function that takes the step's arguments and returns a `Report`, with an `Outcome` for each check. It needs
        concrete arrays, and neither changes nor donates them.
    """
    check_function(train_step)
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function that picks it from the step's result, but got {loss!r}.")
    skip, selector = names_to_skip(skip, CHECKS), Selector(frozen, "frozen")
    step = train_step.__wrapped__ if isinstance(train_step, WatchedStep) else train_step  # pyright: ignore[reportAttributeAccessIssue]

    @wraps(step)
    def audit_fun(*args: Any, **kwargs: Any) -> Report:
        return audit_call(TrainStep(step, loss, args, kwargs), selector, skip)

    return audit_fun


def names_to_skip(skip: Collection[str], checks: Mapping[str, Any]) -> Collection[str]:
    skip = [skip] if isinstance(skip, str) else skip
    if unknown := set(skip) - checks.keys():
        raise ValueError(f"There is no check named {', '.join(sorted(unknown))}. The checks are: {', '.join(checks)}.")
    return skip


def audit_call(step: TrainStep, frozen: Selector, skip: Collection[str] = (), repeated: Sequence[str] = ()) -> Report:
    """Run the checks on a traced step. `repeated` is as for `StepUnderAudit`."""
    if not step.state:
        raise TypeError(
            "The step returns none of its arguments anew and changes no NNX object, so it has no state to audit. "
            "Pass the function that takes the parameters and returns the new ones."
        )
    audited = StepUnderAudit(step, frozen.among(lambda: [leaf.name for leaf in step.state]), repeated)
    outcomes = {
        name: Outcome(name, OutcomeStatus.SKIPPED, "on request" if name in skip else OUT_OF_TIME) for name in CHECKS
    }

    def run_all(stages: Stages) -> None:
        stages.finite_is_known = True  # a report that is cut short needn't warn of NaN, which it wasn't asked about
        for name in CHECKS:
            if name not in skip:
                outcomes[name] = _run(name, audited, stages)

    report = report_within(Budget(step.traced.values), run_all)
    report.checks = list(outcomes.values())
    return report


def _run(name: str, audited: StepUnderAudit, stages: Stages) -> Outcome:
    findings = stages.report.findings
    try:
        begin_stage("taking the first steps")
        if not audited.first_steps.is_finite:
            findings[:] = [describe(StepNotFinite())]
            raise CheckSkipped("the step is not finite")
        begin_stage(f"running the check {name}")
        found, note = CHECKS[name](audited)
    except CheckSkipped as reason:
        return Outcome(name, OutcomeStatus.SKIPPED, str(reason))
    except OutOfTime:
        raise
    except Exception as error:  # one broken check must not cost the user the others
        note_failure(error)
        stage = "auditing the step" if isinstance(error, NotReplayable) else f"running the check {name}"
        if (finding := describe(Unfinished(stage, why_not(error), finite_is_known=True))) not in findings:
            findings.append(finding)
        return Outcome(name, OutcomeStatus.SKIPPED, why_not(error).removesuffix("."))
    if not found:
        return Outcome(name, OutcomeStatus.PASSED, note)
    new = list(map(describe, found))
    for finding in new:
        finding.details["check"] = name
    findings += new
    return Outcome(name, OutcomeStatus.FAILED, new[0].title)

"""The audit: every detector in turn, the cheapest first, into one report."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from .._calls.derivative import check_function
from .._checked.selection import Selection, Selector
from .._delivery.deadline import OutOfTime
from .._delivery.worker import log
from .._diagnose.pipeline import Options
from .._diagnose.reports import explained
from .._diagnose.stages import Stage, by_importance, note_failure, unfinished_stage, why_not
from .._replay.bounded import Runaway
from .._report import Finding, Outcome, Report
from .._report.evidence import Cancelled, Unfinished
from .._report.kinds import Kind, OutcomeStatus, Severity
from .._report.messages import describe, evidence_of
from . import leaks, lints, training
from .setup import NotRun, Setup, Skipped

Detector = Callable[[Setup], Finding | list[Finding] | str | None]

OUT_OF_TIME = "the audit passed its time budget"


def _require_finished(setup: Setup, findings: list[Finding]) -> None:
    """End a check that has found nothing, if one of these `unverified` findings says that it didn't run."""
    for finding in findings:
        if finding.severity == Severity.ERROR:
            setup._budget.deadline.begin(unfinished_stage(finding) or "")  # this raises if it was time that stopped it
            raise NotRun(finding)


def _diagnosed(kinds: Collection[Kind], stages: Collection[Stage]) -> Detector:
    """A check for some `kinds` of the findings that all such checks share. Those come from `stages`."""

    def detector(setup: Setup) -> list[Finding]:
        findings = setup._diagnosis.findings
        if Kind.NONFINITE not in kinds and any(finding.kind == Kind.NONFINITE for finding in findings):
            setup.skip("the gradient is not finite")
        # A bias before a normalisation has no effect, and is no reason to stop a run.
        if found := [f for f in findings if f.kind in kinds and not isinstance(evidence_of(f), Cancelled)]:
            return found
        stopped = [finding for finding in findings if finding.kind == Kind.UNVERIFIED]
        if stopped:
            setup._budget.deadline.begin(unfinished_stage(stopped[0]) or "")  # time may have run out in any stage
        _require_finished(setup, [f for f in stopped if unfinished_stage(f) in (Stage.REPLAYING, *stages)])
        return []

    return detector


def _correct_gradients(setup: Setup) -> list[Finding]:
    _diagnosed([], [])(setup)  # it ends this check if the gradient isn't finite, or the step can't be replayed
    findings = explained(setup._subject, Options(verify=True), setup._budget).findings
    found = [finding for finding in findings if finding.kind in (Kind.WRONG, Kind.INACCURATE, Kind.MISLEADING)]
    doubts = [finding for finding in findings if finding.kind == Kind.UNVERIFIED]
    if found:
        return found + [doubt for doubt in doubts if doubt.severity == Severity.ERROR]
    _require_finished(setup, doubts)
    if doubts:
        setup.skip(doubts[0].cause)
    return []


DETECTORS: dict[str, Detector] = {
    "shape_contract": lints.shape_contract,
    "double_softmax": lints.double_softmax,
    "key_reuse": lints.key_reuse,
    "eval_determinism": training.eval_determinism,
    "batch_independence": leaks.batch_independence,
    "causality": leaks.causality,
    "init_loss": training.init_loss,
    "logit_grad_scale": training.logit_grad_scale,
    "hidden_nan": lints.hidden_nan,
    "finite_gradients": _diagnosed([Kind.NONFINITE, Kind.CHECK, Kind.CLAMPED], [Stage.CHECKING, Stage.CLAMPED]),
    "unused_params": _diagnosed([Kind.ZERO], [Stage.MEASURING, Stage.ZERO]),
    "gradient_scale": _diagnosed([Kind.VANISHING, Kind.EXPLODING], [Stage.MEASURING, Stage.SCALE]),
    "grad_accumulation": training.grad_accumulation,
    "overfit_one_batch": training.overfit_one_batch,
    "correct_gradients": _correct_gradients,
}


def _run(name: str, detector: Detector, setup: Setup) -> tuple[Outcome, list[Finding]]:
    try:
        result = detector(setup)
    except Skipped as reason:
        return Outcome(name, OutcomeStatus.SKIPPED, str(reason)), []
    except NotRun as reason:
        reason.finding.details.setdefault("check", name)
        return Outcome(name, OutcomeStatus.SKIPPED, str(reason)), [reason.finding]
    except Runaway as error:
        finding = describe(Unfinished(f"running the check {name}", why_not(error), finite_is_known=True))
        finding.details["check"] = name
        return Outcome(name, OutcomeStatus.SKIPPED, why_not(error)), [finding]
    except OutOfTime:
        raise
    except Exception as error:  # one broken check must not cost the user the others
        if detector is DETECTORS.get(name):
            note_failure(error)
        log.debug("The check %s stopped", name, exc_info=error)
        result = Finding(
            Kind.AUDIT, f"It raised {type(error).__name__}: {error}", title=f"The check {name} could not run"
        )
    if isinstance(result, str):
        result = Finding(Kind.AUDIT, result, title=f"The check {name} failed")
    if not isinstance(result, Finding | list | None):
        raise TypeError(f"The detector {name} must return None, a cause as text, or a Finding, but gave {result!r}.")
    findings = [result] if isinstance(result, Finding) else result or []
    for finding in findings:
        finding.details["check"] = name
    if not findings:
        return Outcome(name, OutcomeStatus.PASSED), []
    return Outcome(name, OutcomeStatus.FAILED, findings[0].title or findings[0].cause), findings


def _run_all(detectors: Mapping[str, Detector], skip: Collection[str], setup: Setup) -> Report:
    """The checks share one time budget. Those that it leaves no time for are skipped, and a finding says so."""
    report, late = Report(), None
    for name, detector in detectors.items():
        outcome, findings = Outcome(name, OutcomeStatus.SKIPPED, "on request" if name in skip else OUT_OF_TIME), []
        if name not in skip and late is None:
            try:
                setup._budget.deadline.begin(name)
                outcome, findings = _run(name, detector, setup)
            except OutOfTime:
                late = OutOfTime(f"running the check {name}")
        report.checks.append(outcome)
        # One failed stage may have stopped several checks.
        report.findings += [new for new in findings if not any(new is old for old in report.findings)]
    if late:
        unchecked = Outcome("finite_gradients", OutcomeStatus.SKIPPED, OUT_OF_TIME) in report.checks
        report.findings.append(describe(Unfinished(late.stage, why_not(late), finite_is_known=not unchecked)))
    report.findings = by_importance(report.findings)
    return report


def audit(
    model: Any,
    loss: Callable[..., Any],
    batch: Any,
    *,
    key: jax.Array | None = None,
    has_aux: bool = False,
    logits: Callable[..., Any] | None = None,
    labels: Any = None,
    evaluate: Callable[..., Any] | None = None,
    train_step: Callable[..., Any] | None = None,
    init_state: Callable[..., Any] | None = None,
    causal: bool = False,
    frozen: Selection = (),
    detectors: Mapping[str, Detector] | None = None,
    skip: Collection[str] = (),
) -> Report:
    """Check a model before training it. `report.checks` says of each check whether it passed, failed or was skipped.

    ```python
    def loss(w, batch):
        return jnp.mean((batch["x"] @ w - batch["y"]) ** 2)   # (4, 1) against (4,)

    batch = {"x": jnp.eye(4), "y": jnp.arange(4.0)}
    report = gg.audit(jnp.ones((4, 1)), loss, batch, skip=["overfit_one_batch", "correct_gradients"])
    assert report.findings[0].details["check"] == "shape_contract"
    ```

    Args:
        model: Parameters in any pytree, or an Equinox or Flax model. It is not changed.
        loss: `loss(model, batch)`. Like the other functions, it gets a key too if it has a parameter for one.
        batch: Any pytree, with the examples along the first axis.
        key: The key for those functions.
        has_aux: Whether the loss returns `(loss, aux)`.
        logits: `logits(model, batch)`: a classifier's logits, just as the loss computes them.
        labels: Their targets, unless the batch has just one integer array of the right shape.
        evaluate: `evaluate(model, batch)`: the outputs for each example, as in evaluation.
        train_step: `train_step(optimizer, model, state, batch)`, which returns the new model and state first.
        init_state: `init_state(optimizer, model)`, if that state is more than the optimizer's.
        causal: Check that outputs of shape (batch, time, ...) don't depend on later inputs.
        frozen: Leaves that are meant to get no gradient.
        detectors: More checks by name. Each gets a `Setup`, and returns None, or a cause as text or as a `Finding`.
        skip: The names of checks to leave out.

    Returns:
        A `Report` with an `Outcome` for each check, in the order that they run. A check's findings have its name in
        `details["check"]`.
    """
    check_function(loss)
    every, skip = {**DETECTORS, **(detectors or {})}, [skip] if isinstance(skip, str) else skip
    if unknown := set(skip) - every.keys():
        raise ValueError(f"There is no check named {', '.join(sorted(unknown))}. The checks are: {', '.join(every)}.")
    key = jax.random.key(0) if key is None else key
    functions = logits, labels, evaluate, train_step, init_state
    selector = Selector(frozen, "frozen")
    setup = Setup(model, loss, batch, key, has_aux, *functions, causal, frozen=lambda name: False)
    setup.frozen = selector.among(lambda: setup._subject.leaves)
    if not setup._subject.wrt:
        raise TypeError("The model has no floating-point array to train.")
    return _run_all(every, skip, setup)

"""`gg.audit`: runs every detector in turn, the cheapest first, and gathers one report."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from .._calls.derivative import check_function
from .._checked.selection import Selection, Selector
from .._delivery.deadline import OutOfTime
from .._delivery.worker import log
from .._diagnose.stages import by_importance, note_failure, why_not
from .._replay.bounded import Runaway
from .._report import Finding, Outcome, Report
from .._report.enums import OutcomeStatus
from .._report.evidence.audit import DetectorCrashed, DetectorFailed
from .._report.evidence.place import Evidence
from .._report.evidence.unlocated import Unfinished
from .._report.messages import describe
from . import gradients, leaks, lints, training, untrained
from .cached_setup import CachedSetup
from .setup import CheckSkipped, Setup

Detector = Callable[[Setup], Finding | list[Finding] | str | None]  # one of the user's
_AnyDetector = Callable[[CachedSetup], Evidence | Finding | list[Finding] | str | None]

OUT_OF_TIME = "the audit passed its time budget"

DETECTORS: dict[str, _AnyDetector] = {
    "shape_contract": lints.shape_contract,
    "double_softmax": lints.double_softmax,
    "key_reuse": lints.key_reuse,
    "eval_determinism": untrained.eval_determinism,
    "batch_independence": leaks.batch_independence,
    "causality": leaks.causality,
    "init_loss": untrained.init_loss,
    "logit_grad_scale": untrained.logit_grad_scale,
    "hidden_nan": lints.hidden_nan,
    "finite_gradients": gradients.finite_gradients,
    "unused_params": gradients.unused_params,
    "gradient_scale": gradients.gradient_scale,
    "grad_accumulation": training.grad_accumulation,
    "overfit_one_batch": training.overfit_one_batch,
    "correct_gradients": gradients.correct_gradients,
}


def _run(name: str, detector: _AnyDetector, setup: CachedSetup) -> tuple[Outcome, list[Finding]]:
    try:
        result = detector(setup)
    except CheckSkipped as reason:
        return Outcome(name, OutcomeStatus.SKIPPED, str(reason)), []
    except gradients.DiagnosisFailed as reason:
        reason.finding.details.setdefault("check", name)  # it may have stopped an earlier check too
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
        result = DetectorCrashed(name, type(error).__name__, str(error))
    if isinstance(result, str):
        result = DetectorFailed(name, result)
    if isinstance(result, Evidence):
        result = describe(result)
    if not isinstance(result, Finding | list | None):
        raise TypeError(f"The detector {name} must return None, a cause as text, or a Finding, but gave {result!r}.")
    findings = [result] if isinstance(result, Finding) else result
    if not findings:
        return Outcome(name, OutcomeStatus.PASSED), []
    for finding in findings:
        finding.details["check"] = name
    return Outcome(name, OutcomeStatus.FAILED, findings[0].title or findings[0].cause), findings


def _run_all(detectors: Mapping[str, _AnyDetector], skip: Collection[str], setup: CachedSetup) -> Report:
    """The checks share one time budget. Those that it leaves no time for are skipped, and a finding says so."""
    report, late = Report(), None
    for name, detector in detectors.items():
        outcome, findings = Outcome(name, OutcomeStatus.SKIPPED, "on request" if name in skip else OUT_OF_TIME), []
        if name not in skip and late is None:
            try:
                setup.budget.deadline.begin(name)
                outcome, findings = _run(name, detector, setup)
            except OutOfTime:
                late = OutOfTime(f"running the check {name}")
        report.checks.append(outcome)
        # If a stage of the diagnosis has failed, several checks return the same finding.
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
    every: dict[str, _AnyDetector] = {**DETECTORS, **(detectors or {})}
    skip = [skip] if isinstance(skip, str) else skip
    if unknown := set(skip) - every.keys():
        raise ValueError(f"There is no check named {', '.join(sorted(unknown))}. The checks are: {', '.join(every)}.")
    key = jax.random.key(0) if key is None else key
    functions = logits, labels, evaluate, train_step, init_state
    selector = Selector(frozen, "frozen")
    setup = CachedSetup(model, loss, batch, key, has_aux, *functions, causal, frozen=lambda name: False)
    setup.frozen = selector.among(lambda: setup.subject.leaves)
    if not setup.subject.wrt:
        raise TypeError("The model has no floating-point array to train.")
    return _run_all(every, skip, setup)

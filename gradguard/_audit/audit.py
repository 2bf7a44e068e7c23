"""`gg.audit`: runs every detector in turn, the cheapest first, and gathers one report."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from .._calls.derivative import check_function
from .._checked.selection import Selection, Selector
from .._report import Finding, Report
from . import gradients, leaks, lints, training, untrained, whole_step
from .cached_setup import CachedSetup
from .running import CheckResult, names_to_skip, run_checks
from .setup import Setup

Detector = Callable[[Setup], Finding | list[Finding] | str | None]  # one of the user's
_AnyDetector = Callable[[CachedSetup], CheckResult]

DETECTORS: dict[str, _AnyDetector] = {
    "shape_contract": lints.shape_contract,
    "double_softmax": lints.double_softmax,
    "key_reuse": whole_step.key_reuse,
    "eval_determinism": untrained.eval_determinism,
    "batch_independence": leaks.batch_independence,
    "causality": leaks.causality,
    "init_loss": untrained.init_loss,
    "logit_grad_scale": untrained.logit_grad_scale,
    "hidden_nan": lints.hidden_nan,
    "finite_gradients": gradients.finite_gradients,
    "unused_params": gradients.unused_params,
    "gradient_scale": gradients.gradient_scale,
    "replicas": whole_step.replicas,
    "grad_accumulation": whole_step.grad_accumulation,
    "frozen_leaves": whole_step.frozen_leaves,
    "overfit_one_batch": training.overfit_one_batch,
    "correct_gradients": gradients.correct_gradients,
}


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
        train_step: `train_step(optimizer, model, state, batch)`, which returns the new model and state first. It gets
            the checks of `gg.audit_step`, with `loss` as its loss.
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
    skip = names_to_skip(skip, every)
    key = jax.random.key(0) if key is None else key
    functions = logits, labels, evaluate, train_step, init_state
    selector = Selector(frozen, "frozen")
    setup = CachedSetup(model, loss, batch, key, has_aux, *functions, causal, frozen=lambda name: False)
    setup.frozen = selector.among(lambda: setup.subject.leaves)
    if not setup.subject.wrt:
        raise TypeError("The model has no floating-point array to train.")
    checks = {name: functools.partial(detector, setup) for name, detector in every.items()}
    return run_checks(checks, skip, setup.budget, users=detectors or ())

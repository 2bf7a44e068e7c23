"""Detectors that run the checks of `gg.audit_step`, on a `train_step` that takes its optimizer and returns no loss."""

from .._report.evidence.audit import GradientCarriedOver, KeyReusedInLoop, KeyUsedTwice
from . import lints, training
from .cached_setup import CachedSetup
from .running import Checked
from .setup import CheckSkipped
from .step.audit_step import run_check


def key_reuse(setup: CachedSetup) -> KeyReusedInLoop | KeyUsedTwice | Checked:
    """The loss's jaxpr shows a key that is used twice. Only a run shows one that devices or microbatches share."""
    if found := lints.key_reuse(setup):
        return found
    if not setup.random_step.draws:
        return Checked([], "nothing is drawn")
    return run_check("key_reuse", setup.random_step, setup.budget)


def grad_accumulation(setup: CachedSetup) -> GradientCarriedOver | Checked:
    """The step's gradient is that of the loss on the whole batch, however it is split, and starts afresh each time."""
    notes = []
    try:
        if carried_over := training.gradient_carried_over(setup):
            return carried_over
    except CheckSkipped as reason:
        if setup.train_step is None:
            raise
        notes.append(f"Not checked for a gradient that Python carries over: {reason}")
    slope = run_check("loss_slope", setup.step_with_loss, setup.budget)
    try:
        split = run_check("batch_split", setup.step_with_loss, setup.budget)
    except CheckSkipped as reason:
        split = Checked([], f"Not checked with the examples dealt anew: {reason}")
    return Checked([*split.found, *slope.found], ". ".join([slope.note, split.note, *notes]))


def replicas(setup: CachedSetup) -> Checked:
    return run_check("replicas", setup.step_with_loss, setup.budget)


def frozen_leaves(setup: CachedSetup) -> Checked:
    return run_check("frozen_leaves", setup.step_with_loss, setup.budget)

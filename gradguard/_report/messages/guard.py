"""Messages for the steps that `gg.guard` has skipped."""

from ..enums import Kind, SkipReason
from ..evidence.guard import PARAMS, STATE, SkippedSteps
from ..finding import Finding
from ..phrases import listed
from .dispatch import to_finding

_FIX_GRADIENT = (
    "To get the guilty line, take the gradient with gg.checked_grad(loss, on_fault='warn'). If the guard is inside an "
    "accumulator such as optax.MultiSteps, put it around that instead, or one bad batch spoils all later steps."
)
_FIX_SPIKE = "Look at the batches of these steps. If the new size is right, raise spike= or max_skips=."
_FIX_PARAMETERS = "Lower the learning rate, clip with max_norm=, or keep the parameters in a wider dtype."
_FIX_OPTIMIZER = "Look at the optimizer's schedule and its epsilon, and clip a huge gradient with max_norm=."
_FIX_BAD_PARAMETER = (
    "If {name} is meant to be infinite, leave it out of weight decay and whatever else reads the parameters, with "
    "mask= or optax.masked. Otherwise restore it from a checkpoint in which it is finite."
)
_FIX_BAD_STATE = "Restore the optimizer's state from a checkpoint in which {name} is finite, or start it anew."
_FIND_LINE = "To get the guilty line, call gg.explain(inner.update, argnums=None)(grads, state.inner, params)."


@to_finding.register
def skipped_steps(found: SkippedSteps) -> Finding:
    finding = _optimizer_fault(found) if found.reason == SkipReason.OVERFLOWED else _bad_gradient(found)
    if found.count == 1:
        finding.title = "A step was skipped"
        opening = f"The guard skipped it, since {found.reason}. So the parameters are unharmed."
    else:
        finding.title = f"{found.count} steps in a row were skipped"
        opening = f"The guard skipped them all, so the parameters are unharmed. In the last, {found.reason}."
    finding.cause = f"{opening} {finding.cause}".strip()
    finding.frames = finding.frames or list(found.callers)
    finding.batch_index = [*found.vmap_index, *finding.batch_index]
    return finding


def _bad_gradient(found: SkippedSteps) -> Finding:
    cause = f"Affected: {listed(found.leaves)}." if found.leaves else ""
    fix = _FIX_SPIKE if found.reason == SkipReason.SPIKED else _FIX_GRADIENT
    return Finding(Kind.SKIPPED, cause, fix, leaves=list(found.leaves))


def _optimizer_fault(found: SkippedSteps) -> Finding:
    # A parameter is non-finite wherever its update is, so parameters are named only if nothing else is wrong.
    bad = [name for name in found.leaves if not name.startswith(PARAMS)]
    if found.leaves and not bad:
        cause = f"The gradient and the update were finite, but adding the update would overflow {listed(found.leaves)}."
        return Finding(Kind.SKIPPED, cause, _FIX_PARAMETERS, leaves=list(found.leaves))

    cause = "The gradient was finite, so the fault is in the optimizer."
    if bad:
        cause = f"The gradient was finite, but the optimizer made a NaN or an infinity in {listed(bad)}."
    if found.located is None:
        return Finding(Kind.SKIPPED, cause, f"{_FIX_OPTIMIZER} {_FIND_LINE}", leaves=bad)

    finding = to_finding(found.located)
    finding.kind, finding.leaves, finding.frames = Kind.SKIPPED, bad, list(found.located_frames)
    finding.cause = f"{cause} {finding.cause}"
    # An optimizer's step has neither a forward pass nor layers.
    finding.phase = None
    finding.details.pop("layer", None)
    bad_input = finding.input or ""
    if bad_input.startswith(PARAMS):
        finding.fix = _FIX_BAD_PARAMETER.format(name=bad_input)
    elif bad_input.startswith(STATE):
        finding.fix = _FIX_BAD_STATE.format(name=bad_input)
    elif found.located.proof is None:  # an operation's own advice beats the general one only if it has been tried
        finding.fix = _FIX_OPTIMIZER
    return finding

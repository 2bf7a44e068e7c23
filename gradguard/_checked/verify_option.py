"""The `verify=` option of `checked_grad`: comparing the gradient with finite differences, at every step or at some."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .._calls.call import TracedCall
from .._calls.derivative import DifferentiatedCall
from .._calls.operation_log import OperationLog
from .._calls.subject import Subject
from .._delivery.output import warn
from .._jax.arrays import is_traced
from .._jax.meshes import manual_axes
from .._jax.named_axes import free_axis_names
from .._jax.placement import expects_accelerator
from .._jaxpr.rewrite import keeping
from .._jaxpr.rewrite.one_device import uses_mesh
from .._jaxpr.rewrite.side_effects import NotReplayable
from .._replay.unsharded import with_axis_names
from .._report.evidence.verify import VerdictCode
from .._settings import settings
from .._verify.result import Verification
from .._verify.verdicts import verify_gradients, verify_traced
from .recording import Recording, StagedRecording


def is_picked(loss: Any, grads: list[Any], share: float) -> Any:
    """Whether this step is one of the `share` that are verified.

    There is no state to count steps in, so a hash of the loss and the gradient decides.
    """
    numbers = jnp.stack([jnp.sum(x).real.astype(jnp.float32) for x in lax.stop_gradient([loss, grads[0]])])
    if axes := tuple(manual_axes()):  # all shards must pick the same steps, since they verify them together
        numbers = lax.psum(numbers, axes)
    key = jax.random.wrap_key_data(lax.bitcast_convert_type(numbers, jnp.uint32), impl="threefry2x32")
    return jax.random.uniform(key) < share


def _is_refuted(result: Verification) -> Any:
    return (
        (result.code == VerdictCode.WRONG)
        | (result.code == VerdictCode.OTHER_VALUE)
        | (result.code == VerdictCode.INACCURATE)
    )


def _refuse_numpy_rules(log: OperationLog | None) -> None:
    """Finite differences run the function at other inputs, where what NumPy has computed in an eager call is stale."""
    if log and not log.holds_at_other_inputs:
        raise NotReplayable("a custom function computes with NumPy, which a replay can't do")


def verify_in_step(
    recording: Recording, wrt: DifferentiatedCall, loss: Any, grads: list[Any], share: float, has_callback: bool
) -> Any | None:
    """A flag that is true if this step is picked and its gradient is wrong or inaccurate.

    Returns None if that isn't computed in the step. If it `has_callback`, the host is then to verify the picked steps.
    """
    if _is_left_to_host(recording, share, has_callback):
        return None
    try:
        _refuse_numpy_rules(recording.log)
        traced = recording.trace(recording.values)
        return _is_picked_and_wrong(traced, wrt.indices(traced), loss, grads, share)
    except Exception as error:  # a check that can't be made must not stop training
        from .._diagnose.stages import note_failure, why_not  # a healthy process never imports the diagnosis

        note_failure(error)
        if not has_callback:
            warn(f"verify= checks nothing here: {why_not(error)}")
        return None


def _is_picked_and_wrong(traced: TracedCall, indices: Sequence[int], loss: Any, grads: list[Any], share: float) -> Any:
    def is_wrong() -> Any:
        result, _ = verify_gradients(traced, indices, grads)  # None means that rounding spoils the gradient
        return jnp.bool_(True) if result is None else _is_refuted(result)

    if share >= 1:
        return is_wrong()
    picked = is_picked(loss, grads, share)
    if is_traced([picked]):
        # Under vmap a `cond` would run for every lane at every step. A loop runs only while some lane is picked.
        once = lambda _: (jnp.bool_(False), is_wrong())
        return lax.while_loop(lambda state: state[0], once, (picked, jnp.bool_(False)))[1]
    return is_wrong() if picked else jnp.bool_(False)


def _has_side_effects(jaxpr: core.Jaxpr) -> bool:
    """A `gg.check` doesn't count. Nor does the effect by which JAX notes each axis name that a collective uses."""
    return len(set(jaxpr.effects) - {keeping.EFFECT}) > len(free_axis_names(jaxpr))


def _is_left_to_host(recording: Recording, share: float, has_callback: bool) -> bool:
    """Whether to send the picked steps to the host and verify them from there.

    Warns if that would be better, but can't be.

    On an accelerator, a 64-bit run inside the step would reserve its memory in every step, and make each step wait.
    """
    if share >= 1 or not isinstance(recording, StagedRecording) or not expects_accelerator():
        return False
    size = sum(x.size * x.dtype.itemsize for x in (jax.typeof(recording.values[i]) for i in recording.sent))
    size *= math.prod(manual_axes().values())
    if not has_callback:
        reason = "on_fault='status' sends nothing to the host"
    elif not recording.pure or _has_side_effects(recording.traced.jaxpr):
        reason = "the loss has side effects"
    elif jax.process_count() > 1:
        reason = "the loss runs in several processes"
    elif size > settings.max_host_bytes:
        reason = "the arguments are above max_host_bytes"
    else:
        return True
    warn(
        f"verify= runs inside the step, since {reason}. So every step waits for the host, and reserves the memory of a "
        "64-bit run. To avoid that, call gg.verify_grad now and then instead."
    )
    return False


def host_verifier() -> Callable[[Subject], bool]:
    """Return a test of whether a step's gradient is wrong. It is compiled once, so all steps must be of one program."""
    compiled: list[Callable[..., Any]] = []

    def is_wrong(subject: Subject) -> bool:
        from .._replay.meshes import unsharded  # a process whose steps are never picked needs no replays

        _refuse_numpy_rules(subject.traced.log)
        axes = {}
        if subject.manual_axes or uses_mesh(subject.traced.jaxpr):
            # Training goes on meanwhile, and a second program with collectives could deadlock with it.
            subject, _, axes = unsharded(subject)
        if not compiled:
            blank, wrt = subject.traced.on(()), subject.wrt
            compiled.append(jax.jit(lambda values: _is_refuted(verify_traced(blank.on(values), wrt, exhaustive=False))))
        return bool(with_axis_names(axes, lambda: compiled[0](subject.traced.values)))

    return is_wrong

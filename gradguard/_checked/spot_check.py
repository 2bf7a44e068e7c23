"""`verify=` of a checked gradient: a comparison with finite differences, at every step or at some."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._calls.call import Traced
from .._calls.subject import Subject
from .._delivery.output import warn
from .._jax.arrays import is_traced
from .._jax.meshes import manual_axes
from .._jax.placement import expects_accelerator
from .._jaxpr.rewrite import keeping
from .._jaxpr.rewrite.local import NotReplayable, uses_mesh
from .._replay.unsharded import with_axis_names
from .._settings import settings
from .._verify import Code, Verification, verify_gradients, verify_traced
from .recording import Recording, Staged

USES_NUMPY = "a custom function computes with NumPy, which a replay can't do"


def is_picked(loss: Any, grads: list[Any], share: float) -> Any:
    """Whether this step is one of the `share` that are verified. With no counter, a hash of its numbers decides."""
    numbers = jnp.stack([jnp.sum(x).real.astype(jnp.float32) for x in lax.stop_gradient([loss, grads[0]])])
    if axes := tuple(manual_axes()):  # all shards must pick the same steps, since they verify them together
        numbers = lax.psum(numbers, axes)
    key = jax.random.wrap_key_data(lax.bitcast_convert_type(numbers, jnp.uint32), impl="threefry2x32")
    return jax.random.uniform(key) < share


def _is_refuted(result: Verification) -> Any:
    return (result.code == Code.WRONG) | (result.code == Code.OTHER_VALUE) | (result.code == Code.INACCURATE)


def is_found_wrong(traced: Traced, indices: Sequence[int], loss: Any, grads: list[Any], share: float) -> Any:
    """Whether this step is picked and its gradient is wrong or inaccurate, worked out as part of the step."""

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


def give_up_in_step(error: Exception, has_callback: bool) -> bool:
    """For a step that can't hold its verification. Returns whether the host is to try, and to report if it can't."""
    from .._diagnose.stages import note_failure, why_not  # a healthy process never imports the diagnosis

    note_failure(error)
    if not has_callback:
        warn(f"verify= checks nothing here: {why_not(error)}")
    return has_callback


def is_left_to_host(recording: Recording, share: float, has_callback: bool) -> bool:
    """Whether the steps that are picked are to be sent to the host, and verified from there.

    On an accelerator, a 64-bit run inside the step would reserve its memory in every step, and make each wait.
    """
    if share >= 1 or not isinstance(recording, Staged) or not expects_accelerator():
        return False
    size = sum(x.size * x.dtype.itemsize for x in (jax.typeof(recording.values[i]) for i in recording.sent))
    size *= math.prod(manual_axes().values())
    if not has_callback:
        reason = "on_fault='status' sends nothing to the host"
    elif not recording.pure or not all(
        hasattr(each, "name") or each is keeping.EFFECT for each in recording.traced.jaxpr.effects
    ):
        reason = "the loss has side effects"  # an effect with a name only says that a collective uses that axis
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
    """A test of whether a step's gradient is wrong. It is compiled once, so all steps must be of the same program."""
    compiled: list[Callable[..., Any]] = []

    def is_wrong(subject: Subject) -> bool:
        from .._replay.meshes import unsharded  # a process whose steps are never picked needs no replays

        if subject.traced.log and not subject.traced.log.holds_at_other_inputs:
            raise NotReplayable(USES_NUMPY)
        axes = {}
        if subject.manual_axes or uses_mesh(subject.traced.jaxpr):
            # Training goes on meanwhile, and a second program with collectives could deadlock with it.
            subject, _, axes = unsharded(subject)
        if not compiled:
            blank, wrt = subject.traced.on(()), subject.wrt
            compiled.append(jax.jit(lambda values: _is_refuted(verify_traced(blank.on(values), wrt, exhaustive=False))))
        return bool(with_axis_names(axes, lambda: compiled[0](subject.traced.values)))

    return is_wrong

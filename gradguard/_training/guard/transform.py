"""`gg.guard`: an optax transformation that skips bad steps."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._calls.names import leaf_names
from ..._delivery.channel import OnFault, channel, check_policy
from ..._device.detect import any_nonfinite, nonfinite_flags
from ..._device.tripwire import is_set, trip
from ..._jax.arrays import is_traced
from ..._jax.placement import expects_accelerator
from ..._report import SkipReason
from ..._safe.backward import clipping, global_norm
from ..._settings import settings
from ..wrapping import as_transformation, check_is_own, check_state, floats, is_float, max_over_shards
from .inner_step import InnerOutcome, InnerStep
from .skip_alarm import REASONS, VERSION, SkipAlarm, SkipStatus
from .skip_log import SkipCounts, SkipLog, SkipLogAlarm
from .step_results import results_of_step

if TYPE_CHECKING:
    import optax

WINDOW = 20  # `spike=` compares a gradient's norm with the median of this many earlier ones
WARM_UP = 5  # it does nothing until it has this many


class GuardState(NamedTuple):
    """The guard's state: plain arrays, and the inner optimizer's state.

    ```python
    optimizer = gg.guard(optax.adam(1e-3))
    state = optimizer.init(jnp.ones(3))
    _, state = optimizer.update(jnp.full(3, jnp.nan), state)
    assert state.steps == state.skipped == state.nonfinite == 1
    ```

    Attributes:
        version: The format of this state.
        steps: All calls of `update`.
        skipped: Those that were skipped: the sum of `nonfinite`, `overflowed` and `spiked`.
        in_a_row: The number skipped since the last good one.
        last_reason: 0 if the last step was taken; otherwise 1, 2 or 3, in the order of the three counts.
        nonfinite: The steps whose gradient was not finite.
        overflowed: The steps with a finite gradient whose update, new state or new parameters would not have
            been finite.
        spiked: The steps that were skipped only for their gradient's norm.
        norms: The most recent finite gradient norms, if spikes are watched. -1 marks an empty place.
        inner: The state of the wrapped optimizer.
    """

    version: jax.Array
    steps: jax.Array
    skipped: jax.Array
    in_a_row: jax.Array
    last_reason: jax.Array
    nonfinite: jax.Array
    overflowed: jax.Array
    spiked: jax.Array
    norms: jax.Array
    inner: Any

    @property
    def reason(self) -> SkipReason:
        """Why the last step was skipped, or `SkipReason.NONE`, which equals `""`. Read it outside `jit`.

        ```python
        optimizer = gg.guard(optax.adam(1e-3))
        state = optimizer.init(jnp.ones(3))
        _, state = optimizer.update(jnp.full(3, jnp.nan), state)
        if state.reason:
            print(f"Skipped, since {state.reason}.")
        ```
        """
        check_state(self.version, VERSION)
        if np.size(self.last_reason) != 1:
            raise ValueError(
                f"This state is a batch of shape {np.shape(self.last_reason)}, as vmap or pmap gives it, and each "
                "member has its own reason. For member i, read jax.tree.map(lambda x: x[i], state).reason."
            )
        return REASONS[int(np.squeeze(self.last_reason))]


# Pickles of a checkpoint then name the public path, which stays valid wherever the class is defined.
GuardState.__module__ = "gradguard"


def _on_floats(fun: Callable[[Any], Any], tree: Any) -> Any:
    return jax.tree.map(lambda leaf: fun(leaf) if is_float(leaf) else leaf, tree)


def _came_in_bad(grads: Any, is_nonfinite: jax.Array) -> jax.Array:
    """Whether the gradient itself was not finite, in a step where something `is_nonfinite`.

    On one CPU device this is in a branch, which spares a healthy step a pass over the gradients.
    """
    is_bad = lambda: max_over_shards(nonfinite_flags(floats(grads)).any)
    if not is_traced([is_nonfinite]):
        return jnp.asarray(is_bad() if is_nonfinite else False)
    if expects_accelerator() or jax.device_count() > 1:
        return is_bad()
    return lax.cond(is_nonfinite, is_bad, lambda: is_nonfinite)


def _spike(norms: jax.Array, norm: jax.Array, factor: float | jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether `norm` is a spike, and the recent `norms` with it added.

    The norms of skipped steps are added too, so a lasting change of scale moves the median within half a window.
    """
    filled = jnp.sum(norms >= 0)
    median = jnp.sort(norms)[WINDOW - 1 - filled // 2]
    history = jnp.where(jnp.isfinite(norm), jnp.concatenate([norms[1:], norm[None]]), norms)
    limit = jnp.asarray(factor, median.dtype) * median
    return (filled >= WARM_UP) & (median > 0) & (norm > limit), history


def guard(
    optimizer: "optax.GradientTransformation",
    *,
    max_norm: float | jax.Array | None = None,
    spike: float | jax.Array | None = None,
    max_skips: int | jax.Array = 25,
    on_fault: OnFault = "raise",
) -> "optax.GradientTransformationExtraArgs":
    """Wrap an optimizer so that a bad step costs one batch: its updates are zero, and the inner state stays as it was.

    A step is bad if its gradient, its update or the state that it would leave is not finite. If `update` is
    given the parameters, so is a step that would overflow them. The first skip is logged, and later their share.

    ```python
    optimizer = gg.guard(optax.adam(1e-3), max_norm=1.0, spike=10)
    state = optimizer.init(jnp.ones(3))
    updates, state = optimizer.update(jnp.full(3, jnp.nan), state)
    assert state.skipped == 1 and not updates.any()
    ```

    Args:
        optimizer: Any optax transformation. Put the guard around all of it, `MultiSteps` too, and a monitor around
            the guard.
        max_norm: Clip the gradient to this global norm first. Unlike optax's clipping, this can't overflow.
        spike: Also skip a step whose norm is over this many times the median of the last 20. It starts after 5
            steps.
        max_skips: This many skips in a row are a fault. The guard goes on skipping whatever `on_fault` does.
        on_fault: As for `checked_grad`. `"status"` compiles no callback: read the `GuardState` instead.

    Returns:
        An optax transformation whose state is a `GuardState`. It passes extra arguments on to `optimizer`.
    """
    import optax

    check_policy(on_fault)
    for name, value, least in (("max_norm", max_norm, 0), ("spike", spike, 1), ("max_skips", max_skips, 0)):
        # `optax.inject_hyperparams` passes arrays, which are traced under `jit`.
        if value is not None and not is_traced([value]) and not np.all(np.asarray(value) > least):
            raise ValueError(f"{name} must be above {least}, but got {value!r}.")
    inner, to_user = as_transformation(optimizer), channel("guard", on_fault)
    log = SkipLog()

    def init(params: Any) -> GuardState:
        counts = {name: jnp.zeros((), jnp.int32) for name in GuardState._fields[1:-2]}
        version, norms = jnp.full((), VERSION, jnp.int32), jnp.full(WINDOW, -1.0, jnp.float32)
        return GuardState(version=version, norms=norms, inner=inner.init(params), **counts)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, GuardState]:
        check_is_own(state, GuardState._fields, "guard")
        check_state(state.version, VERSION)
        if settings.enabled:
            to_user.raise_pending()
        grads, leaves = updates, jax.tree.leaves(updates)
        spiked, norms = jnp.bool_(False), state.norms
        if spike is not None:
            spiked, norms = _spike(norms, max_over_shards(global_norm(floats(grads)).astype(jnp.float32)), spike)
        clip = None if max_norm is None else clipping(floats(grads), max_norm).apply

        def run_inner() -> InnerOutcome:
            clipped = grads if clip is None else _on_floats(clip, grads)
            updates, new_state = inner.update(clipped, state.inner, params, **extra)
            return InnerOutcome(updates, new_state, results_of_step(grads, updates, params, new_state, state.inner))

        inner_step = InnerStep(run_inner, state.inner, lambda: is_set(state.in_a_row + 1 >= max_skips))
        is_nonfinite = max_over_shards(any_nonfinite([list(group.values()) for group in inner_step.outcome.results]))
        skip = is_nonfinite | spiked
        came_in = _came_in_bad(grads, is_nonfinite)
        # `reason` is an index into `REASONS`. It is computed with products, since older JAX can't select between two
        # constants under a `vmap` over a mesh axis.
        times = lambda flag, number: flag.astype(jnp.int32) * number
        reason = times(is_nonfinite, 2 - times(came_in, 1)) + times(~is_nonfinite & spiked, 3)
        count = lambda total, event: total + event.astype(jnp.int32)
        in_a_row = times(skip, state.in_a_row + 1)
        if settings.enabled and on_fault != "status":
            names = [name for name, leaf in zip(leaf_names(grads, "grads"), leaves) if is_float(leaf)]
            repeatable, inputs = inner_step.repeatable()
            payload = [*SkipStatus(state.version, in_a_row, reason), *lax.stop_gradient([*floats(grads), *inputs])]
            fault = (in_a_row >= max_skips) | (state.version > VERSION)
            (in_a_row, skip), _ = trip([in_a_row, skip], fault, payload, SkipAlarm(to_user, names, repeatable))
            counts = SkipCounts(state.steps + 1, count(state.skipped, skip), reason)
            (skip,), _ = trip([skip], skip & counts.is_due, counts, SkipLogAlarm(log))
        updates, stepped = inner_step.take_unless(skip)
        return updates, GuardState(
            version=state.version,
            steps=state.steps + 1,
            skipped=count(state.skipped, skip),
            in_a_row=in_a_row,
            last_reason=reason,
            nonfinite=count(state.nonfinite, reason == 1),
            overflowed=count(state.overflowed, reason == 2),
            spiked=count(state.spiked, reason == 3),
            norms=norms,
            inner=stepped,
        )

    return optax.GradientTransformationExtraArgs(init, update)

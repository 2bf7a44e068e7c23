"""An optax transformation that skips bad steps."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._program import compat, source
from .._program.calls import is_traced, leaf_names
from .._program.entries import first_failure
from .._program.graph import is_inexact
from .._report import Finding, Kind, Report, SkipReason, check_version
from .._report.phrases import listed
from .._runtime import delivery
from .._runtime.alarm import Alarm, Levels
from .._runtime.delivery import OnFault
from .._runtime.detect import any_nonfinite, marks
from .._runtime.faults import PlainFault
from .._runtime.placement import Placement, expects_accelerator
from .._runtime.transport import Receive
from .._runtime.tripwire import trip
from .._safe import global_norm
from .._safe.backward import clipping
from .._settings import settings
from .inner_step import InnerStep

if TYPE_CHECKING:
    import optax

VERSION = 1
WINDOW, WARM_UP = 20, 5
# `GuardState.last_reason` is an index into this, and is stored in checkpoints. So the order is fixed.
REASONS = (SkipReason.NONE, SkipReason.NONFINITE, SkipReason.OVERFLOWED, SkipReason.SPIKED)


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
        overflowed: The steps with a finite gradient whose update or new state would not have been finite.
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
        check_state(self, VERSION)
        return REASONS[int(self.last_reason)]


def check_state(state: Any, supported: int) -> None:
    """Refuse a state of a newer version. A traced version is unknown here, and is left to the step's tripwire."""
    if not is_traced([state.version]):
        with jax.ensure_compile_time_eval():  # a jitted function may close over its state
            check_version("This state", int(np.max(state.version)), supported)


def as_transformation(optimizer: Any) -> "optax.GradientTransformationExtraArgs":
    import optax

    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"Expected an optax optimizer, such as optax.adam(1e-3), but got {optimizer!r}.")
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)  # pyright: ignore[reportArgumentType]
    return optax.with_extra_args_support(optimizer)


class _SkipAlarm(Alarm):
    together = comes_first = True

    def __init__(self, channel: delivery.Channel, names: list[str]) -> None:
        self.channel, self.names, self._traceback = channel, names, source.current_traceback()
        self.may_raise, self.stops_loops = channel.policy != "warn", channel.policy == "raise"

    def prepares_early(self, payload: list[Any], levels: Levels, placement: Placement) -> bool:
        return True  # a flag for each gradient, which the guard has worked out anyway

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        lane, (version, count, reason, *grads) = first_failure(flag, payload, levels)

        def describe(received: Any) -> Report:
            version, lane, count, reason, marked = received
            check_version("This state", int(version), VERSION)
            cause = f"The guard skipped them all, so the parameters are unharmed. In the last, {REASONS[int(reason)]}."
            leaves = [name for name, found in zip(self.names, marked) if found]
            cause += f" Affected: {listed(leaves)}." * bool(leaves)
            fix = "To get the guilty line, take the gradient with gg.checked_grad(loss, on_fault='warn')."
            frames, lanes = source.user_frames([self._traceback]), np.asarray(lane).tolist()
            fields = {"title": f"{int(count)} steps in a row were skipped", "leaves": leaves, "batch_index": lanes}
            return Report([Finding(Kind.SKIPPED, cause, fix, frames=frames, **fields)])

        data = version, lane, count, reason, marks(grads).for_sending()
        line = "gradguard: a fault in the optimizer's guard." if placement.compiled else None
        return data, self.channel.receiver(lambda thunk: PlainFault(line, thunk, describe), placement)


def _is_float(leaf: Any) -> bool:
    """Outside `jit`, a leaf may be a Python number."""
    return is_inexact(leaf) or isinstance(leaf, float | complex)


def _floats(tree: Any) -> list[jax.Array]:
    return [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree) if _is_float(leaf)]


def _on_floats(fun: Callable[[Any], Any], tree: Any) -> Any:
    return jax.tree.map(lambda leaf: fun(leaf) if _is_float(leaf) else leaf, tree)


def _spoiled(grads: Any, updates: Any, new: Any, old: Any) -> jax.Array:
    """Whether anything that the step would leave behind is not finite."""
    import optax

    # MultiSteps takes in a huge gradient without harm, and then overflows at every attempt to apply it.
    accumulating = lambda node: isinstance(node, optax.MultiStepsState)
    held = [node.acc_grads for node in jax.tree.leaves(new, is_leaf=accumulating) if accumulating(node)]
    shapes = [x.shape for x in _floats(grads)]
    like_grads = lambda node: (
        jax.tree.structure(node) == jax.tree.structure(grads) and [x.shape for x in _floats(node)] == shapes
    )
    parts = [
        *zip(*(jax.tree.leaves(state, is_leaf=like_grads) for state in (new, old))),
        (grads, None),
        (updates, None),
    ]
    columns, rest = [], [jnp.square(x) for x in _floats(held)]
    for part, before in parts:
        per_parameter, arrays = like_grads(part), _floats(part)
        if before is not None:
            pairs = zip(jax.tree.leaves(part), jax.tree.leaves(before))
            earlier = [old_leaf for leaf, old_leaf in pairs if _is_float(leaf)]
            for i, old_leaf in enumerate(earlier):
                # A state may be infinite on purpose, as the best loss so far is at first. A moment never is, and
                # reading its old value would cost another pass over the memory.
                if not per_parameter or not arrays[i].ndim:
                    arrays[i] = jnp.where(jnp.isfinite(old_leaf), arrays[i], 0)
        if per_parameter:
            columns.append(arrays)
        else:
            rest += arrays
    # One pass for each parameter covers its gradient, its update and its moments.
    return any_nonfinite([*([x] for x in rest), *zip(*columns)])


def _came_in_bad(grads: Any, spoiled: jax.Array) -> jax.Array:
    """Whether the gradient of a spoiled step was itself not finite. A CPU saves that pass in a healthy step."""
    is_bad = lambda: _everywhere(marks(_floats(grads)).any)
    if not is_traced([spoiled]):
        return jnp.asarray(is_bad() if spoiled else False)
    return is_bad() if expects_accelerator() or jax.device_count() > 1 else lax.cond(spoiled, is_bad, lambda: spoiled)


def _spike(norms: jax.Array, norm: jax.Array, factor: float | jax.Array) -> tuple[jax.Array, jax.Array]:
    """Skipped norms enter the history too, so a lasting change of scale moves the median within half a window."""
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

    A step is bad if its gradient, its update or the state that it would leave is not finite.

    ```python
    optimizer = gg.guard(optax.adam(1e-3), max_norm=1.0, spike=10)
    state = optimizer.init(jnp.ones(3))
    updates, state = optimizer.update(jnp.full(3, jnp.nan), state)
    assert state.skipped == 1 and not updates.any()
    ```

    Args:
        optimizer: Any optax transformation. Put the guard outermost, around `MultiSteps` too.
        max_norm: Clip the gradient to this global norm first. Unlike optax's clipping, this can't overflow.
        spike: Also skip a step whose norm is over this many times the median of the last 20. It starts after 5
            steps.
        max_skips: This many skips in a row are a fault. The guard goes on skipping whatever `on_fault` does.
        on_fault: As for `checked_grad`. `"status"` compiles no callback: read the `GuardState` instead.

    Returns:
        An optax transformation whose state is a `GuardState`. It passes extra arguments on to `optimizer`.
    """
    import optax

    delivery.check_policy(on_fault)
    for name, value, least in (("max_norm", max_norm, 0), ("spike", spike, 1), ("max_skips", max_skips, 0)):
        # `optax.inject_hyperparams` passes arrays, which are traced under `jit`.
        if value is not None and not is_traced([value]) and not np.all(np.asarray(value) > least):
            raise ValueError(f"{name} must be above {least}, but got {value!r}.")
    inner, channel = as_transformation(optimizer), delivery.channel("guard", on_fault)

    def init(params: Any) -> GuardState:
        counts = {name: jnp.zeros((), jnp.int32) for name in GuardState._fields[1:-2]}
        version, norms = jnp.full((), VERSION, jnp.int32), jnp.full(WINDOW, -1.0, jnp.float32)
        return GuardState(version=version, norms=norms, inner=inner.init(params), **counts)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, GuardState]:
        check_state(state, VERSION)
        if settings.enabled:
            channel.raise_pending()
        grads, leaves = updates, jax.tree.leaves(updates)
        spiked, norms = jnp.bool_(False), state.norms
        if spike is not None:
            spiked, norms = _spike(norms, _everywhere(global_norm(_floats(grads)).astype(jnp.float32)), spike)
        clip = None if max_norm is None else clipping(_floats(grads), max_norm).apply

        def run_inner() -> tuple[Any, Any]:
            clipped = grads if clip is None else _on_floats(clip, grads)
            return inner.update(clipped, state.inner, params, **extra)

        inner_step = InnerStep(run_inner, state.inner)
        spoiled = _everywhere(_spoiled(grads, inner_step.updates, inner_step.new_state, state.inner))
        skip = spoiled | spiked
        came_in = _came_in_bad(grads, spoiled)
        reason = jnp.where(spoiled, jnp.where(came_in, 1, 2), jnp.where(spiked, 3, 0)).astype(jnp.int32)
        count = lambda total, event: total + event.astype(jnp.int32)
        in_a_row = jnp.where(skip, state.in_a_row + 1, 0)
        if settings.enabled and on_fault != "status":
            names = [name for name, leaf in zip(leaf_names(grads, "grads"), leaves) if _is_float(leaf)]
            payload = [state.version, in_a_row, reason, *lax.stop_gradient(_floats(grads))]
            fault = (in_a_row >= max_skips) | (state.version > VERSION)
            (in_a_row, skip), _ = trip([in_a_row, skip], fault, payload, _SkipAlarm(channel, names))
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


def _everywhere(x: jax.Array) -> jax.Array:
    """Inside `shard_map` or `pmap`, the largest value on any shard, so that all of them skip the same steps."""
    x, axes = jnp.asarray(x), tuple(compat.manual_axes())
    return lax.pmax(lax.stop_gradient(x).astype(jnp.float32), axes).astype(x.dtype) if axes else x

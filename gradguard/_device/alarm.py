"""`Alarm`, which says what a tripwire sends, and `PendingCall`, the form that a tripwire has while it is lowered."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._delivery.faults import Receive
from .._delivery.output import warn
from .._jax.config import allow_promotion
from .._jax.meshes import barrier, under_mesh, varying_axes
from .._jax.placement import Placement, has_backend
from .._jaxpr.entries import without_first_true
from .transport import send

# For each `vmap` around a tripwire, outermost first: the mapped axis of each array of the payload, or None.
Levels = tuple[tuple[int | None, ...], ...]
Prepare = Callable[[list[Any]], tuple[Any, Receive]]


class Alarm:
    """What a tripwire sends to the host when its flag is set, and who receives it.

    Each use of a tripwire has a subclass.

    Attributes:
        fault_filter: The `FaultFilter` of a check that `gradguard run` has added.
        message: That of a `gg.check`, and None for any other tripwire. An enclosing `checked` takes such a check over.
        has_user_check: Whether the flag includes a `gg.check`'s. The tripwire is then kept even if its results are
            unused.
        is_checked_outside: Whether this `gg.check` is inside `in_float64`, which has made it again outside.
        together: Inside a `shard_map`, whether all shards call the host when the flag is set in any of them.
        may_raise: Whether the function that receives the data may raise, to stop a loop.
        stops_loops: Whether a `while_loop` should be left if the flag is set in very many of its iterations.
        comes_first: Whether the step goes on to overwrite the arrays that are sent. It should then wait for the
            tripwire, or XLA would copy them. See `lowering/ordering.py`.
        precedes_an_error: Whether the flag goes on into a library's error, which must wait until the host has been
            called.
        is_sample: Whether the flag only picks steps to be verified. Then each step and each lane must be sent, and not
            just the first.
        can_wait: Whether the host can be called later, when the loops and calls around the tripwire have ended.
        series: A key that is equal for alarms of which a loop need only report the one that fails first, such as those
            of one function's value and gradient. They share the arrays that the loop keeps.
        period: None for a fault, of which a loop need only send the first and a count. For records, none of which may
            be lost, it is about the number of steps between two, or 1 if that isn't known.
    """

    fault_filter: Any = None
    message: str | None = None
    has_user_check = is_checked_outside = False
    together = False
    may_raise = False
    stops_loops = False
    comes_first = False
    precedes_an_error = False
    is_sample = False
    can_wait = True
    series: Hashable | None = None
    period: int | None = None

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        """Return the pytree to send and the function that receives it. This is traced, to run only if the flag is set.

        The receiver gets a function that returns the pytree. In a compiled program it runs inside the callback, so it
        must leave that function, and any other use of JAX, to another thread. Otherwise it can deadlock.

        Args:
            flag: The tripwire's flag, with a leading axis for each `vmap`.
            payload: The arrays that were given to `trip`.
            levels: How each `vmap` around the tripwire has mapped the payload.
            placement: Where the tripwire is in the program.
        """
        raise NotImplementedError

    def prepares_early(self, payload: list[Any], levels: Levels, placement: Placement) -> bool:
        """Whether to run `prepare` in every step on an accelerator, since that costs less than keeping the payload."""
        return False

    def is_needed(self) -> bool:
        """Whether the tripwire is to be part of the program that is being lowered."""
        return True

    def left_out(self, reason: str) -> None:
        """Tell the user that the tripwire is left out, since this program can't call Python."""
        if self.has_user_check:
            raise NotImplementedError(
                f"{reason}, so it can't hold a gg.check. Put gg.checked(..., on_fault='status') around the function, "
                "which returns the outcome as data, or leave all checks out with gg.configure(enabled=False)."
            )
        warn(f"{reason}, so its checks are left out. on_fault='status' keeps them.")


@dataclass(frozen=True, eq=False)
class CallSpec:
    """The static part of a `PendingCall`.

    Attributes:
        prepare: Takes the arrays that were kept, and returns the pytree to send and the function that receives it.
        iterations: If the arrays hold a loop's records, the most iterations that they can come from.
        shard_maps: The mesh and the axes of each `shard_map` that the call has been moved out of, outermost first. Its
            arrays have a leading dimension for each of these axes.
        parts: If several calls of one `Alarm.series` have been joined for a loop to carry, the spec of each, and the
            positions of its count and its arrays in `kept`.
    """

    alarm: Alarm
    placement: Placement
    prepare: Prepare
    iterations: int | None = None
    shard_maps: tuple[tuple[Any, tuple[Any, ...]], ...] = ()
    parts: tuple[tuple["CallSpec", list[int]], ...] = ()

    def on_shards(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `fun` in the `shard_map`s that the call has been moved out of, so that it sees one shard's arrays."""
        for mesh, axes in reversed(self.shard_maps):
            fun = _back_inside(fun, mesh, axes)
        return fun


def with_leading_dimensions(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda x: lax.expand_dims(x, range(count)), tree)


def _back_inside(fun: Callable[..., Any], mesh: Any, axes: tuple[Any, ...]) -> Callable[..., Any]:
    partition = jax.P(*axes)

    def mapped(*args: Any) -> Any:
        # Empty arrays are made anew inside. As an unused operand, one crashes the compiler of jax 0.11.2.
        leaves, tree = jax.tree.flatten(args)

        def shard(passed: list[Any]) -> Any:
            own = [
                jnp.zeros(leaf.shape[len(axes) :], leaf.dtype) if x is None else lax.squeeze(x, range(len(axes)))
                for x, leaf in zip(passed, leaves)
            ]
            return with_leading_dimensions(fun(*tree.unflatten(own)), len(axes))

        specs = {"in_specs": partition, "out_specs": partition}
        on_shards = jax.shard_map(shard, mesh=mesh, axis_names=set(axes), check_vma=False, **specs)
        return on_shards([leaf if leaf.size else None for leaf in leaves])

    return mapped


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PendingCall:
    """A call to the host that is to be made if `count` is above zero.

    It is a pytree, so a loop or a branch can return it, and the call can be made after that.

    Attributes:
        count: How many times the tripwire's flag was set.
        kept: The arrays that the call needs. The first is the flag, unless the alarm has prepared them already.
    """

    count: Any
    kept: list[Any]
    spec: CallSpec = dataclasses.field(metadata={"static": True})

    def is_due(self) -> jax.Array:
        return jnp.any(self.count > 0)

    def for_a_branch(self) -> "PendingCall":
        """The same call, with arrays that can safely be the operands of a conditional.

        XLA's GPU compiler leaves the shardings of the program's arguments on a conditional's operands, and then fails
        if one of those turns out to be unused. So they go through a barrier, whose results have no sharding yet.
        """
        return barrier(self) if self.spec.placement.on_accelerator else self

    def call_host(self) -> None:
        """Trace the call itself. The caller puts it in a branch that is taken only if it `is_due`."""
        spec = self.spec

        def call_once(count: Any, kept: list[Any]) -> None:
            data, receive = spec.prepare(kept)
            repeats = count if spec.placement.hoisted else np.int32(1)
            send(data, repeats, receive, spec.placement, spec.alarm.may_raise)

        def call(count: Any, kept: list[Any]) -> None:
            if not (spec.alarm.is_sample and jnp.ndim(kept[0])):
                return call_once(count, kept)

            # Each lane of a `vmap` that was picked is sent by itself.
            def first_lane(flag: jax.Array) -> jax.Array:
                call_once(count, [flag, *kept[1:]])
                return without_first_true(flag)

            lax.while_loop(jnp.any, first_lane, kept[0])

        def call_from_shard(count: Any, kept: list[Any]) -> None:
            lax.cond(count > 0, call, lambda *_: None, count, kept)

        with allow_promotion():
            if spec.shard_maps:
                spec.on_shards(call_from_shard)(self.count, self.kept)
            else:
                with under_mesh(spec.placement.mesh):
                    call(self.count, self.kept)

    def call_host_if_due(self) -> None:
        lax.cond(self.is_due(), self.for_a_branch().call_host, lambda: None)


def _in_any_shard(flag: Any, axes: Sequence[Any]) -> Any:
    # `pmax` raises if the flag varies along some of its axes and not along others. If it is typed as varying along
    # none, as under `check_vma=False`, all axes can be given.
    varying = [axis for axis in axes if axis in varying_axes(flag)]
    return lax.pmax(flag.astype(jnp.int32), tuple(varying or axes)) > 0


def pending_call(
    alarm: Alarm,
    flag: Any,
    payload: list[Any],
    restore: Callable[[list[Any]], list[Any]],
    levels: Levels,
    placement: Placement,
) -> PendingCall:
    """Trace the part of a tripwire that runs in every step. `restore` turns its operands back into the payload."""
    with allow_promotion():
        if placement.axes and alarm.together:
            flag = _in_any_shard(flag, [axis for axis, _ in placement.axes])
        count = jnp.any(flag).astype(jnp.int32)

        def prepare(kept: list[Any]) -> tuple[Any, Receive]:
            return alarm.prepare(kept[0], restore(kept[1:]), levels, placement)

        if not (placement.on_accelerator and alarm.prepares_early(payload, levels, placement)):
            return PendingCall(count, [flag, *payload], CallSpec(alarm, placement, prepare))
        data, receive = prepare([flag, *payload])
    leaves, tree = jax.tree.flatten(data)
    spec = CallSpec(alarm, placement, lambda kept: (tree.unflatten(kept), receive))
    return PendingCall(count, [jnp.asarray(leaf) for leaf in leaves], spec)


def can_call_host(alarm: Alarm, program: Placement) -> bool:
    """Whether the program that is being lowered gets this alarm's callback. Warns of what won't work there."""
    if not alarm.is_needed():
        return False
    if program.platform not in ("cpu", "cuda", "rocm", "oneapi", "tpu"):
        alarm.left_out(f"A program for {program.platform} can't call Python")
        return False
    if program.platform == "tpu" and not has_backend("cpu"):
        alarm.left_out("A program for a TPU can't call Python unless JAX_PLATFORMS includes cpu")
        return False
    if alarm.may_raise and program.spans_processes and not program.callback_can_raise:
        warn("On several TPU hosts a fault is logged, but can't stop the run. Call gg.wait() now and then, on all.")
    return True

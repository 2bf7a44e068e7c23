"""What a tripwire sends, and the call to the host that it is waiting to make."""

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
from .._jax.config import lenient
from .._jax.meshes import barrier, under_mesh, varying_axes
from .._jax.placement import Placement, has_backend
from .._jaxpr.entries import without_first_true
from .transport import send

Levels = tuple[tuple[int | None, ...], ...]  # for each vmap, outermost first: the mapped axis of each payload array
Prepare = Callable[[list[Any]], tuple[Any, Receive]]


class Alarm:
    """What a tripwire sends, and to whom.

    Attributes:
        screen: Set for a check that `gradguard run` has put there, which holds back some faults.
        message: Set for a user's check, which an enclosing `checked` takes over.
        is_users: Whether it stands for a `gg.check`. Then it is kept even if nothing uses the values that pass it.
        is_repeated: Whether such a check is inside `in_float64`, and is made again outside.
        together: Inside a `shard_map`, whether all shards act as one when any of their flags is set.
        may_raise: Whether the function that receives the data may raise, to stop a loop.
        stops_loops: Whether a `while_loop` in which it goes on failing should be ended.
        comes_first: Whether the step goes on to overwrite what it sends, so that its results should wait for it.
        precedes_an_error: Whether its flag goes on to end the program, and so must wait for it on any version of JAX.
        is_sample: Whether its flag only picks steps to look at. Then no step or lane can stand for another.
        can_wait: Whether the host can be told later, when the loops and calls around the tripwire have ended.
        series: The same for alarms of which a loop need only report the one that fails first, such as those of one
            function's value and gradient. They then share the copies that the loop keeps.
        period: For an alarm that sends records, none of which may be lost: about how many steps lie between two.
            It is 1 if that isn't known. None for a fault, of which a loop need only send the first and a count.
    """

    screen: Any = None
    message: str | None = None
    is_users = is_repeated = False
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
        """Traced on the device once the flag is set. Gives a pytree to send, and the function that receives it.

        That function gets a thunk for the pytree. In a compiled program it runs in the callback, so it must not call
        the thunk or use JAX: that can deadlock.
        """
        raise NotImplementedError

    def prepares_early(self, payload: list[Any], levels: Levels, placement: Placement) -> bool:
        """On an accelerator, whether running `prepare` in every step costs less than keeping the payload for later."""
        return False

    def is_needed(self) -> bool:
        """Asked as a program is lowered. If not, the tripwire is left out of it."""
        return True

    def left_out(self, reason: str) -> None:
        """Called instead of `prepare` where a program can't call Python."""
        if self.is_users:
            raise NotImplementedError(
                f"{reason}, so it can't hold a gg.check. Put gg.checked(..., on_fault='status') around the function, "
                "which returns the outcome as data, or leave all checks out with gg.configure(enabled=False)."
            )
        warn(f"{reason}, so its checks are left out. on_fault='status' keeps them.")


@dataclass(frozen=True, eq=False)
class Route:
    """The part of a pending call that is known when the program is traced.

    Attributes:
        prepare: From the arrays that were kept, gives a pytree to send and the function that receives it.
        iterations: For records that a loop has collected: the most iterations that they can come from.
        shard_maps: Those that the call has been taken out of, outermost first: the mesh and the axes of each. Its
            arrays have a leading dimension for each of these axes.
        parts: For the calls of one series while a loop carries them as one: the route of each, and the positions of
            its count and its arrays among those that are kept.
    """

    alarm: Alarm
    placement: Placement
    prepare: Prepare
    iterations: int | None = None
    shard_maps: tuple[tuple[Any, tuple[Any, ...]], ...] = ()
    parts: tuple[tuple["Route", list[int]], ...] = ()

    def on_shards(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        """`fun`, run on each shard of arrays that were taken out of a `shard_map`, as if they were still inside."""
        for mesh, axes in reversed(self.shard_maps):
            fun = _back_inside(fun, mesh, axes)
        return fun


def with_leading_dimensions(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda x: lax.expand_dims(x, range(count)), tree)


def _back_inside(fun: Callable[..., Any], mesh: Any, axes: tuple[Any, ...]) -> Callable[..., Any]:
    def shard(*args: Any) -> Any:
        own = jax.tree.map(lambda x: lax.squeeze(x, range(len(axes))), args)
        return with_leading_dimensions(fun(*own), len(axes))

    spec = jax.P(*axes)
    return jax.shard_map(shard, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=set(axes), check_vma=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pending:
    """A call to the host that may turn out to be needed. It is a pytree, so it can be returned from a sub-program.

    Attributes:
        count: How many times the tripwire's flag was set.
        kept: The arrays that the call needs.
    """

    count: Any
    kept: list[Any]
    route: Route = dataclasses.field(metadata={"static": True})

    def is_due(self) -> jax.Array:
        return jnp.any(self.count > 0)

    def for_a_branch(self) -> "Pending":
        """The same call, with arrays that a conditional can safely take.

        XLA's GPU compiler leaves the shardings of the program's arguments on a conditional's operands, and then fails
        if one of those turns out to be unused. What comes out of a barrier has no sharding yet.
        """
        return barrier(self) if self.route.placement.on_accelerator else self

    def call_host(self) -> None:
        """Trace the call, in a branch that is taken only if it is due."""
        route = self.route

        def call_once(count: Any, kept: list[Any]) -> None:
            data, receive = route.prepare(kept)
            send(
                data, count if route.placement.hoisted else np.int32(1), receive, route.placement, route.alarm.may_raise
            )

        def call(count: Any, kept: list[Any]) -> None:
            if not (route.alarm.is_sample and jnp.ndim(kept[0])):
                return call_once(count, kept)

            def first_lane(flag: jax.Array) -> jax.Array:
                call_once(count, [flag, *kept[1:]])
                return without_first_true(flag)

            lax.while_loop(jnp.any, first_lane, kept[0])

        def call_from_shard(count: Any, kept: list[Any]) -> None:
            lax.cond(count > 0, call, lambda *_: None, count, kept)

        with lenient():
            if route.shard_maps:
                route.on_shards(call_from_shard)(self.count, self.kept)
            else:
                with under_mesh(route.placement.mesh):
                    call(self.count, self.kept)

    def call_host_if_due(self) -> None:
        lax.cond(self.is_due(), self.for_a_branch().call_host, lambda: None)


def _in_any_shard(flag: Any, axes: Sequence[Any]) -> Any:
    # A collective refuses a mix of axes along which a value varies and others. Where none is known to, it takes all.
    varying = [axis for axis in axes if axis in varying_axes(flag)]
    return lax.pmax(flag.astype(jnp.int32), tuple(varying or axes)) > 0


def pending_call(
    alarm: Alarm,
    flag: Any,
    payload: list[Any],
    restore: Callable[[list[Any]], list[Any]],
    levels: Levels,
    placement: Placement,
) -> Pending:
    """Trace what a tripwire does in every step. `restore` turns its operands into the payload that `alarm` expects."""
    with lenient():
        if placement.axes and alarm.together:
            flag = _in_any_shard(flag, [axis for axis, _ in placement.axes])
        count = jnp.any(flag).astype(jnp.int32)

        def prepare(kept: list[Any]) -> tuple[Any, Receive]:
            return alarm.prepare(kept[0], restore(kept[1:]), levels, placement)

        if not (placement.on_accelerator and alarm.prepares_early(payload, levels, placement)):
            return Pending(count, [flag, *payload], Route(alarm, placement, prepare))
        data, receive = prepare([flag, *payload])
    leaves, tree = jax.tree.flatten(data)
    route = Route(alarm, placement, lambda kept: (tree.unflatten(kept), receive))
    return Pending(count, [jnp.asarray(leaf) for leaf in leaves], route)


def can_call_host(alarm: Alarm, program: Placement) -> bool:
    """Whether a program that is being lowered can sound an alarm. Whatever it won't be able to do is said now."""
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

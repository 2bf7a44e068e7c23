"""The alarm of a checked function: what its step sends to the host when it fails."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._delivery.channel import Channel
from .._delivery.faults import Receive
from .._device.alarm import Alarm, Levels
from .._device.transport import Bulk
from .._jax import pmap
from .._jax.arrays import is_inexact, is_key
from .._jax.config import TracingSettings, caches_compilations
from .._jax.placement import Placement, has_backend
from .._jaxpr.entries import first_failure
from .._settings import settings
from .._source import frames
from .step import Shipment, Signals, Step
from .step_fault import StepFault


class StepAlarm(Alarm):
    together = comes_first = True

    def __init__(self, channel: Channel, step: Step, signals: Signals) -> None:
        self.channel, self.step, self.may_raise = channel, step, channel.policy != "warn"
        self.screen, self.is_of_value = step.screen, bool(step.screen and step.names().outputs)
        self.is_users = signals.check is not None
        self.precedes_an_error = signals.raises is not None
        self.can_wait = not self.precedes_an_error
        self.series, self.is_sample = channel, step.confirm_wrong is not None
        self.stops_loops = channel.policy == "raise" and step.label is not None
        self._tree = jax.tree.structure(signals)
        self._arithmetic, self._mesh = TracingSettings.current(), jax.sharding.get_abstract_mesh()
        self._traceback = frames.current_traceback()

    def left_out(self, reason: str) -> None:
        if self.is_users or not self.screen:
            super().left_out(reason)

    def prepares_early(self, payload: list[Any], levels: Levels, placement: Placement) -> bool:
        """A loop must not keep a copy of arguments that won't be sent."""
        if not (placement.in_loop and placement.hoisted):
            return False
        size = _bytes_to_send(payload[self._tree.num_leaves :], placement)
        return _why_withheld(size, placement) is not None

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        lane, payload = first_failure(flag, payload, levels) if levels else (np.zeros(0, np.int32), payload)
        signals, arrays = self._tree.unflatten(payload[: self._tree.num_leaves]), payload[self._tree.num_leaves :]
        size = _bytes_to_send(arrays, placement)
        withheld = _why_withheld(size, placement)
        shipment = Shipment(
            step=self.step,
            axes=placement.axes,
            size=0 if withheld else size,
            withheld=withheld,
            shapes=[jnp.shape(x) for x in arrays],
            shardings=_shardings(arrays, placement),
            arithmetic=self._arithmetic,
            mesh=pmap.as_mesh(placement.pmap_axes) if placement.pmap_axes else self._mesh,
            devices=placement.local_devices,
            callers=frames.user_frames([self._traceback]),
        )
        data = {"lane": lane, "signals": signals, "arrays": [_first_nan(x) for x in arrays] if withheld else None}
        if self.screen and self._maps_the_state(levels):
            data["spares_lanes"] = ~jnp.all(flag)
        for axis, _ in reversed(placement.axes):
            data = jax.tree.map(lambda x, axis=axis: lax.all_gather(x, axis), data)
        if not withheld:
            data["arrays"] = Bulk(arrays) if placement.compiled else arrays
        hold = self.screen and self.screen.holder(self.channel.deliver, placement)
        return data, self.channel.receiver(lambda thunk: StepFault(shipment, thunk), placement, hold)

    def _maps_the_state(self, levels: Levels) -> bool:
        """Whether each lane of a `vmap` has parameters of its own, as in a sweep, and not just another example."""
        first = self._tree.num_leaves
        return any(self.step.state and all(dims[first + i] is not None for i in self.step.state) for dims in levels)


def _bytes_to_send(arrays: Sequence[Any], placement: Placement) -> int:
    shards = math.prod(size for _, size in placement.axes)
    return shards * sum(x.size * x.dtype.itemsize for x in arrays) if placement.compiled else 0


def _why_withheld(size: int, placement: Placement) -> str | None:
    """The reason that a step's arguments stay on the devices, if they do."""
    advice = "so it is not replayed on the host. Call gg.explain on the same arguments"
    if placement.spans_processes:
        return f"the step spans several processes, {advice}, in every process."
    if size > settings.max_host_bytes:
        return f"the step is above max_host_bytes, {advice}."
    return None


def _shardings(arrays: Sequence[Any], placement: Placement) -> list[Any]:
    """How each array is sharded, or None. On automatic axes only XLA knows, and fills this in as it compiles."""
    shardings: list[Any] = [None] * len(arrays)
    if placement.devices == 1 or placement.axes:
        return shardings

    devices = jax.devices(placement.platform) if has_backend(placement.platform) else []
    # Asking puts a pointer into the program, and so into its cache key. A TPU's compiler can't be asked at all.
    can_ask = not caches_compilations() and placement.platform != "tpu"

    def note(i: int) -> Callable[[Any], None]:
        return lambda sharding: shardings.__setitem__(i, sharding)

    for i, x in enumerate(arrays):
        if not jnp.ndim(x) or not x.size or is_key(x) or x.dtype == jax.dtypes.float0:
            continue
        typed = jax.typeof(x).sharding
        if typed.mesh.explicit_axes and not typed.mesh.auto_axes:
            # Any devices will do, since a shard is named by its place in the mesh.
            if len(devices) >= typed.mesh.size:
                grid = np.reshape(devices[: typed.mesh.size], typed.mesh.axis_sizes)
                shardings[i] = jax.NamedSharding(jax.sharding.Mesh(grid, typed.mesh.axis_names), typed.spec)
        elif can_ask:
            jax.debug.inspect_array_sharding(x, callback=note(i))
    return shardings


def _first_nan(x: Any) -> jax.Array:
    """The flat index of an array's first NaN, or -1."""
    if not is_inexact(x) or not x.size or x.size >= 2**31:
        return jnp.int32(-1)
    strides = np.cumprod([1, *x.shape[:0:-1]])[::-1]
    flat = sum(
        (lax.broadcasted_iota(jnp.int32, x.shape, d) * int(stride) for d, stride in zip(range(x.ndim), strides)),
        jnp.int32(0),
    )
    first = jnp.min(jnp.where(jnp.isnan(x), flat, x.size))
    return jnp.where(first == x.size, -1, first).astype(jnp.int32)

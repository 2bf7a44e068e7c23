"""What a checked function's step sends to the host when it fails, and the `Fault` that it becomes there."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._delivery.faults import Fault, IsKnown, Receive
from .._device.alarm import Alarm, Levels
from .._device.shards import gathered
from .._device.transport import Bulk
from .._jax import pmap
from .._jax.arrays import is_inexact, is_key
from .._jax.config import TracingSettings, caches_compilations
from .._jax.placement import Placement, has_backend
from .._jax.tracebacks import current_traceback
from .._jaxpr.entries import first_failure
from .._report import Finding, Report
from .._settings import settings
from .._source import frames
from .fault_info import SentData, StepInfo, TripwireInfo
from .flags import StepFlags

if TYPE_CHECKING:
    from .diagnose_step import FailedStep


class StepAlarm(Alarm):
    """Sends a failing step's flags and arguments. Its payload is the leaves of `flags`, followed by those arrays.

    Attributes:
        is_of_value: For `gradguard run`: whether it checks a function's outputs, and not its gradient.
    """

    together = comes_first = True

    def __init__(self, step: StepInfo, flags: StepFlags) -> None:
        self._step, self._channel = step, step.reporter.channel
        self.fault_filter, self.is_of_value = step.reporter.fault_filter, bool(step.names.outputs)
        self.may_raise = self._channel.policy != "warn"
        self.stops_loops = self._channel.policy == "raise" and step.reporter.label is not None
        self.has_user_check = flags.check is not None
        self.precedes_an_error = flags.raises is not None
        self.can_wait = not self.precedes_an_error
        self.series, self.is_sample = self._channel, step.confirm_wrong is not None
        self._flags_tree = jax.tree.structure(flags)
        self._tracing, self._mesh = TracingSettings.current(), jax.sharding.get_abstract_mesh()
        self._traceback = current_traceback()

    def left_out(self, reason: str) -> None:
        if self.has_user_check or not self.fault_filter:  # don't warn of a check that the user didn't ask for
            super().left_out(reason)

    def prepares_early(self, payload: list[Any], levels: Levels, placement: Placement) -> bool:
        """True if a loop would otherwise carry a copy of arguments that won't be sent."""
        if not (placement.in_loop and placement.hoisted):
            return False
        size = _bytes_to_send(payload[self._flags_tree.num_leaves :], placement)
        return _why_withheld(size, placement) is not None

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        # An empty NumPy array would become an unused operand of a `shard_map`, which crashes jax 0.11.2.
        lane, payload = first_failure(flag, payload, levels) if levels else (jnp.zeros(0, np.int32), payload)
        split = self._flags_tree.num_leaves
        flags, arrays = self._flags_tree.unflatten(payload[:split]), payload[split:]
        size = _bytes_to_send(arrays, placement)
        withheld = _why_withheld(size, placement)
        info = TripwireInfo(
            step=self._step,
            placement=placement,
            size=0 if withheld else size,
            withheld=withheld,
            shapes=[jnp.shape(x) for x in arrays],
            shardings=_shardings(arrays, placement),
            tracing=self._tracing,
            mesh=pmap.as_mesh(placement.pmap_axes) if placement.pmap_axes else self._mesh,
            callers=frames.user_frames([self._traceback]),
        )
        first_nans = [_first_nan(x) for x in arrays] if withheld else None
        spares_lanes = ~jnp.all(flag) if self.fault_filter and self._maps_the_state(levels) else None
        data = gathered(SentData(flags, lane, first_nans, spares_lanes), [axis for axis, _ in placement.axes])
        if not withheld:
            data = data._replace(arrays=Bulk(arrays, keeps_pieces=True) if placement.compiled else arrays)
        keep_back = self.fault_filter and self.fault_filter.for_tripwire(self._channel.deliver, placement)
        return data, self._channel.receiver(functools.partial(StepFault, info), placement, keep_back)

    def _maps_the_state(self, levels: Levels) -> bool:
        """Whether each lane of a `vmap` has parameters of its own, as in a sweep, and not just another example."""
        state = [self._flags_tree.num_leaves + i for i in self._step.state]
        return any(state and all(dims[i] is not None for i in state) for dims in levels)


class StepFault(Fault):
    """The `Fault` that a `StepAlarm` makes inside the callback. `FailedStep` does the work, later and elsewhere."""

    def __init__(self, info: TripwireInfo, receive: Callable[[], SentData]) -> None:
        self._info, self._receive, self.size = info, receive, info.size
        if (label := info.step.reporter.label) is not None:
            self.line = f"gradguard: a fault in {label}. Looking for its cause."

    @functools.cached_property
    def _step(self) -> "FailedStep":
        from .diagnose_step import FailedStep  # a process whose steps are all healthy never imports the diagnosis

        data = self._receive()
        del self._receive  # it holds a second copy of the arrays
        return FailedStep(self._info, data, self.thread)

    def identity(self, finding: Finding) -> Hashable:
        """The same line is another fault if it is reached through other calls, or runs another operation."""
        frames = tuple(frame for frame in finding.frames if frame not in self._info.callers)
        return finding.identity, frames, finding.details.get("primitive")

    def bad_state(self) -> frozenset[int]:
        return self._step.bad_state()

    def grouping_key(self) -> Hashable:
        return self._step.grouping_key()

    def explain(self, is_known: IsKnown) -> Report:
        return self._step.explain(is_known)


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
    """How each array is sharded, or None. On automatic axes only XLA knows, and it fills in the list as it compiles."""
    shardings: list[Any] = [None] * len(arrays)
    if placement.devices == 1 or placement.axes:
        return shardings

    devices = jax.devices(placement.platform) if has_backend(placement.platform) else []
    # `inspect_array_sharding` puts a pointer into the program, so the persistent cache would miss in every run. A TPU's
    # compiler doesn't support it.
    can_ask = not caches_compilations() and placement.platform != "tpu"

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
            jax.debug.inspect_array_sharding(x, callback=functools.partial(shardings.__setitem__, i))
    return shardings


def _first_nan(x: Any) -> jax.Array:
    """The flat index of an array's first NaN, or -1."""
    if not is_inexact(x) or not x.size or x.size >= 2**31:
        return jnp.int32(-1)
    # The indices are built in the array's own shape, since a reshape could move a sharded array between devices.
    strides = np.cumprod([1, *x.shape[:0:-1]])[::-1]
    flat = sum(
        (lax.broadcasted_iota(jnp.int32, x.shape, d) * int(stride) for d, stride in zip(range(x.ndim), strides)),
        jnp.int32(0),
    )
    first = jnp.min(jnp.where(jnp.isnan(x), flat, x.size))
    return jnp.where(first == x.size, -1, first).astype(jnp.int32)

"""Choosing the device for a replay: one of the step's own, or the host if they lack the memory.

Left alone, JAX would replay every step on the first device, which may belong to other work. The step's own device is
the better place, since it has the step's kernels and rounds as the step did. But training goes on there meanwhile, so a
replay may take only the memory that training has never needed.
"""

import dataclasses
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import core

from .._calls.subject import Subject
from .._jax.meshes import shard_map_axes
from .._jax.runtime_errors import is_out_of_memory
from .._jaxpr.compile.footprint import total_bytes
from .._jaxpr.devices import Device, current_device, devices_of, host_device, is_committed_elsewhere
from .._jaxpr.flat import present
from .._jaxpr.sites import binders, bodies
from .._replay.tape import SEGMENT_BYTES
from .._report import Report
from .stages import Stages, lacks_a_device
from .subnormals import FlushedOnHost, refuse_flushed_fault

_Result = TypeVar("_Result")


def replay_where_it_fits(
    subject: Subject,
    devices: Sequence[Device],
    task: Callable[[Subject], _Result],
    stages: Stages | None = None,
    *,
    on_request: bool = False,
) -> _Result:
    """Run `task` on a device with room for it, and once more on the host if it still runs out of memory.

    Call it in the diagnosis's own thread, since JAX's default device is local to a thread.

    Args:
        subject: The step. `task` gets it with its arrays moved to the chosen device.
        devices: The local devices of the program that failed. If there are none, those of the subject's arrays.
        task: The replay. It may be called twice.
        stages: The `Stages` that `task` writes to, if any. A stage that runs out of memory doesn't raise, but shows up
            there. They are emptied for the second try.
        on_request: The user waits for the result, so nothing is training. Arrays that are on a device are then replayed
            there without an estimate of the memory.
    """
    placements = [devices_of(value) for value in _arrays(subject)]
    device = max(devices or _own_devices(subject), key=_room)
    if any(len(some) > 1 for some in placements):
        # Sharded arrays stay on their mesh. Of several processes, one could not move to the host without the others.
        with jax.default_device(device):
            return task(subject)

    host = host_device()
    if host is None or device == host:
        return _run_on(device, subject, task)
    stages = stages or Stages(Report())
    if not (on_request and any(placements)) and not _fits(subject, device):
        return _on_host_instead_of(device, host, subject, task, stages)
    on_host = lambda: _on_host_instead_of(device, host, subject, task, stages)
    return _with_second_try(lambda: _run_on(device, subject, task), on_host, stages)


def replay_on_mesh(
    sharded: Callable[[], Subject],
    task: Callable[[Subject], _Result],
    stages: Stages | None,
    otherwise: Callable[[], _Result],
) -> _Result:
    """Run `task` on the subject that `sharded` puts on its devices. If those run out of memory, do it `otherwise`.

    Nothing may be training on them meanwhile, so there is no estimate of the memory.
    """
    on_mesh = lambda: replay_where_it_fits(sharded(), (), task)
    return _with_second_try(on_mesh, otherwise, stages or Stages(Report()))


def _on_host_instead_of(
    device: Device, host: Device, subject: Subject, task: Callable[[Subject], _Result], stages: Stages
) -> _Result:
    """Run a task on the host, and keep its result only if the device would have had the same fault."""
    result = _run_on(host, subject, task)
    if device.platform == "gpu":
        refuse_flushed_fault(stages.report)
    return result


def _with_second_try(first: Callable[[], _Result], second: Callable[[], _Result], stages: Stages) -> _Result:
    """The result of `first` or, if that runs out of memory, of `second`."""
    finite_was_known = stages.finite_is_known
    results: list[_Result] = []
    try:
        results.append(first())
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    if results and not any(map(is_out_of_memory, stages.failures)):
        return results[0]

    for failure in stages.failures:
        traceback.clear_frames(failure.__traceback__)  # their variables hold the memory that training needs back
    stages.start_over(finite_was_known)
    try:
        return second()
    except Exception as error:
        # What the device found before it ran out of memory is better than nothing.
        stages.go_back()
        if results and (lacks_a_device(error) or isinstance(error, FlushedOnHost)):
            return results[0]
        raise


def _run_on(device: Device, subject: Subject, task: Callable[[Subject], _Result]) -> _Result:
    def moved(value: Any) -> Any:
        # The other values follow the default device by themselves.
        return jax.device_put(value, device) if is_committed_elsewhere(value, device) else value

    with jax.default_device(device):
        subject = subject.on([moved(value) for value in subject.traced.values])
        if subject.cotangents is not None:
            subject = dataclasses.replace(subject, cotangents=[moved(value) for value in subject.cotangents])
        return task(subject)


def _arrays(subject: Subject) -> list[Any]:
    return [*subject.traced.values, *present(subject.cotangents or ())]


def _own_devices(subject: Subject) -> list[Device]:
    """The devices that an eager call ran on. As in JAX, committed arrays decide, and then a default device if set."""
    placed = [value for value in _arrays(subject) if devices_of(value)]
    deciding = [value for value in placed if value.committed]
    if not deciding and jax.config.jax_default_device is None:
        deciding = placed
    local = {device for value in deciding for device in value.sharding.addressable_devices}
    return sorted(local, key=lambda device: device.id) or [current_device()]


def _room(device: Device) -> float:
    """The bytes of a device that have never been in use. The next training step will reach the same peak again."""
    stats = device.memory_stats()
    if not stats or not stats.get("bytes_limit"):  # a CPU, or an allocator that keeps no account
        return math.inf
    return stats["bytes_limit"] - stats.get("peak_bytes_in_use", stats.get("bytes_in_use", 0))


def _fits(subject: Subject, device: Device) -> bool:
    room = _room(device)
    return room == math.inf or _bytes_needed(subject) <= room


def _bytes_needed(subject: Subject) -> int:
    """An estimate of a replay's memory. It errs on the high side, since a full device could end the training.

    A tape keeps the values that cross its segments. In a gradient those are the residuals, which is roughly every
    second value. Two tapes are alive while a fix is proved, so every value counts once.
    """
    jaxpr = subject.traced.jaxpr
    inputs = binders(jaxpr)
    gradients = total_bytes(inputs[i] for i in subject.wrt)
    made = _bytes_made(jaxpr, differentiated=bool(subject.wrt))
    segment = min(made, SEGMENT_BYTES)  # all values of the segment that is being looked at are alive together
    one_shard = total_bytes(inputs) + made + 2 * (gradients + segment)
    if subject.mesh is None:
        return one_shard
    return one_shard * math.prod(subject.mesh.shape[axis] for axis in subject.mesh.manual_axes)


def _bytes_made(jaxpr: core.Jaxpr, differentiated: bool) -> int:
    """The size of all values that a program computes, when all of its shards are on one device."""
    total = 0
    for eqn in jaxpr.eqns:
        inner = max((_bytes_made(body.jaxpr, differentiated) for body in bodies(eqn)), default=0)
        if eqn.primitive.name == "scan" and differentiated:
            inner *= eqn.params["length"]  # the backward pass reads the values of every iteration
        elif eqn.primitive.name == "shard_map":
            inner *= math.prod(eqn.params["mesh"].shape[axis] for axis in shard_map_axes(eqn))
        results = total_bytes(eqn.outvars)
        # A call's results are among the values of its body, but a scan's stacked results are extra.
        total += inner + results if eqn.primitive.name == "scan" else max(inner, results)
    return total

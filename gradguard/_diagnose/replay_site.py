"""Where a replay runs: on one of the step's own devices, or on the host if they lack the memory.

Left alone, JAX would replay every step on the first device, which may belong to other work. The step's own device is
the better place, since it has the step's kernels and rounds as the step did. But training goes on there meanwhile, so
a replay may take only the memory that training has never needed.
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
from .._jaxpr.devices import Device, current_device, devices_of, host_device, is_committed_elsewhere, is_out_of_memory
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

    Call it inside `within`, since JAX's default device is local to a thread.

    Args:
        subject: The step. `task` gets it with its arrays moved to the chosen device.
        devices: The local devices of the program that failed. If there are none, those of the subject's arrays.
        task: The replay. It may be called twice.
        stages: Those that `task` writes to, if any. They hide a stage's lack of memory, and start over for the host.
        on_request: The user waits for the result, so nothing is training, and arrays on a device are replayed there.
    """
    holders = [devices_of(value) for value in _arrays(subject)]
    device = max(devices or _own_devices(subject), key=_room)
    if any(len(some) > 1 for some in holders):
        # Such a replay runs on the mesh, and nothing is moved. One process could not go to the host without the others.
        with jax.default_device(device):
            return task(subject)

    host = host_device()
    if host is None or device == host:
        return _run_on(device, subject, task)
    stages = stages or Stages(Report())
    if not (on_request and any(holders)) and not _fits(subject, device):
        return _in_place_of(device, host, subject, task, stages)
    return _on_device_then_host(device, host, subject, task, stages)


def _in_place_of(
    device: Device, host: Device, subject: Subject, task: Callable[[Subject], _Result], stages: Stages
) -> _Result:
    """Run a task on the host, and keep its result only if the device would have had the same fault."""
    result = _run_on(host, subject, task)
    if device.platform == "gpu":
        refuse_flushed_fault(stages.report)
    return result


def _on_device_then_host(
    device: Device, host: Device, subject: Subject, task: Callable[[Subject], _Result], stages: Stages
) -> _Result:
    finite_was_known = stages.finite_is_known
    results: list[_Result] = []
    try:
        results.append(_run_on(device, subject, task))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    if results and not any(map(is_out_of_memory, stages.failures)):
        return results[0]

    for failure in stages.failures:
        traceback.clear_frames(failure.__traceback__)  # their variables hold the memory that training needs back
    stages.start_over(finite_was_known)
    try:
        return _in_place_of(device, host, subject, task, stages)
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
    """Where an eager call ran. As in JAX, committed arrays decide that, and then the default device if one is set."""
    placed = [value for value in _arrays(subject) if devices_of(value)]
    deciding = [value for value in placed if value.committed]
    if not deciding and jax.default_device.value is None:
        deciding = placed
    local = {device for value in deciding for device in value.sharding.addressable_devices}
    return sorted(local, key=lambda device: device.id) or [current_device()]


def _room(device: Device) -> float:
    """The bytes that nothing has needed so far. The peak counts, since the next training step will reach it again."""
    stats = device.memory_stats()
    if not stats or not stats.get("bytes_limit"):  # a CPU, or an allocator that keeps no account
        return math.inf
    return stats["bytes_limit"] - stats.get("peak_bytes_in_use", stats.get("bytes_in_use", 0))


def _fits(subject: Subject, device: Device) -> bool:
    room = _room(device)
    return room == math.inf or _bytes_needed(subject) <= room


def _bytes_needed(subject: Subject) -> int:
    """An estimate of a replay's memory. It errs on the high side: the host costs only time, and the device a run.

    A tape keeps the values that cross its segments. In a gradient those are the ones that the backward pass reads,
    which is roughly every second one. Two tapes are alive while a fix is proved, so every value counts once.
    """
    jaxpr = subject.traced.jaxpr
    inputs = [_bytes(var) for var in binders(jaxpr)]
    gradients = sum(inputs[i] for i in subject.wrt)
    made = _bytes_made(jaxpr, differentiated=bool(subject.wrt))
    segment = min(made, SEGMENT_BYTES)  # all values of the segment that is being looked at are alive together
    one_shard = sum(inputs) + made + 2 * (gradients + segment)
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
        results = sum(map(_bytes, eqn.outvars))
        # A call's results are among the values of its body, while a scan stacks them up besides.
        total += inner + results if eqn.primitive.name == "scan" else max(inner, results)
    return total


def _bytes(var: core.Var) -> int:
    aval: Any = var.aval
    if not hasattr(aval, "dtype"):  # such as a token
        return 0
    return math.prod(aval.shape) * aval.dtype.itemsize

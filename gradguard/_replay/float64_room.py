"""Whether a step can be run in 64 bits in the memory that is free, and where: on its own mesh, or on the host."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from .._delivery.deadline import spanned_devices
from .._float64.widen import wide_dtype
from .._jaxpr.compile.footprint import peak_bytes, room_on_host, total_bytes
from .._jaxpr.devices import Device, devices_of, is_split
from .._jaxpr.sites import binders
from .._process.memory import USABLE_SHARE
from .run import Run
from .sharded import stays_sharded

# How many sets of outputs are held beside a run. A few runs need those on either side of the inputs.
KEPT_BY_RUNS = 2
# A proof has those at four distances on either side, or six points for the curvature, and the runs with and without the
# patch at two inputs. For a gradient, that comes to 100 bytes a parameter in all, which is what GPT-2's took.
KEPT_BY_PROOF = 9


class Fit(NamedTuple):
    """Where a step runs in 64 bits, and what there is room for."""

    has_room_for_proof: bool
    has_room_for_runs: bool
    is_on_mesh: bool


class Float64Room:
    """The memory for one proof. It is read once, or the proof's own results would count against its later runs."""

    def __init__(self) -> None:
        self._on_device: dict[Device, float] = {}

    @cached_property
    def _on_host(self) -> int:
        return room_on_host()

    def _on(self, device: Device) -> float:
        if device not in self._on_device:
            stats = device.memory_stats() or {}
            free = stats["bytes_limit"] - stats.get("bytes_in_use", 0) if stats.get("bytes_limit") else 0
            self._on_device[device] = USABLE_SHARE * free
        return self._on_device[device]

    def fit(self, run: Run) -> Fit:
        """A large sharded step runs on its mesh, unless the host has room for more."""
        jaxpr, values = run.replay.jaxpr, run.replay.values
        peak, outputs = peak_bytes(jaxpr, wide_dtype), total_bytes([jaxpr.outvars[i] for i in run.allowed], wide_dtype)
        needs = [peak + kept * outputs for kept in (KEPT_BY_PROOF, KEPT_BY_RUNS)]
        devices = [*{device for value in values for device in devices_of(value)}]
        has_64_bits = all(device.platform != "tpu" for device in devices)

        on_host = _fit(needs, self._on_host, is_on_mesh=False)
        if not (stays_sharded(values) and has_64_bits):
            return on_host
        if spanned_devices(values):  # all processes must decide alike, whatever is free on their devices
            return _fit(needs, self._on_host * len({device.process_index for device in devices}), is_on_mesh=True)
        if all(device.platform == "cpu" for device in devices):  # these share the host's memory
            return on_host._replace(is_on_mesh=True)
        # XLA may give every device all of a value, unless that is shaped like a sharded input.
        inputs = _bytes_held_elsewhere(binders(jaxpr), values)
        results = _bytes_held_elsewhere([jaxpr.outvars[i] for i in run.allowed], [*map(run.stored_output, run.allowed)])
        needs = [need - inputs - (1 + kept) * results for need, kept in zip(needs, (KEPT_BY_PROOF, KEPT_BY_RUNS))]
        return max(on_host, _fit(needs, min(map(self._on, devices)), is_on_mesh=True))


def _fit(needs: Sequence[float], room: float, is_on_mesh: bool) -> Fit:
    for_proof, for_runs = needs
    return Fit(for_proof <= room, for_runs <= room, is_on_mesh)


def _bytes_held_elsewhere(variables: Sequence[Any], values: Sequence[Any]) -> float:
    """How much of some arrays, in 64 bits, one device doesn't hold."""
    split = [(var, value) for var, value in zip(variables, values) if is_split(value) and value.size]
    return sum(total_bytes([var], wide_dtype) * (1 - x.addressable_data(0).size / x.size) for var, x in split)

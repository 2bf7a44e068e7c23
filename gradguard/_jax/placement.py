"""Where a tripwire ended up: on which devices, under which mesh axes, and whether in a loop."""

from typing import Any, NamedTuple

import jax

from .._settings import treats_cpu_as_accelerator
from . import lowering, pmap


class Placement(NamedTuple):
    """The surroundings of one tripwire, which decide how it calls the host.

    Attributes:
        compiled: Whether it is part of a compiled program, and not run eagerly.
        platform: What that program is lowered for, such as `"cpu"`, `"cuda"` or `"tpu"`.
        devices: The number of that program's devices.
        local_devices: Those of them that belong to this process. Empty if only their number is known.
        local_count: How many belong to this process.
        mesh: The abstract mesh around it.
        pmap_axes: The axes of the classic `pmap`s around it, which have no mesh.
        is_repeated: Whether each replica of a classic `pmap` elsewhere in the program runs it too, on its own.
        in_loop: Whether it is in the body of a `scan` or a `while_loop`.
        in_while: Whether it has been taken out of a `while_loop` that its failures may end.
        hoisted: Whether it calls the host only after the loops and calls around it have ended.
        together: Whether all shards agree on the flag and act as one. They always do where there are no manual axes.
    """

    compiled: bool
    platform: str = "cpu"
    devices: int = 1
    local_devices: tuple[Any, ...] = ()
    local_count: int = 1
    mesh: Any = None
    pmap_axes: pmap.Axes = ()
    is_repeated: bool = False
    in_loop: bool = False
    in_while: bool = False
    hoisted: bool = False
    together: bool = True

    @property
    def axes(self) -> tuple[tuple[Any, int], ...]:
        """The manual mesh axes around it, with their sizes."""
        if self.pmap_axes:
            return self.pmap_axes
        return tuple((name, self.mesh.shape[name]) for name in self.mesh.manual_axes) if self.mesh else ()

    @property
    def spans_processes(self) -> bool:
        return self.devices > self.local_count

    @property
    def on_accelerator(self) -> bool:
        return is_accelerator(self.platform)

    @property
    def calls_in_loop(self) -> bool:
        """Whether each failing iteration of a loop calls the host."""
        return self.in_loop and not self.hoisted

    @property
    def callback_can_raise(self) -> bool:
        """Whether an exception in a callback stops the program.

        A TPU's runtime drops it. And a `pmap` replica that raised on its own would leave the others waiting for it.
        """
        return self.platform != "tpu" and not self.is_repeated

    def around_here(self, together: bool, in_loop: bool) -> "Placement":
        """The placement of a tripwire that is being traced now, inside the same program."""
        mesh = jax.sharding.get_abstract_mesh()
        has_shards = bool(mesh.manual_axes or self.pmap_axes)
        return self._replace(mesh=mesh, in_loop=self.in_loop or in_loop, together=together or not has_shards)


def is_accelerator(platform: str) -> bool:
    """Whether a platform runs ahead of the host, so that a conditional around a callback makes it wait."""
    return platform != "cpu" or treats_cpu_as_accelerator()


def expects_accelerator() -> bool:
    """Whether what is being traced is likely to run on an accelerator. It is a guess, so use it only for tuning."""
    return is_accelerator(jax.default_backend())


def program_placement(ctx: Any) -> Placement:
    """The placement of the equation that is being lowered."""
    platform, count = lowering.platform(ctx), lowering.device_count(ctx)
    devices = lowering.devices(ctx) or _backend_devices(platform, count)
    if devices:
        local = _local(devices)
        local_count = len(local)
    else:
        local, local_count = (), min(count, _local_device_count(platform) or count)
    placement = Placement(True, platform, count, local, local_count, in_loop=lowering.is_in_loop(ctx))
    return placement._replace(pmap_axes=pmap.lowered_axes(ctx), is_repeated=pmap.is_repeated(ctx))


def _local(devices: list[Any]) -> tuple[Any, ...]:
    return tuple(device for device in devices if device.process_index == device.client.process_index())


def _backend_devices(platform: str, count: int) -> list[Any]:
    """All of a backend's devices, if the program runs on that many. Otherwise it isn't known which it takes."""
    devices = jax.devices(platform) if has_backend(platform) else []
    return devices if len(devices) == count else []


def _local_device_count(platform: str) -> int:
    return jax.local_device_count(platform) if has_backend(platform) else 0


def has_backend(platform: str) -> bool:
    """False for a platform that `JAX_PLATFORMS` leaves out, or that a program is only being lowered for."""
    try:
        return bool(jax.devices(platform))
    except RuntimeError:
        return False

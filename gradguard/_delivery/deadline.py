"""The deadline of a running diagnosis, which it checks as it goes, and the stage that it has reached."""

import contextlib
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

_Item = TypeVar("_Item")


class OutOfTime(Exception):
    """The diagnosis passed its time budget, in the stage given."""

    def __init__(self, stage: str = "") -> None:
        super().__init__(stage)
        self.stage = stage


def spanned_devices(values: Sequence[Any]) -> list[Any]:
    """The devices of the arrays that are sharded over several processes. Those processes diagnose together."""
    devices = set()
    for value in values:
        if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and not value.is_fully_addressable:
            devices |= value.sharding.device_set
    return sorted(devices, key=lambda device: device.id)


def _in_any_process(flag: bool, devices: Sequence[Any]) -> bool:
    """Whether a flag is set in any of the processes that own `devices`. All of them must ask together."""
    mesh = jax.sharding.Mesh(np.array(devices), "devices")
    each, whole = jax.NamedSharding(mesh, jax.P("devices")), jax.NamedSharding(mesh, jax.P())
    with jax.set_mesh(mesh):
        flags = jax.make_array_from_callback((len(devices),), each, lambda _: np.array([flag], np.int32))
        return bool(jax.jit(jnp.max, out_shardings=whole)(flags))


class Deadline:
    """The end of a time budget. A diagnosis shares it with the thread that waits for the result.

    Processes that diagnose together must stop at the same point, or one would wait in a collective that the others
    never join. Their clocks differ, so they stop only between stages and between a proof's runs, where all stop
    if any is out of time.

    Attributes:
        devices: From `spanned_devices`. It is empty if this process works alone.
        stage: What the diagnosis is doing, such as "locating the fault".
        counts: How far it has come in that stage, from the outermost loop in: `["input 3 of 9"]`.
        abandoned: Nobody waits for the result any more, as after Ctrl-C.
    """

    def __init__(self, seconds: float, devices: Sequence[Any] = ()) -> None:
        self.end = time.monotonic() + seconds
        self.devices, self.stage = devices, ""
        self.counts, self.abandoned = list(_counts()), False

    @property
    def seconds_left(self) -> float:
        return self.end - time.monotonic()

    def must_stop_now(self) -> bool:
        return self.abandoned or (not self.devices and self.seconds_left <= 0)

    def begin(self, stage: str) -> None:
        """Go on to the next stage, or raise OutOfTime."""
        self.stage = stage
        if self.must_stop_now() or (self.devices and _in_any_process(self.seconds_left <= 0, self.devices)):
            raise OutOfTime(stage)


_local = threading.local()


def current_deadline() -> Deadline | None:
    """The deadline of the diagnosis that this thread is running, if any."""
    return getattr(_local, "deadline", None)


@contextlib.contextmanager
def until(deadline: Deadline) -> Iterator[None]:
    """Make this thread's replays stop at a deadline."""
    outer, _local.deadline = current_deadline(), deadline
    try:
        yield
    finally:
        _local.deadline = outer


def _counts() -> list[str]:
    """Those of this thread's diagnosis. A thread that starts one diagnosis after another has its own."""
    deadline = current_deadline()
    return deadline.counts if deadline else vars(_local).setdefault("counts", [])


def with_progress(items: Collection[_Item], name: str) -> Iterator[_Item]:
    """Iterate, while the progress line says which item it is of how many."""
    counts = _counts()
    depth = len(counts)
    try:
        for number, item in enumerate(items, 1):
            counts[depth:] = [f"{name} {number:,} of {len(items):,}"]
            yield item
    finally:
        del counts[depth:]


def check_deadline() -> None:
    """Raise OutOfTime if this thread's diagnosis has to stop. Long Python loops call it at every turn."""
    deadline = current_deadline()
    if deadline and deadline.must_stop_now():
        raise OutOfTime(deadline.stage)


def check_deadline_together() -> None:
    """The same, at a point that all processes of a diagnosis reach. There they can stop too."""
    if deadline := current_deadline():
        deadline.begin(deadline.stage)


def begin_stage(stage: str) -> None:
    """Say what this thread's diagnosis does next, or raise OutOfTime."""
    if deadline := current_deadline():
        deadline.begin(stage)

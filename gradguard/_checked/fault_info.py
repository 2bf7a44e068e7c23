"""What the host gets to diagnose a failing step: the arrays that are sent, and what was known beforehand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from .._calls.call import Call
from .._calls.subject import Subject
from .._jax.config import TracingSettings
from .._jax.placement import Placement
from .._report import Frame
from .flags import StepFlags
from .reporter import Reporter


class StepNames(NamedTuple):
    """The names of a step's checked outputs, of its differentiated leaves, and of the arrays that it sends."""

    outputs: list[str]
    leaves: list[str]
    arrays: list[str]


class StepInfo(NamedTuple):
    """What is known when a step is traced. The functions are called only after a fault, and hold no tracers.

    Attributes:
        subject: Makes the subject to diagnose, from the arrays that are sent.
        subject_on_request: For an eager call, whose `subject` comes from a log of its operations. This one runs the
            function's Python code again, so it is used only if the user asks for the rest of the diagnosis.
        call: Makes the `Call` with its arguments, from the same arrays.
        state: The positions of the arrays that an earlier step may have written, such as parameters.
        frozen: Whether the leaf of a name is meant to get no gradient.
        confirm_wrong: Verifies the gradient on the host. If it is given, the flag `wrong` only means that the step was
            picked for that.
    """

    reporter: Reporter
    names: StepNames
    subject: Callable[[list[Any]], Subject]
    subject_on_request: Callable[[list[Any]], Subject] | None
    call: Callable[[list[Any]], Call]
    state: Sequence[int]
    frozen: Callable[[str], bool]
    confirm_wrong: Callable[[Subject], bool] | None


@dataclass
class TripwireInfo:
    """What is known when a step's tripwire is lowered. All faults from that tripwire share it.

    Attributes:
        size: The bytes that it sends.
        withheld: The reason that the arrays stay on the devices, or None if they are sent.
        shapes: Those of the arrays on the device.
        shardings: Those of the arrays on the device, where they are known.
        tracing: JAX's settings when the step was traced.
        mesh: The mesh at that time.
        callers: The user's frames at that time.
        fault_grouping: The compiled program that tells its faults apart, once a second step has failed.
        can_be_grouped: False once an attempt to use that program has failed.
    """

    step: StepInfo
    placement: Placement
    size: int
    withheld: str | None
    shapes: list[tuple[int, ...]]
    shardings: list[jax.sharding.Sharding | None]
    tracing: TracingSettings
    mesh: jax.sharding.AbstractMesh
    callers: list[Frame]
    fault_grouping: Any = None
    can_be_grouped: bool = True


class SentData(NamedTuple):
    """What a failing step sends. Inside a `shard_map`, each array has a leading dimension for each manual axis.

    Attributes:
        lane: The index of the first failing lane, for each `vmap` around the step.
        arrays: That lane's arguments, or a `NotReplayable` if they didn't arrive. If they are `withheld`, each is
            replaced by the flat index of its first NaN, or -1. One that was sharded is an `ArrayInPieces`.
        spares_lanes: Under `gradguard run`, where each lane has its own parameters: whether some lane is healthy.
    """

    flags: StepFlags
    lane: Any
    arrays: Any
    spares_lanes: Any

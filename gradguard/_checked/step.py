"""What a checked step hands to the host when it fails. All of it is set up while the step is traced."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax

from .._calls.call import Call
from .._calls.subject import Subject
from .._device.detect import NO_MARKS, Marks
from .._jax.config import TracingSettings
from .._jaxpr.devices import Device
from .._report import Frame
from .discarded.screen import Screen


class Signals(NamedTuple):
    """What the device has seen.

    Attributes:
        outputs: Which outputs aren't finite. `gradients` has the same for leaves.
        check: Whether a `gg.check` failed.
        wrong: Whether the gradient disagrees with finite differences.
        small: For each leaf, whether its gradient's entry in `norms` is at most `min_norm`. `large` is for `max_norm`.
        raises: Whether a library is about to raise an error. If this is given, nothing else is.
    """

    outputs: Marks = NO_MARKS
    gradients: Marks = NO_MARKS
    loss: Any = None
    check: Any = None
    wrong: Any = None
    norms: Sequence[Any] = ()
    small: Sequence[Any] = ()
    large: Sequence[Any] = ()
    raises: Any = None


class Names(NamedTuple):
    """Those of the watched outputs, of the differentiated leaves, and of the arrays that are sent."""

    outputs: list[str]
    leaves: list[str]
    arrays: list[str]


class SignatureProgram(Protocol):
    """Tells the faults of one program's steps apart. The diagnosis makes one when a second step fails."""

    program: Hashable

    def __call__(self, subject: Subject) -> Hashable: ...


@dataclass
class Shared:
    """What all calls of one checked function share."""

    signatures: SignatureProgram | None = None


class Step(NamedTuple):
    """How to name and replay a step. The functions are called only after a fault.

    Attributes:
        label: The checked function's name, or None if a fault is not to be logged before it has been explained.
        screen: Set if the check was put there by `gradguard run`, and not by the user.
        subject: Gives the step to diagnose, from the arrays that are sent.
        subject_on_request: Set if that comes from the log of an eager call. It runs the call's Python code again.
        call: Gives the `Call` with its arguments, from the same arrays.
        state: Which of those arrays an earlier step may have written.
        frozen: Whether the leaf of a name is meant to get no gradient.
        confirm_wrong: Set if the `wrong` signal says only that the step was picked to be verified. It verifies.
    """

    label: str | None
    screen: Screen | None
    names: Callable[[], Names]
    subject: Callable[[list[Any]], Subject]
    subject_on_request: Callable[[list[Any]], Subject] | None
    call: Callable[[list[Any]], Call]
    state: Sequence[int]
    frozen: Callable[[str], bool]
    shared: Shared
    confirm_wrong: Callable[[Subject], bool] | None = None


@dataclass
class Shipment:
    """What all faults from one tripwire share.

    Attributes:
        axes: The manual mesh axes around it, with their sizes. The data has a leading axis for each.
        size: The bytes that it sends.
        withheld: Why it sends only the index of each array's first NaN, if it does.
        shapes: Those of the arrays on the device, as are `shardings`.
        arithmetic: What it was traced with; `mesh` and `callers` are from then too.
        devices: The local devices of the compiled program. There are none for an eager call.
        can_be_compared: False once an attempt to make its `signatures` has failed.
    """

    step: Step
    axes: tuple[tuple[Hashable, int], ...]
    size: int
    withheld: str | None
    shapes: list[tuple[int, ...]]
    shardings: list[jax.sharding.Sharding | None]
    arithmetic: TracingSettings
    mesh: jax.sharding.AbstractMesh
    callers: list[Frame]
    devices: tuple[Device, ...] = ()
    signatures: SignatureProgram | None = None
    can_be_compared: bool = True

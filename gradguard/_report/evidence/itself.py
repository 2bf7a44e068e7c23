"""What comparing a function with itself finds."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..enums import TextEnum
from .place import Element, Evidence, Place, Scalar


class SelfCheck(TextEnum):
    """A pair of ways to run a function, by the name of its `Outcome`. The plainer way counts as the first."""

    JIT = "jit"
    VMAP = "vmap"
    REMAT = "remat"
    SHARDING = "sharding"
    MATMUL_PRECISION = "matmul_precision"


@dataclass(frozen=True)
class WaysAgree:
    """Two runs agree. Their largest relative `gap` is in the result of this `name`, and is within the `allowed` one.

    Attributes:
        name: None if each result is all NaN or among the `noise`, so that nothing has been shown.
        is_finite: If not, both have a NaN or an infinity, in the same places.
        noise: The results that differ, but of which rounding leaves no digit. The `gap` leaves them out.
        elements_were_equal: The batch for `vmap` had the same element twice.
        loops_were_compiled: The eager run compiled each loop, branch and `shard_map` as a whole.
        devices: How many the sharded run had.
    """

    gap: float
    allowed: float
    name: str | None
    is_finite: bool
    noise: Sequence[str]
    elements_were_equal: bool = False
    loops_were_compiled: bool = False
    devices: int | None = None


@dataclass(frozen=True)
class Mismatch:
    """The results, by their `names`, in which two runs differ. All else but `least` is about the first of those.

    Attributes:
        gap: Relative, in norm. It is infinite if the two aren't NaN and infinite in the same places.
        allowed: The gap that rounding explains.
        least: A gap that rounding explains in any result.
        element: The entry that differs most.
        values: That entry in the first run and in the second.
        accurate: 0 or 1, if that run is much closer than the other to a run in 64 bits.
    """

    names: Sequence[str]
    gap: float
    allowed: float
    least: float
    element: Element
    values: tuple[Scalar, Scalar]
    accurate: int | None


@dataclass(frozen=True)
class WaysDisagree(Evidence):
    """The two ways of a `check` give different results. Each cause in here removed the difference when it was undone.

    Attributes:
        is_rounding: The two agree in 64 bits.
        arises_in_python: The traced operations agree with `jit` even one at a time, so the eager call does others.
        lines: Those that had to be changed, all together.
        passes: XLA's passes that had to be disabled, all together.
        excess_precision: It is gone if XLA has to round each 16-bit result.
        has_rbg_keys: The lines draw from keys of an `rbg` generator.
        copies_differ: A result that counts as replicated is not the same on all devices.
        is_partitioned: The lines are those that must not be split over the devices.
        is_unreplicated: A `shard_map`, at the lines if any, has a result less replicated than `out_specs` says.
    """

    check: SelfCheck
    mismatch: Mismatch
    is_rounding: bool = False
    arises_in_python: bool = False
    lines: Sequence[Place] = ()
    passes: Sequence[str] = ()
    excess_precision: bool = False
    has_rbg_keys: bool = False
    copies_differ: bool = False
    is_partitioned: bool = False
    is_unreplicated: bool = False


@dataclass(frozen=True)
class TracesDiffer(Evidence):
    """Tracing the function again gives another program. `place` is its first equation that differs."""

    mismatch: Mismatch
    place: Place | None
    in_checkpoint: bool
    in_derivative: bool


@dataclass(frozen=True)
class NothingCompared(Evidence):
    """Each check was skipped. `reason` is that of the check `jit`."""

    reason: str


@dataclass(frozen=True)
class RunsDiffer(Evidence):
    """One compiled program gives other results when it is run again, because of the callbacks at `lines`."""

    mismatch: Mismatch
    lines: Sequence[Place] = ()


@dataclass(frozen=True)
class RecomputedDifferently(Evidence):
    """Under `jax.checkpoint`, the backward pass repeats a callback that gives other results each time."""

    place: Place

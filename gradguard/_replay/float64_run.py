"""A step run again in 64 bits, at its own inputs or at others nearby.

It runs one operation at a time, so that no fusion rounds it, and on the host where it can: it takes twice the memory
of the step, and accelerators are slow at 64 bits or lack them. A large sharded step runs on its own devices, if they
have the room.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend import core

from .._delivery.deadline import check_deadline_together
from .._float64.primitive import with_jax_calls_sealed
from .._float64.widen import wide_dtype, widened
from .._jax.arrays import is_inexact
from .._jax.config import enable_x64
from .._jax.kernel_names import KERNELS
from .._jaxpr.devices import current_device, devices_of, host_device, is_split
from .._jaxpr.finiteness import to_host, worst
from .._jaxpr.flat import lower
from .._jaxpr.sites import Path, all_sites, bodies
from .bounded import Runaway
from .float64_room import Fit, Float64Room
from .meshes import FlatFunction
from .run import Run
from .runner import Runner
from .sharded import gathered

_WORTH_NARROWING = 1 << 18  # entries of an output

# By their position in the replay, like `Run.allowed`. They are NumPy arrays, but for those that stay sharded.
Outputs = dict[int, Any]


class Float64Run:
    """The 64-bit counterpart of a `Run`. Nothing is traced or computed until it is asked for.

    Args:
        rewrite: Turns the program into another with the same inputs and outputs, before it is widened.
        needs: The paths of the sites that `rewrite` has to see. Functions such as `gamma` choose their algorithm by
            dtype, and are traced again in 64 bits. That can't be done once one has been rewritten, so their insides
            are hidden from `rewrite` unless they hold one of these sites.
        room: That of an earlier run of the same proof. By default, the memory that is free when it is first asked for.
        fails: The fault has been seen to arise in 64 bits too, so `is_healthy` needs no run.
    """

    def __init__(
        self,
        run: Run,
        rewrite: Callable[[core.Jaxpr], FlatFunction] | None = None,
        needs: Collection[Path] = (),
        room: Float64Room | None = None,
        fails: bool = False,
    ) -> None:
        self.run, self.rewrite, self._needs = run, rewrite, needs
        self.room, self._fails = room or Float64Room(), fails

    def on(self, run: Run) -> "Float64Run":
        """The same for another run of the same program. The widened program is shared."""
        other = Float64Run(run, self.rewrite, self._needs, self.room)
        other._fit = self._fit
        if self.is_possible:
            other._program = self._program
        return other

    @cached_property
    def _fit(self) -> Fit:
        return self.room.fit(self.run)

    @property
    def is_possible(self) -> bool:
        """Whether there is the memory for a run, at the step's inputs and on either side of them."""
        return self._fit.has_room_for_runs

    @property
    def has_room_for_proof(self) -> bool:
        """Whether there is also the memory to find a limit, and to test a patch at other inputs."""
        return self._fit.has_room_for_proof

    def inputs(self, values: Sequence[Any] | None = None) -> list[Any]:
        """The step's inputs, or other `values` like them, where this run takes them. They keep their dtypes."""
        with self._context():
            return list(map(self._in_its_place, self.run.replay.values if values is None else values))

    def _in_its_place(self, value: Any) -> Any:
        stays = len(devices_of(value)) > 1 and self._fit.is_on_mesh
        return value if stays else gathered(value)

    def input(self, position: int) -> Any:
        """One input on the host, in 64 bits."""
        with self._context():
            return on_host(self.run.replay.values[position])

    @cached_property
    def outputs(self) -> Outputs | None:
        """The outputs at the step's own inputs, or None if they can't be computed.

        So that this takes little more memory than the step, no 64-bit copy of all inputs is made, and a large output is
        rounded to float32 once it is complete.
        """
        return self.at(self.inputs(), _compact) if self.is_possible else None

    @property
    def is_healthy(self) -> bool:
        """Whether the step has no NaN or inf in 64 bits. Its fault is then one of rounding or of range."""
        return not self._fails and self.outputs is not None and self.are_healthy(self.outputs)

    def are_healthy(self, outputs: Outputs) -> bool:
        with self._context():
            return all(worst(outputs[i]) <= allowed for i, allowed in self.run.allowed.items())

    def at(self, inputs: Sequence[Any], store: Callable[[Any], Any] = lambda output: output) -> Outputs | None:
        """The outputs at other inputs, or None if a loop then doesn't end. An input needn't have been widened."""
        check_deadline_together()
        runner, constants = self._program
        keep = lambda output: store(output if is_split(output) else to_host(output))
        with self._context():
            try:
                return dict(zip(self.run.allowed, runner([*constants, *inputs], store=keep)))
            except Runaway:
                return None

    @cached_property
    def _program(self) -> tuple[Runner, list[Any]]:
        replay = self.run.replay
        jaxpr, constants = replay.jaxpr, []
        if self.rewrite:
            needed = [site for site in all_sites(jaxpr) if site.path in self._needs]
            opened = {id(outer.eqn) for site in needed for outer in site.lineage}
            jaxpr = with_jax_calls_sealed(jaxpr, lambda eqn: bool(bodies(eqn)) and id(eqn) not in opened)
            jaxpr, constants = lower(self.rewrite(jaxpr), replay.input_shapes)
        shapes = [jax.ShapeDtypeStruct(shape.shape, wide_dtype(shape.dtype)) for shape in replay.input_shapes]
        has_while = any(site.name == "while" for site in all_sites(jaxpr))
        if has_while:
            _ = replay.iterations  # counted now, while the step's own types are in force
        with self._context():
            wide_jaxpr, constants = lower(lambda *values: widened(jaxpr)(*constants, *values), shapes)
            # A bounded loop that isn't compiled as a whole would be compiled again at every call.
            runner = Runner(wide_jaxpr, list(self.run.allowed), compiled=has_while, original=replay)
            return runner, list(map(self._in_its_place, constants))

    @cached_property
    def _device(self) -> Any:
        return current_device() if self._fit.is_on_mesh else float64_device(self.run.replay.jaxpr)

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        with jax.default_device(self._device), enable_x64(True):
            yield


def _compact(array: Any) -> Any:
    if array.dtype != np.float64 or array.size < _WORTH_NARROWING:
        return array
    with np.errstate(all="ignore"):
        rounded = array.astype(np.float32)
    return array if (abs(rounded) == np.inf).any() else rounded


def float64_device(jaxpr: core.Jaxpr) -> Any:
    """Where a program runs in 64 bits: on the host, unless it has a kernel, which may run only on its own device."""
    has_kernels = any(site.name in KERNELS for site in all_sites(jaxpr))
    return current_device() if has_kernels else host_device() or current_device()


def on_host(value: Any, widen: bool = True) -> Any:
    """An input of a 64-bit run: a NumPy array, with floats in 64 bits if `widen`. Keys go to the current device."""
    array = gathered(value)
    return array.astype(wide_dtype(array.dtype)) if widen and is_inexact(array) else array

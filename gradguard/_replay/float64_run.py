"""A step run again in 64 bits, at its own inputs or at others nearby.

It runs one operation at a time, so that no fusion rounds it, and on the host where it can: it takes twice the memory
of the step, and accelerators are slow at 64 bits or lack them.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._delivery.deadline import spanned_devices
from .._float64.primitive import with_jax_calls_sealed
from .._float64.widen import wide_dtype, widened
from .._jax.arrays import is_inexact, is_key
from .._jax.config import enable_x64
from .._jax.kernel_names import KERNELS
from .._jaxpr.compile.footprint import peak_bytes, room_on_host, total_bytes
from .._jaxpr.devices import current_device, host_device
from .._jaxpr.finiteness import to_host, worst
from .._jaxpr.flat import lower
from .._jaxpr.sites import Path, all_sites, bodies
from .bounded import Runaway
from .meshes import FlatFunction
from .run import Run
from .runner import Runner

KEPT_RUNS = 4  # to find a limit, the outputs at two distances on either side of the inputs are held together
_WORTH_NARROWING = 1 << 18  # entries of an output

Outputs = dict[int, np.ndarray]  # by their position in the replay, like `Run.allowed`


class Float64Run:
    """The 64-bit counterpart of a `Run`. Nothing is traced or computed until it is asked for.

    Args:
        rewrite: Turns the program into another with the same inputs and outputs, before it is widened.
        needs: The paths of the sites that `rewrite` has to see. Functions such as `gamma` choose their algorithm by
            dtype, and are traced again in 64 bits. That can't be done once one has been rewritten, so their insides
            are hidden from `rewrite` unless they hold one of these sites.

    Attributes:
        is_known_to_fail: Set by a caller that has seen the fault arise in 64 bits too. `is_healthy` then needs no run.
    """

    def __init__(
        self, run: Run, rewrite: Callable[[core.Jaxpr], FlatFunction] | None = None, needs: Collection[Path] = ()
    ) -> None:
        self.run, self.rewrite, self._needs = run, rewrite, needs
        self.is_known_to_fail = False

    def on(self, run: Run) -> "Float64Run":
        """The same for another run of the same program. The widened program is shared."""
        other = Float64Run(run, self.rewrite, self._needs)
        if self.is_possible:
            other._program = self._program
        return other

    @cached_property
    def is_possible(self) -> bool:
        """Whether the run fits the host's memory, and no input is spread over several processes."""
        jaxpr = self.run.replay.jaxpr
        kept = KEPT_RUNS * total_bytes([jaxpr.outvars[i] for i in self.run.allowed], wide_dtype)
        return peak_bytes(jaxpr, wide_dtype) + kept <= room_on_host() and not spanned_devices(self.run.replay.values)

    def inputs(self, widen: bool = True) -> list[Any]:
        """The step's inputs as NumPy arrays. With `widen`, the floating-point ones are new, and have 64 bits."""
        with self._context():
            return [on_host(value, widen) for value in self.run.replay.values]

    def input(self, position: int) -> Any:
        with self._context():
            return on_host(self.run.replay.values[position])

    @cached_property
    def outputs(self) -> Outputs | None:
        """The outputs at the step's own inputs, or None if they can't be computed.

        So that this takes little more memory than the step, no 64-bit copy of all inputs is made, and a large output is
        rounded to float32 once it is complete.
        """
        return self.at(self.inputs(widen=False), _compact) if self.is_possible else None

    @property
    def is_healthy(self) -> bool:
        """Whether the step has no NaN or inf in 64 bits. Its fault is then one of rounding or of range."""
        return not self.is_known_to_fail and self.outputs is not None and self.are_healthy(self.outputs)

    def are_healthy(self, outputs: Outputs) -> bool:
        with self._context():
            return all(worst(outputs[i]) <= allowed for i, allowed in self.run.allowed.items())

    def at(self, inputs: Sequence[Any], store: Callable[[Any], np.ndarray] = to_host) -> Outputs | None:
        """The outputs at other inputs, or None if a loop then doesn't end. An input needn't have been widened."""
        runner, constants = self._program
        with self._context():
            if runner.plan:
                return dict(zip(self.run.allowed, runner.plan.results([*constants, *inputs], store=store)))
            try:
                return dict(zip(self.run.allowed, map(store, runner([*constants, *map(on_host, inputs)]))))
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
            return runner, [on_host(constant) for constant in constants]

    @cached_property
    def _device(self) -> Any:
        return float64_device(self.run.replay.jaxpr)

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        with jax.default_device(self._device), enable_x64(True):
            yield


def _compact(output: Any) -> np.ndarray:
    array = to_host(output)
    if array.dtype != np.float64 or array.size < _WORTH_NARROWING:
        return array
    with np.errstate(all="ignore"):
        rounded = array.astype(np.float32)
    return array if np.isinf(rounded).any() else rounded


def float64_device(jaxpr: core.Jaxpr) -> Any:
    """Where a program runs in 64 bits: on the host, unless it has a kernel, which may run only on its own device."""
    has_kernels = any(site.name in KERNELS for site in all_sites(jaxpr))
    return current_device() if has_kernels else host_device() or current_device()


def on_host(value: Any, widen: bool = True) -> Any:
    """An input of a 64-bit run: a NumPy array, with floats in 64 bits if `widen`. Keys go to the current device."""
    if is_key(value):
        bits = jnp.asarray(to_host(jax.random.key_data(value)))
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(value))
    array = np.asarray(value)
    return array.astype(wide_dtype(array.dtype)) if widen and is_inexact(array) else array

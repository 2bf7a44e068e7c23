"""A program run at two nearby points side by side, in 64 bits.

The two points are a batch of two under `vmap`. So at any operation, however deep in loops, an interpreter rule can see
the value that the first point has there, and nothing has to be stored:

    def rule(interpreter, site, operands):
        return interpreter.default(site, [of_first(x) for x in operands])   # both compute what the first does

Both points lie on a line through the user's own: `x + offset * direction`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._calls.call import TracedCall
from ..._delivery.deadline import check_deadline
from ..._float64.widen import wide, wide_dtype
from ..._jax.config import allow_promotion, enable_x64
from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.compile.footprint import peak_bytes, room_on_host
from ..._jaxpr.flat import substituted
from ..._jaxpr.identify.kernels import try_tracing
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.rewrite.side_effects import quiet_rule
from ..._jaxpr.sites import Site, all_sites
from ..._replay.bounded import BoundedFunction

_AXIS = "gradguard_two_points"
_RUNS = 32  # about how many runs an experiment makes; they share the spare iterations of `BoundedFunction`

Direction = Mapping[int, np.ndarray]  # by the position of the input; those that are left out stay as they are
Program = Callable[[jax.Array, Sequence[Any]], list[jax.Array]]  # of an integer setting and the inputs


def of_first(value: Any) -> jax.Array:
    """Inside a program of `TwoPoints`: what a value is at the first point."""
    return lax.all_gather(value, _AXIS)[0]


def entry_sizes(leaf: Any) -> np.ndarray:
    """The unit of a step in each entry: its own size or, for a zero, the leaf's mean size, or else 1."""
    sizes = np.abs(np.asarray(leaf))
    sizes = np.nan_to_num(sizes.astype(np.promote_types(sizes.dtype, np.float32)), nan=0, posinf=0)
    return np.where(sizes > 0, sizes, sizes.mean() or 1).astype(sizes.dtype)


def uphill(leaf: Any, gradient: np.ndarray) -> np.ndarray:
    """The direction in which each entry moves by its own size, and adds to the slope."""
    sizes = entry_sizes(leaf)
    return np.where(np.real(gradient) < 0, -sizes, sizes)


def slope_along(direction: Direction, gradients: Mapping[int, np.ndarray]) -> float:
    return sum(float(np.sum(np.real(gradients[i]) * step, dtype=np.float64)) for i, step in direction.items())


def _is_sharded_by_hand(site: Site) -> bool:
    """Whether a site rules out the `vmap`: `shard_map` can't reach its axis, and explicit shardings wouldn't match."""
    shardings = [getattr(var.aval, "sharding", None) for var in site.eqn.outvars]
    return site.name == "shard_map" or any(sharding and sharding.mesh.explicit_axes for sharding in shardings)


class TwoPoints:
    """`program` at two points. It is compiled once, for all directions in the inputs at `moving`.

    Args:
        may_fail: Whether `program` differentiates code that may refuse it.

    Attributes:
        can_run: False if the program can't be batched, or would need too much memory.
    """

    def __init__(self, traced: TracedCall, moving: Sequence[int], program: Program, may_fail: bool = False) -> None:
        self._values, self._moving = traced.values, list(moving)
        self._zeros: dict[int, jax.Array] = {}
        self._compiled = shared_jit(self._both)
        self.can_run = False
        if (
            any(map(_is_sharded_by_hand, all_sites(traced.jaxpr)))
            or 2 * peak_bytes(traced.jaxpr, wide_dtype) > room_on_host()
        ):
            return

        axes = [0 if i in self._moving else None for i in range(len(self._values))]

        def batched(setting: jax.Array, *values: Any) -> list[jax.Array]:
            return jax.vmap(lambda *values: program(setting, values), axes, axis_name=_AXIS)(*values)

        with allow_promotion():
            pairs = substituted(self._values, moving, [jnp.stack([self._values[i]] * 2) for i in moving])
            own = [np.int32(0), *pairs]
            try:
                self._program = BoundedFunction(batched, own, _RUNS, float64=True)
            except Exception:
                # A callback or a solver may refuse to be batched. If the user's own program doesn't, the fault is ours.
                if not may_fail and try_tracing(
                    jax.vmap(Interpreter(traced.jaxpr, quiet_rule, sealed=True).__call__, axes), pairs
                ):
                    raise
                return
        self.can_run = True

    def _both(
        self, setting: Any, offsets: Any, steps: list[Any], consts: list[Any], values: list[Any]
    ) -> tuple[list[Any], Any]:
        pairs = []
        for i, step in zip(self._moving, steps):
            pairs.append(jnp.stack([wide(values[i]) + offset * wide(step) for offset in offsets]))
        return self._program(setting, *substituted(values, self._moving, pairs), consts=consts)

    def _step(self, direction: Direction, i: int) -> Any:
        """The direction's part for input `i`. It always has one dtype, so that a new direction compiles nothing."""
        dtype = jnp.promote_types(jnp.result_type(self._values[i]), jnp.float32)
        if i in direction:
            return np.asarray(direction[i], dtype)
        if i not in self._zeros:
            self._zeros[i] = jnp.zeros(jnp.shape(self._values[i]), dtype)
        return self._zeros[i]

    def __call__(self, direction: Direction, first: float, second: float, setting: int = 0) -> list[np.ndarray]:
        """The program's outputs at two offsets, with a leading axis for the two. They are NaN if a loop ran away."""
        check_deadline()
        steps = [self._step(direction, i) for i in self._moving]
        values = [jnp.asarray(value) for value in self._values]
        with enable_x64(True), allow_promotion():
            offsets = np.array([first, second], np.float64)
            outputs, finished = jax.device_get(
                self._compiled(np.int32(setting), offsets, steps, self._program.consts, values)
            )
        return [output if finished else np.full(output.shape, np.nan) for output in outputs]

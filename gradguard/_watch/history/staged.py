"""A watched step inside a `jit` of gradguard's own, for the two cases in which it can't just be called.

- A replay must not print or log again, so it runs the step with its side effects taken out.
- A state that is too large for snapshots is *held*: from the first failing step on, each step gives back the state that
  it got. When the host looks, some steps later, the failing step's arguments are still on the device.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._calls.call import NEEDS_VALUES, Call
from ..._jax.arrays import is_array
from ..._jax.placement import expects_accelerator
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.rewrite.local import quiet_rule
from .ending import Ending
from .flat import Flat, Results, Shape, Step, call
from .readings import are_bad, measure
from .roles import Inputs, Roles


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Fixed:
    """A leaf that passes through `jit` as it is. With its type, since 1 equals 1.0 and True."""

    value: Any
    type: type


def _packed(leaves: Sequence[Any], numbers: Collection[int] = ()) -> list[Any]:
    return [x if is_array(x) or i in numbers else _Fixed(x, type(x)) for i, x in enumerate(leaves)]


def _unpacked(leaves: Sequence[Any]) -> list[Any]:
    return [x.value if isinstance(x, _Fixed) else x for x in leaves]


class _Numbers:
    """Python numbers are constants of a program until one changes, as a step's index does. Then it is traced."""

    def __init__(self) -> None:
        self._first: dict[tuple[Shape, int], Any] = {}
        self._changed: set[tuple[Shape, int]] = set()
        self._can_be_traced = True

    def run(self, program: Callable[[list[Any]], Any], shape: Shape, leaves: Sequence[Any]) -> Any:
        """Call `program` on the packed leaves."""
        traced = set()
        for i, leaf in enumerate(leaves):
            if self._can_be_traced and type(leaf) in (int, float):
                if self._first.setdefault((shape, i), leaf) != leaf:
                    self._changed.add((shape, i))
                if (shape, i) in self._changed:
                    traced.add(i)
        try:
            return program(_packed(leaves, traced))
        except (*NEEDS_VALUES, TypeError, ValueError):  # the step takes such a number as a static argument
            if not traced:
                raise
            self._can_be_traced = False
            return program(_packed(leaves))


def _shapes(results: Results) -> _Fixed:
    count = len(results.returned.leaves)
    return _Fixed((results.returned.shape, results.in_place.shape, count, count + len(results.in_place.leaves)), tuple)


def _results(shapes: _Fixed, leaves: Sequence[Any], objects: Sequence[Any] = ()) -> Results:
    returned, in_place, count, end = shapes.value
    return Results(returned.build(leaves[:count]), in_place.build(leaves[count:end], objects), list(leaves[end:]))


def flat_step(fun: Step, shape: Shape) -> Callable[[list[Any]], list[Any]]:
    """The step, from the leaves of its arguments to those of its results. It works on copies of NNX objects."""
    return lambda leaves: call(fun, shape.build(leaves)).leaves


def abstract_results(fun: Step, arguments: Flat) -> Results:
    """What a step would leave, with a `ShapeDtypeStruct` for each array."""

    def step(leaves: list[Any]) -> tuple[_Fixed, list[Any]]:
        results = call(fun, arguments.shape.build(_unpacked(leaves)))
        return _shapes(results), _packed(results.leaves)

    shapes, leaves = jax.eval_shape(step, _packed(arguments.leaves))
    return _results(shapes, _unpacked(leaves))


class QuietStep:
    """Like `flat_step`, compiled, and with no print, check or record."""

    def __init__(self, fun: Step) -> None:
        def step(shape: Shape, leaves: list[Any]) -> list[Any]:
            traced = Call(flat_step(fun, shape), (_unpacked(leaves),), {}).trace()
            outs = Interpreter(traced.jaxpr, quiet_rule, sealed=True)(*traced.values)
            return _packed(traced.layout.result(outs))

        self._step, self._numbers = jax.jit(step, static_argnums=0), _Numbers()

    def __call__(self, shape: Shape, leaves: Sequence[Any]) -> list[Any]:
        return _unpacked(self._numbers.run(lambda packed: self._step(shape, packed), shape, leaves))


class HoldingStep:
    """The step, with its state held from its first fault on.

    Args:
        allowed: For each leaf of the state, the worst `Finiteness` that is no fault.
        is_donating: Whether the step donates its state.
    """

    def __init__(self, fun: Step, roles: Roles, allowed: np.ndarray, is_donating: bool) -> None:
        def step(inputs: Inputs, has_failed: Any, state: list[Any], data: list[Any]) -> Any:
            state = _unpacked(state)

            def plain_step() -> tuple[_Fixed, list[Any]]:
                results = call(fun, inputs.shape.build(inputs.joined(state, _unpacked(data))))
                return _shapes(results), _packed(results.leaves)

            # A CPU has the memory to store the results, and doing so more often leaves their last bits as they were.
            ending = Ending(plain_step) if expects_accelerator() else None
            shapes, packed = ending.result if ending else plain_step()
            leaves = _unpacked(packed)
            outputs = roles.outputs(inputs, _results(shapes, leaves))
            new = outputs.new_state(leaves)
            measured = measure(ending.again(new) if ending else new, [leaves[i] for i in outputs.losses])
            has_failed = has_failed | jnp.any(are_bad(measured, allowed, jnp))
            for old, i in zip(state, outputs.state):
                if i is not None and is_array(leaves[i]):
                    leaves[i] = jnp.where(~has_failed, leaves[i], _with_dtype(old, leaves[i].dtype))
            return has_failed, measured, shapes, _packed(leaves)

        self.program = jax.jit(step, static_argnums=0, donate_argnums=(2,) if is_donating else ())
        self._numbers, self._has_failed = _Numbers(), np.False_

    def __call__(self, inputs: Inputs, arguments: Flat) -> tuple[Results, jax.Array]:
        """The step's results, and what `measure` gave for those that it would have had."""

        def run(packed: list[Any]) -> Any:
            state, data = [packed[i] for i in inputs.state], [packed[i] for i in inputs.data]
            return self.program(inputs, self._has_failed, state, data)

        self._has_failed, measured, shapes, leaves = self._numbers.run(run, inputs.shape, arguments.leaves)
        return _results(shapes, _unpacked(leaves), arguments.objects), measured

    def release(self) -> None:
        """Let the state move again."""
        self._has_failed = np.False_


def _with_dtype(value: Any, dtype: Any) -> jax.Array:
    value = jnp.asarray(value)
    return value if value.dtype == dtype else value.astype(dtype)

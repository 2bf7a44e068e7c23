"""Finds the elementwise operations that a train step ends with, so that they can be computed twice.

A `HoldingStep` must check all of its results before it overwrites any of its state. Storing them meanwhile would take
two copies of the parameters under Adam. So the optimizer's arithmetic is done once to be checked, and once to be kept:

    gradients --+-- barrier -- update -- measure -- has it failed?
                |                                        |
                +------------- update ---------------- select

`gg.guard` is handed the optimizer, and so simply runs all of it twice, with `TracedStep.preview`. Here the optimizer is
somewhere inside the user's step. It is taken to be all that follows the last operations which aren't elementwise.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from ..._jax.arrays import is_tracer
from ..._jax.meshes import barrier
from ..._jaxpr.interpreter import Interpreter, Rule
from ..._jaxpr.sites import ELEMENTWISE, Site
from ..._training.traced_step import TracedStep


class _TailValue(NamedTuple):
    """The result of an elementwise operation, and how to compute it again. Holding `value` keeps its `id` unique."""

    value: Any
    operation: Callable[[list[Any]], Any]
    operands: list[Any]


def _is_plain(sharding: Any) -> bool:
    """Whether a `jit`'s sharding can be replaced by a sharding constraint. An unspecified one is no `Sharding`."""
    if isinstance(sharding, jax.NamedSharding):
        return sharding.mesh.are_all_axes_auto and sharding.memory_kind in (None, "device")
    return not isinstance(sharding, jax.sharding.Sharding)


def _is_plain_jit(site: Site) -> bool:
    params = site.eqn.params
    return site.name == "jit" and all(map(_is_plain, [*params["in_shardings"], *params["out_shardings"]]))


class ElementwiseTail:
    """Runs a function without arguments, inside `jit`, and notes each value that an elementwise operation makes.

    Nested `jit`s are inlined on the way, since the user's step is usually one.

    Attributes:
        result: What the function returned.
    """

    def __init__(self, fun: Callable[[], Any]) -> None:
        self._made: dict[int, _TailValue] = {}  # in the order in which they were made
        traced = TracedStep(fun)
        self.result = traced.run(traced.inputs, self._choose)

    def again(self, values: Sequence[Any]) -> list[Any]:
        """Compute some of the results again. The operands pass a barrier, so that XLA doesn't merge the two."""
        needed = {id(value): value for value in values}
        for key, made in reversed(self._made.items()):
            if key in needed:
                needed.update((id(operand), operand) for operand in made.operands)
        operands = {key: x for key, x in needed.items() if is_tracer(x) and key not in self._made}
        # As a list, since JAX would sort a dict by `id`, and so compile another program in each process.
        copies = dict(zip(operands, barrier(list(operands.values()))))
        for key, made in self._made.items():
            if key in needed:
                copies[key] = made.operation([copies.get(id(operand), operand) for operand in made.operands])
        return [copies.get(id(value), value) for value in values]

    def _choose(self, site: Site) -> Rule | None:
        if not all(map(_is_plain_jit, site.lineage[1:])):
            return None
        if _is_plain_jit(site):
            return self._inlined
        return self._entrywise if site.name in ELEMENTWISE or site.name == "broadcast_in_dim" else None

    def _noted(self, operation: Callable[[list[Any]], Any], operands: list[Any]) -> Any:
        value = operation(operands)
        if not any(value is operand for operand in operands):
            self._made[id(value)] = _TailValue(value, operation, operands)
        return value

    def _entrywise(self, interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        return [self._noted(lambda operands: interpreter.default(site, operands)[0], args)]

    def _inlined(self, interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        params = site.eqn.params
        outs = interpreter.body(site, 0, list(map(self._constrained, args, params["in_shardings"])))
        return list(map(self._constrained, outs, params["out_shardings"]))

    def _constrained(self, value: Any, sharding: Any) -> Any:
        if not isinstance(sharding, jax.NamedSharding):
            return value
        return self._noted(lambda operands: lax.with_sharding_constraint(operands[0], sharding), [value])

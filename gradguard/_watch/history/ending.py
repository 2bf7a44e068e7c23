"""The entrywise arithmetic that a step ends with, done a second time.

A step that holds its state must see all of its results before it writes any. Storing them for that would take two
copies of the parameters under Adam. So the optimizer's arithmetic is done once to be looked at, and once to be written:

    gradients --+-- barrier -- update -- measure -- has it failed?
                |                                        |
                +------------- update ---------------- select

The guard does the same with `Rehearsal`. It is handed the optimizer, while here that has to be found in the step.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from ..._calls.call import Call
from ..._jax.arrays import is_tracer
from ..._jax.meshes import barrier
from ..._jaxpr.interpreter import Interpreter, Rule
from ..._jaxpr.sites import ELEMENTWISE, Site


class _Made(NamedTuple):
    """`value` is kept so that its `id` stays its own."""

    value: Any
    operation: Callable[[list[Any]], Any]
    operands: list[Any]


def _is_plain(sharding: Any) -> bool:
    """Whether a `jit`'s sharding can be a constraint instead. One that isn't specified is no `Sharding`."""
    if isinstance(sharding, jax.NamedSharding):
        return sharding.mesh.are_all_axes_auto and sharding.memory_kind in (None, "device")
    return not isinstance(sharding, jax.sharding.Sharding)


def _is_plain_jit(site: Site) -> bool:
    params = site.eqn.params
    return site.name == "jit" and all(map(_is_plain, [*params["in_shardings"], *params["out_shardings"]]))


class Ending:
    """Runs a function without arguments under `jit`, and notes which of its values are made entry by entry.

    Attributes:
        result: The function's.
    """

    def __init__(self, fun: Callable[[], Any]) -> None:
        self._made: dict[int, _Made] = {}  # in the order in which they were made
        traced = Call(fun, (), {}).in_place().trace()
        outs = Interpreter(traced.jaxpr, self._choose)(*traced.values)
        self.result = traced.layout.result(outs, ((), {}))

    def again(self, values: Sequence[Any]) -> list[Any]:
        """Some of its results, from operations that XLA won't merge with the first ones."""
        needed = {id(value): value for value in values}
        for key, made in reversed(self._made.items()):
            if key in needed:
                needed.update((id(operand), operand) for operand in made.operands)
        copies = barrier({key: x for key, x in needed.items() if is_tracer(x) and key not in self._made})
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
            self._made[id(value)] = _Made(value, operation, operands)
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

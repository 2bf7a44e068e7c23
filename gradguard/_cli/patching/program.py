"""The jaxpr and the named results of one call of a jitted function, for finding out what became of a NaN in it."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._calls.call import NEEDS_VALUES, Call, TracedCall
from ..._calls.layout import ResultLayout
from ..._checked.discarded.choices import Choices
from ..._jax.arrays import is_array, is_inexact, is_traced
from ..._jax.equations import jaxpr_and_consts
from ..._jaxpr.finiteness import FINITE, worst
from ..._jaxpr.graph import Graph
from ..._jaxpr.sites import bodies
from .allowed import AllowList


class JittedCall:
    """One call of a jitted function, or of a loop such as `lax.scan`. Nothing is worked out until it is needed."""

    def __init__(self, fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.fun, self.args, self.kwargs = fun, args, kwargs

    def taken_apart(self) -> Call:
        """The call with its arguments as they are now. This isn't cached, since the call changes NNX objects."""
        return Call(self.fun, self.args, self.kwargs)

    @cached_property
    def traced(self) -> TracedCall:
        """The call, traced with its arrays as the inputs. That is cheap, since JAX has cached the function's jaxpr."""
        call = self.taken_apart().noting_changes()
        try:
            return call.keeping(lambda leaf: isinstance(leaf, jax.Array | np.ndarray)).trace()
        except NEEDS_VALUES:  # a NumPy array is a setting, such as a loop's length
            return call.keeping(lambda leaf: isinstance(leaf, jax.Array)).trace()

    @cached_property
    def choices(self) -> Choices:
        return Choices(Graph(self.traced.jaxpr))

    @property
    def identity(self) -> Hashable:
        """A key for the compiled program. Calls with other static arguments have another."""
        return tuple(body.jaxpr for eqn in self.traced.jaxpr.eqns for body in bodies(eqn))

    @cached_property
    def _positions(self) -> dict[str, int]:
        """For the name of each result, such as `output[0]['w']`, its position among the jaxpr's outputs."""
        layout = self.traced.layout
        return {layout.name(i): i for i in range(layout.count)} | {each.name: each.output for each in layout.changes}

    def bad_arguments(self) -> list[str]:
        """The names of the arguments that aren't finite."""
        call = self.taken_apart()
        return [name for name, leaf in zip(call.leaf_names, call.leaves) if _is_bad(leaf)]

    def positions_of(self, names: list[str]) -> set[int]:
        return {self._positions[name] for name in names if name in self._positions}

    def bad_results(self, result: Any, allowed: AllowList) -> list[str]:
        """The names of the arrays that aren't finite, in the result and in the NNX objects among the arguments."""
        layout, call = ResultLayout(), self.taken_apart()
        outs = layout.fill(result)
        named = {layout.name(i): outs[i] for i in range(layout.count)}
        named |= {call.leaf_names[i].removesuffix(".value"): call.leaves[i] for i in call.structure.in_objects}
        return [name for name, x in named.items() if not allowed.covers_output(name) and _is_bad(x)]

    def carries_on(self, arguments: list[str], result: str) -> bool:
        """Whether a NaN in one of `arguments` would reach `result` with the same shape, as in a training state."""
        if result not in self._positions:
            return False
        graph = self.choices.graph
        slot = graph.outputs[self._positions[result]]
        given = [each for each, name in zip(graph.inputs, self.traced.names) if name in arguments]
        return slot in self.choices.reached_by_a_nan(
            x for x in given if graph.avals[x].shape == graph.avals[slot].shape
        )


class JittedLowering(JittedCall):
    """A call of a jitted function's `lower`, whose arguments may be just shapes."""

    @cached_property
    def choices(self) -> Choices:
        jitted: Any = self.fun
        return Choices(Graph(jaxpr_and_consts(jitted.trace(*self.args, **self.kwargs).jaxpr)[0]))


def _is_bad(array: Any) -> bool:
    """Whether a leaf is an array with a NaN or an infinity."""
    if not is_array(array):
        return False
    if not (is_traced([array]) and is_inexact(array)):
        return worst(array) != FINITE
    flags: list[Any] = []  # under an eager `vmap`, a callback is the way to a tracer's values
    jax.debug.callback(flags.append, ~jnp.isfinite(array).all())
    return any(flags)

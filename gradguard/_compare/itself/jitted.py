"""One way of running a function, compiled as a whole, and the results that it gives."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax

from ..._delivery.deadline import check_deadline
from ..._float64.widen import wide, widened
from ..._jaxpr.flat import lower
from ..._jaxpr.interpreter import Choose, Interpreter, no_rule
from ..._jaxpr.rewrite.side_effects import quiet_rule
from ..._replay.meshes import FlatFunction
from ..summary import Summary, summarize


class Results:
    """The arrays that one run has given, in the order of `Program.names`."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays = jax.block_until_ready(list(arrays))

    @cached_property
    def summaries(self) -> list[Summary]:
        return list(map(summarize, self.arrays))


class Jitted:
    """A flat function under `jit`, with its arguments and the mesh that the user had set. It is traced at once.

    What the function closes over is compiled in as a constant, as in the user's own `jit`. XLA rewrites arithmetic on
    constants that it would leave alone on arguments.
    """

    def __init__(self, fun: FlatFunction, arguments: Sequence[Any], mesh: jax.sharding.Mesh) -> None:
        self.arguments, self.mesh = list(arguments), mesh
        with jax.set_mesh(mesh):
            self.jaxpr, self.constants = lower(fun, self.arguments)

    def function(self, choose: Choose = no_rule, inline: bool = False) -> FlatFunction:
        """The traced function, with rules in place of some equations. It is not to be differentiated.

        Prints are left out. Those of a custom derivative come in only once the function has been differentiated.
        """
        interpreter = Interpreter(self.jaxpr, lambda site: quiet_rule(site) or choose(site), inline=inline)
        return lambda *arguments: interpreter(*self.constants, *arguments)

    def changed(self, choose: Choose) -> "Jitted":
        return Jitted(self.function(choose), self.arguments, self.mesh)

    def in_64_bits(self) -> "Jitted":
        """The same program with every float widened, on the same devices. 64-bit types must be switched on."""
        program = widened(self.jaxpr, exact_constants=True)
        return Jitted(lambda *arguments: program(*map(wide, [*self.constants, *arguments])), self.arguments, self.mesh)

    @cached_property
    def lowered(self) -> jax.stages.Lowered:
        with jax.set_mesh(self.mesh):
            return jax.jit(self.function()).lower(*self.arguments)

    def run(self, options: Mapping[str, Any] | None = None) -> Results:
        """Compile and run it. `options` are XLA's."""
        check_deadline()
        with jax.set_mesh(self.mesh):
            compiled = self.lowered.compile(dict(options)) if options else self._compiled
            return Results(compiled(*self.arguments))

    @cached_property
    def _compiled(self) -> jax.stages.Compiled:
        return self.lowered.compile()

    def on(self, arguments: Sequence[Any]) -> "Jitted":
        """The same program on other arguments of the same types and shardings. It shares what has been compiled."""
        other = copy.copy(self)
        other.arguments = list(arguments)
        return other

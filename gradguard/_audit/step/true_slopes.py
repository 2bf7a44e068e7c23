"""The slope of a loss that the step returns, found by differentiating all that the loss was computed with."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._compare.program import Program, trace_subject
from ..._jax.arrays import is_inexact
from ..._jax.custom_rules import with_forwarding_mended
from ..._jax.equations import with_params
from ..._jax.meshes import under_mesh
from ..._jax.primitives import without_dead_code
from ..._jaxpr.flat import substituted
from ..._jaxpr.graph import Graph
from ..._jaxpr.interpreter import Interpreter, Rule, has_user_rule
from ..._jaxpr.rewrite.side_effects import quiet_rule
from ..._jaxpr.sites import SEALED, Path, Site
from .train_step import Leaf, Loss, TrainStep


class TrueSlopes:
    """Differentiates the mean of a loss. An explicit `stop_gradient` holds, and so do the rules of JAX and libraries.

    Attributes:
        user_rules: The calls of functions with a custom derivative of the user's own.
    """

    def __init__(self, step: TrainStep, loss: Loss, inputs: Sequence[Any], holds_draws: bool = False) -> None:
        self._step, self._inputs, self._holds_draws = step, inputs, holds_draws
        self._jaxpr = without_dead_code(with_params(step.traced.jaxpr, with_forwarding_mended), loss.output)
        self._graph = Graph(self._jaxpr, SEALED)
        self.user_rules = [node.site for node in self._graph.nodes if has_user_rule(node.site)]

    @cached_property
    def computed_outside(self) -> set[Path]:
        """The operations outside any `jax.grad` that give it a value of the parameters and the batch.

        A target in Q-learning is such a value. To the user it is a constant, just as one behind a `stop_gradient` is.
        """
        graph, step = self._graph, self._step
        learned = graph.downstream(graph.inputs[leaf.input] for leaf in step.parameters)
        learned &= graph.downstream(graph.inputs[i] for argument in step.data for i in argument)
        outside = set()
        for node in graph.nodes:
            readers = [reader for slot in node.outs if slot in learned for reader in graph.consumers.get(slot, ())]
            if not node.site.differentiated and any(reader.site.differentiated for reader in readers):
                outside.add(node.site.path)
        return outside

    def of_parameters(self, constant: Collection[Path] = (), trusted: Collection[Site] = ()) -> dict[Leaf, np.ndarray]:
        """The slopes in 64 bits, with the results of the `constant` operations held.

        Of the user's own derivative rules, only the `trusted` ones are used. The others' functions are differentiated.
        """
        opened = {site.path for site in self.user_rules} - {site.path for site in trusted}

        def choose(site: Site) -> Rule | None:
            if site.path in constant:
                return _without_slope
            return _without_rule if site.path in opened else quiet_rule(site)

        forward = Interpreter(self._jaxpr, choose, sealed=True)
        return self._differentiate(lambda values: jnp.mean(forward(*values)[0]))

    def _differentiate(self, loss: Callable[[list[Any]], Any]) -> dict[Leaf, np.ndarray]:
        parameters = self._step.parameters
        positions = [leaf.input for leaf in parameters]
        others = [i for i in range(len(self._inputs)) if i not in positions]

        def of_both(chosen: list[Any], rest: list[Any]) -> Any:
            return loss(substituted(substituted(self._inputs, positions, chosen), others, rest))

        with under_mesh(self._step.abstract_mesh):
            arguments = [self._inputs[i] for i in positions], [self._inputs[i] for i in others]
            subject = trace_subject(of_both, 0, False, arguments, {})
        program = Program(subject, holds_draws=self._holds_draws)
        runner = program.runner_for(program.wide[0])
        with program.in_64_bits():
            return dict(zip(parameters, map(np.asarray, runner(program.wide_inputs())[1:]), strict=True))


def _without_slope(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    return interpreter.default(site, [lax.stop_gradient(x) if is_inexact(x) else x for x in args])


def _without_rule(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    return interpreter.enter(site, args)

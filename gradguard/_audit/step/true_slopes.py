"""The slope of a loss that the step returns, found by differentiating all that the loss was computed with."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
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
from ..._report import Frame
from ..setup import CheckSkipped
from .lines import custom_call
from .train_step import Leaf, Loss, TrainStep

Slopes = dict[Leaf, np.ndarray]
# A slope under this share of the largest is rounding. That of a bias before a normalisation is 0 in exact arithmetic.
NEGLIGIBLE = 1e-9
MAX_RULES_TRIED = 4
_NOT_DIFFERENTIABLE = (TypeError, ValueError, NotImplementedError)


def norm_of(x: np.ndarray) -> float:
    """The Euclidean norm of all entries of a real or complex array."""
    return float(np.linalg.norm(x.ravel()))


class TrueSlopes:
    """Differentiates the mean of a loss in 64 bits. A leaf whose slope is zero or not finite is left out.

    An explicit `stop_gradient` holds, and so do the derivative rules of JAX and of libraries. The user's own don't.

    Args:
        stacked: The leaves that have an equal row for each device. Those rows count as one parameter.

    Attributes:
        user_rules: The functions with a custom derivative of the user's own, by the user's stack at their call.
    """

    def __init__(
        self, step: TrainStep, loss: Loss, inputs: Sequence[Any], stacked: Collection[Leaf], holds_draws: bool
    ) -> None:
        self.loss = loss
        self._step, self._inputs, self._stacked, self._holds_draws = step, inputs, stacked, holds_draws
        self._jaxpr = without_dead_code(with_params(step.traced.jaxpr, with_forwarding_mended), loss.output)
        self._graph = Graph(self._jaxpr, SEALED)
        self.user_rules: dict[tuple[Frame, ...], list[Path]] = {}
        for site in (node.site for node in self._graph.nodes if has_user_rule(node.site)):
            self.user_rules.setdefault(tuple(custom_call(site) or site.frames), []).append(site.path)

    @cached_property
    def slopes(self) -> Slopes:
        """What is computed outside `jax.grad` counts as constant, except for the leaves that this leaves no slope."""
        slopes = self._slopes_inside_grad()
        return self._slopes_through_all | slopes if len(slopes) < len(self._step.parameters) else slopes

    @cached_property
    def _slopes_through_all(self) -> Slopes:
        if self._computed_outside:
            with contextlib.suppress(*_NOT_DIFFERENTIABLE):
                return self._differentiate((), ())
        return {}

    def _slopes_inside_grad(self) -> Slopes:
        if self.user_rules:
            with contextlib.suppress(*_NOT_DIFFERENTIABLE):  # a function with a rule may have no other derivative
                return self._with_rules(())
        try:
            return self._with_rules(self.user_rules)
        except _NOT_DIFFERENTIABLE as error:
            reason = str(error).partition(". ")[0].partition("\n")[0]
            raise CheckSkipped(f"the loss can't be differentiated as the step computes it: {reason}") from error

    def other_readings(self) -> Iterator[Slopes]:
        """The slopes under other readings of what the step means. They are computed only if they are needed."""
        yield self._slopes_through_all
        # A loss with an entry for each seed of a `vmap`, or for each device's own model, stands for their sum.
        if (size := self._graph.avals[self._graph.outputs[0]].size) > 1:
            models = [leaf for leaf, slope in self.slopes.items() if slope.shape[:1] == (size,)]
            yield {leaf: size * self.slopes[leaf] for leaf in models if leaf not in self._stacked}

    def rule_with(self, test: Callable[[Slopes], bool]) -> Sequence[Frame]:
        """The call of a function whose custom derivative, if it is used, gives slopes that pass a test."""
        for call in list(self.user_rules)[:MAX_RULES_TRIED]:
            with contextlib.suppress(*_NOT_DIFFERENTIABLE):
                if test(self._with_rules([call])):
                    return call
        return ()

    def _with_rules(self, calls: Collection[tuple[Frame, ...]]) -> Slopes:
        """The slopes with the user's own rules for some of the `user_rules`."""
        return self._differentiate(self._computed_outside, calls)

    @cached_property
    def _computed_outside(self) -> set[Path]:
        """The operations outside any `jax.grad` that give it a value of the parameters and the batch.

        A target in Q-learning is such a value. To the user it is a constant, just as one behind a `stop_gradient` is.
        """
        graph, step = self._graph, self._step
        learned = graph.downstream(graph.inputs[i] for i in step.parameter_inputs)
        learned &= graph.downstream(graph.inputs[i] for i in step.data_inputs)
        outside = set()
        for node in (node for node in graph.nodes if not node.link and not node.site.differentiated):
            readers = graph.search(learned.intersection(node.outs), True, lambda reader: reader.link)
            if any(reader.site.differentiated for reader in readers):
                outside.add(node.site.path)
        return outside

    def _differentiate(self, constant: Collection[Path], trusted: Collection[tuple[Frame, ...]]) -> Slopes:
        opened = {path for call, paths in self.user_rules.items() if call not in trusted for path in paths}

        def choose(site: Site) -> Rule | None:
            if site.path in constant:
                return _without_slope
            return _without_rule if site.path in opened else quiet_rule(site)

        forward, parameters = Interpreter(self._jaxpr, choose, sealed=True), self._step.parameters
        positions = self._step.parameter_inputs

        def loss(chosen: list[Any], inputs: list[Any]) -> Any:
            return jnp.mean(forward(*substituted(inputs, positions, chosen))[0])

        with under_mesh(self._step.abstract_mesh):
            others = substituted(self._inputs, positions, [None] * len(positions))
            subject = trace_subject(loss, 0, False, ([self._inputs[i] for i in positions], others), {})
        program = Program(subject, holds_draws=self._holds_draws)
        runner = program.runner_for(program.wide[0])
        with program.in_64_bits():
            slopes = dict(zip(parameters, map(np.asarray, runner(program.wide_inputs())[1:]), strict=True))

        for leaf in set(slopes).intersection(self._stacked):
            slopes[leaf] = np.broadcast_to(slopes[leaf].sum(0), slopes[leaf].shape)
        norms = {leaf: size for leaf, slope in slopes.items() if np.isfinite(size := norm_of(slope))}
        return {leaf: slopes[leaf] for leaf, size in norms.items() if size > NEGLIGIBLE * max(norms.values())}


def _without_slope(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    return interpreter.default(site, [lax.stop_gradient(x) if is_inexact(x) else x for x in args])


def _without_rule(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    return interpreter.enter(site, args)

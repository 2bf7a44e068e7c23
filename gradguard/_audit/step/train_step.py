"""A user's train step as a jaxpr, with the places of its state, its data and its losses."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._calls import flax_nnx
from ..._calls.call import NEEDS_VALUES, Call, TracedCall
from ..._calls.leaks import leaving_no_tracer
from ..._calls.wrapping import is_jitted
from ..._jax.arrays import is_array, is_inexact, is_traced
from ..._jax.meshes import current_mesh
from ..._jax.patches.cache_keys import float64_context
from ..._jax.tracing import is_staging
from ..._jaxpr.flat import substituted
from ..._jaxpr.graph import Graph
from ..._jaxpr.rewrite.callbacks import with_exit_barrier
from ..._watch.history import flat
from ..._watch.history.flat import FlatTree, StepResults, UserStep
from ..._watch.history.roles import RoleFinder, shapes_of
from ..._watch.history.stored import copied
from ..._watch.history.unjitted import StepLogger


class Leaf(NamedTuple):
    """A leaf of the state, with its positions among the jaxpr's inputs and outputs."""

    name: str
    input: int
    output: int


class Loss(NamedTuple):
    name: str
    output: int


class TrainStep:
    """Takes any step that `gg.watch` takes, and finds the roles of its arguments in the same way.

    Attributes:
        traced: The step, from all arrays in its arguments to all in its results, NNX objects included.
        state: The arrays that the step returns anew.
        data: For each argument that isn't state, the positions of its arrays among the inputs.
        has_python_integers: Whether it is passed an `int`, which the jaxpr takes for a constant.
    """

    def __init__(self, fun: Callable[..., Any], loss: Callable[[Any], Any] | None, args: Any, kwargs: Any) -> None:
        function, module = flax_nnx.unbound(fun)
        self._step = UserStep(function, loss, is_jitted(function))
        self._arguments = flat.flatten(((*module, *args), kwargs))
        if is_staging() or is_traced(self._arguments.leaves):
            raise TypeError("An audit needs concrete arrays, so call it outside jit, vmap and grad.")
        self.mesh, self.abstract_mesh = current_mesh(), jax.sharding.get_abstract_mesh()
        self._roles = RoleFinder(function)
        self.traced, self._leaves, results = self._trace(self._arguments)

        inputs = self._roles.inputs(self._arguments)
        outputs = self._roles.outputs(inputs, results)
        arrays = [i for i, leaf in enumerate(self._leaves) if is_array(leaf)]
        input_of = {i: self.traced.closed + k for k, i in enumerate(arrays)}
        numbered = self.traced.layout.result([np.int32(k) for k in range(self.traced.layout.size)])
        output_of = {i: int(k) for i, k in enumerate(numbered) if is_array(k)}

        pairs = zip(inputs.state, outputs.state)
        self.state = [
            Leaf(inputs.names[i], input_of[i], output_of[k]) for i, k in pairs if k in output_of and i in input_of
        ]
        self.losses = [
            Loss(name, output_of[k]) for name, k in zip(outputs.loss_names, outputs.losses) if k in output_of
        ]
        by_argument: dict[Any, list[int]] = {}
        for i in inputs.data:
            if i in input_of:
                by_argument.setdefault(inputs.paths[i][:2], []).append(input_of[i])
        self.data = list(by_argument.values())
        self.has_python_integers = any(type(self._leaves[i]) is int for i in inputs.data)

    def _trace(self, arguments: FlatTree) -> tuple[TracedCall, list[Any], StepResults]:
        """The step's jaxpr, the leaves that it was traced on, and its results, of which only the types may be used."""
        leaves = list(arguments.leaves)
        try:
            traced, results = self._trace_python(arguments, leaves)
        except NEEDS_VALUES:
            if self._step.is_jitted:
                raise
            return self._trace_log(arguments)

        # A counter that starts as a Python number, as that of Flax's `TrainState` does, has to advance like the rest.
        inputs = self._roles.inputs(arguments)
        pairs = zip(inputs.state, self._roles.outputs(inputs, results).new_state(results.leaves))
        if counters := [i for i, new in pairs if not is_array(leaves[i]) and (is_array(new) or new != leaves[i])]:
            with_arrays = substituted(leaves, counters, [jnp.asarray(leaves[i]) for i in counters])
            try:
                traced, results = self._trace_python(arguments, with_arrays)
            except NEEDS_VALUES:
                return traced, leaves, results
            leaves = with_arrays
        return traced, leaves, results

    def _trace_python(self, arguments: FlatTree, leaves: list[Any]) -> tuple[TracedCall, StepResults]:
        seen: list[StepResults] = []

        def flat_step(leaves: Sequence[Any]) -> list[Any]:
            seen.append(flat.call(self._step, arguments.structure.build(leaves)))
            return seen[0].leaves

        with leaving_no_tracer([self._step.fun, *leaves]):
            traced = self._traced(flat_step, arguments, leaves)
        self._guess_roles(arguments, seen[0])
        return traced, seen[0]

    def _trace_log(self, arguments: FlatTree) -> tuple[TracedCall, list[Any], StepResults]:
        """For Python code that reads its arrays: run it once on copies, and trace the JAX operations that it did."""
        logger, copies = StepLogger(), self._copied(arguments)
        results = logger.run(self._step, copies)
        self._guess_roles(arguments, results)
        inputs = self._roles.inputs(arguments)
        logged = logger.finish(copies, results, inputs, self._roles.outputs(inputs, results))

        def flat_step(leaves: Sequence[Any]) -> list[Any]:
            constants = list(logged.constants)
            for k, i in logged.passed.items():
                if is_array(leaves[i]):
                    constants[k] = jnp.reshape(leaves[i], np.shape(constants[k]))
            # None would vanish from the flat results, and move those after it.
            return ["unknown" if x is None else x for x in logged.program.run([*leaves, *constants])]

        return self._traced(flat_step, arguments, arguments.leaves), arguments.leaves, results

    def _traced(self, flat_step: Callable[..., Any], arguments: FlatTree, leaves: Sequence[Any]) -> TracedCall:
        call = Call(flat_step, (list(leaves),), {})
        call.leaf_names = self._roles.inputs(arguments).names
        with float64_context(True):  # a jitted function that JAX has traced before has lost its constants' digits
            traced = call.trace()
        return dataclasses.replace(traced, jaxpr=with_exit_barrier(traced.jaxpr), call=call)

    def _guess_roles(self, arguments: FlatTree, results: StepResults) -> None:
        if not self._roles.are_guessed:
            self._roles.guess(arguments, shapes_of(arguments.leaves), results.returned)

    @staticmethod
    def _copied(arguments: FlatTree) -> FlatTree:
        leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in copied(arguments.leaves)]
        return arguments.structure.build(leaves)

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.traced.jaxpr)

    @cached_property
    def parameters(self) -> list[Leaf]:
        """The floating-point leaves that a loss reads, unlike an optimizer's. If there is no loss, all of them."""
        graph = self.graph
        read = graph.upstream(graph.outputs[loss.output] for loss in self.losses)
        floats = [leaf for leaf in self.state if is_inexact(self.traced.values[leaf.input])]
        return [leaf for leaf in floats if graph.inputs[leaf.input] in read or not self.losses]

    def next_inputs(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The inputs of the step after, if that gets the same batch."""
        return substituted(inputs, [leaf.input for leaf in self.state], [outputs[leaf.output] for leaf in self.state])

    def changes_between_calls(self) -> bool:
        """Whether Python code around the jaxpr makes it another program each time, as with a key from a generator."""
        if self._step.is_jitted:
            return False
        # Tracing leaves a stream of keys as it was, so the step has to run for real. It does so on copies.
        flat.call(self._step, self._copied(self._arguments))
        again, _, _ = self._trace(self._arguments)
        return _as_text(again) != _as_text(self.traced)


def _as_text(traced: TracedCall) -> str:
    """A program with its constants, but without the addresses of the Python functions that it holds."""
    return re.sub(r" at 0x\w+", "", str([traced.jaxpr, *traced.values[: traced.closed]]))

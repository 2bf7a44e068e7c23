"""A user's train step as a jaxpr, with the places of its state, its data and its losses."""

import contextlib
import dataclasses
import functools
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
from ..._jaxpr.sites import MOVES
from ..._watch.history import flat
from ..._watch.history.flat import FlatTree, StepResults, UserStep
from ..._watch.history.losses import find_losses, names_a_loss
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
        if isinstance(fun, functools.partial) and flat.flatten((fun.args, fun.keywords)).objects:
            fun, args, kwargs = fun.func, (*fun.args, *args), fun.keywords | kwargs
        function, module = flax_nnx.unbound(fun)
        self._step = UserStep(function, loss, is_jitted(function))
        self._arguments = arguments = flat.flatten(((*module, *args), kwargs))
        _require_traceable(function, arguments.leaves)
        self.mesh, self.abstract_mesh = current_mesh(), jax.sharding.get_abstract_mesh()
        self._roles, self._has_python_state = RoleFinder(function), False
        self.traced, leaves, results = self._trace(arguments)

        arrays = [i for i, leaf in enumerate(leaves) if is_array(leaf)]
        input_of = {i: self.traced.closed + k for k, i in enumerate(arrays)}
        numbered = self.traced.layout.result([np.int32(k) for k in range(self.traced.layout.size)])
        output_of = {i: int(k) for i, k in enumerate(numbered) if is_array(k)}
        self._drop_lookalikes(input_of, output_of, results)
        self._carry_scalars(input_of, output_of, results)

        inputs = self._roles.inputs(arguments)
        outputs = self._roles.outputs(inputs, results)
        pairs = [(i, k) for i, k in zip(inputs.state, outputs.state) if i in input_of and k in output_of]
        self.state = [Leaf(inputs.names[i], input_of[i], output_of[k]) for i, k in pairs]
        self.losses = [
            Loss(name, output_of[k]) for name, k in zip(outputs.loss_names, outputs.losses) if k in output_of
        ]
        if not self.losses and not loss:  # a sum of losses in the state, such as NNX's metrics keep, has the same slope
            sums = {
                k: (inputs.paths[i], leaves[i])
                for i, k in pairs
                if names_a_loss(inputs.paths[i]) and not np.ndim(leaves[i])
            }
            self.losses = [Loss("the loss", output_of[k]) for k in find_losses(sums)]
        by_argument: dict[Any, list[int]] = {}
        for i in inputs.data:
            if i in input_of:
                by_argument.setdefault(inputs.paths[i][:2], []).append(input_of[i])
        self.data = list(by_argument.values())
        self.has_python_integers = any(type(leaves[i]) is int for i in inputs.data)

    def _drop_lookalikes(self, input_of: dict[int, int], output_of: dict[int, int], results: StepResults) -> None:
        """A bare array may merely have the shape of a result: of each device's loss, or of the model's predictions."""
        graph, inputs = self.graph, self._roles.inputs(self._arguments)
        shapes = shapes_of(self._arguments.leaves)
        for i, k in zip(inputs.state, self._roles.outputs(inputs, results).state):
            if i and len(inputs.paths[i]) == 2 and i in input_of and k in output_of:
                old, new = graph.inputs[input_of[i]], graph.outputs[output_of[k]]
                is_other_kind = is_inexact(graph.avals[old]) != is_inexact(graph.avals[new])
                is_of_a_loss = (last := graph.origin(new, MOVES)) and last.site.differentiated
                if is_other_kind or is_of_a_loss or old not in graph.upstream([new]):
                    shapes[i] = None
        self._roles.guess(self._arguments, shapes, results.returned)

    def _carry_scalars(self, input_of: dict[int, int], output_of: dict[int, int], results: StepResults) -> None:
        """A bare scalar may be a bias or a learning rate. It is state if a result is that scalar plus an update."""
        graph, inputs, paths = self.graph, self._roles.inputs(self._arguments), results.returned.paths()
        bare = {graph.inputs[input_of[i]]: i for i in inputs.data if i in input_of and len(inputs.paths[i]) == 2}
        for k, path in enumerate(paths):
            node = graph.origin(graph.outputs[output_of[k]], MOVES) if k in output_of else None
            if node and node.name in ("add", "sub") and not graph.avals[graph.outputs[output_of[k]]].shape:
                old = graph.copied_from(node.ins[0], ["convert_element_type"])
                if old in bare and not node.site.differentiated:
                    self._roles.carry(inputs.paths[bare[old]], path)

    def _trace(self, arguments: FlatTree) -> tuple[TracedCall, list[Any], StepResults]:
        """The step's jaxpr, the leaves that it was traced on, and its results, of which only the types may be used."""
        leaves = list(arguments.leaves)
        try:
            traced, results = self._trace_python(arguments, leaves)
        except NEEDS_VALUES:
            if self._step.is_jitted:
                raise
            return self._trace_log(arguments)
        except flax_nnx.closure_errors() as error:
            raise TypeError(
                "The step changes an NNX object that isn't among its arguments, so it can't be run on a copy. Pass the "
                "model and the optimizer to it, and not through a closure or nnx.cached_partial."
            ) from error

        # State may start as a Python number, as the counter of Flax's `TrainState` does, or a bias of 0.0.
        inputs = self._roles.inputs(arguments)
        new_state = self._roles.outputs(inputs, results).new_state(results.leaves)
        numbers = [
            i
            for i, new in zip(inputs.state, new_state)
            if not is_array(leaves[i]) and (is_array(new) or new != leaves[i])
        ]
        if sum(is_array(leaf) and not leaf.shape for leaf in results.returned.leaves) > 1:
            numbers += [i for i in inputs.data if type(leaves[i]) is float and len(inputs.paths[i]) == 2]
        if numbers:
            with_arrays = substituted(leaves, numbers, [jnp.asarray(leaves[i]) for i in numbers])
            with contextlib.suppress(*NEEDS_VALUES, TypeError, ValueError):  # the step takes one as a static argument
                traced, results = self._trace_python(arguments, with_arrays)
                leaves = with_arrays
        return traced, leaves, results

    def _trace_python(self, arguments: FlatTree, leaves: list[Any]) -> tuple[TracedCall, StepResults]:
        seen: list[StepResults] = []

        def flat_step(leaves: Sequence[Any]) -> list[Any]:
            seen.append(flat.call(self._step, arguments.structure.build(leaves)))
            return seen[0].leaves

        with leaving_no_tracer([self._step.fun, *leaves]) as restored:
            traced = self._traced(flat_step, arguments, leaves)
        self._has_python_state |= bool(restored)
        self._guess_roles(arguments, seen[0])
        return traced, seen[0]

    def _trace_log(self, arguments: FlatTree) -> tuple[TracedCall, list[Any], StepResults]:
        """For Python code that reads its arrays: run it once on copies, and trace the JAX operations that it did."""
        leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in copied(arguments.leaves)]
        logger, copies, self._has_python_state = StepLogger(), arguments.structure.build(leaves), True
        results = logger.run(self._step, copies)
        self._guess_roles(arguments, results)
        inputs = self._roles.inputs(arguments)
        # The log would take a NumPy array for a constant, but from the second step on the state is JAX's.
        if in_numpy := [i for i in inputs.state if isinstance(leaves[i], np.ndarray)]:
            leaves = substituted(arguments.leaves, in_numpy, [jnp.asarray(arguments.leaves[i]) for i in in_numpy])
            return self._trace_log(arguments.structure.build(leaves))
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

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.traced.jaxpr)

    @cached_property
    def parameters(self) -> list[Leaf]:
        """The floating-point leaves that a loss reads, unlike an optimizer's. If there is no loss, all of them."""
        graph = self.graph
        read = graph.upstream(graph.outputs[loss.output] for loss in self.losses)
        floats = [leaf for leaf in self.state if is_inexact(self.traced.values[leaf.input])]
        floats = [leaf for leaf in floats if leaf.output not in [loss.output for loss in self.losses]]
        return [leaf for leaf in floats if graph.inputs[leaf.input] in read or not self.losses]

    @property
    def parameter_inputs(self) -> list[int]:
        """The positions of the parameters among the inputs."""
        return [leaf.input for leaf in self.parameters]

    @property
    def data_inputs(self) -> list[int]:
        """The positions of all arrays in `data` among the inputs."""
        return [i for argument in self.data for i in argument]

    def next_inputs(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The inputs of the step after, if that gets the same batch."""
        return substituted(inputs, [leaf.input for leaf in self.state], [outputs[leaf.output] for leaf in self.state])

    def may_change_between_calls(self) -> bool:
        """Whether Python code around the jaxpr may make it another program each time, as with a stream of keys."""
        if self._step.is_jitted:
            return False
        return self._has_python_state or _as_text(self._trace(self._arguments)[0]) != _as_text(self.traced)


def _require_traceable(fun: Callable[..., Any], leaves: Sequence[Any]) -> None:
    if is_staging() or is_traced(leaves) or any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        raise TypeError("An audit needs concrete arrays, so call it outside jit, vmap and grad.")
    if isinstance(fun, jax.stages.Compiled):
        raise TypeError("A step that is compiled ahead of time can't be looked into. Pass the jitted function.")


def _as_text(traced: TracedCall) -> str:
    """A program with its constants, but without the addresses of the Python functions that it holds."""
    return re.sub(r" at 0x\w+", "", str([traced.jaxpr, *traced.values[: traced.closed]]))

"""A user's function with its arguments, taken apart into arrays and the rest, and then traced to a jaxpr.

call = Call(loss, (params, batch), {}, numbers=[0])
traced = call.trace()                       # a jaxpr, with a value and a name for each of its inputs
result = traced.layout.result(outputs)      # the pytree that `loss` returns, from the jaxpr's outputs
"""

import copy
import dataclasses
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._jax.arrays import is_array, is_inexact, is_tracer
from .._jax.equations import jaxpr_and_consts
from .._jax.tracebacks import call_with_own_lines
from .._jax.tracing import is_live, is_staging, is_untransformed
from .._jaxpr.finiteness import Finiteness, worst
from .._jaxpr.flat import substituted
from .._jaxpr.sites import binders
from . import flax_nnx, trees
from .closure import Closure
from .detached import Adopt
from .known_values import Compute, with_known_values
from .layout import Arguments, ResultLayout, VariableChange, in_order
from .leaks import leaving_no_tracer
from .names import argument_names, constant_names
from .operation_log import OperationLog

NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class Call:
    """A function and its arguments, taken apart into arrays and the rest. Methods that change it return a copy.

    Args:
        numbers: The positions of the arguments that are differentiated. Their Python floats count as arrays, as they do
            for `jax.grad`. A NaN counts anywhere, so that a report can name it.

    Attributes:
        given: The caller's own arguments, or None once their arrays have been `replaced`.
        leaves: The leaves of the positional arguments, and then of the keywords in sorted order.
        owners: For each leaf, the index of its argument in that order.
        positions: The leaves that are inputs of the flat function. The others reach `fun` as they are.
        closed: Tracers that `fun` closes over, which `closure` can put other values in for. See `with_closure`.
    """

    def __init__(
        self, fun: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], numbers: Sequence[int] = ()
    ) -> None:
        self.fun, self.numbers = fun, numbers
        self.given: Arguments | None = (args, kwargs)
        self._count, self._keywords = len(args), list(kwargs)
        self.leaves, self.structure, _ = trees.flatten(in_order(args, kwargs), numbers)
        self.owners = self.structure.owners
        self.positions = [i for i, leaf in enumerate(self.leaves) if is_array(leaf) or self._is_float_input(i)]
        self.closure, self.closed = Closure(), []
        self._in_place = self._notes_changes = False
        # The value behind a tracer may be a NumPy array, which a replay must not take for a constant.
        self._from_jax = {i for i in self.positions if isinstance(self.leaves[i], jax.Array)}

    def _is_float_input(self, position: int) -> bool:
        """Whether a leaf is a Python float that is differentiated, or is NaN."""
        leaf = self.leaves[position]
        return isinstance(leaf, float | complex) and (self.owners[position] in self.numbers or leaf != leaf)

    @property
    def tree(self) -> tuple[Any, ...]:
        """The pytree structure of the arguments, to compare or to use as a key."""
        return (*sorted(self._keywords), *(tree.treedef for tree in self.structure.trees))

    @property
    def arrays(self) -> list[Any]:
        """The leaves that are inputs."""
        return [self.leaves[i] for i in self.positions]

    @cached_property
    def leaf_names(self) -> list[str]:
        """Each leaf as the user would write it, such as `params['w']`."""
        roots = [*argument_names(self.fun, self._count), *sorted(self._keywords)]
        return [roots[owner] + jax.tree_util.keystr(path) for owner, path in zip(self.owners, self.structure.paths)]

    @property
    def names(self) -> list[str]:
        """The names of the `arrays`."""
        return [self.leaf_names[i] for i in self.positions]

    def keeping(self, test: Callable[[Any], bool]) -> "Call":
        """The same call, whose only inputs are the differentiated leaves and those that pass a test.

        A leaf that isn't an input stays concrete when the call is traced. So a NumPy array can still be a mask, or go
        into NumPy's own functions.
        """
        other = copy.copy(self)
        other.positions = [i for i in self.positions if self.owners[i] in self.numbers or test(self.leaves[i])]
        return other

    def in_place(self) -> "Call":
        """The same call, to be traced on the caller's own objects, as if it weren't traced at all.

        The function may then change a dict that it is given, or draw keys from an object that it closes over. Tracers
        that it leaves in such places become further outputs, which `ResultLayout.result` puts back there.
        """
        other = self.keeping(is_tracer)
        other._in_place = True
        return other

    def noting_changes(self) -> "Call":
        """The same call, whose `ResultLayout` lists the `changes` that it makes to the NNX objects in its arguments."""
        other = copy.copy(self)
        other._notes_changes = self.structure.definition is not None
        return other

    def _is_passed_itself(self, position: int) -> bool:
        """Whether the function gets the caller's own leaf and no tracer, so that its container isn't copied."""
        owner = self.owners[position]
        return self._in_place and owner not in self.numbers and owner not in self.structure.with_objects

    def with_closure(self) -> "Call":
        """The same call, with the tracers that the function closes over or its objects hold as its first inputs."""
        other, name = copy.copy(self), getattr(self.fun, "__name__", "self")
        opaque = {self.leaf_names[i]: leaf for i, leaf in enumerate(self.leaves) if not is_array(leaf)}
        other.closure, other.closed = Closure.find({name: self.fun, **opaque}, is_live)
        return other

    def replaced(self, arrays: Sequence[Any], closed: Sequence[Any] | None = None) -> "Call":
        """The same call on other arrays."""
        other = copy.copy(self)
        other.leaves, other.given, other._in_place = self._leaves_with(arrays), None, False
        other.closed = self.closed if closed is None else list(closed)
        return other

    def _leaves_with(self, arrays: Sequence[Any]) -> list[Any]:
        return substituted(self.leaves, self.positions, arrays)

    def arguments(self, arrays: Sequence[Any], objects: Sequence[Any] | None = None) -> Arguments:
        """The arguments with other arrays in them, and with `objects` for their NNX objects.

        An argument in which nothing changes is the caller's own object.
        """
        leaves, structure = self._leaves_with(arrays), self.structure
        objects = structure.objects(leaves) if objects is None else objects
        if self.given is None:
            values = [structure.tree(i, leaves, objects) for i in range(len(structure.trees))]
        else:
            values = in_order(*self.given)
            changed = {owner for owner, new, old in zip(self.owners, leaves, self.leaves) if new is not old}
            for i in changed | structure.with_objects:
                values[i] = structure.tree(i, leaves, objects)
        keywords = dict(zip(sorted(self._keywords), values[self._count :]))
        return tuple(values[: self._count]), {name: keywords[name] for name in self._keywords}

    def flat(self) -> tuple[Callable[..., list[Any]], ResultLayout]:
        """The call as a function from arrays to arrays. Running it fills in the layout of its result."""
        layout = ResultLayout()

        def flat(*inputs: Any) -> list[Any]:
            closed, arrays = inputs[: len(self.closed)], inputs[len(self.closed) :]
            arrays = [self.leaves[i] if self._is_passed_itself(i) else x for i, x in zip(self.positions, arrays)]
            with self.closure.holding(closed):
                outs = self._run(arrays, layout)
            if self._in_place:
                outs += layout.add_escaped([self.fun, self.given])
            return outs

        return flat, layout

    def _run(self, arrays: Sequence[Any], layout: ResultLayout) -> list[Any]:
        if self.given and all(map(operator.is_, arrays, self.arrays)) and is_untransformed():
            # Nothing is traced or replaced, so the function gets the caller's own objects.
            outs = layout.fill(self.fun(*self.given[0], **self.given[1]))
            return self._with_changes(outs, layout, self.leaves, self.given)
        if self.structure.definition is not None:
            return self._on_copies(arrays, layout)
        args, kwargs = self.arguments(arrays)
        return layout.fill(self.fun(*args, **kwargs))

    def _on_copies(self, arrays: Sequence[Any], layout: ResultLayout) -> list[Any]:
        """Call the function on copies of its NNX objects. What it changes in them becomes further outputs."""
        leaves = self._leaves_with(arrays)
        before = [leaves[i] for i in self.structure.in_objects]
        with flax_nnx.tracking() as tag:
            objects = self.structure.objects(leaves, tag, inner=True)
            args, kwargs = self.arguments(arrays, objects)
            result = self.fun(*args, **kwargs)
            after, definition = flax_nnx.split(objects)
            unchanged = definition == self.structure.definition and all(
                leaf.value is old for leaf, old in zip(after, before)
            )
            if unchanged and not trees.flatten([result]).objects:
                return layout.fill(result)
            outs = layout.fill(result, objects, tag, {id(leaves[i]): i for i in self.structure.in_objects})
            return self._with_changes(outs, layout, leaves, (args, kwargs))

    def _with_changes(
        self, outs: list[Any], layout: ResultLayout, before: Sequence[Any], after: Arguments
    ) -> list[Any]:
        """Compare the arguments `after` the call with their leaves `before` it, and note the changes in the layout.

        Gives the flat outputs, with each new value that was not yet among them.
        """
        if not self._notes_changes:
            return outs
        now = Call(self.fun, *after)
        earlier = {self.leaf_names[i]: i for i in self.structure.in_objects}
        inputs = {position: k for k, position in enumerate(self.positions)}
        outputs = {id(out): k for k, out in enumerate(outs)}
        for i in now.structure.in_objects:
            name, new = now.leaf_names[i], now.leaves[i]
            position = earlier.get(name)
            if not (is_array(new) and is_inexact(new)) or (position is not None and new is before[position]):
                continue
            if id(new) not in outputs:
                outputs[id(new)] = len(outs)
                outs.append(new)
            change = VariableChange(name.removesuffix(".value"), outputs[id(new)], None)
            if position is None:
                # A new variable, such as the masked logits that a layer sows, may start out infinite on purpose.
                change = change._replace(held=Finiteness.INF)
            elif position in inputs:
                change = change._replace(input=inputs[position])
            else:
                with jax.ensure_compile_time_eval():
                    change = change._replace(held=worst(before[position]))
            layout.changes.append(change)
        layout.size = len(outs)
        return outs

    def trace(self) -> "TracedCall":
        return self._trace(*self.flat())

    def trace_anyhow(self, compute: Compute | None = None) -> "TracedCall":
        """Trace the call even if its Python code needs the values of arrays, provided that those are known.

        Args:
            compute: For a call `in_place`, another way to compute those values than with the function's own operations.
        """
        if self._in_place and not is_staging():
            # The caller's objects change as the function runs, so there can be no second attempt.
            flat, layout = self.flat()
            return self._trace(with_known_values(flat, self._inputs, compute), layout)
        try:
            return self.trace()
        except (TypeError, ValueError, IndexError) as error:
            if any(value is None for value in self._known) or not (self._from_numpy or isinstance(error, NEEDS_VALUES)):
                raise
        return self._trace_with_numpy()

    def _trace_with_numpy(self) -> "TracedCall":
        flat, layout = self.flat()
        return self._trace(with_known_values(self._with_numpy(flat), self._known), layout)

    def _with_numpy(self, flat: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        """`flat`, which gets NumPy's arrays as they are, as in an eager call. Their inputs go unused."""
        known, from_numpy = self._known, self._from_numpy
        return lambda *inputs: flat(*(known[k] if k in from_numpy else x for k, x in enumerate(inputs)))

    @property
    def _known(self) -> list[Any]:
        """The concrete value of each input, or None where a tracer has none."""
        return [x.to_concrete_value() if is_tracer(x) else x for x in self._inputs]

    @property
    def _from_numpy(self) -> set[int]:
        """The positions among the inputs of NumPy's arrays that aren't differentiated."""
        return {
            len(self.closed) + k
            for k, i in enumerate(self.positions)
            if not isinstance(self.leaves[i], jax.Array)
            and i not in self._from_jax
            and self.owners[i] not in self.numbers
        }

    @property
    def has_wider_numpy(self) -> bool:
        """Whether `jit` would round an argument on which an eager call can still do NumPy's arithmetic in 64 bits."""
        inputs = self._inputs
        return any(jnp.result_type(inputs[k]) != np.result_type(inputs[k]) for k in self._from_numpy)

    def trace_to_diagnose(self, with_numpy: bool = False) -> "TracedCall":
        """`trace_anyhow` for a diagnosis: it leaves no tracer in the user's objects, and can be traced `again`.

        Args:
            with_numpy: Leave the arithmetic on NumPy's arrays to NumPy, even if it could be traced.
        """

        def trace() -> TracedCall:
            with leaving_no_tracer([self.fun, self.given, *self.leaves]):
                return self._trace_with_numpy() if with_numpy else self.trace_anyhow()

        return dataclasses.replace(trace(), again=lambda traced, adopt: trace(), call=self)

    def trace_log(self, log: OperationLog, layout: ResultLayout) -> "TracedCall":
        """Trace the operations that an eager call has logged. None of the user's Python code is run."""
        if log.has_raised:
            layout = ResultLayout()
            layout.fill(np.zeros(()))  # the one output of such a log is a scalar
        passed = log.inputs_among_constants(self._inputs)

        def flat(*inputs: Any) -> list[Any]:
            return log.replay(inputs, log.constants | {number: inputs[i] for number, i in passed.items()})

        traced = self._trace(flat, layout)
        names = [
            name or (f"a NumPy array of shape {value.shape}" if isinstance(value, np.ndarray) else None)
            for name, value in zip(traced.names, traced.values)
        ]
        return dataclasses.replace(traced, names=names, log=log)

    def run_to_diagnose(self, *values: Any) -> list[Any]:
        """The flat outputs of the Python function itself, for the `values` of one of this call's traces."""
        with leaving_no_tracer([self.fun, self.given, *self.leaves]):
            return self._with_numpy(self.flat()[0])(*values[len(values) - len(self._inputs) :])

    @property
    def _inputs(self) -> list[Any]:
        return [*self.closed, *self.arrays]

    def _trace(self, flat: Callable[..., list[Any]], layout: ResultLayout) -> "TracedCall":
        jaxpr, consts = jaxpr_and_consts(
            jax.make_jaxpr(lambda *arrays: call_with_own_lines(flat, *arrays))(*self._inputs)
        )
        jaxpr, consts = self._with_arguments_as_inputs(jaxpr, consts)
        inputs = list(map(_as_traced, self._inputs))
        given = [(name, leaf) for name, leaf in zip(self.leaf_names, self.leaves) if is_array(leaf)]
        names = [*constant_names(self.fun, consts, given), *self.closure.names, *self.names]
        return TracedCall(jaxpr, [*consts, *inputs], names, len(consts) + len(self.closed), layout)

    def _with_arguments_as_inputs(self, jaxpr: core.Jaxpr, consts: list[Any]) -> tuple[core.Jaxpr, list[Any]]:
        """A jaxpr whose constants are its first inputs, and those constants.

        A leaf that `_is_passed_itself` has been traced as a constant, and its input is unused. The constant's variable
        takes that input's place.
        """
        variables = binders(jaxpr)
        constants = {id(const): (var, const) for var, const in zip(variables, consts)}
        inputs = variables[len(consts) :]
        # The effects of a mutable array refer to its position, which must then stay as it is.
        if len(constants) == len(consts) and all(isinstance(var.aval, jax.core.ShapedArray) for var in variables):
            for k, i in enumerate(self.positions, len(self.closed)):
                if self._is_passed_itself(i) and id(self.leaves[i]) in constants:
                    inputs[k], _ = constants.pop(id(self.leaves[i]))
            variables = [*(var for var, _ in constants.values()), *inputs]
            consts = [const for _, const in constants.values()]
        return jaxpr.replace(constvars=[], invars=variables), consts


def _as_traced(value: Any) -> Any:
    """An input with the dtype that it has in the program. A 64-bit run would take NumPy's own for the real one."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iufc":
        return value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
    return jnp.asarray(value) if isinstance(value, float | complex) else value


@dataclass(frozen=True)
class TracedCall:
    """A call as a jaxpr, with the values to run it on.

    Attributes:
        jaxpr: Its inputs are the arrays that the function closed over, and then those in its arguments.
        values: One for each input.
        names: What the user calls each input, where that is known.
        closed: How many inputs come before the arguments' arrays.
        layout: How the outputs make up the function's result.
        again: Traces the function once more, on the values of the traced call that it is given. The new inputs end with
            the old ones that can be differentiated.
        call: The user's call, if it was traced to be diagnosed.
        log: The log of an eager call, if this was traced from one. The Python code must then not be run again.
    """

    jaxpr: core.Jaxpr
    values: list[Any]
    names: list[str | None]
    closed: int
    layout: ResultLayout
    again: Callable[["TracedCall", Adopt], "TracedCall"] | None = None
    call: Call | None = None
    log: OperationLog | None = None

    def on(self, values: Sequence[Any]) -> "TracedCall":
        return dataclasses.replace(self, values=list(values))

"""A function with its arguments, and the same traced to a jaxpr with named inputs."""

import copy
import dataclasses
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._jax.arrays import is_array, is_inexact, is_traced, is_tracer
from .._jax.equations import opened
from .._jax.tracebacks import boundary
from .._jax.tracing import is_from_current_trace, is_live, is_staging, is_untransformed
from .._jaxpr.finiteness import FINITE, Finiteness, worst
from . import flax_nnx, trees
from .closure import Closure, constant_names
from .concrete import Compute, with_known_values
from .detached import Adopt
from .leaks import leaving_no_tracer
from .operation_log import OperationLog

Arguments = tuple[Sequence[Any], dict[str, Any]]

NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def leaf_names(tree: Any, root: str) -> list[str]:
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def argument_names(fun: Callable[..., Any], count: int) -> list[str]:
    """The names of a function's first `count` positional arguments."""
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    return named[:count] + [f"{rest}[{i}]" for i in range(count - len(named))]


class Change(NamedTuple):
    """A floating-point NNX variable that a call has assigned to in place.

    Attributes:
        name: As the user reaches it from the arguments, such as `model.layers[0].kernel`.
        output: The position of its new value among the flat outputs.
        input: The position of its old value among the call's `arrays`, or None if it is not one of those.
        held: Without an `input`: how far from finite its old value was.
    """

    name: str
    output: int
    input: int | None
    held: Finiteness = FINITE


class Call:
    """A function and its arguments, taken apart into arrays and the rest.

    Args:
        numbers: The positions of the arguments that are differentiated. Their Python floats count as arrays, as they do
            for `jax.grad`. A NaN counts anywhere, so that a report can name it.

    Attributes:
        leaves: Those of the positional arguments, and then of the keywords in sorted order.
        positions: The leaves that are inputs of the flat function. The others reach `fun` as they are.
        closed: Values that `fun` closes over, which `closure` can put in their places. See `with_closure`.
    """

    def __init__(
        self, fun: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], numbers: Sequence[int] = ()
    ) -> None:
        self.fun, self.numbers = fun, numbers
        self.given: Arguments | None = (args, kwargs)
        self._count, self._keywords = len(args), list(kwargs)
        self.leaves, self.structure, _ = trees.flatten(_in_order(args, kwargs), numbers)
        self.owners = self.structure.owners
        self.positions = [
            i
            for i, leaf in enumerate(self.leaves)
            if is_array(leaf) or (isinstance(leaf, float | complex) and (self.owners[i] in numbers or leaf != leaf))
        ]
        self.closure, self.closed = Closure(), []
        self._in_place = self._notes_changes = False
        # The value behind a tracer may be a NumPy array, which a replay must not take for a constant.
        self._from_jax = {i for i in self.positions if isinstance(self.leaves[i], jax.Array)}

    @property
    def tree(self) -> tuple[Any, ...]:
        """The pytree structure of the arguments, to compare or to use as a key."""
        return (*sorted(self._keywords), *(tree.treedef for tree in self.structure.trees))

    @property
    def arrays(self) -> list[Any]:
        return [self.leaves[i] for i in self.positions]

    @cached_property
    def leaf_names(self) -> list[str]:
        roots = [*argument_names(self.fun, self._count), *sorted(self._keywords)]
        return [roots[owner] + jax.tree_util.keystr(path) for owner, path in zip(self.owners, self.structure.paths)]

    @property
    def names(self) -> list[str]:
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
        that it leaves in such places become further outputs, which `Layout.result` puts back there.
        """
        other = self.keeping(is_tracer)
        other._in_place = True
        return other

    def noting_changes(self) -> "Call":
        """The same call, whose `Layout` lists the `changes` that it makes to the NNX objects in its arguments."""
        other = copy.copy(self)
        other._notes_changes = self.structure.definition is not None
        return other

    def _is_passed_itself(self, position: int) -> bool:
        owner = self.owners[position]
        return self._in_place and owner not in self.numbers and owner not in self.structure.with_objects

    def with_closure(self) -> "Call":
        """The same call, with the tracers that the function can reach in other ways as its first inputs."""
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
        leaves = list(self.leaves)
        for i, array in zip(self.positions, arrays, strict=True):
            leaves[i] = array
        return leaves

    def arguments(self, arrays: Sequence[Any], objects: Sequence[Any] | None = None) -> Arguments:
        """The arguments with other arrays in them, and with `objects` for their NNX objects.

        One that is unchanged is the caller's own object.
        """
        leaves, structure = self._leaves_with(arrays), self.structure
        objects = structure.objects(leaves) if objects is None else objects
        if self.given is None:
            values = [structure.tree(i, leaves, objects) for i in range(len(structure.trees))]
        else:
            values = _in_order(*self.given)
            changed = {owner for owner, new, old in zip(self.owners, leaves, self.leaves) if new is not old}
            for i in changed | structure.with_objects:
                values[i] = structure.tree(i, leaves, objects)
        keywords = dict(zip(sorted(self._keywords), values[self._count :]))
        return tuple(values[: self._count]), {name: keywords[name] for name in self._keywords}

    def flat(self) -> tuple[Callable[..., list[Any]], "Layout"]:
        """The call as a function from arrays to arrays. Running it fills in the layout of its result."""
        layout = Layout()

        def flat(*inputs: Any) -> list[Any]:
            closed, arrays = inputs[: len(self.closed)], inputs[len(self.closed) :]
            arrays = [self.leaves[i] if self._is_passed_itself(i) else x for i, x in zip(self.positions, arrays)]
            with self.closure.holding(closed):
                outs = self._run(arrays, layout)
            if self._in_place:
                outs += layout.add_escaped([self.fun, self.given])
            return outs

        return flat, layout

    def _run(self, arrays: Sequence[Any], layout: "Layout") -> list[Any]:
        if self.given and all(map(operator.is_, arrays, self.arrays)) and is_untransformed():
            outs = layout.fill(self.fun(*self.given[0], **self.given[1]))
            return self._with_changes(outs, layout, self.leaves, self.given)
        if self.structure.definition is not None:
            return self._on_copies(arrays, layout)
        args, kwargs = self.arguments(arrays)
        return layout.fill(self.fun(*args, **kwargs))

    def _on_copies(self, arrays: Sequence[Any], layout: "Layout") -> list[Any]:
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

    def _with_changes(self, outs: list[Any], layout: "Layout", before: Sequence[Any], after: Arguments) -> list[Any]:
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
            change = Change(name.removesuffix(".value"), outputs[id(new)], None)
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

    def trace(self) -> "Traced":
        return self._trace(*self.flat())

    def trace_anyhow(self, compute: Compute | None = None) -> "Traced":
        """Trace the call even if its Python code needs the values of arrays, provided that those are known.

        Args:
            compute: Gives those values for a call `in_place`, if not as the function's own operations would.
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

    def _trace_with_numpy(self) -> "Traced":
        flat, layout = self.flat()
        return self._trace(with_known_values(self._with_numpy(flat), self._known), layout)

    def _with_numpy(self, flat: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        """NumPy's arrays reach the function as they are, as in an eager call. Their inputs go unused."""
        known, from_numpy = self._known, self._from_numpy
        return lambda *inputs: flat(*(known[k] if k in from_numpy else x for k, x in enumerate(inputs)))

    @property
    def _known(self) -> list[Any]:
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

    def trace_to_diagnose(self, with_numpy: bool = False) -> "Traced":
        """`trace_anyhow`, for a trace that the user's program doesn't go on from. The result can be traced `again`.

        Args:
            with_numpy: Leave the arithmetic on NumPy's arrays to NumPy, even if it could be traced.
        """

        def trace() -> Traced:
            with leaving_no_tracer([self.fun, self.given, *self.leaves]):
                return self._trace_with_numpy() if with_numpy else self.trace_anyhow()

        return dataclasses.replace(trace(), again=lambda traced, adopt: trace(), call=self)

    def trace_log(self, log: OperationLog, layout: "Layout") -> "Traced":
        """The call as it once ran, from its log. None of its Python code is run."""
        if log.has_raised:
            (layout := Layout()).fill(np.zeros(()))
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

    def _trace(self, flat: Callable[..., list[Any]], layout: "Layout") -> "Traced":
        jaxpr, consts = opened(jax.make_jaxpr(lambda *arrays: boundary(flat, *arrays))(*self._inputs))
        jaxpr, consts = self._with_arguments_as_inputs(jaxpr, consts)
        inputs = list(map(_as_traced, self._inputs))
        given = [(name, leaf) for name, leaf in zip(self.leaf_names, self.leaves) if is_array(leaf)]
        names = [*constant_names(self.fun, consts, given), *self.closure.names, *self.names]
        return Traced(jaxpr, [*consts, *inputs], names, len(consts) + len(self.closed), layout)

    def _with_arguments_as_inputs(self, jaxpr: core.Jaxpr, consts: list[Any]) -> tuple[core.Jaxpr, list[Any]]:
        """An argument that was passed itself has become a constant, beside an unused input. Make it that input."""
        variables = [*jaxpr.constvars, *jaxpr.invars]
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


def _in_order(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [*args, *(kwargs[name] for name in sorted(kwargs))]


_OUTPUT = object()  # marks a leaf that is one of the flat outputs


@dataclass(frozen=True)
class _Unchanged:
    """Marks an array of an NNX object that is still the arguments' leaf at this position."""

    position: int


class Layout:
    """How a function's flat outputs make up its result. It holds no tracer.

    Attributes:
        count: The number of arrays in the result.
        size: The number of flat outputs. Those after the result's are NNX variables that the function changed, and
            tracers that it left elsewhere.
        changes: Those of the NNX variables, if the call was `noting_changes`.
    """

    count: int
    size: int
    changes: list[Change]

    def fill(
        self, result: Any, objects: Sequence[Any] = (), tag: object = None, given: dict[int, int] | None = None
    ) -> list[Any]:
        """Take a result apart, and give the flat outputs.

        Args:
            result: What the function returned.
            objects: The copies of NNX objects that it got, if they have to be written back.
            tag: That under which they were made.
            given: The arrays that they were made with: each one's position among the arguments' leaves, by its `id`.
        """
        leaves, self._structure, _ = trees.flatten([result, list(objects)], tag=tag)
        self._writes_back, self._leaves, outs = bool(objects), [], []
        for leaf, owner in zip(leaves, self._structure.owners):
            if owner == 1 and given and id(leaf) in given:
                self._leaves.append(_Unchanged(given[id(leaf)]))
            elif is_array(leaf):
                self._leaves.append(_OUTPUT)
                outs.append(leaf)
            else:
                self._leaves.append(leaf)
        self._in_result = [i for i, x in enumerate(self._leaves) if x is _OUTPUT and self._structure.owners[i] == 0]
        self.count, self.size, self.changes = len(self._in_result), len(outs), []
        self._concrete = {i: out for i, out in enumerate(outs) if not is_tracer(out)}
        self._itself = [result] if not objects and not is_traced(leaves) else []
        self._escaped = Closure()
        return outs

    def add_escaped(self, roots: Sequence[Any]) -> list[Any]:
        """Further outputs: the tracers of the current trace that `roots`, or the result's other objects, now hold."""
        opaque = [leaf for leaf in self._leaves if leaf is not _OUTPUT]
        self._escaped, tracers = Closure.find({"": [*roots, *opaque]}, is_from_current_trace)
        self._escaped.assign([None] * len(tracers))  # so that JAX doesn't take them for leaks
        self.size += len(tracers)
        return tracers

    @cached_property
    def paths(self) -> list[str]:
        """The key path of each array in the result."""
        return [jax.tree_util.keystr(self._structure.paths[i]) for i in self._in_result]

    def name(self, output: int) -> str:
        """What the user calls a flat output, which is in the result or else one of the `changes`."""
        if output < self.count:
            return f"output{self.paths[output]}"
        return next(change.name for change in self.changes if change.output == output)

    def result(self, outs: Sequence[Any], arguments: Arguments | None = None) -> Any:
        """The result's tree, with `outs` for its arrays.

        Given the caller's `arguments`, this finishes the call: whatever the function returned that wasn't traced comes
        back as that very object, and changes to NNX objects are written back.
        """
        if arguments is not None:
            self._escaped.assign(outs[self.size - len(self._escaped.names) : self.size])
            self._escaped = Closure()
            if self._itself:
                return self._itself.pop()
            outs = [self._concrete.get(i, out) for i, out in enumerate(outs)]
        arrays = iter(outs)
        leaves = [next(arrays) if leaf is _OUTPUT else leaf for leaf in self._leaves]
        if arguments is None or not self._writes_back:
            return self._structure.tree(0, leaves, self._structure.objects(leaves))
        given, _, originals = trees.flatten(_in_order(*arguments))
        leaves = [given[leaf.position] if isinstance(leaf, _Unchanged) else leaf for leaf in leaves]
        with flax_nnx.tracking(originals) as tag:
            return self._structure.tree(0, leaves, self._structure.objects(leaves, tag, inner=False))


@dataclass(frozen=True)
class Traced:
    """A traced call. Its inputs are the `closed` arrays that the function closed over, then the argument arrays.

    Attributes:
        again: Traces the function once more, on the values of the `Traced` that it is given. The new inputs end with
            the old ones that can be differentiated.
        call: The user's call, if it was traced to be diagnosed.
        log: That of an eager call, if this was traced from it. The Python code must then not be run again.
    """

    jaxpr: core.Jaxpr
    values: list[Any]
    names: list[str | None]
    closed: int
    layout: Layout
    again: "Callable[[Traced, Adopt], Traced] | None" = None
    call: Call | None = None
    log: OperationLog | None = None

    def on(self, values: Sequence[Any]) -> "Traced":
        return dataclasses.replace(self, values=list(values))

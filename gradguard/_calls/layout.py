"""Taking a function's result apart into flat outputs, and putting it together again from other arrays.

A function has other effects than its result: it may assign to a Flax NNX variable, or store a new key in an object.
Those new values are further outputs, which are written back when the call is finished.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.core

from .._jax.arrays import is_array, is_traced, is_tracer
from .._jax.tracing import is_from_current_trace
from .._jaxpr.finiteness import FINITE, Finiteness
from . import flax_nnx, trees
from .closure import Closure

_OUTPUT = object()  # marks a leaf that is one of the flat outputs
Arguments = tuple[Sequence[Any], dict[str, Any]]


def in_order(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Positional arguments, and then keywords by name: the order of a call's leaves."""
    return [*args, *(kwargs[name] for name in sorted(kwargs))]


class VariableChange(NamedTuple):
    """A floating-point NNX variable that a call has assigned to in place.

    Attributes:
        name: As the user reaches it from the arguments, such as `model.layers[0].kernel`.
        output: The position of its new value among the flat outputs.
        input: The position of its old value among the call's `arrays`, or None if it is not one of those.
        held: Without an `input`: whether its old value was finite, infinite or NaN.
    """

    name: str
    output: int
    input: int | None
    held: Finiteness = FINITE


@dataclass(frozen=True)
class _Unchanged:
    """Marks an array of an NNX object that is still the arguments' leaf at this position."""

    position: int


class ResultLayout:
    """How a function's flat outputs make up its result. It holds no tracer, and is empty until `fill` is called.

    Attributes:
        count: The number of arrays in the result.
        size: The number of flat outputs. Those after the result's are NNX variables that the function changed, and
            tracers that it left elsewhere.
        changes: The NNX variables that it changed, if the call was `noting_changes`.
    """

    count: int
    size: int
    changes: list[VariableChange]

    def fill(
        self, result: Any, objects: Sequence[Any] = (), tag: object = None, given: dict[int, int] | None = None
    ) -> list[Any]:
        """Take a result apart, and give the flat outputs.

        Args:
            result: What the function returned.
            objects: The copies of NNX objects that it got, if they have to be written back.
            tag: The tag from `flax_nnx.tracking` under which the copies were made.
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
        """Further outputs: the tracers that the function has stored in `roots`, or in objects that it returned."""
        opaque = [leaf for leaf in self._leaves if leaf is not _OUTPUT]
        self._escaped, tracers = Closure.find({"": [*roots, *opaque]}, is_from_current_trace)
        self._escaped.assign([None] * len(tracers))  # so that JAX doesn't take them for leaks
        self.size += len(tracers)
        return tracers

    @cached_property
    def paths(self) -> list[str]:
        """The key path of each array in the result."""
        return [jax.tree_util.keystr(self._structure.paths[i]) for i in self._in_result]

    @property
    def plain_leaves(self) -> dict[str, Any]:
        """Python's own numbers and strings in the result, by name."""
        each = zip(self._leaves, self._structure.owners, self._structure.paths)
        plain = [(leaf, path) for leaf, owner, path in each if owner == 0 and isinstance(leaf, int | float | str)]
        return {f"output{jax.tree_util.keystr(path)}": leaf for leaf, path in plain}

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
        given, _, originals = trees.flatten(in_order(*arguments))
        leaves = [given[leaf.position] if isinstance(leaf, _Unchanged) else leaf for leaf in leaves]
        with flax_nnx.tracking(originals) as tag:
            return self._structure.tree(0, leaves, self._structure.objects(leaves, tag, inner=False))

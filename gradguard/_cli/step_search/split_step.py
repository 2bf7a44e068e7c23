"""A step that the script makes of two jitted calls, with no function around them:

    grads, loss = apply_model(state, batch)
    state = update_model(state, grads)

The two are joined into one function. Which values pass from the first call to the second is told by identity.
"""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from ..._calls.names import argument_names
from ..._jax.arrays import is_array
from ..._jaxpr.flat import substituted
from ..._watch.history.flat import flatten
from ..patching.wrappers import Function


class NamedCall(NamedTuple):
    """A call with its arguments in one list. The last of them were passed by the `keywords`."""

    fun: Function
    values: list[Any]
    keywords: list[str]

    @classmethod
    def of(cls, fun: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "NamedCall":
        return cls(fun, [*args, *kwargs.values()], list(kwargs))

    @property
    def names(self) -> list[str]:
        return argument_names(self.fun, len(self.values) - len(self.keywords)) + self.keywords

    def with_values(self, values: Sequence[Any]) -> Any:
        count = len(values) - len(self.keywords)
        return self.fun(*values[:count], **dict(zip(self.keywords, values[count:])))


@dataclasses.dataclass(frozen=True, eq=False)
class SplitStep:
    """Takes the update's arguments other than the gradient, and then those that only the first call has.

    It returns the update's result, and what the update doesn't take of the first call's result, such as the loss.

    Attributes:
        from_result: For each of the update's arguments that is a part of the first call's result, the structure of
            that part and the positions of its leaves.
        shared: For each argument of the first call that the update gets too, its position among the update's.
        shared_leaves: For each other argument of the first call, which of its leaves are which of the update's. That
            is so if one call gets `state.params` and the other `state`.
    """

    gradient: NamedCall
    update: NamedCall
    from_result: dict[int, tuple[Any, list[int]]]
    shared: dict[int, int]
    shared_leaves: dict[int, dict[int, int]]

    def of_update(self, items: Sequence[Any]) -> list[Any]:
        return [item for i, item in enumerate(items) if i not in self.from_result]

    def of_gradient(self, items: Sequence[Any]) -> list[Any]:
        return [items[i] for i in self.shared_leaves]

    @property
    def __signature__(self) -> inspect.Signature:
        """This gives the arguments their names in a report."""
        names: list[str] = []
        for name in self.of_update(self.update.names) + self.of_gradient(self.gradient.names):
            name = name.replace("[", "_").replace("]", "")  # as in `args[0]`
            names.append(name + "_" * names.count(name))
        return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names])

    def __call__(self, *values: Any) -> tuple[Any, Any]:
        kept = dict(zip(self.of_update(range(len(self.update.values))), values))
        leaves = flatten(list(kept.values())).leaves
        first = {i: kept[k] for i, k in self.shared.items()}
        for (i, sources), value in zip(self.shared_leaves.items(), values[len(kept) :]):
            own = flatten(value)
            own_leaves = substituted(own.leaves, list(sources), [leaves[k] for k in sources.values()])
            first[i] = own.structure.build(own_leaves).tree if sources else value
        results, structure = jax.tree.flatten(self.gradient.with_values([first[i] for i in sorted(first)]))

        taken = [k for _, positions in self.from_result.values() for k in positions]
        for i, (part, positions) in self.from_result.items():
            kept[i] = part.unflatten([results[k] for k in positions])
        rest = structure.unflatten(substituted(results, taken, [None] * len(taken)))
        return self.update.with_values([kept[i] for i in sorted(kept)]), rest


def joined(gradient: NamedCall, result: Any, update: NamedCall) -> tuple[SplitStep, tuple[Any, ...]] | None:
    """One function for both calls, and its arguments. None if the update takes nothing of the `result`."""
    in_result = {id(leaf): k for k, leaf in enumerate(jax.tree.leaves(result)) if is_array(leaf)}
    from_result = {}
    for i, value in enumerate(update.values):
        leaves, structure = jax.tree.flatten(value)
        if leaves and all(id(leaf) in in_result for leaf in leaves):
            from_result[i] = structure, [in_result[id(leaf)] for leaf in leaves]
    if not from_result:
        return None

    kept = {i: value for i, value in enumerate(update.values) if i not in from_result}
    arrays = [id(leaf) if is_array(leaf) else None for leaf in flatten(list(kept.values())).leaves]
    shared, shared_leaves = {}, {}
    for i, value in enumerate(gradient.values):
        own = [id(leaf) for leaf in flatten(value).leaves]
        if any(arrays.count(each) > 1 for each in own):
            return None  # an average of the parameters may start as the very same arrays. The next step tells which
        sources = {j: arrays.index(each) for j, each in enumerate(own) if each in arrays}
        if sources and (same := [k for k in kept if kept[k] is value]):
            shared[i] = same[0]
        else:
            shared_leaves[i] = sources
    step = SplitStep(gradient, update, from_result, shared, shared_leaves)
    return step, (*kept.values(), *step.of_gradient(gradient.values))

"""Works out which of a step's arguments are its state, and which of its results are the new state and the loss.

No convention is imposed. An argument is *carried* if the step returns a tree just like it, or if it is an NNX object:

    params, opt_state, loss = step(params, opt_state, batch)   # {params: result[0], opt_state: result[1]}
    loss, model = step(model, batch)                           # {model: result[1]}

That is a guess, since a prediction may look like a batch. The next call shows which results the loop really passes
back, either as they are, or clipped or copied.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.tree_util import GetAttrKey, KeyPath, SequenceKey, keystr

from ..._calls.lru_cache import LruCache
from ..._calls.names import argument_names
from ..._jax.arrays import is_array, is_inexact
from .fed_back import MIN_ENTRIES, is_made_from
from .flat import FlatTree, StepResults, TreeStructure, is_real_float
from .losses import find_losses

MAX_UNCONFIRMED_CALLS = 4  # a step may be called a few times to compile or time it, before its results come back

Argument = KeyPath  # the first two keys of a path into `(args, kwargs)`
_IN_PLACE = GetAttrKey("in place")  # starts the path of a result that is in an NNX object among the arguments


@dataclass(eq=False)
class OutputRoles:
    """The positions of the new state and of the losses among a step's flat results.

    Attributes:
        state: For each leaf of the state, the position of its new value. None if the step has removed it.
        losses: The positions of the losses. Spikes are looked for in the first.
    """

    state: list[int | None]
    losses: list[int]
    loss_names: list[str]

    def new_state(self, results: Sequence[Any]) -> list[Any]:
        return [None if i is None else results[i] for i in self.state]


@dataclass(eq=False)
class InputRoles:
    """The positions of the state and of the data among a step's flat arguments.

    Attributes:
        names: The name of each leaf, such as `state['params']['w']`.
        carried: The leaves of the carried arguments. `state` has those of them that are arrays or numbers.
        data: All leaves that aren't state: the batch, and whatever else is passed.
        from_state: The positions in `data` of what the caller makes from a state, and so is not part of the batch. That
            is an argument that is built like a part of the state, as a target network is, or another watched step's
            state.
        maybe_from_state: The positions of each argument that is built like a part of the state, but could be a batch,
            since its leaves all have the same length. `find_state_copies` decides after a fault.
        outputs: A cache of the results' roles, each with its structure.
    """

    structure: TreeStructure
    paths: list[KeyPath]
    names: list[str]
    carried: list[int]
    carried_names: list[str]
    state: list[int]
    data: list[int]
    state_names: list[str]
    from_state: set[int]
    maybe_from_state: list[list[int]]
    outputs: list[tuple[tuple[TreeStructure, TreeStructure], OutputRoles]] = field(default_factory=list)

    def joined(self, state: Sequence[Any], data: Sequence[Any]) -> list[Any]:
        """The flat arguments, from the state and the data."""
        leaves: list[Any] = [None] * len(self.paths)
        for i, value in zip(self.state + self.data, [*state, *data], strict=True):
            leaves[i] = value
        return leaves


def _is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, int | float | complex | jax.ShapeDtypeStruct)


class RoleFinder:
    """Learns the roles from a step's first calls: it makes a `guess` at the first, which the next ones `confirm`."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        self._fun = fun
        self._carried: dict[Argument, KeyPath] = {}  # for each carried argument, its place in the result
        self.are_guessed = False
        self._known = LruCache[InputRoles]()
        self._latest: InputRoles | None = None
        self._paths: tuple[TreeStructure, list[KeyPath]] | None = None
        self._last_results: list[tuple[weakref.ref[Any], KeyPath]] = []
        self._largest_results: dict[Argument, tuple[KeyPath, jax.Array]] = {}  # with the path within the argument
        self._unconfirmed_calls = MAX_UNCONFIRMED_CALLS

    @property
    def are_final(self) -> bool:
        return self._unconfirmed_calls <= 0

    def inputs(self, arguments: FlatTree) -> InputRoles:
        """The roles of these arguments. Until there is a guess, all leaves outside NNX objects are data."""
        if self._latest is None or self._latest.structure != arguments.structure:  # comparing is quicker than hashing
            self._latest = self._known.get(arguments.structure, lambda: self._new_inputs(arguments))
        return self._latest

    def _new_inputs(self, arguments: FlatTree) -> InputRoles:
        # The paths are kept from before the first call, since the step may have changed a dict that it was given.
        if self._paths is None or self._paths[0] != arguments.structure:
            self._paths = arguments.structure, arguments.paths()
        paths, positional = self._paths[1], argument_names(self._fun, len(arguments.tree[0]))

        def root(path: KeyPath) -> str:
            return positional[path[1].idx] if isinstance(path[1], SequenceKey) else path[1].key

        names = [root(path) + keystr(path[2:]) for path in paths]
        with_objects = {path[:2] for path in paths[arguments.structure.plain :]}
        carried, state, data = [], [], []
        for i, (path, leaf) in enumerate(zip(paths, arguments.leaves)):
            is_returned, is_in_object = path[:2] in self._carried, i >= arguments.structure.plain
            if is_returned or path[:2] in with_objects:
                carried.append(i)
            (state if _is_numeric(leaf) and (is_returned or is_in_object) else data).append(i)
        carried_names = list(dict.fromkeys(root(paths[i]) for i in carried))
        state_names = [names[i] for i in state]
        copies = _built_like_the_state(paths, shapes_of(arguments.leaves), state, data)
        return InputRoles(arguments.structure, paths, names, carried, carried_names, state, data, state_names, *copies)

    def outputs(self, inputs: InputRoles, results: StepResults) -> OutputRoles:
        key = results.returned.structure, results.in_place.structure
        for known, outputs in inputs.outputs:  # there is seldom a second, and comparing is quicker than hashing
            if known == key:
                return outputs
        inputs.outputs.append((key, outputs := self._new_outputs(inputs, results)))
        return outputs

    def _new_outputs(self, inputs: InputRoles, results: StepResults) -> OutputRoles:
        paths = _result_paths(inputs, results)
        position = {path: i for i, path in enumerate(paths)}
        state = []
        for path in (inputs.paths[i] for i in inputs.state):
            prefix = self._carried.get(path[:2], (_IN_PLACE, *path[:2]))
            state.append(position.get((*prefix, *path[2:])))

        if results.chosen:
            return OutputRoles(state, [len(results.leaves) - 1], ["the loss"])
        others = set(range(len(results.returned.leaves))).difference(state)
        losses = find_losses({i: (paths[i], results.returned.leaves[i]) for i in sorted(others)})
        names = ["the loss"] if len(losses) == 1 else [f"output{keystr(paths[i])}" for i in losses]
        return OutputRoles(state, losses, names)

    def guess(self, arguments: FlatTree, shapes: Sequence[tuple[int, ...] | None], returned: FlatTree) -> None:
        """Match each argument with the first part of the result that has its structure and its leaves' `shapes`."""
        paths = self.inputs(arguments).paths
        given = _by_argument(paths, shapes)
        free = {path: shape for path, shape in zip(returned.paths(), shapes_of(returned.leaves)) if shape is not None}
        scalars = {path[:2] for path, leaf in zip(paths, arguments.leaves) if len(path) == 2 and _is_float_scalar(leaf)}

        not_floats = {path for path, leaf in zip(paths, arguments.leaves) if not is_real_float(leaf)}
        losses = {path for path, leaf in zip(returned.paths(), returned.leaves) if _is_float_scalar(leaf)}

        carried = {}
        for argument in sorted(given, key=_written_order):
            if argument in scalars and not _is_first(argument):  # a learning rate looks just like a loss
                continue
            # A scalar key or index has the shape of a loss, and must not be matched with one.
            choices = {path: free[path] for path in free if argument not in not_floats or path not in losses}
            if (prefix := _part_like(given[argument], choices)) is not None:
                carried[argument] = prefix
                free = {path: shape for path, shape in free.items() if path[: len(prefix)] != prefix}
        self._adopt(carried)

    def carry(self, argument: Argument, result: KeyPath) -> None:
        """Add to the guess that an argument's new value is at a place in the result."""
        self._adopt(self._carried | {argument: result})

    def note(self, inputs: InputRoles, results: StepResults) -> None:
        """Remember a call's results, so that `confirm` can see which of them the next call gets."""
        self._unconfirmed_calls -= 1
        pairs = zip(results.leaves, _result_paths(inputs, results))
        arrays = [] if self.are_final else [(leaf, path) for leaf, path in pairs if isinstance(leaf, jax.Array)]
        self._last_results = [(weakref.ref(leaf), path) for leaf, path in arrays]
        # If the caller clips or copies a result, the original is gone by the next call. So the largest array of each
        # carried argument is kept until then, to be compared by value.
        floats = sorted((pair for pair in arrays if is_inexact(pair[0])), key=lambda pair: pair[0].size)
        self._largest_results = {
            argument: (path[len(prefix) :], leaf)
            for argument, prefix in self._carried.items()
            for leaf, path in floats
            if path[: len(prefix)] == prefix and leaf.size >= MIN_ENTRIES
        }

    def confirm(self, arguments: FlatTree) -> None:
        """Correct the guess by which of the last call's results are among these arguments."""
        came_from = {id(leaf): path for ref, path in self._last_results if (leaf := ref()) is not None}
        paths, fed_back, is_seen = self.inputs(arguments).paths, {}, False
        for path, leaf in zip(paths, arguments.leaves):
            if (source := came_from.get(id(leaf))) is None:
                continue
            is_seen, prefix = True, _without_suffix(source, path[2:])
            if prefix is not None and prefix[:1] != (_IN_PLACE,):
                fed_back.setdefault(path[:2], prefix)
        if not is_seen:
            return

        # A target network may start out as the very arrays of the parameters. But a result can be the new value of only
        # one argument, and the one that was guessed wins.
        confirmed = {prefix: arg for arg, prefix in self._carried.items() if fed_back.get(arg) == prefix}
        fed_back = {arg: prefix for arg, prefix in fed_back.items() if confirmed.get(prefix, arg) == arg}
        leaves = dict(zip(paths, arguments.leaves))
        for argument, prefix in self._carried.items():
            if argument not in fed_back and prefix not in fed_back.values() and self._has_come_back(argument, leaves):
                fed_back[argument] = prefix
        self._unconfirmed_calls, self._last_results, self._largest_results = 0, [], {}
        if fed_back != self._carried:
            self._adopt(fed_back)

    def _has_come_back(self, argument: Argument, leaves: dict[KeyPath, Any]) -> bool:
        """Whether an argument was made from the result that it looks like, though it isn't the very same arrays.

        Their values decide. Where they can't, the first argument counts as state, and so does one that can't be a
        batch.
        """
        within, result = self._largest_results.get(argument, ((), None))
        verdict = None if result is None else is_made_from(leaves.get((*argument, *within)), result)
        if verdict is not None:
            return verdict
        shapes = {np.shape(leaf)[:1] for path, leaf in leaves.items() if path[:2] == argument and _is_numeric(leaf)}
        return _is_first(argument) or len(shapes) > 1  # the leaves of a batch all have a row for each example

    def _adopt(self, carried: dict[Argument, KeyPath]) -> None:
        self._carried, self.are_guessed = carried, True
        self._known, self._latest = LruCache(), None


def shapes_of(leaves: Sequence[Any]) -> list[tuple[int, ...] | None]:
    return [getattr(leaf, "shape", ()) if _is_numeric(leaf) else None for leaf in leaves]


def _by_argument(
    paths: Sequence[KeyPath], shapes: Sequence[tuple[int, ...] | None]
) -> dict[Argument, dict[KeyPath, tuple[int, ...]]]:
    """For each argument, the shapes of its numeric leaves by their paths within it."""
    arguments: dict[Argument, dict[KeyPath, tuple[int, ...]]] = {}
    for path, shape in zip(paths, shapes):
        if shape is not None:
            arguments.setdefault(path[:2], {})[path[2:]] = shape
    return arguments


def _built_like_the_state(
    paths: Sequence[KeyPath], shapes: Sequence[tuple[int, ...] | None], state: Sequence[int], data: Sequence[int]
) -> tuple[set[int], list[list[int]]]:
    """Find `InputRoles.from_state` and `InputRoles.maybe_from_state`."""
    state_shapes = {paths[i]: shapes[i] or () for i in state}
    from_state, undecided = set(), []
    for argument, leaves in _by_argument([paths[i] for i in data], [shapes[i] for i in data]).items():
        if _part_like(leaves, state_shapes) is None:
            continue
        positions = [k for k, i in enumerate(data) if paths[i][:2] == argument]
        if len({shape[:1] for shape in leaves.values()}) == 1:
            undecided.append(positions)
        else:
            from_state.update(positions)
    return from_state, undecided


def _result_paths(inputs: InputRoles, results: StepResults) -> list[KeyPath]:
    """The path of each flat result. One in an NNX argument has `_IN_PLACE`, and then its path as an argument."""
    treedef, positions = inputs.structure.treedef, inputs.structure.object_positions
    numbered = treedef.unflatten(range(treedef.num_leaves))
    parts = [path for path, _ in jax.tree.leaves_with_path(numbered)] if positions else []
    in_place = [(_IN_PLACE, *parts[positions[first.idx]], *rest) for first, *rest in results.in_place.paths()]
    return results.returned.paths() + in_place


def _is_first(argument: Argument) -> bool:
    return argument == (SequenceKey(0), SequenceKey(0))


def _written_order(argument: Argument) -> tuple[int, int]:
    return argument[0].idx, getattr(argument[1], "idx", 0)


def _is_float_scalar(leaf: Any) -> bool:
    return isinstance(leaf, float) or (is_array(leaf) and is_inexact(leaf) and not leaf.shape)


def _without_suffix(path: KeyPath, suffix: KeyPath) -> KeyPath | None:
    length = len(path) - len(suffix)
    return path[:length] if length >= 0 and path[length:] == suffix else None


def _part_like(wanted: dict[KeyPath, tuple[int, ...]], result: dict[KeyPath, tuple[int, ...]]) -> KeyPath | None:
    """The path of the first part of a result whose leaves have just the `wanted` paths and shapes."""
    first = next(iter(wanted))
    for path in result:
        prefix = _without_suffix(path, first)
        if prefix is None or result[path] != wanted[first]:
            continue
        if wanted == {path[len(prefix) :]: shape for path, shape in result.items() if path[: len(prefix)] == prefix}:
            return prefix
    return None

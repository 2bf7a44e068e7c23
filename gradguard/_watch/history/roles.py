"""Which of a step's arguments are its state, and which of its results are the new state and the loss.

No convention is imposed. An argument is *carried* if the step returns a tree just like it, or if it is an NNX object:

    params, opt_state, loss = step(params, opt_state, batch)   # {params: result[0], opt_state: result[1]}
    loss, model = step(model, batch)                           # {model: result[1]}

That is a guess, since a prediction may look like a batch. The next call shows which results really come back: as they
are, or clipped or copied on the way.
"""

import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, KeyPath, SequenceKey, keystr

from ..._calls.call import argument_names
from ..._jax.arrays import is_array, is_inexact
from .feedback import MIN_ENTRIES, is_made_from
from .flat import Flat, Results, Shape, is_real

MAX_SHAPES = 64  # of arguments, for which the roles are remembered
MAX_UNCONFIRMED_CALLS = 4  # a step may be called a few times to compile or time it, before its results come back

Argument = KeyPath  # the first two keys of a path into `(args, kwargs)`
_IN_PLACE = GetAttrKey("in place")  # starts the path of a result that is in one of the arguments' objects


@dataclass(eq=False)
class Outputs:
    """The roles of a step's flat results.

    Attributes:
        state: For each leaf of the state, the result that is its new value. None if the step has removed it.
        losses: The results that are losses. The first is the one in which spikes are looked for.
    """

    state: list[int | None]
    losses: list[int]
    loss_names: list[str]

    def new_state(self, results: Sequence[Any]) -> list[Any]:
        return [None if i is None else results[i] for i in self.state]


@dataclass(eq=False)
class Inputs:
    """The roles of a step's flat arguments.

    Attributes:
        names: Those of all leaves, such as `state['params']['w']`.
        carried: The leaves of the arguments that are carried. `state` has those that are arrays or numbers.
        data: All leaves that aren't state: the batch, and whatever else is passed.
        mirrors: The positions in `data` of arguments that are built like a part of the state, as a target network is,
            or that have been a watched step's state. The caller makes those from a state, so they are no batch.
        like_the_state: The same for each such argument that could also be a batch, since its leaves have one length.
    """

    shape: Shape
    paths: list[KeyPath]
    names: list[str]
    carried: list[int]
    carried_names: list[str]
    state: list[int]
    data: list[int]
    state_names: list[str]
    mirrors: set[int]
    like_the_state: list[list[int]]
    outputs: dict[tuple[Shape, Shape], Outputs] = field(default_factory=dict)

    def joined(self, state: Sequence[Any], data: Sequence[Any]) -> list[Any]:
        """All leaves, in their order."""
        leaves: list[Any] = [None] * len(self.paths)
        for i, value in zip(self.state + self.data, [*state, *data], strict=True):
            leaves[i] = value
        return leaves


def _is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, int | float | complex | jax.ShapeDtypeStruct)


class Roles:
    """Learns the roles from a step's first calls."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        self._fun = fun
        self._carried: dict[Argument, KeyPath] | None = None  # where each comes back
        self._known: dict[Shape, Inputs] = {}
        self._latest: Inputs | None = None
        self._paths: tuple[Shape, list[KeyPath]] | None = None
        self._last_results: list[tuple[weakref.ref[Any], KeyPath]] = []
        self._largest_results: dict[Argument, tuple[KeyPath, jax.Array]] = {}  # with the path within the argument
        self._unconfirmed_calls = MAX_UNCONFIRMED_CALLS

    @property
    def are_guessed(self) -> bool:
        return self._carried is not None

    @property
    def are_final(self) -> bool:
        return self._unconfirmed_calls <= 0

    def inputs(self, arguments: Flat) -> Inputs:
        """Until there is a guess, all leaves are data."""
        if self._latest is None or self._latest.shape != arguments.shape:  # comparing is quicker than hashing
            if len(self._known) >= MAX_SHAPES:
                self._known.clear()
            if arguments.shape not in self._known:
                self._known[arguments.shape] = self._new_inputs(arguments)
            self._latest = self._known[arguments.shape]
        return self._latest

    def _new_inputs(self, arguments: Flat) -> Inputs:
        # The roles are worked out anew after a first call, in which the step may have changed a dict that it was given.
        if self._paths is None or self._paths[0] != arguments.shape:
            self._paths = arguments.shape, arguments.paths()
        paths, positional = self._paths[1], argument_names(self._fun, len(arguments.tree[0]))

        def root(path: KeyPath) -> str:
            return positional[path[1].idx] if isinstance(path[1], SequenceKey) else path[1].key

        names = [root(path) + keystr(path[2:]) for path in paths]
        with_objects = {path[:2] for path in paths[arguments.shape.plain :]}
        carried = [i for i, path in enumerate(paths) if path[:2] in (self._carried or {}) or path[:2] in with_objects]
        state = [i for i in carried if self._is_state(arguments, paths[i], i)]
        data = sorted(set(range(len(paths))).difference(state))
        carried_names = list(dict.fromkeys(root(paths[i]) for i in carried))
        state_names, alike = (
            [names[i] for i in state],
            _built_like_the_state(paths, shapes_of(arguments.leaves), state, data),
        )
        return Inputs(arguments.shape, paths, names, carried, carried_names, state, data, state_names, *alike)

    def _is_state(self, arguments: Flat, path: KeyPath, i: int) -> bool:
        is_in_object = i >= arguments.shape.plain
        return _is_numeric(arguments.leaves[i]) and (is_in_object or path[:2] in (self._carried or {}))

    def outputs(self, inputs: Inputs, results: Results) -> Outputs:
        key = results.returned.shape, results.in_place.shape
        if (outputs := inputs.outputs.get(key)) is None:
            outputs = inputs.outputs[key] = self._new_outputs(inputs, results)
        return outputs

    def _new_outputs(self, inputs: Inputs, results: Results) -> Outputs:
        paths, carried = _result_paths(inputs, results), self._carried or {}
        position = {path: i for i, path in enumerate(paths)}
        state = []
        for path in (inputs.paths[i] for i in inputs.state):
            prefix = carried.get(path[:2], (_IN_PLACE, *path[:2]))
            state.append(position.get((*prefix, *path[2:])))

        if results.chosen:
            return Outputs(state, [len(results.leaves) - 1], ["the loss"])
        others = set(range(len(results.returned.leaves))).difference(state)
        losses = _losses({i: (paths[i], results.returned.leaves[i]) for i in sorted(others)})
        names = ["the loss"] if len(losses) == 1 else [f"output{keystr(paths[i])}" for i in losses]
        return Outputs(state, losses, names)

    def guess(self, arguments: Flat, shapes: Sequence[tuple[int, ...] | None], returned: Flat) -> None:
        """Match each argument with the first part of the result that has its structure and its leaves' `shapes`."""
        paths = self.inputs(arguments).paths
        given = _by_argument(paths, shapes)
        free = {path: shape for path, shape in zip(returned.paths(), shapes_of(returned.leaves)) if shape is not None}
        scalars = {path[:2] for path, leaf in zip(paths, arguments.leaves) if len(path) == 2 and _is_float_scalar(leaf)}

        not_floats = {path for path, leaf in zip(paths, arguments.leaves) if not is_real(leaf)}
        losses = {path for path, leaf in zip(returned.paths(), returned.leaves) if _is_float_scalar(leaf)}

        carried = {}
        for argument in sorted(given, key=_written_order):
            if argument in scalars and not _is_first(argument):  # a learning rate looks just like a loss
                continue
            # A key or an index has the shape of a loss too.
            choices = {path: free[path] for path in free if argument not in not_floats or path not in losses}
            if (prefix := _part_like(given[argument], choices)) is not None:
                carried[argument] = prefix
                free = {path: shape for path, shape in free.items() if path[: len(prefix)] != prefix}
        self._adopt(carried)

    def note(self, inputs: Inputs, results: Results) -> None:
        """Remember a call's results, to see which of them the next call gets."""
        self._unconfirmed_calls -= 1
        pairs = zip(results.leaves, _result_paths(inputs, results))
        arrays = [] if self.are_final else [(leaf, path) for leaf, path in pairs if isinstance(leaf, jax.Array)]
        self._last_results = [(weakref.ref(leaf), path) for leaf, path in arrays]
        # What the caller clips or copies is gone by the next call, so one array of each argument is held until then.
        floats = sorted((pair for pair in arrays if is_inexact(pair[0])), key=lambda pair: pair[0].size)
        self._largest_results = {
            argument: (path[len(prefix) :], leaf)
            for argument, prefix in (self._carried or {}).items()
            for leaf, path in floats
            if path[: len(prefix)] == prefix and leaf.size >= MIN_ENTRIES
        }

    def confirm(self, arguments: Flat) -> None:
        """Correct the guess by the results that have come back."""
        came_from = {id(leaf): path for ref, path in self._last_results if (leaf := ref()) is not None}
        paths, fed_back, is_seen = self.inputs(arguments).paths, {}, False
        for path, leaf in zip(paths, arguments.leaves):
            if (source := came_from.get(id(leaf))) is None:
                continue
            is_seen, prefix = True, _without_ending(source, path[2:])
            if prefix is not None and prefix[:1] != (_IN_PLACE,):
                fed_back.setdefault(path[:2], prefix)
        if not is_seen:
            return

        # A target network may start out as the parameters. A result is the state of just one argument.
        guessed = {
            prefix: argument for argument, prefix in (self._carried or {}).items() if fed_back.get(argument) == prefix
        }
        fed_back = {
            argument: prefix for argument, prefix in fed_back.items() if guessed.get(prefix, argument) == argument
        }
        leaves = dict(zip(paths, arguments.leaves))
        for argument, prefix in (self._carried or {}).items():
            if argument not in fed_back and prefix not in fed_back.values() and self._has_come_back(argument, leaves):
                fed_back[argument] = prefix
        self._unconfirmed_calls, self._last_results, self._largest_results = 0, [], {}
        if fed_back != self._carried:
            self._adopt(fed_back)

    def _has_come_back(self, argument: Argument, leaves: dict[KeyPath, Any]) -> bool:
        """For an argument that isn't the very result which it looks like. Where values can't tell, its place does."""
        within, result = self._largest_results.get(argument, ((), None))
        verdict = None if result is None else is_made_from(leaves.get((*argument, *within)), result)
        if verdict is not None:
            return verdict
        shapes = {np.shape(leaf)[:1] for path, leaf in leaves.items() if path[:2] == argument and _is_numeric(leaf)}
        return _is_first(argument) or len(shapes) > 1  # the leaves of a batch all have a row for each example

    def _adopt(self, carried: dict[Argument, KeyPath]) -> None:
        self._carried, self._known, self._latest = carried, {}, None


def shapes_of(leaves: Sequence[Any]) -> list[tuple[int, ...] | None]:
    return [getattr(leaf, "shape", ()) if _is_numeric(leaf) else None for leaf in leaves]


def _by_argument(
    paths: Sequence[KeyPath], shapes: Sequence[tuple[int, ...] | None]
) -> dict[Argument, dict[KeyPath, tuple[int, ...]]]:
    arguments: dict[Argument, dict[KeyPath, tuple[int, ...]]] = {}
    for path, shape in zip(paths, shapes):
        if shape is not None:
            arguments.setdefault(path[:2], {})[path[2:]] = shape
    return arguments


def _built_like_the_state(
    paths: Sequence[KeyPath], shapes: Sequence[tuple[int, ...] | None], state: Sequence[int], data: Sequence[int]
) -> tuple[set[int], list[list[int]]]:
    """`Inputs.mirrors` and `Inputs.like_the_state`."""
    state_shapes = {paths[i]: shapes[i] or () for i in state}
    mirrors, undecided = set(), []
    for argument, leaves in _by_argument([paths[i] for i in data], [shapes[i] for i in data]).items():
        if _part_like(leaves, state_shapes) is None:
            continue
        positions = [k for k, i in enumerate(data) if paths[i][:2] == argument]
        if len({shape[:1] for shape in leaves.values()}) == 1:
            undecided.append(positions)
        else:
            mirrors.update(positions)
    return mirrors, undecided


def _result_paths(inputs: Inputs, results: Results) -> list[KeyPath]:
    """The objects that a step was given have the paths of the arguments, after `_IN_PLACE`."""
    numbered = inputs.shape.treedef.unflatten(range(inputs.shape.treedef.num_leaves))
    parts = [path for path, _ in jax.tree.leaves_with_path(numbered)] if inputs.shape.slots else []
    in_place = [(_IN_PLACE, *parts[inputs.shape.slots[first.idx]], *rest) for first, *rest in results.in_place.paths()]
    return results.returned.paths() + in_place


def _is_first(argument: Argument) -> bool:
    return argument == (SequenceKey(0), SequenceKey(0))


def _written_order(argument: Argument) -> tuple[int, int]:
    return argument[0].idx, getattr(argument[1], "idx", 0)


def _is_float_scalar(leaf: Any) -> bool:
    return isinstance(leaf, float) or (is_array(leaf) and is_inexact(leaf) and not leaf.shape)


def _without_ending(path: KeyPath, ending: KeyPath) -> KeyPath | None:
    length = len(path) - len(ending)
    return path[:length] if length >= 0 and path[length:] == ending else None


def _part_like(wanted: dict[KeyPath, tuple[int, ...]], result: dict[KeyPath, tuple[int, ...]]) -> KeyPath | None:
    """The path of the first part of a result whose leaves have just the `wanted` paths and shapes."""
    first = next(iter(wanted))
    for path in result:
        prefix = _without_ending(path, first)
        if prefix is None or result[path] != wanted[first]:
            continue
        if wanted == {path[len(prefix) :]: shape for path, shape in result.items() if path[: len(prefix)] == prefix}:
            return prefix
    return None


def _losses(results: dict[int, tuple[KeyPath, Any]]) -> list[int]:
    """Results with "loss" in their names; or else the first scalar that has no name; or else the only one there is.

    Other metrics are left alone, and so are the parts of a loss that is itself there. A precision or one class's loss
    may be 0 / 0, and a gradient's norm overflows under loss scaling.
    """
    floats = {i: path for i, (path, leaf) in results.items() if is_real(leaf)}
    if named := [i for i, path in floats.items() if _names_a_loss(path)]:
        return [i for i in named if _last_name(floats[i]) in ("loss", "total_loss")] or named
    scalars = [i for i in floats if not jnp.shape(results[i][1])]
    unnamed = [i for i in scalars if not _last_name(floats[i])]
    if unnamed or len(scalars) == 1:
        return (unnamed or scalars)[:1]
    # Under `pmap`, or a `vmap` over seeds, the loss has one entry for each.
    return [i for i in floats if len(floats) == 1 and jnp.ndim(results[i][1]) == 1]


def _last_name(path: KeyPath) -> str:
    names = [key for key in path if isinstance(key, DictKey | GetAttrKey)]
    return keystr(tuple(names[-1:]), simple=True).lower()


def _names_a_loss(path: KeyPath) -> bool:
    """Such as `['loss']`, `.critic_loss` or `['losses']['kl']`, but not a `loss_scale`."""
    words = re.findall("[a-z]+", keystr(path).lower())
    return any(word.endswith(("loss", "losses")) for word in words) and not any("scal" in word for word in words)

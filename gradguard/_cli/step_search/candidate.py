"""A function that may be the train step, with the arguments of its first call."""

import contextlib
import copy
import functools
import inspect
import io
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ..._audit.step.train_step import TrainStep
from ..._checked.donation import is_deleted
from ..._compare.summary import as_numbers
from ..._jax.arrays import is_array, is_inexact
from ..._jax.meshes import current_mesh
from ..._process.code_switch import code_of
from ..._report import Frame
from ..._report.phrases import listed
from ..._source.frames import definition
from ..._watch.history.flat import FlatTree, flatten
from ..._watch.history.roles import RoleFinder, shapes_of
from ..._watch.history.stored import copied
from ..patching.wrappers import Function
from .split_step import SplitStep
from .updates import UpdateGraph

MAX_COMPARED_SIZE = 4096  # only keys, seeds and counters are compared between calls, and those are small
_NO_STATE = "returns none of its arguments anew, and changes no NNX object"


class StepCandidate:
    """A function that takes a gradient, or that `--step` names.

    Attributes:
        arguments: The `(args, kwargs)` of its first call.
        place: The function's name and first line.
        inner: The candidates that were called within that call.
        gradients: How many calls within it have taken a gradient.
        step: The traced function, once it is known to be a train step.
        objection: Why it is none, once that is known.
        is_untraceable: Whether the objection is only that it can't be traced, so that it may be a step all the same.
    """

    def __init__(self, fun: Function, arguments: FlatTree, place: Frame | None = None) -> None:
        self.fun, self.arguments = fun, arguments
        self.place = place or place_of(fun)
        self.calls, self.gradients = 1, 0
        self.inner: set[StepCandidate] = set()
        self.step: TrainStep | None = None
        self.objection: str | None = None
        self.is_untraceable = False
        self._mesh = current_mesh()
        self._unchanged = _small_integers(arguments)
        self._first_state = {i: weakref.ref(x) for i, x in enumerate(arguments.leaves) if isinstance(x, jax.Array)}
        self._has_copies = False

    @property
    def is_split(self) -> bool:
        return isinstance(self.fun, SplitStep)

    def copy_arguments(self) -> None:
        """Keep the arguments safe from donation."""
        if not self._has_copies and not any(map(is_deleted, self.arguments.leaves)):
            self.arguments = self.arguments.structure.build(copied(self.arguments.leaves))
        self._has_copies = True

    def note_result(self, result: Any, is_plain: bool) -> None:
        """Guess the state from the first result. A plain function that has none is ruled out, and not run again."""
        roles = RoleFinder(self.fun)
        with contextlib.suppress(TypeError, ValueError):  # JAX can't flatten a dict whose keys can't be sorted
            roles.guess(self.arguments, shapes_of(self.arguments.leaves), flatten(result))
        state = set(roles.inputs(self.arguments).state)
        self._first_state = {i: array for i, array in self._first_state.items() if i in state}
        if is_plain and not state:
            self.objection = _NO_STATE

    def note_call(self, arguments: FlatTree) -> None:
        """Count a later call, unless it starts from the first state again, as one that only times the step does."""
        leaves = dict(enumerate(arguments.leaves))
        if self._first_state and all(leaves.get(i, ()) is array() for i, array in self._first_state.items()):
            return
        self.calls += 1
        now = _small_integers(arguments)
        self._unchanged = {i: x for i, x in self._unchanged.items() if np.array_equal(x, now.get(i, ()))}

    @property
    def may_repeat_a_key(self) -> bool:
        return any(x.dtype == np.uint32 for x in self._unchanged.values())

    def as_called(self) -> tuple[TrainStep, list[str]]:
        """The step as the script uses it, and the names of the integers and keys that each call was given alike."""
        assert self.step
        step, inputs = copy.copy(self.step), RoleFinder(self.fun).inputs(self.arguments)
        unchanged = self._unchanged if self.calls > 1 else {}
        # If the step returns a new key and the script drops it, then that argument only looks like state.
        changing = {path[:2] for i, path in enumerate(inputs.paths) if i not in unchanged}
        constant = {inputs.names[i] for i in unchanged if inputs.paths[i][:2] not in changing}
        step.state = [
            leaf
            for leaf in step.state
            if leaf.name not in constant or step.graph.outputs[leaf.output] == step.graph.inputs[leaf.input]
        ]
        state = {leaf.name for leaf in step.state}
        return step, [inputs.names[i] for i in unchanged if inputs.names[i] not in state]

    @contextlib.contextmanager
    def as_first_called(self) -> Iterator[None]:
        """A context to trace or run the function again, with its mesh and without printing twice what it prints."""
        with jax.set_mesh(self._mesh), jax.disable_jit(False), contextlib.redirect_stdout(io.StringIO()):
            yield

    def examine(self, loss: str | None, is_named: bool) -> None:
        """Set either `step` or `objection`. The user's word is taken for a function that they have named."""
        pick_loss = functools.partial(_result_named, loss) if loss else None
        try:
            with self.as_first_called():
                step = TrainStep(self.fun, pick_loss, *self.arguments.tree)
        except Exception as error:
            self.is_untraceable = True
            is_option = isinstance(error.__cause__, _NoSuchResult)
            self.objection = str(error.__cause__) if is_option else f"can't be traced: {summary_of(error)}"
            return
        flow = UpdateGraph(step.traced.jaxpr)
        if not step.state:
            self.objection = _NO_STATE
        elif not is_named and not flow.updates(step.state):
            self.objection = "takes a gradient, but updates none of its arguments with it"
        elif not is_named and flow.repeated_gradient():
            self.objection = "makes many updates in a loop"
        else:
            self.step = step


class _NoSuchResult(LookupError):
    pass


def _result_named(name: str, result: Any) -> Any:
    """The leaf of a step's result that `--loss` names."""
    leaves = {f"output{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(result)}
    if (name := name.replace('"', "'")) not in leaves:
        smallest = sorted(leaves, key=lambda each: (getattr(leaves[each], "size", 1), len(each)))
        raise _NoSuchResult(f"has no result {name} for --loss. It has {listed(smallest, 8) or 'none'}")
    return leaves[name]


def place_of(fun: Any) -> Frame:
    """The name and the first line of the Python function behind `jit`, decorators and `functools.partial`."""
    fun = inspect.unwrap(fun)
    if isinstance(fun, functools.partial):
        return place_of(fun.func)
    if inspect.ismethod(fun):
        return place_of(fun.__func__)
    if not inspect.isfunction(fun):
        call = type(fun).__call__
        return place_of(call) if inspect.isfunction(call) else Frame("<unknown>", 0, type(fun).__name__)
    code = code_of(fun)
    return definition(code.co_filename, code.co_firstlineno, qualified_name(code.co_qualname))


def qualified_name(name: str) -> str:
    """`main.step` for what Python calls `main.<locals>.step`."""
    return name.replace(".<locals>", "")


def summary_of(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line.removesuffix('.')}"


def _small_integers(arguments: FlatTree) -> dict[int, np.ndarray]:
    """By their positions among the leaves, copies of the integers, and of the small arrays of integers or keys."""
    return {
        i: np.array(as_numbers(leaf))
        for i, leaf in enumerate(arguments.leaves)
        if type(leaf) is int
        or (is_array(leaf) and not is_inexact(leaf) and leaf.size <= MAX_COMPARED_SIZE and not is_deleted(leaf))
    }

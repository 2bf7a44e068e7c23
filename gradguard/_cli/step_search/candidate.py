"""A function that may be the train step, with the arguments of its first call."""

import contextlib
import functools
import inspect
import io
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ..._audit.step.train_step import TrainStep
from ..._compare.summary import as_numbers
from ..._jax.arrays import is_array, is_inexact
from ..._jax.meshes import current_mesh
from ..._process.code_switch import code_of
from ..._report import Frame
from ..._source.frames import definition
from ..._watch.history.flat import FlatTree, flatten
from ..._watch.history.roles import RoleFinder, shapes_of
from ..._watch.history.stored import copied
from ..patching.wrappers import Function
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
    """

    def __init__(self, fun: Function, arguments: FlatTree) -> None:
        self.fun, self.arguments = fun, arguments
        self.place = place_of(fun)
        self.calls, self.gradients = 1, 0
        self.inner: set[StepCandidate] = set()
        self.step: TrainStep | None = None
        self.objection: str | None = None
        self._mesh = current_mesh()
        self._unchanged = _small_integers(arguments)
        self._has_copies = False

    def copy_arguments(self) -> None:
        """Keep the arguments safe from donation."""
        if not self._has_copies and not any(map(_is_deleted, self.arguments.leaves)):
            self.arguments = self.arguments.structure.build(copied(self.arguments.leaves))
        self._has_copies = True

    def note_result(self, result: Any) -> None:
        """Rule a plain function out if its result shows that it has no state. Then it needn't be run again."""
        roles = RoleFinder(self.fun)
        with contextlib.suppress(TypeError, ValueError):  # JAX can't flatten a dict whose keys can't be sorted
            roles.guess(self.arguments, shapes_of(self.arguments.leaves), flatten(result))
        if not roles.inputs(self.arguments).state:
            self.objection = _NO_STATE

    def note_call(self, arguments: FlatTree) -> None:
        self.calls += 1
        now = _small_integers(arguments)
        self._unchanged = {i: x for i, x in self._unchanged.items() if np.array_equal(x, now.get(i, ()))}

    def repeated(self, step: TrainStep) -> list[str]:
        """The names of the integers and keys that every call so far was given alike, and that aren't state."""
        names, state = RoleFinder(self.fun).inputs(self.arguments).names, {leaf.name for leaf in step.state}
        return [names[i] for i in self._unchanged if names[i] not in state] if self.calls > 1 else []

    @contextlib.contextmanager
    def as_first_called(self) -> Iterator[None]:
        """A context to trace or run the function again, with its mesh and without printing twice what it prints."""
        with jax.set_mesh(self._mesh), jax.disable_jit(False), contextlib.redirect_stdout(io.StringIO()):
            yield

    def examine(self, loss: Callable[[Any], Any] | None, is_named: bool) -> None:
        """Set either `step` or `objection`. The user's word is taken for a function that they have named."""
        try:
            with self.as_first_called():
                step = TrainStep(self.fun, loss, *self.arguments.tree)
        except Exception as error:
            self.objection = f"can't be traced: {summary_of(error)}"
            return
        flow = UpdateGraph(step.traced.jaxpr)
        if not step.state:
            self.objection = _NO_STATE
        elif not is_named and not flow.updates(step.state):
            self.objection = "takes a gradient, but updates none of its arguments with it"
        elif not is_named and flow.repeated_gradient():
            self.objection = "makes many updates in a loop, whose body is not a function"
        else:
            self.step = step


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


def _is_deleted(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


def _small_integers(arguments: FlatTree) -> dict[int, np.ndarray]:
    """By their positions among the leaves, copies of the integers, and of the small arrays of integers or keys."""
    return {
        i: np.array(as_numbers(leaf))
        for i, leaf in enumerate(arguments.leaves)
        if type(leaf) is int
        or (is_array(leaf) and not is_inexact(leaf) and leaf.size <= MAX_COMPARED_SIZE and not _is_deleted(leaf))
    }

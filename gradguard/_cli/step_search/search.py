"""Follows a script's calls until its train steps are known."""

import contextlib
import dataclasses
import enum
import threading
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import jax

from ..._calls.wrapping import identity
from ..._jax.arrays import is_array, is_traced
from ..._jax.config import is_jit_disabled
from ..._jax.tracing import is_untransformed
from ..._report import Frame
from ..._source.files import USER, authorship, is_framework
from ..._watch.history.flat import FlatTree, flatten
from ..patching.program import JittedCall
from ..patching.wrappers import Function
from . import plain_calls
from .candidate import StepCandidate, place_of, qualified_name, summary_of
from .split_step import NamedCall, joined
from .updates import UpdateGraph, is_in_a_mapped_loop

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

ENOUGH_CALLS = 3
# A GAN's critic may take five steps for each one of the generator's, and a few steps may share a key as a warm-up.
MAX_CALLS = 12
MAX_GRADIENTS = 256  # a script that has taken so many with no step in sight is not left to train to its end


class StepSearch:
    """The hooks report a script's calls to this. It calls `end` once it has seen enough of the steps.

    Args:
        names: Those of `--step`. If there are any, no other function is a candidate.
        loss: That of `--loss`.

    Attributes:
        candidates: In the order in which their first calls have ended, so each comes after those that it calls.
        remarks: What has been seen of other functions, for a user whose step isn't found.
        is_over: Whether the script should have ended. If it takes another gradient, `end` is called again.
    """

    def __init__(self, names: Sequence[str], loss: str | None, end: Callable[[], NoReturn]) -> None:
        self._names, self._loss, self._end = names, loss, end
        self.candidates: dict[Hashable, StepCandidate] = {}
        self.remarks: dict[Frame, str] = {}
        self.gradients = 0
        self.is_over = False
        self._uncalled: set[Hashable] = set()  # jitted functions, each of which may turn out to be another step
        self._takes_gradient: dict[Hashable, bool] = {}  # for each compiled function that has been called
        self._calls_without_gradient: Counter[Hashable] = Counter()
        self._under_way: list[StepCandidate] = []  # the first calls of plain functions, outermost first
        self._last_gradient: tuple[StepCandidate, NamedCall, Any] | None = None  # a call, and its result
        self._named_in_a_trace = False
        self._thread = threading.current_thread()
        self._is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A context whose calls are ignored: gradguard's own, and those within a compiled call."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _is_following(self) -> bool:
        return not self._is_paused and threading.current_thread() is self._thread

    def _is_named(self, function: str) -> bool:
        return any(_is_called(function, name) for name in self._names)

    def note_jitted(self, jitted: Function, caller: Hashable) -> Hashable:
        """Returns a key for the function, which stays the same if a loop jits it again."""
        key = caller, identity(jitted)
        self._uncalled.add(key)
        return key

    def note_gradient(self) -> None:
        """A gradient is about to be taken, so each plain function that is under way may be a step."""
        if not self._is_following():
            return
        self.gradients += 1
        for candidate in self._under_way:
            candidate.gradients += 1
        if self.is_over or (self.gradients == MAX_GRADIENTS and not self._names):
            self._end()

    def call_compiled(
        self, key: Hashable, fun: Function, arguments: Arguments, run: Callable[[], Any], may_be_a_step: bool = True
    ) -> Any:
        """Follow and `run` a call of a jitted function, or of a loop such as `lax.scan`."""
        self._uncalled.discard(key)
        if not self._is_following() or not is_untransformed() or is_jit_disabled():
            return run()
        key, call = (key, _variant(*arguments)), NamedCall.of(fun, *arguments)
        if is_new := key not in self._takes_gradient:
            self._meet_compiled(key, fun, flatten(arguments), may_be_a_step)
        elif key in self.candidates:
            self._meet_again(self.candidates[key], flatten(arguments))
        if self._takes_gradient[key]:
            self._last_gradient = None
            self.note_gradient()
        elif self._last_gradient and may_be_a_step:
            self._meet_update(key, call, *self._last_gradient)

        with self.paused():
            for outer in self._under_way:  # this call may donate their arguments
                outer.copy_arguments()
            result = run()
            if candidate := self.candidates.get(key):
                if is_new:
                    candidate.note_result(result, is_plain=False)
                if not candidate.step and not self._names:
                    self._last_gradient = candidate, call, result
        return result

    def _meet_update(
        self, key: Hashable, update: NamedCall, first: StepCandidate, call: NamedCall, result: Any
    ) -> None:
        """Note a `SplitStep` if `update` takes a part of the `result` that the `call` of `first` has returned."""
        if not (found := joined(call, result, update)):
            return
        if not first.step and not first.objection:
            with self.paused():
                first.examine(self._loss, is_named=False)
        if first.step:  # it has returned new parameters, and no gradient
            return
        key, arguments = (first, key), flatten((found[1], {}))
        if key in self.candidates:
            self._meet_again(self.candidates[key], arguments)
            return
        name = f"{first.place.function} + {place_of(update.fun).function}"
        self._add(key, StepCandidate(found[0], arguments, dataclasses.replace(first.place, function=name)))

    def call_mapped(self, key: Hashable, fun: Function, arguments: Arguments, run: Callable[[], Any]) -> Any:
        """Follow and `run` a call of what `vmap` or `shard_map` has returned. Outside `jit`, that is plain Python."""
        is_wanted = not self._names or self._is_named(place_of(fun).function)
        on_return = None
        if is_wanted and self._is_following():
            on_return = self._meet_plain(key, lambda: fun, *arguments)
        result = None
        try:
            return (result := run())
        finally:
            if on_return:
                on_return(result)

    def _meet_compiled(self, key: Hashable, fun: Function, arguments: FlatTree, may_be_a_step: bool) -> None:
        place = place_of(fun)
        self._takes_gradient[key] = self._named_in_a_trace = False
        try:
            with self.paused():
                # JAX keeps this trace for the call that follows, so the function's Python code still runs only once.
                flow = UpdateGraph(JittedCall(fun, *arguments.tree).traced.jaxpr)
        except Exception as error:  # if the script is at fault, its own call raises this again
            self.remarks[place] = f"can't be traced: {summary_of(error)}"
            return
        self._takes_gradient[key] = bool(flow.backward)
        if may_be_a_step:
            self.remarks[place] = "takes a gradient" if flow.backward else "takes no gradient"

        if self._is_named(place.function):
            self._add(key, StepCandidate(fun, arguments))
        elif (self._named_in_a_trace or not self._names) and (repeated := flow.repeated_gradient()):
            if is_in_a_mapped_loop(repeated):
                self.remarks[place] = (
                    "takes its steps in a loop inside vmap, pmap or shard_map, so no step has arrays of its own"
                )
            else:
                self._follow_epoch(StepCandidate(fun, arguments))
            self._end()
        elif flow.backward and may_be_a_step and not self._names:
            self._add(key, StepCandidate(fun, arguments))

    def _follow_epoch(self, epoch: StepCandidate) -> None:
        """Run a compiled loop of steps without `jit`. Its body is then a plain function, and is called with arrays."""
        args, kwargs = epoch.arguments.tree
        try:
            with epoch.as_first_called(), jax.disable_jit():
                epoch.fun(*args, **kwargs)
            self.remarks[epoch.place] = "makes many updates in a compiled loop"
        except Exception as error:
            self.remarks[epoch.place] = f"takes its steps in a loop, and fails without jit: {summary_of(error)}"

    def on_python_call(self, frame: types.FrameType, event: str, _: object) -> Function | None:
        """The function for `sys.settrace`. It returns the one that is to get the frame's later events, if any."""
        code, is_named = frame.f_code, bool(self._names)
        if is_named:
            is_wanted = self._is_named(qualified_name(code.co_qualname)) and not is_framework(code.co_filename)
        else:
            is_wanted = authorship(code.co_filename) == USER and self._calls_without_gradient[code] < MAX_CALLS
        if not is_wanted or not plain_calls.is_plain_function(code):
            return None
        if is_named and not is_untransformed():
            self._named_in_a_trace = True
            place = place_of(plain_calls.function_of(frame))
            self.remarks.setdefault(place, "is only called inside a transformation. Name the jitted function")
        if not self._is_following():
            return None
        on_return = self._meet_plain(code, lambda: plain_calls.function_of(frame), *plain_calls.arguments_of(frame))
        if not on_return:
            return None

        def on_event(frame: types.FrameType, event: str, result: Any) -> Function:
            if event == "return":
                on_return(result)
            return on_event

        frame.f_trace_lines = False
        return on_event

    def _meet_plain(
        self, source: Hashable, get_fun: Callable[[], Function], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Any], None] | None:
        """If a function that is starting may be a new candidate, return what is to be called with its result."""
        try:
            arguments, key = flatten((args, kwargs)), (source, _variant(args, kwargs))
            if is_traced(arguments.leaves) or not is_untransformed():
                return None
        except Exception:  # this may be the `__init__` of a half-built pytree, or a `__hash__` deep inside JAX
            return None
        if key in self.candidates:
            self._meet_again(self.candidates[key], arguments)
            return None
        if not self._names and not any(map(is_array, arguments.leaves)):
            self._calls_without_gradient[source] += 1
            return None
        candidate = StepCandidate(get_fun(), arguments)
        self._under_way.append(candidate)

        def on_return(result: Any) -> None:
            self._under_way.remove(candidate)
            if self._names or candidate.gradients:
                with self.paused():
                    candidate.note_result(result, is_plain=True)
                self._add(key, candidate)
            else:
                self._calls_without_gradient[source] += 1

        return on_return

    def _add(self, key: Hashable, candidate: StepCandidate) -> None:
        with self.paused():
            candidate.copy_arguments()
        self.candidates[key] = candidate
        for outer in self._under_way:
            outer.inner.add(candidate)

    def _meet_again(self, candidate: StepCandidate, arguments: FlatTree) -> None:
        with self.paused():
            candidate.note_call(arguments)
            for outer in self._under_way:
                outer.inner.add(candidate)
            if not candidate.objection and self._has_seen_enough(candidate):
                self._end()

    def _has_seen_enough(self, latest: StepCandidate) -> bool:
        if self._names:
            called = [each.place.function for each in self.candidates.values() if each.calls >= _calls_wanted(each)]
            return all(any(_is_called(function, name) for function in called) for name in self._names)
        if latest.calls < (MAX_CALLS if self._uncalled else _calls_wanted(latest)):
            return False
        steps = self.steps()
        return latest in steps and (latest.calls >= MAX_CALLS or all(step.calls > 1 for step in steps))

    def steps(self) -> list[StepCandidate]:
        """The candidates that are train steps. Of a step and a function that calls it, only the inner one counts.

        Two calls count as a step only if no function around them is one.
        """
        for candidate in self.candidates.values():
            if candidate.step or candidate.objection:
                continue
            if not self._names and any(inner.step and not inner.is_split for inner in candidate.inner):
                candidate.objection = "calls a train step"
            elif not self._names and candidate.calls == 1 and candidate.gradients > 1:
                # Examining it would run its Python code again, and that may be the whole of training.
                candidate.objection = f"takes {candidate.gradients} gradients in its only call, as a training loop does"
            else:
                candidate.examine(self._loss, is_named=bool(self._names))
        steps = [candidate for candidate in self.candidates.values() if candidate.step]
        return [step for step in steps if not (step.is_split and any(step in outer.inner for outer in steps))]

    def names_not_found(self) -> list[str]:
        found = [step.place.function for step in self.steps()]
        return [name for name in self._names if not any(_is_called(function, name) for function in found)]


def _calls_wanted(candidate: StepCandidate) -> int:
    return MAX_CALLS if candidate.may_repeat_a_key else ENOUGH_CALLS


def _is_called(function: str, name: str) -> bool:
    """Whether a name of `--step` is that of a function. `update` and `Trainer.update` both name the latter."""
    return f".{function}".endswith(f".{name}")


def _variant(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """What tells apart the steps that one function stands for, as for a GAN's two networks: shapes, and switches."""
    shapes = tuple(leaf.shape for leaf in jax.tree.leaves(args[:1]) if getattr(leaf, "ndim", 0))
    return shapes, *(arg for arg in (*args, *kwargs.values()) if isinstance(arg, str | bool | enum.Enum))

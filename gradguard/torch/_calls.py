"""Seeing each call of a PyTorch function, such as `F.gelu` or `Tensor.chunk`, with its line and its module.

This lies above autograd. So if a call is replaced by something else, the gradient is that of the replacement.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from .._jax.tracebacks import current_traceback
from .._report.evidence.compare import Counterpart
from .._report.evidence.port import Difference
from .._source.frames import frames_of


class TorchCall(NamedTuple):
    """One call. The functions that it calls in turn aren't seen.

    Attributes:
        number: Its position among the calls of a run, by which it is known in another run.
        module: The path of the innermost module that is running, or None.
    """

    number: int
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    traceback: Any
    module: str | None

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    @property
    def where(self) -> Counterpart:
        return Counterpart(frames_of(self.traceback), self.module)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


Handler = Callable[[TorchCall], Any]  # gives the call's result


class Alternative(NamedTuple):
    """A way to compute a call's result with other conventions."""

    differences: tuple[Difference, ...]
    compute: Callable[[], Any]


Family = Callable[[TorchCall], Iterable[Alternative]]


class Choice(NamedTuple):
    """One of a family's alternatives, for a call in a later run, which has other tensors."""

    family: Family
    differences: tuple[Difference, ...]

    def run(self, call: TorchCall) -> Any:
        alternative = next((each for each in self.family(call) if each.differences == self.differences), None)
        return alternative.compute() if alternative else call.run()


def with_choices(choices: Mapping[int, Choice]) -> Handler:
    """The handler that computes some calls, by their numbers, in another way."""
    return lambda call: choices[call.number].run(call) if call.number in choices else call.run()


def alternatives_by(function: Callable[..., Iterable[Alternative]], call: TorchCall, *first: Any) -> list[Alternative]:
    """What a function with the signature of the call's own yields. That may not cover every overload."""
    try:
        return list(function(*first, *call.args, **call.kwargs))
    except TypeError:
        return []


def tensors_in(*values: Any) -> list[torch.Tensor]:
    """The tensors among a call's arguments or in its result."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, tuple | list | dict):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


class _Interceptor(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler, self._count = handler, 0
        self.modules: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._count += 1
        module = self.modules[-1] if self.modules else None
        return self._handler(TorchCall(self._count, func, args, kwargs or {}, current_traceback(), module))


@contextlib.contextmanager
def intercepting_calls(handler: Handler, paths: Mapping[int, str]) -> Iterator[None]:
    """Let a handler make each call in this thread. `paths` has those of the modules, by their `id`."""
    interceptor = _Interceptor(handler)

    def enter(module: torch.nn.Module, args: Any) -> None:
        if id(module) in paths:
            interceptor.modules.append(paths[id(module)])

    def leave(module: torch.nn.Module, args: Any, result: Any) -> None:
        if id(module) in paths:
            interceptor.modules.pop()

    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True), interceptor:
        yield

"""Seeing each call of a PyTorch function, such as `F.gelu` or `Tensor.chunk`, with its line and its module.

This lies above autograd. So if a call is replaced by something else, the gradient is that of the replacement.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from .._jax.tracebacks import current_traceback, own_frames
from .._report.evidence.compare import Counterpart
from .._report.evidence.port import Difference
from .._source.frames import CACHED_TRACEBACKS, frames_of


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
        traceback, module = current_traceback(), self.modules[-1] if self.modules else None
        call = TorchCall(self._count, func, args, kwargs or {}, traceback, module)
        if not _is_checkpointed(traceback):
            return self._handler(call)
        # A checkpoint would make the call again in the backward pass, without the handler. So its values are kept.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            return self._handler(call)


@functools.lru_cache(maxsize=CACHED_TRACEBACKS)
def _is_checkpointed(traceback: Any) -> bool:
    return any(code.co_filename == checkpoint.__file__ for code, _ in own_frames(traceback))


@contextlib.contextmanager
def intercepting_calls(handler: Handler, model: torch.nn.Module) -> Iterator[None]:
    """Let a handler make each call in this thread."""
    interceptor = _Interceptor(handler)

    def leave(*_: Any) -> None:
        interceptor.modules.pop()

    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                enter = lambda *_, path=path: interceptor.modules.append(path)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
        with interceptor:
            yield

"""Reads a call of a plain Python function from its frame.

No transform has made such a function, so there is nothing to wrap. `sys.settrace` gives its frame as it starts.
"""

import inspect
import types
from typing import Any

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def is_plain_function(code: types.CodeType) -> bool:
    """False for a generator, a coroutine, the body of a module or a class, and generated code such as a dataclass's."""
    if code.co_filename.startswith("<"):
        return False
    return bool(code.co_flags & inspect.CO_OPTIMIZED) and not code.co_flags & _RESUMABLE


def function_of(frame: types.FrameType) -> types.FunctionType:
    """A function with a frame's code, its globals, and the present values of its closure."""
    code, values = frame.f_code, frame.f_locals
    cells = tuple(types.CellType(values[name]) if name in values else types.CellType() for name in code.co_freevars)
    return types.FunctionType(code, frame.f_globals, closure=cells)


def arguments_of(frame: types.FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The `args` and `kwargs` of a frame that has just started, defaults included."""
    names, rest, keywords, values = inspect.getargvalues(frame)
    count = frame.f_code.co_argcount
    args = (*(values[name] for name in names[:count]), *(values[rest] if rest else ()))
    return args, {name: values[name] for name in names[count:]} | (values[keywords] if keywords else {})

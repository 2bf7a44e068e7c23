"""`Reporter`: what all calls of one checked function share for reporting their faults."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from .._calls.wrapping import identity
from .._delivery.channel import OnFault, channel
from .._source import frames
from .discarded.fault_filter import FaultFilter


class Reporter:
    """Says where a checked function's faults go, and how they are announced.

    Args:
        fun: The user's function.
        on_fault: What to do with its faults.
        kind: Tells apart the reporters of one function, which count their faults separately.
        quiet: Log nothing before a step has been explained, since it may turn out to be harmless.
        fault_filter: Given if `gradguard run` has added the check, and not the user.

    Attributes:
        label: The function's name and place, for the line that is logged at once. None if it is `quiet`.
        fault_grouping: A compiled program that tells this function's faults apart, kept here for `diagnose_step`.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        on_fault: OnFault,
        kind: str = "",
        quiet: bool = False,
        fault_filter: FaultFilter | None = None,
    ) -> None:
        self.channel = channel((identity(fun), kind), on_fault)
        self.label = None if quiet else _label(fun)
        self.fault_filter = fault_filter
        self.fault_grouping: Any = None


def _label(fun: Any) -> str:
    fun = inspect.unwrap(fun)
    if isinstance(fun, functools.partial):
        return _label(fun.func)
    if code := getattr(fun, "__code__", None):
        return f"{code.co_name} ({frames.definition(code.co_filename, code.co_firstlineno, code.co_name).place})"
    return type(fun).__name__

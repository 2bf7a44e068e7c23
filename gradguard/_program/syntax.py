"""Parsing and compiling the user's text again, on any thread.

One thread does so at a time. In some releases of Python 3.11 and 3.12, a parse fails if another starts in the middle of
it (CPython issue 106905), and two `catch_warnings` that overlap leave a filter behind.
"""

import ast
import contextlib
import threading
import types
import warnings
from collections.abc import Iterator

_lock = threading.RLock()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Python gave the text's warnings when it first read it."""
    with _lock, warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        yield


def parse_module(text: str) -> ast.Module:
    with _quietly():
        return ast.parse(text)


def parse_expression(text: str) -> ast.Expression:
    with _lock:
        return ast.parse(text, mode="eval")


def compile_module(tree: ast.Module, name: str) -> types.CodeType:
    with _quietly():
        return compile(tree, name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)

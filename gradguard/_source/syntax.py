"""Python's parser and compiler, made safe to call on any thread. `_report/parsing.py` says what that takes."""

import ast
import tokenize
import types
from collections.abc import Sequence

from .._report.parsing import parsing


def parse_module(text: str) -> ast.Module:
    with parsing():
        return ast.parse(text)


def parse_expression(text: str) -> ast.Expression:
    with parsing():
        return ast.parse(text, mode="eval")


def tokens(lines: Sequence[str]) -> list[tokenize.TokenInfo]:
    with parsing():
        return list(tokenize.generate_tokens(iter(lines).__next__))


def compile_module(tree: ast.Module, name: str) -> types.CodeType:
    with parsing():
        return compile(tree, name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)

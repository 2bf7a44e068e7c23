"""Running the user's program with edits in place, while its files and all other threads stay as they are.

    with EditedCode(sources, edits) as edited:
        jax.make_jaxpr(loss)(params)        # traces the edited text

The edited text is compiled, and each function that it changes is switched to its new code. That code is given the old
text's positions, so that a fault which shows only after an edit is still reported at the line that the user sees.
"""

import ast
import bisect
import contextlib
import itertools
import textwrap
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

from ...._delivery.deadline import check_deadline
from ...._jax.patches.cache_keys import trial_context
from ...._process.code_switch import switched, with_code
from ...._report.edits import Edit, applied, in_order
from ...._source.syntax import compile_module, parse_module
from .file import SourceFile, SourceFiles, all_codes, first_line
from .templates import defines_function

_one_at_a_time = threading.Lock()
_trial_numbers = itertools.count()


class _EditedFile:
    """The new code for each function of a file that holds an edit."""

    def __init__(self, file: SourceFile, edits: Sequence[Edit]) -> None:
        self.file = file
        # The module isn't run again, so new imports and new functions are run in a copy of its globals. They get this
        # file's name, so that a fault inside them is blamed on the user's line that calls them.
        additions = [edit for edit in edits if edit.is_import or defines_function(edit)]
        self._additions = [compile(textwrap.dedent(edit.text), __file__, "exec") for edit in additions]
        self._edits = in_order(edit for edit in edits if edit not in additions)
        self._decorators = [edit for edit in self._edits if edit.text.lstrip().startswith("@")]
        tree = self._with_old_positions(applied(file.lines, self._edits))
        self._new_code: dict[types.CodeType, types.CodeType] = {}
        self._pair(compile_module(file.tree, file.name), compile_module(tree, file.name))
        if not all(function.__code__ in self._new_code for function in file.functions):
            # A notebook compiles each statement by itself, which gives other bytecode.
            for old, new in zip(file.tree.body, tree.body):
                self._pair(*(compile_module(ast.Module([statement], []), file.name) for statement in (old, new)))

    def _with_old_positions(self, text: str) -> ast.Module:
        """Parse the edited text, and give each node the position in the old text that it corresponds to."""
        old_lines = [line.encode() for line in self.file.lines]
        old_starts = [0, *itertools.accumulate(map(len, old_lines))]
        new_starts = [0, *itertools.accumulate(len(line) + 1 for line in text.encode().split(b"\n"))]

        def offset(line: int, column: int) -> int:
            return old_starts[line - 1] + len(self.file.lines[line - 1][:column].encode())

        stretches = [(offset(*edit.start), offset(*edit.end), len(edit.text.encode())) for edit in self._edits]

        def old_position(line: int, byte: int, is_end: bool) -> tuple[int, int]:
            at = new_starts[line - 1] + byte
            for start, end, length in stretches:
                if at <= start:
                    break
                if at < start + length:
                    at = end if is_end else start
                    break
                at += end - start - length
            line = min(bisect.bisect_right(old_starts, at), len(old_lines))
            return line, at - old_starts[line - 1]

        tree = parse_module(text)
        nodes: list[Any] = [node for node in ast.walk(tree) if hasattr(node, "lineno")]
        for node in nodes:
            node.lineno, node.col_offset = start = old_position(node.lineno, node.col_offset, is_end=False)
            end = old_position(node.end_lineno, node.end_col_offset, is_end=True)
            node.end_lineno, node.end_col_offset = max(start, end)
        return tree

    def _pair(self, old: types.CodeType, new: types.CodeType) -> None:
        """Record `new` as the edited version of `old`, and likewise for the functions that are defined in them."""

        def inner(code: types.CodeType) -> dict[tuple[str, int], list[types.CodeType]]:
            found: dict[tuple[str, int], list[types.CodeType]] = {}
            for constant in code.co_consts:
                if isinstance(constant, types.CodeType):
                    found.setdefault((constant.co_name, constant.co_firstlineno), []).append(constant)
            return found

        self._new_code[old] = new
        inside_new = inner(new)
        for key, codes in inner(old).items():
            if len(codes) == len(inside_new.get(key, ())):  # unless an edit has added a lambda to their line
                for pair in zip(codes, inside_new[key]):
                    self._pair(*pair)

    def _decorators_of(self, code: types.CodeType) -> list[str]:
        """The decorators that the edits add to a function. Its `def` isn't run again, so they are applied by hand."""
        definitions = {node.lineno: node for node in self.file.parents if isinstance(node, ast.FunctionDef)}
        found = []
        for edit in self._decorators:
            definition = definitions[edit.start[0]]
            if (first_line(definition), definition.name) == (code.co_firstlineno, code.co_name):
                found.append(edit.text.strip().removeprefix("@"))
        return found

    def edited(self, function: types.FunctionType) -> Callable[..., Any] | None:
        """A function as the edited text defines it, or None if that makes no difference."""
        old = function.__code__
        last_line = max(line or 0 for code in all_codes(old) for _, line, _, _ in code.co_positions())
        if not any(old.co_firstlineno <= edit.start[0] <= last_line for edit in self._edits):
            return None
        new = self._new_code.get(old)
        if new is None or not set(new.co_freevars) <= set(old.co_freevars):
            return None  # it is from an earlier import, or was rewritten, as pytest does with tests
        namespace = dict(function.__globals__)
        for addition in self._additions:
            exec(addition, namespace)
        result: Callable[..., Any] = with_code(function, new, namespace)
        for decorator in reversed(self._decorators_of(old)):
            result = eval(decorator, namespace)(result)
        return result


class EditedCode(contextlib.ExitStack):
    """A context in which this thread runs the edited code.

    Attributes:
        switched: How many functions have got new code. None has if the file was changed after it was imported.
    """

    def __init__(self, sources: SourceFiles, edits: Sequence[Edit]) -> None:
        super().__init__()
        self._files: dict[str, _EditedFile] = {}
        for name, own in itertools.groupby(in_order(edits), lambda edit: edit.file):
            if file := sources.file(name):
                self._files[name] = _EditedFile(file, list(own))
        self.switched = 0

    def __enter__(self) -> "EditedCode":
        while not _one_at_a_time.acquire(timeout=0.1):
            check_deadline()
        self.callback(_one_at_a_time.release)
        try:
            self.enter_context(trial_context(next(_trial_numbers)))
            for file in self._files.values():
                for function in file.file.functions:
                    self.adopt(function)
        except BaseException:
            self.close()
            raise
        return self

    def adopt(self, function: types.FunctionType) -> None:
        """Switch a function to its edited code, if the edits change it."""
        file = self._files.get(function.__code__.co_filename)
        edited = file.edited(function) if file else None
        if edited is not None:
            self.enter_context(switched(function, edited))
            self.switched += 1

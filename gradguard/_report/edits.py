"""Edits of source files, as data, and the diff that they add up to.

An edit replaces one stretch of text and leaves every other character alone, so formatting and comments survive:

    Edit("model.py", digest, start=(12, 11), end=(12, 19), text="gg.safe_sqrt")

Positions and digests refer to the text as Python reads it: decoded, and with "\\n" at the end of every line. The file
itself keeps its encoding and its line ends.
"""

import difflib
import hashlib
import io
import itertools
import os
import re
import sys
import tokenize
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .cells import cell_number, place
from .installed import is_in_jax, recorded_package
from .parsing import parsing

Position = tuple[int, int]  # a line from 1, and a character in it from 0


class Edit(NamedTuple):
    """Put `text` from `start` to `end` of a file, whose whole text had the digest `sha256`.

    Of several insertions at one place, such as the closing brackets of two nested calls, the least `order` is first.
    """

    file: str
    sha256: str
    start: Position
    end: Position
    text: str
    order: int = 0

    @property
    def is_import(self) -> bool:
        return self.start == self.end and self.text.startswith("import ")

    def to_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "start": list(self.start), "end": list(self.end)}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Edit":
        start, end = tuple(data["start"]), tuple(data["end"])
        return cls(data["file"], data["sha256"], start, end, data["text"], data["order"])


def digest(lines: Iterable[str]) -> str:
    """The SHA-256 of a file's text, whichever line ends it has."""
    text = "".join(line.rstrip("\r\n") + "\n" for line in lines)
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def in_order(edits: Iterable[Edit]) -> list[Edit]:
    """Sort edits by their place in the text, and drop duplicates."""
    return sorted(set(edits), key=lambda edit: (edit.file, edit.start, edit.end, edit.order, edit.text))


def collide(edits: Iterable[Edit]) -> bool:
    """Whether two edits change the same text."""
    pairs = itertools.pairwise(in_order(edits))
    return any(first.file == second.file and second.start < first.end for first, second in pairs)


def applied(lines: Sequence[str], edits: Iterable[Edit]) -> str:
    """The text of one file after some edits. New lines get the line end of its first line."""
    text, starts = "".join(lines), [0, *itertools.accumulate(map(len, lines))]
    line_end = lines[0][len(lines[0].rstrip("\r\n")) :] or "\n"
    parts, done = [], 0
    for edit in in_order(edits):
        start, end = (starts[line - 1] + column for line, column in (edit.start, edit.end))
        parts += [text[done:start], edit.text.replace("\n", line_end)]
        done = end
    return "".join(parts) + text[done:]


def excerpt(lines: Sequence[str], edits: Sequence[Edit]) -> list[str]:
    """A short diff of some edits of one file, to show in a report. It leaves out new imports and the indentation.

    An inserted line is followed by the next old one, so that a new decorator is shown with its `def`.
    """
    old = [line.rstrip("\n") for line in lines]
    new = applied(lines, [edit for edit in edits if not edit.is_import]).split("\n")[:-1]
    shown = []
    for change, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        if change == "equal":
            continue
        rows = [("-", line) for line in old[start:end]] + [("+", line) for line in new[new_start:new_end]]
        if change == "insert" and start < len(old):
            rows.append((" ", old[start]))
        margin = min(len(line) - len(line.lstrip()) for _, line in rows if line.strip())
        shown.append(f"@ {place(edits[0].file, start + 1, cell_number(edits[0].file))}")
        shown += [f"{mark} {line[margin:]}" for mark, line in rows]
    return shown


class FileChange(NamedTuple):
    """A file's bytes, before and after its edits."""

    path: str
    old: bytes
    new: bytes


def file_changes(edits: Iterable[Edit]) -> list[FileChange]:
    """Work out the new content of each file that some edits change. Nothing is written.

    Raises:
        ValueError: If a file has changed since, belongs to an installed package, or would not be valid Python.
    """
    by_file = itertools.groupby(in_order(edits), lambda edit: edit.file)
    return [_file_change(path, list(own)) for path, own in by_file]


def _file_change(path: str, edits: list[Edit]) -> FileChange:
    package = "jax" if is_in_jax(path) else recorded_package(path, sys.path)
    if package:
        raise ValueError(
            f"The fix is for {path}, which is part of the installed package {package} and is never edited."
        )
    has_changed = f"{path} has changed since the fix was proven. Run the program again for a new one."
    try:
        old = Path(path).read_bytes()
        encoding, _ = tokenize.detect_encoding(io.BytesIO(old).readline)
        lines = io.StringIO(old.decode(encoding), newline="").readlines()
    except OSError as error:
        raise ValueError(f"The fix is for {path}, which can't be read: {error.strerror}.") from error
    except (SyntaxError, UnicodeError) as error:  # it could be decoded when it ran
        raise ValueError(has_changed) from error
    if {edit.sha256 for edit in edits} != {digest(lines)}:
        raise ValueError(has_changed)
    if collide(edits) or not all((1, 0) <= edit.start <= edit.end < (len(lines) + 1, 0) for edit in edits):
        raise ValueError(f"The fixes for {path} overlap, or lie outside it. Apply one report's at a time.")
    new = applied(lines, edits).encode(encoding)
    if _is_python(old) and not _is_python(new):
        raise ValueError(f"With the fix, {path} would no longer be valid Python. Make the report's edit by hand.")
    return FileChange(path, old, new)


def _is_python(data: bytes) -> bool:
    """Whether some source compiles. `ast.parse` would let a misplaced `from __future__` pass."""
    try:
        with parsing():
            compile(data, "<edited>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    return True


def unified_diff(change: FileChange) -> str:
    """A diff for `git apply` or `patch -p1` in the working folder. Bytes that aren't UTF-8 are kept as surrogates."""

    def lines(data: bytes) -> list[str]:
        return re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="surrogateescape"))  # git knows no other line end

    name = Path(os.path.relpath(os.path.realpath(change.path))).as_posix()
    if " " in name:
        name += "\t"  # a tab tells `patch` where the name ends
    rows = difflib.unified_diff(lines(change.old), lines(change.new), f"a/{name}", f"b/{name}")
    return "".join(row if row.endswith("\n") else f"{row}\n\\ No newline at end of file\n" for row in rows)

"""Reports as terminal text, through rich.

Every string is wrapped in rich's `Text`, so that a leaf named "[bold]" isn't read as markup. rich is imported inside
the functions, so that a run which prints no report doesn't wait for it to load.
"""

import io
import re
import sys
import textwrap
from typing import IO, TYPE_CHECKING, Any

from .layout import Document, Excerpt, Grid, Note, Section, cell_text

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

WIDTH = 110
MAX_CALLERS = 5
MAX_ROWS = 80
_MARGIN = 9  # where a paragraph starts, unless a label in its section needs more room
_DIFF_STYLES = {"-": "red", "+": "green", "@": "dim"}
_ROLE_COLOURS = {"suspect": "yellow", "counterpart": "blue"}  # a guilty line has the colour of its finding
# Terminal codes, line breaks, marks that reverse the direction of text, and lone surrogates.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: Any) -> str:
    """Replace control characters by their escape sequences, so that a file's text can't drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


class _EscapingStream:
    """Wraps a stream, and writes an escape sequence for each character that its encoding lacks, as `sys.stderr` does.

    `stream.reconfigure(errors=...)` would do the same, but would also change the user's own output.
    """

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        return self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def console(file: IO[str] | None = None) -> "Console":
    """A rich console that writes to `file`, or else to standard output, whatever its encoding."""
    from rich.console import Console

    stream: Any = _EscapingStream(file or sys.stdout)
    return Console(file=stream, width=None if stream.isatty() else 200, highlight=False)


def plain(renderable: "RenderableType") -> str:
    """Render to a string without colour codes."""
    from rich.console import Console

    buffer = io.StringIO()
    Console(file=buffer, width=400, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines()).strip("\n")


def table(data: Grid) -> "RenderableType":
    from rich.box import Box
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    # Only a rule under the heading, in ASCII, so that `print(report)` works whatever the encoding of the output.
    rules = Box("\n".join(["    ", "    ", " -- ", *["    "] * 5]), ascii=True)
    grid = Table(box=rules, show_edge=False, pad_edge=False)
    for i, name in enumerate(data.columns):
        grid.add_column(Text(printable(name)), justify="right" if data.is_numeric(i) else "left", overflow="fold")
    rows = data.rows
    if len(rows) > MAX_ROWS:
        rows = [*rows[: MAX_ROWS // 2], [f"... {len(rows) - MAX_ROWS} more rows"], *rows[-MAX_ROWS // 2 :]]
    for row in rows:
        grid.add_row(*(Text(printable(cell_text(value))) for value in row))
    return Group(Text(printable(data.title), "bold"), grid)


def _add_excerpt(text: "Text", excerpt: Excerpt, indent: int, colour: str) -> None:
    from rich.cells import cell_len

    before, inside, after = map(printable, (excerpt.before, excerpt.inside, excerpt.after))
    colour = _ROLE_COLOURS.get(excerpt.role, colour)
    text.append(" " * indent + before).append(inside, colour).append(f"{after}\n")
    text.append(" " * (indent + cell_len(before)) + "^" * cell_len(inside) + "\n", colour)


def _add_note(text: "Text", note: Note, indent: int, colour: str) -> None:
    margin = " " * indent
    text.append(f"  {note.label}".ljust(indent), "bold green" if note.label == "Fix" else "bold")
    lines = textwrap.wrap(printable(note.words), WIDTH - indent, break_long_words=False, break_on_hyphens=False)
    if note.where:
        text.append(f"{printable(note.where)}\n", "bold")
        if note.excerpt:
            _add_excerpt(text, note.excerpt, indent + 2, colour)
        text.append("".join(f"{margin}{line}\n" for line in lines))
    elif lines or not note.suspects:
        text.append(f"\n{margin}".join(lines) + "\n")
    for number, suspect in enumerate(note.suspects, start=1):
        is_beside_label = text.plain[-1] != "\n"
        text.append(f"{'' if is_beside_label else margin}{number}. {printable(suspect.where)}\n", "bold")
        if suspect.excerpt:
            _add_excerpt(text, suspect.excerpt, indent + 5, colour)
    for line in note.diff:
        text.append(margin).append(printable(line), _DIFF_STYLES.get(line[:1], "")).append("\n")


def _section(section: Section) -> "Text":
    from rich.text import Text

    colour = "red" if section.is_error else "yellow"
    text = Text(overflow="fold")
    prefix = "" if section.is_error else "Warning: "
    text.append(prefix + printable(section.title) + "\n\n", f"bold {colour}")
    if section.where:
        text.append(f"  {printable(section.where)}\n", "bold")
        if section.excerpt:
            _add_excerpt(text, section.excerpt, 4, colour)
        for caller in section.callers[:MAX_CALLERS]:
            text.append(f"  called from {printable(caller)}\n", "dim")
        text.append("\n")
    indent = max([_MARGIN, *(len(f"  {note.label} ") for note in section.notes)])
    for note in section.notes:
        _add_note(text, note, indent, colour)
    return text


def report(document: Document) -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    parts: list[RenderableType] = []
    if document.checks:
        parts += [table(document.checks), Text()]
    for section in document.sections:
        parts.append(_section(section))
        if section.path:
            parts += [table(section.path), Text()]
    if not document.sections:
        parts.append(Text("No fault found.\n", "green"))
    if document.failed_steps > 1:
        parts.append(Text(f"{document.failed_steps} steps failed this way.\n"))
    for grid in document.tables:
        parts += [table(grid), Text()]
    return Group(*parts)

"""Reports as terminal text. Users' words only ever enter as `Text`, so none is read as markup."""

import io
import re
import sys
import textwrap
from typing import IO, TYPE_CHECKING, Any

from .model import Finding, Frame, Report, Table, show

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

WIDTH = 110
MAX_CALLERS = 5
MAX_ROWS = 80
# Terminal codes, line breaks, marks that reverse the direction of text, and halves of characters.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: Any) -> str:
    """`text` with control characters spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


class _Escaping:
    """A stream that spells out what its encoding lacks, as `sys.stderr` does. The user's stream is not reconfigured."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        return self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def console(file: IO[str] | None = None) -> "Console":
    from rich.console import Console

    stream: Any = _Escaping(file or sys.stdout)
    return Console(file=stream, width=None if stream.isatty() else 200, highlight=False)


def plain(renderable: "RenderableType") -> str:
    from rich.console import Console

    buffer = io.StringIO()
    Console(file=buffer, width=400, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines()).strip("\n")


def cell(value: Any) -> str:
    return "" if value is None else printable(show(value, 3))


def table(data: Table) -> "RenderableType":
    from rich.box import Box
    from rich.console import Group
    from rich.table import Table as Grid
    from rich.text import Text

    # Only a rule under the heading, in ASCII, so that `print(report)` works whatever the encoding of the output.
    rules = Box("\n".join(["    ", "    ", " -- ", *["    "] * 5]), ascii=True)
    grid = Grid(box=rules, show_edge=False, pad_edge=False)
    for i, name in enumerate(data.columns):
        numeric = any(isinstance(row[i], int | float) for row in data.rows)
        grid.add_column(Text(printable(name)), justify="right" if numeric else "left", overflow="fold")
    rows = data.rows
    if len(rows) > MAX_ROWS:
        rows = [*rows[: MAX_ROWS // 2], [f"... {len(rows) - MAX_ROWS} more rows"], *rows[-MAX_ROWS // 2 :]]
    for row in rows:
        grid.add_row(*(Text(cell(value)) for value in row))
    return Group(Text(printable(data.title), "bold"), grid)


def location(finding: Finding) -> str:
    """The pass, iteration, lane, shard and layer of a finding, each after a comma."""
    parts = [f"{finding.phase} pass"] if finding.phase else []
    if finding.iterations:
        parts.append("iteration " + " > ".join(map(str, finding.iterations)))
    if finding.batch_index:
        parts.append("vmap lane " + " > ".join(map(str, finding.batch_index)))
    if shard := finding.details.get("shard"):
        parts.append("shard " + ", ".join(f"{axis}={index}" for axis, index in shard.items()))
    return "".join(f", {part}" for part in parts)


def notes(finding: Finding) -> list[tuple[str, str]]:
    """The labelled paragraphs under a finding's source line."""
    labelled = [
        ("Input", finding.input),
        ("Layer", finding.details.get("layer")),
        ("Cause", finding.cause),
        ("Fix", finding.fix),
    ]
    return [(label, printable(text)) for label, text in labelled if text]


def excerpt(frame: Frame) -> tuple[str, str, str]:
    """A frame's line as the parts before, in and after its expression."""
    source = frame.source.replace("\t", " ")
    start, end = frame.span or (len(source) - len(source.lstrip()), len(source))
    return printable(source[:start].lstrip()), printable(source[start:end]), printable(source[end:].rstrip())


def path_table(finding: Finding) -> Table:
    rows = [
        [f"{Frame.from_dict(hop).place}", hop["phase"], " > ".join(map(str, hop["iterations"])), hop["value"]]
        + [hop["source"].strip()]
        for hop in finding.details["path"]
    ]
    return Table("From the culprit to the output", ["line", "pass", "iteration", "value", "source"], rows)


def checks_table(data: Report) -> Table:
    return Table("Checks", ["check", "status", "note"], [[c.name, c.status, c.note] for c in data.checks])


def _finding(finding: Finding) -> "Text":
    from rich.cells import cell_len
    from rich.text import Text

    colour = "red" if finding.severity == "error" else "yellow"
    text = Text(overflow="fold")
    prefix = "" if finding.severity == "error" else "Warning: "
    text.append(prefix + printable(finding.title or finding.kind) + "\n\n", f"bold {colour}")
    if finding.frames:
        frame, *callers = finding.frames
        text.append("  " + printable(f"{frame.place} in {frame.function}{location(finding)}") + "\n", "bold")
        if frame.source:
            before, inside, after = excerpt(frame)
            text.append(f"    {before}").append(inside, colour).append(f"{after}\n")
            text.append(" " * (4 + cell_len(before)) + "^" * cell_len(inside) + "\n", colour)
        for caller in callers[:MAX_CALLERS]:
            text.append("  " + printable(f"called from {caller.place} in {caller.function}") + "\n", "dim")
        text.append("\n")
    elif where := location(finding):
        text.append(f"  {printable(where[2:])}\n\n", "bold")
    for label, words in notes(finding):
        lines = textwrap.wrap(words, WIDTH - 9, break_long_words=False, break_on_hyphens=False)
        text.append(f"  {label:7}", "bold green" if label == "Fix" else "bold")
        text.append(("\n" + " " * 9).join(lines) + "\n")
    return text


def report(data: Report, path: bool) -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    parts: list[RenderableType] = []
    if data.checks:
        parts += [table(checks_table(data)), Text()]
    for finding in data.findings:
        parts.append(_finding(finding))
        if path and finding.details.get("path"):
            parts += [table(path_table(finding)), Text()]
    if not data.findings:
        parts.append(Text("No fault found.\n", "green"))
    if data.count > 1:
        parts.append(Text(f"{data.count} steps failed this way.\n"))
    for item in data.tables:
        parts += [table(item), Text()]
    return Group(*parts)

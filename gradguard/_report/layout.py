"""What is on the page when a report is shown, whatever the medium.

A `Report` prints itself, so `model.py` imports the renderers, `text.py` and `page.py`. They can't import it back.
Instead the model lays itself out in the classes below, and a renderer adds only escaping, colours and spacing:

    Report  ->  Document  ->  terminal text, or HTML
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass
class Chart:
    title: str
    x_label: str
    y_label: str
    x: list[Any]
    y: list[Any]


class Grid(NamedTuple):
    """A table. Its values become text only through `cell`, since a terminal shows few of a long table's rows."""

    title: str
    columns: list[str]
    rows: list[list[Any]]
    cell: Callable[[Any], str]


class Excerpt(NamedTuple):
    """A line of source, split around the expression to underline."""

    before: str
    inside: str
    after: str


class Section(NamedTuple):
    """One finding.

    Attributes:
        where: The line, pass, iteration and so on, such as "model.py:12 in loss, backward pass". It may be empty.
        callers: The calls that led there, innermost first, such as "train.py:40 in step".
        notes: Labelled paragraphs, such as ("Cause", "...").
        path: The lines from the culprit to the output, if they are to be shown.
    """

    title: str
    is_error: bool
    where: str
    excerpt: Excerpt | None
    callers: list[str]
    notes: list[tuple[str, str]]
    path: Grid | None


class Document(NamedTuple):
    """A whole report."""

    checks: Grid | None
    sections: list[Section]
    failed_steps: int
    tables: list[Grid]
    charts: list[Chart]
    graph: dict[str, Any] | None

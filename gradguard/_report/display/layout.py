"""What is on the page when a report is shown, whatever the medium.

A `Report` prints itself, so `model.py` imports the renderers, `text.py` and `page.py`. They can't import it back.
Instead the model lays itself out in the classes below, and a renderer adds only escaping, colours and spacing:

    Report  ->  Document  ->  terminal text, or HTML
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass
class Chart:
    """The data of one picture in a report: sizes to draw on a logarithmic axis, or a line that goes below 0.

    ```python
    chart = gg.Chart("Gradient by layer", "layer", "norm", x=[0, 1, 2], y=[1.0, 0.1, 0.01])
    report = gg.Report(charts=[chart])   # its HTML draws the chart
    ```

    Attributes:
        title: The heading.
        x_label: What `x` holds.
        y_label: What `y` holds.
        x: Numbers, for a line, or names, for bars. More than 40 names also give a line.
        y: One size for each entry of `x`. NaN and infinity are the strings `"nan"` and `"inf"`.
        marks: Places to point out on a line, each as `[x, text]`.
    """

    title: str
    x_label: str
    y_label: str
    x: list[Any]
    y: list[Any]
    marks: list[list[Any]] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The pickles of version 0.1.0 have no marks."""
        vars(self).update({"marks": [], **state})


class Grid(NamedTuple):
    """A table. Its values become text only through `cell`, since a terminal shows few of a long table's rows.

    Attributes:
        sentences: The positions of the columns that hold sentences, in which backticks mark code.
    """

    title: str
    columns: list[str]
    rows: list[list[Any]]
    cell: Callable[[Any], str]
    sentences: Collection[int] = ()

    def is_numeric(self, column: int) -> bool:
        """Whether a column is aligned to the right, with its heading. NaN and the infinities are stored as text."""
        return any(isinstance(row[column], int | float) or row[column] in ("nan", "inf", "-inf") for row in self.rows)


class Excerpt(NamedTuple):
    """A line of source, split around the expression to underline."""

    before: str
    inside: str
    after: str


class Note(NamedTuple):
    """A labelled paragraph, such as the cause.

    Attributes:
        words: Sentences, in which backticks mark code. It may be empty.
        where: A place that the paragraph is about, to show before its words, with that line's `excerpt`.
        diff: Lines to show after its words, as they are. Each starts with "-", "+", " " or, for a heading, "@".
    """

    label: str
    words: str
    where: str = ""
    excerpt: Excerpt | None = None
    diff: Collection[str] = ()


class Section(NamedTuple):
    """One finding.

    Attributes:
        where: The line, pass, iteration and so on, such as "model.py:12 in loss, backward pass". It may be empty.
        callers: The calls that led there, innermost first, such as "train.py:40 in step".
        path: The lines from the culprit to the output, if they are to be shown.
    """

    title: str
    is_error: bool
    where: str
    excerpt: Excerpt | None
    callers: list[str]
    notes: list[Note]
    path: Grid | None


class Document(NamedTuple):
    """A whole report."""

    checks: Grid | None
    sections: list[Section]
    failed_steps: int
    tables: list[Grid]
    charts: list[Chart]
    graph: dict[str, Any] | None

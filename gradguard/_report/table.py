"""A table of statistics, on its own or as a part of a report."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .display import page, text
from .display.layout import Grid

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass
class Table:
    """Rows of plain values under named columns. It prints as a table, and shows as one in a notebook.

    ```python
    table = gg.tree_stats({"w": jnp.ones(3)})
    print(table)
    assert dict(zip(table.columns, table.rows[0]))["mean"] == 1
    ```

    Attributes:
        title: The heading.
        columns: The name of each column.
        rows: For each row, a number, a string or None in each column. NaN and the infinities are the strings
            `"nan"`, `"inf"` and `"-inf"`.
    """

    title: str
    columns: list[str]
    rows: list[list[Any]]

    def __str__(self) -> str:
        return text.plain(self.__rich__())

    def __rich__(self) -> "RenderableType":
        return text.table(self._grid())

    def _repr_html_(self) -> str:
        return page.table(self._grid())

    def _grid(self) -> Grid:
        return Grid(self.title, self.columns, self.rows)

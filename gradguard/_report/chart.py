"""The data of a picture in a report. `display/pictures.py` draws it."""

from dataclasses import dataclass, field
from typing import Any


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

"""`Sweep`: the result of `gg.sweep`, with its table, report and plot."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .._report import Report, Table, number, show
from .._report.evidence.unlocated import Unfinished
from .evaluate import CLASSES, FINE, LARGE, NONFINITE, ZERO, SweptFunction
from .explain import explain_points
from .inputs import Point

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POINT_ROWS = 40  # a table with a row for each point should fit on a screen
MAX_PLOTTED = 20_000  # for each class; more markers take longer to draw, and mostly cover each other


@dataclass(repr=False)
class Sweep:
    """The result of `gg.sweep`. Arrays have the grid's shape, or one entry for each point. It prints as a table.

    If its `report` has findings, they are printed too.

    ```python
    result = gg.sweep(lambda x: jnp.sqrt(x), grid={"x": [0.0, 1.0, 4.0]})
    assert result.values.tolist() == [0, 1, 2]
    assert result.gradients["x"].tolist() == [np.inf, 0.5, 0.25]
    ```

    Attributes:
        points: Each input's value at each point.
        values: The function's value at each point.
        gradients: The gradient at each point, by input.
        norms: The norm of the whole gradient at each point.
        classes: An index into `("fine", "non-finite", "zero", "large")`, which is the order of `SweepClass`.
        found: After a search, the inputs at which the value or gradient is not finite; otherwise None.
    """

    points: dict[str, np.ndarray]
    values: np.ndarray
    gradients: dict[str, Any]
    norms: np.ndarray
    classes: np.ndarray
    found: Point | None
    _function: SweptFunction
    _labels: list[str] | None = None  # the names of the scenarios
    _cut_short: Unfinished | None = None  # what the time budget left undone

    @property
    def counts(self) -> dict[str, int]:
        """The number of points in each class. The keys are plain strings, which the members of `SweepClass` equal.

        ```python
        result = gg.sweep(lambda x: jnp.sqrt(x), grid={"x": [0.0, 1.0, 4.0]})
        assert result.counts == {"fine": 2, "non-finite": 1, "zero": 0, "large": 0}
        assert result.counts[gg.SweepClass.NONFINITE] == 1
        ```
        """
        return dict(zip(CLASSES, np.bincount(self.classes.ravel(), minlength=len(CLASSES)).tolist()))

    def _inputs_at(self, flat: Any) -> Point:
        return {name: x[np.unravel_index(flat, self.classes.shape)] for name, x in self.points.items()}

    def _label(self, flat: int) -> str:
        """The name of a point's scenario, or else its inputs."""
        if self._labels:
            return self._labels[flat]
        text = lambda x: np.array2string(x, precision=6, threshold=8).replace("\n", "") if x.ndim else show(x, 7)
        return ", ".join(f"{name}={text(x)}" for name, x in self._inputs_at(flat).items())

    @cached_property
    def report(self) -> Report:
        """A finding for each line that fails, and for the first zero and first large gradient. Made on first use.

        ```python
        result = gg.sweep(lambda x: jnp.sqrt(x), grid={"x": [0.0, 1.0, 4.0]})
        assert result.report.findings[0].details["points"] == 1
        ```
        """
        findings = explain_points(self._function, self.classes, self._inputs_at, self._label, self._cut_short)
        return Report(findings, tables=[self.table()])

    def table(self) -> Table:
        """One row for each point if there are at most 40, and otherwise one for each class.

        ```python
        result = gg.sweep(lambda x: jnp.sqrt(x), grid={"x": [0.0, 1.0, 4.0]})
        print(result.table())
        ```

        Returns:
            A `Table`. A point's row has its value, its gradient's norm and its class. A class's row has its number of
            points and the first of them.
        """
        classes = self.classes.ravel()
        if len(classes) <= MAX_POINT_ROWS:
            columns = zip(self.values.ravel(), self.norms.ravel(), classes)
            rows = [
                [self._label(i), number(value), number(norm), CLASSES[kind]]
                for i, (value, norm, kind) in enumerate(columns)
            ]
            return Table("Sweep", ["point", "value", "gradient norm", "class"], rows)
        rows = [
            [name, count, self._label(int(np.argmax(classes == kind))) if count else ""]
            for kind, (name, count) in enumerate(self.counts.items())
        ]
        return Table("Sweep", ["class", "points", "first example"], rows)

    def plot(self, x: str | None = None, y: str | None = None) -> "Figure":
        """A matplotlib map of the classes over two scalar inputs, or over one and the gradient's norm.

        ```python
        result = gg.sweep(lambda x: jnp.sqrt(x), grid={"x": [0.0, 1.0, 4.0]})
        result.plot().savefig("map.png")
        ```

        Args:
            x: The input on the horizontal axis. By default, the first scalar one that isn't `y`.
            y: The input on the vertical axis. By default, the first scalar one that isn't `x`, or else the norm.

        Returns:
            The figure. Of a class with more than 20,000 points, it shows a sample of that many.
        """
        from .._report.display import pictures

        scalars = [name for name, values in self.points.items() if values.shape == self.classes.shape]
        if not scalars or not {x, y} <= {None, *scalars}:
            raise ValueError(
                f"A map needs inputs that are single numbers. This sweep has: {', '.join(scalars) or 'none'}."
            )
        x = x or next((name for name in scalars if name != y), scalars[0])
        y = y or next((name for name in scalars if name != x), None)
        across = self.points[x].ravel()
        up = self.points[y].ravel() if y else np.nan_to_num(self.norms.ravel(), nan=0, posinf=0)
        figure = pictures.figure(7, 4.5)
        axes = figure.subplots()
        styles = {
            FINE: ("#afb8c1", "s"),
            ZERO: (pictures.BLUE, "s"),
            LARGE: (pictures.AMBER, "s"),
            NONFINITE: (pictures.RED, "x"),
        }
        for kind, (colour, marker) in styles.items():
            if len(indices := np.flatnonzero(self.classes == kind)):
                shown = np.random.default_rng(0).choice(indices, min(len(indices), MAX_PLOTTED), replace=False)
                style: dict[str, Any] = {"marker": marker, "label": f"{CLASSES[kind]} ({len(indices)})"}
                axes.scatter(across[shown], up[shown], 16, colour, rasterized=True, **style)
        axes.set(xlabel=pictures.label(x), ylabel=pictures.label(y or "gradient norm"))
        if not y:
            axes.set_yscale("symlog")
        figure.legend(loc="outside right upper")
        return figure

    def __repr__(self) -> str:
        return str(self.report if self.report.findings else self.table())

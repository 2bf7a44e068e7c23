"""The exception and the warning that carry a report."""

import sys
from typing import Any

from .report import Report, complete


class GradientError(FloatingPointError):
    """A checked function failed. It is a `FloatingPointError`, and its message is the report's text.

    ```python
    try:
        gg.checked_grad(jnp.sqrt)(0.0)
    except gg.GradientError as error:
        print(error.report.findings[0].cause)
    ```

    Attributes:
        report: Where and why.
    """

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report: Report = report

    def __str__(self) -> str:
        # Python sets `last_value` when an uncaught error ends the program. The user's code can then safely run again.
        if getattr(sys, "last_value", None) is self:
            complete(self.report)
            self.args = (str(self.report),)
        return super().__str__()

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback. The report has the user's own stack, and the rest is JAX's."""
        complete(self.report)
        return [f"GradientError: {self.report}"]

    def __reduce__(self) -> tuple[Any, ...]:
        return GradientError, (self.report,)


class GradientWarning(RuntimeWarning):
    """The category of gradguard's warnings. It is a `RuntimeWarning`.

    ```python
    import warnings

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gg.GradientWarning)
        gg.checked_grad(jnp.sqrt, on_fault="warn")(0.0)
    assert not caught[0].message.report.ok
    ```

    Attributes:
        report: The report, or None for a warning that is only text, such as that of a failing sink.
    """

    def __init__(self, message: Report | str) -> None:
        super().__init__(str(message))
        self.report: Report | None = message if isinstance(message, Report) else None

"""The fixed words of a report. Each member equals its text, so `finding.kind == "zero"` and `Kind.ZERO` both work."""

import enum


class Word(enum.StrEnum):
    """An enumeration that also prints as its text does, inside lists and dicts too."""

    def __repr__(self) -> str:
        return repr(self.value)


class Kind(Word):
    """What a finding is about. A later release may add kinds, and an audit's own detectors may use any text.

    ```python
    zeros = [finding for finding in report.findings if finding.kind == gg.Kind.ZERO]
    ```

    Attributes:
        NONFINITE: A NaN or an infinity, in a value or in a gradient.
        ZERO: A parameter gets no gradient at all.
        WRONG: A derivative disagrees with finite differences.
        CHECK: A `gg.check` failed.
        SKIPPED: The guard has skipped too many steps in a row.
        AUDIT: A detector of `gg.audit` objects.
        VANISHING: A gradient is negligible.
        EXPLODING: A gradient is very large.
        CLAMPED: A safe primitive got an input from well outside its domain.
        UNVERIFIED: Something could not be checked.
    """

    NONFINITE = "nonfinite"
    ZERO = "zero"
    WRONG = "wrong"
    CHECK = "check"
    SKIPPED = "skipped"
    AUDIT = "audit"
    VANISHING = "vanishing"
    EXPLODING = "exploding"
    CLAMPED = "clamped"
    UNVERIFIED = "unverified"


class Severity(Word):
    """How grave a finding is. `Report.ok` is false if any finding is an error."""

    ERROR = "error"
    WARNING = "warning"


class Phase(Word):
    """Whether a fault arose while the value was computed, or while its derivative was."""

    FORWARD = "forward"
    BACKWARD = "backward"

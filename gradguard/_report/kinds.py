"""The fixed words of a report. Each member equals its text, so `finding.kind == "zero"` and `Kind.ZERO` both work."""

import enum
from typing import Any, ClassVar


class Word(enum.StrEnum):
    """An enumeration that also prints as its text does, inside lists and dicts too."""

    def __repr__(self) -> str:
        return repr(self.value)


class HasWords:
    """A base for a dataclass whose fields in `_WORDS` turn known text into members. Other text stays as it is."""

    _WORDS: ClassVar[dict[str, type[Word]]]

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass of `str` is left alone: it may be a member of the user's own enumeration.
        if name in self._WORDS and type(value) is str:
            value = next((word for word in self._WORDS[name] if word == value), value)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickle would go around `__setattr__`, and the pickles of version 0.1.0 hold plain text."""
        for name, value in state.items():
            setattr(self, name, value)


def without_words(data: Any) -> Any:
    """Nested dicts, lists and tuples with each member replaced by its text. Writers of YAML, for one, need that."""
    if isinstance(data, Word):
        return data.value
    if type(data) is dict:
        return {without_words(key): without_words(value) for key, value in data.items()}
    if type(data) in (list, tuple):
        return type(data)(map(without_words, data))
    return data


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


class OutcomeStatus(Word):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


class Verdict(Word):
    RIGHT = "right"
    WRONG = "wrong"
    NOT_DIFFERENTIABLE = "not differentiable"
    DELIBERATE = "deliberate"
    INCONCLUSIVE = "inconclusive"


class SkipReason(Word):
    NONE = ""
    NONFINITE = "the gradient was not finite"
    OVERFLOWED = "the update or the optimizer's state would not be finite"
    SPIKED = "the gradient's norm spiked"

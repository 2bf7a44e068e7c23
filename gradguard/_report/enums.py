"""The public enumerations. Each member equals its text, so a kind can be compared with `"zero"` or with `Kind.ZERO`."""

import enum
from typing import Any


class TextEnum(enum.StrEnum):
    """A `StrEnum` whose `repr` is that of its text, so that a list prints as `['zero']`."""

    def __repr__(self) -> str:
        return repr(self.value)

    @classmethod
    def _member_for(cls, value: Any) -> Any:
        """The member that equals a string, or else `value` itself."""
        if type(value) is not str:  # a subclass of `str` may be a member of the user's own enumeration
            return value
        return next((member for member in cls if member == value), value)


def with_plain_strings(data: Any) -> Any:
    """Copy nested dicts, lists and tuples, with each member replaced by its text. YAML writers need that."""
    if isinstance(data, TextEnum):
        return data.value
    if type(data) is dict:
        return {with_plain_strings(key): with_plain_strings(value) for key, value in data.items()}
    if type(data) in (list, tuple):
        return type(data)(map(with_plain_strings, data))
    return data


class Kind(TextEnum):
    """What a finding is about. A later release may add kinds, and an audit's own detectors may use any text.

    ```python
    report = gg.explain(jnp.sqrt)(0.0)
    assert report.findings[0].kind == gg.Kind.NONFINITE == "nonfinite"
    ```

    Attributes:
        NONFINITE: A NaN or an infinity, in a value or in a gradient.
        ZERO: A parameter gets no gradient at all.
        WRONG: A derivative disagrees with finite differences.
        INACCURATE: A formula is right, but rounding spoils its derivative or, in a comparison, its result.
        DIFFERS: Two programs that should agree don't, by more than rounding.
        MISLEADING: A derivative is right, but says nothing of a finite step, as with chaos or an impact.
        CHECK: A `gg.check` failed.
        SKIPPED: The guard has skipped too many steps in a row.
        AUDIT: A detector of `gg.audit` objects.
        VANISHING: A gradient is negligible.
        EXPLODING: A gradient is very large.
        FROZEN: A parameter has a gradient, and never moves.
        SPIKE: The loss of a watched run jumped or slowly rose, and stayed high.
        CLAMPED: A safe primitive got an input from well outside its domain.
        UNVERIFIED: Something could not be checked.
    """

    NONFINITE = "nonfinite"
    ZERO = "zero"
    WRONG = "wrong"
    INACCURATE = "inaccurate"
    DIFFERS = "differs"
    MISLEADING = "misleading"
    CHECK = "check"
    SKIPPED = "skipped"
    AUDIT = "audit"
    VANISHING = "vanishing"
    EXPLODING = "exploding"
    FROZEN = "frozen"
    SPIKE = "spike"
    CLAMPED = "clamped"
    UNVERIFIED = "unverified"


class Severity(TextEnum):
    """How grave a finding is. `Report.ok` is false if any finding is an error.

    ```python
    finding = gg.Finding("audit", "The batch is small.", severity="warning")
    assert finding.severity is gg.Severity.WARNING and gg.Report([finding]).ok
    ```

    Attributes:
        ERROR: A fault, such as a NaN gradient.
        WARNING: Worth a look, but the report is still `ok`.
    """

    ERROR = "error"
    WARNING = "warning"


class Phase(TextEnum):
    """Whether a fault arose while the value was computed, or while its derivative was.

    ```python
    finding = gg.explain(jnp.sqrt)(0.0).findings[0]   # the value is 0, and the slope is infinite
    assert finding.phase == gg.Phase.BACKWARD
    ```

    Attributes:
        FORWARD: In the function's own values.
        BACKWARD: In its derivative.
    """

    FORWARD = "forward"
    BACKWARD = "backward"


class OutcomeStatus(TextEnum):
    """What became of one check of an audit. Each member equals its name in lower case.

    ```python
    assert gg.Outcome("my_check", "passed").status is gg.OutcomeStatus.PASSED
    ```

    Attributes:
        PASSED: The check ran and found nothing.
        FAILED: It gave a finding, which may be only a warning, or it raised an exception.
        SKIPPED: It didn't apply, you left it out, or it couldn't finish in time. `Outcome.note` says which.
    """

    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


class Verdict(TextEnum):
    """How a derivative compares with finite differences. Each member equals its text, such as `"not differentiable"`.

    ```python
    assert gg.verify_grad(jnp.abs)(0.0).verdict == gg.Verdict.NOT_DIFFERENTIABLE
    ```

    Attributes:
        RIGHT: They agree. Only this makes `Verification.ok` true.
        WRONG: They differ, or the derivative is NaN or infinite. `gg.explain(fun, verify=True)` looks for the
            cause.
        INACCURATE: The formula is right, but rounding in your dtypes spoils the result.
            `gg.explain(fun, verify=True)` names the line.
        NOT_DIFFERENTIABLE: The function has a kink or a jump here, or is too chaotic to tell. Try another point.
        DELIBERATE: They differ only through `stop_gradient`, a straight-through rule, or gradguard's clipping or
            scaling.
        INCONCLUSIVE: Finite differences can't decide, as on the edge of the domain. `Verification.reason` says why.
    """

    RIGHT = "right"
    WRONG = "wrong"
    INACCURATE = "inaccurate"
    NOT_DIFFERENTIABLE = "not differentiable"
    DELIBERATE = "deliberate"
    INCONCLUSIVE = "inconclusive"


class SkipReason(TextEnum):
    """Why `gg.guard` skipped a step. Each member equals a phrase that can go into a log.

    ```python
    optimizer = gg.guard(optax.adam(1e-3))
    state = optimizer.init(jnp.ones(3))
    _, state = optimizer.update(jnp.full(3, jnp.nan), state)
    assert state.reason == gg.SkipReason.NONFINITE == "the gradient was not finite"
    ```

    Attributes:
        NONE: The step was taken. This is the empty string, so `if state.reason:` tests for a skip.
        NONFINITE: The gradient held a NaN or an infinity. `gg.checked_grad` finds the line.
        OVERFLOWED: The gradient was finite, but the update, the parameters or the optimizer's new state would not be.
        SPIKED: The gradient's norm was over `spike` times its recent median.
    """

    NONE = ""
    NONFINITE = "the gradient was not finite"
    OVERFLOWED = "the update or the optimizer's state would not be finite"
    SPIKED = "the gradient's norm spiked"

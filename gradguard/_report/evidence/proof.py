"""What a replay with a change in it has shown."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Proof:
    """A change that was replayed, and helped.

    Attributes:
        change: The function to use, such as "gg.safe_sqrt".
        wraps_loss: It goes around the whole loss, and doesn't replace an operation.
        inside: If the user's call holds more than the operation that it replaces, that operation's name.
        is_finite: Whether everything became finite. If not, this fault is gone and another one shows.
        with_gradient: Whether the replay included the gradient.
        same_loss: None if the step has no loss.
        loss: What the loss became.
        is_differentiated: Whether that number is a loss, and not just a function's result.
    """

    change: str
    wraps_loss: bool = False
    inside: str | None = None
    is_finite: bool
    with_gradient: bool
    same_loss: bool | None
    loss: float | None
    is_differentiated: bool

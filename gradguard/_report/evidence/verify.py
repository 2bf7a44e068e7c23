"""What a verifier establishes. It runs under `jit`, so its outcome is an integer and not an `Evidence` object."""

import enum


class VerdictCode(enum.IntEnum):
    """The outcome of comparing a derivative with finite differences, from best to worst.

    `messages/verify.py` has the public `Verdict` of each, and says what it means.
    """

    RIGHT = 0
    DELIBERATE = 1
    SOLVER = 2
    STOPPED = 3
    NOISY = 4
    EDGE = 5
    KINK = 6
    JUMP = 7
    CHAOS = 8
    NO_VALUE = 9
    INACCURATE = 10
    OTHER_VALUE = 11
    WRONG = 12
    NONFINITE = 13


class DeliberateChange(enum.Enum):
    """Ways to make a derivative differ from the function's slope on purpose. The registry knows more, by name."""

    STOP_GRADIENT = enum.auto()
    ONE_WAY_COLLECTIVE = enum.auto()
    SURROGATE = enum.auto()
    ONLY_A_RULE = enum.auto()  # a function that is there for its rule, such as one that reverses a gradient

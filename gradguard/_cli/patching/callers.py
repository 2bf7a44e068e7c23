"""Whose code has called a transform: the user's, or a library's."""

import enum
import functools
import os
import sys
import types
from typing import NamedTuple


class Role(enum.Enum):
    """What the code that calls a transform is to gradguard."""

    USER = enum.auto()
    PACKAGE = enum.auto()  # an installed one. It may have ways to deal with a NaN that don't show
    HELPER = enum.auto()  # it differentiates for the user, whose own call is checked, or for a purpose of its own


# The first part of a path that fits decides. Samplers' integrators leave the domain as a matter of course, thousands of
# times a second, so only the gradient at their starting point is checked.
_ROLES = {
    "blackjax/mcmc/integrators.py": Role.HELPER,
    "numpyro/infer/hmc_util.py": Role.HELPER,
    "numpyro/distributions/": Role.HELPER,
    "numpyro/": Role.PACKAGE,
    "keras/": Role.PACKAGE,
    "flax/training/": Role.PACKAGE,
}


class Caller(NamedTuple):
    role: Role
    code: types.CodeType
    line: int


@functools.lru_cache(maxsize=4096)
def _role_of(file: str) -> Role:
    from ..._source import frames

    authorship = frames.authorship(file)
    if authorship == frames.USER:
        return Role.USER
    path = file.replace(os.sep, "/")
    known = (role for part, role in _ROLES.items() if f"-packages/{part}" in path)
    return next(known, Role.PACKAGE if authorship == frames.INSTALLED else Role.HELPER)


def current_caller() -> Caller:
    """The code that has called the function which asks this."""
    frame = sys._getframe(2)
    return Caller(_role_of(frame.f_code.co_filename), frame.f_code, frame.f_lineno)

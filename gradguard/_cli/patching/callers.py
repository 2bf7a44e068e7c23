"""Whose code has called a transform: the user's, or a library's."""

import enum
import functools
import os
import sys
import types
from typing import NamedTuple


class CallerRole(enum.Enum):
    """Whose code has called a transform, which decides how much of the call is checked."""

    USER = enum.auto()  # gradients and jitted calls are checked
    PACKAGE = enum.auto()  # only gradients are, and a NaN is reported only if it lasts: the package may recover from it
    UNCHECKED = enum.auto()  # a framework that differentiates inside a checked call, or for a purpose of its own


# An installed package is a PACKAGE, and a framework such as Optax or Flax is UNCHECKED, unless it is listed here. The
# first matching path decides. A sampler's integrator leaves the domain as a matter of course, thousands of times a
# second, so only the gradient at its starting point is checked.
_ROLES = {
    "blackjax/mcmc/integrators.py": CallerRole.UNCHECKED,
    "numpyro/infer/hmc_util.py": CallerRole.UNCHECKED,
    "numpyro/distributions/": CallerRole.UNCHECKED,
    "numpyro/": CallerRole.PACKAGE,
    "flax/training/": CallerRole.PACKAGE,
}


class Caller(NamedTuple):
    """One line that calls a transform. It also serves as a key for that line."""

    role: CallerRole
    code: types.CodeType
    line: int


@functools.lru_cache(maxsize=4096)
def _role_of(file: str) -> CallerRole:
    from ..._source.files import INSTALLED, USER, authorship

    author = authorship(file)
    if author == USER:
        return CallerRole.USER
    path = file.replace(os.sep, "/")
    for part, role in _ROLES.items():
        if f"-packages/{part}" in path:
            return role
    return CallerRole.PACKAGE if author == INSTALLED else CallerRole.UNCHECKED


def current_caller() -> Caller:
    """Called from a replacement such as that of `jax.grad`, this gives the code that called the replacement."""
    frame = sys._getframe(2)
    return Caller(_role_of(frame.f_code.co_filename), frame.f_code, frame.f_lineno)

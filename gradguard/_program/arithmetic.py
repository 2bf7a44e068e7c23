"""JAX's settings that change what tracing a function gives. Each thread has its own."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax

from . import compat


class Arithmetic(NamedTuple):
    """Those of the user's call, for the thread that traces their function again.

    Attributes:
        x64: Whether 64-bit types are on.
        matmul_precision: As `jax.default_matmul_precision` has set it.
    """

    x64: bool
    matmul_precision: str | None

    @staticmethod
    def current() -> "Arithmetic":
        return Arithmetic(compat.is_x64(), jax.default_matmul_precision.value)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with compat.enable_x64(self.x64), jax.default_matmul_precision(self.matmul_precision):
            yield

"""What a comparison needs to know of a program, whether that is in JAX, in a file or in another framework."""

import abc
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .._replay.unrolled import Unrolled
from .._report import Report
from .fingerprints import Trace, record
from .noise import Noise
from .program import Program
from .summary import Summary


class ComparedSide(abc.ABC):
    """One of the two programs. A list has an entry for each result.

    Attributes:
        names: What the user calls each result.
        keys: Names by which the results of two sides are paired.
        plain_results: Python's own numbers and strings in the result, by name.
        has_whole_layers: Whether a step of the trace may be a whole layer, so that few of its values lack a twin.
    """

    names: list[str]
    keys: list[str]
    plain_results: dict[str, Any]
    has_whole_layers = False

    @property
    @abc.abstractmethod
    def exact(self) -> list[Summary]:
        """The results in 64 bits."""

    @property
    @abc.abstractmethod
    def own(self) -> list[Summary]:
        """The results in the program's own dtypes."""

    @property
    @abc.abstractmethod
    def rounding(self) -> float:
        """The relative error of the program's coarsest operation."""

    @property
    @abc.abstractmethod
    def constants(self) -> set[float]:
        """See `Noise.constants`."""

    @abc.abstractmethod
    def noise(self, stream: int, shared: Collection[float]) -> np.ndarray:
        """See `Noise.measure`."""

    @property
    @abc.abstractmethod
    def trace(self) -> Trace:
        """The fingerprints of all values of the 64-bit run."""

    def values(self, slots: Sequence[int]) -> list[Any]:
        """The whole arrays in some slots of the trace. A side that can't be run has none."""
        return []

    def module_of(self, step: int) -> str | None:
        """The path of the module that a step of the trace runs in, where that is known."""
        return None


class ForeignReference(abc.ABC):
    """A model in another framework, which `gg.compare` takes as its reference. `gradguard.torch.reference` makes one.

    ```python
    assert not isinstance(jnp.tanh, gg.ForeignReference)   # a JAX function is passed as it is
    ```
    """

    @abc.abstractmethod
    def _check_arguments(self, arguments: Any) -> None:
        """Raise TypeError if the arguments for the candidate hold the other framework's arrays."""

    @abc.abstractmethod
    def _compare_with(self, candidate: Program) -> Report:
        """Run the reference at the arguments that the candidate was traced with, and compare the two."""


class LiveSide(ComparedSide):
    """A JAX program. Nothing is computed until it is asked for."""

    def __init__(self, program: Program) -> None:
        self.program, self.names, self.keys = program, program.names, program.keys
        self.plain_results = program.plain_results
        self._noise = Noise(program)

    @property
    def exact(self) -> list[Summary]:
        return self.program.exact

    @property
    def own(self) -> list[Summary]:
        return self.program.own

    @property
    def rounding(self) -> float:
        return self.program.rounding

    @property
    def constants(self) -> set[float]:
        return self._noise.constants

    def noise(self, stream: int, shared: Collection[float]) -> np.ndarray:
        return self._noise.measure(stream, shared)

    @cached_property
    def _recorded(self) -> tuple[Trace, Unrolled]:
        return record(self.program)

    @property
    def trace(self) -> Trace:
        return self._recorded[0]

    @property
    def run(self) -> Unrolled:
        return self._recorded[1]

    def values(self, slots: Sequence[int]) -> list[Any]:
        return self.run.evaluate(slots)

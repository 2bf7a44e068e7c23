"""What a comparison needs to know of a program. A stored reference has the same, without the program."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from .._replay.unrolled import Unrolled
from .fingerprints import Trace, record
from .noise import Noise
from .program import Program
from .summary import Summary


class LiveSide:
    """A side that can be run. Nothing is computed until it is asked for. A list has an entry for each result."""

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

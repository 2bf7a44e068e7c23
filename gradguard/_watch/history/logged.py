"""A watched step that isn't jitted as a whole. Its Python code may save a checkpoint or draw a batch, so it runs once.

What JAX computed in it is written down, and a replay runs those operations. Whatever they got besides the step's
arguments, such as a learning rate from a Python variable, is kept with the step's batch.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._calls.closure import is_copy_of
from ..._calls.logging_trace import run_logged
from ..._calls.operation_log import Apply, OperationLog, as_logged
from ..._jax import eager
from ..._jax.arrays import is_inexact
from . import flat
from .flat import Flat, Results, Step
from .roles import Inputs, Outputs

RECENT_PROGRAMS = 8  # a step that is like one of these shares it
OPERATION_BYTES = 1024
_OUT_OF_SIGHT = (
    "the new {name} comes from NumPy, or from a function that was compiled ahead of time, and so can't be replayed. "
    "Compute it with jax.numpy or jax.jit"
)


@dataclass(frozen=True, eq=False)
class Program:
    """What steps with the same operations share.

    Attributes:
        constants: The log's numbers for the values that follow a step's arguments in its `data`.
        results: Which of the step's flat results the log's outputs are: the new state and the losses.
        kept: The other results that are state, each with the argument that it is unchanged from.
        reads_state: Python has read a value that comes from the state, such as the loss, and may have acted on it.
        makes_state: Python has made a part of the new state, as it does for a counter that is an `int`.
    """

    log: OperationLog
    constants: tuple[int, ...]
    results: tuple[int, ...]
    kept: tuple[tuple[int, int], ...]
    reads_state: bool
    makes_state: bool

    def _all_but_the_log(self) -> tuple[Any, ...]:
        return self.constants, self.results, self.kept, self.reads_state, self.makes_state

    def is_like(self, other: "Program") -> bool:
        return self._all_but_the_log() == other._all_but_the_log() and self.log.program == other.log.program

    def run(self, leaves: Sequence[Any], apply: Apply = as_logged) -> list[Any]:
        """From the flat arguments and the constants to the flat results. Those that a watch ignores are None."""
        count = len(leaves) - len(self.constants)
        outs = self.log.replay(leaves[:count], dict(zip(self.constants, leaves[count:])), apply)
        found = dict(zip(self.results, outs)) | {result: leaves[argument] for result, argument in self.kept}
        return [found.get(i) for i in range(max(found, default=-1) + 1)]


class Logged(NamedTuple):
    """One step.

    Attributes:
        passed: For each constant that is just a NumPy array or a number among the arguments, which leaf it is.
        from_last_step: The constants that the step before has computed. Python has carried them over, as a state.
        size: The bytes of the program, if it is new.
    """

    program: Program
    constants: list[Any]
    passed: dict[int, int]
    from_last_step: set[int]
    size: int


class StepLogger:
    """Call `run`, and then `finish` once the roles of the results are known."""

    def __init__(self) -> None:
        self._log = self._last_log = OperationLog()
        self._read: list[jax.Array] = []
        self._programs: deque[Program] = deque(maxlen=RECENT_PROGRAMS)

    def run(self, step: Step, arguments: Flat) -> Results:
        log, read, results = OperationLog(), [], []

        def take_step(*_: Any) -> list[Any]:
            results.append(flat.call(step, arguments))
            return []

        with eager.noting_reads(read.append):
            run_logged(log, take_step, arguments.leaves)
        self._last_log, self._log, self._read = self._log, log, read
        return results[0]

    def finish(self, arguments: Flat, results: Results, inputs: Inputs, outputs: Outputs) -> Logged:
        log, read, self._read = self._log, self._read, []
        given, leaves = arguments.leaves, results.leaves
        from_state = log.downstream(inputs.state)
        reads_state = any(log.number_of(array) in from_state for array in read)

        wanted, kept, makes_state = {i: _read_from(leaves[i], read) for i in outputs.losses}, [], False
        for name, argument, result in zip(inputs.state_names, inputs.state, outputs.state):
            if result is None:
                continue
            if leaves[result] is given[argument]:
                kept.append((result, argument))
                continue
            wanted[result] = leaves[result]
            if log.number_of(leaves[result]) is None:
                makes_state = True
                if is_inexact(leaves[result]) or isinstance(leaves[result], float):
                    log.give_up(_OUT_OF_SIGHT.format(name=name))
        log.set_outputs(list(wanted.values()))

        numbers, constants = tuple(log.constants), list(log.constants.values())
        log.forget_constants()
        new = Program(log, numbers, tuple(wanted), tuple(kept), reads_state, makes_state)
        program = next((known for known in self._programs if known.is_like(new)), new)
        if program is new:
            self._programs.appendleft(new)
        pairs = [(k, i) for k in range(len(constants)) for i in inputs.data if not isinstance(given[i], jax.Array)]
        passed = {k: i for k, i in pairs if _is_equal(given[i], constants[k])}
        carried = {k for k, constant in enumerate(constants) if self._last_log.has_computed(constant)}
        return Logged(program, constants, passed, carried, OPERATION_BYTES * len(log.operations) * (program is new))


def _is_equal(given: Any, constant: Any) -> bool:
    if isinstance(given, np.ndarray) and isinstance(constant, np.ndarray):  # it may be reshaped, as for a `pmap`
        return is_copy_of(given.ravel(), constant.ravel()) if given.size == constant.size else False
    return given == constant if isinstance(given, int) and isinstance(constant, int) else is_copy_of(given, constant)


def _read_from(result: Any, read: Sequence[jax.Array]) -> Any:
    """The array behind a result such as `float(loss)`, or else the result itself."""
    if isinstance(result, jax.Array):
        return result
    arrays = (array for array in read if array.shape == np.shape(result) and not array.is_deleted())
    return next((array for array in arrays if is_inexact(array) and is_copy_of(result, np.asarray(array))), result)

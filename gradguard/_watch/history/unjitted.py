"""Logs a watched step that isn't jitted as a whole, so that it can be replayed without its Python code.

That code may save a checkpoint or draw a batch, so it must run only once. The JAX operations in it are logged, and a
replay runs those. What they got besides the step's arguments, such as a learning rate from a Python variable, is called
a *constant* here, and is kept with the step's batch.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._calls.logging_trace import run_logged
from ..._calls.operation_log import Apply, OperationLog, as_logged
from ..._jax.arrays import is_copy_of, is_inexact
from ..._jax.patches.array_reads import noting_reads
from . import flat
from .flat import FlatTree, StepResults, UserStep
from .roles import InputRoles, OutputRoles

RECENT_PROGRAMS = 8  # a step with the same operations as one of these shares its `LoggedProgram`
OPERATION_BYTES = 1024  # an estimate of the memory that one logged operation takes
_NOT_COMPUTED_BY_JAX = (
    "the new {name} comes from NumPy, or from a function that was compiled ahead of time, and so can't be replayed. "
    "Compute it with jax.numpy or jax.jit"
)


@dataclass(frozen=True)
class LoggedProgram:
    """The JAX operations of a step, without the values that they got.

    Attributes:
        constants: The numbers by which the log knows the constants.
        results: For each of the log's outputs, its position in the step's flat results. They are new state and losses.
        kept: The leaves of the state that the step returns unchanged, as pairs of the result's and argument's
            positions.
        reads_state: Python has read a value that depends on the state, such as the loss, and may have acted on it.
        makes_state: Python has computed a part of the new state, as it does for a counter that is an `int`.
    """

    log: OperationLog = field(compare=False)
    constants: tuple[int, ...]
    results: tuple[int, ...]
    kept: tuple[tuple[int, int], ...]
    reads_state: bool
    makes_state: bool

    def is_like(self, other: "LoggedProgram") -> bool:
        return self == other and self.log.program == other.log.program

    def run(self, leaves: Sequence[Any], apply: Apply = as_logged) -> list[Any]:
        """The flat results, from the flat arguments and the constants. Any that is neither state nor loss is None."""
        count = len(leaves) - len(self.constants)
        outs = self.log.replay(leaves[:count], dict(zip(self.constants, leaves[count:])), apply)
        found = dict(zip(self.results, outs)) | {result: leaves[argument] for result, argument in self.kept}
        return [found.get(i) for i in range(max(found, default=-1) + 1)]


class LoggedStep(NamedTuple):
    """The log of one step.

    Attributes:
        passed: For each constant that equals a NumPy array or a number among the arguments, that argument's position.
        from_last_step: The constants that the step before had computed. They are state that Python carries over.
        size: The bytes of the program if it is new, and otherwise 0.
    """

    program: LoggedProgram
    constants: list[Any]
    passed: dict[int, int]
    from_last_step: set[int]
    size: int


class StepLogger:
    """Logs one step after another. Call `run`, and then `finish` once it is known which results are the new state."""

    def __init__(self) -> None:
        self._log = self._last_log = OperationLog()
        self._read: list[jax.Array] = []
        self._programs: deque[LoggedProgram] = deque(maxlen=RECENT_PROGRAMS)

    def run(self, step: UserStep, arguments: FlatTree) -> StepResults:
        log, read, results = OperationLog(), [], []

        def take_step(*_: Any) -> list[Any]:
            results.append(flat.call(step, arguments))
            return []

        with noting_reads(read.append):
            run_logged(log, take_step, arguments.leaves)
        self._last_log, self._log, self._read = self._log, log, read
        return results[0]

    def finish(self, arguments: FlatTree, results: StepResults, inputs: InputRoles, outputs: OutputRoles) -> LoggedStep:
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
                    log.give_up(_NOT_COMPUTED_BY_JAX.format(name=name))
        log.set_outputs(list(wanted.values()))

        numbers, constants = tuple(log.constants), list(log.constants.values())
        log.forget_constants()
        new = LoggedProgram(log, numbers, tuple(wanted), tuple(kept), reads_state, makes_state)
        program = next((known for known in self._programs if known.is_like(new)), new)
        if program is new:
            self._programs.appendleft(new)
        pairs = [(k, i) for k in range(len(constants)) for i in inputs.data if not isinstance(given[i], jax.Array)]
        passed = {k: i for k, i in pairs if _is_equal(given[i], constants[k])}
        carried = {k for k, constant in enumerate(constants) if self._last_log.has_computed(constant)}
        return LoggedStep(program, constants, passed, carried, OPERATION_BYTES * len(log.operations) * (program is new))


def _is_equal(given: Any, constant: Any) -> bool:
    if isinstance(given, np.ndarray) and isinstance(constant, np.ndarray):  # it may be reshaped, as for a `pmap`
        return is_copy_of(given.ravel(), constant.ravel()) if given.size == constant.size else False
    return given == constant if isinstance(given, int) and isinstance(constant, int) else is_copy_of(given, constant)


def _read_from(result: Any, read: Sequence[jax.Array]) -> Any:
    """The JAX array that Python has turned into a result such as `float(loss)`, or else the result itself."""
    if isinstance(result, jax.Array):
        return result
    arrays = (array for array in read if array.shape == np.shape(result) and not array.is_deleted())
    return next((array for array in arrays if is_inexact(array) and is_copy_of(result, np.asarray(array))), result)

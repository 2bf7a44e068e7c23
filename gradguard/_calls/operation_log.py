"""The JAX operations of an eager call, written down as they run, so that they can be run again without its Python.

    def loss(w):
        x = next(batches)                 # a second call would take another batch
        return jnp.sum(jnp.sqrt(w * x))   # the log has a product with that very batch, a root and a sum

The function gets its real arguments, and each operation is computed at once, as usual. Arrays are recognised by their
identity. One that the log has not seen being made is a constant, and is kept. `logging_trace.py` writes a log.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from .._jax.arrays import inner_array, is_concrete, is_copy_of, is_inexact, is_ref
from .._jax.config import enable_x64, is_x64
from .._jax.meshes import current_mesh, under_mesh
from .._jax.patches.array_reads import SEES_ALL_READS, read_unnoted
from .._jax.tracebacks import traced_at
from .._jax.tracing import is_untransformed
from .._jaxpr.finiteness import FINITE, worst
from .._jaxpr.rewrite.side_effects import USES_A_REF, NotReplayable

MAX_OPERATIONS = 100_000  # each takes about a kilobyte
MAX_CONSTANT_BYTES = 2 << 30
_UNKNOWN = object()  # in a replay, a value that wasn't passed, and all that is computed from it


class LoggedSettings(NamedTuple):
    """The settings that an operation ran under. The mesh with devices is known only outside all transformations."""

    is_x64: bool
    abstract_mesh: Any
    mesh: Any

    @staticmethod
    def current() -> "LoggedSettings":
        abstract = jax.sharding.get_abstract_mesh()
        has_devices = not abstract.empty and is_untransformed()
        return LoggedSettings(is_x64(), abstract, current_mesh() if has_devices else None)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        can_be_set = self.mesh is not None and is_untransformed()
        mesh = jax.set_mesh(self.mesh) if can_be_set else under_mesh(self.abstract_mesh)
        with enable_x64(self.is_x64), mesh:
            yield


@dataclass(eq=False, slots=True)
class LoggedOperation:
    """One operation. Values are known by their numbers.

    Attributes:
        apply: Computes its results from its operands, under whichever transformation is current.
        kind: Equal for operations that compute the same.
        context: Set if the function had changed JAX's settings around it.
    """

    apply: Callable[..., Sequence[Any]]
    kind: Hashable
    operands: tuple[int, ...]
    results: tuple[int, ...]
    traceback: Any
    scopes: Any
    context: LoggedSettings | None


Apply = Callable[[LoggedOperation, list[Any]], Sequence[Any]]


def as_logged(operation: LoggedOperation, operands: list[Any]) -> Sequence[Any]:
    return operation.apply(*operands)


class OperationLog:
    """The log of one call of a flat function. Each value has a number, and the inputs come first.

    Args:
        outer: For the body of a `shard_map` or a custom function, the log of the code around it.

    Attributes:
        constants: The values that were neither passed nor computed, by their numbers.
        outputs: The number of each value that the function returned.
        closed_over: For each value that is one of the outer log's, its number there.
        held: The Python functions that its primitives hold: bodies, and the rules that a derivative has needed.
        has_left_jax: Whether Python or NumPy may have computed with one of its values, which the log can't show.
        failed: The last operation, if that has raised an error.
        why_not_replayable: The reason, for the user, if the call can't be replayed.
        has_raised: Whether the function ended with an error. Its one output is then the sum of all that was unused.
    """

    def __init__(self, outer: "OperationLog | None" = None) -> None:
        self.operations: list[LoggedOperation] = []
        self.constants: dict[int, Any] = {}
        self.outputs: list[int] = []
        self.why_not_replayable: str | None = None
        self.has_raised = False
        self._outer, self._inputs, self._bytes = outer, 0, 0
        self._count = 0
        self._numbers: dict[int, tuple[weakref.ref[Any], int]] = {}  # by the `id` of an array
        self._copies: dict[Hashable, Any] = {}  # the numbers of NumPy's arrays, by their first entries
        self._not_from_jax: list[int] = []
        self._read_non_finite: dict[int, jax.Array] = {}  # kept alive, so that their copies can be recognised
        self.closed_over: dict[int, int] = {}
        self.held: list[Any] = []
        self.has_left_jax = False
        self.failed: LoggedOperation | None = None

    def set_inputs(self, inputs: Sequence[Any]) -> None:
        self._inputs = len(inputs)
        for value in inputs:
            self.add(value)
        self._not_from_jax = [i for i, value in enumerate(inputs) if not isinstance(value, jax.Array)]

    def set_outputs(self, outs: Sequence[Any]) -> None:
        self.outputs = [self.number(out) for out in outs]
        self._read_non_finite = {}

    def forget_constants(self) -> None:
        """Drop the constants' values, for a caller that keeps them itself and passes them to `replay`."""
        self.constants, self._copies = dict.fromkeys(self.constants), {}

    def end_with_a_sum(self) -> None:
        """Give a call that has raised an output: the sum of its unused values, in which any NaN among them shows."""
        if self.failed:
            self.note(self.failed)
        used = {number for each in self.operations for number in each.operands}
        unused = tuple(number for each in self.operations for number in each.results if number not in used)
        self.has_raised, self.outputs = True, [self.add(None)]
        scopes = source_info_util.new_name_stack()
        add_up = lambda *values: [total(values)]
        self.note(LoggedOperation(add_up, object(), unused, tuple(self.outputs), None, scopes, None))

    def number_of(self, value: Any) -> int | None:
        """The number of an array, or None if the log has not met it."""
        reference, number = self._numbers.get(id(value), (None, None))
        return number if reference and reference() is value else None

    def has_computed(self, value: Any) -> bool:
        """Whether an array is the result of one of the log's operations."""
        number = self.number_of(value)
        return number is not None and number >= self._inputs and number not in self.constants

    def add(self, value: Any) -> int:
        """Give a new number to a value."""
        number, self._count = self._count, self._count + 1
        if is_ref(value):
            self.give_up(USES_A_REF)
        if isinstance(value, jax.Array | jax.core.Tracer) and not self.why_not_replayable:
            self._numbers[id(value)] = weakref.ref(value), number
        return number

    def number(self, value: Any) -> int:
        """The number of an operand. One that the log has not met becomes a constant."""
        if (number := self.number_of(value)) is not None:
            return number
        array = inner_array(value)
        if isinstance(array, np.ndarray) and (array.ndim or (self._read_non_finite and worst(array) != FINITE)):
            return self._number_of_copy(array)
        number = self.add(value)
        if self._outer and self._outer._has_met(value):
            self.closed_over[number] = self._outer.number(value)
        elif isinstance(value, jax.core.Tracer):
            self.give_up("the function closes over a transformed value. Pass it as an argument, or use jax.jit")
        else:
            self._keep(number, value)
        return number

    def _number_of_copy(self, array: np.ndarray) -> int:
        """The number of a NumPy array, which is recognised by its contents and kept as a copy.

        JAX passes it on as a new object each time, and the user may overwrite it later.
        """
        key = array.shape, array.dtype, array.flat[:16].tobytes()
        number = self._copies.get(key)
        if number not in self.constants or not is_copy_of(array, self.constants[number]):
            if worst(array) != FINITE and (original := self._original_of(array)) is not None:
                return original
            number = self._copies[key] = self.add(array)
            self._keep(number, np.array(array))
        return number

    def _original_of(self, copy: np.ndarray) -> int | None:
        """The number of the computed array that a NumPy array was read from, as by `jax.device_get`.

        This is asked only for an array that isn't finite, so that its NaN can be followed back to where it was made.
        """
        for reference, number in list(self._numbers.values()):
            array = reference()
            if not _is_readable(array) or (array.shape, array.dtype) != (copy.shape, copy.dtype):
                continue
            if self.has_computed(array) and is_copy_of(read_unnoted(array), copy):
                return number
        return None

    def _has_met(self, value: Any) -> bool:
        return self.number_of(value) is not None or (self._outer is not None and self._outer._has_met(value))

    def _keep(self, number: int, constant: Any) -> None:
        if self.why_not_replayable:
            return
        self.constants[number] = constant
        self._bytes += constant.nbytes if isinstance(constant, np.ndarray | jax.Array) else 0
        if self._bytes > MAX_CONSTANT_BYTES:
            self.give_up("the function reads over 2 GiB of arrays besides its arguments, which were not kept")

    def give_up(self, reason: str) -> None:
        """Stop logging, and free what was kept. A replay then raises with the first such reason."""
        self.why_not_replayable = self.why_not_replayable or reason
        self.operations, self.constants, self._numbers = [], {}, {}

    def note(self, operation: LoggedOperation) -> None:
        self.failed = None
        if len(self.operations) >= MAX_OPERATIONS:
            self.give_up(f"the function runs over {MAX_OPERATIONS:,} operations outside jit, which were not kept")
        if not self.why_not_replayable:
            self.operations.append(operation)

    @property
    def has_all_rules(self) -> bool:
        """False between the two passes of a gradient, when the backward rule of a `custom_vjp` has yet to run."""
        return not any(each.is_missing for each in self.held)

    def note_read(self, array: jax.Array) -> None:
        """Note that Python has read an array's values."""
        if (number := self.number_of(array)) is None:
            return
        self.has_left_jax = True
        if _is_readable(array) and is_inexact(array) and worst(read_unnoted(array)) != FINITE:
            self._read_non_finite[number] = array

    @property
    def holds_at_other_inputs(self) -> bool:
        """Whether a replay is right for other inputs too.

        It isn't if a custom function may have computed with NumPy, whose results a replay takes for constants.
        """
        logs = [each.log for each in self.held if each.log]
        is_numpy = lambda value: isinstance(value, np.ndarray) and value.ndim > 0
        if not SEES_ALL_READS and any(is_numpy(x) for log in logs for x in log.constants.values()):
            return False
        return all(not log.has_left_jax and log.holds_at_other_inputs for log in logs)

    @property
    def program(self) -> Hashable:
        """A key that is equal for two calls that did the same, perhaps with other inputs and other constants."""
        steps = tuple((each.kind, each.operands, each.context) for each in self.operations)
        return self._inputs, steps, tuple(self.outputs), tuple(self.closed_over.items()), self.why_not_replayable

    def downstream(self, numbers: Sequence[int]) -> set[int]:
        """Some values, and all that are computed from them."""
        reached = set(numbers)
        for operation in self.operations:
            if not reached.isdisjoint(operation.operands):
                reached.update(operation.results)
        return reached

    def inputs_among_constants(self, inputs: Sequence[Any]) -> dict[int, int]:
        """For each constant that is a copy of a NumPy array or Python float among the inputs, which input."""
        pairs = ((number, i) for number in self.constants for i in reversed(self._not_from_jax))
        return {number: i for number, i in pairs if is_copy_of(inputs[i], self.constants[number])}

    def replay(
        self, inputs: Sequence[Any], constants: Mapping[int, Any] | None = None, apply: Apply = as_logged
    ) -> list[Any]:
        """Run the operations again, with their own lines. `constants` stand in for those that were kept."""
        if self.why_not_replayable:
            raise NotReplayable(self.why_not_replayable)
        values = {**dict(enumerate(inputs)), **(self.constants if constants is None else constants)}
        if any(is_concrete(value) and value.is_deleted() for value in values.values()):
            raise NotReplayable("an array that the function closes over was donated")
        last_uses = {number: each for each in self.operations for number in each.operands}
        for number in self.outputs:
            last_uses.pop(number, None)
        for operation in self.operations:
            operands = [values.get(number, _UNKNOWN) for number in operation.operands]
            if any(operand is _UNKNOWN for operand in operands):
                continue
            context = operation.context.applied() if operation.context else contextlib.nullcontext()
            with traced_at(operation.traceback, operation.scopes), context:
                values.update(zip(operation.results, apply(operation, operands), strict=True))
            for number in operation.operands:
                if last_uses.get(number) is operation:
                    values.pop(number, None)
        return [values.get(number, _UNKNOWN) for number in self.outputs]


def _is_readable(value: Any) -> TypeGuard[jax.Array]:
    return is_concrete(value) and not value.is_deleted() and value.is_fully_addressable


def total(values: Sequence[Any]) -> jax.Array:
    """The sum of all floating-point entries of some arrays."""
    return sum((jnp.sum(value.real).astype(float) for value in values if is_inexact(value)), jnp.zeros(()))

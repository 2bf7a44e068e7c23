"""The latest quick calls that donate, with all that is needed to make them again.

Each value has a number. An argument that an earlier call in the history has returned is only noted by that number,
since making the calls again gives it too. Any other is kept as a `StoredLeaf`, as `gg.watch` keeps it. So a training
state is copied once, when the history begins, and after that only the batches are.

Unlike a watch's history, this one spans several functions, and needn't know which arguments are state.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from ...._calls.layout import Arguments
from ...._settings import settings
from ...._watch.history.fed_back import Reference, reference
from ...._watch.history.stored import StoredLeaf
from .plans import CallPlan

# A history ends at whichever of these comes first. They bound the time to make its calls again, and its memory.
MAX_CALLS, MAX_SECONDS, MAX_BATCH_BYTES = 64, 10.0, 256 << 20
# Copying more than this for every call would cost more than quick calls save, unless the call donates far more still.
MAX_COPIES_A_CALL, MAX_BYTES_A_CALL = 8, 16 << 20


class _KeptCall(NamedTuple):
    """One call in the history.

    Attributes:
        arguments: The numbers of its arguments' leaves.
        first_result: The number of its result's first leaf. The others follow.
    """

    plan: CallPlan
    arguments: list[int]
    first_result: int


class CallHistory:
    """Calls in the order in which they were made, from a snapshot on."""

    def __init__(self) -> None:
        self._calls: list[_KeptCall] = []
        self._count = 0  # of the values so far
        self._numbers: dict[int, tuple[Reference, int]] = {}  # by `id`, which a later object may get too
        self._stored: dict[int, StoredLeaf] = {}
        self._borrowed: set[int] = set()
        self._plans: set[CallPlan] = set()
        self._bytes = self._batch_bytes = 0
        self._deadline = time.monotonic() + MAX_SECONDS

    @property
    def can_go_on(self) -> bool:
        """False once it is full, or an array that wasn't copied has been deleted or donated behind its back."""
        if len(self._calls) >= MAX_CALLS or self._batch_bytes > MAX_BATCH_BYTES or time.monotonic() > self._deadline:
            return False
        return not any(self._stored[number].is_lost for number in self._borrowed)

    def add_call(self, plan: CallPlan, leaves: list[Any], passed_before: Sequence[Reference]) -> bool:
        """Before a call: keep its arguments. Returns False if they would take too much copying."""
        entries = map(self._numbers.get, map(id, leaves))
        numbers = [entry[1] if entry and entry[0]() is leaf else -1 for entry, leaf in zip(entries, leaves)]
        to_copy = self._store_new(leaves, numbers, passed_before) if -1 in numbers else []
        if self._borrowed and (donated := self._borrowed.intersection(map(numbers.__getitem__, plan.donated))):
            self._borrowed -= donated
            to_copy += [self._stored[number] for number in donated]
        if to_copy and not self._copy(plan, to_copy):
            return False
        self._plans.add(plan)
        self._calls.append(_KeptCall(plan, numbers, self._count))
        return True

    def _store_new(self, leaves: list[Any], numbers: list[int], passed_before: Sequence[Reference]) -> list[StoredLeaf]:
        """Fill in the numbers that are missing. Returns the leaves that have to be copied."""
        to_copy, constants = [], None
        for i in [i for i, number in enumerate(numbers) if number < 0]:
            leaf, numbers[i] = leaves[i], self._count
            stored = self._stored[self._count] = StoredLeaf(leaf)
            self._count += 1
            if isinstance(leaf, jax.Array):  # a NumPy array is copied each time, since a loader may have refilled it
                self._numbers[id(leaf)] = reference(leaf), numbers[i]
                constants = constants or {id(each()) for each in passed_before}
                if id(leaf) in constants:  # a frozen model, say
                    self._borrowed.add(numbers[i])
                    continue
            if stored.size:
                to_copy.append(stored)
        return to_copy

    def _copy(self, plan: CallPlan, leaves: list[StoredLeaf]) -> bool:
        size = sum(leaf.size for leaf in leaves)
        if plan in self._plans:  # this is no snapshot, so it will be needed at every call
            is_many = sum(leaf.is_from_jax for leaf in leaves) > MAX_COPIES_A_CALL
            if is_many or size > max(MAX_BYTES_A_CALL, plan.donated_bytes // 2):
                return False
            self._batch_bytes += size
        self._bytes += size
        if self._bytes > settings.max_history_bytes or any(leaf.is_lost for leaf in leaves):
            return False
        with jax.transfer_guard("allow"):
            for leaf in leaves:
                leaf.secure()
        return True

    def add_results(self, results: list[Any]) -> None:
        """After a call: note its results, so that they are recognised as the arguments of later ones."""
        first = self._count
        self._count += len(results)
        self._numbers.update(zip(map(id, results), zip(map(reference, results), range(first, self._count))))

    def last_arguments(self, make_call: Callable[[CallPlan, Sequence[Any], dict[str, Any]], Any]) -> Arguments:
        """Those of the last call, from making the others again. This uses the history up, since they donate."""
        last_use = {number: index for index, call in enumerate(self._calls) for number in call.arguments}
        values: dict[int, Any] = {}

        def arguments_of(call: _KeptCall) -> Arguments:
            values.update((n, self._stored.pop(n).get()) for n in call.arguments if n in self._stored)
            return call.plan.tree.unflatten([values[number] for number in call.arguments])

        for index, call in enumerate(self._calls[:-1]):
            with call.plan.context.applied():
                values.update(enumerate(jax.tree.leaves(make_call(call.plan, *arguments_of(call))), call.first_result))
            for number in [number for number in values if last_use.get(number, 0) <= index]:
                del values[number]
        return arguments_of(self._calls[-1])

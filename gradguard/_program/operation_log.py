"""The JAX operations of an eager call, written down as they run, so that they can be run again without its Python.

    def loss(w):
        x = next(batches)                 # a second call would take another batch
        return jnp.sum(jnp.sqrt(w * x))   # the log has a product with that very batch, a root and a sum

The function gets its real arguments, and each operation is computed at once, as usual. Arrays are recognised by their
identity. One that the log has not seen being made is a constant, and is kept.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import linear_util, source_info_util

from . import compat, compat_eager, source
from .closure import is_copy_of
from .graph import is_inexact
from .local import NotReplayable

MAX_OPERATIONS = 100_000  # each takes about a kilobyte
MAX_CONSTANT_BYTES = 2 << 30
_UNKNOWN = object()  # in a replay, a value that wasn't passed, and all that is computed from it


class _Context(NamedTuple):
    """The settings that an operation ran under. The mesh with devices is known only outside all transformations."""

    is_x64: bool
    abstract_mesh: Any
    mesh: Any

    @staticmethod
    def current() -> "_Context":
        abstract = jax.sharding.get_abstract_mesh()
        has_devices = not abstract.empty and compat.is_untransformed()
        return _Context(compat.is_x64(), abstract, compat.current_mesh() if has_devices else None)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        can_be_set = self.mesh is not None and compat.is_untransformed()
        mesh = jax.set_mesh(self.mesh) if can_be_set else compat.under_mesh(self.abstract_mesh)
        with compat.enable_x64(self.is_x64), mesh:
            yield


@dataclass(eq=False, slots=True)
class Operation:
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
    context: _Context | None


Apply = Callable[[Operation, list[Any]], Sequence[Any]]


def as_logged(operation: Operation, operands: list[Any]) -> Sequence[Any]:
    return operation.apply(*operands)


class OperationLog:
    """The log of one call of a flat function. Its inputs are the values numbered from 0.

    Args:
        outer: For the body of a `shard_map` or a custom function, the log of the code around it.

    Attributes:
        constants: The values that were neither passed nor computed, by their numbers.
        outputs: The number of each value that the function returned.
        lacks: Why the call can't be replayed, if it can't.
        has_raised: Whether the function ended with an error. Its one output is then the sum of all that was unused.
    """

    def __init__(self, outer: "OperationLog | None" = None) -> None:
        self.operations: list[Operation] = []
        self.constants: dict[int, Any] = {}
        self.outputs: list[int] = []
        self.lacks: str | None = None
        self.has_raised = False
        self._outer, self._inputs, self._bytes = outer, 0, 0
        self._count = 0
        self._numbers: dict[int, tuple[weakref.ref[Any], int]] = {}  # by the `id` of an array
        self._copies: dict[Hashable, Any] = {}  # the numbers of NumPy's arrays, by their first entries
        self._not_from_jax: list[int] = []
        self._closed_over: dict[int, int] = {}  # for a value of the outer log, its number there
        self._rules: list[_HeldFunction] = []

    def run(self, fun: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> list[Any]:
        """Call `fun(*inputs)`, and write down what it does."""
        self._inputs = len(inputs)
        for value in inputs:
            self._add(value)
        self._not_from_jax = [i for i, value in enumerate(inputs) if not isinstance(value, jax.Array)]
        try:
            with compat.set_current_trace(_Logging(self)):
                outs = list(compat.boundary(fun, *inputs))
        except Exception:
            self._end_with_a_sum()
            raise
        self.set_outputs(outs)
        return outs

    def set_outputs(self, outs: Sequence[Any]) -> None:
        self.outputs = [self._number(out) for out in outs]

    def forget_constants(self) -> None:
        """For a caller that keeps them itself, and passes them to `replay`."""
        self.constants, self._copies = dict.fromkeys(self.constants), {}

    def _end_with_a_sum(self) -> None:
        used = {number for each in self.operations for number in each.operands}
        unused = tuple(number for each in self.operations for number in each.results if number not in used)
        self.has_raised, self.outputs = True, [self._add(None)]
        scopes = source_info_util.new_name_stack()
        self.note(Operation(lambda *values: [_total(values)], object(), unused, (*self.outputs,), None, scopes, None))

    def number_of(self, value: Any) -> int | None:
        """That of an array which the log has met."""
        reference, number = self._numbers.get(id(value), (None, None))
        return number if reference and reference() is value else None

    def has_computed(self, value: Any) -> bool:
        number = self.number_of(value)
        return number is not None and number >= self._inputs and number not in self.constants

    def _add(self, value: Any) -> int:
        number, self._count = self._count, self._count + 1
        if isinstance(value, jax.Array | jax.core.Tracer) and not self.lacks:
            self._numbers[id(value)] = weakref.ref(value), number
        return number

    def _number(self, value: Any) -> int:
        if (number := self.number_of(value)) is not None:
            return number
        if isinstance(array := compat.inner_array(value), np.ndarray) and array.ndim:
            return self._number_of_copy(array)
        number = self._add(value)
        if self._outer and self._outer._has_met(value):
            self._closed_over[number] = self._outer._number(value)
        elif isinstance(value, jax.core.Tracer):
            self.give_up("the function closes over a transformed value. Pass it as an argument, or use jax.jit")
        else:
            self._keep(number, value)
        return number

    def _number_of_copy(self, array: np.ndarray) -> int:
        """A NumPy array may be overwritten, and JAX passes it on as a new object each time. So its contents count."""
        key = array.shape, array.dtype, array.flat[:16].tobytes()
        number = self._copies.get(key)
        if number not in self.constants or not is_copy_of(array, self.constants[number]):
            number = self._copies[key] = self._add(array)
            self._keep(number, np.array(array))
        return number

    def _has_met(self, value: Any) -> bool:
        return self.number_of(value) is not None or (self._outer is not None and self._outer._has_met(value))

    def _keep(self, number: int, constant: Any) -> None:
        if self.lacks:
            return
        self.constants[number] = constant
        self._bytes += constant.nbytes if isinstance(constant, np.ndarray | jax.Array) else 0
        if self._bytes > MAX_CONSTANT_BYTES:
            self.give_up("the function reads over 2 GiB of arrays besides its arguments, which were not kept")

    def give_up(self, reason: str) -> None:
        self.lacks = self.lacks or reason
        self.operations, self.constants, self._numbers = [], {}, {}

    def note(self, operation: Operation) -> None:
        if len(self.operations) >= MAX_OPERATIONS:
            self.give_up(f"the function runs over {MAX_OPERATIONS:,} operations outside jit, which were not kept")
        if not self.lacks:
            self.operations.append(operation)

    @property
    def has_all_rules(self) -> bool:
        """False between the two passes of a gradient, when the backward rule of a `custom_vjp` has yet to run."""
        return all(rule.can_be_replayed for rule in self._rules)

    @property
    def program(self) -> Hashable:
        """Equal for two calls that did the same, perhaps with other inputs and other constants."""
        steps = tuple((each.kind, each.operands, each.context) for each in self.operations)
        return self._inputs, steps, tuple(self.outputs), tuple(self._closed_over.items()), self.lacks

    def downstream(self, numbers: Sequence[int]) -> set[int]:
        """Some values, and all that are computed from them."""
        reached = set(numbers)
        for operation in self.operations:
            if not reached.isdisjoint(operation.operands):
                reached.update(operation.results)
        return reached

    def inputs_among_constants(self, inputs: Sequence[Any]) -> dict[int, int]:
        """For each constant that is just one of NumPy's or Python's values among the inputs, which of those."""
        pairs = ((number, i) for number in self.constants for i in reversed(self._not_from_jax))
        return {number: i for number, i in pairs if is_copy_of(inputs[i], self.constants[number])}

    def replay(
        self, inputs: Sequence[Any], constants: Mapping[int, Any] | None = None, apply: Apply = as_logged
    ) -> list[Any]:
        """Run the operations again, with their own lines. `constants` stand in for those that were kept."""
        if self.lacks:
            raise NotReplayable(self.lacks)
        values = {**dict(enumerate(inputs)), **(self.constants if constants is None else constants)}
        if any(map(_is_deleted, values.values())):
            raise NotReplayable("an array that the function closes over was donated")
        last_uses = {number: each for each in self.operations for number in each.operands}
        for number in self.outputs:
            last_uses.pop(number, None)
        for operation in self.operations:
            operands = [values.get(number, _UNKNOWN) for number in operation.operands]
            if any(operand is _UNKNOWN for operand in operands):
                continue
            scopes = source_info_util.current_name_stack() + operation.scopes
            context = operation.context.applied() if operation.context else contextlib.nullcontext()
            with source_info_util.user_context(operation.traceback, name_stack=scopes), context:
                values.update(zip(operation.results, apply(operation, operands), strict=True))
            for number in operation.operands:
                if last_uses.get(number) is operation:
                    values.pop(number, None)
        return [values.get(number, _UNKNOWN) for number in self.outputs]


def _is_deleted(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and value.is_deleted()


class _HeldFunction:
    """A Python function that a primitive holds, such as a custom rule. If JAX calls it, that is logged too.

    Args:
        outer: For a body, the log from which it may close over values. A rule is replayed when those are gone.
    """

    def __init__(self, fun: Any, outer: OperationLog | None = None) -> None:
        self._info, self._outer = getattr(fun, "debug_info", None), outer
        # JAX's and gradguard's own rules have no side effects, so they may be called when they have no log.
        is_builtin = self._info is not None and source.is_builtin(self._info.func_filename or "")
        self._builtin = fun if is_builtin else None
        self.log: OperationLog | None = None
        self._types: list[Any] = []
        self._rebuild: Callable[[list[Any]], Any] = list

    def _wrapped(self, fun: Callable[..., Any]) -> Any:
        return fun if self._info is None else linear_util.wrap_init(fun, debug_info=self._info)

    def logging(self, fun: Any) -> Any:
        """What JAX gets in the place of the function."""

        def leaves(*args: Any) -> list[Any]:
            found, self._rebuild = compat_eager.taken_apart(compat_eager.call_flat(fun, args))
            return found

        def logged(*given: Any) -> Any:
            args = _as_arrays(given)
            self._types = [jax.typeof(arg) if isinstance(arg, jax.Array) else None for arg in args]
            self.log = OperationLog(self._outer)
            outs = self.log.run(leaves, args)
            return self._rebuild(outs)

        return self._wrapped(logged)

    @property
    def closed_over(self) -> list[int]:
        """The numbers in the outer log of the values that it has used."""
        return list(self.log._closed_over.values()) if self.log else []

    @property
    def can_be_replayed(self) -> bool:
        return self.log is not None or self._builtin is not None

    def replayed(self, args: Sequence[Any], closed: Sequence[Any] = ()) -> list[Any]:
        """The leaves of its result. Those that need more than the given `args` are unknown."""
        if self.log is None:
            raise NotReplayable("a custom rule that the call didn't run would have to be run")
        # JAX passes a marker for a tangent that it knows to be zero, and may know more of them in a replay.
        pairs = zip(args, self._types)
        inputs = [jnp.zeros(aval.shape, aval.dtype) if aval and _is_zero_marker(x) else x for x, aval in pairs]
        return self.log.replay(inputs, self.log.constants | dict(zip(self.log._closed_over, closed)))

    def replaying(self, closed: Sequence[Any] = ()) -> Any:
        """What JAX gets in a replay."""
        if self.log is None and self._builtin is not None:
            return self._wrapped(lambda *args: compat_eager.call_flat(self._builtin, args))
        return self._wrapped(lambda *args: self._rebuild(self.replayed(args, closed)))


def _as_arrays(values: Sequence[Any]) -> list[Any]:
    """NumPy's and Python's numbers as JAX's arrays. Arithmetic on those would not show in a log."""
    is_number = lambda x: isinstance(compat.inner_array(x), np.ndarray | np.generic | float | complex)
    return [jnp.asarray(x) if is_number(x) and getattr(x, "dtype", None) != jax.dtypes.float0 else x for x in values]


def _is_zero_marker(value: Any) -> bool:
    return type(value).__name__ in ("Zero", "SymbolicZero")


def is_being_logged() -> bool:
    return isinstance(compat.current_trace(), _Logging)


class _Logging(compat_eager.UnseenTrace):
    """Passes each operation on to the trace around it, and writes it into a log."""

    def __init__(self, log: OperationLog) -> None:
        super().__init__()
        self._log, self._context = log, _Context.current()
        self._scopes = source_info_util.current_name_stack().stack

    def _note(self, apply: Callable[..., Any], kind: Hashable, operands: Sequence[int], outs: Sequence[Any]) -> None:
        info, context = source_info_util.current(), _Context.current()
        scopes, outer = info.name_stack, len(self._scopes)
        scopes = scopes[outer:] if scopes.stack[:outer] == self._scopes else scopes
        results, changed = tuple(map(self._log._add, outs)), None if context == self._context else context
        self._log.note(Operation(apply, kind, tuple(operands), results, info.traceback, scopes, changed))

    def _computed(self, apply: Callable[..., list[Any]], kind: Hashable, args: Sequence[Any]) -> list[Any]:
        operands = [self._log._number(arg) for arg in args]
        try:
            with compat.set_current_trace(self.parent_trace):
                outs = apply(*args)
        except (
            Exception
        ):  # a solver has given up, perhaps. One number stands for the results that there would have been
            self._note(lambda *values: [_total(apply(*values))], object(), operands, [None])
            raise
        self._note(apply, kind, operands, outs)
        return outs

    def process_primitive(self, primitive: Any, tracers: Any, params: Any, /) -> Any:
        outs = self._computed(functools.partial(_bind, primitive, params), (primitive, *params.items()), tracers)
        return outs if primitive.multiple_results else outs[0]

    def stage_value(self, val: Any) -> Any:
        return val if self._log.number_of(val) is not None else self._computed(_staged, _staged, [val])[0]

    def _custom_call(self, process: Callable[..., Any], funs: Sequence[Any], args: Sequence[Any], flags: bool) -> Any:
        """`funs` are the function and its rules. With `flags`, the first rule gets a flag after each argument."""
        operands = [self._log._number(arg) for arg in args]
        function, *rules = held = [_HeldFunction(funs[0], self._log), *map(_HeldFunction, funs[1:])]
        with compat.set_current_trace(self.parent_trace):
            outs = process(*(each.logging(fun) for each, fun in zip(held, funs)), list(args))
        count, size = len(args), len(outs)

        def value_of_the_rule(*args: Any) -> list[Any]:
            """A derivative calls the rule in the place of the function."""
            results = rules[0].replayed([x for arg in args for x in (arg, None)] if flags else args)
            return results[len(results) - size :] if flags else results[:size]

        def apply(*values: Any) -> list[Any]:
            fun = function.replaying(values[count:]) if function.log else function._wrapped(value_of_the_rule)
            return list(process(fun, *(rule.replaying() for rule in rules), _as_arrays(values[:count])))

        if rules[0].log:
            self._log._rules += rules
        self._note(apply, _kind_of_call(function), [*operands, *function.closed_over], outs)
        return outs

    def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, tracers: Any, /, **params: Any) -> Any:
        def process(*operands: Any) -> Any:
            return compat.current_trace().process_custom_jvp_call(primitive, *operands, **params)

        return self._custom_call(process, [fun, jvp], tracers, flags=False)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, tracers: Any, /, **params: Any
    ) -> Any:
        def process(*operands: Any) -> Any:
            return compat.current_trace().process_custom_vjp_call(primitive, *operands, **params)

        return self._custom_call(process, [fun, fwd, bwd], tracers, flags=True)

    def _call(self, process: Callable[[Any, list[Any]], Any], fun: Any, args: Sequence[Any]) -> Any:
        operands, body, count = [self._log._number(arg) for arg in args], _HeldFunction(fun, self._log), len(args)
        with compat.set_current_trace(self.parent_trace):
            result = process(body.logging(fun), list(args))

        def apply(*values: Any) -> list[Any]:
            return list(process(body.replaying(values[count:]), _as_arrays(values[:count])))

        self._log._rules += body.log._rules if body.log else []
        self._note(apply, _kind_of_call(body), [*operands, *body.closed_over], list(result))
        return result

    def process_shard_map(self, primitive: Any, fun: Any, tracers: Any, /, **params: Any) -> Any:
        return self._call(
            lambda f, xs: compat.current_trace().process_shard_map(primitive, f, xs, **params), fun, tracers
        )

    def process_call(self, primitive: Any, fun: Any, tracers: Any, params: Any, /) -> Any:
        return self._call(lambda f, xs: compat.current_trace().process_call(primitive, f, xs, params), fun, tracers)

    def process_map(self, primitive: Any, fun: Any, tracers: Any, params: Any, /) -> Any:
        """Older JAX's `pmap`. It compiles the function, and finds it in its cache only if that is left as it is."""

        def apply(*args: Any) -> list[Any]:
            compat_eager.empty_stores(fun)
            return list(compat.current_trace().process_map(primitive, fun, args, params))

        return self._computed(apply, fun, tracers)


def _bind(primitive: Any, params: dict[str, Any], *args: Any) -> list[Any]:
    result = primitive.bind(*args, **params)
    return list(result) if primitive.multiple_results else [result]


def _total(values: Sequence[Any]) -> jax.Array:
    return sum((jnp.sum(value.real).astype(float) for value in values if is_inexact(value)), jnp.zeros(()))


def _staged(value: Any) -> list[Any]:
    return [compat.current_trace().stage_value(value)]


def _kind_of_call(body: _HeldFunction) -> Hashable:
    """A body's constants aren't among those of the outer log, so one that has arrays for them is like no other."""
    if body.log is None or not all(isinstance(value, int | float) for value in body.log.constants.values()):
        return body
    return body.log.program, tuple(body.log.constants.values())

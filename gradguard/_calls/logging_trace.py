"""Writing an `OperationLog`: a trace that passes each operation on, and notes it on the way."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from .._jax.arrays import inner_array, is_copy_of
from .._jax.custom_traces import (
    CallKind,
    Process,
    allow_another_call,
    as_held,
    binder,
    call_held,
    debug_info_of,
    flatten_results,
    is_zero_marker,
)
from .._jax.debug_info import place_in
from .._jax.patches.array_reads import noting_reads
from .._jax.patches.unseen_trace import UnseenTrace
from .._jax.source_files import is_custom_derivatives
from .._jax.tracebacks import call_with_own_lines, current_traceback, scopes_inside
from .._jax.tracing import current_trace, set_current_trace
from .._jaxpr.rewrite.side_effects import NotReplayable
from .._source.files import is_builtin
from .operation_log import LoggedOperation, LoggedSettings, OperationLog, total


def run_logged(log: OperationLog, fun: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> list[Any]:
    """Call `fun(*inputs)`, and write what it does into an empty log."""
    log.set_inputs(inputs)
    try:
        with set_current_trace(_LoggingTrace(log)), noting_reads(log.note_read):
            outs = list(call_with_own_lines(fun, *inputs))
    except Exception:
        log.end_with_a_sum()
        raise
    log.set_outputs(outs)
    return outs


class _HeldFunction:
    """A Python function that a primitive holds: a body or a custom rule. If JAX calls it, it gets a log of its own.

    A replay then runs that log, and not the user's Python code.

    Args:
        outer: For a body, the log from which it may close over values. A rule has none, since it is replayed when those
            values are gone.
    """

    def __init__(self, fun: Any, outer: OperationLog | None = None) -> None:
        self._info, self._outer = debug_info_of(fun), outer
        self._builtin = fun if _is_builtin(fun) else None
        self._passed: dict[int, int] = {}  # for each constant of the log that is really an argument, its position
        self.log: OperationLog | None = None
        self._types: list[Any] = []
        self._rebuild: Callable[[list[Any]], Any] = list

    def wrapped(self, fun: Callable[..., Any]) -> Any:
        """`fun` in the form that the primitive takes, under this function's name."""
        return as_held(fun, self._info)

    def logging(self, fun: Any, differentiated: Sequence[int] = ()) -> Any:
        """A stand-in for `fun` that logs it. `differentiated` has the positions of the arguments with a derivative."""

        def leaves(*args: Any) -> list[Any]:
            found, self._rebuild = flatten_results(call_held(fun, args))
            return found

        def logged(*args: Any) -> Any:
            self._types = [jax.typeof(arg) if isinstance(arg, jax.Array) else None for arg in args]
            log = self.log = OperationLog(self._outer)
            outs = run_logged(log, leaves, args)
            pairs = itertools.product(log.constants.items(), enumerate(args))
            self._passed = {number: i for (number, constant), (i, arg) in pairs if _is_same_value(constant, arg)}
            # Arithmetic on a NumPy array or on a Python float doesn't show in a log.
            log.has_left_jax |= any(not isinstance(args[i], jax.Array) for i in differentiated)
            return self._rebuild(outs)

        return self.wrapped(logged)

    @property
    def closed_over(self) -> list[int]:
        """The numbers in the outer log of the values that it has used."""
        return list(self.log.closed_over.values()) if self.log else []

    @property
    def is_missing(self) -> bool:
        """Whether a replay would need a rule that has not been logged: this one, or one inside this body."""
        if self.log is None:
            return self._outer is None and self._builtin is None
        return self._outer is not None and not self.log.has_all_rules

    def replayed(self, args: Sequence[Any], closed: Sequence[Any] = ()) -> list[Any]:
        """Replay its log, and give the leaves of its result. Those that need more than the given `args` are unknown."""
        if self.log is None:
            raise NotReplayable("a custom rule that the call didn't run would have to be run")
        # JAX passes a marker for a tangent that it knows to be zero, and may know more of them in a replay.
        pairs = zip(args, self._types)
        inputs = [jnp.zeros(aval.shape, aval.dtype) if aval and is_zero_marker(x) else x for x, aval in pairs]
        passed = {number: inputs[i] for number, i in self._passed.items() if i < len(inputs) and inputs[i] is not None}
        return self.log.replay(inputs, self.log.constants | passed | dict(zip(self.log.closed_over, closed)))

    def replaying(self, closed: Sequence[Any] = ()) -> Any:
        """What JAX gets in the place of the function in a replay. `closed` are the values of `closed_over`."""
        if self.log is None and self._builtin is not None:
            return self.wrapped(lambda *args: call_held(self._builtin, args))
        return self.wrapped(lambda *args: self._rebuild(self.replayed(args, closed)))


def _is_builtin(fun: Any) -> bool:
    """Whether a held function is JAX's or gradguard's own, and so has no side effects and can be called again.

    Those that `defjvps` and `custom_gradient` make don't count, since they wrap the user's.
    """
    info = debug_info_of(fun)
    file = place_in(info)[0] if info else ""
    return is_builtin(file) and not is_custom_derivatives(file)


def _is_same_value(constant: Any, argument: Any) -> bool:
    """Whether a log's constant is this argument. A log has a copy of a NumPy array, and any other constant itself."""
    if isinstance(constant, np.ndarray) and constant.ndim:
        return is_copy_of(inner_array(argument), constant)
    return constant is argument and type(constant) not in (bool, int)


def _as_operands(values: Sequence[Any]) -> list[Any]:
    """Values that JAX's `process_` methods take. A log's plain copy of a NumPy array has to become a JAX array."""
    return [jnp.asarray(x) if type(x) is np.ndarray else x for x in values]


def is_being_logged() -> bool:
    return isinstance(current_trace(), _LoggingTrace)


class _LoggingTrace(UnseenTrace):
    """Passes each operation on to the trace around it, and writes it into a log."""

    def __init__(self, log: OperationLog) -> None:
        super().__init__()
        self._log, self._settings = log, LoggedSettings.current()
        self._scopes = source_info_util.current_name_stack()

    def _operation(
        self, apply: Callable[..., Any], kind: Hashable, operands: Sequence[int], outs: Sequence[Any]
    ) -> LoggedOperation:
        """The log's entry for an operation that has just run. Its results get their numbers here."""
        with set_current_trace(self.parent_trace):
            settings = LoggedSettings.current()
        changed = None if settings == self._settings else settings
        results, scopes = tuple(map(self._log.add, outs)), scopes_inside(self._scopes)
        return LoggedOperation(apply, kind, tuple(operands), results, current_traceback(), scopes, changed)

    def _computed(self, apply: Callable[..., list[Any]], kind: Hashable, args: Sequence[Any]) -> list[Any]:
        """Run an operation under the trace around this one, and log it."""
        operands = [self._log.number(arg) for arg in args]
        try:
            with set_current_trace(self.parent_trace):
                outs = apply(*args)
        except Exception:
            # A solver may have given up. If that ends the call, a replay has the sum of this operation's results.
            self._log.failed = self._operation(lambda *values: [total(apply(*values))], object(), operands, [None])
            raise
        self._log.note(self._operation(apply, kind, operands, outs))
        return outs

    def on_primitive(self, primitive: Any, params: dict[str, Any], operands: Sequence[Any]) -> list[Any]:
        return self._computed(binder(primitive, params), (primitive, *params.items()), operands)

    def on_call(self, kind: CallKind, process: Process, funs: Sequence[Any], operands: Sequence[Any]) -> Any:
        if kind is CallKind.PMAP:
            return self._pmap(process, funs[0], operands)
        if kind is CallKind.BODY:
            return self._call(process, funs[0], operands)
        return self._custom_call(process, funs, operands, flags=kind is CallKind.CUSTOM_VJP)

    def stage_value(self, val: Any) -> Any:
        return val if self._log.number_of(val) is not None else self._computed(_staged, _staged, [val])[0]

    def _builtin_call(self, process: Process, funs: Sequence[Any], args: Sequence[Any]) -> Any:
        """Log a transformed custom call of JAX's own. A replay calls it again, since its rule may use NumPy."""
        held = list(map(_HeldFunction, funs))

        def apply(*values: Any) -> list[Any]:
            return list(process(*(each.replaying() for each in held), _as_operands(values)))

        return self._computed(apply, object(), args)

    def _custom_call(self, process: Process, funs: Sequence[Any], args: Sequence[Any], flags: bool) -> Any:
        """Log a custom call. `funs` are the function and its rules.

        With `flags`, the first rule is a `custom_vjp`'s forward rule, which gets a flag after each argument.
        """
        if all(map(_is_builtin, funs)) and any(isinstance(arg, jax.core.Tracer) for arg in args):
            return self._builtin_call(process, funs, args)
        operands = [self._log.number(arg) for arg in args]
        function, *rules = [_HeldFunction(funs[0], self._log), *map(_HeldFunction, funs[1:])]
        differentiated = [i * (2 if flags else 1) for i, arg in enumerate(args) if isinstance(arg, jax.core.Tracer)]
        logging = [function.logging(funs[0]), rules[0].logging(funs[1], differentiated)]
        with set_current_trace(self.parent_trace):
            outs = process(*logging, *(rule.logging(fun) for rule, fun in zip(rules[1:], funs[2:])), list(args))
        count, size = len(args), len(outs)

        def value_of_the_rule(*args: Any) -> list[Any]:
            """The function's value from its rule's log. Under a derivative, JAX has called only the rule."""
            results = rules[0].replayed([x for arg in args for x in (arg, None)] if flags else args)
            return results[len(results) - size :] if flags else results[:size]

        def apply(*values: Any) -> list[Any]:
            fun = function.replaying(values[count:]) if function.log else function.wrapped(value_of_the_rule)
            return list(process(fun, *(rule.replaying() for rule in rules), _as_operands(values[:count])))

        self._log.held += [function, *rules] if rules[0].log else [function]
        self._log.note(self._operation(apply, _kind_of_call(function), [*operands, *function.closed_over], outs))
        return outs

    def _call(self, process: Process, fun: Any, args: Sequence[Any]) -> Any:
        """Log a `shard_map` or a plain call, whose body gets a log of its own."""
        operands, body, count = [self._log.number(arg) for arg in args], _HeldFunction(fun, self._log), len(args)
        with set_current_trace(self.parent_trace):
            result = process(body.logging(fun), list(args))

        def apply(*values: Any) -> list[Any]:
            return list(process(body.replaying(values[count:]), _as_operands(values[:count])))

        self._log.held.append(body)
        self._log.note(self._operation(apply, _kind_of_call(body), [*operands, *body.closed_over], list(result)))
        return result

    def _pmap(self, process: Process, fun: Any, args: Sequence[Any]) -> Any:
        """The classic `pmap` compiles its function, and finds it in its cache only if that is left unwrapped."""

        def apply(*values: Any) -> list[Any]:
            allow_another_call(fun)
            return list(process(fun, values))

        return self._computed(apply, fun, args)


def _staged(value: Any) -> list[Any]:
    """`stage_value` as an operation of a log. It turns a constant into a value of the current trace."""
    return [jnp.asarray(value) if type(value) is np.ndarray else current_trace().stage_value(value)]


def _kind_of_call(body: _HeldFunction) -> Hashable:
    """A key that is equal for calls whose bodies compute the same. A body with array constants is equal to no other."""
    if body.log is None or not all(isinstance(value, int | float) for value in body.log.constants.values()):
        return body
    return body.log.program, tuple(body.log.constants.values())

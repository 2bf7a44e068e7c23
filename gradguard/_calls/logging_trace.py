"""Writing an `OperationLog`: a trace that passes each operation on, and notes it on the way."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import linear_util, source_info_util

from .._jax import eager
from .._jax.arrays import inner_array
from .._jax.tracebacks import boundary
from .._jax.tracing import current_trace, set_current_trace
from .._jaxpr.rewrite.local import NotReplayable
from .._source import frames
from .closure import is_copy_of
from .operation_log import Context, LoggedOperation, OperationLog, total


def run_logged(log: OperationLog, fun: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> list[Any]:
    """Call `fun(*inputs)`, and write what it does into an empty log."""
    log.set_inputs(inputs)
    try:
        with set_current_trace(_Logging(log)), eager.noting_reads(log.note_read):
            outs = list(boundary(fun, *inputs))
    except Exception:
        log.end_with_a_sum()
        raise
    log.set_outputs(outs)
    return outs


class _HeldFunction:
    """A Python function that a primitive holds, such as a custom rule. If JAX calls it, that is logged too.

    Args:
        outer: For a body, the log from which it may close over values. A rule is replayed when those are gone.
    """

    def __init__(self, fun: Any, outer: OperationLog | None = None) -> None:
        self._info, self._outer = getattr(fun, "debug_info", None), outer
        self._builtin = fun if _is_builtin(fun) else None
        self._passed: dict[int, int] = {}  # the log's constants that are arguments from NumPy or Python, and which
        self.log: OperationLog | None = None
        self._types: list[Any] = []
        self._rebuild: Callable[[list[Any]], Any] = list

    def wrapped(self, fun: Callable[..., Any]) -> Any:
        if self._info is None:
            return fun
        # Older JAX would ask the function for the names of its results, though only its rule may have run.
        return linear_util.wrap_init(fun, debug_info=self._info._replace(result_paths=None))

    def logging(self, fun: Any, differentiated: Sequence[int] = ()) -> Any:
        """What JAX gets in the place of the function. `differentiated` are the positions of such arguments."""

        def leaves(*args: Any) -> list[Any]:
            found, self._rebuild = eager.taken_apart(eager.call_flat(fun, args))
            return found

        def logged(*args: Any) -> Any:
            self._types = [jax.typeof(arg) if isinstance(arg, jax.Array) else None for arg in args]
            log = self.log = OperationLog(self._outer)
            outs = run_logged(log, leaves, args)
            self._passed = {n: i for n, value in log.constants.items() for i, x in enumerate(args) if _is(value, x)}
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
        """Whether it is a rule that a replay would need, or holds one."""
        if self.log is None:
            return self._outer is None and self._builtin is None
        return self._outer is not None and not self.log.has_all_rules

    def replayed(self, args: Sequence[Any], closed: Sequence[Any] = ()) -> list[Any]:
        """The leaves of its result. Those that need more than the given `args` are unknown."""
        if self.log is None:
            raise NotReplayable("a custom rule that the call didn't run would have to be run")
        # JAX passes a marker for a tangent that it knows to be zero, and may know more of them in a replay.
        pairs = zip(args, self._types)
        inputs = [jnp.zeros(aval.shape, aval.dtype) if aval and _is_zero_marker(x) else x for x, aval in pairs]
        passed = {number: inputs[i] for number, i in self._passed.items() if i < len(inputs) and inputs[i] is not None}
        return self.log.replay(inputs, self.log.constants | passed | dict(zip(self.log.closed_over, closed)))

    def replaying(self, closed: Sequence[Any] = ()) -> Any:
        """What JAX gets in a replay."""
        if self.log is None and self._builtin is not None:
            return self.wrapped(lambda *args: eager.call_flat(self._builtin, args))
        return self.wrapped(lambda *args: self._rebuild(self.replayed(args, closed)))


def _is_builtin(fun: Any) -> bool:
    """JAX's and gradguard's own functions have no side effects. But `defjvps` and its like only wrap the user's."""
    file = getattr(getattr(fun, "debug_info", None), "func_filename", None) or ""
    return frames.is_builtin(file) and file != inspect.getfile(jax.custom_gradient)


def _is(constant: Any, argument: Any) -> bool:
    """A log has a copy of a NumPy array, and any other constant itself."""
    if isinstance(constant, np.ndarray) and constant.ndim:
        return is_copy_of(inner_array(argument), constant)
    return constant is argument and type(constant) not in (bool, int)


def _as_operands(values: Sequence[Any]) -> list[Any]:
    """A log's copy of a NumPy array isn't of the class that JAX has for constants."""
    return [jnp.asarray(x) if type(x) is np.ndarray else x for x in values]


def _is_zero_marker(value: Any) -> bool:
    return type(value).__name__ in ("Zero", "SymbolicZero")


def is_being_logged() -> bool:
    return isinstance(current_trace(), _Logging)


class _Logging(eager.UnseenTrace):
    """Passes each operation on to the trace around it, and writes it into a log."""

    def __init__(self, log: OperationLog) -> None:
        super().__init__()
        self._log, self._context = log, Context.current()
        self._scopes = source_info_util.current_name_stack().stack

    def _note(self, apply: Callable[..., Any], kind: Hashable, operands: Sequence[int], outs: Sequence[Any]) -> None:
        self._log.note(self._operation(apply, kind, operands, outs))

    def _operation(
        self, apply: Callable[..., Any], kind: Hashable, operands: Sequence[int], outs: Sequence[Any]
    ) -> LoggedOperation:
        info = source_info_util.current()
        with set_current_trace(self.parent_trace):
            context = Context.current()
        scopes, outer = info.name_stack, len(self._scopes)
        scopes = scopes[outer:] if scopes.stack[:outer] == self._scopes else scopes
        results, changed = tuple(map(self._log.add, outs)), None if context == self._context else context
        return LoggedOperation(apply, kind, tuple(operands), results, info.traceback, scopes, changed)

    def _computed(self, apply: Callable[..., list[Any]], kind: Hashable, args: Sequence[Any]) -> list[Any]:
        operands = [self._log.number(arg) for arg in args]
        try:
            with set_current_trace(self.parent_trace):
                outs = apply(*args)
        except Exception:
            # A solver may have given up. If that ends the call, one number stands for this operation's results.
            self._log.failed = self._operation(lambda *values: [total(apply(*values))], object(), operands, [None])
            raise
        self._note(apply, kind, operands, outs)
        return outs

    def process_primitive(self, primitive: Any, tracers: Any, params: Any, /) -> Any:
        outs = self._computed(functools.partial(_bind, primitive, params), (primitive, *params.items()), tracers)
        return outs if primitive.multiple_results else outs[0]

    def stage_value(self, val: Any) -> Any:
        return val if self._log.number_of(val) is not None else self._computed(_staged, _staged, [val])[0]

    def _builtin_call(self, process: Callable[..., Any], funs: Sequence[Any], args: Sequence[Any]) -> Any:
        """A transformation of one of JAX's own. A replay calls it again, since its rule may compute with NumPy."""
        held = list(map(_HeldFunction, funs))

        def apply(*values: Any) -> list[Any]:
            return list(process(*(each.replaying() for each in held), _as_operands(values)))

        return self._computed(apply, object(), args)

    def _custom_call(self, process: Callable[..., Any], funs: Sequence[Any], args: Sequence[Any], flags: bool) -> Any:
        """`funs` are the function and its rules. With `flags`, the first rule gets a flag after each argument."""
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
            """A derivative calls the rule in the place of the function."""
            results = rules[0].replayed([x for arg in args for x in (arg, None)] if flags else args)
            return results[len(results) - size :] if flags else results[:size]

        def apply(*values: Any) -> list[Any]:
            fun = function.replaying(values[count:]) if function.log else function.wrapped(value_of_the_rule)
            return list(process(fun, *(rule.replaying() for rule in rules), _as_operands(values[:count])))

        self._log.held += [function, *rules] if rules[0].log else [function]
        self._note(apply, _kind_of_call(function), [*operands, *function.closed_over], outs)
        return outs

    def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, tracers: Any, /, **params: Any) -> Any:
        def process(*operands: Any) -> Any:
            return current_trace().process_custom_jvp_call(primitive, *operands, **params)

        return self._custom_call(process, [fun, jvp], tracers, flags=False)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, tracers: Any, /, **params: Any
    ) -> Any:
        def process(*operands: Any) -> Any:
            return current_trace().process_custom_vjp_call(primitive, *operands, **params)

        return self._custom_call(process, [fun, fwd, bwd], tracers, flags=True)

    def _call(self, process: Callable[[Any, list[Any]], Any], fun: Any, args: Sequence[Any]) -> Any:
        operands, body, count = [self._log.number(arg) for arg in args], _HeldFunction(fun, self._log), len(args)
        with set_current_trace(self.parent_trace):
            result = process(body.logging(fun), list(args))

        def apply(*values: Any) -> list[Any]:
            return list(process(body.replaying(values[count:]), _as_operands(values[:count])))

        self._log.held.append(body)
        self._note(apply, _kind_of_call(body), [*operands, *body.closed_over], list(result))
        return result

    def process_shard_map(self, primitive: Any, fun: Any, tracers: Any, /, **params: Any) -> Any:
        return self._call(lambda f, xs: current_trace().process_shard_map(primitive, f, xs, **params), fun, tracers)

    def process_call(self, primitive: Any, fun: Any, tracers: Any, params: Any, /) -> Any:
        return self._call(lambda f, xs: current_trace().process_call(primitive, f, xs, params), fun, tracers)

    def process_map(self, primitive: Any, fun: Any, tracers: Any, params: Any, /) -> Any:
        """Older JAX's `pmap`. It compiles the function, and finds it in its cache only if that is left as it is."""

        def apply(*args: Any) -> list[Any]:
            eager.empty_stores(fun)
            return list(current_trace().process_map(primitive, fun, args, params))

        return self._computed(apply, fun, tracers)


def _bind(primitive: Any, params: dict[str, Any], *args: Any) -> list[Any]:
    result = primitive.bind(*args, **params)
    return list(result) if primitive.multiple_results else [result]


def _staged(value: Any) -> list[Any]:
    """A log's copy of a NumPy array isn't of the class that JAX has for constants."""
    return [jnp.asarray(value) if type(value) is np.ndarray else current_trace().stage_value(value)]


def _kind_of_call(body: _HeldFunction) -> Hashable:
    """A body's constants aren't among those of the outer log, so one that has arrays for them is like no other."""
    if body.log is None or not all(isinstance(value, int | float) for value in body.log.constants.values()):
        return body
    return body.log.program, tuple(body.log.constants.values())

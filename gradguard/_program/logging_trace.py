"""Writing an `OperationLog`: a trace that passes each operation on, and notes it on the way."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import linear_util, source_info_util

from . import compat, compat_eager, source
from .local import NotReplayable
from .operation_log import Context, Operation, OperationLog, total


def run_logged(log: OperationLog, fun: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> list[Any]:
    """Call `fun(*inputs)`, and write what it does into an empty log."""
    log.set_inputs(inputs)
    try:
        with compat.set_current_trace(_Logging(log)):
            outs = list(compat.boundary(fun, *inputs))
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
        # JAX's and gradguard's own rules have no side effects, so they may be called when they have no log.
        is_builtin = self._info is not None and source.is_builtin(self._info.func_filename or "")
        self._builtin = fun if is_builtin else None
        self.log: OperationLog | None = None
        self._types: list[Any] = []
        self._rebuild: Callable[[list[Any]], Any] = list

    def wrapped(self, fun: Callable[..., Any]) -> Any:
        return fun if self._info is None else linear_util.wrap_init(fun, debug_info=self._info)

    def logging(self, fun: Any) -> Any:
        """What JAX gets in the place of the function."""

        def leaves(*args: Any) -> list[Any]:
            found, self._rebuild = compat_eager.taken_apart(compat_eager.call_flat(fun, args))
            return found

        def logged(*given: Any) -> Any:
            args = _as_arrays(given)
            self._types = [jax.typeof(arg) if isinstance(arg, jax.Array) else None for arg in args]
            log = self.log = OperationLog(self._outer)
            with compat_eager.noting_reads(log.note_read):
                outs = run_logged(log, leaves, args)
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
        return self.log.replay(inputs, self.log.constants | dict(zip(self.log.closed_over, closed)))

    def replaying(self, closed: Sequence[Any] = ()) -> Any:
        """What JAX gets in a replay."""
        if self.log is None and self._builtin is not None:
            return self.wrapped(lambda *args: compat_eager.call_flat(self._builtin, args))
        return self.wrapped(lambda *args: self._rebuild(self.replayed(args, closed)))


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
        self._log, self._context = log, Context.current()
        self._scopes = source_info_util.current_name_stack().stack

    def _note(self, apply: Callable[..., Any], kind: Hashable, operands: Sequence[int], outs: Sequence[Any]) -> None:
        info = source_info_util.current()
        with compat.set_current_trace(self.parent_trace):
            context = Context.current()
        scopes, outer = info.name_stack, len(self._scopes)
        scopes = scopes[outer:] if scopes.stack[:outer] == self._scopes else scopes
        results, changed = tuple(map(self._log.add, outs)), None if context == self._context else context
        self._log.note(Operation(apply, kind, tuple(operands), results, info.traceback, scopes, changed))

    def _computed(self, apply: Callable[..., list[Any]], kind: Hashable, args: Sequence[Any]) -> list[Any]:
        operands = [self._log.number(arg) for arg in args]
        try:
            with compat.set_current_trace(self.parent_trace):
                outs = apply(*args)
        except (
            Exception
        ):  # a solver has given up, perhaps. One number stands for the results that there would have been
            self._note(lambda *values: [total(apply(*values))], object(), operands, [None])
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
        operands = [self._log.number(arg) for arg in args]
        function, *rules = held = [_HeldFunction(funs[0], self._log), *map(_HeldFunction, funs[1:])]
        with compat.set_current_trace(self.parent_trace):
            outs = process(*(each.logging(fun) for each, fun in zip(held, funs)), list(args))
        count, size = len(args), len(outs)

        def value_of_the_rule(*args: Any) -> list[Any]:
            """A derivative calls the rule in the place of the function."""
            results = rules[0].replayed([x for arg in args for x in (arg, None)] if flags else args)
            return results[len(results) - size :] if flags else results[:size]

        def apply(*values: Any) -> list[Any]:
            fun = function.replaying(values[count:]) if function.log else function.wrapped(value_of_the_rule)
            return list(process(fun, *(rule.replaying() for rule in rules), _as_arrays(values[:count])))

        self._log.held += [function, *rules] if rules[0].log else [function]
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
        operands, body, count = [self._log.number(arg) for arg in args], _HeldFunction(fun, self._log), len(args)
        with compat.set_current_trace(self.parent_trace):
            result = process(body.logging(fun), list(args))

        def apply(*values: Any) -> list[Any]:
            return list(process(body.replaying(values[count:]), _as_arrays(values[:count])))

        self._log.held.append(body)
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


def _staged(value: Any) -> list[Any]:
    """A log's copy of a NumPy array isn't of the class that JAX has for constants."""
    return [jnp.asarray(value) if type(value) is np.ndarray else compat.current_trace().stage_value(value)]


def _kind_of_call(body: _HeldFunction) -> Hashable:
    """A body's constants aren't among those of the outer log, so one that has arrays for them is like no other."""
    if body.log is None or not all(isinstance(value, int | float) for value in body.log.constants.values()):
        return body
    return body.log.program, tuple(body.log.constants.values())

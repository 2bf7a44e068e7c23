"""`bypass`: a cure from outside, for a library whose derivative is wrong."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from .._calls.call import Call
from .._calls.derivative import check_function
from .._calls.wrapping import wraps
from .._jax.arrays import is_inexact
from .._jax.custom_rules import custom_name
from .._jax.tracebacks import raw_frames
from .._jaxpr.interpreter import Interpreter, Rule
from .._jaxpr.sites import CUSTOM, Site
from .._source.files import is_builtin, only_relays

P = ParamSpec("P")
Result = TypeVar("Result")


def bypass(
    fun: Callable[P, Result],
    *,
    rule: str | None = None,
    rule_value: str | None = None,
    stop_gradient_in: str | None = None,
) -> Callable[P, Result]:
    """The same function, differentiated without a custom rule or a `stop_gradient` that is somewhere inside it.

    It is for code that you can't edit. A report offers it where a replay shows that it gives the true gradient.

    ```python
    def squared(x):
        return x * jax.lax.stop_gradient(x)

    assert jax.grad(gg.bypass(squared, stop_gradient_in="squared"))(3.0) == 6   # 3 without it
    ```

    Args:
        fun: A function or a method. It may close over traced values, and take arguments that aren't arrays.
        rule: The name of a `custom_jvp` or `custom_vjp` function. JAX differentiates its body instead.
        rule_value: The name of such a function whose rule returns a wrong value. Only the rule's slope is used.
        stop_gradient_in: The name of a function. Its own calls of `stop_gradient` stop nothing.

    Returns:
        A function with the arguments and the result of `fun`. A name that matches nothing has no effect. Derivatives
        that `fun` itself takes stay as they are.
    """
    check_function(fun)
    if not (rule or rule_value or stop_gradient_in):
        raise TypeError("gg.bypass needs to be told what to bypass: pass rule, rule_value or stop_gradient_in.")

    def choose(site: Site) -> Rule | None:
        if site.name in CUSTOM:
            return {rule_value: _with_own_value, rule: Interpreter.enter}.get(custom_name(site.eqn))
        if site.name == "stop_gradient" and stop_gradient_in and _caller(site) == stop_gradient_in:
            return lambda interpreter, site, operands: operands
        return None

    @wraps(fun)
    def bypassed(*args: P.args, **kwargs: P.kwargs) -> Result:
        traced = Call(fun, args, kwargs).in_place().trace_anyhow()
        return traced.layout.result(Interpreter(traced.jaxpr, choose, sealed=True)(*traced.values), (args, kwargs))

    return bypassed


def _caller(site: Site) -> str | None:
    codes = (code for code, _ in raw_frames(site.eqn.source_info.traceback))
    return next(
        (code.co_name for code in codes if not (only_relays(code.co_filename) or is_builtin(code.co_filename))), None
    )


def _with_own_value(interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
    values = interpreter.enter(site, jax.lax.stop_gradient(operands))
    by_rule = interpreter.default(site, operands)
    return [_with_slope_of(value, other) if is_inexact(value) else value for value, other in zip(values, by_rule)]


@jax.custom_jvp
def _with_slope_of(value: jax.Array, other: jax.Array) -> jax.Array:
    return value


_with_slope_of.defjvp(lambda primals, tangents: (_with_slope_of(*primals), tangents[1]))

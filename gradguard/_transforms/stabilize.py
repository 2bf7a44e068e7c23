"""`stabilize`: JAX's own derivative where that is finite, and a repaired one where it isn't."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from .._program import compat
from .._program.calls import Call, is_traced
from .._program.derivative import Argnums, check_function
from .._program.intercept import Hooks, intercept
from .._program.interpreter import evaluate
from .._repair import repaired_jvp, repaired_vjp
from .._report import Report
from .._runtime.detect import marks
from .recording import wraps


def _finite_or(found: list[Any], repair: Callable[[], list[Any]]) -> list[Any]:
    def mended() -> list[Any]:
        pairs = zip(found, repair())
        return [jnp.where(jnp.isfinite(old) | jnp.isnan(new), old, new.astype(old.dtype)) for old, new in pairs]

    spoiled = marks(found).any
    if is_traced([spoiled]):
        return lax.cond(spoiled, mended, lambda: found)
    return mended() if spoiled else found


class _Repair(Hooks):
    observes = False

    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr = jaxpr

    def tangents(self, inputs: list[Any], moving: list[int], given: list[Any], found: list[Any]) -> list[Any]:
        return _finite_or(found, lambda: repaired_jvp(self.mapped(self.jaxpr, inputs), inputs, moving, given))

    def cotangents(self, inputs: list[Any], moving: list[int], given: list[Any], found: list[Any], flag: Any) -> Any:
        return _finite_or(found, lambda: repaired_vjp(self.mapped(self.jaxpr, inputs), inputs, moving, given))


def stabilize(fun: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with gradients in which 0 times inf or NaN is 0, and repeated eigenvalues have a derivative.

    That cures the `where` trap, a norm at zero and masked lanes, also inside loops and libraries. Values don't change,
    nor do gradient entries that were finite. A gradient that is really infinite stays so.

    ```python
    def loss(x):
        return jnp.sum(jnp.where(x > 0, jnp.sqrt(x), 0.0))

    x = jnp.array([-1.0, 4.0])
    assert jax.grad(gg.stabilize(loss))(x).tolist() == [0, 0.25]   # JAX's own gradient is [nan, 0.25]
    print(gg.stabilize(loss).repairs(x))   # a Report of the lines that it repairs
    ```

    Finite is not always right: for `sqrt(x) ** 2` at 0 it gives slope 0, not 1.

    Args:
        fun: A loss, or any function that is differentiated as a part of one.

    Returns:
        A function with the arguments and the result of `fun`. If `fun` is a loss, the function's attribute
        `repairs(*args, argnums=0, has_aux=False, **kwargs)` gives the `Report` of what is repaired at those arguments.
    """
    check_function(fun)

    @wraps(fun)
    def stabilized(*args: Any, **kwargs: Any) -> Any:
        call = Call(fun, args, kwargs)
        if not compat.is_staging() and not is_traced(call.arrays) and compat.is_untransformed():
            return fun(*args, **kwargs)
        traced = call.in_place().trace_anyhow()
        out_avals = [var.aval for var in traced.jaxpr.outvars]
        outs = intercept(
            lambda *values: evaluate(traced.jaxpr, values), traced.values, out_avals, _Repair(traced.jaxpr)
        )
        return traced.layout.result(outs, (args, kwargs))

    def list_repairs(*args: Any, argnums: Argnums = 0, has_aux: bool = False, **kwargs: Any) -> Report:
        from .explain import explain_repairs, loss_subject  # a healthy step doesn't import the diagnosis

        return explain_repairs(loss_subject(fun, argnums, has_aux, args, kwargs))

    stabilized.repairs = list_repairs  # pyright: ignore[reportFunctionMemberAccess]
    return stabilized

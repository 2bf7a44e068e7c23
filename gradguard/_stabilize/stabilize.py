"""`stabilize`: JAX's own derivative where that is finite, and a repaired one where it isn't."""

import functools
from collections.abc import Callable
from typing import Any

from jax.extend import core

from .._calls.call import Call
from .._calls.derivative import Argnums, check_function
from .._calls.wrapping import wraps
from .._device.detect import nonfinite_flags
from .._jax import pmap
from .._jax.arrays import is_traced
from .._jax.tracing import is_staging, is_untransformed
from .._jaxpr.interpreter import evaluate
from .._jaxpr.rewrite.intercept import Hooks, intercept
from .._jaxpr.sites import all_sites
from .._repair.repair import repaired
from .._repair.samples import StrongJVP, StrongVJP
from .._report import Report


class _RepairHooks(Hooks):
    """Repairs the tangents and cotangents that JAX computes for one call."""

    observes = False

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self.jaxpr = jaxpr

    def tangents(self, inputs: list[Any], moving: list[int], given: list[Any], found: list[Any]) -> list[Any]:
        program = functools.partial(self.mapped, self.jaxpr, inputs)
        return repaired(StrongJVP, program, inputs, moving, given, found, nonfinite_flags(found).any)

    def cotangents(self, inputs: list[Any], moving: list[int], given: list[Any], found: list[Any], flag: Any) -> Any:
        program = functools.partial(self.mapped, self.jaxpr, inputs)
        return repaired(StrongVJP, program, inputs, moving, given, found, nonfinite_flags(found).any)


def stabilize(fun: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with the NaN and inf in its derivatives replaced wherever a right value can be confirmed.

    That cures the `where` trap, masked entries, a norm at zero, removable singularities, repeated eigenvalues and a QR
    without full rank, also inside loops and libraries. Values don't change, nor do entries that were finite.

    ```python
    def loss(x):
        return jnp.sum(jnp.where(x > 0, jnp.sqrt(x), 0.0))

    x = jnp.array([-1.0, 4.0])
    assert jax.grad(gg.stabilize(loss))(x).tolist() == [0, 0.25]   # JAX's own gradient is [nan, 0.25]
    assert jax.grad(gg.stabilize(lambda x: jnp.sqrt(x) ** 2))(0.0) == 1   # the limit
    print(gg.stabilize(loss).repairs(x))   # a Report of the lines that it repairs
    ```

    If a derivative isn't finite, it is computed again with 0 times inf or NaN counted as 0, and then in 64 bits at 14
    to 70 points at and around the inputs. An entry becomes the limit of those, or at a kink a slope between the two
    sides. An entry stays non-finite if it is really infinite, is too large for its dtype, or can't be confirmed.

    An entry that the first of these steps already got right can be differentiated again, and that is checked at nearby
    points too. The derivative of any other replaced entry is NaN.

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
        if not is_staging() and not is_traced(call.arrays) and is_untransformed():
            return fun(*args, **kwargs)
        traced = call.in_place().trace_anyhow()
        pmap.refuse("stabilize", (site.name for site in all_sites(traced.jaxpr)))
        out_avals = [var.aval for var in traced.jaxpr.outvars]
        outs = intercept(
            lambda *values: evaluate(traced.jaxpr, values), traced.values, out_avals, _RepairHooks(traced.jaxpr)
        )
        return traced.layout.result(outs, (args, kwargs))

    def list_repairs(*args: Any, argnums: Argnums = 0, has_aux: bool = False, **kwargs: Any) -> Report:
        from .._diagnose.entry_points import loss_subject  # a healthy step doesn't import the diagnosis
        from .repairs import explain_repairs

        return explain_repairs(loss_subject(fun, argnums, has_aux, args, kwargs))

    stabilized.repairs = list_repairs  # pyright: ignore[reportFunctionMemberAccess]
    return stabilized

"""`in_float64`: more precision and range for one function, in a program that doesn't use 64-bit types."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax.core

from .._calls.call import Call
from .._calls.derivative import check_function
from .._calls.wrapping import wraps
from .._check.observer import has_checks, repeat_checks
from .._jax import pmap
from .._jax.patches.cache_keys import float64_context
from .._jaxpr.sites import all_sites, binders
from .primitive import call_in_float64, computed_in_float64, refuse_lost_checks, run_in_float64, with_jax_calls_sealed

P = ParamSpec("P")
Result = TypeVar("Result")


def in_float64(fun: Callable[P, Result]) -> Callable[P, Result]:
    """The same function, with every floating-point operation in 64 bits, whether or not `jax_enable_x64` is set.

    Its results are rounded to the dtypes that they had. Derivatives of any order are computed in 64 bits too. It cures
    an overflow, an underflow or a cancellation that begins and ends inside `fun`.

    ```python
    a, b = jnp.float32(4097), jnp.float32(4096)
    assert gg.in_float64(lambda: a**2 - b**2)() == 8193   # 8192 in float32

    @gg.in_float64
    def ratio(x):
        return jnp.exp(x) / (1 + jnp.exp(x))

    assert ratio(jnp.float32(100)) == 1   # NaN in float32
    ```

    `fun` is traced in its own dtypes, so those are what `x.dtype` shows. Python's and NumPy's numbers keep their full
    value, and JAX's own functions use their 64-bit algorithms. Arrays are rounded to the dtypes of the trace, which
    kernels and `pure_callback` keep too. A `gg.check` inside it sees the 64-bit values. `jax.debug.print`
    is left out.

    Args:
        fun: A function or a method. It may close over traced values, and take arguments that aren't arrays.

    Returns:
        A function with the arguments and the result of `fun`. Calling it raises a TypeError if `fun` uses `io_callback`
        or a mutable array from outside, since each derivative runs `fun` again.
    """
    check_function(fun)

    @wraps(fun)
    def widened(*args: P.args, **kwargs: P.kwargs) -> Result:
        with float64_context(True):
            traced = Call(fun, args, kwargs).in_place().trace_anyhow(computed_in_float64)
        if any(site.name == "io_callback" for site in all_sites(traced.jaxpr)):
            raise TypeError("in_float64 can't take a function that calls io_callback. Move that call out of it.")
        made = [var for site in all_sites(traced.jaxpr) if site.name == "new_ref" for var in site.eqn.outvars]
        if not all(isinstance(var.aval, jax.core.ShapedArray) for var in [*binders(traced.jaxpr), *made]):
            raise TypeError("in_float64 can't take a function that uses a mutable array. Pass its value instead.")
        pmap.refuse("in_float64", (site.name for site in all_sites(traced.jaxpr)))
        jaxpr = with_jax_calls_sealed(traced.jaxpr)
        if has_checks(jaxpr):
            repeat_checks(jaxpr, traced.values, functools.partial(run_in_float64, exact_constants=True))
        refuse_lost_checks(jaxpr)
        outs = call_in_float64(jaxpr, traced.values, exact_constants=True)
        return traced.layout.result(outs, (args, kwargs))

    return widened

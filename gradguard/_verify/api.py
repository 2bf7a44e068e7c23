"""`gg.verify_grad` and `gg.verify_jacobian`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from .._calls.derivative import Argnums, DifferentiatedCall, as_loss, check_function
from .._jax.arrays import is_inexact
from .problem import Mode
from .result import Verification
from .verdicts import verify_traced


def verifier(
    fun: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
    scalar: bool,
    run: Callable[..., Verification] = verify_traced,
    **options: Any,
) -> Callable[..., Verification]:
    """`verify_grad` if `scalar`, and otherwise `verify_jacobian`. `options` are passed on to `run`."""
    check_function(fun, argnums)
    if (mode := options.get("mode", "reverse")) not in ("reverse", "forward"):
        raise ValueError(f"mode must be 'reverse' or 'forward', but got {mode!r}.")
    if (order := options.get("order", 1)) not in (1, 2):
        raise ValueError(f"order must be 1 or 2, but got {order!r}.")

    @functools.wraps(fun, updated=())
    def without_aux(*args: Any, **kwargs: Any) -> Any:
        result = (as_loss(fun, has_aux) if scalar else fun)(*args, **kwargs)
        return result[0] if has_aux else result

    @functools.wraps(fun, updated=())
    def verify(*args: Any, **kwargs: Any) -> Verification:
        wrt = DifferentiatedCall(without_aux, argnums, args, kwargs)
        traced = wrt.call.trace_anyhow()
        count = len(traced.jaxpr.outvars)
        outs = [i for i in range(traced.layout.count) if is_inexact(traced.jaxpr.outvars[i].aval)]
        result = run(traced, wrt.indices(traced), outs, **options)

        def nested(blocks: Any) -> Any:
            """A Jacobian as a pytree like the outputs, of pytrees like the inputs."""
            by_output = dict(zip(outs, map(wrt.tree, blocks)))
            return traced.layout.result([by_output.get(i) for i in range(count)])

        if result.analytic is None:
            return result
        return dataclasses.replace(result, analytic=nested(result.analytic), numeric=nested(result.numeric))

    return verify


def verify_grad(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    mode: Mode = "reverse",
    order: int = 1,
    exhaustive: bool | None = None,
    seed: int = 0,
) -> Callable[..., Verification]:
    """Make a function that compares `jax.grad(fun)` with 64-bit finite differences, also under `jit` and `vmap`.

    It judges the gradient that you get: in your dtypes, and compiled if `fun` or the verifier is under `jit`.

    ```python
    result = gg.verify_grad(lambda x: jnp.sum(x**3))(jnp.array([1.0, 2.0]))
    print(result)   # a table, leaf by leaf
    assert result.ok
    ```

    Args:
        fun: A function with a scalar result.
        argnums: The positional argument or arguments to differentiate by, as for `jax.grad`.
        has_aux: Whether `fun` returns a pair, of which only the first part is differentiated.
        mode: Check `"reverse"`-mode or `"forward"`-mode derivatives.
        order: With 2, check second derivatives too.
        exhaustive: Check every entry, not random directions. By default this is done for up to 32 inputs. It is
            refused above 20,000 inputs or 4 million derivatives.
        seed: Chooses the random directions.

    Returns:
        A function that takes the arguments of `fun` and returns a `Verification`.
    """
    return verifier(fun, argnums, has_aux, True, mode=mode, order=order, exhaustive=exhaustive, seed=seed)


def verify_jacobian(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    mode: Mode = "reverse",
    order: int = 1,
    exhaustive: bool | None = None,
    seed: int = 0,
) -> Callable[..., Verification]:
    """Like `verify_grad`, for a function that returns any pytree of arrays.

    ```python
    result = gg.verify_jacobian(jnp.sin)(jnp.zeros(2))
    assert result.ok and jnp.allclose(result.numeric, jnp.eye(2))
    ```

    Args:
        fun: A function whose floating-point results are checked.
        argnums: The positional argument or arguments to differentiate by, as for `jax.grad`.
        has_aux: Whether `fun` returns a pair, of which only the first part is differentiated.
        mode: Check `"reverse"`-mode or `"forward"`-mode derivatives.
        order: With 2, check second derivatives too.
        exhaustive: Check every entry, not random directions. By default this is done for up to 32 inputs and 64
            outputs. It is refused above 20,000 inputs or 4 million derivatives.
        seed: Chooses the random directions.

    Returns:
        A function that takes the arguments of `fun` and returns a `Verification`.
    """
    return verifier(fun, argnums, has_aux, False, mode=mode, order=order, exhaustive=exhaustive, seed=seed)

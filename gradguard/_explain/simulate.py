"""`gg.simulate_precision`: what a narrower format would do to a gradient, without converting the model."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from .._calls.derivative import Argnums, check_function
from .._calls.wrapping import wraps
from .._diagnose.entry_points import explain_subject, loss_subject
from .._diagnose.pipeline import DiagnosisOptions
from .._diagnose.precision.arithmetic import TENSOR_FLOAT, Format
from .._diagnose.precision.simulate import Simulation
from .._jax import pmap
from .._jaxpr.sites import all_sites
from .._report import Report


def _format_named(dtype: DTypeLike) -> Format:
    if isinstance(dtype, str) and dtype.lower() in ("tf32", "tensorfloat32"):
        return TENSOR_FLOAT
    for narrow in (jnp.bfloat16, jnp.float16):
        if isinstance(dtype, str | type | jnp.dtype) and dtype in (narrow, jnp.dtype(narrow).name):
            return Format.of(narrow)
    raise ValueError(f"dtype must be 'bfloat16', 'float16' or 'tf32', but got {dtype!r}.")


def simulate_precision(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    dtype: DTypeLike = "bfloat16",
    products_only: bool = False,
) -> Callable[..., Report]:
    """Make a function that says whether a float32 loss can be differentiated in a narrower format, on any device.

    Each operation's operands and results are rounded to that format, on the way forward and on the way back. The
    gradient is compared with the loss's own.

    ```python
    def loss(w, positions):
        angles = positions * 0.7
        return jnp.mean((w * jnp.sin(angles) - jnp.cos(positions)) ** 2)

    report = gg.simulate_precision(loss, dtype="bfloat16")(jnp.ones(8), 3000 + jnp.arange(8.0))
    assert not report.ok
    print(report)
    ```

    Args:
        fun: The loss, in float32 or in mixed precision. What it computes in 16 bits stays as it is.
        argnums: The positional argument or arguments to differentiate by, as for `jax.grad`.
        has_aux: Whether `fun` returns `(loss, aux)`.
        dtype: `"bfloat16"`, `"float16"` or `"tf32"`. The first two may also be given as dtypes.
        products_only: Round only the operands of matrix products and convolutions that have the default precision, as
            a TPU does with bfloat16. For `"tf32"` that is always so.

    Returns:
        A function that takes the arguments of `fun` and returns a `Report`. That is `ok` if the gradient is accurate in
        the format. Otherwise its finding has the fewest lines to keep in float32. Its two `tables` give the error by
        leaf and by line. Call it outside `jit`, `vmap` and `grad`.
    """
    check_function(fun, argnums)
    narrow = _format_named(dtype)
    options = DiagnosisOptions(simulate=Simulation(narrow, products_only or narrow is TENSOR_FLOAT))

    @wraps(fun)
    def simulate_fun(*args: Any, **kwargs: Any) -> Report:
        subject = loss_subject(fun, argnums, has_aux, args, kwargs)
        pmap.refuse("simulate_precision", (site.name for site in all_sites(subject.traced.jaxpr)))
        return explain_subject(subject, options)

    return simulate_fun

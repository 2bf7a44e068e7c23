"""Seeing a scalar constant before JAX rounds it to 32 bits or fewer.

In float32, `x * 1e-50` is traced as `x * 0.0`, and a run in 64 bits needs the number that the user wrote. JAX has no
hook for this. So two of its rules are wrapped, whose results stay as they are: the one that gives a NumPy scalar JAX's
own dtype, and the one that folds the cast of a constant.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import partial_eval, xla


def observe_rounded_scalars(observer: Callable[[Any, Any], None]) -> None:
    """For the rest of the process, call `observer(given, rounded)` whenever JAX rounds a scalar constant."""

    def observe_numpy(scalar_type: type) -> None:
        convert = xla.canonicalize_dtype_handlers[scalar_type]

        def converted(scalar: Any) -> Any:
            rounded = convert(scalar)
            observer(scalar, rounded)
            return rounded

        xla.canonicalize_dtype_handlers[scalar_type] = converted

    observe_numpy(np.float64)
    observe_numpy(np.complex128)

    # Without this rule, constants only lose their exact values in 64-bit runs. That is no reason to fail at import.
    rules = inspect.unwrap(partial_eval.dce_jaxpr).__globals__.get("const_fold_rules", {})
    if (fold := rules.get(jax.lax.convert_element_type_p)) is None:
        return

    def observed(constants: Sequence[Any], *args: Any) -> Any:
        folded = fold(constants, *args)
        if folded:
            observer(constants[0], folded[0])
        return folded

    rules[jax.lax.convert_element_type_p] = observed

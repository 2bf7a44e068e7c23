"""What gradguard's identity primitives do under the transformations that know only JAX's own primitives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import jet
from jax.extend import core
from jax.interpreters import partial_eval as pe

from . import compat
from .graph import is_inexact


def register(primitive: core.Primitive, count_results: Callable[..., int]) -> None:
    """Add rules for a primitive whose results are its first operands. `count_results` gets its parameters."""

    def jet_rule(primals: Sequence[Any], series: Sequence[Any], **params: Any) -> Any:
        results = primitive.bind(*primals, **params)
        return results, [terms if is_inexact(x) else jet.zero_series for x, terms in zip(results, series)]

    def partial_eval_rule(trace: Any, *tracers: Any, **params: Any) -> Any:
        # `jax.linear_transpose` never runs its function forwards, so there is nothing to check. Left in, a check would
        # keep operations alive that aren't linear, such as the loss beside a gradient.
        if not all(tracer.is_known() for tracer in tracers) and compat.is_transposing():
            return list(tracers[: count_results(**params)])
        return trace.default_process_primitive(primitive, tracers, params)

    jet.jet_rules[primitive] = jet_rule
    pe.custom_partial_eval_rules[primitive] = partial_eval_rule


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


class Keys:
    """Which of some values are random keys.

    JAX's key reuse checker assumes that an unknown primitive uses up each key it gets, so those travel as their bits.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self._dtypes = [value.dtype if is_key(value) else None for value in values]

    def unwrap(self, values: Sequence[Any]) -> list[Any]:
        return [x if dtype is None else jax.random.key_data(x) for x, dtype in zip(values, self._dtypes, strict=True)]

    def wrap(self, values: Sequence[Any]) -> list[Any]:
        pairs = zip(values, self._dtypes, strict=True)
        return [x if dtype is None else compat.wrap_key_data(x, dtype) for x, dtype in pairs]

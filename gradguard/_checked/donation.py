"""Donated arguments. A jitted step overwrites them, so `checked` copies them first, to be able to replay the step."""

from typing import Any

import jax
import jax.numpy as jnp

from .._jax.arrays import is_tracer

copies = jax.jit(lambda arrays: [jnp.copy(array) for array in arrays])


def is_deleted(array: Any) -> bool:
    return isinstance(array, jax.Array) and not is_tracer(array) and array.is_deleted()

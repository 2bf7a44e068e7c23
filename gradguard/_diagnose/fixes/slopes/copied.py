"""Functions that a patch adds to the user's file. As in `_ops/stable_functions.py`, each stands alone."""

from typing import Any

import jax
import jax.numpy as jnp


def straight_through(rounded: Any, x: Any) -> Any:
    """The value of `rounded`, with the slope of `x`."""
    zero = jnp.where(jnp.isfinite(x), x - jax.lax.stop_gradient(x), 0)
    return jax.lax.stop_gradient(rounded) + zero.astype(rounded.dtype)

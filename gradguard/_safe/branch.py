"""A `where` over functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def safe_where(condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`jnp.where(condition, if_true(*operands), if_false(*operands))`, with no gradient from the unchosen branch.

    ```python
    gg.safe_where(p > 0, lambda p: p * jnp.log(p), jnp.zeros_like, p)
    ```

    The branches must work entry by entry, and get every array that they use through `operands`, which are
    broadcast against the condition. A branch may also be a plain value.
    """
    condition = jnp.asarray(condition).astype(bool)

    def branch(fun: Any, taken: jax.Array) -> Any:
        if not callable(fun):
            return fun
        # An entry that isn't chosen passes its NaN derivative to the stopped copy, where it ends.
        return fun(*jax.tree.map(lambda x: jnp.where(taken, x, lax.stop_gradient(x)), operands))

    return jax.tree.map(
        lambda a, b: jnp.where(condition, a, b), branch(if_true, condition), branch(if_false, ~condition)
    )

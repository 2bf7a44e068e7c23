"""A `where` over functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def safe_where(condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`jnp.where(condition, if_true(*operands), if_false(*operands))`, with no gradient from the unchosen branch.

    ```python
    entropy = lambda p: gg.safe_where(p > 0, lambda p: -p * jnp.log(p), 0.0, p).sum()
    assert jnp.isfinite(jax.grad(entropy)(jnp.array([0.0, 0.5]))).all()   # jnp.where gives NaN
    ```

    Args:
        condition: Chooses the branch for each entry.
        if_true: A function of the operands that works entry by entry, or a plain value.
        if_false: Likewise, for the other entries.
        *operands: Every array that the branches use. They are broadcast against the condition. An array that a
            branch closes over is not protected.

    Returns:
        The chosen entries, in the pytree structure that both branches return.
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

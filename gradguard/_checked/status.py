"""`Status`: the outcome of a checked step as data, for `on_fault="status"`."""

from dataclasses import dataclass

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Status:
    """What `on_fault="status"` returns beside the result: a pytree of booleans. `gg.explain` says more.

    ```python
    grad, status = jax.jit(gg.checked_grad(lambda x: jnp.sqrt(x), on_fault="status"))(0.0)
    assert not status.ok
    ```

    Attributes:
        ok: Whether the step was healthy.
        passed: The same by name, for each output and gradient, and for each further test that was asked for.
    """

    ok: jax.Array
    passed: dict[str, jax.Array]

    def failed(self) -> list[str]:
        """The names that did not pass. Call it outside `jit`.

        ```python
        grad, status = jax.jit(gg.checked_grad(lambda x: jnp.sqrt(x), on_fault="status"))(0.0)
        print(status.failed())
        ```

        Returns:
            The keys of `passed` that are false, under `vmap` for any element of the batch.
        """
        return [name for name, passed in self.passed.items() if not np.all(passed)]

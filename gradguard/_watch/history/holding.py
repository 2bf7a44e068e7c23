"""What `gg.watch` does for a state that is too large for snapshots: it *holds* the state at the first failure.

From the first failing step on, each step returns the state that it got. So when the host notices, some steps later, the
failing step's arguments are still on the device.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.arrays import is_array
from ..._jax.placement import expects_accelerator
from ..._training.wrapping import with_dtype
from .elementwise_tail import ElementwiseTail
from .flat import FlatTree, StepResults, UserStep
from .roles import InputRoles, RoleFinder
from .summaries import are_bad, measure
from .through_jit import PythonNumbers, call_packed, pack, unpack, unpack_results


class HoldingStep:
    """The user's step inside another `jit`, which checks the results and keeps the old state once a check has failed.

    Args:
        allowed: For each leaf of the state, the worst `Finiteness` that is no fault.
        is_donating: Whether the user's step donates its state.
    """

    def __init__(self, fun: UserStep, roles: RoleFinder, allowed: np.ndarray, is_donating: bool) -> None:
        def step(inputs: InputRoles, has_failed: Any, state: list[Any], data: list[Any]) -> Any:
            plain_step = lambda: call_packed(fun, inputs.structure, inputs.joined(state, data))
            # On a CPU the results are simply stored. It has the memory, and their last bits are then more often those
            # of the user's own executable.
            tail = ElementwiseTail(plain_step) if expects_accelerator() else None
            layout, packed = tail.result if tail else plain_step()
            leaves = unpack(packed)
            outputs = roles.outputs(inputs, unpack_results(layout, packed))
            new = outputs.new_state(leaves)
            measured = measure(tail.again(new) if tail else new, [leaves[i] for i in outputs.losses])
            has_failed = has_failed | jnp.any(are_bad(measured, allowed, jnp))
            for old, i in zip(unpack(state), outputs.state):
                if i is not None and is_array(leaves[i]):
                    leaves[i] = jnp.where(~has_failed, leaves[i], with_dtype(old, leaves[i].dtype))
            return has_failed, measured, layout, pack(leaves)

        self.program = jax.jit(step, static_argnums=0, donate_argnums=(2,) if is_donating else ())
        self._numbers, self._has_failed = PythonNumbers(), np.False_

    def __call__(self, inputs: InputRoles, arguments: FlatTree) -> tuple[StepResults, jax.Array]:
        """The step's results, and what `measure` gave for them before the old state was put back."""

        def run(packed: list[Any]) -> Any:
            state, data = [packed[i] for i in inputs.state], [packed[i] for i in inputs.data]
            return self.program(inputs, self._has_failed, state, data)

        self._has_failed, measured, layout, leaves = self._numbers.run(run, inputs.structure, arguments.leaves)
        return unpack_results(layout, leaves, arguments.objects), measured

    def release(self) -> None:
        """Forget the failure, so that steps change the state again."""
        self._has_failed = np.False_

"""The first few steps of training, taken on the user's own devices with the same batch each time.

The very first step hides much. A warm-up starts at a rate of 0, a layer that starts at zero gives those before it no
gradient, and a sum that is never reset is still empty. So the checks look at a later one.
"""

import functools
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._delivery.deadline import check_deadline
from ..._jax.arrays import is_key
from ..._jaxpr.finiteness import to_host
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.rewrite.side_effects import quiet_rule
from .train_step import Leaf, TrainStep

MAX_STEPS = 40  # enough for an optimizer that accumulates 16 gradients to update twice
# A schedule may hold some leaves still for long. So the state's counters are also put forward to each of these.
LATER_COUNTS = (100, 1_000, 10_000, 100_000)
# An update may come only every so many steps. Nearly every such period divides this number plus 2.
BEFORE_ANY_PERIOD_ENDS = 2**10 * 3**2 * 5**3 * 7 - 2
MAX_COUNTERS = 8


class FirstSteps:
    """Takes steps until two of them have moved a parameter. It neither donates nor changes the user's arrays.

    Attributes:
        inputs: Those of the last step, which is the one to be checked.
        outputs: Its outputs.
        inputs_before: The inputs of the step before it, if there was one.
        has_warm_up: Whether the first step moved nothing.
        count: How many steps were taken.
        moved: The parameters that any of them changed.
        last_moved: Those that the last one changed.
        is_finite: Whether the first step was. If a later one wasn't, the steps end before it.
    """

    def __init__(self, step: TrainStep) -> None:
        self._step = step
        self._run = jax.jit(functools.partial(_run_and_compare, step))
        self.inputs, self.inputs_before = step.traced.values, None
        self.outputs, self.moved, self.is_finite = self._take(self.inputs)
        self.last_moved, self.has_warm_up = set(self.moved), not self.moved
        self.count, updates = 1, int(bool(self.moved))
        while self.is_finite and step.parameters and updates < 2 and self.count < MAX_STEPS:
            inputs = step.next_inputs(self.inputs, self.outputs)
            outputs, moved, is_finite = self._take(inputs)
            if not is_finite:
                break
            self.inputs_before = self.inputs
            self.inputs, self.outputs, self.last_moved = inputs, outputs, moved
            self.count, updates = self.count + 1, updates + bool(moved)
            self.moved |= moved

    def _take(self, inputs: Sequence[Any]) -> tuple[list[Any], set[Leaf], bool]:
        check_deadline()
        with jax.set_mesh(self._step.mesh), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* includes a pmap")  # older JAX warns that this is slow
            outputs, moves, is_finite = self._run(inputs)
        moved = {leaf for leaf, flag in zip(self._step.parameters, moves) if to_host(flag)}
        return outputs, moved, bool(to_host(is_finite))

    def never_moving(self, leaves: Collection[Leaf], put_forward: bool) -> set[Leaf]:
        """Those of the `leaves` that further steps don't move either, perhaps with the counters `put_forward` too."""
        still, now = set(leaves) - self.moved, self._step.next_inputs(self.inputs, self.outputs)
        counters = [leaf.input for leaf in self._step.state if _has_counted(self._step.traced.values, now, leaf.input)]
        trials = [({}, MAX_STEPS // 2)]
        trials += [(dict.fromkeys(counters, count), max(self.count, 4)) for count in LATER_COUNTS if counters]
        trials += [({counter: BEFORE_ANY_PERIOD_ENDS}, 3) for counter in counters[:MAX_COUNTERS]]
        inputs = now
        for counts, length in trials if put_forward else trials[:1]:
            with jax.set_mesh(self._step.mesh):
                inputs = [x * 0 + counts[i] if i in counts else x for i, x in enumerate(inputs)]
            for _ in range(length):
                if not still:
                    return still
                outputs, moved, is_finite = self._take(inputs)
                if not is_finite:
                    break
                inputs, still = self._step.next_inputs(inputs, outputs), still - moved
                self.moved |= moved
                self.count += not counts
        return still


def _has_counted(before: Sequence[Any], after: Sequence[Any], position: int) -> bool:
    """Whether an input is a signed integer, or one for each device, that has changed. Unsigned ones are keys."""
    old, new = before[position], after[position]
    is_counter = not is_key(new) and new.dtype in (np.int32, np.int64) and new.ndim <= 1
    return is_counter and not np.array_equal(to_host(old), to_host(new))


def _run_and_compare(step: TrainStep, inputs: Sequence[Any]) -> tuple[list[Any], list[jax.Array], jax.Array]:
    """The step's outputs, whether each parameter has changed, and whether the losses and the state stay finite."""
    outputs = Interpreter(step.traced.jaxpr, quiet_rule, sealed=True)(*inputs)
    moves = [jnp.any(outputs[leaf.output] != inputs[leaf.input]) for leaf in step.parameters]
    is_finite = jnp.array(True)
    for loss in step.losses:
        is_finite &= jnp.isfinite(outputs[loss.output]).all()
    for leaf in step.parameters:
        is_finite &= jnp.all(jnp.isfinite(outputs[leaf.output]) | ~jnp.isfinite(inputs[leaf.input]))
    return outputs, moves, is_finite

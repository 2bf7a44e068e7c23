"""The loss and its gradient at parameters near those of the step."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._jaxpr.devices import is_split
from ..._jaxpr.finiteness import to_host
from ..._replay.bounded import Runaway
from ..._replay.run import Run
from ..._replay.runner import Runner
from ..._replay.sharded import in_parts, joined, sharded_like

# For a nearby point, each parameter is moved by a share of itself in this range. That is enough to leave a minimum, and
# too little to leave a flat region.
MOVE = (0.02, 0.05)
SIZE_OF_ZERO = 0.1  # a parameter that is 0 is moved as if it were this, a usual size for a weight
_LOSS_ROUNDINGS = 64  # a loss that changes by no more rounding errors than this has stayed the same


class Nearby:
    """Runs a step at other parameters. Leaves are given by their position among the differentiated ones.

    Attributes:
        positions: Those of the leaves among the inputs of the replay.
        wanted: Those of the loss and of the gradients among its outputs.
    """

    def __init__(self, run: Run) -> None:
        self.run, replay = run, run.replay
        self.positions = [len(replay.constants) + i for i in replay.subject.wrt]
        self.wanted = [0, *range(replay.output_count, len(replay.jaxpr.outvars))]

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self.run.replay.jaxpr, self.wanted, self.run.compiled, original=self.run.replay)

    def leaf(self, i: int) -> np.ndarray:
        """A leaf as it is in the step."""
        return to_host(self.run.replay.values[self.positions[i]])

    def _placed(self, i: int, leaf: Any) -> Any:
        """Another value for a leaf, with that leaf's dtype and sharding."""
        own = self.run.replay.values[self.positions[i]]
        return leaf if is_split(leaf) else sharded_like(own, np.asarray(leaf, jnp.result_type(own)))

    def inputs_with(self, leaves: Mapping[int, Any]) -> list[Any]:
        """The inputs of the replay, with other values for some leaves."""
        values = self.run.replay.values
        for i, leaf in leaves.items():
            values[self.positions[i]] = self._placed(i, leaf)
        return values

    def at(self, leaves: Mapping[int, Any]) -> tuple[np.ndarray, Sequence[Any]]:
        """The loss and the gradients with other values for some leaves. Raises Runaway if a loop then doesn't end."""
        loss, *gradients = self._runner(self.inputs_with(leaves))
        return to_host(loss), gradients

    @cached_property
    def moved(self) -> dict[int, Any]:
        """Each leaf with all its entries moved a little, at random. A sharded one stays sharded."""
        random, values, leaves = np.random.default_rng(0), self.run.replay.values, {}
        for i, own in enumerate(values[position] for position in self.positions):
            leaf = joined((_moved(part, random) for (part,) in in_parts(own)), np.shape(own))
            leaves[i] = self._placed(i, leaf) if is_split(own) else leaf
        return leaves

    def partly_moved(self, i: int, mask: np.ndarray) -> Any:
        """A leaf in which only some entries are `moved`."""
        parts = in_parts(self.run.replay.values[self.positions[i]], self.moved[i], mask)
        return self._placed(i, joined((np.where(which, new, old) for old, new, which in parts), mask.shape))

    @cached_property
    def gradients(self) -> Sequence[Any] | None:
        """The gradients with all leaves `moved`, or None if a loop then doesn't end."""
        try:
            return self.at(self.moved)[1]
        except Runaway:
            return None

    def stays_zero(self, i: int) -> bool:
        return self.gradients is not None and not to_host(self.gradients[i]).any()

    def rounding_of(self, loss: Any) -> float:
        """By how much rounding alone may change a loss of this size."""
        loss_type: Any = self.run.replay.subject.traced.jaxpr.outvars[0].aval
        return _LOSS_ROUNDINGS * float(jnp.finfo(loss_type.dtype).eps) * abs(loss)


def _moved(leaf: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A leaf with each entry moved a little. It stays in its own precision, since it may be half of a large model."""
    least, most = MOVE
    share = random.random(leaf.shape, np.float32) * 2 - 1
    share = np.copysign(least + (most - least) * np.abs(share), share)
    return leaf + np.where(leaf == 0, SIZE_OF_ZERO, leaf) * share

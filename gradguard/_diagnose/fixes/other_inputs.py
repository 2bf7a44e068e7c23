"""Other inputs for a failing step, to test a patch at. They have the step's shapes, so nothing is compiled again.

They are seeded, and so the same in every diagnosis. An input's NaNs and infinities are masks or bounds, and stay.
"""

import enum
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._delivery.deadline import with_progress
from ..._jax.arrays import is_inexact, is_key
from ..._jaxpr.devices import is_split
from ..._jaxpr.finiteness import to_host
from ..._repair.limit_rule import finite_or_zero
from ..._replay.sharded import sharded_like
from .nearby import nonzero_size

DISTANCES = (1e-2, 1e-4, 1e-6, 1e-8)  # from the failing input, relative to the size of its entries
MAX_GROUPS = 4  # arguments that are moved one at a time
PERTURBATION = 2  # times `eps`

NewInputs = dict[int, Any]  # new values for some inputs, by their positions. That for a sharded one is sharded too
_Redraw = Callable[[np.ndarray], np.ndarray]


class InputRegion(enum.Enum):
    """The region that generated inputs are meant to lie in. Whether they do shows only when the program runs."""

    ORDINARY = enum.auto()  # between 0 and 1: inside the domain of most functions, and far from any overflow
    SIMILAR = enum.auto()  # each entry is about as large as at the failing input
    SAME_POINT = enum.auto()  # the failing operation gets the same operands, and all else is new
    BESIDE = enum.auto()  # very close to the failing input
    OUTSIDE = enum.auto()  # outside the domain: with negative entries, zeros, ties or sums of 0


class InputGenerator:
    """Generates the inputs for one failing step.

    Args:
        values: The inputs that may change, by their positions.
        names: The user's name for each.
        feeding: For each input that the failing operation's operands depend on, the entries that they may depend on.
        parameters: The positions of those that are differentiated.
    """

    def __init__(
        self,
        values: Mapping[int, Any],
        names: Mapping[int, str],
        feeding: Mapping[int, np.ndarray | bool],
        parameters: Collection[int],
    ) -> None:
        self._values = {i: value for i, value in values.items() if not is_key(value) and np.size(value)}
        self._floats = [i for i, value in self._values.items() if is_inexact(value)]
        self._names, self._feeding, self._parameters = names, feeding, parameters
        self._random = np.random.default_rng(0)

    def all(self, few: bool) -> Iterator[tuple[InputRegion, NewInputs]]:
        """With `few`, for a costly step, each region gets only the inputs that refute the most patches."""
        for region, draw in with_progress(list(self._draws(few)), "input"):
            yield region, draw()

    def _draws(self, few: bool) -> Iterator[tuple[InputRegion, Callable[[], NewInputs]]]:
        """Each input is drawn only when its turn comes, since it may be as large as a model."""
        for _ in range(1 if few else 2):
            yield (
                InputRegion.ORDINARY,
                partial(self._redrawn, lambda x: self._with_zeros_and_ties(self._in_unit_interval(x))),
            )
        yield InputRegion.SIMILAR, self.similar
        yield InputRegion.SAME_POINT, partial(self._keeping_the_operands, self._normal)
        yield InputRegion.SAME_POINT, partial(self._keeping_the_operands, self._opposite)
        # Both sides of the failing input get the same directions.
        directions = lru_cache(1)(lambda group, distance: self._each(self._similar, group))
        for group in map(tuple, self._groups()[: 1 if few else MAX_GROUPS]):
            for distance in DISTANCES[: 2 if few else None]:
                for step in (distance, -distance):
                    yield InputRegion.BESIDE, partial(self._moved, step, partial(directions, group, distance))
        yield InputRegion.OUTSIDE, partial(self._redrawn, self._normal)
        if few:
            return

        yield InputRegion.ORDINARY, partial(self._redrawn, self._in_unit_interval)
        yield InputRegion.SIMILAR, partial(self._redrawn, lambda x: self._with_zeros_and_ties(self._similar(x)))
        yield InputRegion.SAME_POINT, partial(self._keeping_the_operands, self._in_unit_interval)
        yield InputRegion.SAME_POINT, partial(self._each, lambda x: _scaled(x, 0.5), self._floats)
        yield InputRegion.OUTSIDE, partial(self._redrawn, lambda x: 10 * self._normal(x))
        # With every input changed, another operation may fail first, and so hide what the patch does.
        for group in self._groups()[:MAX_GROUPS]:
            for redraw in (self._with_one_negative, self._with_zeros_and_ties, self._opposite, _cancelling):
                yield InputRegion.OUTSIDE, partial(self._each, redraw, group)
            if matrices := [i for i in group if np.ndim(self._values[i]) > 1]:
                yield InputRegion.OUTSIDE, partial(self._each, _with_equal_rows, matrices)

    def _each(self, redraw: _Redraw, positions: Sequence[int]) -> NewInputs:
        return {i: self._placed(i, redraw(self._array(i))) for i in positions}

    def _moved(self, step: float, directions: Callable[[], NewInputs]) -> NewInputs:
        moved = lambda i, direction: self._array(i) + step * finite_or_zero(to_host(direction), np)
        return {i: self._placed(i, moved(i, direction)) for i, direction in directions().items()}

    def similar(self) -> NewInputs:
        """Inputs of about the failing ones' sizes, with no zeros or ties."""
        return self._redrawn(self._similar)

    def perturbed(self, arrays: NewInputs) -> NewInputs:
        """Generated inputs, with the entries that differ from the original ones moved by about a rounding error."""
        perturbed = dict(arrays)
        for i in set(arrays).intersection(self._floats):
            rounding = float(jnp.finfo(self._values[i].dtype).eps)
            x = to_host(arrays[i])
            perturbed[i] = self._placed(i, np.where(x == self._array(i), x, _scaled(x, PERTURBATION * rounding)))
        return perturbed

    def _array(self, i: int) -> np.ndarray:
        return to_host(self._values[i])

    def _placed(self, i: int, array: np.ndarray) -> Any:
        """A sharded input goes to its devices as soon as it is drawn, so that the host holds one at a time."""
        value = self._values[i]
        return sharded_like(value, array.astype(value.dtype)) if is_split(value) else array

    def _groups(self) -> list[list[int]]:
        """The inputs that feed the failing operation: the parameters, and then each other argument."""
        groups: dict[str, list[int]] = {"": []}
        for i in filter(self._feeding.__contains__, self._floats):
            argument = "" if i in self._parameters else re.split(r"[.\[]", self._names[i])[0]
            groups.setdefault(argument, []).append(i)
        return [group for group in groups.values() if group]

    def _redrawn(self, redraw: _Redraw, positions: Sequence[int] | None = None) -> NewInputs:
        arrays = {}
        for i in self._values if positions is None else positions:
            x = self._array(i)
            drawn = np.where(np.isfinite(x), redraw(x), x) if i in self._floats else self._other_integers(x)
            arrays[i] = self._placed(i, drawn)
        return arrays

    def _keeping_the_operands(self, redraw: _Redraw) -> NewInputs:
        """New values for all entries but those that the failing operation depends on."""
        arrays = self._redrawn(redraw, [i for i in self._values if not np.all(self._feeding.get(i, False))])
        kept = lambda i: np.where(self._feeding.get(i, False), self._array(i), to_host(arrays[i]))
        return {i: self._placed(i, kept(i)) for i in arrays}

    def _other_integers(self, x: np.ndarray) -> np.ndarray:
        """Labels and indices are shuffled, so that they stay valid. A single number may choose a branch."""
        if x.dtype == bool:
            return self._random.random(x.shape) < 0.7
        if x.size == 1 and 0 <= x.item() <= 2:
            return self._random.integers(0, 3, x.shape)
        return self._random.permutation(x.ravel()).reshape(x.shape)

    def _similar(self, x: np.ndarray) -> np.ndarray:
        """Each entry within half of its size, and the zeros as large as the others."""
        return np.where(x == 0, nonzero_size(x), x) * self._random.uniform(0.5, 1.5, x.shape)

    def _opposite(self, x: np.ndarray) -> np.ndarray:
        return -self._similar(x)

    def _normal(self, x: np.ndarray) -> np.ndarray:
        return nonzero_size(x) * self._random.normal(size=x.shape)

    def _in_unit_interval(self, x: np.ndarray) -> np.ndarray:
        return self._random.uniform(0.1, 0.9, x.shape)

    def _with_zeros_and_ties(self, x: np.ndarray) -> np.ndarray:
        """A third of the entries become 0, and another third equal. A single number becomes 0 every second time."""
        flat, order = x.ravel().copy(), self._random.permutation(x.size)
        zeros = max(x.size // 3, int(x.size > 1 or self._random.random() < 0.5))
        flat[order[zeros : zeros + x.size // 3]] = flat[order[-1]]
        flat[order[:zeros]] = 0
        return flat.reshape(x.shape)

    def _with_one_negative(self, x: np.ndarray) -> np.ndarray:
        flat = np.array(self._similar(x)).ravel()
        flat[self._random.integers(x.size)] *= -1
        return flat.reshape(x.shape)


def _with_equal_rows(x: np.ndarray) -> np.ndarray:
    """Every second row is a copy of the one before, as if two points had met."""
    return np.take(x, np.arange(x.shape[-2]) // 2 * 2, axis=-2)


def _cancelling(x: np.ndarray) -> np.ndarray:
    """Entries whose sum along the last axis is exactly 0, in any order."""
    count = x.shape[-1] if x.ndim else 1
    signs = np.where(np.arange(count) < count - count % 2, (-1.0) ** np.arange(count), 0)
    return np.resize(signs, x.shape) * 2.0 ** np.round(np.log2(nonzero_size(x)))


def _scaled(x: np.ndarray, spread: float) -> np.ndarray:
    """Each entry changes by up to this share. The share depends on its value alone, so zeros and ties remain."""
    mantissa, _ = np.frexp(np.abs(finite_or_zero(x, np)).astype(np.float64))
    return x * (1 + spread * np.sin(1e4 * mantissa))

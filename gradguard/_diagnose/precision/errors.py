"""How far a gradient is off when some of its operations round, and how far it may be."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from ..._float64.noise import SKETCH_SIZE
from ..._jax.arrays import is_inexact
from ..._jax.config import allow_promotion, enable_x64
from ..._jaxpr.sites import Site
from ..._replay.switched import SwitchedResult, SwitchedRounding
from ..._verify import accuracy
from ..._verify.rounding import SMALLEST_PERTURBATION, tolerance, unit_roundoff


class GradientErrors:
    """Measures the error of a gradient with some operations rounding. An error is relative, in norm, for each leaf.

    Attributes:
        exact: The run in which nothing rounds.
        allowed: The error that each leaf of a healthy gradient may have. It starts as the `tolerance` of `rounding`,
            which is the relative error of the program's coarsest operation.
    """

    def __init__(self, program: SwitchedRounding, rounding: float) -> None:
        self.program, self._rounding = program, rounding
        self.exact = program([])
        self._sizes = np.array([np.linalg.norm(leaf) for leaf in self.exact.gradients])
        self._entries: dict[int, int] = {}
        self.tolerance = tolerance(rounding)
        self.allowed = np.full(len(self._sizes), self.tolerance)

    def watch_entry(self, leaf: int, index: int, exact: float) -> None:
        """From now on, measure only one entry of a leaf. In a long leaf, the rest of its sketch's bin counts too."""
        self._entries[leaf] = index % SKETCH_SIZE
        self._sizes[leaf] = abs(exact)

    def of(self, gradients: Sequence[np.ndarray]) -> np.ndarray:
        """The errors of gradients that are given as sketches. That of a leaf which isn't finite is infinite."""
        return np.nan_to_num(accuracy.relative(self._distances(gradients), self._sizes, np), nan=np.inf, posinf=np.inf)

    def with_only(self, sites: Sequence[Site]) -> np.ndarray:
        """The errors if only these operations round."""
        return self.of(self.program(sites).gradients)

    def without(self, sites: Sequence[Site]) -> np.ndarray:
        """The errors if all but these operations round."""
        exact = {site.path for site in sites}
        return self.with_only([site for site in self.program.sites if site.path not in exact])

    def worst(self, errors: np.ndarray) -> float:
        """The largest error, leaving out the leaves whose true gradient is only noise."""
        return float(np.max(errors, where=np.isfinite(self.allowed), initial=0))

    def worst_with_only(self, sites: Sequence[Site]) -> float:
        return self.worst(self.with_only(sites))

    def are_healthy(self, errors: np.ndarray) -> bool:
        return bool(np.all(errors <= self.allowed))

    def _distances(self, gradients: Sequence[np.ndarray]) -> np.ndarray:
        with np.errstate(all="ignore"):
            gaps = [a - b for a, b in zip(gradients, self.exact.gradients)]
            return np.array([np.linalg.norm(gap[self._entries.get(i, slice(None))]) for i, gap in enumerate(gaps)])

    def allow_for_conditioning(self, cast_of_weights: float = 0.0) -> None:
        """Raise `allowed` by how much the exact gradient moves when the inputs change by their own rounding.

        No program can be more accurate than that. `cast_of_weights` is the rounding of a cast of the weights.
        """
        runs = [self._perturbed(stream, 0.0, 1) for stream in range(accuracy.PERTURBATIONS)]
        for stream in range(accuracy.PERTURBATIONS if cast_of_weights else 0):
            pair = [self._perturbed(stream, cast_of_weights, sign) for sign in (1, -1)]
            losses = np.array([run.loss for run in pair])
            moves = np.array([np.linalg.norm(self._distances(run.gradients)) for run in pair])
            if accuracy.is_harmless_cast(self._rounding, self.exact.loss, losses, moves):
                runs += pair
        moved = np.array([self._distances(run.gradients) for run in runs])
        spread = np.max(moved, axis=0, where=np.isfinite(moved), initial=0)
        with np.errstate(all="ignore"):
            self.allowed = accuracy.allowed_error(self._rounding, spread, self._sizes, np)

    def _perturbed(self, stream: int, cast_of_weights: float, sign: int) -> SwitchedResult:
        """An exact run, with each input changed at random by about its own rounding."""
        replay = self.program.replay
        values, weights = replay.values, {len(replay.constants) + i for i in replay.subject.wrt}
        for i, shape in enumerate(replay.input_shapes):
            if is_inexact(shape):
                # The value keeps its dtype, in which less than two roundings could leave it as it is.
                share = max(2 * unit_roundoff(shape.dtype), SMALLEST_PERTURBATION)
                share = max(share, cast_of_weights) if i in weights else share
                with enable_x64(True), allow_promotion():
                    value = jnp.asarray(values[i], shape.dtype)
                    value = accuracy.perturb(value, sign * share, stream * len(values) + i, i not in weights)
                    values[i] = value.astype(shape.dtype)
        return self.program([], values)

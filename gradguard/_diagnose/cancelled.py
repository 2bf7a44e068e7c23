"""Gradients that are negligible beside the terms that cancel in them.

The size of those terms is measured: every sum in the backward pass gets a little relative noise, and what reaches a
gradient shows how large its parts were.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._program.bounded import Runaway
from .._program.calls import lower
from .._program.finiteness import to_host
from .._program.graph import is_inexact
from .._program.interpreter import Interpreter, Rule
from .._program.sites import Site
from .._report import Finding, number, show
from .replay import Experiment, Run
from .words import at, listed

NOISE = 2.0**-6
_SUMS = frozenset({"add", "add_any", "sub", "reduce_sum"})


def _noisy(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    random = np.random.default_rng(site.path)

    def shaken(x: Any, size: float) -> Any:
        # Noise along each axis in turn keeps the constants small, and still differs between any two terms of a sum.
        factor = (
            1
            + size
            + sum(
                np.reshape(size * random.uniform(-1, 1, n) / 4, (n, *[1] * i)) for i, n in enumerate(jnp.shape(x)[::-1])
            )
        )
        return x * jnp.asarray(factor, jnp.result_type(x))

    return interpreter.default(
        site, [shaken(x, NOISE * (-1) ** i * random.uniform(0.5, 1)) for i, x in enumerate(args)]
    )


class Cancellation:
    """Experiments on one gradient program: with noise in its sums, and at parameters that are nudged a little.

    An experiment that makes a loop run away shows nothing, so what rests on it is not claimed.
    """

    def __init__(self, run: Run) -> None:
        self.replay, self.gradients, self._compiled = run.replay, run.gradients, run.compiled
        self._programs: dict[bool, Experiment] = {}
        self._noise: list[Any] = []

    def _gradients(self, values: Sequence[Any], noisy: bool) -> list[np.ndarray]:
        return self._run(values, noisy)[1:]

    def _run(self, values: Sequence[Any], noisy: bool) -> list[np.ndarray]:
        """The loss, and then the gradients."""
        if noisy not in self._programs:
            jaxpr = self._with_noise() if noisy else self.replay.jaxpr
            wanted = [0, *range(self.replay.count, len(jaxpr.outvars))]
            self._programs[noisy] = Experiment(jaxpr, self.replay, wanted, self._compiled)
        return [to_host(x) for x in self._programs[noisy]([*self._noise, *values] if noisy else values)]

    def _with_noise(self) -> core.Jaxpr:
        """The program with noise in its backward sums. Its first inputs are `self._noise`."""

        def choose(site: Site) -> Rule | None:
            is_sum = site.name in _SUMS and site.transposed and is_inexact(site.eqn.outvars[0].aval)
            return _noisy if is_sum else None

        jaxpr, self._noise = lower(Interpreter(self.replay.jaxpr, choose, inline=True), self.replay.input_shapes)
        return jaxpr

    @cached_property
    def _nudged_values(self) -> list[Any]:
        values, random = list(self.replay.values), np.random.default_rng(0)
        for i in self.replay.subject.moving:
            position = len(values) - self.replay.given + i
            x, dtype = to_host(values[position]), jnp.result_type(values[position])
            step = random.uniform(0.02, 0.05, x.shape) * random.choice([-1, 1], x.shape)
            values[position] = (x + np.where(x == 0, 0.1, x) * step).astype(dtype)
        return values

    @cached_property
    def nudged(self) -> list[np.ndarray] | None:
        try:
            return self._gradients(self._nudged_values, False)
        except Runaway:
            return None

    def _negligible(
        self, gradients: Sequence[np.ndarray], values: Sequence[Any]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        found = []
        for i, plain, noisy in zip(self.replay.subject.moving, gradients, self._gradients(values, True)):
            precision = float(jnp.finfo(jnp.result_type(self.replay.subject.traced.values[i])).eps)
            terms = np.abs(noisy - plain) / NOISE
            found.append(((terms > 0) & (np.abs(plain) <= min(max(1e-8, 32 * precision), 1e-5) * terms), terms))
        return found

    @cached_property
    def cancelled(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """By leaf, the entries that cancel here and nearby too, so not by chance or at a minimum; and their terms."""
        try:
            here = self._negligible(self.gradients, self.replay.values)
            if not any(mask.any() for mask, _ in here) or self.nudged is None:
                return {}
            nearby = self._negligible(self.nudged, self._nudged_values)
        except Runaway:
            return {}
        return {i: (a & b, terms) for i, ((a, terms), (b, _)) in enumerate(zip(here, nearby)) if (a & b).any()}

    def stays_flat(self, i: int) -> bool:
        return self.nudged is not None and i not in self.cancelled and not self.nudged[i].any()

    def _idle(self, masks: dict[int, np.ndarray]) -> bool:
        """Whether the loss stays put when just these entries are nudged. In a chaotic program noise proves nothing."""
        values, subject = list(self.replay.values), self.replay.subject
        for i, mask in masks.items():
            position = len(values) - self.replay.given + subject.moving[i]
            nudged = self._nudged_values[position]
            values[position] = np.where(mask, nudged, np.asarray(values[position], nudged.dtype))
        try:
            loss, some, every = (self._run(x, False)[0] for x in (self.replay.values, values, self._nudged_values))
        except Runaway:
            return False
        outvar: Any = subject.traced.jaxpr.outvars[0]
        rounding = 64 * float(jnp.finfo(outvar.aval.dtype).eps) * abs(loss)
        return bool(abs(some - loss) <= max(rounding, 1e-4 * abs(every - loss)))

    def findings(self, skipped: set[str]) -> list[Finding]:
        names = self.replay.subject.leaves
        found = {i: pair for i, pair in self.cancelled.items() if names[i] not in skipped}
        if not found or not self._idle({i: mask for i, (mask, _) in found.items()}):
            return []
        elements = {names[i]: np.argwhere(mask)[:16].tolist() for i, (mask, _) in found.items() if not mask.all()}
        labels = [names[i] + (at(elements[names[i]][0]) if names[i] in elements else "") for i in found]
        i, (mask, terms) = next(iter(found.items()))
        gradient, size = self.gradients[i][mask].flat[0], terms[mask].flat[0]
        cause = (
            f"The gradient of {labels[0]} is {show(gradient, 3)}, from terms of about {show(size, 1)} that cancel. "
            "They cancel at nearby values too, so it has no effect on the loss."
        )
        fix = (
            "Remove it, or check the formula if it should matter. A bias before a normalisation or a softmax does this."
        )
        details = {"reason": "cancellation", "elements": elements, "terms": number(size)}
        fields = {"severity": "warning", "phase": "backward", "leaves": [names[i] for i in found], "details": details}
        return [Finding("vanishing", cause, fix, title=f"No effect on the loss: {listed(labels)}", **fields)]

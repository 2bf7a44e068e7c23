"""The function under `jit`, which each other way of running it is compared with, and the judge of their gaps."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..._calls.subject import Subject
from ..._jaxpr.devices import current_device
from ..._jaxpr.finiteness import to_host
from ..._jaxpr.flat import value_and_grads
from ..._jaxpr.interpreter import Choose, Interpreter, no_rule
from ..._jaxpr.rewrite.side_effects import quiet_rule
from ..._replay.meshes import FlatFunction
from ..._report.evidence.itself import Mismatch, WaysAgree
from ..._report.evidence.place import Evidence
from ..._verify.rounding import MARGIN
from ..program import Program, refuse_mutable_arrays, trace_subject
from ..rounding import allowed_errors, least_allowed_error
from ..summary import Summary, as_numbers, gaps
from .jitted import Jitted, Results
from .search import has_site

# What a check yields: a `WaysAgree`, or evidence of a difference and then the same again with more of its cause.
Conclusions = Iterator[WaysAgree | Evidence]

# The operations that may give other results when they are run again on the same operands.
IMPURE = frozenset({"pure_callback", "rng_uniform", "ffi_call"})


class NotCompared(Exception):
    """A check doesn't apply, for the reason given."""

    @staticmethod
    def because_of(what: str, error: Exception) -> "NotCompared":
        lines = str(error).strip().splitlines()
        return NotCompared(f"{what} ({type(error).__name__}: {lines[0] if lines else ''})")


def forward_function(subject: Subject, choose: Choose = no_rule) -> FlatFunction:
    """A traced call as a function of its arguments' arrays, without its prints. It can be differentiated."""
    traced = subject.traced
    interpreter = Interpreter(traced.jaxpr, lambda site: quiet_rule(site) or choose(site), sealed=True)
    return lambda *arguments: interpreter(*traced.values[: traced.closed], *arguments)


class Baseline:
    """A program, compiled as the user's `jit` would compile it, on the devices and the mesh of its arguments.

    Attributes:
        wrt: The positions among the `arguments` of those that are differentiated.
        has_impure_derivative: A custom derivative reads Python's state. The check `jit`, which is the first, sets it.
    """

    def __init__(self, program: Program, mesh: jax.sharding.Mesh) -> None:
        self.program, self.subject, self.mesh = program, program.subject, mesh
        traced = self.subject.traced
        refuse_mutable_arrays(self.subject)
        self.arguments = traced.values[traced.closed :]
        self.wrt = [i - traced.closed for i in self.subject.wrt]
        self.jitted = self.jit(forward_function(self.subject))
        self.results = self.jitted.run()
        self.has_impure_derivative = False

    def with_gradients(self, forward: FlatFunction) -> FlatFunction:
        """From a function that gives the call's outputs, one that gives the program's results."""

        def results(*arguments: Any) -> list[Any]:
            outs, grads = value_and_grads(forward, self.wrt)(*arguments) if self.wrt else (forward(*arguments), [])
            return self.select(outs, grads)

        return results

    def select(self, outputs: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
        """The program's results, from all outputs of the call and the gradients."""
        positions = self.program.positions
        return [*(outputs[i] for i in positions[: len(positions) - len(self.wrt)]), *gradients]

    def jit(self, forward: FlatFunction) -> Jitted:
        return Jitted(self.with_gradients(forward), self.arguments, self.mesh)

    @cached_property
    def between_runs(self) -> Mismatch | None:
        """How two runs of the compiled program differ, if it is impure and they do."""
        if not has_site(self.jitted.jaxpr, IMPURE):
            return None
        return self.unrepeatable(self.results, self.jitted.run())

    def require_repeatable(self) -> None:
        if self.between_runs:
            raise NotCompared("even two runs of the same program differ")
        if self.has_impure_derivative:
            raise NotCompared("its gradient changes each time that it is traced")

    def unrepeatable(self, first: Results, second: Results) -> Mismatch | None:
        """The difference of two runs that do the same arithmetic."""
        allowed = self._least_allowed if self._order_may_vary else 0.0
        found = gaps(first.summaries, second.summaries)
        return self._mismatch(first, second, found, np.full(len(found), allowed))

    @cached_property
    def _order_may_vary(self) -> bool:
        """Whether each run may add in another order, as an accelerator's scatters do. A second run shows it."""
        if current_device().platform == "cpu":
            return False
        if has_site(self.jitted.jaxpr, IMPURE):  # then a second run may differ for another reason
            return True
        return bool(np.any(gaps(self.results.summaries, self.jitted.run().summaries)))

    def judge(self, first: Results, second: Results, least: float = 0.0) -> WaysAgree | Mismatch:
        """Whether rounding explains the gaps between two runs. It does explain any up to `least`."""
        found = gaps(first.summaries, second.summaries)
        least = max(least, self._least_allowed)
        allowed = np.full(len(found), least)
        errors = None
        if np.any(found > allowed):  # most healthy programs get by without the 64-bit runs
            errors = np.array([gaps(run.summaries, self.program.exact) for run in (first, second)])
            # Two runs that are both as far from the truth as from each other have only rounded differently. That is
            # so for a gradient that is zero but for noise, and for Adam's update from such a gradient.
            shared = np.nan_to_num(errors.min(axis=0), posinf=0)
            allowed = np.maximum.reduce([allowed, self._allowed, MARGIN * shared])
        if mismatch := self._mismatch(first, second, found, allowed, errors):
            return mismatch
        names = self.program.names
        # Any gap at all would have passed in these, so they show nothing.
        is_noise = allowed >= 1
        is_nan = [s.has_nan and np.isnan(to_host(x)).all() for s, x in zip(first.summaries, first.arrays)]
        is_judged = ~(is_noise & (found > least)) & ~np.array(is_nan)
        worst = int(np.argmax(np.where(is_judged, found, -1)))
        return WaysAgree(
            float(found[worst]),
            float(least if is_noise[worst] else allowed[worst]),
            names[worst] if is_judged.any() else None,
            is_finite=not any(summary.nonfinite.any() for summary in first.summaries),
            noise=[names[i] for i in np.flatnonzero(~is_judged) if not is_nan[i]],
        )

    def agree_again(self, first: Results, second: Results, mismatch: Mismatch) -> bool:
        """Whether a change has removed a mismatch, and has not just pushed it under the limit."""
        verdict = self.judge(first, second, mismatch.least)
        worst = self.program.names.index(mismatch.names[0])
        left = gaps([first.summaries[worst]], [second.summaries[worst]])[0]
        return isinstance(verdict, WaysAgree) and left < mismatch.gap / MARGIN

    def is_same_formula(self, other: Jitted) -> bool:
        """Whether another program has the same results when both are run in 64 bits."""
        with jax.set_mesh(self.mesh):
            subject = trace_subject(other.function(), None, False, other.arguments, {})
        return self.equals_exact(Program(subject).exact)

    def equals_exact(self, wide: Sequence[Summary]) -> bool:
        found = gaps(wide, self.program.exact)
        # Where the true result is only noise, `_allowed` is above 1. Elsewhere, 64 bits leave no visible gap.
        return bool(np.all(np.isfinite(found) & ((found < 1e-6) | (self._allowed > 1))))

    @cached_property
    def _least_allowed(self) -> float:
        return least_allowed_error(self.program)

    @cached_property
    def _allowed(self) -> np.ndarray:
        return allowed_errors(self.program)

    def _mismatch(
        self, first: Results, second: Results, found: np.ndarray, allowed: np.ndarray, errors: np.ndarray | None = None
    ) -> Mismatch | None:
        # A NaN in one run only is never put down to rounding, however close the inputs are to the domain's edge.
        differing = np.flatnonzero((found > allowed) | np.isinf(found))
        if not differing.size:
            return None
        i = int(differing[0])  # the loss comes before its gradients, and is easier to reason about
        a, b = (as_numbers(run.arrays[i]) for run in (first, second))
        element = _farthest_entry(a, b)
        accurate = None
        if errors is not None and errors[:, i].min() < errors[:, i].max() / MARGIN:
            accurate = int(np.argmin(errors[:, i]))
        names = [self.program.names[k] for k in differing]
        values = a[element].item(), b[element].item()
        return Mismatch(names, float(found[i]), float(allowed[i]), float(allowed.min()), element, values, accurate)


def _farthest_entry(a: np.ndarray, b: np.ndarray) -> tuple[int, ...]:
    """Where two arrays differ most. An entry that is NaN in only one of them comes first."""
    with np.errstate(all="ignore"):
        distance = np.nan_to_num(np.abs(a * 1.0 - b * 1.0), nan=np.inf, posinf=np.inf)
        distance = np.where((a == b) | ((a != a) & (b != b)), -1, distance)
    return tuple(map(int, np.unravel_index(np.argmax(distance), distance.shape)))

"""Whether two programs' results agree in 64 bits, where a gap can only come from their formulas."""

from collections.abc import Collection, Sequence
from functools import cached_property

import jax.numpy as jnp
import numpy as np

from .._jax.arrays import is_inexact
from .._report.evidence.compare import OtherStructure, ResultGap
from .._verify.rounding import unit_roundoff
from .noise import STREAMS
from .rounding import least_allowed_error
from .side import ComparedSide, LiveSide
from .summary import Summary, error, gap, norm

_LEAST_NOISE = 1e-12  # sums of many terms in another order come near this
_MARGIN = 8  # a gap may be so many times what noise changes it by
_CLEARLY = 1000  # no further run with noise will explain a gap that is so many times what is allowed
_TOO_LARGE_TO_PASS = 0.01  # noise may explain such a gap, but it could as well hide a slip
_NEGLIGIBLE = 1e-13  # of the largest gradient: what is left of one that is zero in theory


class Agreement:
    """The gaps between the results that both programs have. Results are known by their positions in the candidate's.

    Args:
        left_out: Results of the candidate that the reference isn't meant to have.

    Attributes:
        theirs: For each such result, its position in the reference's.
        allowed: The relative gap of each that noise explains.
        differing: Those whose gap is larger.
    """

    def __init__(self, reference: ComparedSide, candidate: LiveSide, left_out: Collection[int] = ()) -> None:
        self.reference, self.candidate, self._left_out = reference, candidate, left_out
        positions = {key: i for i, key in enumerate(reference.keys)}
        self._by_key = {i: positions[key] for i, key in enumerate(candidate.keys) if key in positions}
        own, other = candidate.exact, reference.exact
        self.theirs = {i: k for i, k in self._by_key.items() if own[i].shape == other[k].shape}
        self.gaps = {i: gap(own[i], other[k], finely=True) for i, k in self.theirs.items()}
        self.allowed = {i: _LEAST_NOISE * own[i].is_float for i in self.theirs}
        gradients = [i for i in self.theirs if candidate.program.is_gradient(i)]
        largest = max((own[i].norm for i in gradients), default=0.0)
        for i in gradients:
            size = max(own[i].norm, other[self.theirs[i]].norm, 1e-300)
            self.allowed[i] = max(self.allowed[i], min(_NEGLIGIBLE * largest / size, 2.0))
        self._measure_noise()

    @property
    def differing(self) -> list[int]:
        return [i for i in self.theirs if self.gaps[i] > self.allowed[i]]

    def would_agree(self, results: Sequence[Summary]) -> bool:
        """Whether the reference agrees with these results of a changed candidate."""
        exact = self.reference.exact
        return all(gap(results[i], exact[k], finely=True) <= self.allowed[i] for i, k in self.theirs.items())

    def _measure_noise(self) -> None:
        reference, candidate = self.reference, self.candidate
        for stream in range(STREAMS):
            if not self.differing or (
                stream and all(self.gaps[i] > _CLEARLY * self.allowed[i] for i in self.differing)
            ):
                return
            shared = reference.constants & candidate.constants
            own, other = candidate.noise(stream, shared), reference.noise(stream, shared)
            for i, k in self.theirs.items():
                results = candidate.exact[i], reference.exact[k]
                sizes = [max(each.norm for each in results), max(norm(each.compressed) for each in results)]
                changes = [norm(change) / size for change, size in zip(own[i] - other[k], sizes) if size]
                self.allowed[i] = max(
                    [self.allowed[i], *(_MARGIN * change for change in changes if results[0].is_float)]
                )

    def structure(self) -> OtherStructure | None:
        """How the results differ in anything but their arrays' entries."""
        reference, candidate = self.reference, self.candidate
        own, other = dict(candidate.plain_results), dict(reference.plain_results)
        only_own = [name for i, name in enumerate(candidate.names) if i not in self._by_key and i not in self._left_out]
        only_other = [name for k, name in enumerate(reference.names) if k not in self._by_key.values()]
        # A Python number is the same as a scalar array.
        for names, side, plain, opposite in ((only_own, candidate, own, other), (only_other, reference, other, own)):
            for name in [name for name in names if name in opposite]:
                if (summary := side.exact[side.names.index(name)]).shape == ():
                    plain[name] = summary.scalar
                    names.remove(name)
        shapes = {
            candidate.names[i]: (reference.exact[k].shape, candidate.exact[i].shape)
            for i, k in self._by_key.items()
            if i not in self.theirs
        }
        found = OtherStructure(
            only_reference=[*only_other, *(name for name in other if name not in own)],
            only_candidate=[*only_own, *(name for name in own if name not in other)],
            shapes=shapes,
            plain={name: (other[name], own[name]) for name in own if name in other and _differ(own[name], other[name])},
        )
        return found if found.only_reference or found.only_candidate or found.shapes or found.plain else None

    def describe(self, results: Sequence[int]) -> list[ResultGap]:
        """Some results' gaps, with the largest first. A loss comes before all."""
        found = []
        for i in sorted(results, key=lambda i: (self.candidate.program.is_gradient(i), -self.gaps[i])):
            own, other = self.candidate.exact[i], self.reference.exact[self.theirs[i]]
            is_shown = own.values.size == 1 and (own.is_float or max(own.norm, other.norm) < 2**53)
            values = (own.scalar, other.scalar) if is_shown else None
            # Beside a mask's -1e30, the gap in norm is next to nothing.
            shown = self.gaps[i] if own.is_float and error(own, other) <= self.allowed[i] else error(own, other)
            found.append(ResultGap(self.candidate.names[i], shown, values, not own.is_float and not other.is_float))
        return found

    @cached_property
    def errors(self) -> dict[int, tuple[float, float]]:
        """How far its own dtypes take each result from its value in 64 bits: in the candidate, and in the reference."""
        own, other = self.candidate, self.reference
        return {
            i: (error(own.own[i], own.exact[i]), error(other.own[k], other.exact[k])) for i, k in self.theirs.items()
        }

    @property
    def is_only_in_64_bits(self) -> bool:
        """Whether the programs' own dtypes would show each gap, and yet the results agree in those."""
        least = least_allowed_error(self.candidate.program)
        if any(self.gaps[i] < least for i in self.differing):
            return False
        pairs = [(i, self.candidate.own[i], self.reference.own[self.theirs[i]]) for i in self.differing]
        return all(
            not own.has_nan and gap(own, other, finely=True) < min(least, self.gaps[i] / _CLEARLY)
            for i, own, other in pairs
        )

    @property
    def with_digits(self) -> list[int]:
        """The results but for those that are only noise, as a gradient is that is zero in theory."""
        return [i for i in self.theirs if self.allowed[i] < 1] or list(self.theirs)

    @property
    def undecided(self) -> list[int]:
        """The results with a large gap that may be noise, unless they are so small as to be zero in theory."""
        own = self.candidate.exact
        least = 1e-6 * min(max((own[i].norm for i in self.theirs), default=0.0), 1)
        return [i for i in self.theirs if _TOO_LARGE_TO_PASS < self.gaps[i] <= self.allowed[i] and own[i].norm > least]

    @cached_property
    def is_invisible(self) -> bool:
        """Whether every gap is under one rounding of float32, in a program that has no more digits than that.

        A result that updates an argument, as new weights do, is judged by the size of the update.
        """
        program = self.candidate.program
        dtypes = [aval.dtype for aval in program.opened.graph.avals if is_inexact(aval)]
        if any(jnp.finfo(dtype).bits == 64 for dtype in dtypes):
            return False
        for i in self.differing:
            own = self.candidate.exact[i]
            before = [argument for argument in program.arguments if argument.values.shape == own.values.shape]
            change = min([own.norm, *(norm(own.values - argument.values) for argument in before)])
            if not own.is_float or not self.gaps[i] * own.norm < unit_roundoff(np.float32) * change:
                return False
        return True

    @property
    def tolerance(self) -> float:
        """The relative distance up to which two entries of the programs' values count as the same."""
        usual = np.median([self.allowed[i] for i in self.differing or self.theirs])
        return float(np.clip(usual, 1e-10, 1e-3))


def _differ(a: object, b: object) -> bool:
    if isinstance(a, str) or isinstance(b, str):
        return a != b
    return not np.isclose(np.asarray(a, float), np.asarray(b, float), rtol=_LEAST_NOISE, atol=0, equal_nan=True)

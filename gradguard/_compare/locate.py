"""From results that differ to the line where the candidate leaves the reference.

The forward pass comes first: if a result that needs no derivative differs, only those are explained. Twins clear most
of the candidate, and the lines that are left are ranked. A line is the cause only if a trial confirms it:

- a small edit of it makes the results agree, or
- they agree once the reference's value is put in there, and no other line lies between that value and its twins.
"""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .._diagnose.places import place_of, vmap_levels
from .._replay.unrolled import Changes
from .._report import Chart, Frame
from .._report.evidence.compare import CommonFactor, Counterpart, EditKind, Parting, TriedEdit, ValueGap
from .agreement import Agreement
from .draws import other_draws
from .edits import Cure, find_cures
from .fingerprints import Trace, fingerprint_of
from .growth import gap_chart
from .patterns import factor_between, known_counts, mesh_axes, value_gap
from .stops import needless_stop, own_stops, with_stopped_operand
from .substitution import find_substitution, steps_before
from .summary import gap
from .suspects import HARMLESS, SuspectLine, in_order, own_stack, rank_lines
from .trials import ChangedRuns
from .twins import Twins

MAX_SUSPECTS = 5
# After a substitution: the chance of the likeliest line before it, and the factor on the chances of other lines.
_LIKELIEST, _ELSEWHERE = 0.2, 0.6
_WITNESSES = 24  # so many values after an edit are searched for one that the reference has


class PartingSearch:
    """Looks for the line, for an `agreement` with results that differ."""

    def __init__(self, agreement: Agreement) -> None:
        self._agreement, self._candidate, self._reference = agreement, agreement.candidate, agreement.reference
        self._program, self._tolerance = self._candidate.program, agreement.tolerance
        trace, other = self._candidate.trace, self._reference.trace
        derived = trace.after_backward_pass()
        differing = agreement.differing
        self._goals = [i for i in differing if trace.results[i] not in derived] or differing
        self._only_derived = all(trace.results[i] in derived for i in differing)
        equal = [i for i in agreement.theirs if i not in differing and agreement.allowed[i] < 1e-3]

        def twins(trace: Trace, other: Trace, position: dict[int, int]) -> Twins:
            slots = [[trace.results[position[i]] for i in results] for results in (equal, self._goals)]
            return Twins(trace, other, self._tolerance, *slots)

        self._twins = twins(trace, other, {i: i for i in agreement.theirs})
        self._theirs = twins(other, trace, agreement.theirs)
        # A trial must not spoil what agrees. But it can't mend a gradient along with the forward pass that it changes.
        tested = [*self._goals, *(i for i in equal if self._only_derived or trace.results[i] not in derived)]
        expected = [self._reference.exact[agreement.theirs[i]] for i in tested]
        allowed = [max(agreement.allowed[i], 1e-11) for i in tested]
        self._runs = ChangedRuns(self._candidate.run, [trace.results[i] for i in tested], expected, allowed)
        self._counts = known_counts(self._program)
        self._mark: tuple[int, str] | None = None

    @cached_property
    def factor(self) -> CommonFactor | None:
        """The factor between the programs' results, if all that differ have the same."""
        agreement = self._agreement
        pairs = [(self._candidate.exact[i], self._reference.exact[agreement.theirs[i]]) for i in agreement.differing]
        if not all(own.is_float and np.isfinite(gap(own, other)) for own, other in pairs):
            return None
        sizes = [max(other.norm, 1e-300) for _, other in pairs]
        own, other = (np.concatenate([pair[k].values / size for pair, size in zip(pairs, sizes)]) for k in (0, 1))
        return factor_between(own, other, self._tolerance, self._counts)

    def chart(self) -> Chart | None:
        return gap_chart(self._twins, self._mark)

    def find(self) -> Parting | None:
        if draws := other_draws(self._twins, self._theirs):
            suspects = in_order(self._twins, draws.steps) or rank_lines(self._twins)
            found = self._unconfirmed(suspects)
            return found and dataclasses.replace(found, is_random=True, repeats_draws=draws.repeats)
        if stop := needless_stop(self._agreement):
            frame, site = stop
            place = place_of(site, frames=tuple(site.frames[site.frames.index(frame) :]))
            return Parting(place=place, is_backward=True, edit=TriedEdit(EditKind.DROP), cures=1)
        with self._program.in_64_bits():
            found = self._by_trials()
        if found and len(self._goals) < len(self._agreement.differing):
            return dataclasses.replace(found, tested_on=[self._candidate.names[i] for i in self._goals])
        return found

    def _by_trials(self) -> Parting | None:
        twins, suspects = self._twins, rank_lines(self._twins)
        substitution, before = find_substitution(twins, self._theirs, self._runs, self._reference), []
        if substitution:
            steps = steps_before(twins, substitution)
            before = [each for each in rank_lines(twins, steps) if not all(map(self._is_harmless, each.steps))]
            suspects = _favouring(before, suspects)

        factors = [*([self.factor.factor] if self.factor else []), *self._factors_of_twins()]
        cures = find_cures(twins, self._runs, suspects, factors)
        # A stop can halve a gradient, which a factor on any later line makes up for.
        stops = self._untried_stops() if all(cure.edit.kind is EditKind.FACTOR for cure in cures) else []
        if stops:
            return self._unconfirmed(_first(stops, _first([cure.suspect for cure in cures], suspects)))
        if cures:
            return self._cured(cures, suspects)
        found = self._unconfirmed(suspects)
        if not found or not substitution:
            return found
        number = twins.producers[substitution.slot]
        (own,), (right,) = self._runs.run.evaluate([substitution.slot]), substitution.changes[number].compute([])
        value = self._value_gap(number, own, right)
        # A step that JAX has derived is never wrong itself. Its operand may be right, and yet not be the one to use.
        if [each.line for each in before] == [suspects[0].line] and number not in twins.trace.derived_steps():
            found = self._at(before[0].frames, number, value)
        if not (found.suspects and self._reference.has_whole_layers):
            counterpart = self._counterpart(self._theirs.producers.get(substitution.their_slot))
            found = dataclasses.replace(found, counterpart=counterpart)
        return dataclasses.replace(found, value=value, is_substituted=True)

    def _is_harmless(self, number: int) -> bool:
        return self._runs.run.steps[number].name in HARMLESS

    def _factors_of_twins(self) -> list[float]:
        """The first few factors by which open values are off from values of the reference."""
        twins = self._twins
        lookups = (twins.lookups.get(slot) for number in twins.open_steps for slot in twins.trace.steps[number].outs)
        return list({f"{found.factor:.9g}": found.factor for found in lookups if found and found.factor}.values())[:3]

    def _cured(self, cures: Sequence[Cure], suspects: Sequence[SuspectLine]) -> Parting:
        cure = cures[0]
        number, value, their_slot = self._witness(cure.step, cure.changes)
        frames = own_stack(
            self._twins.trace, self._twins.trace.steps[cure.step].operation, self._reference.trace.frames
        )
        # The line is right for its other callers. A constant may be an argument, and all else is this call's fault.
        if cure.edit.call in frames and cure.edit.kind is not EditKind.CONSTANT:
            frames = frames[frames.index(cure.edit.call) :]
        found = self._at(frames, cure.step, value if number == cure.step else None)
        counterpart = self._counterpart(None if their_slot is None else self._theirs.producers.get(their_slot))
        if not counterpart.frames and self._reference.has_whole_layers:
            counterpart = self._first_counterpart()
        return dataclasses.replace(
            found,
            suspects=_frames_of(_first([each.suspect for each in cures], suspects)) if len(cures) > 1 else (),
            counterpart=counterpart,
            value=value,
            edit=with_stopped_operand(self._agreement, cure.edit, self._runs.run.steps[cure.step].site),
            cures=len(cures),
        )

    def _witness(self, start: int, changes: Changes) -> tuple[int, ValueGap | None, int | None]:
        """The first step whose value an edit turns into one of the reference's: its gap, and the reference's slot."""
        trace, run = self._twins.trace, self._runs.run
        moved, numbers = set(trace.steps[start].outs), [start]
        for number in range(start + 1, len(trace.steps)):
            step = trace.steps[number]
            if not moved.isdisjoint(step.ins) and len(numbers) < _WITNESSES:
                moved.update(step.outs)
                numbers.append(number)
        numbers = [i for i in numbers if trace.steps[i].outs and trace.values[trace.steps[i].outs[0]].is_new]
        slots = [trace.steps[number].outs[0] for number in numbers]
        for number, own, right in zip(numbers, run.evaluate(slots), self._runs.values(slots, changes) or ()):
            found = self._twins.pool.look_up(fingerprint_of(right, trace.rate))
            if found.share == 1 and (value := self._value_gap(number, own, right)):
                return number, value, found.slot
        return start, None, None

    def _value_gap(self, number: int, own: Any, right: Any) -> ValueGap | None:
        trace = self._twins.trace
        stack = own_stack(trace, trace.steps[number].operation, self._reference.trace.frames)
        return value_gap(own, right, stack[0] if stack else None, self._tolerance, self._counts)

    def _counterpart(self, number: int | None) -> Counterpart:
        """Where a step of the reference is."""
        if number is None:
            return Counterpart()
        other = self._reference.trace
        frames = own_stack(other, other.steps[number].operation, self._twins.trace.frames)
        return Counterpart(frames, self._reference.module_of(number))

    def _unconfirmed(self, suspects: Sequence[SuspectLine]) -> Parting | None:
        if not suspects:
            return None
        found = self._at(suspects[0].frames, suspects[0].steps[0], None)
        return dataclasses.replace(found, suspects=_frames_of(suspects), counterpart=self._first_counterpart())

    def _first_counterpart(self) -> Counterpart:
        """The line of the reference that is likeliest to be the first which the candidate lacks."""
        theirs, trace = self._theirs, self._reference.trace
        lines = rank_lines(theirs)
        if self._reference.has_whole_layers:
            computes = lambda number: any(trace.values[slot].is_new for slot in trace.steps[number].outs)
            lines = in_order(theirs, list(filter(computes, theirs.open_steps))) or lines
        return self._counterpart(lines[0].steps[0] if lines else None)

    def _at(self, frames: Sequence[Frame], number: int, value: ValueGap | None) -> Parting:
        """A confirmed place. `value` is the gap in that step's own result, which may tell the shard."""
        step = self._runs.run.steps[number]
        self._mark = number, frames[0].place
        place = place_of(step.site, frames=tuple(frames), iterations=step.iterations)
        axes, shape = mesh_axes(self._program), getattr(step.site.eqn.outvars[0].aval, "shape", ())
        names = [axis for axis in vmap_levels(step.site) if axis in axes]
        if value and names and shape[: len(names)] == tuple(axes[name] for name in names):
            place = dataclasses.replace(place, shard=dict(zip(names, value.element)))
        return Parting(place=place, is_backward=step.site.transposed)

    def _untried_stops(self) -> list[SuspectLine]:
        """In a function that takes its own gradient no stop can be taken out, but one too many is a suspect."""
        trace, other = self._twins.trace, self._reference.trace
        counts = [sum(operation.name == "stop_gradient" for operation in each.operations) for each in (trace, other)]
        if self._program.subject.wrt or not self._only_derived or counts[0] <= counts[1]:
            return []
        stops, steps = own_stops(self._agreement), self._runs.run.steps
        numbers = [i for i in self._twins.used_steps if steps[i].name == "stop_gradient"]
        return in_order(self._twins, [i for i in numbers if not stops.keys().isdisjoint(steps[i].site.frames)])


def _favouring(before: Sequence[SuspectLine], suspects: Sequence[SuspectLine]) -> list[SuspectLine]:
    """The suspects, given that the reference's value after the lines `before` mends the results.

    The other lines aren't cleared by that: the value may make up for them, as a masked loss does for a wrong mask.
    """
    chances = {each.line: each._replace(chance=each.chance * _ELSEWHERE) for each in suspects}
    # Whatever their chances were, one of these lines is now the likeliest.
    scale = _LIKELIEST / max((each.chance for each in before), default=1.0)
    chances |= {each.line: each._replace(chance=each.chance * scale) for each in before}
    return sorted(chances.values(), key=lambda each: -each.chance)


def _first(favoured: Sequence[SuspectLine], others: Sequence[SuspectLine]) -> list[SuspectLine]:
    lines = {suspect.line for suspect in favoured}
    return [*favoured, *(suspect for suspect in others if suspect.line not in lines)]


def _frames_of(suspects: Sequence[SuspectLine]) -> list[Frame]:
    return [suspect.frames[0] for suspect in suspects[:MAX_SUSPECTS]]

"""Comparing a port with its PyTorch model.

Where the two differ for a known reason, the model is adjusted to do what the port does, and the comparison goes on. So
one report has all such reasons. Whatever is left then is searched for as between two JAX programs.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence

import jax.numpy as jnp

from .._compare.pair import FORMULAS, compare_programs, sources_around
from .._compare.patches import ArgumentPatches
from .._compare.program import Program
from .._diagnose.places import place_of
from .._diagnose.stages import Stage, Stages
from .._report import Outcome, OutcomeStatus
from .._report.evidence.compare import ResultGap
from .._report.evidence.port import ConventionDiffers, LocatedInPort, OtherConjugate, WeightFault, WeightsDiffer
from .._report.messages.compare import formulas_note
from .._report.messages.port import weights_note
from ._conventions import Found, find_conventions
from ._model import TorchModel
from ._randomness import without_randomness
from ._side import Adjustments, Port, PortAgreement
from ._statistics import other_statistics
from ._tables import with_tables_doubted
from ._weights import suspect_weights, training_faults, with_weights_put_right

WEIGHTS = "same weights"  # the name of the check


def compare_port(model: TorchModel, program: Program, stages: Stages) -> PortAgreement | None:
    """Add the findings and the checks to a report. Returns the last agreement, if the comparison got that far."""
    comparison = _PortComparison(model, program, stages)
    compare_programs(comparison.adjusted_agreement, stages)
    comparison.conclude()
    return comparison.agreement


def _agrees(port: Port, adjustments: Adjustments, program: Program) -> bool:
    agreement = port.with_program(program).compare(adjustments)
    return not agreement.differing and not agreement.undecided


class _PortComparison:
    def __init__(self, model: TorchModel, program: Program, stages: Stages) -> None:
        self._model, self._program, self._stages = model, program, stages
        self._weights_check = Outcome(WEIGHTS, OutcomeStatus.SKIPPED, "it was not reached")
        stages.report.checks.append(self._weights_check)
        self._weight_faults: list[WeightsDiffer] = []
        self._gap: ResultGap | None = None  # the worst before an adjustment that changes the formula
        self.agreement: PortAgreement | None = None

    def adjusted_agreement(self) -> PortAgreement | None:
        """Add the findings for all known reasons. None if those leave nothing further to compare."""
        stages = self._stages
        agreement = Port(self._model, self._program).compare(Adjustments())
        first_gap = agreement.describe(agreement.differing)[:1]
        draws = None
        if agreement.differing:
            agreement, draws = without_randomness(agreement)
        if agreement.differing:
            agreement, not_carried = with_weights_put_right(agreement)
            self._add_weight_fault(not_carried)
        if agreement.differing and not agreement.differing_outputs and self._complex_gradients(agreement):
            unconjugated = agreement.port.compare(dataclasses.replace(agreement.adjustments, conjugates=False))
            agreement = agreement if unconjugated.differing else unconjugated

        found: list[Found] = []
        before, tables = agreement, None
        if agreement.differing:
            with stages.attempt(Stage.PARTING):
                agreement, found = find_conventions(agreement)
        if agreement.differing:
            agreement, tables = with_tables_doubted(agreement)
        is_stuck = bool(draws and not draws.is_held and agreement.differing)
        if agreement.differing_outputs and not is_stuck:
            with stages.attempt(Stage.PARTING):
                self._add_weight_fault(suspect_weights(agreement))

        if draws:
            self._add(dataclasses.replace(draws, agree_without=not agreement.differing))
        if found:
            self._add_conventions(agreement, found, before.describe(before.differing)[0])
        if tables:
            self._add(tables)
        if found or self._weight_faults or (draws and draws.in_jax != draws.in_torch):
            self._gap = first_gap[0]
        self.agreement = agreement
        # With the port's slope for a norm at 0, PyTorch has its NaN too, and there are no digits to compare.
        has_ports_nan = found and not agreement.differing and any(each.has_nan for each in agreement.side.exact)
        return None if is_stuck or has_ports_nan else agreement

    def _add(self, evidence: LocatedInPort) -> None:
        """Add a finding, with the source around its lines."""
        sources = sources_around(evidence.counterpart.frames, evidence.place.frames if evidence.place else ())
        self._stages.add(dataclasses.replace(evidence, sources=sources))

    def _add_weight_fault(self, fault: WeightsDiffer | None) -> None:
        if fault:
            self._weight_faults.append(fault)
            self._add(fault)

    def _complex_gradients(self, agreement: PortAgreement) -> list[int]:
        subject, first = self._program.subject, len(self._program.names) - len(self._program.subject.wrt)
        is_complex = [jnp.iscomplexobj(subject.traced.values[position]) for position in subject.wrt]
        return [i for i in agreement.theirs if i >= first and is_complex[i - first]]

    def _add_conventions(self, agreement: PortAgreement, found: Sequence[Found], gap: ResultGap) -> None:
        """One finding for each line of the port and each set of conventions on it."""
        steps = agreement.candidate.run.steps
        groups: dict[object, list[Found]] = defaultdict(list)
        for each in found:
            frames = each.where.frames if each.step is None else steps[each.step].site.frames
            groups[tuple(frames[:1]), tuple(difference.convention for difference in each.differences)].append(each)

        added = []
        for group in groups.values():
            first = group[0]
            step = None if first.step is None else steps[first.step]
            place = step and place_of(step.site, iterations=step.iterations)
            evidence = ConventionDiffers(
                differences=first.differences,
                place=place,
                counterpart=first.where,
                modules=len({each.where.module for each in group}),
                has_other_values=any(each.differences != first.differences for each in group),
                gap=gap,
                others=len(groups) - 1,
                explains_all=not agreement.differing,
                sources=sources_around(first.where.frames, place.frames if place else ()),
            )
            added.append((group, step, evidence, self._stages.add(evidence)))
        if agreement.differing:
            return  # no patch could be shown to be right

        with self._stages.attempt(Stage.PROVING):
            patches, adjustments = ArgumentPatches(agreement.candidate.program), agreement.adjustments
            for group, step, evidence, update in added:
                without = adjustments.without_calls(number for each in group for number in each.calls)
                agrees = functools.partial(_agrees, agreement.port, without)
                if step and (patch := patches.find(step.site, evidence.differences, agrees)):
                    adjustments = without
                    update(dataclasses.replace(evidence, patch=patch))

    def conclude(self) -> None:
        """Add what only matters once the outputs agree, and let the checks speak of the model as the user has it."""
        agreement, report = self.agreement, self._stages.report
        if agreement is None:
            return
        if self._gap:
            formulas = next(check for check in report.checks if check.name == FORMULAS)
            formulas.status, formulas.note = OutcomeStatus.FAILED, formulas_note(self._gap, agrees=False)
        if not agreement.differing_outputs:
            for fault in training_faults(agreement):
                self._add_weight_fault(fault)
            with self._stages.attempt(Stage.FORMULAS):
                self._stages.add_all(other_statistics(agreement))
        conjugated = [i for i in self._complex_gradients(agreement) if i not in agreement.differing]
        if conjugated and agreement.adjustments.conjugates:
            self._stages.add(OtherConjugate([agreement.candidate.names[i] for i in conjugated]))

        pairing = agreement.side.pairing
        left_over = len(pairing.lone_leaves) + len(pairing.lone_tensors)
        check = self._weights_check
        pairs = [(piece.leaf, piece.tensor) for pieces in pairing.pieces for piece in pieces]
        pairs += [(leaf, tensor) for tie in pairing.ties for leaf in tie.leaves for tensor in tie.tensors]
        check.note = weights_note(len({leaf for leaf, _ in pairs}), len({tensor for _, tensor in pairs}), left_over)
        if any(fault.fault is not WeightFault.DERIVED for fault in self._weight_faults):
            check.status = OutcomeStatus.FAILED
        elif not left_over:
            check.status = OutcomeStatus.PASSED

"""Why a gradient is not the slope of the returned loss, and on which line."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..._replay.unrolled import Step
from ..._report import Frame
from ..._report.evidence.step import SlopeCause, WrongSlope
from .context import StepUnderAudit
from .factors import KnownFactors, is_close
from .gradient_paths import SCALINGS, SUMS
from .lines import derivative_call, is_collective
from .mismatch import SlopeMismatch, agree
from .recording import COPIES, REDUCTIONS, expression_of
from .train_step import Leaf
from .unknown_slopes import rule_calls

MAX_SUSPECTS = 5
_WITH_ONE_LINE = (SlopeCause.CHANGED, SlopeCause.RULE, SlopeCause.SUMMED_TWICE, SlopeCause.OVERWRITTEN)

Lines = list[Sequence[Frame]]  # each is the user's stack there, and the likeliest comes first


def explain(
    audited: StepUnderAudit, wrong: Mapping[Leaf, SlopeMismatch], others_are_right: bool, factors: KnownFactors
) -> WrongSlope:
    # Any scalar is some multiple of its slope, so a larger leaf says more.
    leaves = sorted(wrong, key=lambda leaf: wrong[leaf].gradient.size <= audited.devices)
    mismatch = wrong[leaves[0]]
    is_common = mismatch.factor and all(agree(each.gradient, mismatch.factor * each.slope) for each in wrong.values())
    factor = mismatch.factor if is_common or mismatch.gradient.size > audited.devices else None
    meaning = factors.meaning(factor, mismatch.earlier.values())

    search = _CauseSearch(audited, wrong, leaves[0], factor)
    cause, lines = search.cause(has_meaning=meaning is not None)
    by_line: dict[tuple[str, int], Sequence[Frame]] = {}
    for frames in filter(None, lines + search.lines_on_the_way()):
        by_line.setdefault((frames[0].file, frames[0].line), frames)
    lines = list(by_line.values())[:MAX_SUSPECTS]
    return WrongSlope(
        frames=lines[0] if lines else (),
        suspects=[] if cause in _WITH_ONE_LINE else [frames[0] for frames in lines],
        leaves=[leaf.name for leaf in leaves],
        loss=mismatch.truth.loss.name,
        gap=mismatch.gap,
        factor=factor,
        meaning=meaning,
        cause=cause,
        others_are_right=others_are_right,
        includes_a_rate=audited.path_of(leaves[0]).includes_a_rate,
    )


class _CauseSearch:
    """Looks at one wrong leaf's gradient, from the backward pass to the optimizer."""

    def __init__(
        self, audited: StepUnderAudit, wrong: Mapping[Leaf, SlopeMismatch], leaf: Leaf, factor: float | None
    ) -> None:
        self._audited, self._run, self._wrong, self._leaf, self._factor = audited, audited.run, wrong, leaf, factor
        self._mismatch, self._path = wrong[leaf], audited.path_of(leaf)
        steps = self._path.linear_steps(self._mismatch.slot)
        self._steps = [step for step in steps if step.name not in COPIES and step.site.frames]  # the latest first
        self._backward = self._path.backward_steps
        self._gradient_line = derivative_call(self._backward[0].site) if self._backward else ()
        self._rules = rule_calls(audited, leaf)
        loss = self._run.outputs[self._mismatch.truth.loss.output]
        self._steps_of_loss = [step for step in self._run.steps_before([loss]) if step.site.frames]

    def lines_on_the_way(self) -> Lines:
        taker = self._path.hops[self._mismatch.slot].step.site.frames
        if self._factor:
            steps = [*filter(self._scales_by_the_factor, self._steps), *self._steps]
            return [*_lines(steps), *self._rules, self._gradient_line, taker]
        sums = [step for step in self._steps if step.name not in SCALINGS]  # a scaling can't have turned the gradient
        return [*self._rules, *_lines(sums), self._gradient_line, *_lines(self._steps), taker]

    def cause(self, has_meaning: bool) -> tuple[SlopeCause, Lines]:
        mismatch = self._mismatch
        if self._factor and mismatch.right_slot is not None:
            return SlopeCause.CHANGED, _lines(
                [step for step in self._steps[::-1] if step.outs[0] > mismatch.right_slot]
            )
        if call := mismatch.truth.rule_with(
            lambda slopes: agree(mismatch.gradient, slopes.get(self._leaf, np.zeros(1)))
        ):
            return SlopeCause.RULE, [call]
        if self._factor and self._factor > 1 and (found := self._sum_over_devices()):
            return found
        if self._has_unused_runs():
            return SlopeCause.OVERWRITTEN, [self._gradient_line]
        if not self._run.depends_on(mismatch.slot, self._audited.step.parameter_inputs):
            return SlopeCause.OTHER_PARAMETERS, [self._gradient_line]
        if not has_meaning and not self._audited.loss_is_given and (lines := self._other_loss()):
            return SlopeCause.OTHER_LOSS, lines
        alike = [other.slope for other in self._wrong.values() if other.slope.shape == mismatch.slope.shape]
        if any(agree(mismatch.gradient, slope) for slope in alike):
            cuts = [step for step in self._path.linear_steps(mismatch.slot) if step.name in ("split", "slice")]
            return SlopeCause.OTHER_LEAF, _lines(cuts[::-1])
        return SlopeCause.UNTRIED_RULE if self._rules and not self._steps else SlopeCause.UNKNOWN, []

    def _sum_over_devices(self) -> tuple[SlopeCause, Lines] | None:
        is_a_sum = lambda step: is_collective(step.site) and (step.name in REDUCTIONS or step.name == "mul")
        sums = list(filter(is_a_sum, self._steps))
        if twice := list(filter(self._adds_equal_values, sums)):
            return SlopeCause.SUMMED_TWICE, _lines(twice)
        if plain := [step for step in sums if not is_collective(step.site, ["pmean"])]:
            return SlopeCause.UNKNOWN, _lines(plain)
        if twice := [step for step in self._backward if is_a_sum(step) and self._adds_equal_values(step)]:
            return SlopeCause.TRANSPOSED_SUM, _lines(twice)
        return None

    def _adds_equal_values(self, collective: Step) -> bool:
        """A sum over devices of a value that is held only once has become a product."""
        before, after = (self._run.totals[slot] for slot in (collective.ins[0], collective.outs[0]))
        return collective.name == "mul" or is_close(after.squares, before.squares * before.size / after.size)

    def _scales_by_the_factor(self, step: Step) -> bool:
        totals, gradients = self._run.totals, self._audited.paths.gradients
        if step.name not in SCALINGS or not self._factor:
            return False
        before, after = next(totals[slot] for slot in step.ins if slot in gradients), totals[step.outs[0]]
        return (
            after.signed * before.signed < 0
            if self._factor < 0
            else is_close(after.absolute, self._factor * before.absolute)
        )

    def _has_unused_runs(self) -> bool:
        """Whether the backward pass's last operation has also run for results that nothing is done with."""
        run, last = self._run, next((step for step in self._backward if step.name not in COPIES), None)
        used = {id(step) for step in run.steps_before(run.outputs)}
        return last is not None and any(
            id(step) not in used and expression_of(step) == expression_of(last) for step in run.steps
        )

    def _other_loss(self) -> Lines:
        """The lines that show the returned loss to be another one than is differentiated. Empty if none does."""
        run, parameters = self._run, self._audited.step.parameter_inputs
        made = {slot for step in self._steps_of_loss for slot in step.outs}
        is_learned = lambda step: run.is_float(step.outs[0]) and run.depends_on(step.outs[0], parameters)
        is_a_total = lambda step: (
            step.name in SUMS and run.size(step.outs[0]) <= self._audited.devices and is_learned(step)
        )

        # A term is added under the derivative, and isn't returned.
        for step in filter(is_a_total, run.steps):
            is_unreturned = step.outs[0] not in made and step.outs[0] not in run.backward
            if step.site.differentiated and is_unreturned and not made.isdisjoint(step.ins):
                return [step.site.frames, derivative_call(step.site)]

        # The returned loss is divided by a number, such as a count of tokens, and the gradient isn't.
        outside = [step for step in self._steps_of_loss if not step.site.differentiated and is_learned(step)]
        for step in outside:
            if step.name == "div" and self._factor and is_close(run.mean(step.ins[1]), self._factor):
                return [step.site.frames]

        # A term is computed outside the derivative, and is returned.
        if not (computed := [step for step in outside if step.name not in COPIES | SUMS | SCALINGS | REDUCTIONS]):
            return []
        terms = run.downstream(slot for step in computed for slot in step.outs)
        totals = [step for step in outside if is_a_total(step) and not terms.isdisjoint(step.ins)]
        return [step.site.frames[-1:] for step in [*totals[:1], computed[0]]]


def _lines(steps: Sequence[Step]) -> Lines:
    return [step.site.frames for step in steps]

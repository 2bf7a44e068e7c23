"""Why a gradient is not the slope of the returned loss, and on which line. Or why that can't be told."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._jaxpr.sites import STEPS
from ..._replay.unrolled import Step
from ..._report import Frame
from ..._report.evidence.step import FactorMeaning, SlopeCause, WrongSlope
from .context import StepUnderAudit
from .gradient_paths import SCALINGS, SUMS
from .lines import custom_call, derivative_call, is_collective
from .mismatch import MIN_GAP, SlopeMismatch, agree, factor_of
from .recording import COPIES, REDUCTIONS, expression_of
from .train_step import Leaf

MAX_RULES_TRIED = 4
_WITHOUT_ONE_LINE = (SlopeCause.OTHER_LOSS, SlopeCause.OTHER_LEAF, SlopeCause.UNKNOWN)
# A rule that differentiates a solver's result implicitly is as far from the solver's own slope as that has converged.
MIN_GAP_OF_A_RULE = 1e-2


class KnownFactors(NamedTuple):
    """The numbers that a step has a reason to multiply or divide a gradient by."""

    meanings: list[tuple[float, FactorMeaning]]

    def meaning(self, factor: float) -> FactorMeaning | None:
        for number, meaning in self.meanings:
            if any(math.isclose(each, number, rel_tol=10 * MIN_GAP) for each in (factor, 1 / factor)):
                return meaning
        return None


def known_factors(audited: StepUnderAudit, earlier: Iterable[np.ndarray], slope: np.ndarray) -> KnownFactors:
    """`earlier` has gradients from before the one in question. A factor that one of them had may be removed twice."""
    run = audited.run
    scales = [run.totals[run.inputs[leaf.input]] for leaf in audited.step.parameters]
    scales = [total.signed / total.count for total in scales if total.count in (1, audited.devices)]
    meanings = [(size, FactorMeaning.DEVICES) for size in (audited.devices, *audited.mesh_axes.values())]
    meanings += [(count, FactorMeaning.MICROBATCHES) for count in audited.microbatch_counts]
    meanings += [(scale, FactorMeaning.LOSS_SCALE) for scale in scales if scale > 1]
    meanings += [
        (factor, FactorMeaning.LOSS_SCALE) for each in earlier if (factor := factor_of(each, slope) or 0) > 1.5
    ]
    return KnownFactors([(-1, FactorMeaning.SIGN), *((number, meaning) for number, meaning in meanings if number != 1)])


def why_unknown(
    audited: StepUnderAudit, wrong: Mapping[Leaf, SlopeMismatch], right: Collection[Leaf]
) -> dict[Leaf, str]:
    """The leaves whose mismatch may well be meant, each with the reason."""
    if not wrong:
        return {}
    unknown, surrogates = {}, _Surrogates(audited)
    passes = {leaf: {id(step) for step in audited.path_of(leaf).backward_steps} for leaf in [*right, *wrong]}
    for leaf, mismatch in wrong.items():
        path = audited.path_of(leaf)
        others = [other for other in passes if other != leaf]
        leaders = [other for other in others if audited.path_of(other).handed.keys() & path.handed.keys()]
        if leaders and not audited.computes_gradient(leaf):
            unknown[leaf] = "it follows another parameter, as a target network does"
        elif mismatch.factor and mismatch.gradient.size > audited.devices:
            continue
        elif call := surrogates.call_that_affects(leaf):
            unknown[leaf] = f"the custom derivative at {call[0].place} stands in for one that is zero or is not wanted"
        elif mismatch.gap < MIN_GAP_OF_A_RULE and _rule_calls(audited, [leaf]):
            unknown[leaf] = f"a custom derivative is within {MIN_GAP_OF_A_RULE:.0%} of its function's own"
        elif _has_several_objectives(audited, leaf, passes):
            unknown[leaf] = "the step trains on several losses, and doesn't return this one by itself"
    return unknown


def _has_several_objectives(audited: StepUnderAudit, leaf: Leaf, passes: Mapping[Leaf, set[int]]) -> bool:
    """Whether another leaf's gradient comes from another `jax.grad`, as those of an actor and its critic do."""

    def calls(each: Leaf) -> set[tuple[Frame, ...]]:
        return {tuple(derivative_call(step.site)) for step in audited.path_of(each).backward_steps[-1:]}

    return any(passes[other].isdisjoint(passes[leaf]) and calls(other) != calls(leaf) for other in passes)


class _Surrogates:
    """The custom derivatives of functions that round, or that do nothing at all. Such a rule is wrong on purpose."""

    def __init__(self, audited: StepUnderAudit) -> None:
        self._audited, run = audited, audited.run
        self._forward: dict[tuple[Frame, ...], list[Step]] = {}
        for step in run.steps_before(run.outputs[loss.output] for loss in audited.step.losses):
            if step.name not in COPIES or step.name == "convert_element_type":
                if step.outs[0] not in run.backward and (call := tuple(custom_call(step.site))):
                    self._forward.setdefault(call, []).append(step)

    def call_that_affects(self, leaf: Leaf) -> Sequence[Frame]:
        run = self._audited.run
        for call, steps in self._forward.items():
            if any(run.depends_on(step.outs[0], [leaf.input]) and self._has_no_slope(step) for step in steps):
                return call
        return next((call for call in _rule_calls(self._audited, [leaf]) if call not in self._forward), ())

    def _has_no_slope(self, step: Step) -> bool:
        run = self._audited.run
        is_from_integers = step.name == "convert_element_type" and not run.is_float(step.ins[0])
        is_choice_of_constants = step.name == "select_n" and not any(run.sources[slot] for slot in step.ins[1:])
        return step.name in STEPS or (run.is_float(step.outs[0]) and (is_from_integers or is_choice_of_constants))


def _rule_calls(audited: StepUnderAudit, leaves: Iterable[Leaf]) -> list[tuple[Frame, ...]]:
    """The calls of the `custom_vjp` functions, and of the user's `custom_jvp` ones, that some gradients came through."""
    own = {tuple(custom_call(site) or site.frames) for slopes in audited.true_slopes for site in slopes.user_rules}
    sites = {id(step.site): step.site for leaf in leaves for step in audited.path_of(leaf).backward_steps}
    calls = [
        tuple(custom_call(site))
        for site in sites.values()
        if custom_call(site, only_vjp=True) or tuple(custom_call(site)) in own
    ]
    return list(dict.fromkeys(calls))


def explain(audited: StepUnderAudit, wrong: Mapping[Leaf, SlopeMismatch], right: Sequence[Leaf]) -> WrongSlope:
    # Any scalar is some multiple of its slope, so a larger leaf says more.
    leaves = sorted(wrong, key=lambda leaf: wrong[leaf].gradient.size <= audited.devices)
    first, mismatch = leaves[0], wrong[leaves[0]]
    path = audited.path_of(first)
    is_common = mismatch.factor and all(agree(each.gradient, mismatch.factor * each.slope) for each in wrong.values())
    factor = mismatch.factor if is_common or mismatch.gradient.size > audited.devices else None
    earlier = [each * mismatch.slope for each in mismatch.earlier.values()]
    meaning = known_factors(audited, earlier, mismatch.slope).meaning(factor) if factor else None

    steps = [step for step in path.linear_steps(mismatch.slot) if step.name not in COPIES and step.site.frames]
    cause, lines = _cause(audited, wrong, first, steps, factor, meaning)
    taker = path.hops[mismatch.slot].step.site.frames
    gradient_line = derivative_call(path.backward_steps[0].site) if path.backward_steps else ()
    rules = _rule_calls(audited, [first])
    if factor:
        scalings = [step for step in steps if step.name in SCALINGS and _scales_by(audited, step, factor)]
        lines += [*(step.site.frames for step in [*scalings, *steps]), *rules, taker, gradient_line]
    else:  # a line that only scales the gradient can't have turned it
        sums = [step.site.frames for step in steps if step.name not in SCALINGS]
        lines += [*rules, *sums, gradient_line, *(step.site.frames for step in steps), taker]
    by_line = {(frames[0].file, frames[0].line): frames for frames in reversed(lines) if frames}
    lines = sorted(by_line.values(), key=lines.index)
    return WrongSlope(
        frames=lines[0] if lines else (),
        suspects=[frames[0] for frames in lines[:5]] if cause in _WITHOUT_ONE_LINE else [],
        leaves=[leaf.name for leaf in leaves],
        loss=mismatch.loss.name,
        gap=mismatch.gap,
        factor=factor,
        meaning=meaning,
        cause=cause,
        others_are_right=bool(right),
        has_library_optimizer=path.has_library_optimizer,
    )


def _cause(
    audited: StepUnderAudit,
    wrong: Mapping[Leaf, SlopeMismatch],
    leaf: Leaf,
    steps: Sequence[Step],
    factor: float | None,
    meaning: FactorMeaning | None,
) -> tuple[SlopeCause, list[Sequence[Frame]]]:
    """The cause, and its likeliest lines. `steps` are those between the backward pass and the optimizer, last first."""
    mismatch, run = wrong[leaf], audited.run
    if right := [slot for slot, each in mismatch.earlier.items() if math.isclose(each, 1, rel_tol=10 * MIN_GAP)]:
        return SlopeCause.CHANGED, [
            step.site.frames for step in reversed(steps) if run.maker[step.outs[0]] > run.maker[right[0]]
        ]
    if call := _confirmed_rule(audited, leaf, mismatch):
        return SlopeCause.RULE, [call]
    backward = audited.path_of(leaf).backward_steps
    if meaning is FactorMeaning.DEVICES and factor and factor > 1:
        sums = [step for step in steps if step.name in REDUCTIONS and is_collective(step.site)]
        if twice := [step.site.frames for step in sums if _is_summed_already(audited, step)]:
            return SlopeCause.SUMMED_TWICE, twice
        if plain := [step.site.frames for step in sums if not is_collective(step.site, ["pmean"])]:
            return SlopeCause.UNKNOWN, plain
        sums = [step for step in backward if step.name in REDUCTIONS and is_collective(step.site)]
        if twice := [step.site.frames for step in sums if _is_summed_already(audited, step)]:
            return SlopeCause.TRANSPOSED_SUM, twice
    if backward and _has_unused_runs(audited, backward):
        return SlopeCause.OVERWRITTEN, [derivative_call(backward[0].site)]
    if not meaning and (lines := _other_loss(audited, mismatch)):
        return SlopeCause.OTHER_LOSS, lines
    alike = [other.slope for other in wrong.values() if other.slope.shape == mismatch.slope.shape]
    if any(agree(mismatch.gradient, slope) for slope in alike):
        cuts = [step for step in audited.path_of(leaf).linear_steps(mismatch.slot) if step.name in ("split", "slice")]
        return SlopeCause.OTHER_LEAF, [step.site.frames for step in reversed(cuts)]
    return SlopeCause.UNKNOWN, []


def _has_unused_runs(audited: StepUnderAudit, backward: Sequence[Step]) -> bool:
    """Whether the last operation of a gradient's backward pass has also run for results that nothing is done with."""
    run = audited.run
    last = next((step for step in backward if step.name not in COPIES), backward[0])
    used = {id(step) for step in run.steps_before(run.outputs)}
    return any(id(step) not in used for step in run.steps if expression_of(step) == expression_of(last))


def _confirmed_rule(audited: StepUnderAudit, leaf: Leaf, mismatch: SlopeMismatch) -> Sequence[Frame]:
    """The call of a custom derivative with which the loss has just the gradient that the step has."""
    true_slopes = audited.true_slopes[audited.step.losses.index(mismatch.loss)]
    by_call: dict[tuple[Frame, ...], list] = {}
    for site in true_slopes.user_rules:
        by_call.setdefault(tuple(custom_call(site) or site.frames), []).append(site)
    for call, sites in list(by_call.items())[:MAX_RULES_TRIED]:
        slopes = audited.tied(true_slopes.of_parameters(true_slopes.computed_outside, trusted=sites))
        if leaf in slopes and agree(mismatch.gradient, slopes[leaf]):
            return call
    return ()


def _is_summed_already(audited: StepUnderAudit, collective: Step) -> bool:
    """Whether a sum over devices gets the same value from each."""
    before, after = (audited.run.totals[slot] for slot in (collective.ins[0], collective.outs[0]))
    return math.isclose(after.squares, before.squares * before.count / after.count, rel_tol=MIN_GAP)


def _scales_by(audited: StepUnderAudit, step: Step, factor: float) -> bool:
    totals = audited.run.totals
    before = max((totals[slot] for slot in step.ins if slot in audited.paths.gradients), key=lambda each: each.count)
    if factor < 0:
        return totals[step.outs[0]].signed * before.signed < 0
    return math.isclose(totals[step.outs[0]].absolute, factor * before.absolute, rel_tol=10 * MIN_GAP)


def _other_loss(audited: StepUnderAudit, mismatch: SlopeMismatch) -> list[Sequence[Frame]]:
    """The lines that show the returned loss to be another one than is differentiated. Empty if none does."""
    run, parameters = audited.run, [leaf.input for leaf in audited.step.parameters]
    returned = [step for step in run.steps_before([run.outputs[mismatch.loss.output]]) if step.site.frames]
    made = {slot for step in returned for slot in step.outs}
    is_learned = lambda slot: run.is_float(slot) and run.depends_on(slot, parameters)
    is_a_total = lambda step: (
        step.name in SUMS and run.size(step.outs[0]) <= audited.devices and is_learned(step.outs[0])
    )

    # A term is added under the derivative, and isn't returned.
    for step in run.steps:
        if step.site.differentiated and is_a_total(step) and step.outs[0] not in made | run.backward:
            if not made.isdisjoint(step.ins):
                return [step.site.frames, derivative_call(step.site)]

    # A term is computed outside the derivative, and is returned.
    is_linear = lambda step: step.name in COPIES | SUMS | SCALINGS | REDUCTIONS
    outside = [step for step in returned if not step.site.differentiated and is_learned(step.outs[0])]
    if not (computed := [step for step in outside if not is_linear(step)]):
        return []
    terms = run.downstream(slot for step in computed for slot in step.outs)
    totals = [step for step in outside if is_a_total(step) and not terms.isdisjoint(step.ins)]
    return [step.site.frames[-1:] for step in [*totals[:1], computed[0]]]

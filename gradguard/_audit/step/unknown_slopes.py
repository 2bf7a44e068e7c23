"""The cases in which a gradient is not the slope of the returned loss, and is very likely not meant to be."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from functools import cache

import jax
import numpy as np

from ..._jaxpr.sites import STEPS
from ..._replay.unrolled import LINK, Step
from ..._report import Frame
from .context import StepUnderAudit
from .factors import is_close
from .lines import custom_call, derivative_call
from .mismatch import SlopeMismatch, agree
from .recording import COPIES
from .train_step import Leaf

# A rule that differentiates a solver's result implicitly is as far from the solver's own slope as that has converged.
MIN_GAP_OF_A_RULE = 1e-3


def why_unknown(
    audited: StepUnderAudit,
    wrong: Mapping[Leaf, SlopeMismatch],
    right: Mapping[Leaf, tuple[int, np.ndarray]],
    trained: Sequence[Leaf],
) -> dict[Leaf, str]:
    """Those of the `wrong` leaves of which nothing is to be claimed, each with the reason."""
    unknown, surrogates, path_of = {}, _Surrogates(audited), audited.path_of
    passes = {leaf: {id(step) for step in path_of(leaf).backward_steps} for leaf in trained if path_of(leaf).handed}
    calls = {leaf: [derivative_call(step.site) for step in path_of(leaf).backward_steps[-1:]] for leaf in passes}
    is_truncated = cache(lambda: _carries_between_gradients(audited))
    for leaf, mismatch in wrong.items():
        others = [other for other in passes if other != leaf]
        sharing = [other for other in others if path_of(other).handed.keys() & path_of(leaf).handed.keys()]
        slopes = [
            right[other][1] for other in sharing if other in right and right[other][1].shape == mismatch.slope.shape
        ]
        is_momentum = mismatch.factor and any(agree(mismatch.gradient, slope) for slope in slopes)
        if is_momentum or (sharing and not audited.computes_gradient(leaf)):
            unknown[leaf] = "it follows another parameter, as a target network or a momentum does"
        elif audited.has_pmap_of_one_process and _is_process_count(mismatch.factor):
            unknown[leaf] = "it is off by the number of processes, which the step may allow for"
        elif mismatch.factor and mismatch.gradient.size > audited.devices:
            continue
        elif call := surrogates.call_that_affects(leaf):
            unknown[leaf] = f"the custom derivative at {call[0].place} stands in for one that is zero or is not wanted"
        elif mismatch.gap < MIN_GAP_OF_A_RULE and rule_calls(audited, leaf):
            unknown[leaf] = f"a custom derivative is within {MIN_GAP_OF_A_RULE:.1%} of its function's own"
        elif any(passes[other].isdisjoint(passes[leaf]) and calls[other] != calls[leaf] for other in others):
            # Another leaf's gradient comes from another `jax.grad`, as those of an actor and its critic do.
            unknown[leaf] = "the step trains on several losses, and doesn't return this one by itself"
        elif is_truncated():
            unknown[leaf] = "a result of one jax.grad goes into the next. If it is cut off there, add a stop_gradient"
        elif len(audited.true_slopes) > 1:
            unknown[leaf] = (
                "it is the slope of none of the returned losses, nor of their sum. Return the one that is "
                'differentiated as "loss"'
            )
    return unknown


def _carries_between_gradients(audited: StepUnderAudit) -> bool:
    """Whether a forward pass starts from a result of the one before, as in truncated backpropagation through time."""
    run, parameters, data = audited.run, audited.step.parameter_inputs, audited.step.data_inputs
    backward = sorted(run.backward)

    def is_from_an_earlier_pass(slot: int, reader: Step) -> bool:
        while (maker := run.made_by(slot)) and maker.name == LINK:
            slot = maker.ins[0]
        is_earlier = bisect(backward, slot) < bisect(backward, reader.outs[0] - 1)
        is_learned = run.depends_on(slot, parameters) and run.depends_on(slot, data)
        return maker is not None and maker.site.differentiated and is_earlier and is_learned

    forward = run.steps_before(audited.loss_slots)
    return any(is_from_an_earlier_pass(slot, each) for each in forward if each.site.differentiated for slot in each.ins)


def _is_process_count(factor: float | None) -> bool:
    return factor is not None and is_close(max(factor, 1 / factor), jax.process_count())


def rule_calls(audited: StepUnderAudit, leaf: Leaf) -> list[tuple[Frame, ...]]:
    """The calls that a gradient came through, of `custom_vjp` functions and of the user's own `custom_jvp` ones."""
    own = {call for truth in audited.true_slopes for call in truth.user_rules}
    sites = {id(step.site): step.site for step in audited.path_of(leaf).backward_steps}
    calls = {tuple(custom_call(site)): site for site in sites.values()}
    return [call for call, site in calls.items() if call in own or custom_call(site, only_vjp=True)]


class _Surrogates:
    """The custom derivatives of functions that round, or that do nothing at all. Such a rule is wrong on purpose."""

    def __init__(self, audited: StepUnderAudit) -> None:
        self._audited, run = audited, audited.run
        self._forward: dict[tuple[Frame, ...], list[Step]] = {}
        for step in run.steps_before(audited.loss_slots):
            computes = step.name not in COPIES or step.name == "convert_element_type"
            if computes and step.outs[0] not in run.backward and (call := tuple(custom_call(step.site))):
                self._forward.setdefault(call, []).append(step)

    def call_that_affects(self, leaf: Leaf) -> Sequence[Frame]:
        run = self._audited.run
        for call, steps in self._forward.items():
            if any(run.depends_on(step.outs[0], [leaf.input]) and self._has_no_slope(step) for step in steps):
                return call
        return next((call for call in rule_calls(self._audited, leaf) if call not in self._forward), ())

    def _has_no_slope(self, step: Step) -> bool:
        run = self._audited.run
        is_from_integers = step.name == "convert_element_type" and not run.is_float(step.ins[0])
        is_choice_of_constants = step.name == "select_n" and not any(run.sources[slot] for slot in step.ins[1:])
        return step.name in STEPS or (run.is_float(step.outs[0]) and (is_from_integers or is_choice_of_constants))

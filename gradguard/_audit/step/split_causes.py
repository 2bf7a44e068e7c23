"""Finds the operation that makes a step depend on how its examples are grouped, from a run before and after a shuffle.

A value for each example only changes places in a shuffle. A sum over one group changes, but the total of all groups'
sums doesn't. The first operation whose results change even in total has used a group's own statistic.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from ..._diagnose.places import place_of, vmap_levels
from ..._replay.unrolled import Step
from ..._report.evidence.step import GroupEffect, SplitMatters
from .gradient_paths import SUMS
from .recording import COPIES, REDUCTIONS, RecordedRun, Totals, expression_of

_GUARDS_AGAINST_ZERO = ("max", "clamp", "eq", "gt", "select_n")


class Shuffle:
    """A run, with its slots' totals `before` and `after` a shuffle. `parameters` are positions among its inputs."""

    def __init__(
        self, run: RecordedRun, before: Sequence[Totals], after: Sequence[Totals], parameters: Sequence[int]
    ) -> None:
        self._run, self._before, self._after, self._parameters = run, before, after, parameters
        self._runs_of: dict[object, list[Step]] = defaultdict(list)
        for step in run.steps:
            self._runs_of[expression_of(step)].append(step)
        self._changed = {slot for steps in self._runs_of.values() for slot in self._changed_in_total(steps)}

    def _changed_in_total(self, steps: Sequence[Step]) -> list[int]:
        slots = [slot for step in steps for slot in step.outs]
        old, new = Totals(), Totals()
        for slot in slots:
            old, new = old.plus(self._before[slot]), new.plus(self._after[slot])
        # A sum that is 0 by construction, as that of a normalised value is, shows nothing.
        may_be_a_sum = (steps[0].name == "mul" or self._is_linear(steps[0])) and not old.has_same_sum(Totals())
        return [] if old.has_same_entries(new) or (may_be_a_sum and old.has_same_sum(new)) else slots

    def _is_linear(self, step: Step) -> bool:
        """Whether an operation is linear in those of its operands that the shuffle changes."""
        if step.name in COPIES | SUMS | REDUCTIONS or step.name == "neg":
            return True
        pairs = [(self._before[slot], self._after[slot]) for slot in step.ins]
        is_fixed = [old == new or (old.size == 1 and old.has_same_sum(new)) for old, new in pairs]
        return is_fixed[1] if step.name == "div" else step.name in ("mul", "dot_general") and any(is_fixed)

    def _counts(self, division: Step) -> list[float]:
        divisors = self._run.values(step.ins[-1] for step in self._runs_of[expression_of(division)])
        return np.concatenate([np.ravel(x) for x in divisors.values()]).tolist()

    def _divides_by_a_count(self, step: Step, first: Step) -> bool:
        """Whether a step divides by a number that isn't learned, which the `first` suspect may keep from being 0."""
        is_division = step.name == "div" or (step.name == "integer_pow" and step.site.eqn.params["y"] == -1)
        if not is_division or self._run.depends_on(step.ins[-1], self._parameters):
            return False
        is_guarded = first.name in _GUARDS_AGAINST_ZERO and step.ins[-1] in self._run.downstream(first.outs)
        return (step is first or is_guarded) and len(set(self._counts(step))) > 1

    def explain(self, results: Collection[int], loss_gap: float, gradient_gap: float) -> SplitMatters | None:
        """None if no operation is found that is applied to groups of examples."""
        run, changed = self._run, self._changed
        suspects = []
        for step in reversed(list(run.steps_before(changed.intersection(results), changed.__contains__))):
            # Two linear operations count if they are the first to change anything: a division of groups that have
            # different sizes, and a choice of examples by their position, such as the labels of a contrastive loss.
            is_first = step.name in ("div", "gather") and changed.isdisjoint(step.ins)
            may_be_guilty = step.outs[0] not in run.backward or self._divides_by_a_count(step, step)
            if may_be_guilty and (is_first or not self._is_linear(step)):
                suspects.append(step)
        if not suspects:
            return None
        guilty, effect, counts = suspects[0], GroupEffect.STATISTIC, []
        if division := next((step for step in suspects[:3] if self._divides_by_a_count(step, guilty)), None):
            guilty, effect, counts = division, GroupEffect.COUNT, self._counts(division)
        elif guilty.outs[0] in run.from_gradient and guilty.outs[0] not in run.backward:
            effect = GroupEffect.GRADIENT

        levels = vmap_levels(guilty.site)
        groups = ["devices"] * any(levels)
        if None in levels or len(self._runs_of[expression_of(guilty)]) > 1 or (counts and not groups):
            groups.append("microbatches")
        return SplitMatters(place_of(guilty.site), effect, loss_gap, gradient_gap, groups, counts) if groups else None

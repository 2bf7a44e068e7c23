"""The check `loss_slope`: the gradient that each parameter's optimizer gets is the slope of a returned loss.

What a step does to a right gradient on purpose is no fault: clipping it, masking it, adding a weight's decay. This file
decides which leaves are wrong. `slope_causes.py` then finds why.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from ..._report.evidence.place import Evidence
from ..._report.phrases import listed
from ..running import Checked
from ..setup import CheckSkipped
from .context import StepUnderAudit
from .factors import KnownFactors, is_close, returned_counts, slope_of_reporting
from .gradient_paths import SCALINGS, SUMS
from .mismatch import SlopeMismatch, agree, factor_of
from .recording import COPIES
from .slope_causes import explain
from .train_step import Leaf, Loss
from .true_slopes import TrueSlopes
from .unknown_slopes import why_unknown
from .updates import gradients_kept, gradients_of_zero, steps_uphill

MAX_CANDIDATES = 8  # of the gradients on one leaf's path, so many are compared with its slope
IN_PARTS = "no single gradient could be followed into the update, as when each microbatch's is clipped by itself"
AT_CHANGED_PARAMETERS = "a gradient is taken after the step has changed the parameter. Audit a step that updates once"

Gradients = dict[int, np.ndarray]  # by slot, each in the layout of its leaf


def loss_slope(audited: StepUnderAudit) -> Checked:
    audited.require_equal_replicas()
    if not audited.run.backward:
        raise CheckSkipped("the step takes no gradient with jax.grad or jax.vjp")
    return _SlopeCheck(audited).result()


class _SlopeCheck:
    def __init__(self, audited: StepUnderAudit) -> None:
        self._audited, self._run, self._factors = audited, audited.run, KnownFactors(audited)
        self._right: dict[Leaf, tuple[int, np.ndarray]] = {}  # with the slot that has its slope, and that slope
        self._remarks: dict[str, list[Leaf]] = defaultdict(list)
        self._unchecked: dict[str, list[Leaf]] = defaultdict(list)

    def result(self) -> Checked:
        audited = self._audited
        with_slope = [leaf for leaf in audited.step.parameters if audited.has_slope(leaf)]
        trained = [leaf for leaf in with_slope if audited.path_of(leaf).hops]
        untrained = [leaf for leaf in with_slope if leaf not in trained]
        leaves = [leaf for leaf in trained if self._can_be_checked(leaf)]
        for leaf in audited.step.parameters:
            if leaf not in with_slope and audited.path_of(leaf).handed and leaf in audited.first_steps.moved:
                self._unchecked["the returned loss has no slope there that is finite and isn't zero"].append(leaf)
        found: list[Evidence] = [*gradients_kept(audited, leaves)]
        if wrong := self._mismatches(leaves):
            for leaf, reason in why_unknown(audited, wrong, self._right, trained).items():
                self._unchecked[reason].append(leaf)
                del wrong[leaf]
        if wrong and not found:
            found.append(explain(audited, wrong, bool(self._right), self._factors))
        found += gradients_of_zero(audited, untrained)
        found = found or [*steps_uphill(audited, self._right)]

        if not self._right and not found:
            raise CheckSkipped(
                next(iter(self._unchecked), "the step trains no parameter that the returned loss depends on")
            )
        names = lambda leaves: listed([leaf.name for leaf in dict.fromkeys(leaves)])
        notes = [f"right for {len(self._right)} of the {len(with_slope)} leaves that the loss has a slope for"]
        if untrained:
            notes.append(f"No gradient goes into {names(untrained)}")
        notes += [f"For {names(leaves)}, {remark}" for remark, leaves in self._remarks.items()]
        notes += [f"Not checked for {names(leaves)}: {reason}" for reason, leaves in self._unchecked.items()]
        return Checked(found, ". ".join(notes))

    def _can_be_checked(self, leaf: Leaf) -> bool:
        if _is_differentiated_after_a_change(self._audited, leaf):
            self._unchecked[AT_CHANGED_PARAMETERS].append(leaf)
        elif not self._audited.path_of(leaf).handed:
            self._unchecked[IN_PARTS].append(leaf)
        elif not self._truths_for(leaf):
            self._unchecked["what is returned is computed from the gradient. Pick the loss with loss="].append(leaf)
        else:
            return True
        return False

    def _truths_for(self, leaf: Leaf) -> list[TrueSlopes]:
        """The losses that depend on a leaf, but for those that are computed from its gradient, as a norm is."""
        truths = [each for each in self._audited.true_slopes if leaf in each.slopes]
        handed = self._audited.path_of(leaf).handed
        return [each for each in truths if self._before_loss[each.loss].isdisjoint(handed)]

    @cached_property
    def _before_loss(self) -> dict[Loss, set[int]]:
        run = self._run
        before = lambda loss: {slot for step in run.steps_before([run.outputs[loss.output]]) for slot in step.ins}
        return {loss: before(loss) for loss in self._audited.step.losses}

    def _in_layout(self, slots: Mapping[Leaf, Iterable[int]]) -> dict[Leaf, Gradients]:
        run, routes = self._run, {}
        for leaf, own in slots.items():
            path = self._audited.path_of(leaf)
            routes[leaf] = {slot: path.route(slot) for slot in itertools.islice(own, MAX_CANDIDATES)}
        every = [(slot, route) for own in routes.values() for slot, route in own.items()]
        values = run.values(each for slot, route in every for each in [slot, *run.other_operands(route)])
        return {
            leaf: {slot: run.carried(values[slot], route, values) for slot, route in own.items()}
            for leaf, own in routes.items()
        }

    def _mismatches(self, leaves: Sequence[Leaf]) -> dict[Leaf, SlopeMismatch]:
        """Note the leaves that get the slope of one of the losses, and return how the others miss the nearest."""
        audited, path_of = self._audited, self._audited.path_of
        audited.keep_gradients()
        handed = self._in_layout({leaf: self._slots_to_judge(leaf) for leaf in leaves})
        for leaf, truth in itertools.product(leaves, audited.true_slopes):
            self._accept(leaf, handed[leaf], truth.slopes.get(leaf))
        # Only now are the values before and after those needed, which takes another run of the model.
        doubtful = [leaf for leaf in leaves if leaf not in self._right]
        chain = lambda leaf, neighbours: dict.fromkeys(itertools.chain(*map(neighbours, path_of(leaf).handed)))
        later = self._in_layout({leaf: chain(leaf, path_of(leaf).after) for leaf in doubtful})
        earlier = self._in_layout({leaf: chain(leaf, path_of(leaf).before) for leaf in doubtful})

        wrong = {}
        for leaf in doubtful:
            truths = self._truths_for(leaf)
            if not any(
                self._is_as_meant(leaf, handed[leaf], later[leaf], earlier[leaf], each.slopes[leaf], each.loss)
                for each in truths
            ):
                wrong[leaf] = self._mismatch(leaf, handed[leaf], earlier[leaf], truths)
        for leaf in wrong:  # the losses that are returned may be the terms of the one that is differentiated
            self._accept(leaf, handed[leaf], np.sum([each.slopes[leaf] for each in self._truths_for(leaf)], axis=0))
        for truth in audited.true_slopes if wrong else ():
            for slopes in truth.other_readings():
                for leaf in filter(slopes.__contains__, wrong):
                    self._is_as_meant(leaf, handed[leaf], later[leaf], earlier[leaf], slopes[leaf], truth.loss)
        wrong = {leaf: mismatch for leaf, mismatch in wrong.items() if mismatch and leaf not in self._right}
        return self._without_own_rates(wrong)

    def _slots_to_judge(self, leaf: Leaf) -> Iterable[int]:
        """The handed gradients. But if those are added to the bare parameter before an optimizer, then the sum."""
        path, run = self._audited.path_of(leaf), self._run
        takers = [step for step in path.handed.values() if step.name == "add"]
        starts_from_the_leaf = any(
            run.copied_from(slot) == run.inputs[leaf.input] for step in takers for slot in step.ins
        )
        return (
            path.entries
            if starts_from_the_leaf and path.entries and path.entries[0] not in path.handed
            else path.handed
        )

    def _accept(self, leaf: Leaf, gradients: Gradients, slope: np.ndarray | None) -> bool:
        for slot, gradient in gradients.items():
            if slope is not None and agree(gradient, slope):
                self._right[leaf] = slot, slope
                return True
        return False

    def _is_as_meant(
        self, leaf: Leaf, handed: Gradients, later: Gradients, earlier: Gradients, slope: np.ndarray, loss: Loss
    ) -> bool:
        """Whether a gradient is right, or differs from the slope in one of the ways that are common and deliberate."""
        path = self._audited.path_of(leaf)
        if self._accept(leaf, handed | later | (earlier if path.includes_a_rate else {}), slope):
            return True
        weights = np.asarray(self._audited.inputs[leaf.input], slope.dtype)
        penalties = (weights, np.sign(weights)) if np.unique(weights).size > 2 else ()
        twin = next((each for each, value in earlier.items() if agree(value, slope)), None)
        for slot, gradient in (handed | (earlier if path.includes_a_rate else {})).items():
            factor = factor_of(gradient, slope)
            if factor is None and twin is not None and path.comes_only_from(twin, slot):
                slot, remark = twin, "the step masks or projects the right gradient"
            elif any(0 < (factor_of(gradient - slope, penalty) or 0) < 1 - 1e-6 for penalty in penalties):
                remark = "the gradient includes a penalty on the weights, and the returned loss doesn't"
            elif factor and any(is_close(count * factor, 1) for count in returned_counts(self._audited)):
                remark = "the loss is returned as a sum, with the count that the step divides it by"
            elif factor and is_close(factor * (slope_of_reporting(self._audited, loss) or 0), 1):
                remark = "what is returned is a function of the loss that is differentiated"
            else:
                continue
            self._right[leaf] = slot, slope
            self._remarks[remark].append(leaf)
            return True
        return False

    def _mismatch(
        self, leaf: Leaf, handed: Gradients, earlier: Gradients, truths: Sequence[TrueSlopes]
    ) -> SlopeMismatch | None:
        slot, gradient = next(iter(handed.items()))
        if self._audited.path_of(leaf).includes_a_rate:
            slot, gradient = self._before_the_rate(handed | earlier, truths[0].slopes[leaf])
        elif not all(agree(other, gradient) for other in handed.values()):
            self._unchecked[IN_PARTS].append(leaf)
            return None
        mismatches = [SlopeMismatch.of(slot, gradient, truth, truth.slopes[leaf], earlier) for truth in truths]
        return min(mismatches, key=lambda each: (each.factor is None, each.gap))

    def _before_the_rate(self, gradients: Gradients, slope: np.ndarray) -> tuple[int, np.ndarray]:
        """In `w - 0.1 * g`, a learning rate can't be told from a slip. It is taken to be any factor with no meaning."""
        for slot, gradient in gradients.items():
            step = self._run.made_by(slot)
            is_scaled = step and step.name in SCALINGS | COPIES and slot not in self._run.backward
            if not is_scaled or self._factors.meaning(factor_of(gradient, slope)):
                return slot, gradient
        return list(gradients.items())[-1]

    def _without_own_rates(self, wrong: dict[Leaf, SlopeMismatch]) -> dict[Leaf, SlopeMismatch]:
        """Accept the leaves whose right gradient is scaled by a number of their own, or before it is added to a sum."""
        factors = {round(each.factor or 0, 6) for each in wrong.values()}
        for leaf, mismatch in list(wrong.items()):
            taker = self._audited.path_of(leaf).hops[mismatch.slot].step
            is_own = (
                self._right
                or len(factors) > 1
                or (taker.name == "add" and taker.outs[0] not in self._audited.paths.optimized)
            )
            if (
                is_own
                and mismatch.factor
                and mismatch.right_slot is not None
                and not self._factors.meaning(mismatch.factor, mismatch.earlier.values())
            ):
                self._right[leaf] = mismatch.right_slot, mismatch.slope
                self._remarks["the step scales the right gradient"].append(leaf)
                del wrong[leaf]
        return wrong


def _is_differentiated_after_a_change(audited: StepUnderAudit, leaf: Leaf) -> bool:
    """Whether a gradient is added to a parameter before its last gradient is taken."""
    run, changed, queue = audited.run, [], [audited.run.inputs[leaf.input]]
    while queue:
        for step in run.readers.get(slot := queue.pop(), ()):
            if not step.outs or step.outs[0] in run.backward or step.site.differentiated:
                continue
            if step.name in SUMS and step.outs[0] in run.from_gradient:
                changed.append(step.outs[0])
            elif step.name in COPIES and step.ins[0] == slot:
                queue.extend(step.outs)
    if not changed or min(changed) > max(run.backward):
        return False
    reached = run.downstream(changed)
    return any(step.outs[0] in reached for step in audited.path_of(leaf).backward_steps)

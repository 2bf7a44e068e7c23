"""The check `loss_slope`: the gradient that each parameter's optimizer gets is the slope of a returned loss.

What a step does to a right gradient on purpose is no fault: clipping it, masking it, adding a weight's decay. This file
decides which leaves are wrong. `slope_causes.py` then finds why.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._compare.summary import norm
from ..._replay.bounded import Runaway
from ..._report.evidence.place import Evidence
from ..._report.evidence.step import GradientKept, StepsUphill
from ..._report.phrases import listed
from ..running import Checked
from ..setup import CheckSkipped
from .context import StepUnderAudit
from .gradient_paths import SCALINGS, SUMS
from .mismatch import SlopeMismatch, agree, factor_of
from .recording import COPIES, RecordedRun
from .slope_causes import explain, known_factors, why_unknown
from .train_step import Leaf

MAX_CANDIDATES = 8  # of the gradients on one leaf's path, so many are compared with its slope
UPHILL_COSINE = 0.3  # Lion's signs still have a cosine of 0.8 with a normal gradient, and Muon's updates one above 0.5


class _Received(NamedTuple):
    """The gradients on a leaf's path, by slot, each in the leaf's own layout.

    Attributes:
        handed: Those that are handed over.
        later: What the optimizer itself first scales them to.
        earlier: Those that they were computed from.
    """

    handed: dict[int, np.ndarray]
    later: dict[int, np.ndarray]
    earlier: dict[int, np.ndarray]


def loss_slope(audited: StepUnderAudit) -> Checked:
    audited.require_equal_replicas()
    if not audited.run.backward:
        raise CheckSkipped("the step takes no gradient with jax.grad or jax.vjp")
    return _SlopeCheck(audited).result()


class _SlopeCheck:
    def __init__(self, audited: StepUnderAudit) -> None:
        self._audited, self._run = audited, audited.run
        self._right: dict[Leaf, tuple[int, np.ndarray]] = {}  # with the slot that has its slope, and that slope
        self._remarks: dict[str, list[Leaf]] = defaultdict(list)
        self._unchecked: dict[str, list[Leaf]] = defaultdict(list)

    def result(self) -> Checked:
        audited = self._audited
        leaves = [leaf for leaf in audited.step.parameters if any(leaf in slopes for slopes in audited.slopes)]
        leaves = [leaf for leaf in leaves if self._is_handed_a_gradient(leaf)]
        received = self._received(leaves)
        wrong = self._judge(received, audited.slopes)
        for other_slopes in audited.other_slopes() if wrong else ():
            still_wrong = self._judge({leaf: received[leaf] for leaf in wrong}, other_slopes)
            if not (wrong := {leaf: wrong[leaf] for leaf in wrong if leaf not in self._right or leaf in still_wrong}):
                break
        for leaf, reason in why_unknown(audited, wrong, self._right).items():
            self._unchecked[reason].append(leaf)
            del wrong[leaf]

        found: list[Evidence] = [*self._kept_gradients(leaves)]
        if wrong and not found:
            found.append(explain(audited, wrong, list(self._right)))
        found += self._uphill()
        notes = [f"{_names(leaves)}: {remark}" for remark, leaves in self._remarks.items()]
        notes += [f"Not checked for {_names(leaves)}: {reason}" for reason, leaves in self._unchecked.items()]
        if not self._right and not found:
            raise CheckSkipped(next(iter(self._unchecked), "no parameter gets a gradient that a returned loss has"))
        return Checked(found, ". ".join([f"right for {len(self._right)} parameters", *notes]))

    def _is_handed_a_gradient(self, leaf: Leaf) -> bool:
        audited, path = self._audited, self._audited.path_of(leaf)
        if path.end not in self._run.from_gradient or not any(self._run.is_float(slot) for slot in path.hops):
            return False  # it isn't trained, which `frozen_leaves` looks into
        if _is_read_after_a_change(audited, leaf):
            self._unchecked["the step goes on to use the parameter after it has changed it"].append(leaf)
        elif not path.handed:
            self._unchecked["parts of the gradient are clipped or otherwise changed before they are summed"].append(
                leaf
            )
        else:
            return True
        return False

    def _received(self, leaves: Sequence[Leaf]) -> dict[Leaf, _Received]:
        run, slots = self._run, {}
        for leaf in leaves:
            path = self._audited.path_of(leaf)
            groups = path.handed, _joined(map(path.after, path.handed)), _joined(map(path.before, path.handed))
            slots[leaf] = [list(itertools.islice(group, MAX_CANDIDATES)) for group in groups]
        routes = {
            (leaf, slot): self._audited.path_of(leaf).route(slot) for leaf in leaves for slot in _joined(slots[leaf])
        }
        values = run.values([*(slot for _, slot in routes), *_joined(map(run.other_operands, routes.values()))])
        in_layout = lambda leaf, group: {slot: run.carried(values[slot], routes[leaf, slot], values) for slot in group}
        return {leaf: _Received(*(in_layout(leaf, group) for group in slots[leaf])) for leaf in leaves}

    def _judge(
        self, received: dict[Leaf, _Received], slopes: Sequence[dict[Leaf, np.ndarray]]
    ) -> dict[Leaf, SlopeMismatch]:
        """Note the leaves that get the slope of one of the losses, and return how the others miss the nearest."""
        wrong = {}
        for leaf, gradients in received.items():
            options = [(loss, each[leaf]) for loss, each in zip(self._audited.step.losses, slopes) if leaf in each]
            if not options or any(self._is_right(leaf, gradients, slope) for _, slope in options):
                continue
            slot, gradient = next(iter(gradients.handed.items()))
            if not gradient.any():
                continue  # a mask has frozen it, which `frozen_leaves` looks into
            if not self._audited.path_of(leaf).has_library_optimizer:
                slot, gradient = self._before_learning_rate(leaf, gradients, options[0][1])
            elif not all(agree(other, gradient) for other in gradients.handed.values()):
                self._unchecked["parts of the gradient are clipped or otherwise changed before they are summed"].append(
                    leaf
                )
                continue
            mismatches = [SlopeMismatch.of(slot, gradient, loss, slope, gradients.earlier) for loss, slope in options]
            wrong[leaf] = min(mismatches, key=lambda each: (each.factor is None, each.gap))
        return wrong

    def _is_right(self, leaf: Leaf, gradients: _Received, slope: np.ndarray) -> bool:
        audited = self._audited
        candidates = gradients.handed | gradients.later | gradients.earlier
        twin = next((slot for slot, gradient in candidates.items() if agree(gradient, slope)), None)
        handed, gradient = next(iter(gradients.handed.items()))
        factor, remark = factor_of(gradient, slope), None
        if twin in gradients.earlier and twin not in gradients.handed and audited.path_of(leaf).has_library_optimizer:
            if factor is not None and known_factors(audited, gradients.earlier.values(), slope).meaning(factor):
                return False
            remark = "the step scales or masks the right gradient" if gradient.any() else None
        elif twin is None:
            twin, remark = next(
                ((slot, why) for slot, each in candidates.items() if (why := self._as_meant(leaf, each, slope))),
                (None, None),
            )
            if twin is None:
                return False
        self._right[leaf] = twin, slope
        if remark:
            self._remarks[remark].append(leaf)
        return True

    def _as_meant(self, leaf: Leaf, gradient: np.ndarray, slope: np.ndarray) -> str | None:
        """Two common ways in which a returned loss is meant not to be the one that is differentiated."""
        weights = np.asarray(self._audited.inputs[leaf.input], slope.dtype)
        for penalty in (weights, np.sign(weights)) if np.unique(weights).size > 2 else ():
            if (factor_of(gradient - slope, penalty) or 0) > 0:
                return "the gradient includes a penalty on the weights, and the returned loss doesn't"
        if (factor := factor_of(gradient, slope)) and any(
            np.isclose(count * factor, 1, 1e-6) for count in self._audited.returned_counts
        ):
            return "the loss is returned as a sum, with the count that the step divides it by"
        return None

    def _before_learning_rate(self, leaf: Leaf, gradients: _Received, slope: np.ndarray) -> tuple[int, np.ndarray]:
        """Where the user's own optimizer begins isn't known. It is taken to be at the last factor with no meaning."""
        candidates = list((gradients.handed | gradients.earlier).items())
        known = known_factors(self._audited, (), slope)
        for slot, gradient in candidates:
            step, factor = self._run.made_by(slot), factor_of(gradient, slope)
            is_scaled = step and (step.name in SCALINGS or step.name in COPIES) and slot not in self._run.backward
            if not is_scaled or (factor and known.meaning(factor)):
                return slot, gradient
        return candidates[-1]

    def _kept_gradients(self, leaves: Sequence[Leaf]) -> Iterable[GradientKept]:
        """A sum in the state that each step adds its gradient to, and hands to the optimizer, and never resets."""
        audited, run, kept = self._audited, self._run, {}
        state = {run.inputs[leaf.input]: leaf for leaf in audited.step.state if leaf not in audited.step.parameters}
        for leaf in leaves:
            path = audited.path_of(leaf)
            if not path.has_library_optimizer or leaf not in audited.first_steps.last_moved:
                continue
            for step in path.handed.values():
                if step.name != "add" or step.outs[0] in audited.paths.optimized:
                    continue
                for old in (state.get(_before_copies(run, slot)) for slot in step.ins):
                    if old and _is_kept(run, step.outs[0], run.outputs[old.output]):
                        kept.setdefault(old.name, step)
        if kept:
            yield GradientKept(next(iter(kept.values())).site.frames, list(kept))

    def _uphill(self) -> list[StepsUphill]:
        """Turn the gradients round. What that changes of a new parameter is the part of its update that they cause."""
        run, changes = self._run, {}
        for number in {run.maker[slot] for slot, _ in self._right.values()}:
            step = run.steps[number]
            negated = [slot in {slot for slot, _ in self._right.values()} for slot in step.outs]

            def compute(operands: list[Any], step: Any = step, negated: list[bool] = negated) -> list[Any]:
                return [-x if is_negated else x for x, is_negated in zip(step.compute(operands), negated)]

            changes[number] = step._replace(compute=compute)
        ends = {leaf: run.outputs[leaf.output] for leaf in self._right}
        try:
            turned = run.values(ends.values(), changes)
        except Runaway:
            return []
        own, uphill = run.values(ends.values()), []
        for leaf, (_, slope) in self._right.items():
            effect = np.asarray(own[ends[leaf]]) - np.asarray(turned[ends[leaf]])
            if np.sum(effect * slope).real > UPHILL_COSINE * norm(abs(effect)) * norm(abs(slope)):
                uphill.append(leaf)
        if not uphill:
            return []
        frames = self._audited.line_that_makes(uphill[0].output)
        return [StepsUphill(frames, [leaf.name for leaf in uphill], is_all=len(uphill) == len(self._right))]


def _names(leaves: Sequence[Leaf]) -> str:
    return listed([leaf.name for leaf in dict.fromkeys(leaves)])


def _joined(groups: Iterable[Iterable[int]]) -> list[int]:
    return list(dict.fromkeys(itertools.chain.from_iterable(groups)))


def _before_copies(run: RecordedRun, slot: int) -> int:
    while (step := run.made_by(slot)) and step.name in COPIES and step.ins:
        slot = step.ins[0]
    return slot


def _is_kept(run: RecordedRun, total: int, new: int) -> bool:
    """Whether a sum becomes a `new` value of the state, with only more added to it or a factor applied."""
    is_plain = lambda slot: (step := run.made_by(slot)) is not None and step.name in COPIES | {"add", "mul", "div"}
    steps = run.steps_before([new], is_plain) if is_plain(new) and run.totals[new].absolute else ()
    return any(total in step.outs for step in steps)


def _is_read_after_a_change(audited: StepUnderAudit, leaf: Leaf) -> bool:
    """Whether a gradient is added to a parameter before its last gradient is taken, or before every loss is."""
    run, path = audited.run, audited.path_of(leaf)
    changed, queue = [], [run.inputs[leaf.input]]
    while queue:
        for step in run.readers.get(slot := queue.pop(), ()):
            if not step.outs or step.outs[0] in run.backward or step.site.differentiated:
                continue
            if step.name in SUMS and step.outs[0] in run.from_gradient:
                changed.append(step.outs[0])
            elif step.name in COPIES and step.ins[0] == slot:
                queue.extend(step.outs)
    if not any(reader.outs for slot in changed for reader in run.readers.get(slot, ())):
        return False
    reached = run.downstream(changed)
    losses = [run.outputs[loss.output] for loss in audited.step.losses]
    return not reached.isdisjoint(path.handed) or reached.issuperset(losses)

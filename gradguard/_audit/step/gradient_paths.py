"""Follows gradients through a recording, from the backward pass to the new parameters.

    grads = jax.tree.map(lambda g: g.sum(0) / 4, stacked)   # linear in the backward pass's results: still a *gradient*
    updates, state = optimizer.update(grads, state)         # here it is *handed over*, and becomes something else

The optimizer needn't be Optax's. A gradient is also handed over where it is clipped, squared, or added to the state.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property

from ..._replay.unrolled import Step
from .lines import is_in_optimizer
from .recording import COPIES, REDUCTIONS, RouteStep, RecordedRun
from .train_step import Leaf

SUMS = frozenset({"add", "add_any", "sub"})
SCALINGS = frozenset({"mul", "div", "neg", "conj"})
_LINEAR = COPIES | SUMS | SCALINGS | REDUCTIONS | {"dot_general", "select_n", "real", "scatter_add", "scatter"}


class GradientPaths:
    """Sorts the values that come from a backward pass.

    Attributes:
        gradients: The slots that are linear in a backward pass's results.
        optimized: The slots that a library's optimizer has made, or that come from such ones.
    """

    def __init__(self, run: RecordedRun, devices: int) -> None:
        self.run, self.devices = run, devices
        self.gradients, self.optimized = set(run.backward), set[int]()
        in_optimizer: dict[int, bool] = {}
        for step in run.steps:
            if not step.outs or step.outs[0] in run.backward or step.outs[0] not in run.from_gradient:
                continue
            if self._keeps_a_gradient(step):
                self.gradients.update(step.outs)
            if id(step.site) not in in_optimizer:
                in_optimizer[id(step.site)] = is_in_optimizer(step.site)
            if in_optimizer[id(step.site)] or not self.optimized.isdisjoint(step.ins):
                self.optimized.update(step.outs)

    def _keeps_a_gradient(self, step: Step) -> bool:
        run = self.run
        gradients = [slot for slot in step.ins if slot in self.gradients and run.is_float(slot)]
        if any(run.totals[slot].absolute and run.totals[slot] == run.totals[step.outs[0]] for slot in gradients):
            return True  # it has changed nothing, as a `nan_to_num` of finite numbers doesn't
        others = [slot for slot in step.ins if slot not in gradients]
        if not gradients or step.name not in _LINEAR:
            return False
        if step.name in COPIES or step.name == "select_n":
            return not any(slot in run.from_gradient and run.is_float(slot) for slot in others)
        if not run.from_gradient.isdisjoint(others):
            return False
        if step.name in SUMS:
            return not any(run.sources[slot] and run.totals[slot].absolute for slot in others)
        if step.name in ("mul", "div", "dot_general"):
            return len(gradients) == 1 and (step.name != "div" or step.ins[0] in gradients)
        return True


class LeafPath:
    """The values that a leaf's new value comes from entry by entry, back to the backward pass or to the last sum.

    Attributes:
        hops: For each of their slots, the first step of the shortest route to the new value. The nearest come first.
        handed: The gradients among them that are handed over.
    """

    def __init__(self, paths: GradientPaths, leaf: Leaf) -> None:
        run = self._run = paths.run
        self._paths, self.end = paths, run.outputs[leaf.output]
        self.hops: dict[int, RouteStep] = {}
        self.handed: dict[int, Step] = {}  # with the step that takes each
        queue = deque([self.end] if self.end in run.from_gradient else [])
        while queue:
            result = queue.popleft()
            if result in run.backward or (step := run.made_by(result)) is None:
                continue
            for slot in step.ins:
                if (
                    slot not in run.from_gradient
                    or not run.is_float(slot)
                    or not run.lines_up(step, slot, paths.devices)
                ):
                    continue
                if self._is_still_a_gradient(slot) and not self._is_still_a_gradient(result):
                    self.handed.setdefault(slot, step)
                if slot not in self.hops:
                    self.hops[slot] = RouteStep(step, slot, result)
                    queue.append(slot)

    def _is_still_a_gradient(self, slot: int) -> bool:
        return slot in self._paths.gradients and slot not in self._paths.optimized

    @property
    def has_library_optimizer(self) -> bool:
        return self.end in self._paths.optimized

    def route(self, slot: int) -> list[RouteStep]:
        route = []
        while slot != self.end:
            route.append(self.hops[slot])
            slot = route[-1].result
        return route

    def before(self, slot: int) -> Iterator[int]:
        """The gradients on this path that one was computed from, the latest first."""
        for step in self.linear_steps(slot, self.hops.__contains__):
            yield from (each for each in step.ins if each in self.hops and each in self._paths.gradients)

    def after(self, slot: int) -> Iterator[int]:
        """The gradients into which one is turned while nothing else reads it, as by a first `optax.scale`."""
        for hop in self.route(slot):
            if hop.result not in self._paths.gradients or len(self._run.readers[hop.operand]) > 1:
                return
            yield hop.result

    def linear_steps(self, slot: int, passable: Callable[[int], bool] = lambda slot: True) -> Iterator[Step]:
        """The steps between the backward pass and a gradient, the latest first."""
        run, gradients = self._run, self._paths.gradients
        is_between = lambda each: each in gradients and each not in run.backward and passable(each)
        return run.steps_before([slot] if is_between(slot) else [], is_between)

    @cached_property
    def backward_steps(self) -> list[Step]:
        """The steps of the backward passes that the handed gradients come from, the latest first."""
        steps = self._run.steps_before(self.handed, self._paths.gradients.__contains__)
        return [step for step in steps if step.outs[0] in self._run.backward]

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
from .recording import COPIES, REDUCTIONS, RecordedRun, RouteStep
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

    @property
    def operands_of_the_rest(self) -> set[int]:
        """The gradients that the optimizer, or anything else that isn't linear, reads."""
        is_rest = lambda slot: slot in self.run.from_gradient and (slot not in self.gradients or slot in self.optimized)
        steps = [
            step
            for step in self.run.steps
            if step.outs and step.outs[0] not in self.run.backward and is_rest(step.outs[0])
        ]
        return {slot for step in steps for slot in step.ins if slot in self.gradients and slot not in self.optimized}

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
        handed: The gradients among them that are handed over, each with the step that takes it.
        includes_a_rate: Whether they are only ever added to the state, and so may already have a learning rate in them.
    """

    def __init__(self, paths: GradientPaths, leaf: Leaf) -> None:
        run = self._run = paths.run
        self._paths, self.end = paths, run.outputs[leaf.output]
        self.hops: dict[int, RouteStep] = {}
        takers: dict[int, Step] = {}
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
                    takers.setdefault(slot, step)
                if slot not in self.hops:
                    self.hops[slot] = RouteStep(step, slot, result)
                    queue.append(slot)

        self.handed: dict[int, Step] = {}
        self.includes_a_rate = not self.has_library_optimizer
        for slot, taker in takers.items():
            if taker.outs[0] not in paths.optimized and (fork := self._fork_before(slot)) is not None:
                slot, taker, self.includes_a_rate = fork, self.hops[fork].step, False
            self.handed.setdefault(slot, taker)

    def _fork_before(self, slot: int) -> int | None:
        """The earlier gradient, if any, that a scaled one comes from and that the update reads a second time.

        In `g * limit / norm(g)`, or in `0.1 * g` beside `g**2`, the factor is part of the optimizer.
        """
        run, came_by = self._run, None
        while True:
            readers = [
                step for step in run.readers[slot] if step is not came_by and step.outs and run.is_float(step.outs[0])
            ]
            if len([step for step in readers if id(step) in self._steps_of_update]) > (came_by is None):
                return slot
            came_by = run.made_by(slot)
            if came_by is None or slot in run.backward or came_by.name not in SCALINGS | COPIES:
                return None
            if (earlier := next((each for each in came_by.ins if each in self.hops), None)) is None:
                return None
            slot = earlier

    @cached_property
    def _steps_of_update(self) -> set[int]:
        run = self._run
        is_after_backward = lambda slot: slot in run.from_gradient and slot not in run.backward and run.is_float(slot)
        return {id(step) for step in run.steps_before([self.end], is_after_backward)}

    @property
    def entries(self) -> list[int]:
        """The values on this path that a library's optimizer gets."""
        optimized = self._paths.optimized
        return [slot for slot, hop in self.hops.items() if slot not in optimized and hop.result in optimized]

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

    def comes_only_from(self, earlier: int, slot: int) -> bool:
        """Whether a gradient is computed from an earlier one, and from no other."""
        steps = list(self.linear_steps(slot, lambda each: each != earlier))
        made = {earlier, *(each for step in steps for each in step.outs)}
        return made.issuperset(each for step in steps for each in step.ins if each in self._run.from_gradient)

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

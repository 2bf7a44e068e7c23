"""A run of a program as one straight list of steps, with its loops written out and its branches taken.

A tape sees a loop as one operation. Here every iteration has steps and slots of its own, so a value of the third
iteration can be looked at, or replaced:

    run = Unrolled(jaxpr, lambda: inputs, visit)   # `visit` sees each value once
    run.evaluate(run.outputs, {7: other_step})     # the outputs, if step 7 did something else
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._jax.arrays import is_key
from .._jax.equations import bind
from .._jaxpr.interpreter import Interpreter, masked_update
from .._jaxpr.sites import Site, bodies, loop_counts
from . import host
from .bounded import Runaway
from .tape import run_by_itself

# A step takes about 0.1 ms. After this many, each loop has only its first iterations written out, and runs the rest as
# one step.
MAX_STEPS = 50_000
_FIRST_ITERATIONS = 2
MAX_KEPT_BYTES = 256 << 20  # if all values together are no larger, they are kept, and a change repeats only its effects

LINK = "link"  # the name of a step that only passes values into or out of a loop or a branch

Compute = Callable[[list[Any]], Sequence[Any]]


class Step(NamedTuple):
    """One run of an operation, from some slots to others.

    Attributes:
        name: That of the site's primitive, or `LINK`.
        iterations: The index in each enclosing loop, outermost first.
    """

    site: Site
    name: str
    ins: tuple[int, ...]
    outs: tuple[int, ...]
    iterations: tuple[int, ...]
    compute: Compute


Changes = Mapping[int, Step]  # by the number of the step that each takes the place of


class _Held(NamedTuple):
    slot: int
    array: Any


class Unrolled:
    """Runs a jaxpr, and remembers its steps.

    Args:
        inputs: Gives the program's inputs. It is called again for each later run, so that large ones need not be kept.
        visit: Gets each slot and its value, in order, with the step that made it. That is None for what is given.

    Attributes:
        constants: The value of each slot that is a literal or a constant of a body.
        types: The shape and dtype of each slot.
    """

    def __init__(
        self, jaxpr: core.Jaxpr, inputs: Callable[[], list[Any]], visit: Callable[[int, Any, Step | None], None]
    ) -> None:
        self.steps: list[Step] = []
        self.constants: dict[int, Any] = {}
        self.types: list[tuple[tuple[int, ...], Any]] = []
        self._inputs, self._visit = inputs, visit
        self._decisions: dict[int, np.ndarray] = {}  # the slots that chose a branch or ended a loop
        self._kept: dict[int, Any] | None = {}
        self._chosen: dict[int, Any] = {}  # what `keep` was asked for
        values = inputs()
        self._use_numpy = host.can_stand_in([])
        self._bytes = 0
        held = [self._hold(value, None) for value in values]
        self.inputs = [each.slot for each in held]
        self.outputs = [each.slot for each in _Unroller(jaxpr, self)(*held)]

    def _hold(self, array: Any, step: Step | None) -> _Held:
        slot = len(self.types)
        self.types.append((array.shape, array.dtype))
        self._bytes += 8 * array.size
        if self._bytes > MAX_KEPT_BYTES:
            self._kept = None
        elif self._kept is not None:
            self._kept[slot] = array
        self._visit(slot, array, step)
        return _Held(slot, array)

    def constant(self, array: Any) -> _Held:
        array = array if is_key(array) else np.asarray(array)
        held = self._hold(array, None)
        self.constants[held.slot] = array
        return held

    def add(
        self,
        site: Site,
        name: str,
        operands: Sequence[_Held],
        iterations: Sequence[int],
        compute: Compute | None = None,
    ) -> list[_Held]:
        """Run a step. By default it computes what its site does."""
        compute = compute or functools.partial(run_by_itself, site, use_numpy=self._use_numpy)
        results = compute([each.array for each in operands])
        outs = tuple(range(len(self.types), len(self.types) + len(results)))
        step = Step(site, name, tuple(each.slot for each in operands), outs, tuple(iterations), compute)
        self.steps.append(step)
        return [self._hold(result, step) for result in results]

    def decide(self, test: _Held) -> np.ndarray:
        self._decisions[test.slot] = np.asarray(test.array)
        return self._decisions[test.slot]

    def keep(self, slots: Sequence[int]) -> None:
        """Keep the values of some slots, so that what comes after them can be evaluated without what comes before."""
        self._chosen |= dict(zip(slots, self.evaluate(slots)))

    def steps_for(self, wanted: Iterable[int], changes: Changes, replaced: Collection[int] = ()) -> list[Step]:
        """The steps that `evaluate` would run."""
        moved = set(replaced)
        for number in range(0 if moved else min(changes, default=len(self.steps)), len(self.steps)):
            step = self.steps[number]
            if number in changes or not moved.isdisjoint(step.ins):
                moved.update(step.outs)

        def is_missing(slot: int) -> bool:
            return slot not in replaced and (slot in moved or (self._kept is None and slot not in self._chosen))

        needed, steps = set(filter(is_missing, [*wanted, *moved.intersection(self._decisions)])), []
        for number in reversed(range(len(self.steps))):
            step = changes.get(number) or self.steps[number]
            if not needed.isdisjoint(step.outs):
                steps.append(step)
                needed.update(filter(is_missing, step.ins))
        return steps[::-1]

    def evaluate(
        self,
        wanted: Sequence[int],
        changes: Changes | None = None,
        replaced: Mapping[int, Any] | None = None,
        visit: Callable[[int, Any], None] | None = None,
    ) -> list[Any]:
        """The values of some slots, with some steps changed, or with the values of some slots `replaced`.

        `visit` gets each slot that is computed, and its value. Raises Runaway if the program would take another branch,
        or end a loop at another iteration.
        """
        replaced = replaced or {}
        steps = self.steps_for(wanted, changes or {}, replaced)
        given = self._kept
        if given is None:
            given = self.constants | dict(zip(self.inputs, self._inputs())) | self._chosen
        last_reader = {slot: number for number, step in enumerate(steps) for slot in step.ins}
        last_reader.update(dict.fromkeys(wanted, -1))
        made = dict(replaced)
        for number, step in enumerate(steps):
            operands = [made[slot] if slot in made else given[slot] for slot in step.ins]
            for slot, result in zip(step.outs, step.compute(operands), strict=True):
                if slot in self._decisions and not np.array_equal(result, self._decisions[slot]):
                    raise Runaway
                if visit:
                    visit(slot, result)
                if slot in last_reader and slot not in replaced:
                    made[slot] = result
            for slot in step.ins:
                if last_reader[slot] == number:
                    made.pop(slot, None)
        return [made[slot] if slot in made else given[slot] for slot in wanted]


class _Unroller(Interpreter):
    """Takes each step of a program in Python, and adds it to a run."""

    def __init__(self, jaxpr: core.Jaxpr, run: Unrolled) -> None:
        super().__init__(jaxpr, lambda site: self._rule, inline=True)
        self._unrolled = run
        self._by_path = {site.path: site for site in self.sites}  # one object for each, which remembers its lines
        self._literals: dict[int, _Held] = {}

    def literal(self, atom: core.Literal) -> _Held:
        if id(atom) not in self._literals:
            aval: Any = atom.aval
            value = super().literal(atom)
            self._literals[id(atom)] = self._unrolled.constant(value if is_key(aval) else np.asarray(value, aval.dtype))
        return self._literals[id(atom)]

    def body(self, site: Site, branch: int, args: Sequence[Any]) -> list[Any]:
        body = bodies(site.eqn)[branch]
        return self._run(body.jaxpr, [*map(self._unrolled.constant, body.consts), *args], site, branch)

    def _rule(self, interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        site = self._by_path[site.path]
        if not (inner := bodies(site.eqn)):
            return self._unrolled.add(site, site.name, args, self.iterations)
        if unroll := {"scan": self._unroll_scan, "while": self._unroll_while, "cond": self._take_branch}.get(site.name):
            return unroll(site, args)
        return self.body(site, 0, [args[i] for i in inner[0].operands])

    def _link(self, site: Site, operands: Sequence[_Held], compute: Callable[[list[Any]], Any]) -> _Held:
        return self._unrolled.add(site, LINK, operands, self.iterations, lambda arrays: [compute(arrays)])[0]

    def _iteration(self, site: Site, branch: int, index: int, args: Sequence[_Held]) -> list[_Held]:
        self.iterations.append(index)
        outs = self.body(site, branch, args)
        self.iterations.pop()
        return outs

    def _is_full(self, done: int) -> bool:
        return done >= _FIRST_ITERATIONS and len(self._unrolled.steps) > MAX_STEPS

    def _take_branch(self, site: Site, args: list[_Held]) -> list[_Held]:
        outs = self.body(site, int(self._unrolled.decide(args[0])), args[1:])
        return [self._link(site, [out, args[0]], lambda arrays: arrays[0]) for out in outs]

    def _unroll_scan(self, site: Site, args: list[_Held]) -> list[_Held]:
        fixed, carried = loop_counts(site.eqn)
        length, reverse = site.eqn.params["length"], site.eqn.params["reverse"]
        constants, carry, scanned = args[:fixed], args[fixed : fixed + carried], args[fixed + carried :]
        stacks: list[list[_Held]] = []  # for each iteration, what it adds to the stacked results
        for index in range(length)[:: -1 if reverse else 1]:
            if self._is_full(len(stacks)):
                break
            slices = [self._link(site, [x], lambda arrays, i=index: _as_array(arrays[0])[i]) for x in scanned]
            outs = self._iteration(site, 0, index, [*constants, *carry, *slices])
            carry = outs[:carried]
            stacks.append(outs[carried:])

        rest: list[_Held] = []
        if (left := length - len(stacks)) or not length:
            part = slice(left) if reverse else slice(len(stacks), None)

            def run_rest(arrays: list[Any]) -> list[Any]:
                first = fixed + carried
                return bind(site.eqn, [*arrays[:first], *(x[part] for x in arrays[first:])], length=left)

            outs = self._unrolled.add(site, site.name, [*constants, *carry, *scanned], self.iterations, run_rest)
            carry, rest = outs[:carried], outs[carried:]

        def stack(arrays: list[Any]) -> Any:
            blocks = [_as_array(x)[None] for x in arrays[: len(stacks)]] + arrays[len(stacks) :]
            return (jnp if is_key(blocks[0]) else np).concatenate(blocks[:: -1 if reverse else 1])

        count = len(site.eqn.outvars) - carried
        return [*carry, *(self._link(site, [*(ys[i] for ys in stacks), *rest[i : i + 1]], stack) for i in range(count))]

    def _unroll_while(self, site: Site, args: list[_Held]) -> list[_Held]:
        tested, first = site.eqn.params["cond_nconsts"], len(args) - len(site.eqn.outvars)
        carry, done = args[first:], 0
        while not self._is_full(done):
            (going,) = self._iteration(site, 1, done, [*args[:tested], *carry])
            if not self._unrolled.decide(going).any():
                return [self._link(site, [out, going], lambda arrays: arrays[0]) for out in carry]
            outs = self._iteration(site, 0, done, [*args[tested:first], *carry])
            if jnp.ndim(going.array):
                update = lambda arrays: masked_update(arrays[2], arrays[:1], arrays[1:2])[0]
                outs = [self._link(site, [new, old, going], update) for new, old in zip(outs, carry)]
            carry, done = outs, done + 1

        def run_rest(arrays: list[Any]) -> list[Any]:
            if any(x is not own.array for x, own in zip(arrays, operands)):
                raise Runaway  # from other values, the loop may never end
            return bind(site.eqn, arrays)

        operands = [*args[:first], *carry]
        return self._unrolled.add(site, site.name, operands, self.iterations, run_rest)


def _as_array(value: Any) -> Any:
    """NumPy indexes an array much faster than JAX does, but it can't hold keys."""
    return value if is_key(value) else np.asarray(value)

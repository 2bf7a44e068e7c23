"""The one way to run a jaxpr again: compiled as a whole, or one operation at a time.

Compiled, it rounds as the user's `jit` does, but takes as long to compile. One operation at a time, a deep model costs
no more to compile than one of its layers, and a patched replay compiles and computes only what the patch changes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend import core

from .._jax.arrays import is_inexact
from .._jaxpr.compile.executables import shared_jit
from .._jaxpr.flat import lower
from .._jaxpr.graph import Graph
from .._jaxpr.rewrite.one_device import uses_mesh
from .._jaxpr.sites import CONTROL, binders
from .bounded import BoundedProgram, Runaway
from .replay import Replay
from .reuse import reusable_values
from .sharded import Layout
from .tape import Plan, Tape, with_dtype

# Up to this many operations, compiling takes about a second on a CPU. That is worth it to see what `jit` sees.
MAX_COMPILED = 700


def is_quick_to_compile(operations: int, cost_of_each: float = 1) -> bool:
    """Whether to compile a program as a whole. `cost_of_each` is for a caller that adds work to every operation."""
    return operations * cost_of_each <= MAX_COMPILED


def compiled_if_small(fun: Callable[..., Any], operations: int, cost_of_each: float = 1) -> Callable[..., Any]:
    """`fun` as `shared_jit` gives it or, if that would take long, traced once and run one operation at a time.

    It takes pytrees of arrays, of the same types at each call.
    """
    return shared_jit(fun) if is_quick_to_compile(operations, cost_of_each) else _OneAtATime(fun)


class _OneAtATime:
    def __init__(self, fun: Callable[..., Any]) -> None:
        self._fun, self._constants = fun, []
        self._runner: Runner | None = None
        self._result_tree: Any = None

    def __call__(self, *args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)

        def flat(*leaves: Any) -> list[Any]:
            outs, self._result_tree = jax.tree.flatten(self._fun(*tree.unflatten(leaves)))
            return outs

        if self._result_tree is None:
            jaxpr, self._constants = lower(flat, leaves)
            if not uses_mesh(jaxpr):  # a runner would take a `shard_map` apart
                self._runner = Runner(jaxpr, range(len(jaxpr.outvars)), compiled=False)
        if self._runner is None:
            return self._fun(*args)
        return jax.tree.unflatten(self._result_tree, self._runner([*self._constants, *leaves]))


class Runner:
    """A jaxpr as a function from the list of its inputs to the outputs at the positions `wanted`.

    Args:
        compiled: Compile it as a whole.
        original: The user's own step, if this program or its inputs differ from that. A `while` loop might then never
            end. So it gets a few times the iterations of the original, and a call raises Runaway if those don't do.
    """

    def __init__(
        self, jaxpr: core.Jaxpr, wanted: Sequence[int], compiled: bool, original: Replay | None = None
    ) -> None:
        self._jaxpr, self._wanted, self._original = jaxpr, wanted, original
        program = BoundedProgram(jaxpr) if original else None
        self._bounded = program if program and program.may_run_away else None
        self._plan, self._layout = None, Layout(())
        if not compiled and not self._bounded:
            graph = Graph(jaxpr, CONTROL)
            self._plan = Plan(graph, [graph.outputs[i] for i in wanted], fused=False)
        self._run = shared_jit(self._evaluate) if compiled else self._evaluate

    def _evaluate(self, values: Sequence[Any], iterations: Any = None) -> tuple[list[Any], Any]:
        if self._bounded:
            outs, finished = self._bounded(iterations, *values)
        else:
            closed_over = len(self._jaxpr.constvars)
            outs, finished = jax.core.eval_jaxpr(self._jaxpr, values[:closed_over], *values[closed_over:]), None
        return [self._layout.constrained(outs[i]) for i in self._wanted], finished

    def __call__(
        self, values: Sequence[Any], tape: Tape | None = None, store: Callable[[Any], Any] = lambda value: value
    ) -> list[Any]:
        """Run it. Each call's inputs must be sharded like the first's.

        Args:
            values: A float may have fewer bits than the program takes.
            tape: Of the original. What it has kept isn't computed again, unless the program is compiled as a whole.
            store: Gives what to keep of an output, as soon as that is complete.
        """
        if self._plan:
            return self._plan.results(values, reusable_values(tape, self._plan.graph, values) if tape else None, store)
        self._layout = Layout(values)
        return list(map(store, self._whole(list(map(_as_taken, values, binders(self._jaxpr))))))

    def _whole(self, values: Sequence[Any]) -> list[Any]:
        if not self._bounded or not self._original:
            return self._run(list(values))[0]
        # Counting the original's iterations compiles one more program, and most runs end on their spare ones alone.
        outs, finished = self._run(list(values), np.int32(0))
        if not finished:
            outs, finished = self._run(list(values), np.int32(self._original.iterations))
        if not finished:
            raise Runaway
        return outs


def _as_taken(value: Any, var: Any) -> Any:
    is_narrow = is_inexact(value) and value.dtype.itemsize < var.aval.dtype.itemsize
    return with_dtype(value, var.aval.dtype) if is_narrow else value

"""The fast path of `checked(jax.jit(step))`: a healthy call, with as little Python around it as possible.

Recording a call names every leaf and keeps its path, which takes longer than a small step does. But a jitted function
doesn't change its pytrees, so all of that can wait until the step has failed. What has to be known beforehand, such as
which arguments are donated, is worked out once for each pytree structure.

Unlike `gg.watch`, this waits for each step's result and keeps no history, so it raises at the very step that fails.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax

from .._calls.call import Call
from .._calls.layout import Arguments, ResultLayout
from .._calls.lru_cache import LruCache
from .._calls.wrapping import donated_leaves, is_jitted
from .._delivery.catcher import FaultCatcher
from .._device.detect import any_flagged, are_together
from .._device.tripwire import is_set
from .._jax.config import is_debugging
from .._jax.tracing import is_untransformed
from .._jaxpr.finiteness import INF
from .._jaxpr.flat import substituted
from .donation import copies
from .hooks import ChooseOutputs
from .recording import FinishedCall

# Makes a context manager that explains an error of the call. It is given a function that returns the arguments.
ExplainErrors = Callable[[Callable[[], Arguments]], AbstractContextManager[None]]


class OutputTest(NamedTuple):
    """Which leaves of a result are checked, and whether each may be infinite."""

    positions: list[int]
    may_be_infinite: tuple[bool, ...]

    def flag(self, leaves: list[Any]) -> jax.Array:
        """Dispatch the test. The flag is set if it fails."""
        return any_flagged([leaves[i] for i in self.positions], self.may_be_infinite)


def output_test(result: Any, choose: ChooseOutputs) -> OutputTest | None:
    """The test for results like this one. None if a single program can't make it."""
    layout = ResultLayout()
    outs = layout.fill(result)
    chosen = choose(layout, outs)
    position = {id(leaf): i for i, leaf in enumerate(jax.tree.leaves(result))}
    arrays = [outs[i] for i in chosen]
    if len({id(x) for x in outs}) < len(outs):
        return None  # outputs are matched to leaves by identity, which fails if an array is returned twice
    if not are_together(arrays) or not all(id(x) in position for x in arrays):
        return None
    return OutputTest([position[id(x)] for x in arrays], tuple(limit == INF for limit in chosen.values()))


def donated_positions(fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int] | None:
    """Which leaves of `(args, kwargs)` are donated. None if there are NNX objects, whose old state is overwritten."""
    call = Call(fun, args, kwargs)
    if call.structure.with_objects:
        return None
    ids = {id(call.leaves[i]) for i in donated_leaves(call)}
    return [i for i, leaf in enumerate(jax.tree.leaves((args, kwargs))) if id(leaf) in ids]


class FastPath:
    """Makes the calls of one checked, jitted function that are outside all transformations.

    Args:
        fun: The user's function. Unless it is jitted, no call takes this path.
        choose: Chooses the outputs to check.
        owner: The `owner` of each call's `FaultCatcher`.
        explain_errors: Is put around each call.
    """

    def __init__(
        self, fun: Callable[..., Any], choose: ChooseOutputs, owner: Hashable, explain_errors: ExplainErrors
    ) -> None:
        self._fun, self._choose, self._owner, self._explain_errors = fun, choose, owner, explain_errors
        self._is_suited = is_jitted(fun)
        self._donated: LruCache[list[int] | None] = LruCache()
        self._tests: LruCache[OutputTest | None] = LruCache()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FinishedCall | None:
        """Make the call and test its result. Returns None, without calling, if it has to be recorded first."""
        if not self._is_suited or not is_untransformed() or is_debugging():
            return None
        leaves, tree = jax.tree.flatten((args, kwargs))
        donated = self._donated.get(
            (tree, tuple(map(type, leaves))), lambda: donated_positions(self._fun, args, kwargs)
        )
        if donated is None:
            self._is_suited = False
            return None

        # The copies, the step and the test are all dispatched before anything is waited for.
        kept = copies([leaves[i] for i in donated]) if donated else []
        catcher = FaultCatcher(self._owner, checks_only=False)
        as_given = lambda: tree.unflatten(substituted(leaves, donated, kept))
        with self._explain_errors(as_given), catcher:
            result = self._fun(*args, **kwargs)
            is_finite = self._passes(result)
        is_healthy = is_finite and not catcher.caught
        if donated and not is_healthy:
            args, kwargs = as_given()
        return FinishedCall(args, kwargs, result, catcher, is_healthy)

    def _passes(self, result: Any) -> bool:
        """Wait for a result. Returns False if it has a fault, or can't be tested here."""
        leaves, tree = jax.tree.flatten(result)
        dtypes = tuple(getattr(leaf, "dtype", None) for leaf in leaves)
        test = self._tests.get((tree, dtypes), lambda: output_test(result, self._choose))
        passes = test is not None
        if test and test.positions:
            passes = not is_set(test.flag(leaves))
        jax.block_until_ready(leaves)  # a check inside the step may be tied to an output that isn't tested
        return passes

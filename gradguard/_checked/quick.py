"""A healthy call of a checked, jitted function, with as little Python around it as possible.

Recording a call names every leaf and keeps its path, which takes longer than a small step does. But a jitted function
doesn't change its pytrees, so all of that can wait until the step has failed. What has to be known beforehand, such as
which arguments are donated, is worked out once for each structure.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax

from .._calls.call import Arguments, Call, Layout
from .._calls.wrapping import donated_leaves, is_jitted
from .._delivery.enclosure import Enclosure
from .._device.detect import any_bad, are_together
from .._device.tripwire import is_set
from .._jax.config import is_debugging
from .._jax.tracing import is_untransformed
from .._jaxpr.finiteness import INF, Finiteness
from .._jaxpr.flat import substituted
from .recording import MAX_SIGNATURES, Finished, copies, delivering_on_error

Watched = Callable[[Layout, Sequence[Any]], dict[int, Finiteness]]  # the outputs to check, with the worst grade allowed
# Gives the context for a call, from a function that gets its arguments back if it raises.
Explaining = Callable[[Callable[[], Arguments]], AbstractContextManager[None]]


class _OutputTest(NamedTuple):
    """Which leaves of a result are checked, and whether each may be infinite."""

    positions: list[int]
    may_be_infinite: tuple[bool, ...]


class QuickCalls:
    """The calls of one checked function that are made outside all transformations.

    Args:
        fun: The function. Unless it is jitted, no call is quick.
        watched: Chooses the outputs to check.
        wrapper: Stands for the checked function in an `Enclosure`.
    """

    def __init__(self, fun: Callable[..., Any], watched: Watched, wrapper: Hashable) -> None:
        self._fun, self._watched, self._wrapper = fun, watched, wrapper
        self._is_suited = is_jitted(fun)
        self._donated: dict[Hashable, list[int]] = {}
        self._tests: dict[Hashable, _OutputTest | None] = {}

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], explaining: Explaining) -> Finished | None:
        """Make the call and test its result. Gives None, without calling, if it has to be recorded first."""
        if not self._is_suited or not is_untransformed() or is_debugging():
            return None
        leaves, tree = jax.tree.flatten((args, kwargs))
        signature = tree, tuple(map(type, leaves))
        if (donated := self._donated.get(signature)) is None:
            call = Call(self._fun, args, kwargs)
            if call.structure.with_objects:  # NNX objects are changed in place, and are gone afterwards
                self._is_suited = False
                return None
            ids = {id(call.leaves[i]) for i in donated_leaves(call)}
            donated = [i for i, leaf in enumerate(leaves) if id(leaf) in ids]
            _remember(self._donated, signature, donated)

        # The copies, the step and the test are all under way before anything is waited for.
        kept = copies([leaves[i] for i in donated]) if donated else []
        enclosure = Enclosure(self._wrapper, checks_only=False)
        as_given = lambda: tree.unflatten(substituted(leaves, donated, kept))
        with explaining(as_given), delivering_on_error(enclosure):
            result = self._fun(*args, **kwargs)
            is_finite = self._passes(result)
        is_healthy = is_finite and not enclosure.held
        if donated and not is_healthy:
            args, kwargs = as_given()
        return Finished(args, kwargs, result, enclosure, is_healthy)

    def _passes(self, result: Any) -> bool:
        """Wait for a result. False if it has a fault, or can't be tested here."""
        leaves, tree = jax.tree.flatten(result)
        signature = tree, tuple(getattr(leaf, "dtype", None) for leaf in leaves)
        if signature not in self._tests:
            _remember(self._tests, signature, self._output_test(result, leaves))
        test = self._tests.get(signature)
        is_bad = test is None or (
            bool(test.positions) and is_set(any_bad([leaves[i] for i in test.positions], test.may_be_infinite))
        )
        jax.block_until_ready(leaves)  # a check inside the step may be about another of its results
        return not is_bad

    def _output_test(self, result: Any, leaves: list[Any]) -> _OutputTest | None:
        layout = Layout()
        outs = layout.fill(result)
        watched = self._watched(layout, outs)
        position = {id(leaf): i for i, leaf in enumerate(leaves)}
        arrays = [outs[i] for i in watched]
        if len({id(x) for x in outs}) < len(outs):
            return None  # one array is in two places, so it can't be told which of them each test is for
        if not are_together(arrays) or not all(id(x) in position for x in arrays):
            return None
        return _OutputTest([position[id(x)] for x in arrays], tuple(grade == INF for grade in watched.values()))


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= MAX_SIGNATURES:
        cache.clear()
    cache[key] = value
